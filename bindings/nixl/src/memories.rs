//! An agent's registered memory, and its peers' descriptors.
//!
//! NIXL knows each by a number, and not by a pointer. It keeps such numbers in prepared lists after the
//! memory has gone, and a number that is stale gives only an error.

use std::collections::HashMap;

use futures::executor::block_on;
use rustix_futex_sync::{Mutex, RwLock};
use towline::{Batch, Descriptor, Engine, Error, ErrorKind, Grant, Region, Result};
use towline_bindings::{Place, in_block, invalid};

/// As NIXL lays it out.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Range {
    pub(crate) address: u64,
    pub(crate) len: u64,
    _device: u64,
}

/// One side of a block, as NIXL lays it out.
#[repr(C)]
pub(crate) struct Block {
    range: Range,
    memory: usize,
}

struct Registered {
    address: u64,
    region: Region,
    grant: Grant,
}

#[derive(Default)]
struct Table {
    last_id: usize,
    local: HashMap<usize, Registered>,
    /// Each with its first byte's address. Our own memory is here too, for transfers to ourselves.
    remote: HashMap<usize, (u64, Descriptor)>,
}

#[derive(Default)]
pub(crate) struct Memories {
    table: RwLock<Table>,
    /// Each range's number, and how often it is registered. It has one number and one grant, because NIXL
    /// does not tell two registrations of a range apart. This lock is held for a whole change, which may
    /// be slow.
    by_range: Mutex<HashMap<(u64, u64), (usize, usize)>>,
}

fn gone(whose: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("{whose} memory is no longer registered"))
}

impl Table {
    fn add_remote(&mut self, address: u64, descriptor: Descriptor) -> usize {
        self.last_id += 1;
        self.remote.insert(self.last_id, (address, descriptor));
        self.last_id
    }
}

impl Memories {
    /// # Safety
    ///
    /// The memory must stay mapped, with the rights that it has now, until it is deregistered.
    #[allow(unsafe_code)]
    pub(crate) unsafe fn register(
        &self,
        engine: &Engine,
        range: Range,
        place: Place,
    ) -> Result<usize> {
        let (Range { address, len, .. }, mut by_range) = (range, self.by_range.lock());
        if let Some((id, count)) = by_range.get_mut(&(address, len)) {
            *count += 1;
            return Ok(*id);
        }
        // SAFETY: the caller's promise is the same, and no reference points into the memory.
        let (region, access) =
            unsafe { towline_bindings::lend_range(engine, address, len, place) }?;
        let grant = region.grant(.., access)?;
        let mut table = self.table.write();
        let id = table.add_remote(address, grant.descriptor());
        table.local.insert(id, Registered { address, region, grant });
        by_range.insert((address, len), (id, 1));
        Ok(id)
    }

    /// It is a fence, once the range has been deregistered as often as it was registered.
    pub(crate) fn deregister(&self, id: usize) -> Result<()> {
        let (mut by_range, mut table) = (self.by_range.lock(), self.table.write());
        let range = table.local.get(&id).map(|it| (it.address, it.region.len()));
        let range = range.ok_or_else(|| gone("the"))?;
        if let Some((_, count @ 2..)) = by_range.get_mut(&range) {
            *count -= 1;
            return Ok(());
        }
        by_range.remove(&range);
        table.remote.remove(&id);
        let registered = table.local.remove(&id).ok_or_else(|| gone("the"))?;
        drop(table);
        block_on(registered.region.deregister())
    }

    pub(crate) fn descriptor(&self, id: usize) -> Result<Descriptor> {
        self.table.read().local.get(&id).map(|it| it.grant.descriptor()).ok_or_else(|| gone("the"))
    }

    pub(crate) fn load(&self, range: Range, descriptor: &[u8]) -> Result<usize> {
        let descriptor = Descriptor::from_bytes(descriptor)?;
        Ok(self.table.write().add_remote(range.address, descriptor))
    }

    /// Our own memory stays until it is deregistered.
    pub(crate) fn unload(&self, id: usize) {
        let mut table = self.table.write();
        if !table.local.contains_key(&id) {
            table.remote.remove(&id);
        }
    }

    pub(crate) fn batch(&self, local: &[Block], remote: &[Block]) -> Result<Batch> {
        let (table, mut batch) = (self.table.read(), Batch::with_capacity(local.len()));
        // Most blocks are in the same two memories as the block before.
        let mut last = None;
        for (index, (here, there)) in local.iter().zip(remote).enumerate() {
            let ids = (here.memory, there.memory);
            let (ours, (start, theirs)) = match last {
                Some((known, found)) if known == ids => found,
                _ => {
                    let ours = table.local.get(&ids.0).ok_or_else(|| gone("the local"))?;
                    let theirs = table.remote.get(&ids.1).ok_or_else(|| gone("the remote"))?;
                    last.insert((ids, (ours, theirs))).1
                }
            };
            if here.range.len != there.range.len {
                return Err(in_block(index, &invalid("its two sides differ in length")));
            }
            // The batch checks the bounds.
            let from = here.range.address.wrapping_sub(ours.address);
            batch.push(
                &ours.region,
                from,
                theirs,
                there.range.address.wrapping_sub(*start),
                here.range.len,
            );
        }
        Ok(batch)
    }
}
