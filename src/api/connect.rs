//! `ConnectOptions`, which a dialler sends, and `ConnectRequest`, on which a screened listener decides.

use std::fmt;
use std::net::SocketAddr;

use super::connection::Connection;
use crate::actors::{Decision, DialOptions, PendingRequest};
use crate::error::{Error, Result};
use crate::id::EngineId;
use crate::wire::check_lengths;

/// What [`Engine::connect`](crate::Engine::connect) tells the listener, again at each reconnection.
#[derive(Clone, Default)]
#[must_use]
pub struct ConnectOptions {
    pub(crate) dial: DialOptions,
    pub(crate) is_lazy: bool,
}

impl ConnectOptions {
    /// The engine's own tag, and no data.
    pub fn new() -> Self {
        Self::default()
    }

    /// Up to 256 bytes that the listener's allow-list may ask for, in place of `TOWLINE_TAG`.
    pub fn tag(mut self, tag: impl Into<String>) -> Self {
        self.dial.tag = Some(tag.into());
        self
    }

    /// Up to 64 KiB for the listening program. It is sent only once the listener has proved itself.
    pub fn private_data(mut self, data: impl AsRef<[u8]>) -> Self {
        self.dial.data = data.as_ref().to_vec();
        self
    }

    /// Connects to the peer's [`Service`](crate::Service) of this name. If it has none, the error is
    /// [`NotFound`](crate::ErrorKind::NotFound). Such a connection does not reconnect: it ends when the peer is lost.
    pub fn service(mut self, name: impl Into<String>) -> Self {
        self.dial.service = Some(name.into());
        self
    }

    /// Gives the connection at once. It dials when it is first used.
    pub fn lazy(self) -> Self {
        Self { is_lazy: true, ..self }
    }
}

impl fmt::Debug for ConnectOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConnectOptions")
            .field("tag", &self.dial.tag)
            .field("service", &self.dial.service)
            .field("bytes", &self.dial.data.len())
            .finish()
    }
}

/// A peer that has passed the allow-list and proved its credential, and waits for a decision.
///
/// It waits as long as both ends' `TOWLINE_CONNECT_TIMEOUT` allow. Dropping this rejects it.
#[must_use = "dropping a request rejects it"]
pub struct ConnectRequest(pub(crate) PendingRequest);

impl ConnectRequest {
    /// The address that the peer connects from.
    pub fn address(&self) -> SocketAddr {
        self.0.from
    }

    /// The id of the peer's engine.
    pub fn peer_id(&self) -> EngineId {
        self.0.peer
    }

    /// The tag exactly as the peer gave it, so escape it before printing it.
    pub fn tag(&self) -> &str {
        &self.0.tag
    }

    /// What the peer attached.
    pub fn private_data(&self) -> &[u8] {
        &self.0.data
    }

    /// Lets the peer in, and gives it up to 64 KiB of `private_data`. More than that rejects it.
    ///
    /// It begins at the call. The future fails if the peer has given up meanwhile.
    pub fn accept(
        self,
        private_data: &[u8],
    ) -> impl Future<Output = Result<Connection>> + Send + use<> {
        let (data, (reply, connection)) = (private_data.to_vec(), tokio::sync::oneshot::channel());
        let checked = check_lengths("", &data);
        if checked.is_ok() {
            let _ = self.0.decision.send(Decision::Accept { data, reply });
        }
        let gone = Error::connection_lost("the peer gave up before its connection was made");
        let gone = gone.with_peer(&self.0.from.to_string().into());
        async move {
            checked?;
            connection.await.map(Connection::new).map_err(|_| gone)
        }
    }

    /// Turns the peer away. It gets [`Rejected`](crate::ErrorKind::Rejected), with about 500 bytes of
    /// `reason`.
    pub fn reject(self, reason: &str) {
        let _ = self.0.decision.send(Decision::Reject(reason.into()));
    }
}

impl fmt::Debug for ConnectRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConnectRequest")
            .field("address", &self.address())
            .field("tag", &self.tag())
            .finish()
    }
}
