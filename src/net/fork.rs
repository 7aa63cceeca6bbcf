//! Keeps the engine's sockets from living on in a forked child.
//!
//! A child has a copy of every descriptor. So a worker that never uses the engine would hold its port, and
//! keep peers from hearing that it has died. Linux cannot close a descriptor on `fork`, so a handler does.
//!
//! The handler knows our descriptors by a mark that the kernel keeps with each open file. So there is no
//! table here that could name a number which the program has reused.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Once;

use rustix_futex_sync::Mutex;

/// These set and get the signal that a file sends in `O_ASYNC` mode. The libc crate lacks them.
const F_SETSIG: c_int = 10;
const F_GETSIG: c_int = 11;
/// No program asks for this signal on I/O. Ours never send it, since they are not in that mode.
const MARK: c_int = libc::SIGWINCH;

/// The highest descriptor that was ever marked. Its lock is held across each `fork`.
static HIGHEST: Mutex<c_int> = Mutex::new(-1);

/// Runs `open`, which must not block, and during which no thread can fork. A forked child does not keep
/// the descriptors that it passes to its argument.
pub(crate) fn uninherited<T>(open: impl FnOnce(&mut dyn FnMut(&dyn AsFd)) -> T) -> T {
    static HANDLERS: Once = Once::new();
    // SAFETY: the C library calls each of them where its name says.
    HANDLERS.call_once(|| unsafe {
        libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
    });
    let mut highest = HIGHEST.lock();
    open(&mut |file| {
        let number = file.as_fd().as_raw_fd();
        // SAFETY: it takes a number, and the descriptor is open.
        unsafe { libc::fcntl(number, F_SETSIG, MARK) };
        *highest = number.max(*highest);
    })
}

/// For a descriptor that is open already, and that does little harm in a child that was forked just now.
pub(crate) fn keep_from_children(file: impl AsFd) {
    uninherited(|mark| mark(&file));
}

extern "C" fn before_fork() {
    std::mem::forget(HIGHEST.lock());
}

unsafe extern "C" fn in_parent() {
    // SAFETY: this thread has taken the lock in `before_fork`.
    unsafe { HIGHEST.force_unlock() };
}

/// Each number stays taken, so that dropping the parent's objects here closes nothing of the child's.
unsafe extern "C" fn in_child() {
    // SAFETY: the lock is held as in the parent. The rest are system calls that take only numbers, which are
    // safe after a fork, and no thread is left that could be using those descriptors.
    unsafe {
        HIGHEST.force_unlock();
        let (highest, stand_in) = (*HIGHEST.lock(), libc::eventfd(0, libc::EFD_CLOEXEC));
        for number in (0..=highest).filter(|&number| libc::fcntl(number, F_GETSIG) == MARK) {
            if libc::dup3(stand_in, number, libc::O_CLOEXEC) < 0 {
                libc::close(number);
            }
        }
        libc::close(stand_in);
    }
}
