//! Transfers to a peer's virtual addresses.
//!
//! A cache turns addresses into grants. It goes stale when the peer registers its memory anew, or
//! restarts. All threads that use a `Peer` share the cache.
//!
//! A long transfer first asks the peer whether the cache still holds, and is never tried again. If a
//! deregistration cut it short, a retry could go on into whatever is registered there next.
//!
//! A short transfer is a single slice, which the peer accepts or refuses whole, so it skips the question.
//! It is tried again only if the peer says that the grant was gone before any of it arrived.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::{self, FutureExt};
use rustix_futex_sync::{Mutex, RwLock};
use towline::{Access, Batch, Connection, Descriptor, Engine, Error, ErrorKind, Region, Result};

use crate::ranges::Ranges;
use crate::{Entry, Registry, Stop, in_block, invalid};

/// The longest short transfer. Up to this length, an extra round trip would be noticeable.
const SHORT_BYTES: u64 = 1 << 20;
/// The most blocks of one slice.
const SHORT_BLOCKS: usize = 4096;
/// A refusal that takes longer than this is not retried, since the registration may have ended during the
/// call.
const RETRY_WINDOW: Duration = Duration::from_secs(2);
/// Each round of lookups is this many times larger than the last, up to `MOST_LOOKUPS`.
const ROUND_GROWTH: usize = 8;
const MOST_LOOKUPS: usize = 1 << 15;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

impl Direction {
    pub fn start(self, connection: &Connection, batch: Batch) -> towline::Transfer {
        match self {
            Self::Read => connection.read(batch),
            Self::Write => connection.write(batch),
        }
    }

    fn access(self) -> Access {
        match self {
            Self::Read => Access::Read,
            Self::Write => Access::Write,
        }
    }
}

/// Blocks as three lists of numbers. The addresses of an empty block are not looked at.
pub struct Request<List> {
    pub direction: Direction,
    pub local: List,
    pub remote: List,
    pub lengths: List,
    pub notice: Option<Vec<u8>>,
    pub deadline: Option<Instant>,
}

impl<List: AsRef<[u64]>> Request<List> {
    pub fn bytes(&self) -> u64 {
        self.lengths.as_ref().iter().fold(0, |sum, &len| sum.saturating_add(len))
    }

    pub fn check(&self) -> Result<()> {
        let [local, remote, lengths] =
            [&self.local, &self.remote, &self.lengths].map(|list| list.as_ref().len());
        if local == lengths && remote == lengths {
            return Ok(());
        }
        Err(invalid(format!("{local} local and {remote} remote addresses for {lengths} lengths")))
    }

    fn remote_block(&self, index: usize) -> (u64, u64) {
        (self.remote.as_ref()[index], self.lengths.as_ref()[index])
    }
}

/// Grants that were all looked up after the peer had given this revision.
#[derive(Default)]
struct GrantCache {
    revision: Option<u64>,
    /// The grants for reading, and those for writing.
    grants: [RwLock<Ranges<Descriptor>>; 2],
}

fn find(grants: &Ranges<Descriptor>, (address, len): (u64, u64)) -> Option<&Descriptor> {
    grants.holding(address, len).next()
}

/// Adds a block that lies across adjacent registrations, at either end. `None` if a grant is not known.
#[cold]
fn push_pieces(
    batch: &mut Batch,
    local: Vec<(&Region, u64, u64)>,
    grants: &Ranges<Descriptor>,
    mut remote: u64,
) -> Option<()> {
    for (region, mut here, len) in local {
        for (grant, there, len) in grants.pieces(remote, len).ok()? {
            batch.push(region, here, grant, there, len);
            (here, remote) = (here + len, remote + len);
        }
    }
    Some(())
}

impl GrantCache {
    fn grants(&self, direction: Direction) -> &RwLock<Ranges<Descriptor>> {
        &self.grants[direction as usize]
    }

