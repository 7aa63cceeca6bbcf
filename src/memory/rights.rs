//! Whether this process may touch a range of its addresses. A copy through a wrong one would crash.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::fd::AsRawFd;

use crate::error::{Error, ErrorKind, Result};

struct Mapping {
    start: u64,
    end: u64,
    readable: bool,
    writable: bool,
}

/// Without `/proc` the caller is trusted.
pub(super) fn check(start: u64, len: u64, written: bool) -> Result<()> {
    let Some(maps) = File::open("/proc/self/maps").ok().filter(|_| len > 0) else { return Ok(()) };
    let lines = BufReader::new(&maps).split(b'\n').map_while(io::Result::ok);
    let (mut listed, mut next) = (lines.filter_map(|line| parse(&line)), start);
    while next < start + len {
        let found = ask(&maps, next).unwrap_or_else(|_| listed.find(|mapping| mapping.end > next));
        let Some(mapping) = found.filter(|mapping| mapping.start <= next) else {
            return Err(Error::invalid(format!("address {next:#x} is not mapped")));
        };
        if !mapping.readable {
            return Err(Error::invalid(format!("the processor cannot read address {next:#x}")));
        } else if written && !mapping.writable {
            let message = format!("address {next:#x} is mapped read-only");
            return Err(Error::new(ErrorKind::AccessDenied, message));
        }
        next = mapping.end.min(start + len);
        if would_fault(next - 1) {
            let last = next - 1;
            return Err(Error::invalid(format!("address {last:#x} is past the end of its file")));
        }
    }
    Ok(())
}

/// From Linux 6.11 one call replaces reading the list, which takes a millisecond in a large process.
fn ask(maps: &File, address: u64) -> io::Result<Option<Mapping>> {
    const PROCMAP_QUERY: libc::Ioctl = 0xc068_6611_u32 as _;
    let mut query = [0u64; 13];
    (query[0], query[2]) = (size_of_val(&query) as u64, address);
    // SAFETY: `query` has the layout of `struct procmap_query`, and asks for no names.
    if unsafe { libc::ioctl(maps.as_raw_fd(), PROCMAP_QUERY, query.as_mut_ptr()) } != 0 {
        let error = io::Error::last_os_error();
        return if error.kind() == io::ErrorKind::NotFound { Ok(None) } else { Err(error) };
    }
    let [_, _, _, start, end, flags, ..] = query;
    Ok(Some(Mapping { start, end, readable: flags & 1 != 0, writable: flags & 2 != 0 }))
}

/// A line starts like `7f10-7f30 rw-p`.
fn parse(line: &[u8]) -> Option<Mapping> {
    let mut fields = line.splitn(3, |byte| b"- ".contains(byte));
    let mut address = || u64::from_str_radix(str::from_utf8(fields.next()?).ok()?, 16).ok();
    let (start, end, &[read, write]) = (address()?, address()?, fields.next()?.first_chunk()?);
    Some(Mapping { start, end, readable: read == b'r', writable: write == b'w' })
}

/// Whether reading would raise SIGBUS. Before Linux 5.14 it cannot tell.
fn would_fault(address: u64) -> bool {
    let page = address as usize & !(rustix::param::page_size() - 1);
    // SAFETY: it changes no byte, and the kernel checks the address.
    let code = unsafe { libc::madvise(page as *mut _, 1, libc::MADV_POPULATE_READ) };
    code != 0 && io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT)
}
