//! The shared secret, and the proofs of it that handshakes carry.

use std::fmt;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use hmac::{Hmac, KeyInit, Mac};
use serde_bytes::ByteBuf;
use sha2::Sha256;

use crate::error::{Error, ErrorKind, Result};
use crate::limits;

/// What both ends of a connection must know. It never prints, and never leaves the process.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(Arc<[u8]>);

impl Secret {
    /// From 1 to 4,096 bytes, taken exactly. Use 32 random ones: a short secret can be guessed from
    /// a recorded handshake.
    pub fn new(bytes: impl AsRef<[u8]>) -> Self {
        Self(bytes.as_ref().into())
    }

    pub(crate) fn is_valid(&self) -> bool {
        (1..=limits::SECRET_BYTES).contains(&self.0.len())
    }

    pub(crate) fn read(path: &Path) -> Result<Self> {
        let bad = |why: &dyn fmt::Display| {
            Error::invalid(format!("TOWLINE_SECRET_FILE is {path:?}: {why}"))
        };
        let (mut bytes, room) = (Vec::new(), 2 * limits::SECRET_BYTES as u64);
        std::fs::File::open(path)
            .and_then(|file| file.take(room).read_to_end(&mut bytes))
            .map_err(|error| bad(&error))?;
        let secret = Self::new(bytes.trim_ascii());
        secret.is_valid().then_some(secret).ok_or_else(|| bad(&"it must hold 1 to 4096 bytes"))
    }

    fn mac(&self, claim: &Claim) -> Hmac<Sha256> {
        let mut mac = Hmac::new_from_slice(&self.0).expect("HMAC takes a key of any length");
        mac.update(claim.role.as_bytes());
        mac.update(&[0]);
        claim.facts.iter().for_each(|fact| mac.update(&fact.to_be_bytes()));
        mac.update(claim.tag.as_bytes());
        mac
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// What a proof vouches for. The role keeps one side's proof from serving as the other's.
pub(crate) struct Claim {
    pub(crate) role: &'static str,
    /// The listener's nonce and engine, the dialler's nonce, and two that name the link or the lane.
    pub(crate) facts: [u128; 5],
    pub(crate) tag: String,
}

impl Claim {
    pub(crate) fn prove(&self, secret: Option<&Secret>) -> Option<ByteBuf> {
        secret.map(|secret| secret.mac(self).finalize().into_bytes().to_vec().into())
    }

    /// Both ends must have the secret, or neither.
    pub(crate) fn check(&self, secret: Option<&Secret>, proof: Option<&ByteBuf>) -> Result<()> {
        let why = match (secret, proof) {
            (None, None) => return Ok(()),
            (Some(secret), Some(proof)) if secret.mac(self).verify_slice(proof).is_ok() => {
                return Ok(());
            }
            (Some(_), Some(_)) => "the two ends have different secrets",
            _ => "only one end has a secret",
        };
        Err(Error::new(ErrorKind::Unauthorized, format!("not authorised: {why} (TOWLINE_SECRET)")))
    }
}
