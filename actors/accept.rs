//! The accept actor: the parent of every listener and connection, and the session cache.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::connection::{self, Origin};
use super::handle::Closer;
use super::handshake::Admitted;
use super::{Context, Handle, Listening, listener, task};
use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::id::EngineId;
use crate::limits;

pub(super) enum Request {
    Session { address: Address, reply: oneshot::Sender<Result<Arc<Handle>>> },
    Listen { address: Address, reply: oneshot::Sender<Result<Arc<Listening>>> },
    Adopt { admitted: Admitted, from: SocketAddr, listener: Arc<Listening> },
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    Dialled(Address),
    /// The peer, and which of its sessions this is.
    Accepted(EngineId, u64),
}

struct Child {
    key: Key,
    handle: Weak<Handle>,
    closer: Closer,
    listener: Option<Arc<Listening>>,
    _permit: OwnedSemaphorePermit,
}

pub(super) struct Accept {
    context: Arc<Context>,
    mailbox: flume::Sender<Request>,
    /// By serial number, so that an old connection's end can never evict its successor.
    children: HashMap<u64, Child>,
    current: HashMap<Key, u64>,
    exits: FuturesUnordered<BoxFuture<'static, u64>>,
    next_serial: u64,
    listeners: TaskTracker,
    /// Gives each address a session number that only its peer learns.
    sessions: RandomState,
}

impl Accept {
    pub(super) fn new(context: Context, mailbox: flume::Sender<Request>) -> Self {
        let (children, current, exits, next_serial, listeners, sessions) = Default::default();
        Self {
            context: Arc::new(context),
            mailbox,
            children,
            current,
            exits,
            next_serial,
            listeners,
            sessions,
        }
    }

    pub(super) async fn run(mut self, requests: flume::Receiver<Request>, stop: CancellationToken) {
        loop {
            tokio::select! {
                biased;
                () = stop.cancelled() => break,
                Some(serial) = self.exits.next() => self.forget(serial),
                Ok(request) = requests.recv_async() => self.handle(request, &stop).await,
            }
        }
        self.children.values().for_each(|child| child.closer.close(Error::engine_stopped()));
        while let Some(serial) = self.exits.next().await {
            self.forget(serial);
        }
        self.context.inbox.close();
    }

    async fn handle(&mut self, request: Request, stop: &CancellationToken) {
        match request {
            Request::Session { address, reply } => drop(reply.send(self.session(address).await)),
            Request::Listen { reply, .. } if self.listeners.len() >= limits::LISTENERS => {
                let message = format!("an engine has at most {} listeners", limits::LISTENERS);
                let _ = reply.send(Err(Error::new(ErrorKind::LimitExceeded, message)));
            }
            Request::Listen { address, reply } => {
                let (name, context) = (format!("listener {address}"), Arc::clone(&self.context));
                let listener = listener::run(
                    context,
                    address,
                    self.mailbox.clone(),
                    stop.child_token(),
                    reply,
                );
                task::spawn(
                    &self.context.accept_runtime,
                    &name,
                    self.listeners.track_future(listener),
                );
            }
            Request::Adopt { admitted: Admitted { link, session, permit }, from, listener } => {
                let key = Key::Accepted(link.peer, session);
                // The peer has given up on its earlier link, whose bytes may still be on their way.
                let predecessor = self.current(&key).map(|child| child.closer.clone());
                if let Some(predecessor) = &predecessor {
                    predecessor
                        .close(Error::new(ErrorKind::ConnectionLost, "the peer has reconnected"));
                }
                let origin = Origin::Accepted { link, predecessor };
                self.start(key, from.to_string(), origin, Some(listener), permit).await;
            }
        }
    }

    fn current(&self, key: &Key) -> Option<&Child> {
        self.current.get(key).map(|serial| &self.children[serial])
    }

    /// Callers share the actor, and so they share its dial.
    async fn session(&mut self, address: Address) -> Result<Arc<Handle>> {
        let (key, peer) = (Key::Dialled(address.clone()), address.to_string());
        let cached = self.current(&key).and_then(|child| child.handle.upgrade());
        if let Some(handle) = cached.filter(|handle| handle.ledger.end.get().is_none()) {
            return Ok(handle);
        }
        let permit =
            self.context.admit().map_err(|error| error.with_peer(&peer.as_str().into()))?;
        let origin = Origin::Dialled { session: self.sessions.hash_one(&address), address };
        Ok(self.start(key, peer, origin, None, permit).await)
    }

    async fn start(
        &mut self,
        key: Key,
        peer: String,
        origin: Origin,
        listener: Option<Arc<Listening>>,
        _permit: OwnedSemaphorePermit,
    ) -> Arc<Handle> {
        let (serial, name) = (self.next_serial, format!("connection {peer}"));
        self.next_serial += 1;
        let (handle, mailbox) = Handle::new(peer);
        if let Origin::Accepted { link, .. } = &origin {
            handle.ledger.tally.lock().link = Some((link.peer, link.transport));
        }
        if let Some(listener) = &listener {
            listener.add(serial, Arc::clone(&handle));
        }
        let closer = handle.closer();
        self.exits.push(closer.exited().map(move |()| serial).boxed());
        self.current.insert(key.clone(), serial);
        self.children.insert(
            serial,
            Child { key, handle: Arc::downgrade(&handle), closer, listener, _permit },
        );

        let (context, own, worker) =
            (Arc::clone(&self.context), Arc::clone(&handle), self.context.workers.pick());
        let actor = move |driver| connection::run(context, driver, worker, own, mailbox, origin);
        self.context.workers.spawn(worker, name, actor).await;
        handle
    }

    fn forget(&mut self, serial: u64) {
        let Some(child) = self.children.remove(&serial) else { return };
        if self.current.get(&child.key) == Some(&serial) {
            self.current.remove(&child.key);
        }
        if let Some(listener) = child.listener {
            listener.remove(serial);
        }
    }
}
