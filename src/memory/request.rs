//! A peer's request, checked against the grants before any byte is touched.

use std::iter::once;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{Entry, Grants, Scatter, Target, fits};
use crate::descriptor::Access;
use crate::error::{Error, ErrorKind};
use crate::id::GrantId;
use crate::interner::Interner;
use crate::limits;
use crate::sync::Gate;
use crate::wakers;
use crate::wire::frame::{self, Extent, HEADER, Header, Kind, Table};
use crate::wire::keys::KeyMap;
use crate::wire::{fault, field};

/// Every grant exists and allows the access, and every extent lies within its grant.
pub(crate) struct Request<'a> {
    table: Table<'a>,
    entries: Vec<Arc<Entry>>,
}

impl<'a> Request<'a> {
    pub(crate) fn check(
        grants: &Grants,
        table: Table<'a>,
        wanted: Access,
    ) -> Result<Self, ErrorKind> {
        let entries = grants.get(table.keys()).ok_or(ErrorKind::Revoked)?;
        if !entries.iter().all(|entry| entry.descriptor.access.allows(wanted)) {
            return Err(ErrorKind::AccessDenied);
        }
        entries.iter().try_for_each(|entry| entry.check_ready())?;
        let request = Self { table, entries };
        let in_bounds = |(entry, extent): (&Entry, Extent)| {
            fits(extent.offset, extent.len.into(), entry.descriptor.len)
        };
        if !request.extents().all(in_bounds) {
            return Err(ErrorKind::OutOfBounds);
        }
        Ok(request)
    }

    fn extents(&self) -> impl Iterator<Item = (&Entry, Extent)> {
        self.table.extents().map(|extent| (&*self.entries[usize::from(extent.key)], extent))
    }

    /// Whether it must go through `read_blocking` and not `place`. Files are never writable.
    pub(crate) fn reads_a_file(&self) -> bool {
        self.entries.iter().any(|entry| matches!(entry.target, Target::File(_)))
    }

    pub(crate) fn place(&self, scatter: &mut Scatter) {
        self.entries.iter().for_each(|entry| scatter.require(&entry.gate));
        // One range is the common case, and gets a loop of its own.
        if let [entry] = self.entries.as_slice()
            && let Some((memory, start)) = entry.range()
        {
            scatter.extend(
                memory,
                self.table.extents().map(|extent| (start + extent.offset, extent.len.into())),
            );
        } else {
            self.extents().for_each(|(entry, extent)| place(entry, extent, scatter));
        }
    }

    /// Where RDMA finds the requested bytes of a message, with its grant and the gates that guard them. Nothing
    /// if they are not all registered, or are in more pieces than a map holds.
    pub(crate) fn map_message(
        &self,
        mut map: KeyMap,
    ) -> Option<(KeyMap, Arc<Entry>, Vec<Arc<Gate>>)> {
        let [entry] = self.entries.as_slice() else { return None };
        let Target::Message { plan, served } = &entry.target else { return None };
        let mut gates = Interner::default();
        gates.index(None, || Arc::clone(&entry.gate));
        for extent in self.table.extents() {
            for group in plan.stretch(extent.offset, extent.len.into()).groups(plan.list()) {
                let memory = plan.region(group.region);
                gates.index(Some(group.region), || Arc::clone(memory.gate()));
                let keys = &memory.keys().ok()?.remote;
                group.local().all(|(offset, len)| map.extend(keys, offset, len)).then_some(())?;
            }
        }
        served.fetch_add(self.table.bytes().into(), Ordering::Relaxed);
        Some((map, Arc::clone(entry), gates.values().to_vec()))
    }

    /// Appends the requested bytes to `out`, waiting for the disk where it must. Each extent has
    /// its own lease, so that the fence of a region never waits for a file.
    pub(crate) fn read_blocking(&self, out: &mut Vec<u8>) -> Result<(), ErrorKind> {
        wakers::postponed(|| self.read_extents(out))
    }

    fn read_extents(&self, out: &mut Vec<u8>) -> Result<(), ErrorKind> {
        out.reserve(self.table.bytes() as usize);
        let mut scatter = Scatter::default();
        for (entry, extent) in self.extents() {
            let (start, len) = (out.len(), extent.len as usize);
            if let Target::File(file) = &entry.target {
                let _lease = entry.gate.enter().ok_or(ErrorKind::Revoked)?;
                out.resize(start + len, 0);
                file.read(extent.offset, &mut out[start..])?;
            } else {
                scatter.require(&entry.gate);
                place(entry, extent, &mut scatter);
                if !scatter.enter() {
                    return Err(ErrorKind::Revoked);
                }
                scatter.copy_out_blocking(out).map_err(|error| error.kind())?;
                scatter.clear();
            }
        }
        self.entries.iter().try_for_each(|entry| match &entry.target {
            Target::File(file) => file.check_unchanged(),
            _ => Ok(()),
        })
    }
}

/// The hash of granted bytes as they are now. It blocks.
pub(super) fn checksum(
    grants: &Grants,
    grant: GrantId,
    offset: u64,
    len: u64,
) -> Result<u128, Error> {
    if !(1..=limits::SLICE_BYTES as u64).contains(&len) {
        let message = format!("a checksum covers 1 to {} bytes, not {len}", limits::SLICE_BYTES);
        return Err(Error::invalid(message));
    } else if !fits(offset, len, u64::MAX) {
        return Err(fault::refused(ErrorKind::OutOfBounds));
    }
    let (mut read, mut bytes) = (Vec::new(), Vec::new());
    frame::encode_request(Kind::Read, 0, once((grant, once((offset, len)))), &mut read);
    let table = Table::decode(&Header::decode(&field(&read, 0))?, &read[HEADER..])?;
    let request = Request::check(grants, table, Access::Read);
    request.and_then(|request| request.read_blocking(&mut bytes)).map_err(fault::refused)?;
    Ok(xxhash_rust::xxh3::xxh3_128(&bytes))
}

fn place(entry: &Entry, extent: Extent, scatter: &mut Scatter) {
    let len = u64::from(extent.len);
    match &entry.target {
        Target::Range { memory, start, .. } => {
            scatter.extend(memory, once((start + extent.offset, len)))
        }
        Target::Message { plan, served } => {
            served.fetch_add(len, Ordering::Relaxed);
            plan.place(plan.stretch(extent.offset, len), scatter);
        }
        Target::File(_) => unreachable!("files have no place in memory"),
    }
}
