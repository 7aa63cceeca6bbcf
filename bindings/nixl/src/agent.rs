//! One NIXL agent's engine and peers. Any thread may use it.
//!
//! An agent describes itself by its listener's ticket. A peer dials that, and attaches the ticket and its own
//! name. An agent uses only the connections that it has dialled, and is notified on those that it accepted.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use futures::executor::block_on;
use rustix_futex_sync::Mutex;
use towline::{
    Config, ConnectOptions, Connection, Engine, Error, ErrorKind, Listener, Result, Ticket,
};
use towline_bindings::listen_everywhere;

use crate::memories::{Block, Memories};
use crate::notifications::Inbox;
use crate::request::Request;

/// The longest that a call waits for a peer. NIXL holds the agent's lock meanwhile.
const PATIENCE: Duration = Duration::from_secs(1);

pub(crate) struct Agent {
    pub(crate) engine: Engine,
    pub(crate) ticket: Arc<str>,
    pub(crate) memories: Memories,
    name: Vec<u8>,
    /// By the name of the agent at the other end. Our own is among them.
    peers: Mutex<HashMap<Vec<u8>, Connection>>,
    /// Those of removed peers, whose last notifications may still be on their way.
    leaving: Mutex<Vec<Connection>>,
    inbox: Inbox,
    screening: Option<JoinHandle<()>>,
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
    pub(crate) fn new(name: &[u8]) -> Result<Self> {
        let mut config = Config::from_env()?;
        // The metadata crosses the server's own channel, which others may be able to read.
        config.ticket_needs_secret = true;
        let engine = Engine::new(config)?;
        let listener = block_on(listen_everywhere(0, async |at| engine.listen_screened(at).await))?;
        let ticket: Arc<str> = listener.ticket()?.to_string().into();
        let screening = screen(listener, Arc::clone(&ticket));
        let thread = std::thread::Builder::new().name("towline-nixl".into());
        let screening = thread.spawn(|| block_on(screening)).map_err(|error| {
            Error::new(ErrorKind::Io, format!("cannot start a thread: {error}"))
        })?;
        let (inbox, screening) = (Inbox::new(engine.notifications()), Some(screening));
        let (memories, peers, leaving) = Default::default();
        let agent =
            Self { engine, ticket, memories, name: name.into(), peers, leaving, inbox, screening };
        agent.peers.lock().insert(name.into(), agent.dial(&agent.ticket.parse()?)?);
        Ok(agent)
    }

    fn dial(&self, ticket: &Ticket) -> Result<Connection> {
        let introduction = [ticket.to_string().as_bytes(), &self.name].concat();
        block_on(
            self.engine.connect(ticket, ConnectOptions::new().private_data(introduction).lazy()),
        )
    }

    /// A peer that has gone or refuses us is an error. A slow one is dialled in the background.
    pub(crate) fn add_peer(&self, name: &[u8], ticket: &[u8]) -> Result<()> {
        let connection = self.dial(&String::from_utf8_lossy(ticket).parse()?)?;
        if let Some(Err(error)) = towline::wait_for(&mut pin!(connection.probe()), PATIENCE) {
            // NIXL's callers expect its general error here, whatever the cause.
            return Err(Error::new(ErrorKind::Io, error.to_string()));
        }
        self.remove_peer(name);
        self.peers.lock().insert(name.into(), connection);
        Ok(())
    }

    /// What has been started still goes on to its end.
    pub(crate) fn remove_peer(&self, name: &[u8]) {
        let Some(connection) = self.peers.lock().remove(name) else { return };
        drop(connection.disconnect());
        let mut leaving = self.leaving.lock();
        leaving.retain(|connection| connection.state() != towline::ConnectionState::Closed);
        leaving.push(connection);
    }

    fn peer(&self, name: &[u8]) -> Result<Connection> {
        let unknown = || format!("no agent named {:?} is loaded", String::from_utf8_lossy(name));
        self.peers
            .lock()
            .get(name)
            .cloned()
            .ok_or_else(|| Error::new(ErrorKind::NotFound, unknown()))
    }

    pub(crate) fn prepare(
        &self,
        name: &[u8],
        writes: bool,
        [local, remote]: [&[Block]; 2],
    ) -> Result<Request> {
        Ok(Request::new(self.peer(name)?, writes, self.memories.batch(local, remote)?))
    }

    pub(crate) fn post(&self, request: &mut Request, notification: Option<&[u8]>) -> Result<()> {
        let parts = notification.map(|message| self.inbox.parts_of(message)).transpose()?;
        request.post(parts.unwrap_or_default());
        Ok(())
    }

    /// Like NIXL's other backends, it does not wait for the message to arrive.
    pub(crate) fn notify(&self, name: &[u8], message: &[u8]) -> Result<()> {
        let connection = self.peer(name)?;

        for part in self.inbox.parts_of(message)? {
            let stuck =
                || Error::new(ErrorKind::TimedOut, "the peer is not taking its notifications");
            towline::wait_for(&mut pin!(connection.notify(part).detach()), PATIENCE)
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
        let mut connections = std::mem::take(self.leaving.get_mut());
        connections.extend(self.peers.get_mut().values().cloned());
        towline::wait_for(&mut pin!(Connection::disconnect_all(&connections)), PATIENCE);
        self.engine.close();
        drop(self.screening.take().map(JoinHandle::join));
    }
}
