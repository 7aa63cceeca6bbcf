use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use crate::actors::Listening;
use crate::{Connection, Result};

/// A handle to a listening socket. The engine goes on listening when it is dropped.
#[derive(Clone)]
pub struct Listener(Arc<Listening>);

impl Listener {
    pub(crate) fn new(listening: Arc<Listening>) -> Self {
        Self(listening)
    }

    /// The address that it is bound to, with the real port.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.address
    }

    /// The next live connection that a peer made here, or [`Closed`](crate::ErrorKind::Closed) once
    /// the listener has stopped.
    ///
    /// Peers are served whether or not this is called. Call it to start transfers towards them.
    ///
    /// Cancel-safe.
    pub async fn accept(&self) -> Result<Connection> {
        self.0.accept().await.map(Connection::new)
    }

    /// Stops listening. Live connections go on. It begins at the call, and the port is free when
    /// the future ends.
    ///
    /// Cancel-safe: call it again to wait again.
    pub fn stop(&self) -> impl Future<Output = ()> + Send + use<> {
        self.0.stop()
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.local_addr()).finish()
    }
}
