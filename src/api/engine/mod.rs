//! `Engine`, which starts the threads and transports, and makes regions, listeners and connections.

mod lend;
mod registered;

use std::fmt;
use std::fs::File;
use std::sync::Arc;

pub use self::registered::{RegisterError, Registered};
use super::arrival::Arrival;
use super::batch::Blocks;
use super::connect::ConnectOptions;
use super::connection::Connection;
use super::grant::{Grant, check_name};
use super::listener::Listener;
use super::notification::Notifications;
use super::peer_event::PeerEvents;
use super::region::Region;
use super::service::Service;
use crate::actors::{AcceptRequest, Actors, ListenerKind};
use crate::config::{Allow, Config, IoDriver};
use crate::device::Devices;
use crate::error::{Error, Result};
use crate::id::{self, EngineId};
use crate::memory::{GrantTarget, GrantedFile, Grants, Memory};
use crate::net::{Address, Destination};
use crate::protocol::EngineStats;
use crate::runtime::wakers;
use crate::transport::Transports;
use crate::wire::Access;

/// Owns the threads, the grants and the session cache. Clones share them.
///
/// It listens only when asked, and many may live in one process. Dropping the last clone fails
/// every unfinished transfer with [`Closed`](crate::ErrorKind::Closed) and joins the threads. That
/// waits for no peer, so it is fine inside an async task.
#[derive(Clone)]
pub struct Engine {
    pub(crate) grants: Arc<Grants>,
    pub(crate) transports: Arc<Transports>,
    pub(crate) devices: Arc<Devices>,
    config: Arc<Config>,
    actors: Arc<Actors>,
}

impl Engine {
    /// Starts an engine with a new random id.
    ///
    /// Where no secret is set, it reads the user's key file, and makes that if there is none.
    pub fn new(config: Config) -> Result<Self> {
        config.validate()?;
        if let Some(name) = &config.tcp_congestion {
            crate::net::socket::check_congestion(name)?;
        }
        let grants = Grants::new(EngineId(id::random()?));
        let devices = Arc::default();
        let transports = Arc::new(Transports::open(&config, &grants, &devices)?);
        let actors = Actors::start(config.clone(), Arc::clone(&transports), Arc::clone(&grants))?;
        let usable: Vec<_> = transports.iter().map(|(transport, _)| transport).collect();
        let (id, driver, credential) = (grants.engine(), actors.driver, &actors.credential);
        tracing::info!(%id, %driver, transports = ?usable, credential, "engine started");
        Ok(Self { grants, transports, devices, config: Arc::new(config), actors: Arc::new(actors) })
    }

    /// What peers know this engine by.
    pub fn id(&self) -> EngineId {
        self.grants.engine()
    }

    /// The settings that it was started with.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The I/O driver that it chose, or was given.
    pub fn io_driver(&self) -> IoDriver {
        self.actors.driver
    }

    /// Says what it proves itself with, for people to read. That includes where its key file is, or why it
    /// has none.
    pub fn describe_credential(&self) -> &str {
        &self.actors.credential
    }

    /// Allocates `len` zeroed bytes as a region. Pages take up memory only once they are touched.
    ///
    /// An engine with RDMA devices pins the pages at once, which blocks for as long as touching them
    /// all. If they cannot be pinned, the region moves over TCP; where that is not allowed, this fails.
    ///
    /// A peer on this host can copy from it faster than from lent memory. For that it may be a shared
    /// mapping, so a forked child that uses it calls [`Region::unshare_after_fork`] first.
    ///
    /// For memory of your own, see [`register`](Self::register) and [`lend`](Self::lend).
    pub fn alloc(&self, len: u64) -> Result<Region> {
        let shared = self.transports.allocate(len);
        self.adopt(shared.map_or_else(|| Memory::allocate(&self.grants.allocator, len), Ok)?)
    }

    pub(super) fn adopt(&self, mut memory: Memory) -> Result<Region> {
        self.transports.register(&mut memory)?;
        memory.count_as_region();
        Ok(Region { memory: Arc::new(memory), grants: Arc::clone(&self.grants) })
    }

    /// Allocates `len` zeroed bytes as a region on the [GPU](crate::Gpu) with this index.
    ///
    /// Without a driver, the error says what is missing.
    pub fn alloc_on_gpu(&self, gpu: u32, len: u64) -> Result<Region> {
        let device = self.devices.open(gpu)?;
        // Dropped regions are freed in the background. Wait for that, so that their GPU memory is
        // available.
        self.grants.allocator.catch_up();
        let mut held = device.allocate(len.max(1)).map_err(|error| {
            let message = format!("cannot allocate {len} bytes on GPU {gpu}: {}", error.message());
            Error::new(error.kind(), message)
        })?;
        held.range.end = held.range.start + len;
        self.adopt(Memory::held(&self.grants.allocator, held, Some(device)))
    }

