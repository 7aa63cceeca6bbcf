//! What every exported function does on the way in and out.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Once;

use towline::{Error, ErrorKind, Result};
use towline_bindings::{invalid, logging};

/// Where the caller wants a result.
pub(super) type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

pub(super) fn set_last_error(text: &str) {
    let text = CString::new(text.replace('\0', "\\0")).unwrap_or_default();
    // It is gone if the caller's own thread-local is being destroyed.
    let _ = LAST_ERROR.try_with(|last| last.replace(text));
}

/// Turns an error or a panic into `failed`, a log line and the last error.
pub(super) fn guard<T>(function: &str, failed: T, body: impl FnOnce() -> Result<T>) -> T {
    static LOGGING: Once = Once::new();
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        LOGGING.call_once(logging::start);
        body()
    }));
    let panicked = |_| Err(Error::new(ErrorKind::Io, "a fault in Towline; see standard error"));
    outcome.unwrap_or_else(panicked).unwrap_or_else(|error| {
        let text = format!("{function}: {error}");
        set_last_error(&text);
        let _ = catch_unwind(|| tracing::warn!("{text}"));
        failed
    })
}

/// 0 or -1.
pub(super) fn status(function: &str, body: impl FnOnce() -> Result<()>) -> c_int {
    guard(function, -1, || body().map(|()| 0))
}

pub(super) fn required<T>(name: &str, pointer: Option<T>) -> Result<T> {
    pointer.ok_or_else(|| invalid(format!("{name} is NULL")))
}

/// # Safety
///
/// `text` is NULL, or a C string that outlives the result.
pub(super) unsafe fn string<'a>(name: &str, text: *const c_char) -> Result<&'a str> {
    // SAFETY: it is not NULL, and the caller promises the rest.
    let text = required(name, (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }))?;
    text.to_str().map_err(|_| invalid(format!("{name} is not UTF-8")))
}

#[unsafe(export_name = "towlineLastError")]
extern "C" fn last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}
