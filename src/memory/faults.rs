//! Copies to and from pages that may fault, such as those of a truncated file or a full tmpfs.
//!
//! The processor would raise SIGBUS there. The kernel makes the copy instead, and gives an error.
#![allow(unsafe_code)]

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsRawFd;

use crate::error::{Error, ErrorKind, Result};

/// The most iovecs that one system call takes in a list.
const MOST_SPANS: usize = 1024;

/// Collects copies, and has the kernel make them in few system calls.
pub(super) struct CheckedCopy {
    from: Vec<libc::iovec>,
    to: Vec<libc::iovec>,
    len: usize,
    /// If this is false, it is the source that may fault.
    destination_may_fault: bool,
}

impl CheckedCopy {
    pub(super) fn new(destination_may_fault: bool) -> Self {
        Self { from: Vec::new(), to: Vec::new(), len: 0, destination_may_fault }
    }

    /// # Safety
    ///
    /// Until `finish` has returned, `from` must be ours to read and `to` ours to write, for `len` bytes.
    pub(super) unsafe fn push(&mut self, from: *const u8, to: *mut u8, len: usize) -> Result<()> {
        if self.from.len().max(self.to.len()) == MOST_SPANS {
            self.finish()?;
        }
        append(&mut self.from, from.cast_mut(), len);
        append(&mut self.to, to, len);
        self.len += len;
        Ok(())
    }

    pub(super) fn finish(&mut self) -> Result<()> {
        let copied = match self.within_process() {
            // Some sandboxes refuse `process_vm_readv` and `process_vm_writev`.
            Err(error) if error.raw_os_error() != Some(libc::EFAULT) => self.through_pipe(),
            copied => copied,
        };
        self.from.clear();
        self.to.clear();
        self.len = 0;
        copied.map_err(|error| {
            let why = match error.raw_os_error() {
                Some(libc::EFAULT) => "its file was truncated, or its file system is full".into(),
                _ => error.to_string(),
            };
            Error::new(ErrorKind::Io, format!("cannot reach a page of mapped memory: {why}"))
        })
    }

    /// Copies with `process_vm_*`, aimed at this process. The side that may fault is passed as the local
    /// one, because the kernel pins the remote side's pages and cannot pin those that a driver maps.
    fn within_process(&mut self) -> io::Result<()> {
        let pid = rustix::process::getpid().as_raw_pid();
        while self.len > 0 {
            let (from, to) = (self.from.as_ptr(), self.to.as_ptr());
            let (sources, destinations) = (self.from.len() as _, self.to.len() as _);
            // SAFETY: the callers of `push` vouch for both lists.
            let copied = checked(unsafe {
                match self.destination_may_fault {
                    true => libc::process_vm_readv(pid, to, destinations, from, sources, 0),
                    false => libc::process_vm_writev(pid, from, sources, to, destinations, 0),
                }
            })?;
            skip(&mut self.from, copied);
            skip(&mut self.to, copied);
            self.len -= copied;
        }
        Ok(())
    }

    fn through_pipe(&mut self) -> io::Result<()> {
        let (outlet, inlet): (PipeReader, PipeWriter) = io::pipe()?;
        rustix::io::ioctl_fionbio(&inlet, true)?;
        while self.len > 0 {
            let (from, count) = (self.from.as_ptr(), self.from.len() as _);
            // SAFETY: the callers of `push` vouch for the sources.
            let mut held = checked(unsafe { libc::writev(inlet.as_raw_fd(), from, count) })?;
            skip(&mut self.from, held);
            self.len -= held;
            while held > 0 {
                let (to, count) = (self.to.as_ptr(), self.to.len() as _);
                // SAFETY: the callers of `push` vouch for the destinations.
                let taken = checked(unsafe { libc::readv(outlet.as_raw_fd(), to, count) })?;
                skip(&mut self.to, taken);
                held -= taken;
            }
        }
        Ok(())
    }
}

/// Turns a call's result into a length. A short count means a fault, which the next call reports.
fn checked(result: isize) -> io::Result<usize> {
    match result {
        1.. => Ok(result as usize),
        0 => Err(io::Error::from_raw_os_error(libc::EFAULT)),
        _ => Err(io::Error::last_os_error()),
    }
}

fn append(spans: &mut Vec<libc::iovec>, start: *mut u8, len: usize) {
    match spans.last_mut() {
        Some(last) if last.iov_base.addr() + last.iov_len == start.addr() => last.iov_len += len,
        _ => spans.push(libc::iovec { iov_base: start.cast(), iov_len: len }),
    }
}

fn skip(spans: &mut Vec<libc::iovec>, mut len: usize) {
    spans.retain_mut(|span| {
        let used = span.iov_len.min(len);
        (span.iov_base, span.iov_len) =
            (span.iov_base.wrapping_byte_add(used), span.iov_len - used);
        len -= used;
        span.iov_len > 0
    });
}
