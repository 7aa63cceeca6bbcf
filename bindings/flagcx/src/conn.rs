//! `FlagcxP2pConn`: transfers, their ids and notifications. Several threads may use one connection at
//! once.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::executor::block_on;
use rustix_futex_sync::Mutex;
use towline::{Batch, Blocks, Connection, Error, ErrorKind, Region, Result, Transfer};
use towline_bindings::{Direction, Node, Peer, Request, Status, Stop, Table, in_block};

use crate::desc::{Desc, offset_in};
use crate::failures::Failures;
use crate::ipc::IpcInfo;
use crate::notifs::{self, Message};

/// `MakeDesc` asks the peer whether cached grants still hold. Further calls reuse the answer for this
/// long, unless a transfer starts in between.
const FRESH_FOR: Duration = Duration::from_millis(10);

/// A local block. Without a region's id, the region is found by address.
#[derive(Clone, Copy)]
pub(crate) struct Local {
    pub(crate) region: Option<u64>,
    pub(crate) address: u64,
    pub(crate) len: u64,
}

impl Local {
    /// Gives `take` the region, offset and length of each piece. A block that lies across adjacent regions has
    /// several. An empty block has none, and its address is ignored.
    fn each_piece(self, table: &Table, mut take: impl FnMut(&Region, u64, u64)) -> Result<()> {
        let Self { region, address, len } = self;
        let whole = match region.map(|id| table.get(id)).transpose()? {
            _ if len == 0 => return Ok(()),
            Some(entry) => Some((entry, offset_in(&entry.descriptor, address, len)?)),
            None => table.holding(address, len).ok(),
        };
        match whole {
            Some((entry, offset)) => take(&entry.region, offset, len),
            None => table.pieces(address, len)?.into_iter().for_each(|it| take(it.0, it.1, it.2)),
        }
        Ok(())
    }
}

#[derive(Default)]
struct Transfers {
    /// The ids of unfinished reads and writes.
    running: BTreeSet<u64>,
    failures: Failures,
}

pub(crate) struct Conn {
    pub(crate) node: Arc<Node>,
    peer: Peer,
    /// Whether the connection is from `GetConn`, and so lasts as long as its engine.
    pub(crate) is_cached: bool,
    transfers: Arc<Mutex<Transfers>>,
    refreshed_at: Mutex<Option<Instant>>,
}

impl Conn {
    pub(crate) fn new(node: &Arc<Node>, connection: Connection, is_cached: bool) -> Arc<Self> {
        let (node, peer, (transfers, refreshed_at)) =
            (Arc::clone(node), Peer::new(&node.engine, connection), Default::default());
        Arc::new(Self { node, peer, is_cached, transfers, refreshed_at })
    }

    pub(crate) fn connection(&self) -> &Connection {
        &self.peer.connection
    }

    /// A descriptor for the block that IPC info names. The engine opens the IPC handle by itself, so all
    /// it needs is the region's grant. That is taken from `desc`, or else looked up.
    pub(crate) fn desc_of(&self, info: &IpcInfo, len: u64, desc: Option<&Desc>) -> Result<Desc> {
        let address = info.address(len)?;
        let given = desc.and_then(|desc| desc.grant().ok()).filter(|grant| info.is_of(grant));
        match given.map_or_else(|| self.make_desc(address, len)?.grant(), Ok)? {
            grant if info.is_of(&grant) => Desc::new(&grant, address, len),
            _ => Err(Error::new(ErrorKind::Revoked, "the IPC info is stale, or from another peer")),
        }
    }

    pub(crate) fn make_desc(&self, address: u64, len: u64) -> Result<Desc> {
        let grant = block_on(async {
            if self.refreshed_at.lock().is_none_or(|at| at.elapsed() > FRESH_FOR) {
                self.peer.refresh().await?;
                *self.refreshed_at.lock() = Some(Instant::now());
            }
            // Every region can be read, and has only one grant. So this finds the grant for writing too.
            self.peer.grant(address, len, Direction::Read).await
        });
        Desc::new(&grant?, address, len)
    }

