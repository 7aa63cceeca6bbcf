//! Copies from one scatter straight to another: on the host, through a device, or from a process.

use std::io;
use std::sync::Arc;

use super::{PREFETCH_SPANS, Scatter};
use crate::error::Result;
use crate::memory::copy::{Streaming, prefetch, prefetch_edges, racy_copy};
use crate::memory::device::{Accelerator, Moves};

/// The kernel takes 1,024 iovecs, and the witness needs one.
const SPANS_PER_CALL: usize = 1023;

/// Walks spans without changing them.
struct Cursor<'a> {
    spans: &'a [libc::iovec],
    /// How much of the first is used up.
    used: usize,
}

impl Cursor<'_> {
    #[inline]
    fn room(&self) -> usize {
        self.spans.first().map_or(0, |span| span.iov_len - self.used)
    }

    /// `len` must be at most `room`.
    #[inline]
    fn take(&mut self, len: usize) -> *mut u8 {
        let span = self.spans[0];
        let start = span.iov_base.cast::<u8>().wrapping_add(self.used);
        self.used += len;
        if self.used == span.iov_len {
            (self.spans, self.used) = (&self.spans[1..], 0);
        }
        start
    }

    #[inline]
    fn ahead(&self, ask: impl Fn(&libc::iovec)) {
        self.spans.get(PREFETCH_SPANS).inspect(|span| ask(span));
    }

    /// Appends as much of the next `most` bytes as one call takes, and says how much that is.
    fn list(&mut self, most: usize, out: &mut Vec<libc::iovec>) -> usize {
        let mut listed = 0;
        while let len @ 1.. = self.room().min(most - listed)
            && out.len() < SPANS_PER_CALL
        {
            out.push(libc::iovec { iov_base: self.take(len).cast(), iov_len: len });
            listed += len;
        }
        listed
    }
}

/// Calls `visit` with each stretch that is one piece in both, until either ends.
#[inline]
fn pair(
    from: &mut Cursor,
    to: &mut Cursor,
    mut visit: impl FnMut(&mut Cursor, &mut Cursor, usize),
) {
    while let len @ 1.. = from.room().min(to.room()) {
        visit(from, to, len);
    }
}

fn cursor(spans: &[libc::iovec]) -> Cursor<'_> {
    Cursor { spans, used: 0 }
}

impl Scatter {
    /// Fills it from `source`. Both are leased, unused and of one length. With a device it blocks.
    pub(crate) fn copy_from(&self, source: &Self) -> Result<()> {
        assert!(!self.read_only && self.remaining == source.remaining);
        if self.accelerator().or(source.accelerator()).is_some() {
            // SAFETY: both are leased, and the destination is writable.
            return unsafe { copy_parts(source.parts_by_device(), self.parts_by_device()) };
        }
        let (mut from, mut to) = (cursor(source.source()), cursor(self.destination()));
        if self.is_worth_streaming() {
            let streaming = Streaming;
            pair(&mut from, &mut to, |from, to, len| {
                from.ahead(prefetch);
                to.ahead(prefetch_edges);
                // SAFETY: as below, and `streaming` is dropped before the leases can be.
                unsafe { streaming.copy(from.take(len), to.take(len), len) }
            });
        } else {
            pair(&mut from, &mut to, |from, to, len| {
                from.ahead(prefetch);
                to.ahead(prefetch);
                // SAFETY: both stretches are leased host memory, and the second is writable.
                unsafe { racy_copy(from.take(len), to.take(len), len) }
            });
        }
        Ok(())
    }

    /// Appends all its bytes to `out`, wherever they are. It is leased and unused.
    pub(crate) fn copy_out_blocking(&self, out: &mut Vec<u8>) -> Result<()> {
        let start = out.len();
        out.resize(start + self.remaining, 0);
        let to =
            [libc::iovec { iov_base: out[start..].as_mut_ptr().cast(), iov_len: self.remaining }];
        // SAFETY: the source is leased, and `out` is ours.
        unsafe { copy_parts(self.parts_by_device(), [(None, &to[..])].into_iter()) }
    }

    /// Fills it from the addresses `source` of the process `pid`. It is leased host memory.
    ///
    /// A number can pass to another process at any time. So every call also reads `witness`, an
    /// address and what only the right process has there.
    pub(crate) fn copy_from_process(
        &self,
        pid: i32,
        source: &[libc::iovec],
        witness: (u64, u128),
    ) -> io::Result<()> {
        let (mut from, mut to) = (cursor(source), cursor(self.destination()));
        let (mut far, mut near, mut left) = (Vec::new(), Vec::new(), self.remaining);
        loop {
            // Each side has a limit of its own, so the source is listed first only to measure it.
            far.clear();
            let most = Cursor { ..from }.list(left, &mut far);
            near.clear();
            far.clear();
            let len = to.list(most, &mut near);
            from.list(len, &mut far);
            let mut seen = 0u128;
            near.push(libc::iovec { iov_base: (&raw mut seen).cast(), iov_len: size_of::<u128>() });
            far.push(libc::iovec { iov_base: witness.0 as *mut _, iov_len: size_of::<u128>() });
            // SAFETY: it writes only `near`: leased and writable spans, and `seen`.
            let copied = unsafe {
                libc::process_vm_readv(
                    pid,
                    near.as_ptr(),
                    near.len() as _,
                    far.as_ptr(),
                    far.len() as _,
                    0,
                )
            };
            left -= len;
            if copied < 0 {
                return Err(io::Error::last_os_error());
            } else if copied as usize != len + size_of::<u128>() || (len == 0 && left > 0) {
                return Err(io::Error::from_raw_os_error(libc::EFAULT));
            } else if seen != witness.1 {
                return Err(io::Error::from_raw_os_error(libc::ESRCH));
            } else if left == 0 {
                return Ok(());
            }
        }
    }

    fn parts_by_device(&self) -> impl Iterator<Item = Part<'_>> {
        self.parts().map(|(memory, spans)| (memory.accelerator(), spans))
    }
}

type Part<'a> = (Option<&'a Arc<Accelerator>>, &'a [libc::iovec]);

/// Gives each device all its copies in one call.
///
/// # Safety
///
/// The sources must be valid for reads, and the destinations for writes, each where its part says.
unsafe fn copy_parts<'a>(
    mut sources: impl Iterator<Item = Part<'a>>,
    destinations: impl Iterator<Item = Part<'a>>,
) -> Result<()> {
    let mut batches: Vec<(&Arc<Accelerator>, Moves)> = Vec::new();
    let (mut source_device, mut from) = (None, cursor(&[]));
    for (device, spans) in destinations {
        let mut to = cursor(spans);
        while to.room() > 0 {
            if from.room() == 0 {
                let (device, spans) = sources.next().expect("the two have one length");
                (source_device, from) = (device, cursor(spans));
            }
            let Some(copier) = device.or(source_device) else {
                // SAFETY: both are host memory, for which the caller vouches.
                pair(&mut from, &mut to, |from, to, len| unsafe {
                    racy_copy(from.take(len), to.take(len), len)
                });
                continue;
            };
            let known = batches.iter().position(|(its, _)| Arc::ptr_eq(its, copier));
            let at = known.unwrap_or_else(|| {
                batches.push((copier, Moves::default()));
                batches.len() - 1
            });
            let moves = &mut batches[at].1;
            pair(&mut from, &mut to, |from, to, len| moves.push(from.take(len), to.take(len), len));
        }
    }
    // SAFETY: the caller vouches for the ranges.
    batches.iter().try_for_each(|(copier, moves)| unsafe { copier.device.copy(moves) })
}
