//! The accept actor: the parent of every listener and connection, and the session cache.
//!
//! An engine has one, on a thread of its own, and only that actor touches this state. It takes
//! `AcceptRequest`s one at a time, and never waits for a peer: dials and handshakes are tasks of their
//! own.

mod listener;

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Weak};

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::connection::{self, LinkOrigin};
use super::context::EngineContext;
use super::handle::{Backlog, Closer, ConnectionHandle, Dial};
use super::messages::{AcceptRequest, Admitted, DialOptions};
use crate::error::{Error, Result};
use crate::limits;
use crate::net::Destination;
use crate::protocol::Protocol;
use crate::runtime::task;
use crate::wire::check_lengths;

struct ChildConnection {
    /// The addresses under which the session cache may list this connection.
    addresses: Vec<Destination>,
    handle: Weak<ConnectionHandle>,
    closer: Closer,
    backlog: Weak<Backlog>,
    _permit: OwnedSemaphorePermit,
}

pub(super) struct Accept {
    context: Arc<EngineContext>,
    /// Keyed by serial number and not by address, so that an old connection's end cannot evict its
    /// successor.
    children: HashMap<u64, ChildConnection>,
    cache: HashMap<Destination, u64>,
    exits: FuturesUnordered<BoxFuture<'static, u64>>,
    next_serial: u64,
    listeners: TaskTracker,
    /// Hashes each address to a session number. The key is random, so one peer cannot guess the number
    /// that another is given.
    sessions: RandomState,
}

impl Accept {
    pub(super) fn new(context: EngineContext) -> Self {
        let (children, cache, exits, next_serial, listeners, sessions) = Default::default();
        let context = Arc::new(context);
        Self { context, children, cache, exits, next_serial, listeners, sessions }
    }

    pub(super) async fn run(
        mut self,
        requests: flume::Receiver<AcceptRequest>,
        stop: CancellationToken,
    ) {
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

    async fn handle(&mut self, request: AcceptRequest, stop: &CancellationToken) {
        match request {
            AcceptRequest::Session { address, reply } => {
                drop(reply.send(self.session(address).await))
            }
            AcceptRequest::Connect { address, options, reply } => {
                drop(reply.send(self.dial(address, options, false).await))
            }
            AcceptRequest::Listen { reply, .. } if self.listeners.len() >= limits::LISTENERS => {
                let message = format!("an engine has at most {} listeners", limits::LISTENERS);
                let _ = reply.send(Err(Error::over_limit(message)));
            }
            AcceptRequest::Listen { address, kind, reply } => {
                let (name, context) = (format!("listener {address}"), Arc::clone(&self.context));
                let listener = listener::run(context, address, kind, stop.child_token(), reply);
                let listener = self.listeners.track_future(listener);
                task::spawn(&self.context.env.runtime, &name, listener);
            }
            AcceptRequest::Adopt { admitted, from } => {
                let Admitted { link, permit, reply, backlog, is_private } = *admitted;
                let origin = LinkOrigin::Accepted(Box::new(link));
                let handle = self.start(from.to_string(), origin, is_private, permit).await;
                backlog.upgrade().inspect(|backlog| backlog.add(&handle));
                self.children.entry(handle.serial).and_modify(|child| child.backlog = backlog);
                if let Some(reply) = reply {
                    let _ = reply.send(handle);
                }
            }
            AcceptRequest::Alias { address, serial } => self.remember(address, serial),
        }
    }

    /// The cached connection to `address`, or a new one. Concurrent callers get the same connection
    /// actor, and so they share its dial.
    async fn session(&mut self, address: Destination) -> Result<Arc<ConnectionHandle>> {
        let cached =
            self.cache.get(&address).and_then(|serial| self.children[serial].handle.upgrade());
        if let Some(handle) = cached.filter(|handle| handle.shared.end.get().is_none()) {
            return Ok(handle);
        }
        let handle = self.dial(address.clone(), DialOptions::default(), true).await?;
        self.remember(address, handle.serial);
        Ok(handle)
    }

    fn remember(&mut self, address: Destination, serial: u64) {
        if let Some(child) = self.children.get_mut(&serial) {
            child.addresses.push(address.clone());
            self.cache.insert(address, serial);
        }
    }

    async fn dial(
        &mut self,
        address: Destination,
        DialOptions { tag, data, service }: DialOptions,
        cached: bool,
    ) -> Result<Arc<ConnectionHandle>> {
        if self.context.list.is_shutting_down() {
            return Err(Error::engine_stopped());
        }
        let peer = address.to_string();
        let tag = tag.unwrap_or_else(|| self.context.env.config.tag.clone());
        let permit = check_lengths(&tag, &data).and_then(|()| self.context.admit());
        let permit = permit.map_err(|error| error.with_peer(&peer.as_str().into()))?;
        // A peer ends our earlier links of the same session. So all cached connections to one address
        // share a session number, and every other connection gets its own.
        let session = self.sessions.hash_one((&address, (!cached).then_some(self.next_serial)));
        // A ticket admits one way, so its link cannot stand in for one that the peer dials.
        let shares = cached && address.ticket().is_none();
        let is_private = service.is_some();
        let dial = Arc::new(Dial { address, session, service, tag, data });
        Ok(self.start(peer, LinkOrigin::Dialled { dial, shares }, is_private, permit).await)
    }

    async fn start(
        &mut self,
        peer: String,
        mut origin: LinkOrigin,
        is_private: bool,
        _permit: OwnedSemaphorePermit,
    ) -> Arc<ConnectionHandle> {
        let (serial, name) = (self.next_serial, format!("connection {peer}"));
        self.next_serial += 1;
        let env = &self.context.env;
        let mut protocol = Protocol::new(Arc::clone(&env.grants), &env.config);
        if matches!(&origin, LinkOrigin::Dialled { dial, .. } if dial.address.ticket().is_some()) {
            protocol.hide_published();
        }
        if is_private {
            protocol.keep_private();
        }
        let (handle, end) = ConnectionHandle::new(
            peer,
            serial,
            (&self.context.inbox, &self.context.meter),
            protocol,
        );
        self.context.list.add(&handle, is_private);
        match &mut origin {
            LinkOrigin::Accepted(link) => link.introduce(&handle),
            LinkOrigin::Dialled { dial, .. } => _ = handle.adopt_dial(dial),
        }
        let closer = handle.closer();
        self.exits.push(closer.exited().map(move |()| serial).boxed());
        let child = ChildConnection {
            addresses: Vec::new(),
            handle: Arc::downgrade(&handle),
            closer,
            backlog: Weak::new(),
            _permit,
        };
        self.children.insert(serial, child);

        let (context, own, worker) =
            (Arc::clone(&self.context), Arc::clone(&handle), env.workers.pick());
        let actor = move |driver| connection::run(context, driver, worker, own, end, origin);
        env.workers.spawn(worker, name, actor).await;
        handle
    }

    fn forget(&mut self, serial: u64) {
        let Some(child) = self.children.remove(&serial) else { return };
        self.context.list.remove(serial);
        for address in child.addresses {
            if self.cache.get(&address) == Some(&serial) {
                self.cache.remove(&address);
            }
        }
        child.backlog.upgrade().inspect(|backlog| backlog.remove(serial));
    }
}
