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
use super::handshake::{Admitted, Dial};
use super::{Context, Handle, Listening, listener, task};
use crate::address::Address;
use crate::connect::{ConnectOptions, check_lengths};
use crate::error::{Error, ErrorKind, Result};
use crate::limits;

type Reply<T> = oneshot::Sender<Result<Arc<T>>>;

pub(super) enum Request {
    Session {
        address: Address,
        reply: Reply<Handle>,
    },
    Connect {
        address: Address,
        options: ConnectOptions,
        reply: Reply<Handle>,
    },
    Listen {
        address: Address,
        screened: bool,
        reply: Reply<Listening>,
    },
    Adopt {
        admitted: Box<Admitted>,
        from: SocketAddr,
        listener: Arc<Listening>,
    },
    /// An accepted connection has become the session for this address.
    Alias {
        address: Address,
        serial: u64,
    },
}

struct Child {
    /// Those under which it may be in the cache.
    addresses: Vec<Address>,
    handle: Weak<Handle>,
    closer: Closer,
    listener: Option<Arc<Listening>>,
    _permit: OwnedSemaphorePermit,
}

pub(super) struct Accept {
    context: Arc<Context>,
    /// By serial number, so that an old connection's end can never evict its successor.
    children: HashMap<u64, Child>,
    cache: HashMap<Address, u64>,
    exits: FuturesUnordered<BoxFuture<'static, u64>>,
    next_serial: u64,
    listeners: TaskTracker,
    /// Gives each address a session number that only its peer learns.
    sessions: RandomState,
}

impl Accept {
    pub(super) fn new(context: Context) -> Self {
        let (children, cache, exits, next_serial, listeners, sessions) = Default::default();
        Self {
            context: Arc::new(context),
            children,
            cache,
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
            Request::Connect { address, options, reply } => {
                drop(reply.send(self.dial(address, options, false).await))
            }
            Request::Listen { reply, .. } if self.listeners.len() >= limits::LISTENERS => {
                let message = format!("an engine has at most {} listeners", limits::LISTENERS);
                let _ = reply.send(Err(Error::new(ErrorKind::LimitExceeded, message)));
            }
            Request::Listen { address, screened, reply } => {
                let (name, context) = (format!("listener {address}"), Arc::clone(&self.context));
                let listener = listener::run(context, address, screened, stop.child_token(), reply);
                task::spawn(
                    &self.context.accept_runtime,
                    &name,
                    self.listeners.track_future(listener),
                );
            }
            Request::Adopt { admitted, from, listener } => {
                let Admitted { link, permit, reply } = *admitted;
                let handle =
                    self.start(from.to_string(), Origin::Accepted(Box::new(link)), permit).await;
                match reply {
                    Some(reply) => drop(reply.send(handle)),
                    None => {
                        listener.add(&handle);
                        self.children
                            .entry(handle.serial)
                            .and_modify(|child| child.listener = Some(listener));
                    }
                }
            }
            Request::Alias { address, serial } => self.remember(address, serial),
        }
    }

    /// Callers share the actor, and so they share its dial.
    async fn session(&mut self, address: Address) -> Result<Arc<Handle>> {
        let cached =
            self.cache.get(&address).and_then(|serial| self.children[serial].handle.upgrade());
        if let Some(handle) = cached.filter(|handle| handle.ledger.end.get().is_none()) {
            return Ok(handle);
        }
        let handle = self.dial(address.clone(), ConnectOptions::new(), true).await?;
        self.remember(address, handle.serial);
        Ok(handle)
    }

    fn remember(&mut self, address: Address, serial: u64) {
        if let Some(child) = self.children.get_mut(&serial) {
            child.addresses.push(address.clone());
            self.cache.insert(address, serial);
        }
    }

    async fn dial(
        &mut self,
        address: Address,
        options: ConnectOptions,
        cached: bool,
    ) -> Result<Arc<Handle>> {
        let (peer, tag) =
            (address.to_string(), options.tag.unwrap_or_else(|| self.context.config.tag.clone()));
        let permit = check_lengths(&tag, &options.data).and_then(|()| self.context.admit());
        let permit = permit.map_err(|error| error.with_peer(&peer.as_str().into()))?;
        // The cache's connections to one address succeed each other. Any other stands alone.
        let session = self.sessions.hash_one((&address, (!cached).then_some(self.next_serial)));
        let dial = Arc::new(Dial { address, session, tag, data: options.data });
        Ok(self.start(peer, Origin::Dialled { dial, shares: cached }, permit).await)
    }

    async fn start(
        &mut self,
        peer: String,
        mut origin: Origin,
        _permit: OwnedSemaphorePermit,
    ) -> Arc<Handle> {
        let (serial, name) = (self.next_serial, format!("connection {peer}"));
        self.next_serial += 1;
        let (handle, mailbox) = Handle::new(peer, serial, &self.context.inbox);
        match &mut origin {
            Origin::Accepted(link) => handle.introduce(link),
            Origin::Dialled { dial, .. } => _ = handle.adopt_dial(dial),
        }
        let closer = handle.closer();
        self.exits.push(closer.exited().map(move |()| serial).boxed());
        let child = Child {
            addresses: Vec::new(),
            handle: Arc::downgrade(&handle),
            closer,
            listener: None,
            _permit,
        };
        self.children.insert(serial, child);

        let (context, own, worker) =
            (Arc::clone(&self.context), Arc::clone(&handle), self.context.workers.pick());
        let actor = move |driver| connection::run(context, driver, worker, own, mailbox, origin);
        self.context.workers.spawn(worker, name, actor).await;
        handle
    }

    fn forget(&mut self, serial: u64) {
        let Some(child) = self.children.remove(&serial) else { return };
        for address in child.addresses {
            if self.cache.get(&address) == Some(&serial) {
                self.cache.remove(&address);
            }
        }
        if let Some(listener) = child.listener {
            listener.remove(serial);
        }
    }
}
