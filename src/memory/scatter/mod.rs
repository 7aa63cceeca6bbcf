//! The bytes of one slice, as spans of registered memory, and the leases needed to touch them.
//!
//! One thread at a time uses a `Scatter`. It adds gates with `require` and spans with `extend`, takes the
//! leases with `enter`, copies, and gives the leases back with `leave` or by dropping it.
#![allow(unsafe_code)]

mod between;

use std::sync::Arc;

use super::backing::Memory;
use super::copy::{CACHE_LINE, Streaming, prefetch, prefetch_edges, racy_copy};
use super::fits;
use crate::device::OpenDevice;
use crate::interner::Interner;
use crate::limits;
use crate::sync::{FirstClosed, Gate, Lease};

/// How many spans ahead to prefetch when copying. It made 256-byte blocks about a sixth faster.
const PREFETCH_SPANS: usize = 16;

/// A slice this long is part of a transfer that would only flush the cache, so it is written with
/// non-temporal stores. That made 256-byte blocks about a tenth faster.
const STREAMED_BYTES: usize = 512 << 10;
/// Shorter spans are streamed only if they are whole cache lines. At 256 bytes, the partial lines at the
/// ends cost a tenth more than streaming saved.
const STREAMED_RAGGED_SPAN: usize = 4 << 10;
/// `clear` keeps room for at most this many spans, so that an idle lane holds little memory.
const KEPT_SPANS: usize = 64;

/// A cursor over spans of memory.
///
/// Every span lies within one of `memories`, and `leases` is either empty or covers all of them.
/// The methods that reach the bytes panic unless it does, or if the processor would follow a device's
/// pointer or touch a page that may fault.
#[derive(Default)]
pub(crate) struct Scatter {
    spans: Vec<libc::iovec>,
    /// The first span that is not used up.
    next: usize,
    remaining: usize,
    read_only: bool,
    streamed: bool,
    may_fault: bool,
    may_stall: bool,
    memories: Interner<*const Memory, Arc<Memory>>,
    /// For each run of spans in one memory: its first span, and the memory's index in `memories`.
    parts: Vec<(usize, u32)>,
    /// The device of the first memory that is on one.
    device: Option<Arc<OpenDevice>>,
    /// The gates of the grants, or of the transfer, under which the memory is used.
    permits: Vec<Arc<Gate>>,
    leases: Vec<Lease>,
    /// Keeps a staging buffer from being reused.
    _buffer: Option<Arc<dyn Send + Sync>>,
}

// SAFETY: the pointers are into `memories`, which belong to no thread.
unsafe impl Send for Scatter {}

impl Scatter {
    /// The first `len` bytes of `memory`, leased. `buffer` owns the memory, so nobody can deregister it.
    pub(super) fn of_buffer(
        memory: &Arc<Memory>,
        len: usize,
        buffer: Arc<dyn Send + Sync>,
    ) -> Self {
        let mut scatter = Self { _buffer: Some(buffer), ..Self::default() };
        scatter.extend(memory, std::iter::once((0, len as u64)));
        assert!(scatter.enter());
        scatter
    }

    pub(crate) fn clear(&mut self) {
        if self.spans.capacity() > KEPT_SPANS {
            return *self = Self::default();
        }
        self.leave();
        self.spans.clear();
        self.memories.clear();
        self.parts.clear();
        self.permits.clear();
        (self.next, self.remaining, self.device, self._buffer) = (0, 0, None, None);
        (self.read_only, self.streamed, self.may_fault, self.may_stall) = Default::default();
    }

    pub(crate) fn require(&mut self, permit: &Arc<Gate>) {
        self.leave();
        self.permits.push(Arc::clone(permit));
    }

