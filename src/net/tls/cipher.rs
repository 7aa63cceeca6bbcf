//! AES-128-GCM on one TLS record, in place (RFC 8446, 5.2 and 5.3).
//!
//! With AVX-512, aws-lc is about twice as fast as ring. With only AVX2 it is about half as fast. So each
//! processor gets the faster of the two.

use rustls::crypto::cipher::{Iv, NONCE_LEN, Nonce, make_tls13_aad};

use crate::wire::field;

pub(super) const KEY: usize = 16;
pub(super) const TAG: usize = 16;

type GcmNonce = [u8; NONCE_LEN];

trait GcmKey: Send + Sync {
    fn seal(&self, nonce: GcmNonce, header: &[u8], body: &mut [u8]) -> [u8; TAG];

    fn open<'a>(&self, nonce: GcmNonce, header: &[u8], body: &'a mut [u8]) -> Option<&'a mut [u8]>;
}

/// Defines a function that makes a key. The two libraries have the same interface.
macro_rules! gcm_key {
    ($name:ident, $library:ident) => {
        fn $name(key: &[u8]) -> Box<dyn GcmKey> {
            use $library::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};

            struct LibraryKey(LessSafeKey);

            impl GcmKey for LibraryKey {
                fn seal(&self, nonce: GcmNonce, header: &[u8], body: &mut [u8]) -> [u8; TAG] {
                    let (nonce, header) = (Nonce::assume_unique_for_key(nonce), Aad::from(header));
                    let tag = self.0.seal_in_place_separate_tag(nonce, header, body);
                    field(tag.expect("a record is far shorter than the cipher's limit").as_ref(), 0)
                }

                fn open<'a>(
                    &self,
                    nonce: GcmNonce,
                    header: &[u8],
                    body: &'a mut [u8],
                ) -> Option<&'a mut [u8]> {
                    let (nonce, header) = (Nonce::assume_unique_for_key(nonce), Aad::from(header));
                    self.0.open_in_place(nonce, header, body).ok()
                }
            }

            let key = UnboundKey::new(&AES_128_GCM, key).expect("it has `KEY` bytes");
            Box::new(LibraryKey(LessSafeKey::new(key)))
        }
    };
}

gcm_key!(ring_key, ring);
#[cfg(target_arch = "x86_64")]
gcm_key!(aws_lc_key, aws_lc_rs);

fn fastest_key(key: &[u8]) -> Box<dyn GcmKey> {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx512vl")
        && is_x86_feature_detected!("vaes")
        && is_x86_feature_detected!("vpclmulqdq")
    {
        return aws_lc_key(key);
    }
    ring_key(key)
}

pub(super) struct RecordCipher {
    key: Box<dyn GcmKey>,
    iv: Iv,
}

impl RecordCipher {
    pub(super) fn new(key: &[u8], iv: Iv) -> Self {
        Self { key: fastest_key(key), iv }
    }

    /// Encrypts `body`, and gives its tag. No `sequence` may be used twice.
    pub(super) fn seal(&self, sequence: u64, body: &mut [u8]) -> [u8; TAG] {
        self.key.seal(Nonce::new(&self.iv, sequence).0, &make_tls13_aad(body.len() + TAG), body)
    }

    /// Decrypts `body`, which ends with its tag. `None` if that is wrong, and the body is then spoilt.
    pub(super) fn open<'a>(&self, sequence: u64, body: &'a mut [u8]) -> Option<&'a mut [u8]> {
        self.key.open(Nonce::new(&self.iv, sequence).0, &make_tls13_aad(body.len()), body)
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn each_library_opens_what_the_other_seals_and_nothing_else() {
    let (keys, nonce) = ([ring_key, aws_lc_key].map(|make| make(&[7; KEY])), [9; NONCE_LEN]);
    for (len, sealer) in (0..600).chain([16 << 10]).flat_map(|len| [(len, 0), (len, 1)]) {
        let plain: Vec<u8> = (0..251).cycle().take(len).collect();
        let (mut body, opener) = (plain.clone(), &keys[1 - sealer]);
        let tag = keys[sealer].seal(nonce, b"header", &mut body);
        body.extend(tag);
        assert_eq!(opener.open(nonce, b"header", &mut body.clone()).as_deref(), Some(&plain[..]));
        assert_eq!(opener.open(nonce, b"header", &mut body.clone()[..len % TAG]), None);
        body[len / 2] ^= 1;
        assert_eq!(opener.open(nonce, b"header", &mut body), None);
    }
}
