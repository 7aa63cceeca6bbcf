//! Decides which peers are let in, and queues their connections for `Accept`.
//!
//! Peers wait until the first `Accept` or `StartRpcServer`, and are turned away after `StopAccept`. The
//! socket stays open all along, because live connections replace their lanes through it. A task on the
//! node's driver thread fills the queue, and callers' threads block on it.

use std::collections::VecDeque;
use std::sync::Arc;

use futures::StreamExt;
use rustix_futex_sync::{Condvar, Mutex};
use tokio_util::sync::CancellationToken;
use towline::{
    ConnectRequest, Connection, ConnectionState, EngineId, Error, ErrorKind, Listener, Result,
};

#[derive(Default)]
pub(crate) struct AcceptQueue {
    opened: CancellationToken,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    is_stopped: bool,
    /// Live connections that no `Accept` has taken. The engine's limit on connections bounds them.
    unclaimed: VecDeque<Connection>,
    /// The admitted peers, recorded only if there is a limit on peers. A connection is `None` while it is
    /// being made.
    peers: Vec<(EngineId, Option<Connection>)>,
}

fn is_live(connection: &Connection) -> bool {
    connection.state() != ConnectionState::Closed
}

fn stopped() -> Error {
    Error::new(ErrorKind::Closed, "the engine has stopped accepting")
}

impl AcceptQueue {
    /// Decides on the listener's requests. It ends after `stop`, once the engine is closed.
    pub(crate) async fn run(self: Arc<Self>, listener: Listener, most_peers: Option<usize>) {
        self.opened.cancelled().await;
        let requests = futures::stream::unfold(listener, |listener| async {
            Some((listener.next_request().await.ok()?, listener))
        });
        requests.for_each_concurrent(None, |request| self.decide(request, most_peers)).await;
    }

    async fn decide(&self, request: ConnectRequest, most_peers: Option<usize>) {
        let peer = request.peer_id();
        let admitted = self.state.lock().admit(peer, most_peers);
        if let Err(error) = admitted {
            return request.reject(&error.to_string());
        }
        let made = request.accept(&[]).await.ok();
        let mut state = self.state.lock();
        if let Some(place) =
            state.peers.iter().position(|entry| matches!(entry, (id, None) if *id == peer))
        {
            state.peers.swap_remove(place);
            state.peers.extend(made.clone().map(|connection| (peer, Some(connection))));
        }
        state.unclaimed.retain(is_live);
        state.unclaimed.extend(made);
        self.changed.notify_one();
    }

    pub(crate) fn open(&self) -> Result<()> {
        self.opened.cancel();
        if self.state.lock().is_stopped { Err(stopped()) } else { Ok(()) }
    }

    /// Blocks until there is a connection. `None` once the queue has been stopped.
    pub(crate) fn accept(&self) -> Option<Connection> {
        self.opened.cancel();
        let mut state = self.state.lock();
        while !state.is_stopped {
            match state.unclaimed.pop_front() {
                Some(connection) => return Some(connection),
                None => state = self.changed.wait(state),
            }
        }
        None
    }

    pub(crate) fn stop(&self) {
        self.state.lock().is_stopped = true;
        self.opened.cancel();
        self.changed.notify_all();
    }
}

impl State {
    fn admit(&mut self, peer: EngineId, most_peers: Option<usize>) -> Result<()> {
        if self.is_stopped {
            return Err(stopped());
        }
        let Some(most) = most_peers else { return Ok(()) };
        self.peers.retain(|(_, connection)| connection.as_ref().is_none_or(is_live));
        let peers: std::collections::HashSet<_> =
            self.peers.iter().map(|(id, _)| *id).chain([peer]).collect();
        if peers.len() > most {
            let message = format!("FLAGCX_P2P_NOTIF_MAX_PEERS allows {most} peers");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        self.peers.push((peer, None));
        Ok(())
    }
}
