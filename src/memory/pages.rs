//! Pages that the engine maps: private ones, and sealed memory files that a peer can map too.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use memmap2::{Advice, MmapMut};
use rustix::fs::{MemfdFlags, OFlags, SealFlags};
use rustix::process::{Resource, getrlimit};
use rustix_futex_sync::Mutex;

pub(crate) const HUGE_PAGE: usize = 2 << 20;
/// It needs Linux 6.1, and not every libc declares it.
const MADV_COLLAPSE: libc::c_int = 25;

/// Makes a memory file that nobody can shrink, so that a mapping of it never raises SIGBUS.
pub(crate) fn sealed_file(name: &str, len: u64) -> io::Result<File> {
    // Exceeding this limit would raise SIGXFSZ.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| len > limit) {
        return Err(io::Error::other("the file size limit (ulimit -f) is too low"));
    }
    let file = rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::fs::ftruncate(&file, len)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file.into())
}

#[derive(Debug)]
pub(crate) struct Pages {
    map: MmapMut,
    start: usize,
    len: usize,
}

impl Pages {
    pub(crate) fn private(len: usize) -> io::Result<Self> {
        let map = MmapMut::map_anon(len)?;
        // Without huge pages, scattered blocks miss the TLB. This is only a hint, so a refusal is no
        // error.
        let _ = map.advise(Advice::HugePage);
        Ok(Self { map, start: 0, len })
    }

    /// Maps all of a `sealed_file` of `len` bytes. Any other file, which a peer may send, is an error.
    pub(crate) fn of_file(file: &File, len: usize, writable: bool) -> io::Result<Self> {
        // Seals are not enough: a hugetlbfs file takes them too, and raises SIGBUS when its pool is
        // empty.
        let seals = rustix::fs::fcntl_get_seals(file)?;
        if !seals.contains(SealFlags::SHRINK)
            || seals.intersects(SealFlags::WRITE | SealFlags::FUTURE_WRITE)
            || rustix::fs::fstatfs(file)?.f_type != libc::TMPFS_MAGIC as rustix::fs::FsWord
            || file.metadata()?.len() != len as u64
            || (writable && !rustix::fs::fcntl_getfl(file)?.contains(OFlags::RDWR))
        {
            return Err(io::Error::other("it is not a sealed memory file of the right size"));
        }
        // The kernel does not align a file's mapping for huge pages. So reserve a larger range, and map
        // the file at an aligned address within it.
        let alignment = if len >= HUGE_PAGE { HUGE_PAGE } else { 1 };
        let mut map = MmapMut::map_anon(len.saturating_add(alignment - 1))?;
        let start = map.as_ptr().addr().wrapping_neg() % alignment;
        let rights = libc::PROT_READ | if writable { libc::PROT_WRITE } else { 0 };
        let (at, flags) = (map[start..].as_mut_ptr().cast(), libc::MAP_SHARED | libc::MAP_FIXED);
        // SAFETY: it replaces only pages of `map`, which nothing points into and which unmaps them.
        if unsafe { libc::mmap(at, len, rights, flags, file.as_raw_fd(), 0) } == libc::MAP_FAILED {
            // After this failure an older kernel leaves a hole in `map`. Another thread may map something
            // there, so `map` must never be unmapped.
            std::mem::forget(map);
            return Err(io::Error::last_os_error());
        }
        let _ = map.advise_range(Advice::HugePage, start, len);
        Ok(Self { map, start, len })
    }

    /// Turns huge pages off, for a mapping of which little may ever be touched.
    pub(crate) fn without_huge_pages(self) -> Self {
        let _ = self.map.advise(Advice::NoHugePage);
        self
    }

    pub(crate) fn start(&mut self) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(self.start)
    }

    /// Call it only for pages that no other process writes.
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.map[self.start..][..self.len]
    }

    /// Call it only for pages that no other process writes.
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.map[self.start..][..self.len]
    }
}

/// Gives a memory file huge pages when the engine first touches them, as private memory gets them. Most
/// hosts give such files none by default, which made 256-byte blocks almost twice as slow.
pub(super) struct Promotion {
    done: Box<[AtomicBool]>,
    left: AtomicUsize,
    /// Lets one thread promote at a time. A second thread's page faults would make the kernel give up.
    turn: Mutex<()>,
}

impl Promotion {
    pub(super) fn new(len: usize) -> Self {
        let done: Box<[_]> = (0..len / HUGE_PAGE).map(|_| AtomicBool::new(false)).collect();
        Self { left: done.len().into(), done, turn: Mutex::new(()) }
    }

    /// The huge pages that `spans` touch and that are not promoted yet. `base` is the start of page 0.
    pub(super) fn lacking(&self, base: *mut u8, spans: &[libc::iovec]) -> Vec<usize> {
        if self.left.load(Ordering::Relaxed) == 0 {
            return Vec::new();
        }
        let touched = spans.iter().flat_map(|span| {
            let offset = span.iov_base.addr() - base.addr();
            offset / HUGE_PAGE..(offset + span.iov_len).div_ceil(HUGE_PAGE)
        });
        let is_lacking =
            |&page: &usize| self.done.get(page).is_some_and(|done| !done.load(Ordering::Relaxed));
        touched.filter(is_lacking).collect()
    }

    /// Promotes one huge page. The caller must keep the pages at `base` mapped.
    pub(super) fn promote(&self, base: *mut u8, page: usize) {
        let (_turn, start) = (self.turn.lock(), base.wrapping_add(page * HUGE_PAGE).cast());
        if self.done[page].load(Ordering::Relaxed) || self.left.load(Ordering::Relaxed) == 0 {
            return;
        }
        // SAFETY: neither call changes a byte. The first faults a page in, since collapsing needs one.
        let code = unsafe {
            libc::madvise(start, 1, libc::MADV_POPULATE_READ);
            libc::madvise(start, HUGE_PAGE, MADV_COLLAPSE)
        };
        if code != 0 && io::Error::last_os_error().raw_os_error() == Some(libc::EINVAL) {
            return self.left.store(0, Ordering::Relaxed);
        }
        self.done[page].store(true, Ordering::Relaxed);
        self.left.fetch_sub(1, Ordering::Relaxed);
    }
}
