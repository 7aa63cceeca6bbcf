//! What travels: control messages, data frames and the cutting of transfers into slices. Nothing
//! here does I/O or reads a clock. `docs/protocol.md` describes the formats.

pub(crate) mod codec;
mod control;
pub(crate) mod descriptor;
pub(crate) mod fault;
pub(crate) mod frame;
mod handshake;
mod slicing;
#[cfg(test)]
mod tests;

pub(crate) use self::control::{Control, Page, Query};
pub(crate) use self::descriptor::{Access, Descriptor, Published};
pub(crate) use self::fault::{Fault, printable};
pub(crate) use self::frame::{Extent, ExtentTable, FrameKind, HEADER, Header};
pub(crate) use self::handshake::{
    Answer, Authenticate, Capabilities, CredentialKind, Greeting, Hello, Join, LinkRequest, Proof,
    Share, TransportOffer, check_lengths,
};
pub(crate) use self::slicing::{BlockList, Cut, Place, Run};

/// The `N` bytes at `at`, which the caller has checked are there.
#[inline]
pub(crate) fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes[at..at + N].try_into().expect("the slice has N bytes")
}
