//! Errors as they cross the wire: a one-byte code for the kind and, in control messages, a short text.

use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind};
use crate::limits;

/// A kind's code is its position here, from 1. Codes are part of the protocol, so only append.
pub(crate) const KINDS: [ErrorKind; 25] = [
    ErrorKind::Revoked,
    ErrorKind::OutOfBounds,
    ErrorKind::AccessDenied,
    ErrorKind::FileChanged,
    ErrorKind::Io,
    ErrorKind::InvalidInput,
    ErrorKind::LimitExceeded,
    ErrorKind::NotFound,
    ErrorKind::AlreadyExists,
    ErrorKind::Deregistered,
    ErrorKind::PeerRestarted,
    ErrorKind::MessageTooLarge,
    ErrorKind::Cancelled,
    ErrorKind::TimedOut,
    ErrorKind::Refused,
    ErrorKind::Unreachable,
    ErrorKind::ConnectionLost,
    ErrorKind::Closed,
    ErrorKind::WrongVersion,
    ErrorKind::Protocol,
    ErrorKind::Unsupported,
    ErrorKind::Rejected,
    ErrorKind::Unauthorized,
    ErrorKind::FenceFailed,
    ErrorKind::ChecksumMismatch,
];

pub(crate) fn code_of(kind: ErrorKind) -> u8 {
    KINDS.iter().position(|&known| known == kind).map_or(u8::MAX, |at| at as u8 + 1)
}

/// A code from a later release reads as `Io`.
fn kind_of(code: u8) -> ErrorKind {
    KINDS.get(usize::from(code).wrapping_sub(1)).copied().unwrap_or(ErrorKind::Io)
}

/// The error for a slice that the peer refused with `code`.
pub(crate) fn refusal(code: u8) -> Error {
    refused(kind_of(code))
}

pub(crate) fn refused(kind: ErrorKind) -> Error {
    let message = match kind {
        ErrorKind::Revoked => "the grant is stale: it was revoked, or never existed",
        ErrorKind::OutOfBounds => "a block reaches outside its grant",
        ErrorKind::AccessDenied => "the grant does not allow this direction",
        ErrorKind::Deregistered => "the local region is deregistered",
        ErrorKind::FileChanged => {
            "the file has changed, in size or content, since the peer opened it"
        }
        _ => "the peer could not read or write the granted bytes",
    };
    Error::new(kind, message)
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Fault {
    code: u8,
    text: String,
}

impl Fault {
    pub(crate) fn new(error: &Error) -> Self {
        let text = error.message().chars().take(limits::PEER_TEXT).collect();
        Self { code: code_of(error.kind()), text }
    }

    pub(crate) fn into_error(self, context: &str) -> Error {
        Error::new(kind_of(self.code), format!("{context}: {}", printable(&self.text)))
    }
}

/// A peer's text, made short and safe for a log or a terminal.
pub(crate) fn printable(text: &str) -> String {
    let mut safe = String::new();
    for character in text.chars() {
        if safe.len() >= limits::PEER_TEXT {
            break;
        }
        match character {
            '"' | '\'' => safe.push(character),
            _ => safe.extend(character.escape_debug()),
        }
    }
    safe
}
