//! Stands between this process and libc's writes and syncs, to watch, hold and fail them.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::path::PathBuf;
use std::sync::{Arc, RwLock};

use tempfile::TempDir;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    Write,
    SyncData,
    SyncAll,
}

/// It is given the call, its file, and a way to make it. It gives the result, or minus an error number.
type Hook = dyn Fn(Call, PathBuf, &dyn Fn() -> isize) -> isize + Send + Sync;

static HOOK: RwLock<Option<Arc<Hook>>> = RwLock::new(None);

pub fn intercept(
    hook: impl Fn(Call, PathBuf, &dyn Fn() -> isize) -> isize + Send + Sync + 'static,
) {
    *HOOK.write().unwrap() = Some(Arc::new(hook));
}

pub fn fail(which: Call, errno: i32) {
    intercept(move |call, _, make| if call == which { -errno as isize } else { make() });
}

pub fn mend() {
    *HOOK.write().unwrap() = None;
}

/// Beside the build, which is on a real file system more often than /tmp is.
pub fn folder() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn through_hook(call: Call, fd: c_int, make: &dyn Fn() -> isize) -> isize {
    let Some(hook) = HOOK.read().unwrap().clone() else { return make() };
    let file = std::fs::read_link(format!("/proc/self/fd/{fd}")).unwrap();
    let errno = || std::io::Error::last_os_error().raw_os_error().unwrap() as isize;
    let result = hook(call, file, &|| {
        Some(make()).filter(|&result| result >= 0).unwrap_or_else(|| -errno())
    });
    if result < 0 {
        // SAFETY: it is this thread's own.
        unsafe { *libc::__errno_location() = -result as c_int };
    }
    result.max(-1)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pwrite64(fd: c_int, bytes: *const c_void, len: usize, offset: i64) -> isize {
    // SAFETY: the caller's promise is the same.
    through_hook(Call::Write, fd, &|| unsafe {
        libc::syscall(libc::SYS_pwrite64, fd, bytes, len, offset) as _
    })
}

#[unsafe(no_mangle)]
extern "C" fn fdatasync(fd: c_int) -> c_int {
    // SAFETY: it touches no memory.
    through_hook(Call::SyncData, fd, &|| unsafe { libc::syscall(libc::SYS_fdatasync, fd) as _ })
        as _
}

#[unsafe(no_mangle)]
extern "C" fn fsync(fd: c_int) -> c_int {
    // SAFETY: it touches no memory.
    through_hook(Call::SyncAll, fd, &|| unsafe { libc::syscall(libc::SYS_fsync, fd) as _ }) as _
}
