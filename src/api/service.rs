//! `Service`, through which a layer gets connections of its own at the program's listeners.

use std::fmt;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::connection::Connection;
use crate::actors::Backlog;
use crate::error::{Error, Result};
use crate::runtime::wakers;

/// The connections that ask for one name with [`ConnectOptions::service`](crate::ConnectOptions::service),
/// at any listener of the engine. Dropping it frees the name.
///
/// Such a connection is private to the two layers that use it. It carries messages, and transfers with the
/// descriptors that they hand each other. Neither end can look up a published grant or send a notification,
/// and it causes no [`PeerEvent`](crate::PeerEvent) and no news of a lost peer.
#[must_use = "dropping it ends the service"]
pub struct Service {
    pub(super) backlog: Arc<Backlog>,
    pub(super) stopped: CancellationToken,
}

impl Service {
    /// The next live connection, or [`Closed`](crate::ErrorKind::Closed) once the engine has stopped.
    ///
    /// Cancel-safe.
    pub async fn accept(&self) -> Result<Connection> {
        let next = self.stopped.run_until_cancelled(self.backlog.wait_for(|| self.backlog.take()));
        wakers::guarded(next).await.map(Connection::new).ok_or_else(Error::engine_stopped)
    }
}

impl fmt::Debug for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Service")
    }
}
