//! One NIXL agent's engine and peers. Any thread may use it.
//!
//! An agent describes itself by its listener's ticket. A peer dials that, and attaches the ticket and its own
//! name. An agent uses only the connections that it has dialled, and is notified on those that it accepted.

use std::pin::pin;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use futures::executor::block_on;
use towline::{
    Config, ConnectOptions, Connection, Engine, Error, ErrorKind, Listener, Result, Ticket,
};
use towline_bindings::listen_everywhere;

use crate::memories::{Block, Memories};
use crate::notifications::Inbox;
use crate::peers::{Peer, Peers};
use crate::request::Request;

/// The longest that a call waits for a peer. NIXL holds the agent's lock meanwhile.
const PATIENCE: Duration = Duration::from_secs(1);

pub(crate) struct Agent {
    pub(crate) engine: Engine,
    pub(crate) ticket: Arc<str>,
    pub(crate) memories: Memories,
    pub(crate) peers: Peers,
    /// Whether NIXL holds a lock during each call, for which the program's other threads wait.
    pub(crate) is_locked: bool,
    name: Vec<u8>,
    inbox: Arc<Inbox>,
    thread: Option<JoinHandle<((), ())>>,
}

/// A peer may also get in by the secret or the key file. This keeps out one that lacks the metadata.
async fn screen(listener: Listener, ticket: Arc<str>) {
    while let Ok(request) = listener.next_request().await {
        match request.private_data().starts_with(ticket.as_bytes()) {
            true => drop(request.accept(&[])),
            false => request.reject("this NIXL agent takes only peers that have its metadata"),
        }
    }
}

impl Agent {
    pub(crate) fn new(name: &[u8], is_locked: bool) -> Result<Self> {
        let mut config = Config::from_env()?;
        // The metadata crosses the server's own channel, which others may be able to read.
        config.ticket_needs_secret = true;
        let engine = Engine::new(config)?;
        let listener = block_on(listen_everywhere(0, async |at| engine.listen_screened(at).await))?;
        let ticket: Arc<str> = listener.ticket()?.to_string().into();
        let inbox = Arc::new(Inbox::new(engine.notifications()));
        let (screening, keeping) = (screen(listener, Arc::clone(&ticket)), Arc::clone(&inbox));
        let work = move || block_on(futures::future::join(screening, keeping.keep_until_asked()));
        let thread = std::thread::Builder::new().name("towline-nixl".into()).spawn(work);
        let thread = Some(thread.map_err(Error::no_thread)?);
        let (memories, peers) = Default::default();
        let agent =
            Self { engine, ticket, memories, peers, is_locked, name: name.into(), inbox, thread };
        agent.peers.add(name, agent.dial(agent.ticket.as_bytes())?)?;
        Ok(agent)
    }

    fn dial(&self, description: &[u8]) -> Result<Arc<Peer>> {
        let ticket: Ticket = String::from_utf8_lossy(description).parse()?;
        let introduction = [ticket.to_string().as_bytes(), &self.name].concat();
        let options = ConnectOptions::new().private_data(introduction).lazy();
        Ok(Peer::new(block_on(self.engine.connect(&ticket, options))?, description))
    }

    /// A peer that has gone or refuses us is an error. A slow one is dialled in the background.
    pub(crate) fn add_peer(&self, name: &[u8], ticket: &[u8]) -> Result<()> {
        let peer = self.peers.kept(ticket).map_or_else(|| self.dial(ticket), Ok)?;
        if let Some(Err(error)) = towline::wait_for(&mut pin!(peer.connection.probe()), PATIENCE) {
            // NIXL's callers expect its general error here, whatever the cause.
            return Err(Error::new(ErrorKind::Io, error.to_string()));
        }
        self.peers.add(name, peer)
    }

    pub(crate) fn prepare(
        &self,
        name: &[u8],
        writes: bool,
        [local, remote]: [&[Block]; 2],
    ) -> Result<Request> {
        Ok(Request::new(self.peers.get(name)?, writes, self.memories.batch(local, remote)?))
    }

    pub(crate) fn post(&self, request: &mut Request, notification: Option<&[u8]>) -> Result<()> {
        let parts = notification.map(|message| self.inbox.parts_of(message)).transpose()?;
        request.post(parts.unwrap_or_default());
        Ok(())
    }

    /// Like NIXL's other backends, it does not wait for the message to arrive.
    pub(crate) fn notify(&self, name: &[u8], message: &[u8]) -> Result<()> {
        let (peer, began) = (self.peers.get(name)?, Instant::now());
        for part in self.inbox.parts_of(message)? {
            let stuck =
                || Error::new(ErrorKind::TimedOut, "the peer is not taking its notifications");
            towline::wait_for(
                &mut pin!(peer.connection.notify(part).detach()),
                PATIENCE.saturating_sub(began.elapsed()),
            )
            .ok_or_else(stuck)?;
        }

        Ok(())
    }

    /// Gives `deliver` each sender's name and message.
    pub(crate) fn take_notifications(&self, mut deliver: impl FnMut(&[u8], &[u8])) {
        self.inbox.take(|connection, message| {
            if let Some(name) = connection.private_data().strip_prefix(self.ticket.as_bytes()) {
                deliver(name, message);
            }
        });
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        // A program may send a notification as its last act.
        let connections = self.peers.connections();
        towline::wait_for(&mut pin!(Connection::disconnect_all(&connections)), PATIENCE);
        self.engine.close();
        drop(self.thread.take().map(JoinHandle::join));
    }
}
