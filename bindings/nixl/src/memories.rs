//! An agent's registered memory, and its peers' descriptors.
//!
//! NIXL knows each by a number, and not by a pointer. It keeps such numbers in prepared lists after the
//! memory has gone, and a number that is stale gives only an error.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use futures::executor::block_on;
use rustix_futex_sync::{Mutex, RwLock};
use towline::{Access, Batch, Descriptor, Engine, Error, ErrorKind, Grant, Region, Result};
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
    local: HashMap<usize, Arc<Registered>>,
    /// Each with its first byte's address. Our own memory is here too, for transfers to ourselves.
    remote: HashMap<usize, (u64, Descriptor)>,
}

#[derive(Default)]
pub(crate) struct Memories {
    table: RwLock<Table>,
    /// A range that is registered twice has one grant, because NIXL refuses metadata with two descriptors
    /// for one range. This lock is held for a whole change, which may be slow.
    by_range: Mutex<HashMap<(u64, u64), Weak<Registered>>>,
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
        let registered = match by_range.get(&(address, len)).and_then(Weak::upgrade) {
            Some(earlier) => earlier,
            None => {
                let (region, access) = match len {
                    0 => (engine.alloc(0)?, Access::ReadWrite),
                    // SAFETY: the caller's promise is the same, and no reference points into the memory.
                    _ => unsafe { towline_bindings::lend_range(engine, address, len, place) }?,
                };
                Arc::new(Registered { address, grant: region.grant(.., access)?, region })
            }
        };
        by_range.insert((address, len), Arc::downgrade(&registered));
        let mut table = self.table.write();
        let id = table.add_remote(address, registered.grant.descriptor());
        table.local.insert(id, registered);
        Ok(id)
    }

    /// It is a fence, unless the same range is still registered under another number.
    pub(crate) fn deregister(&self, id: usize) -> Result<()> {
        let mut by_range = self.by_range.lock();
        self.unload(id);
        let registered = self.table.write().local.remove(&id).ok_or_else(|| gone("the"))?;
        let Some(Registered { address, region, .. }) = &Arc::into_inner(registered) else {
            return Ok(());
        };
        by_range.remove(&(*address, region.len()));
        block_on(region.deregister())
    }

    pub(crate) fn descriptor(&self, id: usize) -> Result<Descriptor> {
        self.table.read().local.get(&id).map(|it| it.grant.descriptor()).ok_or_else(|| gone("the"))
    }

    pub(crate) fn load(&self, range: Range, descriptor: &[u8]) -> Result<usize> {
        let descriptor = Descriptor::from_bytes(descriptor)?;
        Ok(self.table.write().add_remote(range.address, descriptor))
    }

    pub(crate) fn unload(&self, id: usize) {
        self.table.write().remote.remove(&id);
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