    /// Appends ranges of `memory` that the caller has checked, merging neighbours.
    #[inline]
    pub(crate) fn extend(
        &mut self,
        memory: &Arc<Memory>,
        ranges: impl ExactSizeIterator<Item = (u64, u64)>,
    ) {
        assert!(self.leases.is_empty() && self.next == 0);
        // The loop runs for every block, so its state is in locals.
        let (base, size, mut spans, mut added) =
            (memory.base(), memory.len(), std::mem::take(&mut self.spans), 0);
        let index = self.memories.index(Arc::as_ptr(memory), || Arc::clone(memory));
        // A span must not run on from one memory into another.
        let continues = self.parts.last().is_some_and(|&(_, last)| last == index);
        if !continues {
            self.parts.push((spans.len(), index));
            self.device = self.device.take().or_else(|| memory.device().cloned());
        }
        let mut end = spans
            .last()
            .filter(|_| continues)
            .map_or(0, |last| last.iov_base.addr() + last.iov_len);
        spans.reserve(ranges.len().min(limits::SLICE_BLOCKS));
        for (offset, len) in ranges {
            assert!(fits(offset, len, size));
            let (start, len) = (base.wrapping_add(offset as usize), len as usize);
            match spans.last_mut() {
                Some(last) if start.addr() == end => last.iov_len += len,
                _ => spans.push(libc::iovec { iov_base: start.cast(), iov_len: len }),
            }
            (end, added) = (start.addr() + len, added + len);
        }
        (self.spans, self.remaining) = (spans, self.remaining + added);
        self.read_only |= !memory.is_writable();
        self.may_fault |= memory.may_fault();
        self.may_stall |= memory.may_fault() && memory.may_stall();
    }

    pub(crate) fn remaining(&self) -> usize {
        self.remaining
    }

    pub(crate) fn span_count(&self) -> usize {
        self.spans.len() - self.next
    }

    pub(crate) fn mean_span(&self) -> usize {
        self.remaining / self.span_count().max(1)
    }

    /// Where its next byte is, if it is all plain host memory. Without a lease this must not be followed.
    pub(crate) fn plain_address(&self) -> Option<*const u8> {
        let span = self.spans.get(self.next).filter(|_| !self.needs_staging())?;
        Some(span.iov_base.cast_const().cast())
    }

    /// `None` if it is all host memory.
    pub(crate) fn device(&self) -> Option<&Arc<OpenDevice>> {
        self.device.as_ref()
    }

    /// Whether its bytes must go through a plain buffer on their way to or from a byte stream.
    pub(crate) fn needs_staging(&self) -> bool {
        self.device.is_some() || self.may_fault
    }

    /// Whether a copy may wait for a device or a disk.
    pub(crate) fn may_block(&self) -> bool {
        self.device.is_some() || self.may_stall
    }

    /// Its spans in order, grouped by memory. It must be leased and unused.
    pub(crate) fn parts(&self) -> impl Iterator<Item = (&Arc<Memory>, &[libc::iovec])> {
        assert!(self.remaining == 0 || !self.leases.is_empty());
        self.unleased_parts()
    }

    fn unleased_parts(&self) -> impl Iterator<Item = (&Arc<Memory>, &[libc::iovec])> {
        assert!(self.next == 0);
        self.parts.iter().enumerate().map(|(at, &(first, memory))| {
            let end = self.parts.get(at + 1).map_or(self.spans.len(), |&(next, _)| next);
            (&self.memories.values()[memory as usize], &self.spans[first..end])
        })
    }

    pub(crate) fn gates(&self) -> impl Iterator<Item = &Arc<Gate>> {
        self.permits.iter().chain(self.memories.values().iter().map(|memory| memory.gate()))
    }

    /// Takes every lease, or none if a gate is closed.
    pub(crate) fn enter(&mut self) -> bool {
        let mut leases = std::mem::take(&mut self.leases);
        leases.clear();
        let open = self.gates().all(|gate| gate.enter().map(|lease| leases.push(lease)).is_some());
        if open {
            self.leases = leases;
        }
        open
    }

    /// If any of its spans lack huge pages, gives the slow call that promotes them. It must be unused.
    pub(crate) fn promotion(&self) -> Option<impl FnOnce() + Send + use<>> {
        let lacking = |(memory, spans): (&Arc<Memory>, _)| {
            let pages = memory.unpromoted(spans);
            (!pages.is_empty()).then(|| (Arc::clone(memory), pages))
        };
        let work: Vec<_> = self.unleased_parts().filter_map(lacking).collect();
        (!work.is_empty()).then_some(move || {
            for (memory, pages) in work {
                memory.gate().enter().inspect(|_lease| memory.promote(&pages));
            }
        })
    }

    pub(crate) fn leave(&mut self) {
        self.leases.clear();
    }