    fn batch<'a>(&self, blocks: impl ExactSizeIterator<Item = (Local, &'a Desc)>) -> Result<Batch> {
        *self.refreshed_at.lock() = None;
        let (table, mut batch) = (self.node.registry.table(), Batch::with_capacity(blocks.len()));
        let mut add = |local: Local, desc: &Desc| {
            if local.len == 0 {
                return local.each_piece(&table, |_, _, _| {});
            }
            let grant = desc.grant()?;
            let mut there = offset_in(&grant, desc.address, local.len)?;
            local.each_piece(&table, |region, here, len| {
                batch.push(region, here, &grant, there, len);
                there += len;
            })
        };
        for (index, (local, desc)) in blocks.enumerate() {
            add(local, desc).map_err(|error| in_block(index, &error))?;
        }
        Ok(batch)
    }

    fn message(&self, locals: impl Iterator<Item = Local>) -> Result<Blocks> {
        let (table, mut blocks) = (self.node.registry.table(), Blocks::new());
        for (index, local) in locals.enumerate() {
            let push = |region: &Region, offset, len| blocks.push(region, offset, len);
            local.each_piece(&table, push).map_err(|error| in_block(index, &error))?;
        }
        Ok(blocks)
    }

    fn issue(&self, is_one_sided: bool, start: impl FnOnce() -> Transfer) -> u64 {
        block_on(self.node.ids.issue(|id| {
            self.transfers.lock().running.extend(is_one_sided.then_some(id));
            let (transfer, transfers) = (start(), Arc::clone(&self.transfers));
            async move {
                let outcome = transfer.await.map(drop);
                if let Err(error) = &outcome {
                    tracing::warn!("transfer {id} failed: {error}");
                    transfers.lock().failures.happened(id, error.clone());
                }
                transfers.lock().running.remove(&id);
                outcome
            }
        }))
    }

    pub(crate) fn start<'a>(
        &self,
        direction: Direction,
        blocks: impl ExactSizeIterator<Item = (Local, &'a Desc)>,
    ) -> Result<u64> {
        let batch = self.batch(blocks)?;
        Ok(self.issue(true, || direction.start(self.connection(), batch)))
    }

    pub(crate) fn write_and_wait<'a>(
        &self,
        blocks: impl ExactSizeIterator<Item = (Local, &'a Desc)>,
    ) -> Result<()> {
        self.connection().write(self.batch(blocks)?).wait().map(drop)
    }

    pub(crate) fn write_by_address(
        &self,
        local: &[u64],
        remote: &[u64],
        lengths: &[u64],
    ) -> Result<()> {
        *self.refreshed_at.lock() = None;
        let request = Request {
            direction: Direction::Write,
            local,
            remote,
            lengths,
            notice: None,
            deadline: None,
        };
        if request.bytes() == 0 {
            return Ok(());
        }
        let never = Stop::default();
        let mut transfer = pin!(self.peer.transfer(&self.node.registry, &request, &never));
        towline::wait_for(&mut transfer, Duration::MAX).expect("there is no limit")
    }

    pub(crate) fn send(&self, locals: impl Iterator<Item = Local>) -> Result<u64> {
        let message = self.message(locals)?;
        Ok(self.issue(false, || self.connection().send(message)))
    }

    pub(crate) fn receive(&self, local: Local) -> Result<()> {
        self.connection().recv(self.message([local].into_iter())?).wait().map(drop)
    }

    pub(crate) fn has_ended(&self, id: u64) -> bool {
        match self.node.ids.status(id) {
            Status::Running => return false,
            Status::Ended(Err(error)) => self.transfers.lock().failures.seen(id, error),
            Status::Ended(Ok(())) | Status::Unknown => {}
        }
        true
    }

    /// The status of a transfer. A failure that is reported here no longer has to fail a notification.
    pub(crate) fn outcome(&self, id: u64) -> Status {
        let status = self.node.ids.status(id);
        if let Status::Ended(Err(_)) = status {
            self.transfers.lock().failures.reported(id);
        }
        status
    }

    pub(crate) fn notify(&self, message: &Message) -> Result<()> {
        self.transfers.lock().failures.report_own()?;
        // The notification may be about any transfer. So wait for all of them, and fail if one has
        // failed.
        let running = self.transfers.lock().running.clone();
        running.into_iter().for_each(|id| drop(block_on(self.node.ids.ended(id))));
        self.transfers.lock().failures.report_any()?;
        self.connection().notify(message).wait()?;
        if self.connection().peer_id().is_some_and(notifs::is_of_this_process) {
            // A peer confirms a notification just before it queues it, and callers in one process look
            // for it at once. One more round trip makes sure that it is queued.
            let _ = block_on(self.connection().probe());
        }
        Ok(())
    }
}

pub(crate) fn unknown_transfer(id: u64) -> Error {
    Error::new(ErrorKind::NotFound, format!("transfer {id} was never started, or is too old"))
}
