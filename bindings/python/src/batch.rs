//! Builds batches and messages from Python's lists of offsets and lengths.

use pyo3::prelude::*;
use rustix_futex_sync::Mutex;

use crate::descriptor::Descriptor;
use crate::errors::invalid;
use crate::numbers::Numbers;
use crate::region::Region;

/// The number of blocks, on which all the lists must agree. Each comes with its argument's name, for the
/// error.
pub(crate) fn count_blocks(lists: &[(&str, &Numbers)]) -> PyResult<usize> {
    let counts = || lists.iter().filter_map(|(_, list)| list.count());
    if counts().min() != counts().max() {
        let counts: Vec<String> = lists
            .iter()
            .filter_map(|(name, list)| Some(format!("{name} has {}", list.count()?)))
            .collect();
        return Err(invalid(format!("the lists differ in length: {}", counts.join(", "))));
    }
    Ok(counts().next().unwrap_or(1))
}

fn lengths_or_rest(
    lengths: Option<Numbers>,
    region: &towline::Region,
    offsets: &Numbers,
) -> PyResult<Numbers> {
    match (lengths, offsets) {
        (Some(lengths), _) => Ok(lengths),
        (None, Numbers::One(offset)) => Ok(Numbers::One(region.len().saturating_sub(*offset))),
        (None, Numbers::Many(_)) => Err(invalid("a list of offsets needs lengths")),
    }
}

pub(crate) fn message(
    region: &Region,
    offsets: &Numbers,
    lengths: Option<Numbers>,
) -> PyResult<towline::Blocks> {
    let (region, mut blocks) = (region.0.get()?, towline::Blocks::new());
    let lengths = lengths_or_rest(lengths, region, offsets)?;
    for index in 0..count_blocks(&[("offsets", offsets), ("lengths", &lengths)])? {
        blocks.push(region, offsets.at(index), lengths.at(index));
    }
    Ok(blocks)
}

#[derive(Clone, Default)]
pub(crate) struct Blocks {
    pub(crate) batch: towline::Batch,
    /// Whether several blocks were given a single offset: locally, and at the peer. That is an error on
    /// the side that is written.
    shares_offset: [bool; 2],
}

impl Blocks {
    pub(crate) fn note(&mut self, here: &Numbers, there: &Numbers, count: usize) {
        for (shares_offset, places) in self.shares_offset.iter_mut().zip([here, there]) {
            *shares_offset |= count > 1 && places.count().is_none();
        }
    }

    pub(crate) fn for_direction(self, writes: bool) -> PyResult<towline::Batch> {
        if self.shares_offset[usize::from(writes)] {
            let side = if writes { "remote" } else { "local" };
            return Err(invalid(format!(
                "several blocks have one {side} destination; give a list"
            )));
        }
        Ok(self.batch)
    }
}

#[pyclass(frozen, module = "towline._native")]
pub(crate) struct Batch(pub(crate) Mutex<Blocks>);

#[pymethods]
impl Batch {
    #[new]
    fn new() -> Self {
        Self(Mutex::default())
    }

    fn add(
        &self,
        local: &Region,
        remote: &Descriptor,
        here: Numbers,
        there: Numbers,
        lengths: Option<Numbers>,
    ) -> PyResult<()> {
        let local = local.0.get()?;
        let lengths = lengths_or_rest(lengths, local, &here)?;
        let lists = [("local_offsets", &here), ("remote_offsets", &there), ("lengths", &lengths)];
        let count = count_blocks(&lists)?;
        let mut blocks = self.0.lock();
        blocks.note(&here, &there, count);
        for index in 0..count {
            blocks.batch.push(local, here.at(index), &remote.0, there.at(index), lengths.at(index));
        }
        Ok(())
    }

    /// Each axis is a count, a local stride and a remote one.
    fn add_strided(
        &self,
        local: &Region,
        remote: &Descriptor,
        block: (u64, u64, u64),
        axes: Vec<(u64, u64, u64)>,
    ) -> PyResult<()> {
        let axes: Vec<_> = axes
            .into_iter()
            .map(|(count, local, remote)| towline::Stride { count, local, remote })
            .collect();
        let ((here, there, len), mut blocks) = (block, self.0.lock());
        for axis in axes.iter().filter(|axis| axis.count > 1) {
            blocks.shares_offset[0] |= axis.local == 0;
            blocks.shares_offset[1] |= axis.remote == 0;
        }
        blocks.batch.push_strided(local.0.get()?, here, &remote.0, there, len, &axes);
        Ok(())
    }
}
