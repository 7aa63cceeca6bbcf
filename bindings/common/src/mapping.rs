//! What this process may do with a range of its addresses.

use std::fs::File;
use std::io::{BufRead, BufReader};

use towline::{Access, Result};

use crate::invalid;

/// Callers pass bare numbers, and a copy through a wrong one would crash. Without `/proc` they are
/// trusted.
pub(crate) fn rights(start: u64, end: u64) -> Result<Access> {
    let Ok(maps) = File::open("/proc/self/maps") else { return Ok(Access::ReadWrite) };
    let lines = BufReader::new(maps).split(b'\n').map_while(std::result::Result::ok);
    let (mut next, mut access) = (start, Access::ReadWrite);
    for (from, to, [read, write]) in lines.filter_map(|line| parse(&line)) {
        if to <= next {
            continue;
        } else if from > next {
            break;
        } else if read != b'r' {
            return Err(invalid(format!(
                "the processor cannot read address {next:#x}; GPU memory is not supported"
            )));
        } else if write != b'w' {
            access = Access::Read;
        }
        if to >= end {
            return Ok(access);
        }
        next = to;
    }
    Err(invalid(format!("address {next:#x} is not mapped")))
}

/// A line starts like `7f10-7f30 rw-p`.
fn parse(line: &[u8]) -> Option<(u64, u64, [u8; 2])> {
    let mut fields = line.splitn(3, |byte| b"- ".contains(byte));
    let mut address = || u64::from_str_radix(str::from_utf8(fields.next()?).ok()?, 16).ok();
    Some((address()?, address()?, *fields.next()?.first_chunk()?))
}
