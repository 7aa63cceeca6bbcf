//! The agents whose metadata has been loaded, and the connection to each.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustix_futex_sync::Mutex;
use towline::{Connection, ConnectionState, Error, ErrorKind, Result, Transfer};

/// How many removed peers keep their connection because of a failed write.
const KEPT: usize = 1024;

/// The transfers of one request that have not succeeded.
pub(crate) struct Running {
    pub(crate) writes: bool,
    pub(crate) transfers: Mutex<Vec<Transfer>>,
}

pub(crate) struct Peer {
    pub(crate) connection: Connection,
    ticket: Vec<u8>,
    requests: Mutex<Vec<Weak<Running>>>,
    has_failed_write: AtomicBool,
}

impl Peer {
    pub(crate) fn new(connection: Connection, ticket: &[u8]) -> Arc<Self> {
        let (requests, has_failed_write) = Default::default();
        Arc::new(Self { connection, ticket: ticket.into(), requests, has_failed_write })
    }

    pub(crate) fn add_request(&self, writes: bool) -> Arc<Running> {
        let running = Arc::new(Running { writes, transfers: Mutex::default() });
        let mut requests = self.requests.lock();
        if requests.len() == requests.capacity() {
            requests.retain(|request| request.strong_count() > 0);
            let live = requests.len();
            requests.reserve(live);
        }
        requests.push(Arc::downgrade(&running));
        running
    }

    /// A fence: afterwards nothing touches the local blocks, and their later contents never leave.
    /// The transfers stay where they are, so that a later check still finds that they failed.
    pub(crate) fn stop(&self, running: &Running) -> Result<()> {
        let mut transfers = running.transfers.lock();
        transfers.iter().for_each(Transfer::cancel);
        let mut fenced = Ok(());
        for error in transfers.iter_mut().filter_map(|it| it.wait_for(Duration::MAX)?.err()) {
            self.has_failed_write.fetch_or(running.writes, Ordering::Relaxed);
            if error.kind() == ErrorKind::FenceFailed {
                fenced = Err(error);
            }
        }
        fenced
    }

    fn stop_all(&self) -> Result<()> {
        let requests: Vec<_> = self.requests.lock().iter().filter_map(Weak::upgrade).collect();
        let stopped: Vec<_> = requests.iter().map(|running| self.stop(running)).collect();
        stopped.into_iter().collect()
    }
}

#[derive(Default)]
pub(crate) struct Peers {
    /// By the name of the agent at the other end. Our own is among them.
    loaded: Mutex<HashMap<Vec<u8>, Arc<Peer>>>,
    /// Removed peers at which a failed write may still land. Only its own connection orders later writes
    /// after it, so that connection serves again if the peer is added again.
    kept: Mutex<VecDeque<Arc<Peer>>>,
    /// The connections of other removed peers, whose last notifications may still be on their way.
    leaving: Mutex<Vec<Connection>>,
}

impl Peers {
    pub(crate) fn get(&self, name: &[u8]) -> Result<Arc<Peer>> {
        let unknown = || format!("no agent named {:?} is loaded", String::from_utf8_lossy(name));
        let found = self.loaded.lock().get(name).cloned();
        found.ok_or_else(|| Error::new(ErrorKind::NotFound, unknown()))
    }

    pub(crate) fn kept(&self, ticket: &[u8]) -> Option<Arc<Peer>> {
        let mut kept = self.kept.lock();
        kept.retain(|peer| peer.connection.state() != ConnectionState::Closed);
        kept.iter().find(|peer| peer.ticket == ticket).cloned()
    }

    pub(crate) fn add(&self, name: &[u8], peer: Arc<Peer>) -> Result<()> {
        self.remove(name)?;
        self.kept.lock().retain(|other| !Arc::ptr_eq(other, &peer));
        self.loaded.lock().insert(name.into(), peer);
        Ok(())
    }

    /// It stops the peer's transfers, because NIXL reports them as failed from now on.
    pub(crate) fn remove(&self, name: &[u8]) -> Result<()> {
        let Some(peer) = self.loaded.lock().remove(name) else { return Ok(()) };
        let stopped = peer.stop_all();
        let ending = if peer.has_failed_write.load(Ordering::Relaxed) {
            let mut kept = self.kept.lock();
            kept.push_back(peer);
            if kept.len() > KEPT { kept.pop_front() } else { None }
        } else {
            Some(peer)
        };
        if let Some(peer) = ending {
            drop(peer.connection.disconnect());
            let mut leaving = self.leaving.lock();
            leaving.retain(|connection| connection.state() != ConnectionState::Closed);
            leaving.push(peer.connection.clone());
        }
        stopped
    }

    pub(crate) fn connections(&mut self) -> Vec<Connection> {
        let peers = self.loaded.get_mut().values().chain(&*self.kept.get_mut());
        peers.map(|peer| &peer.connection).chain(&*self.leaving.get_mut()).cloned().collect()
    }
}
