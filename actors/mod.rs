//! The tasks that run an engine.
//!
//! ```text
//! thread towline-accept    accept                 the session cache; starts and stops connections
//!                           ├─ listener ADDR      one for each `listen`
//!                           │   └─ handshake ADDR one for each incoming socket
//!                           ├─ hatch ADDR         where the lanes of a link from this host join
//!                           └─ dial ADDR          for a connection's link, or for a lost lane
//! threads towline-io-N     worker N               starts the tasks below on its thread
//!                           └─ connection ADDR    control stream, slicing, credit, deadlines
//!                               └─ lane N ADDR    its shards: 0 on its thread, the rest on others
//! threads towline-cq       cq-poller DEVICE N     completions, credit, the device's events
//! thread towline-wake      runs callers' wakers for a worker that holds leases
//! thread towline-release   unpins and frees memory
//! thread towline-owners    drops the owners of lent memory
//! thread towline-events    looks at pending GPU events; it starts with the first
//! ```
//!
//! Stopping goes down the tree and is awaited on the way back up: a connection ends after its
//! shards, the accept actor after the connections, and the workers and pollers after that.

mod accept;
mod answers;
mod connection;
mod cq_poller;
mod handle;
mod handshake;
mod inbox;
mod lanes;
mod link;
mod listener;
mod registry;
mod task;
mod worker;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use rustix_futex_sync::Mutex;
use tokio::sync::{Notify, Semaphore, broadcast, oneshot};
use tokio_util::sync::CancellationToken;

pub(crate) use handle::{Command, Handle};
pub(crate) use handshake::{Applicant, Verdict};
pub(crate) use inbox::{Claim, Inbox, Letter, News};
pub(crate) use listener::Listening;

use self::accept::Request;
use self::registry::Registry;
use self::worker::Workers;
use crate::address::Address;
use crate::allow::AllowList;
use crate::config::{Config, IoDriver};
use crate::error::{Error, Result};
use crate::limits;
use crate::memory::Grants;
use crate::threads::Threads;
use crate::transport::Transports;
use crate::{ConnectOptions, PeerEvent, Secret};

/// What every actor of one engine shares.
struct Context {
    config: Config,
    transports: Arc<Transports>,
    grants: Arc<Grants>,
    started: Instant,
    secret: Option<Secret>,
    allow_list: Arc<AllowList>,
    /// Whether the warning of an open listener has been given.
    has_warned: AtomicBool,
    registry: Arc<Registry>,
    inbox: Arc<Inbox>,
    peer_events: broadcast::Sender<PeerEvent>,
    /// The accept actor's mailbox.
    parent: flume::Sender<Request>,
    workers: Workers,
    /// The accept thread's runtime, whose blocking threads resolve names, read files and make slow
    /// verbs calls.
    accept_runtime: tokio::runtime::Handle,
    connections: Arc<Semaphore>,
    handshakes: Arc<Semaphore>,
    /// A socket is waiting for one of the `handshakes`.
    crowded: Notify,
}

/// An engine's threads. Dropping it stops them and waits for them.
pub(crate) struct Actors {
    mailbox: flume::Sender<Request>,
    pub(crate) inbox: Arc<Inbox>,
    peer_events: broadcast::Receiver<PeerEvent>,
    pub(crate) allow_list: Arc<AllowList>,
    driver: IoDriver,
    threads: Mutex<Threads>,
}

impl Actors {
    pub(crate) fn start(
        config: Config,
        transports: Arc<Transports>,
        grants: Arc<Grants>,
    ) -> Result<Self> {
        let (secret, allow_list) = (config.load_secret()?, Arc::<AllowList>::default());
        allow_list.set(config.allow.clone())?;
        let (workers, mut worker_threads, driver) = Workers::start(&config)?;
        if let Some(fabric) = &transports.fabric {
            cq_poller::start(fabric, &config, &mut worker_threads)?;
        }
        let (runtime, releaser) = (task::runtime()?, grants.releaser.keep()?);
        let inbox = Inbox::new();
        let (mailbox, requests) = flume::bounded(limits::MAILBOX);
        let (announcer, peer_events) = broadcast::channel(limits::PEER_EVENTS);
        let context = Context {
            started: Instant::now(),
            secret,
            crowded: Notify::new(),
            allow_list: Arc::clone(&allow_list),
            has_warned: AtomicBool::new(false),
            registry: Registry::new(grants.engine()),
            peer_events: announcer,
            parent: mailbox.clone(),
            connections: Arc::new(Semaphore::new(config.max_connections)),
            handshakes: Arc::new(Semaphore::new(config.max_handshakes)),
            accept_runtime: runtime.handle().clone(),
            config,
            transports,
            grants,
            inbox: Arc::clone(&inbox),
            workers,
        };
        let mut threads = Threads::default();
        let actor = accept::Accept::new(context).run(requests, threads.stop.clone());
        let stop_workers = worker_threads.stop.clone().drop_guard();
        threads.spawn("towline-accept".into(), move || {
            task::run(runtime, "accept", actor);
            drop((stop_workers, releaser));
        })?;
        // From here it is the accept thread that stops the workers, once every connection has ended.
        threads.handles.append(&mut worker_threads.handles);
        worker_threads.stop = CancellationToken::new();
        Ok(Self { mailbox, inbox, peer_events, allow_list, driver, threads: Mutex::new(threads) })
    }

    pub(crate) fn stop(&self) {
        // They are joined outside the lock, since one of them may be calling this too.
        let threads = std::mem::take(&mut *self.threads.lock());
        drop(threads);
    }

    pub(crate) fn driver(&self) -> IoDriver {
        self.driver
    }

    pub(crate) async fn session(&self, address: Address) -> Result<Arc<Handle>> {
        self.ask(|reply| Request::Session { address, reply }).await
    }

    pub(crate) async fn connect(
        &self,
        address: Address,
        options: ConnectOptions,
    ) -> Result<Arc<Handle>> {
        self.ask(|reply| Request::Connect { address, options, reply }).await
    }

    pub(crate) fn peer_events(&self) -> broadcast::Receiver<PeerEvent> {
        self.peer_events.resubscribe()
    }

    pub(crate) async fn listen(&self, address: Address, screened: bool) -> Result<Arc<Listening>> {
        self.ask(|reply| Request::Listen { address, screened, reply }).await
    }

    async fn ask<T>(
        &self,
        request: impl FnOnce(oneshot::Sender<Result<T>>) -> Request,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        self.mailbox.send_async(request(reply)).await.map_err(|_| Error::engine_stopped())?;
        answer.await.map_err(|_| Error::engine_stopped())?
    }
}
