//! An engine's Ed25519 key, which it makes when it starts, and the dialler's check of such a key.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::{AlwaysResolvesServerRawPublicKeys, ResolvesServerCert};
use rustls::sign::{CertifiedKey, Signer, SigningKey};
use rustls::{
    CertificateError, DigitallySignedStruct, PeerIncompatible, SignatureAlgorithm, SignatureScheme,
};

use crate::error::Result;
use crate::id;
use crate::net::crypto::sha256;
use crate::net::crypto::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};

/// The SHA-256 of a public key, as TLS carries it.
pub(crate) type KeyHash = [u8; 32];

/// What comes before the 32 bytes of an Ed25519 key, in its `SubjectPublicKeyInfo` (RFC 8410).
const KEY_PREFIX: [u8; 12] = [0x30, 0x2a, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 3, 0x21, 0];

#[derive(Clone, Debug)]
pub(super) struct EngineKey(Arc<Ed25519KeyPair>);

impl EngineKey {
    pub(super) fn generate() -> Result<Self> {
        let seed = [id::random()?, id::random()?].map(u128::to_le_bytes);
        let pair = Ed25519KeyPair::from_seed_unchecked(seed.as_flattened());
        Ok(Self(Arc::new(pair.expect("any 32 bytes are a seed"))))
    }

    pub(super) fn encoded(&self) -> Vec<u8> {
        [&KEY_PREFIX, self.0.public_key().as_ref()].concat()
    }

    pub(super) fn hash(&self) -> KeyHash {
        sha256(&self.encoded())
    }

    pub(super) fn resolver(&self) -> Arc<dyn ResolvesServerCert> {
        let key = CertifiedKey::new(vec![self.encoded().into()], Arc::new(self.clone()));
        Arc::new(AlwaysResolvesServerRawPublicKeys::new(Arc::new(key)))
    }
}

impl SigningKey for EngineKey {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        offered.contains(&self.scheme()).then(|| Box::new(self.clone()) as _)
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        SignatureAlgorithm::ED25519
    }
}

impl Signer for EngineKey {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rustls::Error> {
        Ok(self.0.sign(message).as_ref().into())
    }

    fn scheme(&self) -> SignatureScheme {
        SignatureScheme::ED25519
    }
}

/// Checks only that the listener holds the key that it shows. Whether to trust it is decided afterwards.
#[derive(Debug)]
pub(super) struct AnyRawKey;

impl ServerCertVerifier for AnyRawKey {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        key: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let key = key.strip_prefix(&KEY_PREFIX).ok_or(CertificateError::BadEncoding)?;
        let verified = UnparsedPublicKey::new(&ED25519, key).verify(message, signed.signature());
        match (verified, signed.scheme) {
            (Ok(()), SignatureScheme::ED25519) => Ok(HandshakeSignatureValid::assertion()),
            _ => Err(CertificateError::BadSignature.into()),
        }
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}
