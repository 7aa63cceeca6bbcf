//! What the server keeps for one client, and how it carries out each request. It runs on blocking
//! threads.
//!
//! Requests are carried out one at a time, so two commits of one range cannot pass each other. Only
//! the wait for a sync is left for later.

use std::collections::HashMap;
use std::sync::Arc;

use futures::executor::block_on;
use futures::future::join_all;
use rustix_futex_sync::Mutex;

use super::backing::RangeClaim;
use super::folder::{Folder, OpenedFile};
use super::messages::{PoolReply, PoolRequest, ROWS_PER_PAGE};
use crate::memory::fits;
use crate::runtime::BlockingPool;
use crate::{Access, Engine, Error, ErrorKind, Grant, Region, Result, limits};

static ZEROS: [u8; 64 << 10] = [0; _];

/// What all sessions share.
pub(super) struct Store {
    pub(super) engine: Engine,
    pub(super) folder: Arc<Folder>,
    pub(super) disk: BlockingPool,
    /// The total length of all maps, and their number.
    pub(super) mapped: Mutex<(u64, usize)>,
}

pub(super) struct Session {
    store: Arc<Store>,
    /// The client's address, for the log.
    client: String,
    /// Declared before `pools`, so that a map's range claim is dropped before its pool is.
    maps: HashMap<u64, ServerMap>,
    pools: HashMap<u64, (Arc<OpenedFile>, Option<Grant>)>,
    /// The regions of maps that have ended, oldest first. Clearing one costs less than fresh pages do.
    spare: Vec<Region>,
    listing: std::vec::IntoIter<(String, u64)>,
}

struct ServerMap {
    pool: u64,
    offset: u64,
    grant: Grant,
    region: Region,
    _claim: Option<RangeClaim>,
    _share: MapShare,
}

pub(super) enum Step {
    Done(PoolReply),
    /// The reply must wait until the store with this ticket is durable.
    Sync(Arc<OpenedFile>, u64),
}

/// Counts a map against the server's limits, until it is dropped.
struct MapShare(Arc<Store>, u64);

impl MapShare {
    fn take(store: &Arc<Store>, len: u64) -> Result<Self> {
        let ((bytes, count), limit) =
            (&mut *store.mapped.lock(), store.engine.config().pool_max_mapped);
        let message = if *count == limits::POOL_MAPS {
            format!("the server has its limit of {count} maps")
        } else if !fits(*bytes, len, limit) {
            format!(
                "cannot map {len} bytes: {bytes} of the server's {limit} are mapped (TOWLINE_POOL_MAX_MAPPED)"
            )
        } else {
            (*bytes, *count) = (*bytes + len, *count + 1);
            return Ok(Self(Arc::clone(store), len));
        };
        Err(Error::over_limit(message))
    }
}

impl Drop for MapShare {
    fn drop(&mut self) {
        let (bytes, count) = &mut *self.0.mapped.lock();
        (*bytes, *count) = (*bytes - self.1, *count - 1);
    }
}

fn gone(what: &str) -> Error {
    Error::new(
        ErrorKind::Closed,
        format!("the {what} has been given up, or was lost with an earlier connection"),
    )
}

fn granted(grant: &Grant) -> PoolReply {
    PoolReply { grant: Some(grant.descriptor()), ..PoolReply::default() }
}

/// Frees the maps. All fences begin before any is awaited, so that a frozen client delays them only once.
fn free(maps: impl Iterator<Item = (u64, ServerMap)>) {
    let maps: Vec<_> = maps.collect();
    block_on(join_all(maps.iter().map(|(_, map)| map.region.deregister())));
}

impl Session {
    pub(super) fn new(store: Arc<Store>, client: &str) -> Self {
        let (maps, pools, spare, listing) = Default::default();
        Self { store, client: client.into(), maps, pools, spare, listing }
    }

    pub(super) fn carry_out(&mut self, request: PoolRequest) -> Result<Step> {
        let mut reply = PoolReply::default();
        match request {
            PoolRequest::List { restart } => {
                if restart {
                    self.listing = self.store.folder.list()?.into_iter();
                }
                reply.rows = self.listing.by_ref().take(ROWS_PER_PAGE).collect();
                if reply.rows.is_empty() {
                    self.listing = Default::default();
                }
            }
            PoolRequest::Open { pool, name, access } => {
                reply.len = self.add(pool, &name, |folder| {
                    folder.open_pool(&name, access.allows(Access::Write))
                })?
            }
            PoolRequest::Create { pool, name, len } => {
                reply.len = self.add(pool, &name, |folder| folder.create_pool(&name, len))?
            }
            PoolRequest::Publish { pool } => self.pool(pool)?.publish()?,
            PoolRequest::Contents { pool } => {
                let (opened, contents) = self.pools.get_mut(&pool).ok_or_else(|| gone("pool"))?;
                let file = opened
                    .backing()
                    .file
                    .try_clone()
                    .map_err(|error| Error::io("cannot read the pool", &error))?;
                reply = granted(contents.insert(self.store.engine.grant_file(file)?));
            }
            PoolRequest::Close { pool } => {
                free(self.maps.extract_if(|_, map| map.pool == pool));
                self.pools.remove(&pool);
                self.spare.clear();
            }
            PoolRequest::Map { map, pool, offset, len, access } => {
                reply = self.map(map, pool, (offset, len), access)?
            }
            PoolRequest::Commit { map, ranges } => return self.commit(map, &ranges),
            PoolRequest::WriteOut { map } => self.write_out(map)?,
            PoolRequest::Unmap { map } => self.unmap(map),
        }
        Ok(Step::Done(reply))
    }

