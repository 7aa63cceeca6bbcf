//! Hands rustls its algorithms: TLS_AES_128_GCM_SHA256 and X25519.
//!
//! rustls has a provider for ring, behind a feature. But features are shared with the whole program, and
//! a program that uses rustls's default provider panics once a second one is switched on.

use std::sync::Arc;

use rustls::crypto::cipher::{
    AeadKey, InboundOpaqueMessage, InboundPlainMessage, Iv, MessageDecrypter, MessageEncrypter,
    OutboundOpaqueMessage, OutboundPlainMessage, PrefixedPayload, Tls13AeadAlgorithm,
    UnsupportedOperationError,
};
use rustls::crypto::tls13::HkdfUsingHmac;
use rustls::crypto::{
    self, ActiveKeyExchange, CipherSuiteCommon, CryptoProvider, GetRandomFailed, SharedSecret,
    WebPkiSupportedAlgorithms, hash,
};
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::SigningKey;
use rustls::{
    CipherSuite, ConnectionTrafficSecrets, ContentType, Error, NamedGroup, PeerMisbehaved,
    ProtocolVersion, Tls13CipherSuite,
};

use super::cipher::{KEY, RecordCipher, TAG};
use crate::net::crypto::{agreement, digest, hmac, rand};

pub(super) static SUITE: Tls13CipherSuite = Tls13CipherSuite {
    common: CipherSuiteCommon {
        suite: CipherSuite::TLS13_AES_128_GCM_SHA256,
        hash_provider: &Algorithms,
        confidentiality_limit: 1 << 24,
    },
    hkdf_provider: &HkdfUsingHmac(&Algorithms),
    aead_alg: &Algorithms,
    quic: None,
};

/// It loads no keys and checks no signatures, since `identity` does both.
pub(super) fn provider() -> CryptoProvider {
    CryptoProvider {
        cipher_suites: vec![(&SUITE).into()],
        kx_groups: vec![&Algorithms],
        signature_verification_algorithms: WebPkiSupportedAlgorithms { all: &[], mapping: &[] },
        secure_random: &Algorithms,
        key_provider: &Algorithms,
    }
}

#[derive(Debug)]
struct Algorithms;

impl crypto::SecureRandom for Algorithms {
    fn fill(&self, bytes: &mut [u8]) -> Result<(), GetRandomFailed> {
        getrandom::fill(bytes).map_err(|_| GetRandomFailed)
    }
}

impl crypto::KeyProvider for Algorithms {
    fn load_private_key(&self, _: PrivateKeyDer<'static>) -> Result<Arc<dyn SigningKey>, Error> {
        Err(UnsupportedOperationError.into())
    }
}

#[derive(Clone)]
struct RunningHash(digest::Context);

impl hash::Hash for Algorithms {
    fn start(&self) -> Box<dyn hash::Context> {
        Box::new(RunningHash(digest::Context::new(&digest::SHA256)))
    }

    fn hash(&self, data: &[u8]) -> hash::Output {
        hash::Output::new(digest::digest(&digest::SHA256, data).as_ref())
    }

    fn output_len(&self) -> usize {
        digest::SHA256_OUTPUT_LEN
    }

    fn algorithm(&self) -> hash::HashAlgorithm {
        hash::HashAlgorithm::SHA256
    }
}

impl hash::Context for RunningHash {
    fn fork_finish(&self) -> hash::Output {
        hash::Output::new(self.0.clone().finish().as_ref())
    }

    fn fork(&self) -> Box<dyn hash::Context> {
        Box::new(self.clone())
    }

    fn finish(self: Box<Self>) -> hash::Output {
        self.fork_finish()
    }

    fn update(&mut self, data: &[u8]) {
        self.0.update(data);
    }
}

struct HmacKey(hmac::Key);

