//! One open device, and memory registration.

use std::ffi::c_void;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;
use std::sync::Arc;

use super::info::FabricInfo;
use super::sys::*;
use super::{FabricObject, version};
use crate::device::GpuVendor;
use crate::error::{Error, Result};
use crate::id;
use crate::memory::Pins;
use crate::transport::rdma::registration::{PinnedPart, RegionPart, Registrar};

pub(crate) struct FabricDomain {
    pub(super) domain: FabricObject<fid_domain>,
    pub(super) fabric: FabricObject<fid_fabric>,
    pub(crate) info: FabricInfo,
}

struct FabricRegion {
    region: FabricObject<fid_mr>,
    _domain: Arc<FabricDomain>,
}

impl Pins for FabricRegion {
    fn unpin(self: Box<Self>) -> bool {
        self.region.close()
    }
}

impl FabricDomain {
    pub(crate) fn open(info: FabricInfo) -> Result<Arc<Self>> {
        let (library, doing) = (&info.library, format!("cannot open {}", info.device_name()));
        // SAFETY: each call writes a new object, and the description outlives both.
        let (fabric, domain) = unsafe {
            let attributes = (*info.as_ptr()).fabric_attr;
            let fabric =
                library.make(&doing, |to| (library.fi_fabric)(attributes, to, null_mut()))?;
            let open = (*(*fabric.as_ptr()).ops).domain;
            let domain =
                library.make(&doing, |to| open(fabric.as_ptr(), info.as_ptr(), to, null_mut()))?;
            (fabric, domain)
        };
        Ok(Arc::new(Self { domain, fabric, info }))
    }

    /// What libfabric calls the kind of the memory, and its device.
    fn interface_of(&self, part: &RegionPart<'_>) -> Result<(i32, u64)> {
        let Some(gpu) = part.memory.device().map(|device| &device.gpu) else {
            // Every other provider may copy with the processor.
            let why = "this provider takes no mapping of a file, whose truncation could crash the process";
            let is_safe = part.memory.is_plain() || self.info.is_efa();
            return is_safe.then_some((FI_HMEM_SYSTEM, 0)).ok_or_else(|| Error::unsupported(why));
        };
        match gpu.vendor {
            GpuVendor::Cuda if self.info.takes_gpu_memory() => Ok((FI_HMEM_CUDA, gpu.index.into())),
            GpuVendor::Rocm if self.info.takes_gpu_memory() => Ok((FI_HMEM_ROCR, gpu.index.into())),
            _ => Err(Error::unsupported(format!(
                "this libfabric cannot reach the memory of {}",
                gpu.name
            ))),
        }
    }
}

impl Registrar for Arc<FabricDomain> {
    fn nics(&self) -> usize {
        1
    }

    fn longest_part(&self) -> u64 {
        u64::MAX
    }

    fn pin(&self, part: &RegionPart<'_>) -> Result<PinnedPart> {
        let (library, (iface, device)) = (&self.info.library, self.interface_of(part)?);
        let doing = format!("cannot register {} bytes with {}", part.len, self.info.device_name());
        let writes =
            if part.memory.is_writable() { FI_READ | FI_RECV | FI_REMOTE_WRITE } else { 0 };
        // Where we choose the key, it is random, so that a stranger who can reach the device cannot guess it.
        let key_bits = 8 * self.info.domain().mr_key_size.clamp(1, 8);
        let requested_key = (id::random()? as u64 >> (64 - key_bits)) & !1;
        let register = |mr_iov: *const c_void, flags| {
            let attributes = fi_mr_attr {
                mr_iov,
                iov_count: 1,
                access: FI_WRITE | FI_SEND | FI_REMOTE_READ | writes,
                requested_key,
                iface,
                device,
                _offset: 0,
                _context_and_auth_key: [0; _],
                _later: [0; _],
            };
            // SAFETY: `flags` says what `mr_iov` points to. The bytes outlive their pins, and are never behind
            // a reference.
            unsafe {
                let register = (*(*self.domain.as_ptr()).mr).regattr;
                library.make(&doing, |to| register(self.domain.fid(), &attributes, flags, to))
            }
        };
        let dma_buf = part.dma_buf.filter(|_| library.interface_version() >= version(1, 20));
        let by_dma_buf = dma_buf.and_then(|(file, offset)| {
            let base_addr = part.start.addr() as u64 - offset;
            let range = fi_mr_dmabuf { fd: file.as_raw_fd(), offset, len: part.len, base_addr };
            register((&raw const range).cast(), FI_MR_DMABUF).ok()
        });
        let range = libc::iovec { iov_base: part.start.cast(), iov_len: part.len };
        let region = by_dma_buf.map_or_else(|| register((&raw const range).cast(), 0), Ok)?;
        // SAFETY: the region was just made.
        let (descriptor, remote_key) =
            unsafe { ((*region.as_ptr()).mem_desc, (*region.as_ptr()).key) };
        let pin = Box::new(FabricRegion { region, _domain: Arc::clone(self) });
        Ok(PinnedPart { local_key: descriptor.expose_provenance() as u64, remote_key, pin })
    }
}
