//! Asks libfabric for its providers and devices.

use std::ffi::{CStr, c_char};
use std::ptr::{NonNull, null, null_mut};
use std::sync::Arc;

use super::sys::*;
use crate::error::{Error, Result};

/// A list of descriptions, of which each names a provider and a device. The methods show the first.
pub(crate) struct FabricInfo {
    pub(super) library: Arc<FabricLibrary>,
    first: NonNull<fi_info>,
}

// SAFETY: it is plain memory, which nobody changes once it is shared.
unsafe impl Send for FabricInfo {}
// SAFETY: as above.
unsafe impl Sync for FabricInfo {}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum FabricQuery {
    EfaWithGpus,
    Efa,
    /// Whatever `FI_PROVIDER` allows.
    Any,
}

/// # Safety
///
/// `text` must be null or end in a NUL.
unsafe fn string(text: *const c_char) -> String {
    // SAFETY: the caller's promise is the same.
    unsafe { text.as_ref().map(|text| CStr::from_ptr(text).to_string_lossy().into()) }
        .unwrap_or_default()
}

impl FabricInfo {
    /// # Safety
    ///
    /// `original` must be null, for an empty description, or a live one.
    unsafe fn copy_of(library: &Arc<FabricLibrary>, original: *const fi_info) -> Result<Self> {
        // SAFETY: the caller's promise is the same.
        let copy = NonNull::new(unsafe { (library.fi_dupinfo)(original) });
        let first = copy.ok_or_else(|| Error::over_limit("libfabric is out of memory"))?;
        Ok(Self { library: Arc::clone(library), first })
    }

    /// Everything that has reliable READ and WRITE and can tell when bytes are in place, best first.
    pub(crate) fn list(library: &Arc<FabricLibrary>, query: FabricQuery) -> Result<Vec<Self>> {
        // SAFETY: an empty description has all of its parts but `nic`, and `fi_freeinfo` frees its texts with
        // `free`. `fi_getinfo` writes only `found`, which is then a list of our own.
        unsafe {
            let hints = Self::copy_of(library, null())?;
            let wanted = &mut *hints.as_ptr();
            wanted.caps = FI_MSG | FI_RMA;
            wanted.mode = FI_CONTEXT | FI_CONTEXT2 | FI_RX_CQ_DATA;
            (*wanted.ep_attr).r#type = FI_EP_RDM;
            (*wanted.tx_attr).op_flags = FI_DELIVERY_COMPLETE;
            (*wanted.domain_attr).threading = FI_THREAD_SAFE;
            (*wanted.domain_attr).mr_mode =
                FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_HMEM;
            if query != FabricQuery::Any {
                // Asking for remote peers alone stops EFA from reaching this host's through shared memory,
                // where closing an endpoint is no fence.
                wanted.caps |= FI_REMOTE_COMM | if query == FabricQuery::Efa { 0 } else { FI_HMEM };
                (*wanted.fabric_attr).prov_name = libc::strdup(c"efa".as_ptr());
            }
            let (version, mut found) = (library.interface_version(), null_mut());
            let code =
                (library.fi_getinfo)(version, null(), null(), 0, hints.as_ptr(), &raw mut found);
            library.check("libfabric finds no provider that suits", code)?;
            let all = NonNull::new(found).map(|first| Self { library: Arc::clone(library), first });
            let each = std::iter::successors(all.as_ref().map(|all| all.first), |it| {
                NonNull::new(it.as_ref().next)
            });
            each.map(|one| Self::copy_of(library, one.as_ptr())).collect()
        }
    }

    pub(super) fn as_ptr(&self) -> *mut fi_info {
        self.first.as_ptr()
    }

    fn fields(&self) -> &fi_info {
        // SAFETY: it is ours, and nobody changes it.
        unsafe { self.first.as_ref() }
    }

    fn fabric(&self) -> &fi_fabric_attr {
        // SAFETY: every description has this part.
        unsafe { &*self.fields().fabric_attr }
    }

    pub(super) fn domain(&self) -> &fi_domain_attr {
        // SAFETY: every description has this part.
        unsafe { &*self.fields().domain_attr }
    }

    fn nic(&self) -> Option<&fid_nic> {
        // SAFETY: it is null, or a part of the description.
        unsafe { self.fields().nic.as_ref() }
    }

    /// Such as `efa` or `tcp;ofi_rxm`.
    pub(crate) fn provider(&self) -> String {
        // SAFETY: it is a text of the description.
        unsafe { string(self.fabric().prov_name) }
    }

    pub(crate) fn is_efa(&self) -> bool {
        self.provider() == "efa"
    }

    pub(crate) fn fabric_name(&self) -> String {
        // SAFETY: it is a text of the description.
        unsafe { string(self.fabric().name) }
    }

    pub(crate) fn device_name(&self) -> String {
        // SAFETY: each is null, or a part or a text of the description.
        unsafe {
            let own = self.nic().and_then(|nic| nic.device_attr.as_ref()).map(|device| device.name);
            string(own.filter(|name| !name.is_null()).unwrap_or(self.domain().name))
        }
    }

    pub(crate) fn pci_address(&self) -> Option<String> {
        // SAFETY: it is null, or a part of the description.
        let bus =
            unsafe { self.nic()?.bus_attr.as_ref() }.filter(|bus| bus.bus_type == FI_BUS_PCI)?;
        let fi_pci_attr { domain_id, bus_id, device_id, function_id } = bus.attr;
        Some(format!("{domain_id:04x}:{bus_id:02x}:{device_id:02x}.{function_id:x}"))
    }

    pub(crate) fn gigabits(&self) -> Option<u32> {
        // SAFETY: it is null, or a part of the description.
        let bits = unsafe { self.nic()?.link_attr.as_ref() }?.speed;
        (bits / 1_000_000_000).try_into().ok().filter(|&speed| speed > 0)
    }

    /// Whether a peer names a byte by its offset in the registration.
    pub(crate) fn is_by_offset(&self) -> bool {
        self.domain().mr_mode & FI_MR_VIRT_ADDR == 0
    }

    pub(super) fn takes_gpu_memory(&self) -> bool {
        self.fields().caps & FI_HMEM != 0
    }

    /// The most requests that an endpoint takes at once, and the most bytes of one.
    pub(crate) fn limits(&self) -> (usize, u64) {
        // SAFETY: every description has these parts.
        unsafe { ((*self.fields().tx_attr).size, (*self.fields().ep_attr).max_msg_size as u64) }
    }
}

impl Drop for FabricInfo {
    fn drop(&mut self) {
        // SAFETY: the list is ours.
        unsafe { (self.library.fi_freeinfo)(self.as_ptr()) };
    }
}
