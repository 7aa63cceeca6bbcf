//! Gives endpoints the processor time that libfabric's providers need, at the target too.
//!
//! An endpoint is *awake* while it is polled, and *asleep* while only its descriptor is watched. So idle peers
//! cost a busy one nothing. Any thread may add or wake an endpoint, and only the poller puts one to sleep.

use std::convert::Infallible;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use futures::future::BoxFuture;
use rustix::event::{Timespec, epoll};
use rustix_futex_sync::Mutex;
use slab::Slab;
use tokio::io::Interest;
use tokio::sync::Notify;

use super::ffi::WaitState;
use crate::transport::Poller;
use crate::transport::rdma::watch::{WatchedFd, watch};

/// How often an endpoint is polled that cannot sleep. Providers have timers of their own, for retries.
const POLL_PAUSE: Duration = Duration::from_millis(1);
/// A poller that never gets to sleep still lets idle endpoints do so, after this many polls.
const POLLS_BETWEEN_SLEEPS: u32 = 1024;

pub(super) trait PolledEndpoint: Send + Sync {
    /// False if there was nothing to do.
    fn progress(&self) -> bool;

    fn arm(&self) -> WaitState;
}

struct PollEntry {
    endpoint: Weak<dyn PolledEndpoint>,
    is_awake: AtomicBool,
}

/// The endpoints of one poller.
pub(super) struct PollSet {
    /// Each descriptor is tagged with its endpoint's key in `entries`.
    descriptors: OwnedFd,
    entries: Mutex<Slab<Arc<PollEntry>>>,
    woken: Mutex<Vec<Arc<PollEntry>>>,
    wake: Notify,
}

/// An endpoint's place in a set. Its descriptor must be `forget`ten before it is closed.
pub(super) struct PollMember {
    set: Arc<PollSet>,
    key: usize,
    entry: Arc<PollEntry>,
}

impl PollSet {
    pub(super) fn new() -> io::Result<Arc<Self>> {
        let (entries, woken, wake) = Default::default();
        Ok(Arc::new(Self {
            descriptors: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            entries,
            woken,
            wake,
        }))
    }

    /// The endpoint is asleep until its member wakes it.
    pub(super) fn add(self: &Arc<Self>, endpoint: Weak<dyn PolledEndpoint>) -> PollMember {
        let entry = Arc::new(PollEntry { endpoint, is_awake: false.into() });
        PollMember {
            set: Arc::clone(self),
            key: self.entries.lock().insert(Arc::clone(&entry)),
            entry,
        }
    }

    fn wake(&self, entry: &Arc<PollEntry>) {
        if !entry.is_awake.swap(true, Ordering::AcqRel) {
            self.woken.lock().push(Arc::clone(entry));
        }
    }

    /// Wakes the endpoints whose descriptors are readable. False if there is none.
    fn wake_readable(&self) -> bool {
        let mut room = [std::mem::MaybeUninit::uninit(); 64];
        let found = epoll::wait(&self.descriptors, &mut room, Some(&Timespec::default()));
        let (events, entries) = (found.map_or(&[][..], |(events, _)| events), self.entries.lock());
        events
            .iter()
            .filter_map(|event| entries.get(event.data.u64() as usize))
            .for_each(|it| self.wake(it));
        !events.is_empty()
    }
}

impl PollMember {
    pub(super) fn watch(&self, descriptor: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let (set, tag) = (&self.set.descriptors, epoll::EventData::new_u64(self.key as u64));
        Ok(descriptor.map_or(Ok(()), |it| epoll::add(set, it, tag, epoll::EventFlags::IN))?)
    }

    /// A forked child may keep the descriptor open, so closing it would not be enough.
    pub(super) fn forget(&self, descriptor: Option<BorrowedFd<'_>>) {
        let _ = descriptor.map(|it| epoll::delete(&self.set.descriptors, it));
    }

    pub(super) fn wake(&self) {
        self.set.wake(&self.entry);
        // The poller also sleeps between the polls of an endpoint that stays awake.
        self.set.wake.notify_one();
    }
}

impl Drop for PollMember {
    fn drop(&mut self) {
        self.set.entries.lock().remove(self.key);
    }
}

pub(super) struct FabricPoller {
    name: String,
    set: Arc<PollSet>,
    awake: Vec<Arc<PollEntry>>,
    polls: u32,
    /// Whether an endpoint had work when it was to sleep.
    has_work: bool,
    /// It is watched from the first `sleep` on, since that must happen on the poller's own thread.
    readable: Option<WatchedFd>,
}

impl FabricPoller {
    pub(super) fn new(name: String, set: &Arc<PollSet>) -> Self {
        Self {
            name,
            set: Arc::clone(set),
            awake: Vec::new(),
            polls: 0,
            has_work: false,
            readable: None,
        }
    }
}

#[async_trait]
impl Poller for FabricPoller {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn poll(&mut self) -> bool {
        self.polls += 1;
        if self.polls >= POLLS_BETWEEN_SLEEPS {
            let _ = self.arm();
        }
        // That is a system call, which costs as much as several completions.
        if self.polls % 8 == 1 {
            self.set.wake_readable();
        }
        let before = self.awake.len();
        self.awake.append(&mut self.set.woken.lock());
        let endpoints = self.awake.iter().filter_map(|entry| entry.endpoint.upgrade());
        // One that has just woken counts as work, so that the poller does not sleep before it has armed that.
        endpoints.fold(self.awake.len() > before, |found, endpoint| endpoint.progress() | found)
    }

    fn arm(&mut self) -> io::Result<()> {
        (self.polls, self.has_work) = (0, false);
        self.awake.retain(|entry| {
            // The flag comes first. So whoever adds work either sees it and wakes us, or is seen by `arm`.
            entry.is_awake.swap(false, Ordering::AcqRel);
            let state =
                entry.endpoint.upgrade().map_or(WaitState::Armed, |endpoint| endpoint.arm());
            self.has_work |= matches!(state, WaitState::HasWork);
            !matches!(state, WaitState::Armed) && !entry.is_awake.swap(true, Ordering::AcqRel)
        });
        Ok(())
    }

    async fn sleep(&mut self) -> io::Result<()> {
        if self.has_work {
            return Ok(());
        }
        let start = || watch(self.set.descriptors.as_fd());
        let readable = self.readable.take().map_or_else(start, Ok)?;
        let event = self.readable.insert(readable).async_io(Interest::READABLE, |_| {
            self.set.wake_readable().then_some(()).ok_or(io::ErrorKind::WouldBlock.into())
        });
        tokio::select! {
            event = event => event,
            () = self.set.wake.notified() => Ok(()),
            () = tokio::time::sleep(POLL_PAUSE), if !self.awake.is_empty() => Ok(()),
        }
    }

    fn watch_device(&self) -> BoxFuture<'static, io::Result<Infallible>> {
        Box::pin(std::future::pending())
    }

    /// Its endpoints then complete nothing, and so their rails fail.
    fn fail(&self, error: &io::Error) {
        tracing::error!(%error, "libfabric's completions cannot be watched any more");
    }
}
