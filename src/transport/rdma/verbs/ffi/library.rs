//! Loads libibverbs, and lists its devices.

use std::ffi::{CStr, OsStr};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{RawObject, VerbsLibrary, sys};

impl VerbsLibrary {
    pub(crate) fn open(path: &Path) -> Result<Arc<Self>, String> {
        // SAFETY: libibverbs is safe to load, and whoever names another library vouches for it.
        // `dlsym` gives each symbol's default version, which is what the header declares.
        unsafe { Self::load(path, 0) }.map(Arc::new)
    }

    /// Before Linux 5.12, a fork can leave the device with pages that the parent no longer sees. On such
    /// a kernel, this makes libibverbs keep registered pages out of every child. It fails if the process
    /// has already registered memory without that protection.
    pub(crate) fn protect_from_forks(&self) {
        // SAFETY: it takes nothing, and only asks the kernel.
        let status = self.ibv_is_fork_initialized.map(|status| unsafe { status() });
        let is_needed = status.is_none_or(|status| status == sys::IBV_FORK_DISABLED);
        // SAFETY: it takes nothing.
        let outcome = self.ibv_fork_init.filter(|_| is_needed).map(|protect| unsafe { protect() });
        if let Some(Err(error)) = outcome.map(super::check) {
            tracing::warn!(
                %error,
                "this kernel does not keep RDMA memory safe across fork, and another library has registered memory first: set RDMAV_FORK_SAFE=1 if the process forks"
            );
        }
    }

    pub(crate) fn devices(self: &Arc<Self>) -> io::Result<Vec<ListedDevice>> {
        let mut count = 0;
        // SAFETY: it writes only `count`.
        let array = RawObject::new(unsafe { (self.ibv_get_device_list)(&raw mut count) })?;
        let list = Arc::new(DeviceList { library: Arc::clone(self), array });
        (0..count as usize)
            .map(|index| {
                // SAFETY: the array has `count` devices, which live until it is freed. Their
                // strings end in a NUL.
                unsafe {
                    let device = RawObject::new(*list.array.as_ptr().add(index))?;
                    let fields = device.0.as_ref();
                    let sysfs = CStr::from_ptr(fields.ibdev_path.as_ptr()).to_bytes();
                    Ok(ListedDevice {
                        name: CStr::from_ptr(fields.name.as_ptr()).to_string_lossy().into(),
                        sysfs: OsStr::from_bytes(sysfs).into(),
                        is_infiniband_or_roce: fields.transport_type == sys::IBV_TRANSPORT_IB,
                        list: Arc::clone(&list),
                        device,
                    })
                }
            })
            .collect()
    }
}

struct DeviceList {
    library: Arc<VerbsLibrary>,
    array: RawObject<*mut sys::ibv_device>,
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: no `ListedDevice` is left, and an open context holds its device by itself.
        unsafe { (self.library.ibv_free_device_list)(self.array.as_ptr()) };
    }
}

/// A device that is not open yet.
pub(crate) struct ListedDevice {
    pub(crate) name: String,
    pub(crate) sysfs: PathBuf,
    pub(crate) is_infiniband_or_roce: bool,
    list: Arc<DeviceList>,
    device: RawObject<sys::ibv_device>,
}

impl ListedDevice {
    pub(super) fn library(&self) -> &Arc<VerbsLibrary> {
        &self.list.library
    }

    pub(super) fn as_ptr(&self) -> *mut sys::ibv_device {
        self.device.as_ptr()
    }
}
