//! The caller's registered memory, by id and by address.
//!
//! Any thread may use the `Registry`. Transfers read its table, and registrations change it one at a
//! time.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use rustix_futex_sync::{Mutex, RwLock, RwLockReadGuard};
use towline::{Access, Descriptor, Engine, Error, ErrorKind, Grant, Region, Result};

use crate::lend::{Place, check_range, lend_range};
use crate::ranges::Ranges;

/// A registered region. Every peer may use all of it, if it is published.
pub struct Entry {
    pub id: u64,
    pub region: Region,
    /// Gives the region's address and length.
    pub descriptor: Descriptor,
    _grant: Grant,
}

/// What happens when memory is registered again.
#[derive(Clone, Copy)]
pub enum Overlap {
    Refused,
    /// Ranges may overlap, but each start has one length. The same range gives the same id.
    OneForEachStart,
}

#[derive(Default)]
pub struct Table {
    /// An entry stays here until its fence has ended, so that a second call to remove it waits too.
    by_id: HashMap<u64, Arc<Entry>>,
    by_address: Ranges<Arc<Entry>>,
    /// The address and id of each empty region. Many may have one address, such as 0.
    empty: BTreeSet<(u64, u64)>,
}

impl Table {
    pub fn get(&self, id: u64) -> Result<&Entry> {
        let unknown = || Error::new(ErrorKind::NotFound, format!("no region has the id {id}"));
        self.by_id.get(&id).map(Arc::as_ref).ok_or_else(unknown)
    }

    /// For each address, the id of a region that starts there. One that is named again gives the next, if it has
    /// several.
    pub fn ids_at(&self, addresses: &[u64]) -> Vec<Result<u64>> {
        let all_at = |address: u64| {
            let empty = self.empty.range((address, 0)..=(address, u64::MAX)).map(|&(_, id)| id);
            self.by_address.starting_at(address).map(|entry| entry.id).into_iter().chain(empty)
        };
        let mut unnamed = HashMap::new();
        let id_at = |&address: &u64| {
            let next = unnamed.entry(address).or_insert_with(|| all_at(address)).next();
            let unknown =
                || Error::new(ErrorKind::NotFound, format!("no region starts at {address:#x}"));
            next.or_else(|| all_at(address).next()).ok_or_else(unknown)
        };
        addresses.iter().map(id_at).collect()
    }

    /// A region that holds the whole block, and the block's offset in it.
    pub fn holding(&self, address: u64, len: u64) -> Result<(&Entry, u64)> {
        let entry = self.by_address.holding(address, len).next();
        let entry = entry.ok_or_else(|| not_held(address, len))?;
        Ok((entry, address - entry.descriptor.address()))
    }

    /// The block's pieces, each with its region, its offset there and its length. A block that lies across
    /// adjacent regions has several, and an empty one has none.
    pub fn pieces(&self, address: u64, len: u64) -> Result<Vec<(&Region, u64, u64)>> {
        let pieces = self.by_address.pieces(address, len).map_err(|_| not_held(address, len))?;
        Ok(pieces.into_iter().map(|(entry, offset, len)| (&entry.region, offset, len)).collect())
    }
}

fn not_held(address: u64, len: u64) -> Error {
    Error::new(ErrorKind::NotFound, format!("no local region holds {len} bytes at {address:#x}"))
}

pub struct Registry {
    engine: Engine,
    table: RwLock<Table>,
    /// This lock is held for a whole registration, which may be slow. The table's lock is not, so
    /// transfers need not wait.
    last_id: Mutex<u64>,
}

impl Registry {
    pub(crate) fn new(engine: Engine) -> Self {
        Self { engine, table: RwLock::default(), last_id: Mutex::new(0) }
    }

