//! Who is let in. Peers wait until the first `Accept` or `StartRpcServer`, and are turned away after
//! `StopAccept`. The socket stays open all along, because live connections replace lanes through it.

use std::collections::VecDeque;
use std::sync::Arc;

use futures::StreamExt;
use rustix_futex_sync::{Condvar, Mutex};
use tokio_util::sync::CancellationToken;
use towline::{
    ConnectRequest, Connection, ConnectionState, EngineId, Error, ErrorKind, Listener, Result,
};

#[derive(Default)]
pub(crate) struct Door {
    opened: CancellationToken,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    is_stopped: bool,
    /// Live connections that no `Accept` has taken. The engine's limit on connections bounds them.
    unclaimed: VecDeque<Connection>,
    /// Kept only under a limit on peers. `None` while the connection is being made.
    guests: Vec<(EngineId, Option<Connection>)>,
}

fn is_live(connection: &Connection) -> bool {
    connection.state() != ConnectionState::Closed
}

fn stopped() -> Error {
    Error::new(ErrorKind::Closed, "the engine has stopped accepting")
}

impl Door {
    /// Ends when the engine is closed, after `stop`.
    pub(crate) async fn keep(self: Arc<Self>, listener: Listener, most_peers: Option<usize>) {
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
            state.guests.iter().position(|guest| matches!(guest, (id, None) if *id == peer))
        {
            state.guests.swap_remove(place);
            state.guests.extend(made.clone().map(|connection| (peer, Some(connection))));
        }
        state.unclaimed.retain(is_live);
        state.unclaimed.extend(made);
        self.changed.notify_one();
    }

    pub(crate) fn open(&self) -> Result<()> {
        self.opened.cancel();
        if self.state.lock().is_stopped { Err(stopped()) } else { Ok(()) }
    }

    /// Blocks. `None` once stopped.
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
        self.guests.retain(|(_, connection)| connection.as_ref().is_none_or(is_live));
        let peers: std::collections::HashSet<_> =
            self.guests.iter().map(|(id, _)| *id).chain([peer]).collect();
        if peers.len() > most {
            let message = format!("FLAGCX_P2P_NOTIF_MAX_PEERS allows {most} peers");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        self.guests.push((peer, None));
        Ok(())
    }
}
