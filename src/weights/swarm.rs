//! What a publisher keeps for the readers of one selection, which are called a *swarm*: the selection's
//! checksums, and who shares it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;
use tokio::sync::OnceCell;

use super::limits;
use super::messages::{Checksum, News, checksum};
use super::payload::Placed;
use super::scope::TaskScope;
use super::selection::{Pick, Selection};
use super::version::Version;
use crate::wire::codec;
use crate::{Error, Result};

/// A reader is told of the same sharers again after this long, since it may have dropped one that lagged.
const REMINDER: Duration = Duration::from_secs(1);

/// A version that readers can open.
pub(super) struct ServedVersion {
    pub(super) version: Version,
    /// Its readers are served in this, so ending it withdraws the version.
    pub(super) scope: TaskScope,
    /// It has been found not to match its checksums.
    is_stale: AtomicBool,
    /// When the last reading began that found it to match.
    confirmed_at: tokio::sync::Mutex<Option<Instant>>,
    /// What a selection may cost. Only a reader with many overlapping picks could want more.
    most_parts: u64,
    swarms: Mutex<HashMap<Checksum, Arc<Swarm>>>,
}

pub(super) struct Swarm {
    pub(super) placed: Arc<Placed>,
    pages: Vec<OnceCell<Vec<Checksum>>>,
    sharers: Mutex<Sharers>,
}

#[derive(Default)]
struct Sharers {
    /// Each one's address, and whether that is on loopback.
    all: Vec<(Arc<str>, bool)>,
    joined: u64,
    /// The first chunk that has been reserved for nobody.
    next_chunk: u32,
}

/// A reader that shares. Dropping it takes the reader off the list.
pub(super) struct Member {
    swarm: Arc<Swarm>,
    address: Arc<str>,
    is_on_loopback: bool,
    /// When it was last told of others, and `Sharers::joined` then.
    told_at: (Instant, u64),
}

impl ServedVersion {
    pub(super) fn new(version: Version, scope: TaskScope) -> Arc<Self> {
        let pieces: u64 = version.manifest.entries.iter().map(|entry| entry.pieces().count()).sum();
        let (most_parts, (is_stale, confirmed_at, swarms)) =
            (limits::PIECES.min(4 * pieces + limits::PAGE_PARTS as u64), Default::default());
        Arc::new(Self { version, scope, is_stale, confirmed_at, most_parts, swarms })
    }

    pub(super) fn is_stale(&self) -> bool {
        self.is_stale.load(Ordering::Relaxed)
    }

    /// Checks that it still matches its checksums. Readers that ask at about the same time share one reading.
    pub(super) async fn confirm(&self) -> Result<()> {
        let (asked_at, mut confirmed_at) = (Instant::now(), self.confirmed_at.lock().await);
        if confirmed_at.is_none_or(|at| at <= asked_at) {
            let began = Instant::now();
            self.version
                .confirm(&self.scope)
                .await
                .inspect_err(|_| self.is_stale.store(true, Ordering::Relaxed))?;
            *confirmed_at = Some(began);
        }
        Ok(())
    }

    /// It blocks, since a selection may have millions of parts.
    pub(super) fn swarm_of(&self, picks: Vec<Pick>) -> Result<Arc<Swarm>> {
        let key = checksum(&codec::encode_body(&picks));
        if let Some(swarm) = self.swarms.lock().get(&key) {
            return Ok(Arc::clone(swarm));
        }
        let (entries, storages) = (&self.version.manifest.entries, &self.version.storages);
        let selection = Selection::new(picks, self.most_parts, |_, pick| {
            entries.get(pick.id as usize).filter(|entry| entry.id == pick.id)
        })?;
        let storages = selection.picks().map(|pick| storages[pick.id as usize].clone()).collect();
        let pages = vec![OnceCell::new(); selection.parts().div_ceil(limits::PAGE_PARTS)];
        let swarm = Swarm {
            placed: Arc::new(Placed { selection, storages }),
            pages,
            sharers: Mutex::default(),
        };
        let mut swarms = self.swarms.lock();
        if swarms.len() >= limits::KEPT_SELECTIONS {
            swarms.retain(|_, swarm| Arc::strong_count(swarm) > 1);
        }
        Ok(Arc::clone(swarms.entry(key).or_insert_with(|| Arc::new(swarm))))
    }
}

impl Swarm {
    pub(super) async fn checksums(
        &self,
        served: &Arc<ServedVersion>,
        page: usize,
    ) -> Result<&[Checksum]> {
        let cell =
            self.pages.get(page).ok_or_else(|| Error::protocol("a page that does not exist"))?;
        let (first, placed, own) =
            (page * limits::PAGE_PARTS, Arc::clone(&self.placed), Arc::clone(served));
        let count = limits::PAGE_PARTS.min(placed.selection.parts() - first);
        let compute = || {
            served.scope.map(count, move |nth, scratch| {
                own.version.checksum_of(&placed.selection.part(first + nth), scratch)
            })
        };
        cell.get_or_try_init(compute).await.map(Vec::as_slice)
    }

    pub(super) fn join(self: &Arc<Self>, address: Arc<str>, is_on_loopback: bool) -> Member {
        let mut sharers = self.sharers.lock();
        sharers.all.push((Arc::clone(&address), is_on_loopback));
        sharers.joined += 1;
        Member { swarm: Arc::clone(self), address, is_on_loopback, told_at: (Instant::now(), 0) }
    }
}

impl Member {
    /// Reserves up to `count` chunks. Each is reserved once, so that the publisher's link carries the whole
    /// selection before it carries any chunk twice.
    pub(super) fn news(&mut self, count: u32) -> News {
        let mut sharers = self.swarm.sharers.lock();
        let (first, count) = (sharers.next_chunk, count.min(limits::NEWS as u32));
        sharers.next_chunk = self.swarm.placed.selection.chunks().min(first + count);
        let mut news = News { chunks: (first..sharers.next_chunk).collect(), sharers: Vec::new() };
        let Sharers { all, joined, .. } = &*sharers;
        let fits_in_one_reply = all.len() <= limits::NEIGHBOURS + 1;
        if !fits_in_one_reply || self.told_at.1 != *joined || self.told_at.0.elapsed() > REMINDER {
            self.told_at = (Instant::now(), *joined);
            let can_reach = |(address, is_on_loopback): &&(Arc<str>, bool)| {
                !Arc::ptr_eq(address, &self.address) && (self.is_on_loopback || !is_on_loopback)
            };
            let some = fastrand::choose_multiple(all.iter().filter(can_reach), limits::NEIGHBOURS);
            news.sharers = some.into_iter().map(|(address, _)| address.to_string()).collect();
        }
        news
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let mut sharers = self.swarm.sharers.lock();
        sharers.all.retain(|(address, _)| !Arc::ptr_eq(address, &self.address));
        if sharers.all.is_empty() {
            sharers.next_chunk = 0;
        }
    }
}
