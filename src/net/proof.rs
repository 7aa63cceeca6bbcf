//! Proofs that an end holds a key. Each is an HMAC over its role and its socket's binding. So it is
//! useless to the other end, and on any other socket, such as the second one of a relay.

use super::crypto::hmac;
use crate::wire::{Proof, field};

/// A value that only the two ends of one socket share. On TCP it comes from the TLS exporter.
#[derive(Clone, Copy)]
pub(crate) struct Binding(pub(crate) [u8; 32]);

/// What a proof vouches for.
pub(crate) struct Statement(Vec<u8>);

impl Statement {
    pub(super) fn new(role: &str, binding: &Binding, facts: &[u8]) -> Self {
        Self([role.as_bytes(), &[0], &binding.0, facts].concat())
    }

    /// The dialler's and the listener's, on a control stream.
    pub(super) fn of_link(binding: &Binding) -> [Self; 2] {
        ["towline dialler", "towline listener"].map(|role| Self::new(role, binding, &[]))
    }

    /// The dialler's and the listener's, on a socket that joins a link.
    pub(crate) fn of_join(binding: &Binding, lane: u16, generation: u32) -> [Self; 2] {
        let lane = [&lane.to_be_bytes()[..], &generation.to_be_bytes()].concat();
        ["towline join", "towline joined"].map(|role| Self::new(role, binding, &lane))
    }

    pub(crate) fn prove(&self, key: &[u8]) -> Proof {
        Proof::new(field(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), &self.0).as_ref(), 0))
    }

    /// It takes the same time wherever the proof is wrong.
    pub(crate) fn is_proved(&self, key: &[u8], proof: &Proof) -> bool {
        hmac::verify(&hmac::Key::new(hmac::HMAC_SHA256, key), &self.0, proof.as_slice()).is_ok()
    }
}
