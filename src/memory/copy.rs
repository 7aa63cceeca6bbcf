//! Copies to and from bytes that others may be writing. A race tears the bytes, and does nothing worse.
#![allow(unsafe_code)]

use std::ffi::c_void;

pub(super) const CACHE_LINE: usize = 64;
/// Asking for the source this far ahead made 32 KiB blocks about a third faster.
#[cfg(target_arch = "x86_64")]
const STREAM_AHEAD: usize = 2048;

/// The compiler may assume that `ptr::copy` does not race. It can assume nothing about a foreign
/// function that it cannot identify, which to Rust is then a loop of relaxed one-byte atomics.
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

/// Writes whole cache lines without reading them first. Dropping it puts those writes in order.
pub(super) struct Streaming;

impl Streaming {
    pub(super) const AVAILABLE: bool = cfg!(target_arch = "x86_64");

    /// # Safety
    ///
    /// As for `racy_copy`. Nobody may rely on the bytes at `to` until `self` is dropped.
    #[inline]
    pub(super) unsafe fn copy(&self, from: *const u8, to: *mut u8, len: usize) {
        #[cfg(target_arch = "x86_64")]
        if (to.addr() | len).is_multiple_of(CACHE_LINE) && from.addr().abs_diff(to.addr()) >= len {
            for line in (0..len).step_by(CACHE_LINE) {
                if line + STREAM_AHEAD < len {
                    prefetch_line(from.wrapping_add(line + STREAM_AHEAD));
                }
                // SAFETY: the line is within both ranges, and `to` is aligned as `movntdq` requires.
                // Assembly is as opaque to the compiler as the foreign function above.
                unsafe {
                    std::arch::asm!(
                        ".irp at, 0, 16, 32, 48",
                        "movdqu {part}, [{from} + \\at]",
                        "movntdq [{to} + \\at], {part}",
                        ".endr",
                        from = in(reg) from.add(line),
                        to = in(reg) to.add(line),
                        part = out(xmm_reg) _,
                        options(nostack, preserves_flags),
                    );
                }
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

/// Asks for four cache lines. Past those the processor's own prefetcher takes over.
#[inline]
pub(super) fn prefetch(start: *const u8) {
    (0..4).for_each(|line| prefetch_line(start.wrapping_add(line * CACHE_LINE)));
}

#[inline]
fn prefetch_line(_at: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 has the instruction.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_at.cast());
    }
}
