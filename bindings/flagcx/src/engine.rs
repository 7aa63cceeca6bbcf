//! `FlagcxP2pEngine`: creates and destroys an engine, and makes its connections. Any thread may call it.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use futures::executor::block_on;
use rustix_futex_sync::Mutex;
use towline::{
    Config, ConnectOptions, Connection, ConnectionState, Error, ErrorKind, Gpu, Listener, Result,
};
use towline_bindings::{Node, is_set, join_host_and_port, listen_everywhere, with_brackets};

use crate::accept_queue::AcceptQueue;
use crate::conn::Conn;
use crate::handles::{CONNS, Handle};
use crate::settings::SETTINGS;
use crate::{network, notifs};

/// Callers dial peers that are still starting, and FlagCX waits this long for one.
const DIAL_TIMEOUT: Duration = Duration::from_secs(20);
const DIAL_PAUSE: Duration = Duration::from_millis(50);
/// Callers never destroy the handles of peers that have gone. So after every this many accepts, the
/// handles of closed connections are removed.
const ACCEPTS_PER_SWEEP: usize = 4096;

pub(crate) struct Engine {
    pub(crate) node: Arc<Node>,
    pub(crate) listener: Listener,
    pub(crate) accept_queue: Arc<AcceptQueue>,
    /// The GPU of the thread that made the engine, or 0.
    gpu: u16,
    dial_timeout: Duration,
    /// The connections of `GetConn`, by address. Callers with the same address take turns at its lock, so
    /// that they make only one connection.
    sessions: Mutex<HashMap<String, Arc<Mutex<Option<Handle>>>>>,
    accepted: AtomicUsize,
}

impl Engine {
    pub(crate) fn create() -> Result<Self> {
        let mut config = Config::from_env()?;
        SETTINGS.apply(&mut config)?;
        network::choose_devices(&mut config)?;
        let address = network::choose_interface(&mut config)?;
        let dial_timeout =
            if is_set("TOWLINE_CONNECT_TIMEOUT") { config.connect_timeout } else { DIAL_TIMEOUT };
        let node = Arc::new(Node::new(config)?);
        let listen = async |address: String| node.engine.listen_screened(address).await;
        let listener = match address {
            Some(address) => block_on(listen(SocketAddr::new(address, 0).to_string())),
            None => block_on(listen_everywhere(0, listen)),
        }?;
        let (accept_queue, sessions, accepted): (Arc<AcceptQueue>, _, _) = Default::default();
        node.spawn(Arc::clone(&accept_queue).run(listener.clone(), SETTINGS.most_peers()));
        let gpu = Gpu::current().and_then(|index| index.try_into().ok()).unwrap_or(0);
        Ok(Self { node, listener, accept_queue, gpu, dial_timeout, sessions, accepted })
    }

    /// Closes the engine, and blocks until its registered memory may be freed.
    pub(crate) fn destroy(&self) -> Result<()> {
        self.accept_queue.stop();
        let closed = self.node.close();
        notifs::keep_left_overs(&self.node.engine);
        CONNS.remove_if(|conn| Arc::ptr_eq(&conn.node, &self.node));
        closed
    }

    pub(crate) fn metadata(&self) -> Result<String> {
        let address = self.listener.advertised_addr()?;
        // The last field is the port for notifications, which here is the same port.
        Ok(format!("{address}?{}?{}", self.gpu, address.port()))
    }

    fn dial(&self, address: &str, began: Instant) -> Result<Connection> {
        let may_be_starting =
            |error: &Error| error.is_retryable() && error.kind() != ErrorKind::Unreachable;
        loop {
            match block_on(
                self.node
                    .engine
                    .connect(address, ConnectOptions::new().private_data(self.gpu.to_le_bytes())),
            ) {
                Err(error) if may_be_starting(&error) && began.elapsed() < self.dial_timeout => {
                    std::thread::sleep(DIAL_PAUSE)
                }
                outcome => return outcome,
            }
        }
    }

    pub(crate) fn connect(&self, host: &str, port: i32) -> Result<Handle> {
        let connection = self.dial(&join_host_and_port(host, port), Instant::now())?;
        Ok(CONNS.add(Conn::new(&self.node, connection, false)))
    }

    pub(crate) fn session(&self, address: &str) -> Result<Handle> {
        let began = Instant::now();
        let slot = Arc::clone(self.sessions.lock().entry(address.into()).or_default());
        let mut cached = slot.lock();
        if cached.is_none() && began.elapsed() > self.dial_timeout {
            let message = format!("another thread has not reached {address:?} in time");
            return Err(Error::new(ErrorKind::TimedOut, message));
        } else if cached.is_none() {
            // This is not a Towline session, since two peers that dial each other would share that, and
            // one's `ConnDestroy` would end it for both.
            let connection = self.dial(&with_brackets(address), began).inspect_err(|_| {
                let mut sessions = self.sessions.lock();
                // A slot is cloned only under this lock, so a count of 2 means that nobody else waits for
                // it.
                if Arc::strong_count(&slot) == 2 {
                    sessions.remove(address);
                }
            })?;
            *cached = Some(CONNS.add(Conn::new(&self.node, connection, true)));
        }
        Ok(cached.unwrap_or_default())
    }

    /// Blocks until a peer connects. Gives the handle, and the peer's IP address and GPU. `None` once
    /// stopped.
    pub(crate) fn accept(&self) -> Option<(Handle, String, u16)> {
        let connection = self.accept_queue.accept()?;
        if self.accepted.fetch_add(1, Ordering::Relaxed) % ACCEPTS_PER_SWEEP
            == ACCEPTS_PER_SWEEP - 1
        {
            CONNS.remove_if(|conn| {
                Arc::ptr_eq(&conn.node, &self.node)
                    && !conn.is_cached
                    && conn.connection().state() == ConnectionState::Closed
            });
        }
        let from = connection.peer_address().parse::<SocketAddr>();
        let ip = from.map(|from| from.ip().to_string()).unwrap_or_default();
        let gpu = connection.private_data().try_into().map_or(0, u16::from_le_bytes);
        Some((CONNS.add(Conn::new(&self.node, connection, false)), ip, gpu))
    }
}