    /// Grants the right to read a regular file or a block device, which may be larger than memory.
    ///
    /// Once the file's size or modification time changes, reads fail with
    /// [`FileChanged`](crate::ErrorKind::FileChanged). A write through a mapping, or to a device, may change
    /// neither. A reader that needs one version whole therefore compares what it has read with
    /// [`Connection::checksum`], as `towline pull` does.
    pub fn grant_file(&self, file: File) -> Result<Grant> {
        Grant::new(
            &self.grants,
            GrantTarget::File(GrantedFile::new(file)?),
            Access::Read,
            Vec::new(),
        )
    }

    /// Gives peers the right to use scattered blocks, under one grant and one descriptor.
    ///
    /// The peer sees the blocks laid end to end, so its offset 0 is the start of the first. They may be in any of
    /// this engine's regions, and deregistering one of those revokes the whole grant. If the blocks come
    /// [`after`](Blocks::after) a GPU event, peers' transfers wait for it.
    pub fn grant_blocks(&self, blocks: Blocks, access: Access) -> Result<Grant> {
        let plan = Arc::new(blocks.plan);
        plan.check_local(self.id(), access.allows(Access::Write))?;
        let events = plan.events().to_vec();
        Grant::new(&self.grants, GrantTarget::Blocks { plan, served: None }, access, events)
    }

    /// Lets peers connect at `address`, such as `"[::]:7400"` for every IPv4 and IPv6 interface.
    /// Without a port, or with port 0, it picks a free one, from `TOWLINE_PORT_RANGE` if that is set.
    ///
    /// A peer gets in with this engine's secret or key file, or with the [ticket](Listener::ticket). It can
    /// then use every published grant.
    ///
    /// Not cancel-safe: a dropped call may leave the engine listening.
    pub async fn listen(&self, address: impl ToString) -> Result<Listener> {
        self.start_listener(address.to_string(), ListenerKind::Plain).await
    }

    /// Like [`listen`](Self::listen), but each peer waits until it is accepted through
    /// [`Listener::next_request`].
    pub async fn listen_screened(&self, address: impl ToString) -> Result<Listener> {
        self.start_listener(address.to_string(), ListenerKind::Screened).await
    }

    /// Like [`listen`](Self::listen), for peers that may reach only what the program hands them.
    ///
    /// Only its [ticket](Listener::ticket) admits. Its connections are private, as those of a [`Service`] are,
    /// and all come from [`Listener::accept`], whichever service they ask for.
    pub async fn listen_restricted(&self, address: impl ToString) -> Result<Listener> {
        self.start_listener(address.to_string(), ListenerKind::Restricted).await
    }

    /// Starts the service `name`, which is 1 to 1,024 bytes and unique in the engine.
    pub fn service(&self, name: &str) -> Result<Service> {
        check_name(name)?;
        let backlog = self.actors.services.add(name)?;
        Ok(Service { backlog, stopped: self.actors.stopping.clone() })
    }

    async fn start_listener(&self, address: String, kind: ListenerKind) -> Result<Listener> {
        let address = Address::parse_for_listening(&address)?;
        self.actors
            .ask(|reply| AcceptRequest::Listen { address, kind, reply })
            .await
            .map(Listener::new)
    }

    /// Replaces the allow-list of every listener. `None` lets every address try, and no rules let none.
    ///
    /// Live connections go on, and count against the new limits. One that the new list would turn
    /// away ends if it must replace one of its sockets.
    pub fn set_allow_list(&self, rules: Option<Vec<Allow>>) -> Result<()> {
        self.actors.allow_list.set(rules)
    }

    /// The connection to whoever listens at `address`, from the cache or freshly dialled. A
    /// [`Ticket`](crate::Ticket) will do in place of an address, here and in every other call that dials.
    ///
    /// Concurrent callers share one dial. The connection can be kept for as long as the engine
    /// is: after a loss, the next operation on it dials again.
    ///
    /// If the peer has a session with this engine, the two share one connection until that
    /// is lost. Either way, the far end of a session is what the peer's [`Listener::accept`] gives.
    ///
    /// Cancel-safe.
    pub async fn session(&self, address: impl ToString) -> Result<Connection> {
        let address = Destination::parse(&address.to_string())?;
        let from_cache =
            || self.actors.ask(|reply| AcceptRequest::Session { address: address.clone(), reply });
        let mut handle = from_cache().await?;
        // Wait for a connection that is disconnecting. A new link would supersede its link, and so cut
        // its last transfers short.
        while handle.is_leaving() {
            wakers::guarded(handle.closer().exited()).await;
            handle = from_cache().await?;
        }
        let connected = Connection::new(Arc::clone(&handle)).connected().await;
        match handle.successor.get() {
            Some(shared) => Ok(Connection::new(Arc::clone(shared))),
            None => connected.map(|_| Connection::new(handle)),
        }
    }

