//! The error type of every call. Its kind is for programs, and its message is for people.

use std::sync::Arc;
use std::{fmt, io};

use serde::{Deserialize, Serialize};

/// Every ticket begins with this.
pub(crate) const TICKET_PREFIX: &str = "towlineticket";

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, with which peer, and whether a retry can help. It prints as one line.
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
    peer: Option<Arc<str>>,
    was_stale: bool,
    is_spoilt: bool,
}

/// The cause of an [`Error`], for programs to match on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, address or setting is malformed.
    InvalidInput,
    /// A size or count is above its limit.
    LimitExceeded,
    /// The peer publishes no such grant.
    NotFound,
    /// The name is already published, or the port is taken.
    AlreadyExists,
    /// A block reaches outside its region or grant.
    OutOfBounds,
    /// The grant or region does not allow this direction.
    AccessDenied,
    /// The grant is revoked, or never existed.
    Revoked,
    /// A local region is deregistered.
    Deregistered,
    /// The descriptor is from another engine than the peer, usually one that ran there earlier.
    PeerRestarted,
    /// A message is longer than the blocks posted to receive it.
    MessageTooLarge,
    /// A granted file has changed since it was granted.
    FileChanged,
    /// The transfer was cancelled, its handle dropped, or its connection closed under it.
    Cancelled,
    /// Nothing moved for the whole timeout, or a deadline passed. Retryable.
    TimedOut,
    /// Nothing listens at the address, or the peer has no room for a connection. Retryable.
    Refused,
    /// The name does not resolve, or there is no route. Retryable.
    Unreachable,
    /// The peer closed or reset the connection, died or fell silent. Retryable.
    ConnectionLost,
    /// This side closed the connection, the listener or the engine.
    Closed,
    /// The peer speaks another version of the protocol.
    WrongVersion,
    /// The peer broke the protocol, or is not Towline.
    Protocol,
    /// No allowed driver or transport works.
    Unsupported,
    /// The operating system refused something.
    Io,
    /// The listening program turned the connection down.
    Rejected,
    /// The ends have no credential in common, or the peer's allow-list leaves us out.
    Unauthorized,
    /// An RDMA device could not be stopped, so the memory is not quiet. The engine keeps it for good.
    FenceFailed,
    /// Published weights or files do not match their checksums, because they have changed since.
    ChecksumMismatch,
}

impl ErrorKind {
    /// Its name as Python and the metrics spell it, such as `timed_out`.
    pub fn name(self) -> String {
        let spelt = serde_json::to_value(self).expect("it is only a name");
        spelt.as_str().expect("it is only a name").into()
    }
}

/// A ticket that is given in the wrong place, as a name or a path, must not be repeated in the error.
fn without_tickets(message: Arc<str>) -> Arc<str> {
    let is_prefix = |bytes: &[u8]| bytes.eq_ignore_ascii_case(TICKET_PREFIX.as_bytes());
    let find = |text: &str| text.as_bytes().windows(TICKET_PREFIX.len()).position(is_prefix);
    let (mut kept, mut rest) = (String::new(), &*message);
    while let Some(at) = find(rest) {
        kept.extend([&rest[..at], "(a ticket)"]);
        rest = rest[at..].trim_start_matches(|letter: char| letter.is_ascii_alphanumeric());
    }
    if kept.is_empty() { message } else { (kept + rest).into() }
}

/// Names the limit that the operating system's error is about, if it is about one.
pub(crate) fn limit_behind(error: &io::Error) -> String {
    match error.raw_os_error() {
        Some(libc::EMFILE) => {
            let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
            format!("; the limit of open files is {} (ulimit -n)", limit.unwrap_or(u64::MAX))
        }
        Some(libc::ENFILE) => "; the host is at its limit of open files (fs.file-max)".into(),
        _ => String::new(),
    }
}

impl Error {
    /// An error of a layer that is built on Towline. Any [`Ticket`](crate::Ticket) in the message is hidden.
    pub fn new(kind: ErrorKind, message: impl Into<Arc<str>>) -> Self {
        Self {
            kind,
            message: without_tickets(message.into()),
            peer: None,
            is_spoilt: false,
            was_stale: kind == ErrorKind::PeerRestarted,
        }
    }

    pub(crate) fn invalid(message: impl Into<Arc<str>>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn protocol(what: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Protocol, format!("protocol violation: {what}"))
    }

