//! The one place that names the cryptographic library. aws-lc-rs has the same interface.

pub(super) use ring::{aead, agreement, digest, hmac, rand, signature};

pub(super) fn sha256(bytes: &[u8]) -> [u8; 32] {
    crate::wire::field(digest::digest(&digest::SHA256, bytes).as_ref(), 0)
}
