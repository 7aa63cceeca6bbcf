//! Moves bytes between a region and a file, with no copy in between.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use super::Memory;
use crate::error::{Error, ErrorKind, Result};

/// The most that one call moves, and so the longest that a fence waits for the disk.
const CHUNK: u64 = 16 << 20;

impl Memory {
    pub(crate) fn read_file(
        &self,
        offset: u64,
        len: u64,
        file: &File,
        position: u64,
    ) -> Result<()> {
        if !self.is_writable() {
            return Err(Self::read_only());
        }
        self.in_chunks("cannot read the file", offset, len, position, |start, len, at| {
            // SAFETY: the range is leased and writable, and only the kernel follows the pointer.
            unsafe { libc::pread64(file.as_raw_fd(), start.cast(), len, at) }
        })
    }

    pub(crate) fn write_file(
        &self,
        offset: u64,
        len: u64,
        file: &File,
        position: u64,
    ) -> Result<()> {
        self.in_chunks("cannot write the file", offset, len, position, |start, len, at| {
            // SAFETY: the range is leased, and only the kernel follows the pointer.
            unsafe { libc::pwrite64(file.as_raw_fd(), start.cast(), len, at) }
        })
    }

    fn in_chunks(
        &self,
        doing: &str,
        offset: u64,
        len: u64,
        position: u64,
        call: impl Fn(*mut u8, usize, i64) -> isize,
    ) -> Result<()> {
        if self.device().is_some() {
            return Err(Error::unsupported("a file needs host memory"));
        }
        self.check_bounds(offset, len)?;
        let mut done = 0;
        while done < len {
            let part = CHUNK.min(len - done) as usize;
            let (start, _lease) = self.enter(offset + done, part)?;
            // An overflow gives a negative position, which the kernel refuses.
            match call(start, part, position.saturating_add(done).cast_signed()) {
                0 => {
                    return Err(Error::new(
                        ErrorKind::FileChanged,
                        format!("{doing}: it ends too soon"),
                    ));
                }
                moved @ 1.. => done += moved as u64,
                _ => match io::Error::last_os_error() {
                    error if error.kind() == io::ErrorKind::Interrupted => {}
                    error => return Err(Error::new(ErrorKind::Io, format!("{doing}: {error}"))),
                },
            }
        }
        Ok(())
    }
}
