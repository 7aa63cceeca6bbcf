//! The tasks that run an engine. There are three kinds of actor: accept, connection and CQ poller.
//!
//! ```text
//! thread towline-accept    accept                    the session cache; starts and stops connections
//!                           ├─ listener ADDR         one for each `listen`
//!                           │   └─ handshake ADDR    one for each incoming socket
//!                           ├─ metrics ADDR          if TOWLINE_METRICS is set
//!                           └─ dial ADDR             one for each link that we make
//! threads towline-io-N     worker N                  starts the tasks below on its thread
//!                           └─ connection ADDR       control stream, slicing, credit, timeouts
//!                               └─ its data paths    and their own tasks, such as `lane N ADDR`
//! threads towline-cq       cq-poller DEVICE N        completions, and the device's events
//! ```
//!
//! Each actor owns its state, and others reach it through `messages` and `handle`. Stopping goes down
//! the tree and is awaited on the way back up. A connection ends after its data paths, the accept actor
//! after the connections, and the workers and pollers after that.

mod accept;
mod connection;
mod context;
mod cq_poller;
mod handle;
mod handshake;
mod messages;
mod registry;
mod scratch;

use std::mem::take;
use std::sync::Arc;
use std::time::Instant;

use rustix_futex_sync::Mutex;
use tokio::sync::{Notify, Semaphore, broadcast, oneshot};
use tokio_util::sync::CancellationToken;

use self::accept::Accept;
use self::context::EngineContext;
pub(crate) use self::handle::{
    Backlog, Command, ConnectionHandle, ConnectionList, Decision, Inbox, InboxClaim, InboxContent,
    InboxItem, ListenerHandle, ListenerKind, PendingRequest, Services,
};
pub use self::handle::{ConnectionState, PeerEvent};
use self::messages::ReplyTo;
pub(crate) use self::messages::{AcceptRequest, DialOptions};
use self::registry::LinkRegistry;
use crate::config::{Config, IoDriver};
use crate::error::{Error, Result};
use crate::limits;
use crate::memory::{Grants, Staging};
#[cfg(feature = "metrics")]
use crate::metrics::serve as serve_metrics;
use crate::net::tls::Tls;
use crate::net::{AllowList, Credentials, Warnings};
use crate::protocol::EngineMeter;
use crate::runtime::{BlockingPool, Threads, Workers, task};
use crate::transport::{Environment, Transports};

/// An engine's threads. Dropping it stops them and waits for them.
pub(crate) struct Actors {
    mailbox: flume::Sender<AcceptRequest>,
    pub(crate) inbox: Arc<Inbox>,
    pub(crate) peer_events: broadcast::Receiver<PeerEvent>,
    pub(crate) allow_list: Arc<AllowList>,
    pub(crate) services: Arc<Services>,
    pub(crate) list: Arc<ConnectionList>,
    pub(crate) meter: Arc<EngineMeter>,
    /// Cancelled once the engine begins to stop.
    pub(crate) stopping: CancellationToken,
    pub(crate) driver: IoDriver,
    /// What the engine proves itself with, in words.
    pub(crate) credential: String,
    threads: Arc<Mutex<Threads>>,
}

impl Actors {
    pub(crate) fn start(
        config: Config,
        transports: Arc<Transports>,
        grants: Arc<Grants>,
    ) -> Result<Self> {
        let (credentials, allow_list) = (Credentials::load(&config)?, Arc::<AllowList>::default());
        let (tls, credential) = (Tls::new()?, credentials.to_string());
        allow_list.set(config.allow.clone())?;
        let all_threads = Arc::default();
        let (workers, mut worker_threads, driver) = Workers::start(&config, &all_threads)?;
        for poller in transports.iter().flat_map(|(_, backend)| backend.pollers()) {
            cq_poller::start(poller, config.rdma_spin, &mut worker_threads)?;
        }
        let (runtime, release_threads) = (task::runtime()?, grants.allocator.keep()?);
        let (inbox, (mailbox, requests)) = (Inbox::new(), flume::bounded(limits::MAILBOX));
        let (announcer, peer_events) = broadcast::channel(limits::PEER_EVENTS);
        let (services, list) = (Arc::<Services>::default(), Arc::<ConnectionList>::default());
        let meter = EngineMeter::new(&grants);
        serve_metrics(&config, runtime.handle(), &meter)?;
        let context = EngineContext {
            services: Arc::clone(&services),
            list: Arc::clone(&list),
            meter: Arc::clone(&meter),
            scratch: Default::default(),
            transports,
            started: Instant::now(),
            allow_list: Arc::clone(&allow_list),
            credentials,
            refusals: Warnings::default(),
            registry: LinkRegistry::new(grants.engine()),
            inbox: Arc::clone(&inbox),
            peer_events: announcer,
            parent: mailbox.clone(),
            connections: Arc::new(Semaphore::new(config.max_connections)),
            handshakes: Arc::new(Semaphore::new(config.max_handshakes)),
            crowded: Notify::new(),
            env: Arc::new(Environment {
                joins: Arc::default(),
                added_lanes: Arc::new(Semaphore::new(limits::ADDED_LANES)),
                warnings: Warnings::default(),
                staging: Staging::new(&grants.allocator),
                runtime: runtime.handle().clone(),
                blocking: BlockingPool::start("towline-blocking", limits::BLOCKING_THREADS)?,
                config,
                grants,
                tls,
                workers,
            }),
        };
        let mut threads = Threads::default();
        let actor = Accept::new(context).run(requests, threads.stop.clone());
        let stop_workers = worker_threads.stop.clone().drop_guard();
        threads.spawn("towline-accept".into(), move || {
            task::run(runtime, "accept", actor);
            drop((stop_workers, release_threads));
        })?;
        // From here it is the accept thread that stops the workers, once every connection has ended.
        threads.handles.append(&mut worker_threads.handles);
        worker_threads.stop = CancellationToken::new();
        let stopping = threads.stop.child_token();
        *all_threads.lock() = threads;
        Ok(Self {
            mailbox,
            inbox,
            peer_events,
            allow_list,
            services,
            list,
            meter,
            stopping,
            driver,
            credential,
            threads: all_threads,
        })
    }

    pub(crate) fn stop(&self) {
        // They are joined outside the lock, since one of them may be calling this too.
        let threads = take(&mut *self.threads.lock());
        drop(threads);
    }

    /// Sends the accept actor the request that `request` makes, and gives its reply.
    pub(crate) async fn ask<T>(
        &self,
        request: impl FnOnce(ReplyTo<T>) -> AcceptRequest,
    ) -> Result<Arc<T>> {
        let (reply, answer) = oneshot::channel();
        self.mailbox.send_async(request(reply)).await.map_err(|_| Error::engine_stopped())?;
        answer.await.map_err(|_| Error::engine_stopped())?
    }
}

impl Drop for Actors {
    fn drop(&mut self) {
        self.stop();
    }
}

#[cfg(not(feature = "metrics"))]
fn serve_metrics(config: &Config, _: &tokio::runtime::Handle, _: &Arc<EngineMeter>) -> Result<()> {
    let lacking = || Error::unsupported("TOWLINE_METRICS needs the crate's feature `metrics`");
    config.metrics.is_none().then_some(()).ok_or_else(lacking)
}
