//! Copies from one scatter straight to another: on the host, through a device, or from a process.

use std::io;
use std::sync::Arc;

use super::{PREFETCH_SPANS, Scatter};
use crate::device::{CopyList, CopySide, OpenDevice};
use crate::error::{Error, Result};
use crate::memory::backing::Memory;
use crate::memory::copy::{Streaming, prefetch, prefetch_edges, racy_copy};
use crate::memory::faults::CheckedCopy;

/// The kernel takes 1,024 iovecs, and the cookie needs one.
const SPANS_PER_CALL: usize = 1023;

/// Walks spans without changing them.
struct Cursor<'a> {
    spans: &'a [libc::iovec],
    /// How many bytes of the first span are used up.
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

    /// Appends spans for up to `most` bytes to `out`, as many as one system call takes. Gives their
    /// length.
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

/// Calls `visit` with the length of each range that is contiguous in both, until either cursor ends.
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
    /// Fills this scatter from `source`. Both must be leased, unused and equally long. It blocks if
    /// either `may_block`.
    pub(crate) fn copy_from(&self, source: &Self) -> Result<()> {
        assert!(!self.read_only && self.remaining == source.remaining);
        if self.needs_staging() || source.needs_staging() {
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

    /// Appends all its bytes to `out`, even from a GPU or a mapped file. It must be leased and unused.
    pub(crate) fn copy_out_blocking(&self, out: &mut Vec<u8>) -> Result<()> {
        let start = out.len();
        out.resize(start + self.remaining, 0);
        let to =
            [libc::iovec { iov_base: out[start..].as_mut_ptr().cast(), iov_len: self.remaining }];
        // SAFETY: the source is leased, and `out` is ours.
        unsafe { copy_parts(self.parts_by_device(), [(Reach::Plain, &to[..])].into_iter()) }
    }

    /// Fills this scatter from the addresses `source` in the process `pid`. It must be leased host
    /// memory.
    ///
    /// A pid can pass to another process at any time. So every system call also reads `cookie`: an
    /// address, and a value that only the right process has there.
    pub(crate) fn copy_from_process(
        &self,
        pid: i32,
        source: &[libc::iovec],
        cookie: (u64, u128),
    ) -> io::Result<()> {
        assert!(!self.read_only);
        let (mut from, mut to) = (cursor(source), cursor(self.host_spans()));
        let (mut far, mut near, mut left) = (Vec::new(), Vec::new(), self.remaining);
        loop {
            // The limit on iovecs applies to each side. So list the source once only to learn how many
            // bytes it allows, and then list both sides to one length.
            far.clear();
            let most = Cursor { ..from }.list(left, &mut far);
            near.clear();
            far.clear();
            let len = to.list(most, &mut near);
            from.list(len, &mut far);
            let mut seen = 0u128;
            near.push(libc::iovec { iov_base: (&raw mut seen).cast(), iov_len: size_of::<u128>() });
            far.push(libc::iovec { iov_base: cookie.0 as *mut _, iov_len: size_of::<u128>() });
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
            } else if seen != cookie.1 {
                return Err(io::Error::from_raw_os_error(libc::ESRCH));
            } else if left == 0 {
                return Ok(());
            }
        }
    }

    fn parts_by_device(&self) -> impl Iterator<Item = Part<'_>> {
        self.parts().map(|(memory, spans)| (Reach::of(memory), spans))
    }
}

/// Who can safely copy some memory: the processor, only the kernel, or only a device's driver.
#[derive(Clone, Copy)]
enum Reach<'a> {
    Plain,
    /// Plain memory that a device's kernel can reach too.
    Pinned,
    /// Host memory whose pages may fault.
    Kernel,
    Device(&'a Arc<OpenDevice>),
}

impl<'a> Reach<'a> {
    fn of(memory: &'a Memory) -> Self {
        match memory.device() {
            Some(device) => Self::Device(device),
            None if memory.may_fault() => Self::Kernel,
            None if memory.is_pinned() => Self::Pinned,
            None => Self::Plain,
        }
    }

    fn side_for(self, copier: &Arc<OpenDevice>) -> CopySide {
        match self {
            Self::Plain | Self::Kernel => CopySide::Host,
            Self::Pinned => CopySide::Pinned,
            Self::Device(device) if Arc::ptr_eq(device, copier) => CopySide::Device,
            Self::Device(_) => CopySide::OtherDevice,
        }
    }
}

type Part<'a> = (Reach<'a>, &'a [libc::iovec]);

/// Copies `sources` to `destinations`. A device gets all its copies between two sides in one call.
///
/// # Safety
///
/// The sources must be valid for reads, and the destinations for writes, each where its part says.
unsafe fn copy_parts<'a>(
    mut sources: impl Iterator<Item = Part<'a>>,
    destinations: impl Iterator<Item = Part<'a>>,
) -> Result<()> {
    let mut batches: Vec<(&Arc<OpenDevice>, CopyList)> = Vec::new();
    let mut checked = [false, true].map(CheckedCopy::new);
    let (mut source, mut from) = (Reach::Plain, cursor(&[]));
    for (destination, spans) in destinations {
        let mut to = cursor(spans);
        while to.room() > 0 {
            if from.room() == 0 {
                let (reach, spans) = sources.next().expect("the two have one length");
                (source, from) = (reach, cursor(spans));
            }
            let copier = match (source, destination) {
                (Reach::Plain | Reach::Pinned, Reach::Plain | Reach::Pinned) => {
                    // SAFETY: both are host memory, for which the caller vouches.
                    pair(&mut from, &mut to, |from, to, len| unsafe {
                        racy_copy(from.take(len), to.take(len), len)
                    });
                    continue;
                }
                (Reach::Kernel, Reach::Device(_)) | (Reach::Device(_), Reach::Kernel) => {
                    let message = "a GPU's driver must not touch pages that may fault";
                    return Err(Error::unsupported(message));
                }
                (_, Reach::Device(copier)) | (Reach::Device(copier), _) => copier,
                _ => {
                    let copy = &mut checked[usize::from(matches!(destination, Reach::Kernel))];
                    let len = from.room().min(to.room());
                    // SAFETY: the caller vouches for the ranges, and the copy is finished below.
                    unsafe { copy.push(from.take(len), to.take(len), len) }?;
                    continue;
                }
            };
            let sides = [source, destination].map(|reach| reach.side_for(copier));
            let known = batches
                .iter()
                .position(|(its, list)| Arc::ptr_eq(its, copier) && list.sides == sides);
            let at = known.unwrap_or_else(|| {
                batches.push((copier, CopyList::new(sides)));
                batches.len() - 1
            });
            let moves = &mut batches[at].1;
            pair(&mut from, &mut to, |from, to, len| moves.push(from.take(len), to.take(len), len));
        }
    }
    checked.iter_mut().try_for_each(CheckedCopy::finish)?;
    // SAFETY: the caller vouches for the ranges.
    batches.iter().try_for_each(|(copier, moves)| unsafe { copier.copy(moves) })
}