    /// Turns a request into a batch. `None` if a remote block is in no known grant.
    fn batch(
        &self,
        registry: &Registry,
        request: &Request<impl AsRef<[u64]>>,
    ) -> Result<Option<Batch>> {
        let (table, grants) = (registry.table(), self.grants(request.direction).read());
        let lengths = request.lengths.as_ref();
        let mut batch = Batch::with_capacity(lengths.len());
        let (mut last_entry, mut last_grant) = (None::<&Entry>, None::<&Descriptor>);
        let blocks = request.local.as_ref().iter().zip(request.remote.as_ref()).zip(lengths);
        for (index, ((&local, &remote), &len)) in
            blocks.enumerate().filter(|(_, (_, len))| **len > 0)
        {
            let here =
                last_entry.and_then(|last| Some((last, last.descriptor.offset_of(local, len)?)));
            let same = last_grant.filter(|last| last.offset_of(remote, len).is_some());
            let (here, grant) = (
                here.or_else(|| table.holding(local, len).ok()),
                same.or_else(|| find(&grants, (remote, len))),
            );
            if let (Some((entry, here)), Some(grant)) = (here, grant) {
                (last_entry, last_grant) = (Some(entry), Some(grant));
                batch.push(&entry.region, here, grant, remote - grant.address(), len);
                continue;
            }
            let pieces = table.pieces(local, len).map_err(|error| in_block(index, &error))?;
            if push_pieces(&mut batch, pieces, &grants, remote).is_none() {
                return Ok(None);
            }
        }
        Ok(Some(match &request.notice {
            Some(notice) => batch.notify(notice),
            None => batch,
        }))
    }
}

pub struct Peer {
    pub connection: Connection,
    known: Mutex<Arc<GrantCache>>,
    /// The most bytes that count as a short transfer, which must fit in one slice.
    short_bytes: u64,
}

impl Peer {
    pub fn new(engine: &Engine, connection: Connection) -> Self {
        let short_bytes = SHORT_BYTES.min(engine.config().tcp_slice_size);
        Self { connection, known: Mutex::default(), short_bytes }
    }

    fn known(&self) -> Arc<GrantCache> {
        Arc::clone(&self.known.lock())
    }

    /// Asks for the peer's revision, and empties the cache if that has changed.
    pub async fn refresh(&self) -> Result<()> {
        let revision = Some(self.connection.revision().await?);
        let mut known = self.known.lock();
        if known.revision != revision {
            *known = Arc::new(GrantCache { revision, ..GrantCache::default() });
        }
        Ok(())
    }

    /// A grant that holds the block, as of the last `refresh` or later.
    pub async fn grant(&self, address: u64, len: u64, direction: Direction) -> Result<Descriptor> {
        let known = self.known();
        let found = find(&known.grants(direction).read(), (address, len)).copied();
        match found {
            Some(grant) => Ok(grant),
            None => self.look_up(&known, (address, len), direction).await,
        }
    }

    async fn look_up(
        &self,
        known: &GrantCache,
        (address, len): (u64, u64),
        direction: Direction,
    ) -> Result<Descriptor> {
        let grant = self.connection.lookup_address(address, len, direction.access()).await?;
        if grant.offset_of(address, len).is_none() {
            return Err(Error::new(
                ErrorKind::Protocol,
                "the peer named a grant that does not fit",
            ));
        }
        known.grants(direction).write().insert(grant.address(), grant.len(), grant);
        Ok(grant)
    }

    /// Looks up the grant that holds a block, or else those that hold its pieces.
    async fn look_up_block(
        &self,
        known: &GrantCache,
        (address, len): (u64, u64),
        direction: Direction,
    ) -> Result<()> {
        let not_whole = match self.look_up(known, (address, len), direction).await {
            Err(error) if error.kind() == ErrorKind::NotFound => error,
            found => return found.map(drop),
        };
        let gap = || known.grants(direction).read().pieces(address, len).err();
        while let Some(gap) = gap() {
            match self.look_up(known, (gap, 1), direction).await {
                Err(error) if error.kind() == ErrorKind::NotFound => return Err(not_whole),
                found => found?,
            };
        }
        Ok(())
    }

