//! A pool client's public handles: `Pools`, `Pool` and `PoolMap`. Each method is a request in `calls`.

use std::fmt;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::{StreamExt, TryStreamExt};

use super::calls::Calls;
use super::messages::{MARKER, PoolReply, PoolRequest, RANGES_PER_COMMIT};
use super::names::check_name;
use crate::memory::bounded;
use crate::{
    Access, ConnectOptions, Connection, Descriptor, Engine, Error, ErrorKind, Result, limits,
};

/// How many parts of one long commit are under way at once.
const PARTS: usize = 16;

/// A client of a [`PoolServer`](crate::PoolServer), on a connection of its own. Clones share it.
///
/// It does not reconnect: once the connection is lost, the server has freed its pools and maps, and
/// every call fails. Calls wait for as long as the server's disk takes. All are cancel-safe, though
/// one that is dropped may still be carried out.
///
/// `docs/pools.md` says what holds after each kind of failure.
///
/// ```no_run
/// # use towline::*;
/// # async fn example(engine: Engine, cache: Region) -> Result<()> {
/// let pools = Pools::connect(&engine, "store:7400").await?;
/// let map = pools.open("kv", Access::Write).await?.map(..cache.len(), Access::Write).await?;
/// pools.connection().write(Batch::single(&cache, 0, &map.descriptor(), 0, cache.len())).await?;
/// map.commit_all().await?; // on stable storage
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Pools {
    calls: Arc<Calls>,
    /// Lets one `list` run at a time, since the server keeps only one listing for each client.
    listing: Arc<futures::lock::Mutex<()>>,
}

/// One row of [`Pools::list`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolInfo {
    /// The pool's name. The server chose it, so escape it before printing it.
    pub name: String,
    /// Its size in bytes.
    pub len: u64,
}

/// An open pool. Dropping it and its maps closes it.
pub struct Pool {
    held: Arc<Held>,
    len: u64,
    was_mapped_for_writing: AtomicBool,
    /// Whether the pool is an existing one, or a commit or `write_out` of one of its maps has begun.
    was_stored: Arc<AtomicBool>,
}

/// A range of a pool, in the server's memory. Dropping it unmaps it.
pub struct PoolMap {
    held: Held,
    descriptor: Descriptor,
    _pool: Arc<Held>,
    was_stored: Arc<AtomicBool>,
}

/// A pool or a map that the server keeps for us. Dropping it tells the server to free that.
struct Held {
    calls: Arc<Calls>,
    id: u64,
    give_up: fn(u64) -> PoolRequest,
    is_given_up: AtomicBool,
}

impl Held {
    fn new(calls: &Arc<Calls>, give_up: fn(u64) -> PoolRequest) -> Self {
        Self {
            calls: Arc::clone(calls),
            id: calls.new_id(),
            give_up,
            is_given_up: AtomicBool::new(false),
        }
    }

    async fn give_up(&self) -> Result<()> {
        self.calls
            .ask((self.give_up)(self.id))
            .await
            .map(|_| self.is_given_up.store(true, Ordering::Relaxed))
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if !*self.is_given_up.get_mut() {
            self.calls.tell(&(self.give_up)(self.id));
        }
    }
}

fn grant_in(reply: PoolReply) -> Result<Descriptor> {
    reply.grant.ok_or_else(|| Error::protocol("a reply without its grant"))
}

impl Pools {
    /// Connects to whoever listens at `address`. If that offers no pools, it fails with
    /// [`Unsupported`](ErrorKind::Unsupported).
    pub async fn connect(engine: &Engine, address: impl ToString) -> Result<Self> {
        let connection =
            engine.connect(address, ConnectOptions::new().private_data(MARKER)).await?;
        let calls = Arc::new(Calls::new(engine, connection));
        let unsupported =
            |why| Error::unsupported(why).with_peer(&calls.connection.peer_address().into());
        if let Err(error) = calls.connection.lookup(MARKER).await {
            return Err(if error.kind() == ErrorKind::NotFound {
                unsupported("it offers no pools; `towline serve --pools DIR` does")
            } else {
                error
            });
        }
        match calls.await_greeting().await {
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                Err(unsupported("its pools do not answer at this address"))
            }
            greeted => greeted.map(|()| Self { calls, listing: Arc::default() }),
        }
    }

    /// The connection on which to read and write maps. Its messages belong to the pools, so do not
    /// `send` or `recv` on it.
    pub fn connection(&self) -> &Connection {
        &self.calls.connection
    }

    /// The server's pools, by name.
    pub async fn list(&self) -> Result<Vec<PoolInfo>> {
        let (_turn, mut all) = (self.listing.lock().await, Vec::new());
        loop {
            let rows = self.calls.ask(PoolRequest::List { restart: all.is_empty() }).await?.rows;
            if rows.is_empty() {
                return Ok(all);
            } else if all.len() >= limits::LISTED_POOLS
                || rows.iter().any(|(name, _)| check_name(name).is_err())
            {
                return Err(Error::protocol("a listing beyond the limits"));
            }
            all.extend(rows.into_iter().map(|(name, len)| PoolInfo { name, len }));
        }
    }

    /// Opens the pool of this name. Any number of clients may, for writing too.
    pub async fn open(&self, name: &str, access: Access) -> Result<Pool> {
        self.pool(name, |pool, name| PoolRequest::Open { pool, name, access }).await
    }

    /// Opens a new pool of `len` zeros. Nobody else sees it, and it is lost when it is closed, unless it
    /// has been [published](Pool::publish). If an older pool of this name cannot be replaced now, this
    /// call fails.
    pub async fn create(&self, name: &str, len: u64) -> Result<Pool> {
        self.pool(name, |pool, name| PoolRequest::Create { pool, name, len }).await
    }

    async fn pool(
        &self,
        name: &str,
        request: impl FnOnce(u64, String) -> PoolRequest,
    ) -> Result<Pool> {
        check_name(name)?;
        let held = Arc::new(Held::new(&self.calls, |pool| PoolRequest::Close { pool }));
        let request = request(held.id, name.into());
        let is_new = matches!(request, PoolRequest::Create { .. });
        let len = self.calls.ask(request).await?.len;
        Ok(Pool {
            held,
            len,
            was_mapped_for_writing: false.into(),
            was_stored: Arc::new((!is_new).into()),
        })
    }
}

