//! What travels: control messages, data frames and the cutting of transfers into slices. Nothing
//! here does I/O or reads a clock. `docs/protocol.md` describes the formats.

pub(crate) mod codec;
pub(crate) mod control;
pub(crate) mod descriptor;
pub(crate) mod fault;
pub(crate) mod frame;
pub(crate) mod handshake;
pub(crate) mod slicing;
#[cfg(test)]
mod tests;

/// The `N` bytes at `at`, which the caller has checked are there.
#[inline]
pub(crate) fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes[at..at + N].try_into().expect("the slice has N bytes")
}
