//! `FlagcxP2pConn`: transfers, their ids and notifications.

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

/// A run of `MakeDesc` calls with no transfer between them shares one look at the peer, for this long.
const FRESH_FOR: Duration = Duration::from_millis(10);

/// A local block. Without a region's id, the region is found by address.
#[derive(Clone, Copy)]
pub(crate) struct Local {
    pub(crate) region: Option<u64>,
    pub(crate) address: u64,
    pub(crate) len: u64,
}

impl Local {
    /// `None` for an empty block, whose address is not looked at.
    fn find(self, table: &Table) -> Result<Option<(&Region, u64)>> {
        let (entry, offset) = match self.region.map(|id| table.get(id)).transpose()? {
            _ if self.len == 0 => return Ok(None),
            Some(entry) => (entry, offset_in(&entry.descriptor, self.address, self.len)?),
            None => table.holding(self.address, self.len)?,
        };
        Ok(Some((&entry.region, offset)))
    }
}

#[derive(Default)]
struct Ledger {
    /// Unfinished reads and writes.
    moving: BTreeSet<u64>,
    failures: Failures,
}

pub(crate) struct Conn {
    pub(crate) node: Arc<Node>,
    peer: Peer,
    /// It is from `GetConn`, and lasts as long as its engine.
    pub(crate) is_cached: bool,
    ledger: Arc<Mutex<Ledger>>,
    refreshed_at: Mutex<Option<Instant>>,
}

impl Conn {
    pub(crate) fn new(node: &Arc<Node>, connection: Connection, is_cached: bool) -> Arc<Self> {
        let (node, peer, (ledger, refreshed_at)) =
            (Arc::clone(node), Peer::new(&node.engine, connection), Default::default());
        Arc::new(Self { node, peer, is_cached, ledger, refreshed_at })
    }

    pub(crate) fn connection(&self) -> &Connection {
        &self.peer.connection
    }

    /// The block that IPC info names. The engine opens the handle by itself, under the region's grant,
    /// which is in `desc` or else is looked up.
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
            // Every region can be read, and its one grant has all the rights that there are.
            self.peer.grant(address, len, Direction::Read).await
        });
        Desc::new(&grant?, address, len)
    }

    fn batch<'a>(&self, blocks: impl ExactSizeIterator<Item = (Local, &'a Desc)>) -> Result<Batch> {
        *self.refreshed_at.lock() = None;
        let (table, mut batch) = (self.node.registry.table(), Batch::with_capacity(blocks.len()));
        let mut add = |local: Local, desc: &Desc| {
            let Some((region, here)) = local.find(&table)? else { return Ok(()) };
            let grant = desc.grant()?;
            batch.push(
                region,
                here,
                &grant,
                offset_in(&grant, desc.address, local.len)?,
                local.len,
            );
            Ok(())
        };
        for (index, (local, desc)) in blocks.enumerate() {
            add(local, desc).map_err(|error| in_block(index, &error))?;
        }
        Ok(batch)
    }

    fn message(&self, locals: impl Iterator<Item = Local>) -> Result<Blocks> {
        let (table, mut blocks) = (self.node.registry.table(), Blocks::new());
        for (index, local) in locals.enumerate() {
            let found = local.find(&table).map_err(|error| in_block(index, &error))?;
            found.inspect(|&(region, offset)| blocks.push(region, offset, local.len));
        }
        Ok(blocks)
    }

    fn issue(&self, is_one_sided: bool, start: impl FnOnce() -> Transfer) -> u64 {
        block_on(self.node.tickets.issue(|id| {
            self.ledger.lock().moving.extend(is_one_sided.then_some(id));
            let (transfer, ledger) = (start(), Arc::clone(&self.ledger));
            async move {
                let outcome = transfer.await.map(drop);
                if let Err(error) = &outcome {
                    tracing::warn!("transfer {id} failed: {error}");
                    ledger.lock().failures.happened(id, error.clone());
                }
                ledger.lock().moving.remove(&id);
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
        match self.node.tickets.status(id) {
            Status::Running => return false,
            Status::Ended(Err(error)) => self.ledger.lock().failures.seen(id, error),
            Status::Ended(Ok(())) | Status::Unknown => {}
        }
        true
    }

    /// A caller that learns of a failure here needs no notification to fail.
    pub(crate) fn outcome(&self, id: u64) -> Status {
        let status = self.node.tickets.status(id);
        if let Status::Ended(Err(_)) = status {
            self.ledger.lock().failures.told(id);
        }
        status
    }

    pub(crate) fn notify(&self, message: &Message) -> Result<()> {
        self.ledger.lock().failures.tell_own()?;
        // It may be about any transfer, and must neither overtake one nor hide its failure.
        let moving = self.ledger.lock().moving.clone();
        moving.into_iter().for_each(|id| drop(block_on(self.node.tickets.ended(id))));
        self.ledger.lock().failures.tell_any()?;
        self.connection().notify(message).wait()?;
        if self.connection().peer_id().is_some_and(notifs::is_of_this_process) {
            // A peer confirms just before it queues, and within a process callers look at once.
            let _ = block_on(self.connection().probe());
        }
        Ok(())
    }
}

pub(crate) fn unknown_transfer(id: u64) -> Error {
    Error::new(ErrorKind::NotFound, format!("transfer {id} was never started, or is too old"))
}
