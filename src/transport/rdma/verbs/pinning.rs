//! Registers memory with one device.
#![allow(unsafe_code)]

use super::device::VerbsDevice;
use super::ffi::{MemoryRegion, failed, sys};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Pins;
use crate::transport::rdma::registration::{PinnedPart, RegionPart, Registrar};

impl Pins for MemoryRegion {
    fn unpin(self: Box<Self>) -> bool {
        self.deregister().is_ok()
    }
}

impl Registrar for VerbsDevice {
    fn nics(&self) -> usize {
        self.ports.len()
    }

    fn longest_part(&self) -> u64 {
        self.context.limits.region_bytes
    }

    fn pin(&self, part: &RegionPart<'_>) -> Result<PinnedPart> {
        let (name, memory) = (self.name(), part.memory);
        if self.has_failed() {
            return Err(Error::new(ErrorKind::Io, format!("{name} has failed")));
        }
        let writes = sys::IBV_ACCESS_LOCAL_WRITE | sys::IBV_ACCESS_REMOTE_WRITE;
        let mut access =
            sys::IBV_ACCESS_REMOTE_READ | if memory.is_writable() { writes } else { 0 };
        // A device or kernel without relaxed ordering ignores the flag.
        access |= if self.relaxed_ordering { sys::IBV_ACCESS_RELAXED_ORDERING } else { 0 };
        // SAFETY: the bytes outlive their pins, and are never behind a reference.
        let by = |dma_buf| unsafe { self.context.register(part.start, part.len, dma_buf, access) };
        // Try the dma-buf first. Registering GPU memory by address needs the driver's peer-memory module.
        let pinned =
            part.dma_buf.and_then(|dma_buf| by(Some(dma_buf)).ok()).map_or_else(|| by(None), Ok);
        let pin = pinned.map_err(|error| {
            let len = memory.len();
            let doing = match memory.device() {
                Some(_) => format!("cannot register {len} bytes of GPU memory with {name}, by dma-buf or a peer-memory module such as nvidia-peermem"),
                None => format!("cannot register {len} bytes of locked memory with {name}"),
            };
            failed(doing, &error)
        })?;
        let (local_key, remote_key) = (pin.local_key.into(), pin.remote_key.into());
        Ok(PinnedPart { local_key, remote_key, pin: Box::new(pin) })
    }
}
