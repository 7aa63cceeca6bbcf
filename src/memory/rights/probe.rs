//! Checks a range by its pages, in a time that does not grow with the number of mappings.
//!
//! Before Linux 6.11 the only way to look a mapping up is to read the list of all. These probes stand in for
//! that in the common cases. They give `None` for the rest, for every error, and before Linux 5.14.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;

use super::{Checked, is_unfailing};

/// Bits of a page's word in `/proc/self/pagemap`.
const PRESENT: u64 = 1 << 63;
const OF_FILE: u64 = 1 << 61;

fn whole_pages(range: Range<u64>) -> Range<u64> {
    let page = rustix::param::page_size() as u64;
    range.start / page * page..range.end.div_ceil(page).saturating_mul(page)
}

/// Faults the pages in, as reading or writing them would. It fails where that would raise a signal.
pub(super) fn populate(range: Range<u64>, written: bool) -> io::Result<()> {
    let Range { start, end } = whole_pages(range);
    let advice = if written { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // SAFETY: it changes no byte, and the kernel checks the addresses.
    let code = unsafe { libc::madvise(start as *mut _, (end - start) as usize, advice) };
    if code == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

pub(super) fn check(range: Range<u64>, written: bool) -> Option<Checked> {
    let pages = whole_pages(range);
    // The kernel has this link only if the pages are exactly one mapping of a file.
    match std::fs::read_link(format!("/proc/self/map_files/{:x}-{:x}", pages.start, pages.end)) {
        Ok(name) => check_file(pages, name.as_os_str().as_bytes(), written),
        Err(error) if error.kind() == io::ErrorKind::NotFound => check_anonymous(pages, written),
        Err(_) => None,
    }
}

/// One mapping has the same rights throughout, so its last page speaks for all.
fn check_file(pages: Range<u64>, name: &[u8], written: bool) -> Option<Checked> {
    let may_fault = !is_unfailing(name);
    let may_stall = may_fault && !name.starts_with(b"/memfd:") && !name.starts_with(b"/dev/shm/");
    // Probing a file on a disk for writing would change its modification time.
    let is_probed = !(written && may_stall) && populate(pages.end - 1..pages.end, written).is_ok();
    is_probed.then_some(Checked { may_stall, may_fault })
}

fn check_anonymous(pages: Range<u64>, written: bool) -> Option<Checked> {
    let (pagemap, page) =
        (File::open("/proc/self/pagemap").ok()?, rustix::param::page_size() as u64);
    let is_anonymous = |pages: Range<u64>| {
        let mut words = vec![0; 8 * ((pages.end - pages.start) / page) as usize];
        let is_plain = |word: &[u8; 8]| u64::from_ne_bytes(*word) & (PRESENT | OF_FILE) == PRESENT;
        populate(pages.clone(), false).is_ok()
            && pagemap.read_exact_at(&mut words, 8 * (pages.start / page)).is_ok()
            && words.as_chunks().0.iter().all(is_plain)
    };
    // Steps that double keep a file from being read in, and a wild length from costing anything.
    let mut done = pages.start;
    while done < pages.end {
        let end = pages.end.min(done + (done - pages.start).max(page));
        is_anonymous(done..end).then_some(())?;
        done = end;
    }
    (!written || populate(pages, true).is_ok()).then(Checked::default)
}
