//! Registers a region with each of a provider's devices, and finds out which NICs are near it.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use super::keys::{KeyMap, NicReach, RegionKeys, Span};
use super::topology::{self, PortFacts, sysfs};
use crate::config::Transport;
use crate::device::GpuVendor;
use crate::error::{Error, Result};
use crate::limits;
use crate::memory::{Allocator, Memory, Pins};

/// A probe fills a packet of the largest MTU, since a misconfigured network may drop only large packets.
pub(super) const PROBE_BYTES: u32 = 4096;

/// As much of a region as one registration holds.
pub(super) struct RegionPart<'a> {
    /// Its bytes outlive its pins, and are never behind a reference.
    pub(super) memory: &'a Memory,
    pub(super) start: *mut u8,
    pub(super) len: usize,
    /// For device memory: a dma-buf, and the offset of `start` in it.
    pub(super) dma_buf: Option<(BorrowedFd<'a>, u64)>,
}

pub(super) struct PinnedPart {
    pub(super) local_key: u64,
    pub(super) remote_key: u64,
    pub(super) pin: Box<dyn Pins>,
}

/// A device. Its NICs share its registrations.
pub(super) trait Registrar: Send + Sync {
    fn nics(&self) -> usize;

    fn longest_part(&self) -> u64;

    fn pin(&self, part: &RegionPart<'_>) -> Result<PinnedPart>;
}

impl Pins for Vec<Box<dyn Pins>> {
    fn unpin(self: Box<Self>) -> bool {
        self.into_iter().map(Pins::unpin).filter(|is_ended| !is_ended).count() == 0
    }
}

pub(super) struct Registrars {
    pub(super) devices: Vec<Arc<dyn Registrar>>,
    /// Those of the first device's NICs, then those of the second's, and so on.
    pub(super) ports: Vec<PortFacts>,
    /// A peer names a byte by its offset in the registration, and not by its address.
    pub(super) by_offset: bool,
}

impl Registrars {
    /// Implements `Provider::register`. A device that refuses the region is barred from it, and only if all
    /// do is it an error.
    pub(super) fn register(&self, memory: &Memory) -> Result<(RegionKeys, Box<dyn Pins>)> {
        if memory.device().is_some_and(|device| device.gpu.vendor == GpuVendor::Ascend) {
            return Err(Error::unsupported("no NIC of the host reaches an Ascend NPU's memory"));
        }
        let part_bytes = self.part_bytes(memory.len())?;
        memory.promote_all();
        let dma_buf = dma_buf_of(memory);
        let part = |offset: u64| RegionPart {
            memory,
            start: memory.base().wrapping_add(offset as usize),
            len: part_bytes.min(memory.len() - offset) as usize,
            dma_buf: dma_buf.as_ref().map(|(file, first)| (file.as_fd(), first + offset)),
        };
        let parts: Vec<_> = (0..memory.len()).step_by(part_bytes as usize).map(part).collect();
        let pin_all =
            |device: &Arc<dyn Registrar>| parts.iter().map(|part| device.pin(part)).collect();
        let pinned: Vec<Result<Vec<PinnedPart>>> = self.devices.iter().map(pin_all).collect();
        if let Some(reason) = pinned.iter().find_map(|parts| parts.as_ref().err()) {
            if pinned.iter().all(Result::is_err) {
                return Err(reason.clone());
            }
            tracing::warn!(%reason, "a region will move only by the other NICs");
        }

        let by_nic = self.devices.iter().zip(&pinned);
        let by_nic: Vec<_> =
            by_nic.flat_map(|(device, parts)| vec![parts.as_ref().ok(); device.nics()]).collect();
        let barred =
            by_nic.iter().enumerate().map(|(nic, it)| u32::from(it.is_none()) << nic).sum();
        let mut local = KeyMap::new(by_nic.len());
        (local.reach, local.gpu) =
            (self.reach(memory, barred), memory.device().map(|it| it.gpu.index));
        let mut remote = local.clone();
        for (at, part) in parts.iter().enumerate() {
            let keys = |key: fn(&PinnedPart) -> u64| -> Vec<u64> {
                by_nic.iter().map(|parts| parts.map_or(0, |parts| key(&parts[at]))).collect()
            };
            let (address, len) = (part.start.addr() as u64, part.len as u64);
            local.push(address, len, &keys(|part| part.local_key));
            remote.push(
                if self.by_offset { 0 } else { address },
                len,
                &keys(|part| part.remote_key),
            );
        }
        let pins: Vec<_> = pinned.into_iter().flatten().flatten().map(|part| part.pin).collect();
        Ok((RegionKeys { local, remote }, Box::new(pins)))
    }

    fn part_bytes(&self, len: u64) -> Result<u64> {
        let longest =
            self.devices.iter().map(|device| device.longest_part()).fold(u64::MAX, u64::min);
        // With parts whose length is a power of two, an aligned block does not straddle two.
        let (part, most) = (1u64 << longest.max(1).ilog2(), limits::REGION_PIECES);
        if len.div_ceil(part) > most {
            return Err(Error::over_limit(format!(
                "cannot register {len} bytes for RDMA: a region is at most {most} registrations, of {part} bytes here"
            )));
        }
        Ok(part)
    }

    fn reach(&self, memory: &Memory, barred: u32) -> NicReach {
        let far = match memory.device() {
            Some(device) => topology::far_from_gpu(
                &sysfs::place_at(&device.gpu.pci_address),
                &self.ports,
                barred,
            ),
            None => topology::far_from_node(node_of(memory), &self.ports),
        };
        NicReach { far, barred, is_on_gpu: memory.device().is_some() }
    }

    pub(super) fn own_page(&self, allocator: &Arc<Allocator>, by: Transport) -> Result<OwnPage> {
        let mut memory = Memory::allocate(allocator, PROBE_BYTES.into())?;
        let (keys, pins) = self.register(&memory)?;
        memory.add_registration(by, (), Some(pins));
        Ok(OwnPage { keys, _memory: memory })
    }
}

/// A provider's own memory, for probes and flushes.
pub(super) struct OwnPage {
    keys: RegionKeys,
    _memory: Memory,
}

impl OwnPage {
    pub(super) fn local(&self, nic: usize) -> Result<Span> {
        first_span(&self.keys.local, nic)
    }

    pub(super) fn remote(&self, nic: usize) -> Result<Span> {
        first_span(&self.keys.remote, nic)
    }
}

fn first_span(map: &KeyMap, nic: usize) -> Result<Span> {
    let segment = map.segment(0, nic).filter(|_| !map.reach.bars(nic));
    Ok(segment.ok_or_else(|| Error::unsupported("the NIC registers no memory"))?.span_at(0))
}

/// For device memory: a dma-buf of the pages around it, and the offset of its first byte.
fn dma_buf_of(memory: &Memory) -> Option<(OwnedFd, u64)> {
    let (start, page) = (memory.base().addr() as u64, rustix::param::page_size() as u64);
    let pages = start - start % page..(start + memory.len()).next_multiple_of(page);
    let exposed = memory.device()?.expose(pages);
    let (file, offset) = exposed.inspect_err(|error| tracing::debug!(%error, "no dma-buf")).ok()?;
    Some((file, offset + start % page))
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