    fn pool(&self, id: u64) -> Result<&Arc<OpenedFile>> {
        self.pools.get(&id).map(|(opened, _)| opened).ok_or_else(|| gone("pool"))
    }

    /// Opens a pool under the client's number `id`, and gives the pool's length.
    fn add(
        &mut self,
        id: u64,
        name: &str,
        open: impl FnOnce(&Arc<Folder>) -> Result<OpenedFile>,
    ) -> Result<u64> {
        if self.pools.contains_key(&id) {
            return Err(Error::protocol("a pool's number was used twice"));
        } else if self.pools.len() == limits::OPEN_POOLS {
            let message = format!("a client may have {} pools open", limits::OPEN_POOLS);
            return Err(Error::over_limit(message));
        }
        let named = |error: Error| {
            Error::new(error.kind(), format!("cannot open \"{name}\": {}", error.message()))
        };
        let opened = Arc::new(open(&self.store.folder).map_err(named)?);
        tracing::info!(target: "towline::access", "{} opened the pool {name:?}", self.client);
        Ok(self.pools.entry(id).or_insert((opened, None)).0.len)
    }

    fn map(
        &mut self,
        id: u64,
        pool: u64,
        (offset, len): (u64, u64),
        access: Access,
    ) -> Result<PoolReply> {
        let (opened, writes) = (Arc::clone(self.pool(pool)?), access.allows(Access::Write));
        if self.maps.contains_key(&id) {
            return Err(Error::protocol("a map's number was used twice"));
        } else if !fits(offset, len, opened.len) {
            let message =
                format!("{len} bytes at {offset} do not fit a pool of {} bytes", opened.len);
            return Err(Error::new(ErrorKind::OutOfBounds, message));
        } else if writes && !opened.is_writable() {
            return Err(Error::new(ErrorKind::AccessDenied, "the pool is open only for reading"));
        }
        let _claim = if writes { opened.backing().claim(offset..offset + len)? } else { None };
        let _share = MapShare::take(&self.store, len)?;
        let region = self.load(&opened, offset, len)?;
        let grant = region.grant(.., access)?;
        Ok(granted(
            &self
                .maps
                .entry(id)
                .or_insert(ServerMap { pool, offset, grant, region, _claim, _share })
                .grant,
        ))
    }

    fn load(&mut self, opened: &OpenedFile, offset: u64, len: u64) -> Result<Region> {
        let spare = self.spare.extract_if(.., |region| region.len() == len).next();
        let is_used = spare.is_some();
        let region = spare.map_or_else(|| self.store.engine.alloc(len), Ok)?;
        let stale = opened.backing().load(offset, &region.memory)? * u64::from(is_used);
        for at in (0..stale).step_by(ZEROS.len()) {
            region.copy_in(at, &ZEROS[..ZEROS.len().min((stale - at) as usize)])?;
        }
        Ok(region)
    }

    fn unmap(&mut self, id: u64) {
        let Some(map) = self.maps.remove(&id) else { return };
        if block_on(map.grant.revoke()).is_err() {
            // The fence failed, so the client may still reach the region. It must not be reused for
            // another map.
            return;
        }
        self.spare.push(map.region);
        while self.spare.len() > limits::SPARE_MAPS
            || self.spare.iter().map(Region::len).sum::<u64>() > limits::SPARE_MAP_BYTES
        {
            self.spare.remove(0);
        }
    }

    fn write_out(&self, id: u64) -> Result<()> {
        let (ServerMap { offset, region, .. }, opened) = self.writable(id)?;
        if !opened.backing().store_directly(*offset, &region.memory) {
            self.commit(id, &[(0, region.len())])?;
        }
        Ok(())
    }

    fn writable(&self, id: u64) -> Result<(&ServerMap, &Arc<OpenedFile>)> {
        let map = self.maps.get(&id).ok_or_else(|| gone("map"))?;
        if !map.grant.descriptor().access().allows(Access::Write) {
            return Err(Error::new(ErrorKind::AccessDenied, "the map is only for reading"));
        }
        let opened = self.pool(map.pool)?;
        opened.check().map(|()| (map, opened))
    }

    fn commit(&self, id: u64, ranges: &[(u64, u64)]) -> Result<Step> {
        let (ServerMap { offset, region, .. }, opened) = self.writable(id)?;
        // The ranges must be in order and disjoint, so that a request cannot write more bytes than its
        // map has.
        let mut ends = ranges.iter().scan(0, |end, &(at, len)| {
            Some(fits(at, len, region.len()) && std::mem::replace(end, at + len) <= at)
        });
        if !ends.all(|is_sound| is_sound) {
            return Err(Error::new(
                ErrorKind::OutOfBounds,
                "a range is outside the map, or out of order",
            ));
        }
        match opened.backing().store(*offset, &region.memory, ranges) {
            Ok(ticket) => Ok(Step::Sync(Arc::clone(opened), ticket)),
            Err(error) => {
                tracing::warn!(%error, "a commit has failed");
                Err(opened.failure.get_or_init(|| error).clone())
            }
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        free(self.maps.drain());
    }
}
