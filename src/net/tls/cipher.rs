//! AES-128-GCM on one TLS record, in place (RFC 8446, 5.2 and 5.3).

use rustls::crypto::cipher::{Iv, Nonce, make_tls13_aad};

use crate::net::crypto::aead;

pub(super) const KEY: usize = 16;
pub(super) const TAG: usize = 16;

pub(super) struct RecordCipher {
    key: aead::LessSafeKey,
    iv: Iv,
}

impl RecordCipher {
    pub(super) fn new(key: &[u8], iv: Iv) -> Self {
        let key = aead::UnboundKey::new(&aead::AES_128_GCM, key).expect("it has `KEY` bytes");
        Self { key: aead::LessSafeKey::new(key), iv }
    }

    fn nonce(&self, sequence: u64) -> aead::Nonce {
        aead::Nonce::assume_unique_for_key(Nonce::new(&self.iv, sequence).0)
    }

    /// Encrypts `body`, and gives its tag. No `sequence` may be used twice.
    pub(super) fn seal(&self, sequence: u64, body: &mut [u8]) -> aead::Tag {
        let header = aead::Aad::from(make_tls13_aad(body.len() + TAG));
        let sealed = self.key.seal_in_place_separate_tag(self.nonce(sequence), header, body);
        sealed.expect("a record is far shorter than the cipher's limit")
    }

    /// Decrypts `body`, which ends with its tag. `None` if that is wrong, and the body is then spoilt.
    pub(super) fn open<'a>(&self, sequence: u64, body: &'a mut [u8]) -> Option<&'a mut [u8]> {
        let header = aead::Aad::from(make_tls13_aad(body.len()));
        self.key.open_in_place(self.nonce(sequence), header, body).ok()
    }
}
