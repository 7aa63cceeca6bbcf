//! The part of a transport that belongs to an engine, and its steps in a link's handshake.
//!
//! ```text
//! dialler                                  listener
//!   offer()      ── Hello ───▶               accept(offer)    for each transport that both have
//!   dial(reply)  ◀── Welcome ──                               best first, as far as slices would reach
//!                ── Chosen ──▶
//!   both ends await each chosen `PendingPath`, and their connection actors call its `OpenPath`
//! ```
//!
//! Offers and replies are bytes that only the transport understands. They come from the peer, so it must
//! check them.

use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use async_trait::async_trait;
use futures::future::BoxFuture;
use tokio::sync::Semaphore;

use super::path::{DataPath, PathContext};
use crate::config::Config;
use crate::error::Result;
use crate::memory::{Grants, Memory, Staging};
use crate::net::tls::{KeyHash, Tls};
use crate::net::{Joining, Joins, Warnings};
use crate::runtime::{BlockingPool, Workers};

/// Any thread may call it.
#[async_trait]
pub(crate) trait Backend: Send + Sync {
    fn coverage(&self) -> Coverage {
        Coverage::Everything
    }

    /// Memory that this transport moves faster than private memory, if it has any.
    fn allocate(&self, _len: u64) -> Option<Memory> {
        None
    }

    /// Readies a new region. It may block. After an error its paths must decline that region's slices.
    fn register(&self, _memory: &mut Memory) -> Result<()> {
        Ok(())
    }

    /// Each gets a CQ-poller actor.
    fn pollers(&self) -> Vec<Box<dyn Poller>> {
        Vec::new()
    }

    fn offer(&self, config: &Config) -> Vec<u8>;

    /// The listener's step, which gives its reply. Unless the error is `Protocol`, the link goes on
    /// without this transport.
    async fn accept(
        self: Arc<Self>,
        offer: &[u8],
        link: &LinkInfo,
        listener: &ListenerInfo,
    ) -> Result<(Vec<u8>, PendingPath)>;

    /// The dialler's step, which may try whether the peer can be reached. Errors are as for `accept`.
    async fn dial(self: Arc<Self>, reply: &[u8], link: &LinkInfo) -> Result<PendingPath>;
}

/// Which slices a transport's data paths move themselves.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Coverage {
    Everything,
    /// It can move everything, but a NIC moves some device memory faster.
    AllButSlowly,
    /// It declines what its NICs cannot reach.
    Registered,
}

impl Coverage {
    /// Whether any slice would get to a path of this kind, behind paths of those.
    pub(crate) fn is_reached_behind(self, earlier: &[Self]) -> bool {
        earlier.iter().all(|earlier| match earlier {
            Self::Everything => false,
            Self::AllButSlowly => self == Self::Registered,
            Self::Registered => true,
        })
    }
}

/// Makes the transport's own sockets, if it has any. It is dropped unpolled if the path is not chosen.
pub(crate) type PendingPath = BoxFuture<'static, Result<OpenPath>>;

/// Makes the path, on its connection actor's thread.
pub(crate) type OpenPath = Box<dyn FnOnce(PathContext) -> Box<dyn DataPath> + Send>;

/// What an engine's actors and its data paths share.
pub(crate) struct Environment {
    pub(crate) config: Config,
    pub(crate) grants: Arc<Grants>,
    pub(crate) tls: Tls,
    pub(crate) warnings: Warnings,
    pub(crate) joins: Arc<Joins>,
    pub(crate) staging: Arc<Staging>,
    pub(crate) workers: Workers,
    /// A permit for each lane that a busy link may add.
    pub(crate) added_lanes: Arc<Semaphore>,
    /// That of the accept thread, which runs handshakes.
    pub(crate) runtime: tokio::runtime::Handle,
    /// For calls that may wait for a name server, a disk or a device.
    pub(crate) blocking: BlockingPool,
}

/// What the control stream's handshake has found out.
#[derive(Clone)]
pub(crate) struct LinkInfo {
    pub(crate) env: Arc<Environment>,

    pub(crate) id: u128,
    /// What further sockets prove in order to join this link.
    pub(crate) token: u128,
    pub(crate) listener_key: KeyHash,
    /// The two ends of the control stream.
    pub(crate) local: SocketAddr,
    pub(crate) remote: SocketAddr,
}

pub(crate) struct ListenerInfo {
    pub(crate) bound: IpAddr,
    /// The sockets that have proved the link's token. Only one chosen path may read this.
    pub(crate) joins: flume::Receiver<Joining>,
}

/// Completion queues that one thread polls. Handling a completion ends slices, and posts waiting work.
#[async_trait]
pub(crate) trait Poller: Send {
    fn name(&self) -> String;

    /// Handles some completions without waiting. False if there were none.
    fn poll(&mut self) -> bool;

    /// Makes the next completion end `sleep`.
    fn arm(&mut self) -> io::Result<()>;

    async fn sleep(&mut self) -> io::Result<()>;

    /// Handles the device's own events, and ends if the device fails.
    fn watch_device(&self) -> BoxFuture<'static, io::Result<Infallible>>;

    /// Takes the device out of use.
    fn fail(&self, error: &io::Error);
}