    /// Locks the table for reading. Hold the guard only briefly.
    pub fn table(&self) -> RwLockReadGuard<'_, Table> {
        self.table.read()
    }

    /// Registers the caller's memory, and gives its id. Ids start at 1.
    ///
    /// # Safety
    ///
    /// The memory must stay mapped, with the rights that it has now, until it is removed or the node
    /// is closed. No Rust reference may point into it.
    #[allow(unsafe_code)]
    pub unsafe fn lend(
        &self,
        address: u64,
        len: u64,
        place: Place,
        overlap: Overlap,
        publishes: bool,
    ) -> Result<u64> {
        check_range(address, len)?;
        let mut last_id = self.last_id.lock();
        if len > 0
            && let Some(id) = self.earlier(address, len, overlap)?
        {
            return Ok(id);
        }
        // SAFETY: the caller keeps the pages as they are until `remove` or `clear` has deregistered
        // the region.
        let (region, access) = unsafe { lend_range(&self.engine, address, len, place) }?;
        self.add(region, access, publishes && len > 0, &mut last_id).map(|entry| entry.id)
    }

    fn earlier(&self, address: u64, len: u64, overlap: Overlap) -> Result<Option<u64>> {
        let table = self.table();
        let found = match overlap {
            Overlap::Refused => table.by_address.overlapping(address, len).next(),
            Overlap::OneForEachStart => table.by_address.starting_at(address),
        };
        let Some(entry) = found else { return Ok(None) };
        let (start, size) = (entry.descriptor.address(), entry.descriptor.len());
        if matches!(overlap, Overlap::OneForEachStart) && size == len {
            return Ok(Some(entry.id));
        }
        let message =
            format!("{len} bytes at {address:#x} overlap the {size} registered at {start:#x}");
        Err(Error::new(ErrorKind::AlreadyExists, message))
    }

    /// Allocates, registers and publishes memory, and gives its address.
    pub fn allocate(&self, len: u64) -> Result<u64> {
        let region = self.engine.alloc(len.max(1))?;
        let entry = self.add(region, Access::ReadWrite, true, &mut self.last_id.lock())?;
        Ok(entry.descriptor.address())
    }

    fn add(
        &self,
        region: Region,
        access: Access,
        publishes: bool,
        last_id: &mut u64,
    ) -> Result<Arc<Entry>> {
        let grant = region.grant(.., access)?;
        let _grant = if publishes { grant.publish_unnamed()? } else { grant };
        *last_id += 1;
        let (id, descriptor) = (*last_id, _grant.descriptor());
        let entry = Arc::new(Entry { id, region, descriptor, _grant });
        let mut table = self.table.write();
        table.by_id.insert(id, Arc::clone(&entry));
        match descriptor.len() {
            0 => _ = table.empty.insert((descriptor.address(), id)),
            len => table.by_address.insert(descriptor.address(), len, Arc::clone(&entry)),
        }
        Ok(entry)
    }

    /// Blocks until the memory of these regions may be freed. Unknown ids are ignored. After an error
    /// it must not be freed.
    pub fn remove(&self, ids: &[u64]) -> Result<()> {
        let mut leaving = Vec::new();
        let mut table = self.table.write();
        for id in ids {
            let Some(entry) = table.by_id.get(id).cloned() else { continue };
            let (address, len) = (entry.descriptor.address(), entry.descriptor.len());
            table.empty.remove(&(address, entry.id));
            if table.by_address.starting_at(address).is_some_and(|listed| listed.id == entry.id) {
                table.by_address.remove(address, len);
            }
            leaving.push(entry);
        }
        drop(table);
        // All fences begin before any is awaited, so that a frozen peer delays them only once.
        let fences: Vec<_> = leaving.iter().map(|entry| entry.region.deregister()).collect();
        let fenced = futures::executor::block_on(futures::future::join_all(fences));
        let mut table = self.table.write();
        leaving.iter().for_each(|entry| drop(table.by_id.remove(&entry.id)));
        fenced.into_iter().collect()
    }

    pub(crate) fn clear(&self) -> Result<()> {
        let ids: Vec<u64> = self.table().by_id.keys().copied().collect();
        self.remove(&ids)
    }
}
