//! Copies to and from bytes that others may be writing. A race tears the bytes, and does nothing worse.
#![allow(unsafe_code)]

use std::ffi::c_void;

pub(super) const CACHE_LINE: usize = 64;
/// Prefetching the source this far ahead made 32 KiB blocks about a third faster.
#[cfg(target_arch = "x86_64")]
const STREAM_AHEAD: usize = 2048;

/// Copies bytes that another thread or process may be writing.
///
/// The compiler may assume that `ptr::copy` does not race. So this calls `memmove` through a pointer that
/// the compiler cannot see through. To Rust, the call is then a loop of relaxed one-byte atomics.
///
/// # Safety
///
/// `from` must be valid for reads and `to` for writes of `len` bytes.
#[inline]
pub(crate) unsafe fn racy_copy(from: *const u8, to: *mut u8, len: usize) {
    type Copy = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;
    static MEMMOVE: Copy = libc::memmove;
    // SAFETY: the static is valid to read, and the caller upholds what `memmove` requires.
    unsafe { (&raw const MEMMOVE).read_volatile()(to.cast(), from.cast(), len) };
}

/// Copies with non-temporal stores, which write whole cache lines without reading them first. Dropping it
/// runs the store fence that orders them before later writes.
pub(super) struct Streaming;

impl Streaming {
    pub(super) const AVAILABLE: bool = cfg!(target_arch = "x86_64");

    /// # Safety
    ///
    /// As for `racy_copy`. Nobody may rely on the bytes at `to` until `self` is dropped.
    #[inline]
    pub(super) unsafe fn copy(&self, from: *const u8, to: *mut u8, len: usize) {
        #[cfg(target_arch = "x86_64")]
        if let (head, lines @ 1..) = whole_lines(to, len)
            && from.addr().abs_diff(to.addr()) >= len
        {
            let end = head + lines * CACHE_LINE;
            for (start, len) in [(0, head), (end, len - end)].into_iter().filter(|part| part.1 > 0)
            {
                // SAFETY: both parts are within the ranges.
                unsafe { racy_copy(from.add(start), to.add(start), len) };
            }
            for line in (head..end).step_by(CACHE_LINE) {
                if line + STREAM_AHEAD < len {
                    prefetch_line(from.wrapping_add(line + STREAM_AHEAD));
                }
                // SAFETY: the line is within both ranges, and is a whole one at `to`.
                unsafe { stream_line(from.add(line), to.add(line)) };
            }
            return;
        }
        // SAFETY: the caller's promise is the same.
        unsafe { racy_copy(from, to, len) }
    }
}

impl Drop for Streaming {
    fn drop(&mut self) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 has the instruction.
        unsafe {
            std::arch::x86_64::_mm_sfence();
        }
    }
}

/// Copies one cache line. All the loads come first, because a load that follows a store to the same
/// offset in another page waits for that store. That made the copy up to 15 times slower.
///
/// # Safety
///
/// As for `racy_copy`, of one cache line. `to` must be the start of one.
#[cfg(target_arch = "x86_64")]
#[inline]
unsafe fn stream_line(from: *const u8, to: *mut u8) {
    // SAFETY: the caller vouches for both ranges, and for the alignment that `movntdq` requires.
    // Assembly is as opaque to the compiler as the foreign function in `racy_copy`.
    unsafe {
        std::arch::asm!(
            "movdqu {a}, [{from}]",
            "movdqu {b}, [{from} + 16]",
            "movdqu {c}, [{from} + 32]",
            "movdqu {d}, [{from} + 48]",
            "movntdq [{to}], {a}",
            "movntdq [{to} + 16], {b}",
            "movntdq [{to} + 32], {c}",
            "movntdq [{to} + 48], {d}",
            from = in(reg) from,
            to = in(reg) to,
            a = out(xmm_reg) _,
            b = out(xmm_reg) _,
            c = out(xmm_reg) _,
            d = out(xmm_reg) _,
            options(nostack, preserves_flags),
        );
    }
}

/// The distance from `start` to the first whole cache line, and the number of whole lines.
#[cfg(target_arch = "x86_64")]
#[inline]
fn whole_lines(start: *const u8, len: usize) -> (usize, usize) {
    let head = start.addr().wrapping_neg() % CACHE_LINE;
    (head, len.saturating_sub(head) / CACHE_LINE)
}

/// Prefetches a span's first four cache lines, and its last. The processor's own prefetcher finds the
/// rest.
#[inline]
pub(super) fn prefetch(span: &libc::iovec) {
    let start = span.iov_base.cast::<u8>();
    (0..4).for_each(|line| prefetch_line(start.wrapping_add(line * CACHE_LINE)));
    prefetch_line(start.wrapping_add(span.iov_len).wrapping_sub(1));
}

/// Prefetches the lines that a streamed copy to this span will write only in part. That is common:
/// NumPy's arrays, like other large blocks from malloc, begin 16 bytes into a line.
#[inline]
pub(super) fn prefetch_edges(span: &libc::iovec) {
    let start = span.iov_base.cast::<u8>();
    for edge in [start, start.wrapping_add(span.iov_len)] {
        if !edge.addr().is_multiple_of(CACHE_LINE) {
            prefetch_line(edge);
        }
    }
}

#[inline]
fn prefetch_line(_at: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 has the instruction.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_at.cast());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_streamed_copy_writes_exactly_its_range_at_every_alignment() {
        let source: Vec<u8> = (1..=255).cycle().take(5 * CACHE_LINE).collect();
        for (start, len) in
            (0..CACHE_LINE).flat_map(|at| (0..=4 * CACHE_LINE).map(move |len| (at, len)))
        {
            let (from, mut found) = (&source[len % CACHE_LINE..][..len], vec![0; source.len()]);
            // SAFETY: both ranges are borrowed, and `Streaming` is dropped with the statement.
            unsafe { Streaming.copy(from.as_ptr(), found[start..][..len].as_mut_ptr(), len) };
            let expected = [&vec![0; start], from, &vec![0; source.len() - start - len]].concat();
            assert!(found == expected, "{len} bytes at {start}");
        }
    }
}
