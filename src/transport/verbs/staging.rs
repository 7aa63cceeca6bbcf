//! Registered buffers for what a peer's NIC cannot read in place: files, and very small blocks.

use std::sync::Arc;

use rustix_futex_sync::Mutex;

use super::fabric::Fabric;
use crate::descriptor::Access;
use crate::error::{Error, ErrorKind, Result};
use crate::limits;
use crate::memory::{Memory, Request};
use crate::wire::fault;
use crate::wire::frame::{Header, Table};
use crate::wire::keys::KeyMap;

const SMALLEST: u64 = 64 << 10;

/// The spare buffers, oldest first, since registering costs more than filling.
#[derive(Default)]
pub(super) struct Staging(Mutex<Vec<Arc<Memory>>>);

/// A filled buffer, which goes back when this is dropped.
pub(super) struct Staged {
    buffer: Option<Arc<Memory>>,
    fabric: Arc<Fabric>,
}

/// Copies a request's payload to a buffer. Slow.
pub(super) fn stage(
    fabric: Arc<Fabric>,
    header: &Header,
    table: &[u8],
) -> Result<(KeyMap, Staged)> {
    let mut bytes = Vec::new();
    Request::check(&fabric.grants, Table::decode(header, table)?, Access::Read)
        .and_then(|request| request.read_blocking(&mut bytes))
        .map_err(fault::refused)?;
    let len = bytes.len() as u64;
    let buffer = take(&fabric, len.next_power_of_two().max(SMALLEST))
        .map_err(|error| Error::new(ErrorKind::Unsupported, error.message()))?;
    buffer.copy_in(0, &bytes)?;
    let mut map = KeyMap::new(fabric.nics.len());
    map.extend(&buffer.keys()?.remote, 0, len);
    Ok((map, Staged { buffer: Some(buffer), fabric }))
}

fn take(fabric: &Fabric, size: u64) -> Result<Arc<Memory>> {
    let mut spare = fabric.staging.0.lock();
    if let Some(at) = spare.iter().position(|buffer| buffer.len() == size) {
        return Ok(spare.remove(at));
    }
    drop(spare);
    let mut buffer = Memory::allocate(&fabric.grants, size)?;
    fabric.pin(&mut buffer).map(|()| Arc::new(buffer))
}

impl Drop for Staged {
    fn drop(&mut self) {
        let mut spare = self.fabric.staging.0.lock();
        spare.extend(self.buffer.take());
        while spare.iter().map(|buffer| buffer.len()).sum::<u64>() > limits::SPARE_STAGING_BYTES {
            spare.remove(0);
        }
    }
}
