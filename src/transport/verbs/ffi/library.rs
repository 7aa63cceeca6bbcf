//! The library itself, and its list of devices.

use std::ffi::{CStr, OsStr};
use std::io;
use std::ops::Deref;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Handle, sys};

/// Only optional functions can be missing from it.
pub(crate) struct Library(sys::Functions);

impl Deref for Library {
    type Target = sys::Functions;

    fn deref(&self) -> &sys::Functions {
        &self.0
    }
}

macro_rules! first_missing {
    ($functions:expr; $($name:ident)+) => {
        None$(.or($functions.$name.is_err().then_some(stringify!($name))))+
    };
}

impl Library {
    pub(crate) fn load(path: &Path) -> Result<Arc<Self>, String> {
        // Providers point into the library and are never unloaded, so it must stay too.
        let flags = libc::RTLD_NOW | libc::RTLD_NODELETE;
        // SAFETY: libibverbs is safe to load, and whoever names another library vouches for it.
        // `dlsym` gives each symbol's default version, which is what the header declares.
        let loaded = unsafe {
            libloading::os::unix::Library::open(Some(path), flags)
                .and_then(|library| sys::Functions::from_library(library))
        };
        let functions = loaded.map_err(|error| error.to_string())?;
        let missing = first_missing!(functions;
            ibv_get_device_list ibv_free_device_list ibv_open_device ibv_close_device
            ibv_query_device ibv_query_port ibv_query_gid ibv_get_async_event ibv_ack_async_event
            ibv_alloc_pd ibv_dealloc_pd ibv_reg_mr ibv_dereg_mr ibv_create_comp_channel
            ibv_destroy_comp_channel ibv_create_cq ibv_destroy_cq ibv_get_cq_event
            ibv_ack_cq_events ibv_create_qp ibv_modify_qp ibv_destroy_qp ibv_wc_status_str
        );
        match missing {
            Some(name) => Err(format!("{}: it has no {name}", path.display())),
            None => Ok(Arc::new(Self(functions))),
        }
    }

    pub(crate) fn devices(self: &Arc<Self>) -> io::Result<Vec<Listed>> {
        let mut count = 0;
        // SAFETY: it writes only `count`.
        let array = Handle::new(unsafe { self.ibv_get_device_list(&raw mut count) })?;
        let list = Arc::new(List { library: Arc::clone(self), array });
        (0..count as usize)
            .map(|index| {
                // SAFETY: the array has `count` devices, which live until it is freed. Their
                // strings end in a NUL.
                unsafe {
                    let device = Handle::new(*list.array.as_ptr().add(index))?;
                    let fields = device.0.as_ref();
                    let sysfs = CStr::from_ptr(fields.ibdev_path.as_ptr()).to_bytes();
                    Ok(Listed {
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

struct List {
    library: Arc<Library>,
    array: Handle<*mut sys::ibv_device>,
}

impl Drop for List {
    fn drop(&mut self) {
        // SAFETY: no `Listed` is left, and an open context holds its device by itself.
        unsafe { self.library.ibv_free_device_list(self.array.as_ptr()) };
    }
}

/// A device that is not open yet.
pub(crate) struct Listed {
    pub(crate) name: String,
    pub(crate) sysfs: PathBuf,
    pub(crate) is_infiniband_or_roce: bool,
    list: Arc<List>,
    device: Handle<sys::ibv_device>,
}

impl Listed {
    pub(super) fn library(&self) -> &Arc<Library> {
        &self.list.library
    }

    pub(super) fn as_ptr(&self) -> *mut sys::ibv_device {
        self.device.as_ptr()
    }
}