impl crypto::hmac::Hmac for Algorithms {
    fn with_key(&self, key: &[u8]) -> Box<dyn crypto::hmac::Key> {
        Box::new(HmacKey(hmac::Key::new(hmac::HMAC_SHA256, key)))
    }

    fn hash_output_len(&self) -> usize {
        digest::SHA256_OUTPUT_LEN
    }
}

impl crypto::hmac::Key for HmacKey {
    fn sign_concat(&self, first: &[u8], middle: &[&[u8]], last: &[u8]) -> crypto::hmac::Tag {
        let mut mac = hmac::Context::with_key(&self.0);
        [&first].into_iter().chain(middle).chain([&last]).for_each(|part| mac.update(part));
        crypto::hmac::Tag::new(mac.sign().as_ref())
    }

    fn tag_len(&self) -> usize {
        digest::SHA256_OUTPUT_LEN
    }
}

struct KeyShare(agreement::EphemeralPrivateKey, agreement::PublicKey);

impl crypto::SupportedKxGroup for Algorithms {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        let random = rand::SystemRandom::new();
        let private = agreement::EphemeralPrivateKey::generate(&agreement::X25519, &random);
        let share =
            private.and_then(|key| key.compute_public_key().map(|public| KeyShare(key, public)));
        Ok(Box::new(share.map_err(|_| GetRandomFailed)?))
    }

    fn name(&self) -> NamedGroup {
        NamedGroup::X25519
    }
}

impl ActiveKeyExchange for KeyShare {
    fn complete(self: Box<Self>, theirs: &[u8]) -> Result<SharedSecret, Error> {
        let theirs = agreement::UnparsedPublicKey::new(&agreement::X25519, theirs);
        agreement::agree_ephemeral(self.0, &theirs, |secret| SharedSecret::from(secret))
            .map_err(|_| PeerMisbehaved::InvalidKeyShare.into())
    }

    fn pub_key(&self) -> &[u8] {
        self.1.as_ref()
    }

    fn group(&self) -> NamedGroup {
        NamedGroup::X25519
    }
}

impl Tls13AeadAlgorithm for Algorithms {
    fn encrypter(&self, key: AeadKey, iv: Iv) -> Box<dyn MessageEncrypter> {
        Box::new(RecordCipher::new(key.as_ref(), iv))
    }

    fn decrypter(&self, key: AeadKey, iv: Iv) -> Box<dyn MessageDecrypter> {
        Box::new(RecordCipher::new(key.as_ref(), iv))
    }

    fn key_len(&self) -> usize {
        KEY
    }

    fn extract_keys(
        &self,
        _: AeadKey,
        _: Iv,
    ) -> Result<ConnectionTrafficSecrets, UnsupportedOperationError> {
        Err(UnsupportedOperationError)
    }
}

impl MessageEncrypter for RecordCipher {
    fn encrypt(
        &mut self,
        message: OutboundPlainMessage<'_>,
        sequence: u64,
    ) -> Result<OutboundOpaqueMessage, Error> {
        let len = self.encrypted_payload_len(message.payload.len());
        let mut body = PrefixedPayload::with_capacity(len);
        body.extend_from_chunks(&message.payload);
        body.extend_from_slice(&[message.typ.into()]);
        let tag = self.seal(sequence, body.as_mut());
        body.extend_from_slice(&tag);
        Ok(OutboundOpaqueMessage::new(ContentType::ApplicationData, ProtocolVersion::TLSv1_2, body))
    }

    fn encrypted_payload_len(&self, len: usize) -> usize {
        len + 1 + TAG
    }
}

impl MessageDecrypter for RecordCipher {
    fn decrypt<'a>(
        &mut self,
        mut message: InboundOpaqueMessage<'a>,
        sequence: u64,
    ) -> Result<InboundPlainMessage<'a>, Error> {
        let len = self.open(sequence, &mut message.payload).ok_or(Error::DecryptError)?.len();
        message.payload.truncate(len);
        message.into_tls13_unpadded_message()
    }
}
