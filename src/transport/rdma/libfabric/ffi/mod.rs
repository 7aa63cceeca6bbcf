//! libfabric, loaded at run time, as owned handles.
//!
//! Each handle keeps its parents alive, so they are closed in the order that libfabric demands. Every domain
//! is opened with `FI_THREAD_SAFE`, which is why all of them are `Send` and `Sync`.
#![allow(unsafe_code)]

mod domain;
mod endpoint;
mod info;
mod old_tcp;
#[rustfmt::skip]
mod sys;
#[cfg(test)]
mod tests;

use std::ffi::{CStr, c_int};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::path::Path;
use std::ptr::{NonNull, null, null_mut};
use std::sync::Arc;

pub(super) use self::domain::FabricDomain;
pub(super) use self::endpoint::{FabricEndpoint, RmaRequest, WaitState};
pub(super) use self::info::{FabricInfo, FabricQuery};
pub(super) use self::sys::FabricLibrary;
use crate::error::{Error, ErrorKind, Result};

const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

/// The newest interface that we know. A later library keeps its behaviour.
const KNOWN_VERSION: u32 = version(1, 22);

impl FabricLibrary {
    pub(super) fn open(path: &Path) -> Result<Arc<Self>> {
        // SAFETY: libfabric is safe to load, and whoever names another library vouches for it.
        let loaded = keeping_signal_handlers(|| unsafe { Self::load(path, 0) });
        let missing = |reason| Error::unsupported(format!("libfabric cannot be loaded: {reason}"));
        loaded.map(Arc::new).map_err(missing)
    }

    pub(super) fn major_version(&self) -> u32 {
        // SAFETY: it takes nothing.
        (unsafe { (self.fi_version)() }) >> 16
    }

    fn interface_version(&self) -> u32 {
        // SAFETY: it takes nothing.
        unsafe { (self.fi_version)() }.min(KNOWN_VERSION)
    }

    fn explain(&self, error: c_int) -> String {
        // SAFETY: it gives a string that is never freed, even for an unknown number.
        unsafe { CStr::from_ptr((self.fi_strerror)(error)) }.to_string_lossy().into()
    }

    /// A call fails with the negative of an error's number.
    fn check(&self, doing: &str, code: c_int) -> Result<()> {
        match code {
            0.. => Ok(()),
            _ => Err(Error::new(ErrorKind::Io, format!("{doing}: {}", self.explain(-code)))),
        }
    }

    /// # Safety
    ///
    /// If `open` succeeds, it must have written a new object that begins with a `fid`.
    unsafe fn make<T>(
        &self,
        doing: &str,
        open: impl FnOnce(*mut *mut T) -> c_int,
    ) -> Result<FabricObject<T>> {
        let mut object = null_mut();
        self.check(doing, open(&raw mut object))?;
        Ok(FabricObject(NonNull::new(object).expect("it has written the object")))
    }
}

/// Debian's and Ubuntu's libfabric link a library that takes over Ctrl-C and crashes as soon as it is loaded.
/// The `shm` provider takes them over for its first endpoint.
fn keeping_signal_handlers<T>(load: impl FnOnce() -> T) -> T {
    use libc::{SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM};
    let action = |signal| {
        let mut action = MaybeUninit::<libc::sigaction>::zeroed();
        // SAFETY: it only writes `action`, for which zeros are valid too.
        unsafe {
            libc::sigaction(signal, null(), action.as_mut_ptr());
            action.assume_init()
        }
    };
    let before = [SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM].map(|it| (it, action(it)));
    let loaded = load();
    for (signal, before) in
        before.iter().filter(|(it, was)| action(*it).sa_sigaction != was.sa_sigaction)
    {
        // SAFETY: it is the action that the program had.
        unsafe { libc::sigaction(*signal, before, null_mut()) };
    }
    loaded
}

/// An open object of libfabric. `T` begins with a `fid`.
struct FabricObject<T>(NonNull<T>);

// SAFETY: libfabric allows calls on an object from any thread, and from several at once.
unsafe impl<T> Send for FabricObject<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for FabricObject<T> {}

impl<T> FabricObject<T> {
    fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }

    fn fid(&self) -> *mut sys::fid {
        self.as_ptr().cast()
    }

    fn calls(&self) -> &sys::fi_ops {
        // SAFETY: the object is open, and its table never changes.
        unsafe { &*(*self.fid()).ops }
    }

    /// False if the provider has refused, and so may still use it.
    fn close(self) -> bool {
        let object = ManuallyDrop::new(self);
        // SAFETY: nothing uses the object afterwards.
        unsafe { (object.calls().close)(object.fid()) == 0 }
    }
}

impl<T> Drop for FabricObject<T> {
    fn drop(&mut self) {
        if !Self(self.0).close() {
            tracing::warn!("cannot close libfabric's {}", std::any::type_name::<T>());
        }
    }
}