impl Pool {
    /// Its size in bytes, when it was opened.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Has the server copy `range` to its memory, and grant that.
    ///
    /// A writable map that overlaps another, of any client, fails with
    /// [`AlreadyExists`](ErrorKind::AlreadyExists).
    pub async fn map(&self, range: impl RangeBounds<u64>, access: Access) -> Result<PoolMap> {
        let Range { start, end } = bounded(range, self.len).map_err(|Range { start, end }| {
            Error::new(
                ErrorKind::OutOfBounds,
                format!("cannot map {start}..{end} of a pool of {} bytes", self.len),
            )
        })?;
        let held = Held::new(&self.held.calls, |map| PoolRequest::Unmap { map });
        let request = PoolRequest::Map {
            map: held.id,
            pool: self.held.id,
            offset: start,
            len: end - start,
            access,
        };
        let descriptor = grant_in(held.calls.ask(request).await?)?;
        self.was_mapped_for_writing.fetch_or(access.allows(Access::Write), Ordering::Relaxed);
        let (_pool, was_stored) = (Arc::clone(&self.held), Arc::clone(&self.was_stored));
        Ok(PoolMap { held, descriptor, _pool, was_stored })
    }

    /// A grant for reading the whole pool straight from its file, as [`Engine::grant_file`] makes
    /// them. It takes no map, and lasts until the next call or until the pool is closed.
    pub async fn contents(&self) -> Result<Descriptor> {
        grant_in(self.held.calls.ask(PoolRequest::Contents { pool: self.held.id }).await?)
    }

    /// Gives a pool from [`Pools::create`] its name, in place of any older pool, in one durable step.
    /// It stays open.
    ///
    /// It commits nothing. It fails if the pool was mapped for writing and nothing was committed or
    /// written out, if a commit to it has failed, or while the older pool is open for writing.
    pub async fn publish(&self) -> Result<()> {
        if self.was_mapped_for_writing.load(Ordering::Relaxed)
            && !self.was_stored.load(Ordering::Relaxed)
        {
            return Err(Error::invalid(
                "nothing was committed, so the pool holds only zeros; commit its maps first",
            ));
        }
        self.held.calls.ask(PoolRequest::Publish { pool: self.held.id }).await.map(drop)
    }

    /// Unmaps its maps, and closes it. It commits nothing.
    pub async fn close(&self) -> Result<()> {
        self.held.give_up().await
    }
}

impl PoolMap {
    /// The grant to read or write, on [`Pools::connection`]. Its offsets count from the map's start.
    pub fn descriptor(&self) -> Descriptor {
        self.descriptor
    }

    /// Makes these ranges of the map durable. With `Ok`, the writes to them that had finished before
    /// the call are on stable storage.
    ///
    /// Commits may run side by side, and then share a sync. Once one has failed for the disk's sake,
    /// so does every later one on this [`Pool`].
    pub async fn commit(&self, ranges: impl IntoIterator<Item = Range<u64>>) -> Result<()> {
        let mut merged: Vec<(u64, u64)> = Vec::new();
        for (index, Range { start, end }) in ranges.into_iter().enumerate() {
            let len = self.descriptor.len();
            if start > end || end > len {
                let message =
                    format!("range {index}: cannot commit {start}..{end} of a map of {len} bytes");
                return Err(Error::new(ErrorKind::OutOfBounds, message));
            } else if index == limits::BATCH_BLOCKS {
                return Err(Error::over_limit(format!("a commit holds at most {index} ranges")));
            }
            merged.push((start, end - start));
        }
        self.was_stored.store(true, Ordering::Relaxed);
        merged.sort_unstable();
        merged.dedup_by(|&mut (start, len), (first, total)| {
            (start <= *first + *total)
                .then(|| *total = (*total).max(start + len - *first))
                .is_some()
        });
        let parts = (0..merged.len().max(1)).step_by(RANGES_PER_COMMIT).map(|first| {
            let ranges = merged[first..merged.len().min(first + RANGES_PER_COMMIT)].to_vec();
            self.held.calls.ask(PoolRequest::Commit { map: self.held.id, ranges })
        });
        futures::stream::iter(parts)
            .buffered(PARTS)
            .try_for_each(|_| std::future::ready(Ok(())))
            .await
    }

    /// Commits the whole map.
    pub async fn commit_all(&self) -> Result<()> {
        self.commit(std::iter::once(0..self.descriptor.len())).await
    }

    /// Writes the whole map to its file, and waits for no sync. The bytes are durable once a later
    /// commit to this pool, or its publishing, has succeeded.
    pub async fn write_out(&self) -> Result<()> {
        self.was_stored.store(true, Ordering::Relaxed);
        self.held.calls.ask(PoolRequest::WriteOut { map: self.held.id }).await.map(drop)
    }

    /// Revokes the grant and frees the map. What was not committed is lost.
    pub async fn unmap(&self) -> Result<()> {
        self.held.give_up().await
    }
}

impl fmt::Debug for Pools {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pools").field(self.connection()).finish()
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("len", &self.len).finish()
    }
}

impl fmt::Debug for PoolMap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PoolMap").field(&self.descriptor).finish()
    }
}
