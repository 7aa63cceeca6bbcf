//! What an end proves itself with, and how it judges the other end's proof.
//!
//! The dialler proves first. So a stranger who dials learns nothing from which to guess a secret.

use std::fmt;

use super::key_file;
use super::proof::{Binding, Statement};
use super::same_user::{self, UserSocket};
use crate::config::{Config, Secret, Transport, Trust};
use crate::error::{Error, ErrorKind, Result};
use crate::wire::{Authenticate, CredentialKind, Proof};

pub(crate) struct Credentials {
    kind: CredentialKind,
    /// The newest first.
    keys: Vec<Secret>,
    /// Where the key file is, or why there is none. The peer is never told.
    detail: Option<String>,
    /// Whether the kernel's word for the peer's user will do, where either end lacks a key file.
    allows_same_user: bool,
}

/// A dialler's check of the listener, which waits for the listener's proof.
pub(crate) struct ListenerCheck<'a> {
    credentials: &'a Credentials,
    statement: Statement,
    user_socket: Option<UserSocket>,
}

const CURE: &str = "set the same TOWLINE_SECRET at both ends, or dial the listener's ticket";

impl Credentials {
    fn new(kind: CredentialKind, keys: Vec<Secret>) -> Self {
        Self { kind, keys, detail: None, allows_same_user: false }
    }

    /// An engine's own. It may make the user's key file.
    pub(crate) fn load(config: &Config) -> Result<Self> {
        match (config.trust, config.load_secrets()?) {
            (Trust::Network, keys) if keys.is_empty() => {
                Ok(Self::new(CredentialKind::Nothing, keys))
            }
            (Trust::Network, _) => Err(Error::invalid(
                "TOWLINE_TRUST=network lets anyone in, but a secret is set too; unset one of them",
            )),
            (_, keys) if !keys.is_empty() => Ok(Self::new(CredentialKind::Secret, keys)),
            _ => {
                let (kind, keys, detail) = match key_file::load() {
                    Ok((key, path)) => (CredentialKind::KeyFile, vec![key], format!("{path:?}")),
                    Err(why) => (CredentialKind::NoKeyFile, Vec::new(), why.to_string()),
                };
                let allows_same_user = config.transports.contains(&Transport::Local);
                Ok(Self { kind, keys, detail: Some(detail), allows_same_user })
            }
        }
    }

    /// This end's, on a connection that is made with a ticket.
    pub(crate) fn with_ticket(&self, token: &Secret, config: &Config) -> Self {
        if self.kind != CredentialKind::Secret || !config.ticket_needs_secret {
            return Self::new(CredentialKind::Ticket, vec![token.clone()]);
        }
        let both = |secret: &Secret| Secret::new([token.bytes(), secret.bytes()].concat());
        Self::new(CredentialKind::TicketAndSecret, self.keys.iter().map(both).collect())
    }

    /// The dialler's first message.
    pub(crate) fn offer(&self, binding: &Binding) -> (Authenticate, ListenerCheck<'_>) {
        let [ours, statement] = Statement::of_link(binding);
        let proofs = self.keys.iter().map(|key| ours.prove(key.bytes())).collect();
        let user_socket = self.allows_same_user.then(|| UserSocket::bind(binding).ok()).flatten();
        let check = ListenerCheck { credentials: self, statement, user_socket };
        (Authenticate { credential: self.kind, proofs }, check)
    }

    /// The listener's check. Gives its own proof, unless the dialler gets in without a key. The error is
    /// fit for the dialler to read.
    pub(crate) fn admit(&self, binding: &Binding, dialler: &Authenticate) -> Result<Option<Proof>> {
        use CredentialKind::{KeyFile, NoKeyFile, Nothing, Ticket, TicketAndSecret};
        let [theirs, ours] = Statement::of_link(binding);
        // An honest dialler has a secret and an old one at most.
        let is_proved = |key: &&Secret| {
            dialler.proofs.iter().take(2).any(|proof| theirs.is_proved(key.bytes(), proof))
        };
        if let Some(key) = self.keys.iter().find(is_proved) {
            return Ok(Some(ours.prove(key.bytes())));
        }
        let why = match (dialler.credential, self.kind) {
            (Nothing, Nothing) => return Ok(None),
            (NoKeyFile, KeyFile | NoKeyFile) | (KeyFile, NoKeyFile)
                if self.allows_same_user && same_user::visit(binding) =>
            {
                return Ok(None);
            }
            (Ticket, Ticket) => {
                "the ticket is not this listener's, and dies with the one that gave it".into()
            }
            (theirs, ours) if theirs == ours && !self.keys.is_empty() => {
                format!("each end has {ours}, and the two differ")
            }
            (theirs, ours) if theirs == Nothing || ours == Nothing => format!(
                "the dialler has {theirs}, and the listener has {ours}; that setting works only at both \
                 ends, so set it at the other too, or remove it"
            ),
            (theirs, ours) => format!("the dialler has {theirs}, and the listener has {ours}"),
        };
        let cure = match (dialler.credential, self.kind) {
            (TicketAndSecret, Ticket | TicketAndSecret) | (Ticket, TicketAndSecret) => {
                "a peer needs this listener's ticket, and the same TOWLINE_SECRET as the listener"
            }
            _ => CURE,
        };
        Err(Error::unauthorized(format_args!("{why}; {cure}")))
    }

    /// Adds what only this end knows to a refusal.
    pub(crate) fn explain(&self, error: Error) -> Error {
        if self.detail.is_none() || error.kind() != ErrorKind::Unauthorized {
            return error;
        }
        Error::new(error.kind(), format!("{} (this end has {self})", error.message()))
    }
}

impl ListenerCheck<'_> {
    pub(crate) fn finish(self, proof: Option<Proof>) -> Result<()> {
        let Self { credentials: Credentials { kind, keys, .. }, statement, user_socket } = self;
        let is_proved = match proof {
            Some(proof) => keys.iter().any(|key| statement.is_proved(key.bytes(), &proof)),
            None => {
                *kind == CredentialKind::Nothing || user_socket.is_some_and(|it| it.was_visited())
            }
        };
        let unproved =
            || Error::unauthorized(format_args!("the listener did not prove itself; {CURE}"));
        is_proved.then_some(()).ok_or_else(unproved)
    }
}

impl fmt::Display for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.kind)?;
        self.detail.iter().try_for_each(|detail| write!(f, ": {detail}"))
    }
}