    /// [Sessions](Self::session) with all of `addresses`, dialled at once, each with its own result.
    ///
    /// Cancel-safe.
    pub async fn sessions(
        &self,
        addresses: impl IntoIterator<Item: ToString>,
    ) -> Vec<Result<Connection>> {
        let addresses: Vec<String> =
            addresses.into_iter().map(|address| address.to_string()).collect();
        futures::future::join_all(addresses.into_iter().map(|address| self.session(address))).await
    }

    /// A new connection of its own, outside the session cache, with a tag and private data.
    ///
    /// It reconnects as a session does, and lasts until it is closed, disconnected or lost with no
    /// handle left.
    ///
    /// Cancel-safe: a dropped call closes the connection.
    pub async fn connect(
        &self,
        address: impl ToString,
        options: ConnectOptions,
    ) -> Result<Connection> {
        let address = Destination::parse(&address.to_string())?;
        let ConnectOptions { dial: options, is_lazy } = options;
        options.service.as_deref().map_or(Ok(()), check_name)?;
        let connection = Connection::new(
            self.actors.ask(|reply| AcceptRequest::Connect { address, options, reply }).await?,
        );
        let mut unwanted = CloseOnDrop(Some(&connection));
        if !is_lazy {
            connection.connected().await?;
        }
        unwanted.0 = None;
        Ok(connection.clone())
    }

    /// Its connections that have not ended, dialled and accepted, oldest first. Those of [services](Service) are
    /// left out.
    pub fn connections(&self) -> Vec<Connection> {
        self.actors.list.list().into_iter().map(Connection::new).collect()
    }

    /// What it has done so far, over all its connections, and what it holds now.
    pub fn stats(&self) -> EngineStats {
        self.actors.meter.snapshot()
    }

    /// Its [statistics](Self::stats), for a registry of the `prometheus-client` crate. This does not keep the
    /// engine alive.
    #[cfg(feature = "metrics")]
    pub fn metrics_collector(&self) -> crate::metrics::MetricsCollector {
        crate::metrics::MetricsCollector(Arc::clone(&self.actors.meter))
    }

    /// Who connects, is lost and restarts, from now on. Each stream gets every event.
    pub fn peer_events(&self) -> PeerEvents {
        PeerEvents::new(self.actors.peer_events.resubscribe())
    }

    /// The stream of notifications and lost peers, from all connections.
    ///
    /// They queue from the engine's start, so none is missed by calling this late. Streams of one
    /// engine share the queue, and each item goes to one of them.
    pub fn notifications(&self) -> Notifications {
        Notifications::new(&self.actors.inbox)
    }

    /// Waits for the notification with exactly this payload, from any peer.
    ///
    /// No peer's loss ends it, so give it a timeout, or use [`Connection::arrival`].
    pub fn arrival(&self, payload: impl AsRef<[u8]>) -> Arrival {
        Arrival::new(&self.actors.inbox, payload.as_ref(), None)
    }

    /// Stops the engine once all that it or its peers have started has ended.
    ///
    /// It begins at the call: new connections are refused, and the others [disconnect](Connection::disconnect).
    /// The error is that of the first one that could not drain, and the engine has stopped then too. To stop
    /// waiting, drop the future and call [`close`](Self::close).
    ///
    /// Cancel-safe: call it again to wait again.
    pub fn shutdown(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        let disconnect_all = |actors: &Actors| {
            let open: Vec<_> = actors.list.shut_down().into_iter().map(Connection::new).collect();
            Connection::disconnect_all(&open)
        };
        let (actors, first) = (Arc::clone(&self.actors), disconnect_all(&self.actors));
        async move {
            let mut outcomes = first.await;
            // A handshake that was under way may have added one more.
            outcomes.extend(disconnect_all(&actors).await);
            actors.stop();
            outcomes.into_iter().collect()
        }
    }

    /// Stops the engine now, for all clones, as dropping the last one would. If another thread is
    /// stopping it already, this returns without waiting.
    pub fn close(&self) {
        self.actors.stop();
    }
}

struct CloseOnDrop<'a>(Option<&'a Connection>);

impl Drop for CloseOnDrop<'_> {
    fn drop(&mut self) {
        drop(self.0.map(Connection::close));
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine")
            .field("id", &self.id())
            .field("io_driver", &self.io_driver())
            .finish()
    }
}