    /// Ends when one of its gates closes, and so somebody wants the leases back.
    pub(crate) fn recalled(&self) -> FirstClosed {
        Gate::first_closed(self.gates())
    }

    /// The remaining spans, valid for reads until this is changed or dropped.
    pub(crate) fn source(&self) -> &[libc::iovec] {
        assert!(self.remaining == 0 || !self.may_fault);
        self.host_spans()
    }

    fn host_spans(&self) -> &[libc::iovec] {
        assert!(self.remaining == 0 || (!self.leases.is_empty() && self.device.is_none()));
        &self.spans[self.next..]
    }

    /// The remaining spans, valid for writes until this is changed or dropped.
    pub(crate) fn destination(&self) -> &[libc::iovec] {
        assert!(!self.read_only);
        self.source()
    }

    /// Steps over bytes that the kernel has copied.
    pub(crate) fn advance(&mut self, len: usize) {
        self.walk(len, |_| {}, |_, _, _| {});
    }

    /// Appends the next `len` bytes to `out`.
    pub(crate) fn copy_out(&mut self, out: &mut Vec<u8>, len: usize) {
        out.reserve(len);
        // SAFETY: that much is reserved, and `gather` initialises all of it.
        unsafe {
            self.gather(out.spare_capacity_mut().as_mut_ptr().cast(), len);
            out.set_len(out.len() + len);
        }
    }

    /// Copies the next `len` bytes to `to`.
    ///
    /// # Safety
    ///
    /// `to` must be valid for writes of `len` bytes.
    pub(crate) unsafe fn gather(&mut self, to: *mut u8, len: usize) {
        self.source();
        // SAFETY: the span is leased, and `done + len` stays within what the caller vouches for.
        self.walk(len, prefetch, |span, done, len| unsafe { racy_copy(span, to.add(done), len) });
    }

    /// Writes `bytes` to the next spans.
    pub(crate) fn copy_in(&mut self, bytes: &[u8]) {
        // SAFETY: a slice is valid for reads.
        unsafe { self.spread(bytes.as_ptr(), bytes.len()) }
    }

    /// Copies `len` bytes at `from` to the next spans.
    ///
    /// # Safety
    ///
    /// `from` must be valid for reads of `len` bytes.
    pub(crate) unsafe fn spread(&mut self, from: *const u8, len: usize) {
        self.destination();
        self.streamed = self.streamed || self.is_worth_streaming();
        if self.streamed {
            let streaming = Streaming;
            // SAFETY: as below, and `streaming` is dropped before the leases can be.
            return self.walk(len, prefetch_edges, |span, done, len| unsafe {
                streaming.copy(from.add(done), span, len)
            });
        }
        // SAFETY: the span is leased and writable, and `done + len` stays within what the caller
        // vouches for.
        self.walk(len, prefetch, |span, done, len| unsafe { racy_copy(from.add(done), span, len) });
    }

    fn is_worth_streaming(&self) -> bool {
        let suits = |span: &libc::iovec| {
            span.iov_len >= STREAMED_RAGGED_SPAN
                || (span.iov_base.addr() | span.iov_len).is_multiple_of(CACHE_LINE)
        };
        Streaming::AVAILABLE
            && self.remaining >= STREAMED_BYTES
            && self.spans.last().is_some_and(suits)
    }

    /// Uses up `total` bytes, calling `visit` with each part's address, position and length, and
    /// `ahead` with a span that is to come.
    #[inline]
    fn walk(
        &mut self,
        total: usize,
        ahead: impl Fn(&libc::iovec),
        mut visit: impl FnMut(*mut u8, usize, usize),
    ) {
        self.remaining = self.remaining.checked_sub(total).expect("within the slice");
        let (spans, mut next, mut done) = (self.spans.as_mut_slice(), self.next, 0);
        while done < total {
            if let Some(span) = spans.get(next + PREFETCH_SPANS) {
                ahead(span);
            }
            let span = &mut spans[next];
            let (start, len) = (span.iov_base, span.iov_len.min(total - done));
            if len == span.iov_len {
                next += 1;
            } else {
                *span = libc::iovec {
                    iov_base: start.wrapping_byte_add(len),
                    iov_len: span.iov_len - len,
                };
            }
            visit(start.cast(), done, len);
            done += len;
        }
        self.next = next;
    }
}