    pub(crate) fn unauthorized(why: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unauthorized, format!("not authorised: {why}"))
    }

    pub(crate) fn engine_stopped() -> Self {
        Self::new(ErrorKind::Closed, "the engine has stopped")
    }

    pub(crate) fn fence_failed() -> Self {
        let message = "the fence failed: an RDMA device would not give up a queue pair or a \
        registration, and may still reach the memory, which stays held and must not be reused";
        Self::new(ErrorKind::FenceFailed, message)
    }

    pub(crate) fn connection_lost(message: impl Into<Arc<str>>) -> Self {
        Self::new(ErrorKind::ConnectionLost, message)
    }

    pub(crate) fn timed_out(message: impl Into<Arc<str>>) -> Self {
        Self::new(ErrorKind::TimedOut, message)
    }

    pub(crate) fn over_limit(message: impl Into<Arc<str>>) -> Self {
        Self::new(ErrorKind::LimitExceeded, message)
    }

    pub(crate) fn unsupported(message: impl Into<Arc<str>>) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    pub(crate) fn disconnected() -> Self {
        Self::new(ErrorKind::Closed, "the connection was disconnected")
    }

    pub(crate) fn io(doing: impl fmt::Display, error: &io::Error) -> Self {
        use io::ErrorKind as Os;
        let kind = match error.kind() {
            Os::ConnectionRefused => ErrorKind::Refused,
            Os::HostUnreachable | Os::NetworkUnreachable | Os::NetworkDown => {
                ErrorKind::Unreachable
            }
            Os::TimedOut => ErrorKind::TimedOut,
            Os::AddrInUse => ErrorKind::AlreadyExists,
            Os::ConnectionReset
            | Os::ConnectionAborted
            | Os::NotConnected
            | Os::BrokenPipe
            | Os::UnexpectedEof => ErrorKind::ConnectionLost,
            _ => ErrorKind::Io,
        };
        Self::new(kind, format!("{doing}: {error}{}", limit_behind(error)))
    }

    /// The error for a thread that could not be started. It names the limits that may be the cause.
    pub fn no_thread(error: io::Error) -> Self {
        let limits = "the limit of threads is reached (the cgroup's pids.max, or ulimit -u)";
        match error.kind() {
            io::ErrorKind::WouldBlock => {
                Self::new(ErrorKind::Io, format!("cannot start a thread: {limits}"))
            }
            _ => Self::io("cannot start a thread", &error),
        }
    }

    pub(crate) fn with_peer(self, peer: &Arc<str>) -> Self {
        Self { peer: Some(Arc::clone(peer)), ..self }
    }

    pub(crate) fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    /// Keeps the kind and the peer.
    pub(crate) fn with_message(&self, message: String) -> Self {
        Self { message: without_tickets(message.into()), ..self.clone() }
    }

    pub(crate) fn as_spoilt(&self) -> Self {
        let message =
            format!("{}; the tensors are spoilt, and may hold a mixture of versions", self.message);
        Self { is_spoilt: true, ..self.with_message(message) }
    }

    pub(crate) fn as_stale(&self) -> Self {
        Self { was_stale: true, ..self.clone() }
    }

    pub(crate) fn message(&self) -> &str {
        &self.message
    }

    /// The cause.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The address of the peer, if the error concerns one.
    pub fn peer(&self) -> Option<&str> {
        self.peer.as_deref()
    }

    /// Whether the descriptor is known to have been stale before any of the transfer reached the peer.
    ///
    /// It is false if a revocation may have cut the transfer short. It is also false for a `Revoked`
    /// transfer that was long enough to be sent in several parts.
    pub fn was_stale_on_arrival(&self) -> bool {
        self.was_stale
    }

    /// Whether a [fetch](crate::weights::Weights::fetch) had begun to write its tensors. If not, they are as they were.
    pub fn is_spoilt(&self) -> bool {
        self.is_spoilt
    }

    /// Whether the same call, unchanged, may succeed later.
    pub fn is_retryable(&self) -> bool {
        use ErrorKind::{ConnectionLost, Refused, TimedOut, Unreachable};
        matches!(self.kind, TimedOut | Refused | Unreachable | ConnectionLost)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.peer {
            Some(peer) => write!(f, "peer {peer}: {}", self.message),
            None => f.write_str(&self.message),
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind)
    }
}

impl std::error::Error for Error {}
