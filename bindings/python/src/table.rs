//! The native half of `towline.BlockTable`. One class serves for both local and remote blocks.

use pyo3::prelude::*;
use rustix_futex_sync::Mutex;

use crate::batch::{Blocks, count_blocks};
use crate::descriptor::Descriptor;
use crate::errors::{OrRaise, invalid};
use crate::numbers::Numbers;
use crate::region::Region;

/// At most one of the two tables has blocks. The GIL is held throughout, so the locks never wait.
#[pyclass(frozen, module = "towline._native")]
#[derive(Default)]
pub(crate) struct BlockTable {
    local: Mutex<towline::BlockTable<towline::Region>>,
    remote: Mutex<towline::BlockTable<towline::Descriptor>>,
}

/// Adds all the blocks or none.
fn add<Owner: Clone>(
    table: &Mutex<towline::BlockTable<Owner>>,
    (offsets, lengths): (Numbers, Numbers),
    other_side: usize,
    push: impl Fn(&mut towline::BlockTable<Owner>, u64, u64) -> towline::Result<()>,
) -> PyResult<()> {
    if other_side > 0 {
        return Err(invalid("a table lists blocks of regions or of descriptors, not of both"));
    }
    let count = count_blocks(&[("offsets", &offsets), ("lengths", &lengths)])?;
    let fill =
        |table: &mut _| (0..count).try_for_each(|at| push(table, offsets.at(at), lengths.at(at)));
    fill(&mut towline::BlockTable::new()).and_then(|()| fill(&mut table.lock())).or_raise()
}

#[pymethods]
impl BlockTable {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn __len__(&self) -> usize {
        self.local.lock().len() + self.remote.lock().len()
    }

    fn add_local(&self, region: &Region, offsets: Numbers, lengths: Numbers) -> PyResult<()> {
        let (region, others) = (region.0.get()?, self.remote.lock().len());
        add(&self.local, (offsets, lengths), others, |table, at, len| table.push(region, at, len))
    }

    fn add_remote(&self, grant: &Descriptor, offsets: Numbers, lengths: Numbers) -> PyResult<()> {
        let others = self.local.lock().len();
        add(&self.remote, (offsets, lengths), others, |table, at, len| {
            table.push(&grant.0, at, len)
        })
    }
}

impl BlockTable {
    /// Without indices, all of them.
    pub(crate) fn blocks(&self, indices: Option<Numbers>) -> PyResult<towline::Blocks> {
        if !self.remote.lock().is_empty() {
            return Err(invalid("the table must list regions, and not descriptors"));
        }
        let (table, mut blocks) = (self.local.lock(), towline::Blocks::new());
        match indices.map(Numbers::into_vec) {
            Some(indices) => blocks.push_indexed(&table, indices.into_iter().map(|at| at as usize)),
            None => blocks.push_indexed(&table, 0..table.len()),
        }
        Ok(blocks)
    }

    pub(crate) fn pair(&self, far: &Self, here: Numbers, there: Numbers) -> PyResult<Blocks> {
        if !self.remote.lock().is_empty() || !far.local.lock().is_empty() {
            return Err(invalid("the first table must list regions, and the second descriptors"));
        }
        let count = count_blocks(&[("local_indices", &here), ("remote_indices", &there)])?;
        let mut batch = Blocks::default();
        let pairs = (0..count).map(|at| (here.at(at) as usize, there.at(at) as usize));
        batch.note(&here, &there, count);
        batch.batch.push_indexed(&self.local.lock(), &far.remote.lock(), pairs);
        Ok(batch)
    }
}
