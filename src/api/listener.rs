//! `Listener`, a handle to a listening socket, which a task of the accept actor owns.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use super::connect::ConnectRequest;
use super::connection::Connection;
use crate::actors::ListenerHandle;
use crate::error::{Error, Result};
use crate::limits;
use crate::net::interface::best_addresses;
use crate::net::{Interface, Ticket};

/// A handle to a listening socket. The engine goes on listening when it is dropped.
#[derive(Clone)]
pub struct Listener(Arc<ListenerHandle>);

impl Listener {
    pub(crate) fn new(listening: Arc<ListenerHandle>) -> Self {
        Self(listening)
    }

    pub(crate) fn is_screened(&self) -> bool {
        self.0.is_screened()
    }

    /// The address that it is bound to, with the real port.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.address
    }

    /// An address to give to peers. For a listener on every interface, it is the best address of
    /// [`Interface::chosen`].
    pub fn advertised_addr(&self) -> Result<SocketAddr> {
        self.addresses().map(|addresses| addresses[0])
    }

    /// A word that lets its holder connect here, with no shared secret, until this listener stops.
    ///
    /// It holds up to eight of the listener's addresses, best first. The allow-list still applies.
    pub fn ticket(&self) -> Result<Ticket> {
        let mut addresses = self.addresses()?;
        addresses.truncate(limits::TICKET_ADDRESSES);
        Ok(Ticket { token: self.0.token.clone(), key: self.0.key, addresses })
    }

    /// Best first, and at least one.
    fn addresses(&self) -> Result<Vec<SocketAddr>> {
        let bound = self.local_addr();
        if !bound.ip().is_unspecified() {
            return Ok(vec![bound]);
        }
        let addresses: Vec<_> = (best_addresses(Interface::list()?, &self.0.config).into_iter())
            .filter(|address| bound.is_ipv6() || address.is_ipv4())
            .map(|address| SocketAddr::new(address, bound.port()))
            .collect();
        let none =
            "no interface that is up matches TOWLINE_INTERFACES and TOWLINE_ADDRESS_FAMILIES";
        if addresses.is_empty() { Err(Error::invalid(none)) } else { Ok(addresses) }
    }

    /// The next peer that waits for a decision, at a listener from
    /// [`listen_screened`](crate::Engine::listen_screened). Several may be decided at once.
    ///
    /// Cancel-safe.
    pub async fn next_request(&self) -> Result<ConnectRequest> {
        self.0.next_request().await.map(ConnectRequest)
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

    /// Stops listening. It begins at the call, and the port is free when the future ends. Live
    /// connections go on, but end if they must replace one of their sockets.
    ///
    /// Cancel-safe: call it again to wait again.
    pub fn stop(&self) -> impl Future<Output = ()> + Send + use<> {
        self.0.stop.cancel();
        self.0.stopped.clone().cancelled_owned()
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.local_addr()).finish()
    }
}
