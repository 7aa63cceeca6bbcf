//! A peer's request, checked against the grants before any byte is touched.

use std::iter::once;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{GrantEntry, GrantTarget, Grants};
use crate::error::{Error, ErrorKind};
use crate::id::GrantId;
use crate::limits;
use crate::memory::backing::Memory;
use crate::memory::fits;
use crate::memory::scatter::Scatter;
use crate::runtime::wakers;
use crate::wire::frame::{self, Extent, ExtentTable, FrameKind, HEADER, Header};
use crate::wire::{Access, fault, field};

/// A request whose grants all exist and allow the access, and whose extents all lie within their grants.
pub(crate) struct CheckedRequest<'a> {
    table: ExtentTable<'a>,
    entries: Vec<Arc<GrantEntry>>,
}

impl<'a> CheckedRequest<'a> {
    pub(crate) fn check(
        grants: &Grants,
        table: ExtentTable<'a>,
        wanted: Access,
    ) -> Result<Self, ErrorKind> {
        let entries = grants.get(table.keys()).ok_or(ErrorKind::Revoked)?;
        if !entries.iter().all(|entry| entry.descriptor.access.allows(wanted)) {
            return Err(ErrorKind::AccessDenied);
        }
        entries.iter().try_for_each(|entry| entry.check_ready())?;
        let request = Self { table, entries };
        let in_bounds = |(entry, extent): (&GrantEntry, Extent)| {
            fits(extent.offset, extent.len.into(), entry.descriptor.len)
        };
        if !request.extents().all(in_bounds) {
            return Err(ErrorKind::OutOfBounds);
        }
        Ok(request)
    }

    fn extents(&self) -> impl Iterator<Item = (&GrantEntry, Extent)> {
        self.table.extents().map(|extent| (&*self.entries[usize::from(extent.key)], extent))
    }

    /// Whether the request must be served by `read_blocking` instead of `place`. Files are never
    /// writable.
    pub(crate) fn reads_a_file(&self) -> bool {
        self.entries.iter().any(|entry| matches!(entry.target, GrantTarget::File(_)))
    }

    pub(crate) fn place(&self, scatter: &mut Scatter) {
        self.entries.iter().for_each(|entry| scatter.require(&entry.gate));
        // A single grant of a range is the common case, so it gets a faster loop.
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

    pub(crate) fn entries(&self) -> &[Arc<GrantEntry>] {
        &self.entries
    }

    /// Calls `take` with the region, offset and length of each piece of the payload, for as long as it says so.
    /// True if it has taken all. A file has no such pieces.
    pub(crate) fn take_pieces(&self, mut take: impl FnMut(&Arc<Memory>, u64, u64) -> bool) -> bool {
        let is_whole =
            self.extents().all(|(entry, Extent { offset, len, .. })| match &entry.target {
                GrantTarget::Range { memory, start, .. } => {
                    take(memory, start + offset, len.into())
                }
                GrantTarget::Blocks { plan, .. } => {
                    plan.stretch(offset, len.into()).groups(plan.list()).all(|group| {
                        group
                            .local()
                            .all(|(offset, len)| take(plan.region(group.region), offset, len))
                    })
                }
                GrantTarget::File(_) => false,
            });
        if is_whole {
            self.extents().for_each(|(entry, extent)| count_served(entry, extent));
        }
        is_whole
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
            if let GrantTarget::File(file) = &entry.target {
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
            GrantTarget::File(file) => file.check_unchanged(),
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
    frame::encode_request(FrameKind::Read, 0, once((grant, once((offset, len)))), &mut read);
    let table = ExtentTable::decode(&Header::decode(&field(&read, 0))?, &read[HEADER..])?;
    let request = CheckedRequest::check(grants, table, Access::Read);
    request.and_then(|request| request.read_blocking(&mut bytes)).map_err(fault::refused)?;
    Ok(xxhash_rust::xxh3::xxh3_128(&bytes))
}

fn count_served(entry: &GrantEntry, extent: Extent) {
    if let GrantTarget::Blocks { served: Some(served), .. } = &entry.target {
        served.fetch_add(extent.len.into(), Ordering::Relaxed);
    }
}

fn place(entry: &GrantEntry, extent: Extent, scatter: &mut Scatter) {
    let len = u64::from(extent.len);
    match &entry.target {
        GrantTarget::Range { memory, start, .. } => {
            scatter.extend(memory, once((start + extent.offset, len)))
        }
        GrantTarget::Blocks { plan, .. } => {
            count_served(entry, extent);
            plan.place(plan.stretch(extent.offset, len), scatter);
        }
        GrantTarget::File(_) => unreachable!("files have no place in memory"),
    }
}
