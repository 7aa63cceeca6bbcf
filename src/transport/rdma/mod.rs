//! A data path made of one-sided READ and WRITE, on any RDMA provider.
//!
//! ```text
//! Rdma               an engine's part: its `Provider`, and the threads for that provider's slow calls
//! RdmaPath           one link's part
//!  ├─ RdmaInitiator    moves our slices, or declines them
//!  │   ├─ KeyCache       the keys to the peer's grants
//!  │   └─ Endpoints      opens, watches and closes our endpoints, on one rail each
//!  └─ RdmaResponder    serves the peer's endpoints, and hands out and recalls our keys
//! ```
//!
//! An *endpoint* is one end of a connection between two NICs, such as a queue pair. A *rail* is one of
//! our NICs and one of the peer's. Each end of a link opens endpoints for its own transfers.
//!
//! **A lease lasts while a NIC may touch the memory**, and so it can wait for the peer. When its gate
//! closes, the requests get a short time to drain. After that their endpoints are closed, which needs
//! nothing from the peer, and the other slices on them go again. If the device refuses to close one, the
//! gates are marked as broken and the link ends.

mod attempt;
mod initiator;
pub(crate) mod keys;
pub(crate) mod libfabric;
pub(crate) mod messages;
mod path;
mod provider;
mod registration;
mod responder;
pub(crate) mod topology;
pub(crate) mod verbs;
mod watch;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use self::keys::RegionKeys;
use self::messages::NicInfo;
use self::path::RdmaPath;
use self::provider::Provider;
use super::backend::{Backend, Coverage, LinkInfo, ListenerInfo, OpenPath, PendingPath, Poller};
use crate::config::{Config, Transport};
use crate::error::{Error, Result};
use crate::limits;
use crate::memory::{BufferPool, Grants, Memory};
use crate::runtime::BlockingPool;
use crate::wire::codec;

struct Rdma {
    transport: Transport,
    provider: Arc<dyn Provider>,
    config: Config,
    grants: Arc<Grants>,
    /// Registered buffers, for what a peer's NIC cannot read in place: files, and very small blocks.
    staging: Arc<BufferPool>,
    /// Its threads open endpoints, which can wait seconds for a neighbour.
    opening: BlockingPool,
    /// Its threads only close endpoints, so that a fence waits behind nothing else.
    closing: BlockingPool,
}

/// The backend of the transport that `provider` implements.
fn backend(
    transport: Transport,
    provider: Arc<dyn Provider>,
    config: &Config,
    grants: &Arc<Grants>,
) -> Result<Arc<dyn Backend>> {
    let name = format!("towline-{transport}");
    let pool = |threads| BlockingPool::start(&name, threads);
    let (config, grants, staging) =
        (config.clone(), Arc::clone(grants), BufferPool::new(limits::SPARE_STAGING_BYTES));
    Ok(Arc::new(Rdma {
        transport,
        provider,
        config,
        grants,
        staging,
        opening: pool(256)?,
        closing: pool(32)?,
    }))
}

/// Ends a link. Transfers whose memory the device can still reach report `FenceFailed` instead.
fn not_closed() -> Error {
    Error::connection_lost("an RDMA queue pair could not be destroyed")
}

impl Rdma {
    /// A rail must be found dead before the link is.
    fn rail_timeout(&self) -> Duration {
        self.config.rdma_rail_timeout.min(self.config.peer_timeout / 2)
    }

    /// A probe is short, and a rail that was never there should not keep a new link waiting for long.
    fn probe_timeout(&self) -> Duration {
        self.rail_timeout() / 2
    }

    /// After an error, the memory keeps that as the reason why this transport cannot reach it.
    fn pin(&self, memory: &mut Memory) -> Result<()> {
        let (keys, pins) = match self.provider.register(memory) {
            Ok((keys, pins)) => (Ok(keys), Some(pins)),
            Err(error) => (Err(error), None),
        };
        memory.add_registration(self.transport, keys, pins);
        RegionKeys::of(memory, self.transport).map(drop)
    }

    /// An offer and a reply are both that end's list of NICs. A dialler opens its endpoints at once,
    /// unless a better path comes first.
    fn pending_path(
        self: Arc<Self>,
        nics: &[u8],
        link: &LinkInfo,
        is_dialler: bool,
    ) -> Result<PendingPath> {
        let (nics, env): (Vec<NicInfo>, _) = (codec::decode_body(nics)?, Arc::clone(&link.env));
        if nics.len() > limits::NICS {
            return Err(Error::protocol("an offer with too many NICs"));
        }
        let open: OpenPath =
            Box::new(move |context| Box::new(RdmaPath::new(self, &env, context, nics, is_dialler)));
        Ok(Box::pin(async { Ok(open) }))
    }
}

#[async_trait]
impl Backend for Rdma {
    fn coverage(&self) -> Coverage {
        Coverage::Registered
    }

    fn register(&self, memory: &mut Memory) -> Result<()> {
        // Regions that were dropped count against the memlock limit until they are unpinned.
        self.grants.allocator.catch_up();
        self.pin(memory)
    }

    fn pollers(&self) -> Vec<Box<dyn Poller>> {
        self.provider.pollers()
    }

    fn offer(&self, _: &Config) -> Vec<u8> {
        codec::encode_body(&self.provider.nics())
    }

    async fn accept(
        self: Arc<Self>,
        offer: &[u8],
        link: &LinkInfo,
        _: &ListenerInfo,
    ) -> Result<(Vec<u8>, PendingPath)> {
        Ok((self.offer(&link.env.config), self.pending_path(offer, link, false)?))
    }

    async fn dial(self: Arc<Self>, reply: &[u8], link: &LinkInfo) -> Result<PendingPath> {
        self.pending_path(reply, link, true)
    }
}
