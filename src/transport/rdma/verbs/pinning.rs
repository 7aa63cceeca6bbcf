//! Registers a region with every device, and finds out which of them are near it.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use super::device::VerbsDevice;
use super::ffi::{MemoryRegion, failed, sys};
use super::nearness;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::limits;
use crate::memory::{Memory, Pins};
use crate::transport::rdma::keys::{KeyMap, RegionKeys};

impl Pins for Vec<MemoryRegion> {
    fn unpin(self: Box<Self>) -> bool {
        self.into_iter().filter_map(|region| region.deregister().err()).count() == 0
    }
}

/// Implements `Provider::register`. A region that is too long for one registration gets several.
pub(super) fn register(
    devices: &[Arc<VerbsDevice>],
    config: &Config,
    memory: &Memory,
) -> Result<(RegionKeys, Box<dyn Pins>)> {
    let len = memory.len();
    let piece =
        devices.iter().map(|device| device.context.limits.region_bytes).fold(u64::MAX, u64::min);
    // With pieces whose length is a power of two, an aligned block does not straddle two.
    let piece = 1u64 << piece.max(1).ilog2();
    if len.div_ceil(piece) > limits::REGION_PIECES {
        let message = format!(
            "cannot register {len} bytes for RDMA: a region is at most {} registrations, of {piece} bytes here",
            limits::REGION_PIECES
        );
        return Err(Error::over_limit(message));
    }
    let nics = || devices.iter().flat_map(|device| device.ports.iter().map(move |_| device));
    let (mut local, mut pins) = (KeyMap::new(nics().count()), Vec::new());
    let mut remote = local.clone();
    let writes = if memory.is_writable() {
        sys::IBV_ACCESS_LOCAL_WRITE | sys::IBV_ACCESS_REMOTE_WRITE
    } else {
        0
    };
    // A device or kernel without relaxed ordering ignores the flag.
    let relaxed = if config.rdma_relaxed_ordering { sys::IBV_ACCESS_RELAXED_ORDERING } else { 0 };
    let access = sys::IBV_ACCESS_REMOTE_READ | writes | relaxed;
    memory.promote_all();
    let dma_buf = dma_buf_of(memory);
    for offset in (0..len).step_by(piece as usize) {
        let (start, part) = (memory.base().wrapping_add(offset as usize), piece.min(len - offset));
        let (mut local_keys, mut remote_keys) = (Vec::new(), Vec::new());
        for device in devices {
            // No queue pair is made on a device that has failed, so its keys are never used.
            let pin = (!device.has_failed()).then(|| {
                // SAFETY: the range lies in `memory`, whose bytes outlive its pins and are never
                // behind a reference.
                let by = |dma_buf| unsafe {
                    device.context.register(start, part as usize, dma_buf, access)
                };
                // Try the dma-buf first. Registering GPU memory by address needs the driver's peer-memory
                // module.
                match dma_buf.as_ref().map(|(file, first)| by(Some((file.as_fd(), first + offset))))
                {
                    Some(Ok(pin)) => Ok(pin),
                    _ => by(None),
                }
            });
            let pin = pin.transpose().map_err(|error| {
                let (name, locked) = (device.name(), len.saturating_mul(devices.len() as u64));
                let doing = match memory.device() {
                    Some(_) => format!("cannot register {len} bytes of GPU memory with {name}, by dma-buf or nvidia-peermem"),
                    None => format!("cannot register {len} bytes with {name} ({locked} bytes of locked memory over all devices)"),
                };
                failed(doing, &error)
            })?;
            let (local_key, remote_key) =
                pin.as_ref().map_or((0, 0), |pin| (pin.local_key.into(), pin.remote_key.into()));
            local_keys.extend(device.ports.iter().map(|_| local_key));
            remote_keys.extend(device.ports.iter().map(|_| remote_key));
            pins.extend(pin);
        }
        local.push(start.addr() as u64, part, &local_keys);
        remote.push(start.addr() as u64, part, &remote_keys);
    }
    let far: Vec<bool> = match memory.device() {
        Some(device) => {
            nearness::far_from(&device.gpu, nics().map(|device| &*device.context.sysfs))
        }
        None => {
            let node = node_of(memory);
            nics()
                .map(|device| node.zip(device.numa_node).is_some_and(|(ours, its)| its != ours))
                .collect()
        }
    };
    local.far = far.into_iter().enumerate().map(|(nic, far)| u16::from(far) << nic).sum();
    remote.far = local.far;
    remote.gpu = memory.device().map(|device| device.gpu.index);
    Ok((RegionKeys { local, remote }, Box::new(pins)))
}

/// For device memory: a dma-buf of the pages around it, and the offset of its first byte.
fn dma_buf_of(memory: &Memory) -> Option<(OwnedFd, u64)> {
    let (start, page) = (memory.base().addr() as u64, rustix::param::page_size() as u64);
    let pages = start - start % page..(start + memory.len()).next_multiple_of(page);
    let exposed = memory.device()?.driver.expose(pages);
    Some((exposed.inspect_err(|error| tracing::debug!(%error, "no dma-buf")).ok()?, start % page))
}

/// The NUMA node of pinned memory, if samples from all over it agree.
fn node_of(memory: &Memory) -> Option<u32> {
    const NODE_OF_ADDRESS: libc::c_ulong = 3;
    const SAMPLES: u64 = 7;
    let last = memory.len().checked_sub(1)?;
    let sample = |index: u64| {
        let mut node = 0u32;
        let address = memory.base().wrapping_add((last / SAMPLES * index) as usize);
        // SAFETY: it writes only `node`, and looks the address up without following it.
        let code = unsafe {
            libc::syscall(
                libc::SYS_get_mempolicy,
                &raw mut node,
                0usize,
                0usize,
                address,
                NODE_OF_ADDRESS,
            )
        };
        (code == 0).then_some(node)
    };
    let first = sample(0)?;
    (1..=SAMPLES).all(|index| sample(index) == Some(first)).then_some(first)
}
