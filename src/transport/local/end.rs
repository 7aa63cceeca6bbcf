//! One end of a lane on this host, as its worker has it.
//!
//! The lane's Unix socket carries no frames. A byte on it wakes the other end, and its closing shows
//! that the peer has gone.

use std::cell::Cell;
use std::io::{self, Read};
use std::sync::Arc;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::{Duplex, Lender, Local, Ring};
use crate::transport::lane::{Direction, Driver};
use crate::transport::tcp::watch;

pub(in crate::transport) struct End {
    pub(super) ring: Arc<Ring>,
    pub(in crate::transport) duplex: Arc<Duplex>,
    pub(super) local: Arc<Local>,
    pub(in crate::transport) lender: Lender,
    bell: AsyncFd<Arc<socket2::Socket>>,
    hung_up: Cell<bool>,
}

impl End {
    pub(in crate::transport) fn new(
        socket: Arc<socket2::Socket>,
        ring: Ring,
        local: Arc<Local>,
    ) -> io::Result<Self> {
        let (ring, bell) = (Arc::new(ring), watch(Arc::clone(&socket), Interest::READABLE)?);
        let duplex = Arc::new(Duplex::new(Arc::clone(&ring), socket));
        let (lender, hung_up) = Default::default();
        Ok(Self { ring, duplex, local, lender, bell, hung_up })
    }

    /// Runs until the socket closes, at either end.
    pub(in crate::transport) async fn listen(&self, driver: &Driver) {
        let mut bytes = [0; 64];
        while let Ok(mut ready) = self.bell.readable().await {
            match (&**self.bell.get_ref()).read(&mut bytes) {
                Ok(0) => break,
                // An honest peer rings twice at most before we look.
                Ok(len) if len == bytes.len() => driver.breathe().await,
                Ok(_) if ready.ready().is_read_closed() => {}
                Ok(_) => ready.clear_ready(),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => ready.clear_ready(),
                Err(_) => break,
            }
            self.duplex.rung.notify_waiters();
        }
        self.hung_up.set(true);
        self.duplex.rung.notify_waiters();
    }

    pub(in crate::transport) async fn ready(&self, direction: Direction) -> io::Result<()> {
        loop {
            let rung = self.duplex.rung.notified();
            if self.duplex.is_ready_or_asks(direction) {
                return Ok(());
            } else if self.hung_up.get() {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "closed by the peer"));
            }
            rung.await;
        }
    }
}
