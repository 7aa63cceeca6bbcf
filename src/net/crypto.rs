//! The cryptographic library, for all but the cipher of `tls/cipher.rs`. aws-lc-rs has the same interface.

pub(super) use ring::{agreement, digest, hmac, rand, signature};

pub(super) fn sha256(bytes: &[u8]) -> [u8; 32] {
    crate::wire::field(digest::digest(&digest::SHA256, bytes).as_ref(), 0)
}
