//! The allocations that a device has exported. Each has one key, however many regions lie in it.
//!
//! Ascend lets only listed processes import an allocation, and its exporter must close the key.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;

use super::driver::{AclDriver, EXPORT_TO_LISTED, IpcKey};
use crate::device::vendor::call;
use crate::error::{Error, Result};

/// Peers that restart have new numbers, so only the latest stay listed.
const MOST_IMPORTERS: usize = 64;

struct ExportedKey {
    handle: [u8; 64],
    regions: usize,
    importers: Vec<i32>,
}

/// By each allocation's address.
#[derive(Default)]
pub(super) struct ExportedKeys(HashMap<u64, ExportedKey>);

pub(super) fn key_of(handle: &[u8; 64]) -> IpcKey {
    std::array::from_fn(|at| handle.get(at).copied().unwrap_or(0))
}

impl ExportedKeys {
    pub(super) fn add(&mut self, driver: &AclDriver, allocation: Range<u64>) -> Result<[u8; 64]> {
        let Range { start, end } = allocation;
        let known = match self.0.entry(start) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let (mut key, len): (IpcKey, _) = ([0; _], (end - start) as usize);
                let (to, room) = (&raw mut key, size_of::<IpcKey>());
                // SAFETY: it writes at most `room` bytes.
                unsafe {
                    call!(driver, aclrtIpcMemGetExportKey(start, len, to, room, EXPORT_TO_LISTED))
                }?;
                let [handle @ .., _nul] = key;
                place.insert(ExportedKey { handle, regions: 0, importers: Vec::new() })
            }
        };
        known.regions += 1;
        Ok(known.handle)
    }

    pub(super) fn admit(
        &mut self,
        driver: &AclDriver,
        start: u64,
        importer: Option<u32>,
    ) -> Result<()> {
        let unknown = || Error::unsupported("the peer has not used an NPU on this lane yet");
        let importer = importer.ok_or_else(unknown)? as i32;
        let ExportedKey { handle, importers, .. } = self.0.get_mut(&start).expect("it is exported");
        if importers.contains(&importer) {
            return Ok(());
        }
        let mut listed: Vec<_> =
            [importer].into_iter().chain(importers.iter().copied()).take(MOST_IMPORTERS).collect();
        let (key, count) = (key_of(handle), listed.len());
        // SAFETY: the key ends in a NUL, and the list has `count` items.
        unsafe { call!(driver, aclrtIpcMemSetImportPid(&key, listed.as_mut_ptr(), count)) }?;
        *importers = listed;
        Ok(())
    }

    pub(super) fn remove(&mut self, driver: &AclDriver, start: u64) -> Result<()> {
        let Entry::Occupied(mut known) = self.0.entry(start) else { return Ok(()) };
        known.get_mut().regions -= 1;
        if known.get().regions > 0 {
            return Ok(());
        }
        // SAFETY: the key ends in a NUL.
        unsafe { call!(driver, aclrtIpcMemClose(&key_of(&known.remove().handle))) }
    }
}