    /// Looks up a growing sample of the blocks that are still unknown, so that both the round trips and
    /// the lookups stay few, whatever the peer's table holds.
    async fn resolve(
        &self,
        known: &GrantCache,
        registry: &Registry,
        request: &Request<impl AsRef<[u64]>>,
    ) -> Result<Batch> {
        if let Some(batch) = known.batch(registry, request)? {
            return Ok(batch);
        }
        let mut unknown: Vec<usize> = (0..request.lengths.as_ref().len()).collect();
        let mut lookups = 1;
        loop {
            {
                let grants = known.grants(request.direction).read();
                unknown.retain(|&index| {
                    let block = request.remote_block(index);
                    find(&grants, block).is_none() && grants.pieces(block.0, block.1).is_err()
                });
            }
            if unknown.is_empty() {
                break;
            }
            let mut round = Vec::new();
            for &index in unknown.iter().step_by(unknown.len().div_ceil(lookups)) {
                let found =
                    self.look_up_block(known, request.remote_block(index), request.direction);
                round.push(found.map(move |found| match found {
                    Err(error) if error.kind() == ErrorKind::NotFound => {
                        Err(in_block(index, &error))
                    }
                    other => other,
                }));
            }
            future::try_join_all(round).await?;
            lookups = (lookups * ROUND_GROWTH).min(MOST_LOOKUPS);
        }
        Ok(known.batch(registry, request)?.expect("a known range is never forgotten"))
    }

    async fn resolve_afresh(
        &self,
        registry: &Registry,
        request: &Request<impl AsRef<[u64]>>,
    ) -> Result<Batch> {
        let before = self.known();
        // Build the batch from the cache while the peer is being asked whether the cache still holds.
        let guess = future::lazy(|_| before.batch(registry, request));
        let ((), guess) = future::try_join(self.refresh(), guess).await?;
        let known = self.known();
        match guess.filter(|_| Arc::ptr_eq(&before, &known)) {
            Some(batch) => Ok(batch),
            None => self.resolve(&known, registry, request).await,
        }
    }

    /// Moves the blocks. Once the future has ended, for whatever reason, nothing touches the local
    /// blocks. So to give up, cancel `stop` and go on polling.
    pub async fn transfer(
        &self,
        registry: &Registry,
        request: &Request<impl AsRef<[u64]>>,
        stop: &Stop,
    ) -> Result<()> {
        request.check()?;
        let attempt = async |batch| {
            let mut transfer = request.direction.start(&self.connection, batch);
            if let Some(deadline) = request.deadline {
                transfer = transfer.deadline(deadline);
            }
            if stop.unless_cancelled(&mut transfer).await.is_err() {
                transfer.cancel();
            }
            transfer.await.map(drop)
        };
        if request.lengths.as_ref().len() <= SHORT_BLOCKS && request.bytes() <= self.short_bytes {
            // A call that needs a lookup is never tried twice. The lookup shows that the grant was alive
            // during the call.
            if let Some(batch) = self.known().batch(registry, request)? {
                let (sent_at, outcome) = (Instant::now(), attempt(batch).await);
                match &outcome {
                    Err(error) if error.kind() == ErrorKind::PeerRestarted => {}
                    Err(error)
                        if error.was_stale_on_arrival() && sent_at.elapsed() < RETRY_WINDOW => {}
                    Err(error) if error.kind() == ErrorKind::Revoked => {
                        *self.known.lock() = Arc::default();
                        return outcome;
                    }
                    _ => return outcome,
                }
            }
        }
        attempt(stop.unless_cancelled(self.resolve_afresh(registry, request)).await?).await
    }
}
