//! Proofs that an engine knows the shared secret. Each is an HMAC over the facts of one handshake, so
//! it is useless on any other socket.

use hmac::{Hmac, KeyInit, Mac};
use serde_bytes::ByteBuf;
use sha2::Sha256;

use crate::config::Secret;
use crate::error::{Error, ErrorKind, Result};
use crate::id::EngineId;
use crate::wire::{Hello, Join};

/// What a proof vouches for. The role keeps one side's proof from serving as the other's.
pub(crate) struct Statement {
    role: &'static str,
    /// The listener's nonce and engine, the dialler's nonce, and two that name the link or the lane.
    facts: [u128; 5],
    tag: String,
}

impl Statement {
    /// The dialler's and the listener's, on a control stream.
    pub(crate) fn of_hello(hello: &Hello, listener: EngineId, challenge: u128) -> [Self; 2] {
        let facts =
            [challenge, listener.0, hello.nonce, hello.capabilities.engine.0, hello.session.into()];
        ["towline hello", "towline welcome"].map(|role| Self {
            role,
            facts,
            tag: hello.tag.clone(),
        })
    }

    /// The dialler's and the listener's, on a socket that joins a link.
    pub(crate) fn of_join(join: &Join, listener: EngineId, challenge: u128) -> [Self; 2] {
        let lane = u128::from(join.generation) << 16 | u128::from(join.lane);
        let facts = [challenge, listener.0, join.nonce, join.token, lane];
        ["towline join", "towline joined"].map(|role| Self { role, facts, tag: String::new() })
    }

    fn mac(&self, secret: &Secret) -> Hmac<Sha256> {
        let mut mac = Hmac::new_from_slice(secret.bytes()).expect("HMAC takes a key of any length");
        mac.update(self.role.as_bytes());
        mac.update(&[0]);
        self.facts.iter().for_each(|fact| mac.update(&fact.to_be_bytes()));
        mac.update(self.tag.as_bytes());
        mac
    }

    pub(crate) fn prove(&self, secret: Option<&Secret>) -> Option<ByteBuf> {
        secret.map(|secret| self.mac(secret).finalize().into_bytes().to_vec().into())
    }

    /// Both ends must have the secret, or neither.
    pub(crate) fn check(&self, secret: Option<&Secret>, proof: Option<&ByteBuf>) -> Result<()> {
        let why = match (secret, proof) {
            (None, None) => return Ok(()),
            (Some(secret), Some(proof)) if self.mac(secret).verify_slice(proof).is_ok() => {
                return Ok(());
            }
            (Some(_), Some(_)) => "the two ends have different secrets",
            _ => "only one end has a secret",
        };
        Err(Error::new(ErrorKind::Unauthorized, format!("not authorised: {why} (TOWLINE_SECRET)")))
    }
}
