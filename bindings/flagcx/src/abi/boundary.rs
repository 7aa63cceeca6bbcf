//! What every exported function does on the way in and out: it checks pointers, catches panics, and turns
//! errors into a return value and the thread's last error.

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
    // `LAST_ERROR` is gone if the call comes from the destructor of one of the caller's thread-locals.
    let _ = LAST_ERROR.try_with(|last| last.replace(text));
}

fn start_library() {
    logging::start();
    // SAFETY: the handler only moves one atomic to another, and the library is never unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(crate::handles::disown_after_fork)) };
}

/// Carries a call's arguments or result to or from a thread that the caller waits for.
struct AssertSend<T>(T);

// SAFETY: they are numbers and pointers into the caller's memory, which belong to no thread.
unsafe impl<T> Send for AssertSend<T> {}

impl<T> AssertSend<T> {
    fn take(self) -> T {
        self.0
    }
}

/// Runs `body` on a new thread if this thread's thread-locals are gone, as they are in exit handlers and
/// static destructors. Both waiting and waking need thread-locals.
fn with_thread_locals<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    if LAST_ERROR.try_with(|_| ()).is_ok() {
        return body();
    }
    let body = AssertSend(body);
    let outcome = std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, || AssertSend(body.take()()));
        thread.map(|thread| thread.join()).map_err(towline::Error::no_thread)
    })?;
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)).take()
}

/// Turns an error or a panic into `failed`, a log line and the last error.
pub(super) fn guard<T>(function: &str, failed: T, body: impl FnOnce() -> Result<T>) -> T {
    static STARTED: Once = Once::new();
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        STARTED.call_once(start_library);
        with_thread_locals(body)
    }));
    let panicked = |_| Err(Error::new(ErrorKind::Io, "a fault in Towline; see standard error"));
    outcome.unwrap_or_else(panicked).unwrap_or_else(|error| {
        let text = format!("{function}: {error}");
        set_last_error(&text);
        let log = || {
            tracing::warn!("{text}");
            Ok(())
        };
        let _ = catch_unwind(|| with_thread_locals(log));
        failed
    })
}

/// Like `guard`, for a function that returns 0 on success and -1 on failure.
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
