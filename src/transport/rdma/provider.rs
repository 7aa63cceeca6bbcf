//! What the RDMA data path needs of a library such as libibverbs.
//!
//! The path handles keys, rails, failover and fences. It assumes nothing about the order in which work
//! completes, about how a provider knows that bytes are in place, or about how it stops an endpoint.
//!
//! A call that is marked *slow* runs on a blocking thread. No other may wait.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::attempt::{Attempt, PendingSlice};
use super::keys::RegionKeys;
use super::messages::NicInfo;
use crate::error::Result;
use crate::memory::{Memory, Pins};
use crate::protocol::ConnectionShared;
use crate::transport::Poller;

pub(super) trait Provider: Send + Sync {
    /// Every other call names a NIC by its place in this list.
    fn nics(&self) -> &[NicInfo];

    fn is_up(&self, nic: usize) -> bool;

    /// Slow. Gives the NICs access to the memory, until the pins are dropped. The caller must give those
    /// to `memory`, which drops them before its bytes.
    fn register(&self, memory: &Memory) -> Result<(RegionKeys, Box<dyn Pins>)>;

    /// Slow. Makes an endpoint for our own transfers, towards the NIC `peer`.
    fn open(self: Arc<Self>, nic: usize, peer: &NicInfo) -> Result<Box<dyn UnconnectedEndpoint>>;

    /// Slow. Makes the other end of the peer's endpoint at the address `peer`, and gives its own address.
    fn serve(&self, nic: usize, peer: &[u8]) -> Result<(Box<dyn TargetEndpoint>, Vec<u8>)>;

    fn pollers(&self) -> Vec<Box<dyn Poller>>;
}

/// Dropping it is slow.
pub(super) trait UnconnectedEndpoint: Send {
    /// What the peer's `serve` needs.
    fn address(&self) -> Vec<u8>;

    /// Slow. `peer` is the address that `serve` gave, on the peer's NIC `remote_nic`.
    fn connect(
        self: Box<Self>,
        remote_nic: usize,
        peer: &[u8],
        reporter: Arc<Reporter>,
    ) -> Result<Arc<dyn Endpoint>>;
}

/// The connection actor and a poller share it. Its first `pump` tries the rail, and it gets no attempt
/// until it has reported `Works`.
pub(super) trait Endpoint: Send + Sync {
    /// Queues an attempt, ahead of others if it is `urgent`. Once its bytes are in place, or it has been
    /// stopped and nothing of it is running, it goes to `Reporter::finish`.
    fn submit(&self, attempt: Box<Attempt>, urgent: bool);

    /// Posts what is queued, as far as there is room. Completions post the rest.
    fn pump(&self);

    /// A count that grows while the rail works, at least once for every few megabytes.
    fn completed(&self) -> u64;

    /// Shows `stop` every unfinished attempt, and posts no more of those that it picks.
    fn sweep(&self, stop: &mut dyn FnMut(&mut Attempt) -> bool);

    /// Slow. Gives the unfinished attempts. With `Ok` it is a fence: the NIC touches none of our memory
    /// for them any more.
    fn close(&self) -> Result<Vec<Attempt>, Vec<Attempt>>;
}

/// The NIC serves it without us. Dropping it is slow.
pub(super) trait TargetEndpoint: Send {
    /// Slow. If it gives true it is a fence: nothing that the peer posts on it can reach our memory.
    fn close(self: Box<Self>) -> bool;
}

/// What an endpoint tells its connection actor.
pub(super) enum EndpointEvent {
    /// Its rail carries packets of full size, both ways.
    Works,
    /// It posts no more.
    Failed(String),
    /// A slice was stopped half-way, and nothing of it is running.
    Stopped(Box<PendingSlice>),
}

/// What all of a link's endpoints count, on any thread.
pub(super) struct InitiatorShared {
    pub(super) connection: Arc<ConnectionShared>,
    /// Something has completed since the actor last looked.
    pub(super) moved: AtomicBool,
    /// Bytes written and read, since the peer was last told.
    pub(super) unreported: [AtomicU64; 2],
}

/// Takes one endpoint's results, on any thread.
pub(super) struct Reporter {
    pub(super) link: Arc<InitiatorShared>,
    pub(super) tell: Box<dyn Fn(EndpointEvent) + Send + Sync>,
    /// The bytes of its unfinished attempts.
    pub(super) backlog: AtomicU64,
    pub(super) rail_bytes: Arc<AtomicU64>,
}

impl Reporter {
    /// Call it for every completion.
    pub(super) fn moved(&self) {
        self.link.moved.store(true, Ordering::Relaxed);
    }

    /// Call it only once every byte that was posted for the attempt is in place. If that is all of them, the
    /// slice succeeds. Call it inside `wakers::postponed`, with no lock held.
    pub(super) fn finish(&self, attempt: Attempt) {
        let (bytes, writes, connection) =
            (attempt.bytes(), attempt.writes(), &self.link.connection);
        self.backlog.fetch_sub(bytes, Ordering::Relaxed);
        let (pending, outcome) = attempt.end();
        let Some(outcome) = outcome else {
            return (self.tell)(EndpointEvent::Stopped(Box::new(pending)));
        };
        if outcome.is_ok() {
            let total = if writes {
                &connection.meter.bytes_sent
            } else {
                &connection.meter.bytes_received
            };
            let theirs = &self.link.unreported[usize::from(!writes)];
            let (sender, receiver) = if writes { (total, theirs) } else { (theirs, total) };
            // The sender has counted bytes that it first offered to a peer on its host.
            let sender = (!pending.slice.declined).then_some(sender);
            for count in [receiver, &self.rail_bytes].into_iter().chain(sender) {
                count.fetch_add(bytes, Ordering::Relaxed);
            }
        }
        pending.finish(outcome);
    }
}
