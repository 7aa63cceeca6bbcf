//! The engine's links by peer, from the middle of their handshakes until they end. Handshake tasks and
//! connection actors share it, under one lock. It has two jobs:
//!
//! - It finds the links that a new link supersedes, so that none of their bytes lands after it starts.
//! - It keeps two engines that dial each other to one link. The engine with the lower id decides: the
//!   first link that it registers stands, whichever end dialled it, and the second session shares it.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use rustix_futex_sync::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::handle::ConnectionHandle;
use crate::error::{Error, Result};
use crate::id::EngineId;
use crate::wire::Share;

pub(super) struct LinkRegistry {
    engine: EngineId,
    state: Mutex<LinkTable>,
    changed: Notify,
}

#[derive(Default)]
struct LinkTable {
    links: HashMap<EngineId, Vec<Arc<LinkRecord>>>,

    /// The ids of incoming sockets whose handshakes may still make them links.
    undecided: HashSet<u128>,
}

pub(super) struct LinkRecord {
    /// The listener chooses it at random.
    id: u128,
    peer: EngineId,
    share: Share,
    /// The dialler's session number, if we accepted the link.
    session: Option<u64>,
    /// If we dialled the link: the number of the peer's session that has come to share it.
    sharer: OnceLock<u64>,

    handle: OnceLock<Weak<ConnectionHandle>>,
    superseded: AtomicBool,
    gone: CancellationToken,
}

/// Keeps a link in the registry until it is dropped. Drop it only once no byte of the link can land.
pub(super) struct LinkEntry {
    registry: Arc<LinkRegistry>,
    record: Arc<LinkRecord>,
}

/// Keeps a socket's id in `LinkTable::undecided` until it is dropped.
pub(super) struct Undecided<'a>(&'a LinkRegistry, u128);

impl LinkRecord {
    pub(super) fn dialled(id: u128, peer: EngineId, shares: bool) -> Self {
        let (session, sharer, handle, superseded, gone) = Default::default();
        let share = if shares { Share::Any } else { Share::Never };
        Self { id, peer, share, session, sharer, handle, superseded, gone }
    }

    pub(super) fn accepted(id: u128, peer: EngineId, share: Share, session: u64) -> Self {
        Self { share, session: Some(session), ..Self::dialled(id, peer, false) }
    }

    fn is_accepted(&self) -> bool {
        self.session.is_some()
    }
}

impl LinkRegistry {
    pub(super) fn new(engine: EngineId) -> Arc<Self> {
        Arc::new(Self { engine, state: Mutex::default(), changed: Notify::new() })
    }

    pub(super) fn announce(&self, id: u128) -> Undecided<'_> {
        self.state.lock().undecided.insert(id);
        Undecided(self, id)
    }

    /// Adds a link. If there is a link dialled the other way that should be shared in its place, this
    /// also gives that link's id.
    pub(super) fn register(self: &Arc<Self>, mut record: LinkRecord) -> (LinkEntry, Option<u128>) {
        let state = &mut *self.state.lock();
        let links = state.links.entry(record.peer).or_default();
        // At most one of the peer's sessions may share a link, because the link records only one session
        // that can supersede it.
        let is_free = |link: &LinkRecord| {
            link.sharer.get().is_none_or(|&sharer| Some(sharer) == record.session)
        };
        let mut opposite =
            links.iter().filter(|link| link.is_accepted() != record.is_accepted() && is_free(link));
        let existing = match record.share {
            Share::Link(id) => opposite.find(|link| link.id == id && link.share != Share::Never),
            Share::Any if self.engine < record.peer => {
                opposite.find(|link| link.share == Share::Any)
            }
            _ => None,
        };
        if let (Some(link), Some(session)) = (existing, record.session) {
            link.sharer.get_or_init(|| session);
        }
        let existing = existing.map(|link| link.id);
        if existing.is_some() {
            record.share = Share::Never;
        }

        let record = Arc::new(record);
        links.push(Arc::clone(&record));
        (LinkEntry { registry: Arc::clone(self), record }, existing)
    }

    /// Waits until the link `id` has a connection, and gives that. `None` if it never will have one.
    pub(super) async fn await_connection(
        &self,
        peer: EngineId,
        id: u128,
        accepted: bool,
    ) -> Option<Arc<ConnectionHandle>> {
        loop {
            let changed = self.changed.notified();
            {
                let state = self.state.lock();
                let mut links = state.links.get(&peer).into_iter().flatten();
                let link = links.find(|link| link.id == id && link.is_accepted() == accepted);
                match link.map(|link| link.handle.get()) {
                    Some(Some(handle)) => return handle.upgrade(),
                    None if !state.undecided.contains(&id) => return None,
                    _ => {}
                }
            }
            changed.await;
        }
    }
}

impl LinkEntry {
    pub(super) fn id(&self) -> u128 {
        self.record.id
    }

    /// Records the link's connection. Its actor must call `check_current` after this, and whenever it is
    /// woken.
    pub(super) fn attach(&self, handle: &Arc<ConnectionHandle>) {
        let _state = self.registry.state.lock();
        let _ = self.record.handle.set(Arc::downgrade(handle));
        self.registry.changed.notify_waiters();
    }

    pub(super) fn check_current(&self) -> Result<()> {
        match self.record.superseded.load(Ordering::Relaxed) {
            true => Err(Error::connection_lost("the peer has reconnected")),
            false => Ok(()),
        }
    }

    /// Ends the peer's earlier links of the same session, and the link `named`. It spares the link
    /// `shared`, which the peer is about to share. When the future ends, no byte of the ended links can
    /// land.
    pub(super) fn supersede(
        &self,
        named: Option<u128>,
        shared: Option<u128>,
    ) -> impl Future<Output = ()> + use<> {
        let state = self.registry.state.lock();
        let earlier = state.links[&self.record.peer]
            .iter()
            .take_while(|link| !Arc::ptr_eq(link, &self.record));
        let replaced = earlier.filter(|link| {
            Some(link.id) != shared
                && (link.session.or(link.sharer.get().copied()) == self.record.session
                    || Some(link.id) == named)
        });
        let ended = replaced.map(|link| {
            link.superseded.store(true, Ordering::Relaxed);
            // A link that has no actor yet will end before it reads anything, so nobody need wait for it.
            let handle = link.handle.get()?.upgrade()?;
            handle.shared.wake();
            Some(link.gone.clone().cancelled_owned())
        });
        let all = futures::future::join_all(ended.flatten());
        async { _ = all.await }
    }
}

impl Drop for LinkEntry {
    fn drop(&mut self) {
        let (state, record) = (&mut *self.registry.state.lock(), &self.record);

        let links = state.links.entry(record.peer).or_default();
        links.retain(|link| !Arc::ptr_eq(link, record));
        if links.is_empty() {
            state.links.remove(&record.peer);
        }
        record.gone.cancel();
        self.registry.changed.notify_waiters();
    }
}

impl Drop for Undecided<'_> {
    fn drop(&mut self) {
        self.0.state.lock().undecided.remove(&self.1);
        self.0.changed.notify_waiters();
    }
}
