//! A device's shared completion queues, and what their pollers do with them.
//!
//! A queue pair reserves room for its whole send queue when it is made, since after an error every
//! request completes, signalled or not. So no queue can overrun, and a stalled peer holds no credit
//! that another needs. When the queues are full, another is opened.
//!
//! A `CqGroup` is the queues of one `CqPoller`. Blocking threads add queues and reservations to it, and
//! any thread may drop a reservation. Only the poller takes completions, and only it frees reserved room.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use rustix_futex_sync::Mutex;
use slab::Slab;
use tokio::io::Interest;
use tokio::sync::Notify;

use super::ffi::{Completion, CompletionChannel, CompletionQueue, DeviceContext, WatchedFd};
use crate::config::Config;

/// A queue pair, as its poller sees it.
pub(super) trait CompletionHandler: Send + Sync {
    /// Reports that a chain has completed. `chain` is the low 32 bits of its serial number.
    fn complete(&self, chain: u32);

    fn fail(&self, reason: &dyn Fn() -> String);
}

pub(super) struct CqPool {
    context: Arc<DeviceContext>,
    groups: Vec<Arc<CqGroup>>,
    all: Mutex<Vec<Arc<SharedCq>>>,
    /// How many queues to open before two queue pairs share one.
    spread: usize,
    /// The first this many of `all` take no more queue pairs.
    retired: AtomicUsize,
    opened: AtomicUsize,
    depth: usize,
}

/// The completion queues that one poller serves, and the channel that wakes it.
pub(crate) struct CqGroup {
    channel: Arc<CompletionChannel>,
    /// A queue's events on the channel are tagged with its index here.
    queues: Mutex<Vec<Arc<SharedCq>>>,
    /// Set when a queue is added or a reservation is dropped.
    changed: AtomicBool,
    wake: Notify,
}

struct SharedCq {
    queue: Arc<CompletionQueue>,
    group: usize,
    depth: usize,
    reservations: Mutex<Reservations>,
}

struct Reservations {
    /// For each reservation: its queue pair's handler, and the number of entries reserved.
    taken: Slab<(Option<Weak<dyn CompletionHandler>>, usize)>,
    free: usize,
    /// Dropped reservations. They stay in `taken` while the queue may still hold their completions.
    released: Vec<usize>,
}

/// A queue pair's room in a completion queue. Drop it after the queue pair.
pub(super) struct CqReservation {
    shared: Arc<SharedCq>,
    group: Arc<CqGroup>,
    number: usize,
}

impl CqPool {
    pub(super) fn new(context: &Arc<DeviceContext>, config: &Config) -> io::Result<Self> {
        let group = |_| {
            let (queues, changed, wake) = Default::default();
            Ok(Arc::new(CqGroup {
                channel: CompletionChannel::new(context)?,
                queues,
                changed,
                wake,
            }))
        };
        Ok(Self {
            context: Arc::clone(context),
            groups: (0..config.rdma_workers).map(group).collect::<io::Result<_>>()?,
            all: Mutex::default(),
            retired: AtomicUsize::new(0),
            opened: AtomicUsize::new(0),
            spread: config.rdma_shards.max(config.rdma_workers),
            depth: config.rdma_cq_depth.min(context.limits.cq_depth),
        })
    }

    pub(super) fn groups(&self) -> &[Arc<CqGroup>] {
        &self.groups
    }

    pub(super) fn depth(&self) -> usize {
        self.depth
    }

    /// Stops using the present queues for new queue pairs, because one of the queues has failed. Its
    /// queue pairs fail with it, and their replacements need a queue that works.
    pub(super) fn retire(&self) {
        self.retired.store(self.opened.load(Ordering::Relaxed), Ordering::Relaxed);
    }

    /// Reserves `room` entries, which must be at most `depth`. It may open a queue, so it is slow.
    pub(super) fn reserve(&self, room: usize) -> io::Result<CqReservation> {
        let mut all = self.all.lock();
        let usable = &all[self.retired.load(Ordering::Relaxed)..];
        let emptiest = usable
            .iter()
            .map(|shared| (shared.reservations.lock().free, shared))
            .max_by_key(|&(free, _)| free);
        let shared = match emptiest.filter(|&(free, _)| free >= room && usable.len() >= self.spread)
        {
            Some((_, shared)) => Arc::clone(shared),
            None => {
                let shared = self.open(all.len())?;
                all.push(Arc::clone(&shared));
                self.opened.store(all.len(), Ordering::Relaxed);
                shared
            }
        };
        let number = {
            let mut reservations = shared.reservations.lock();
            reservations.free -= room;
            reservations.taken.insert((None, room))
        };
        Ok(CqReservation { group: Arc::clone(&self.groups[shared.group]), shared, number })
    }

    fn open(&self, index: usize) -> io::Result<Arc<SharedCq>> {
        let (place, tag) = (index % self.groups.len(), index / self.groups.len());
        let group = &self.groups[place];
        let queue =
            CompletionQueue::new(&self.context, self.depth, Some(&group.channel), tag, place)?;
        let reservations =
            Mutex::new(Reservations { taken: Slab::new(), free: self.depth, released: Vec::new() });
        let shared = Arc::new(SharedCq { queue, group: place, depth: self.depth, reservations });
        group.queues.lock().push(Arc::clone(&shared));
        group.announce_change();
        Ok(shared)
    }
}

impl CqReservation {
    pub(super) fn queue(&self) -> &Arc<CompletionQueue> {
        &self.shared.queue
    }

    /// The id for a chain's requests. From it, the poller finds both the queue pair and the chain.
    pub(super) fn request_id(&self, chain: u64) -> u64 {
        (self.number as u64) << 32 | chain & u64::from(u32::MAX)
    }

    pub(super) fn set_handler(&self, handler: Weak<dyn CompletionHandler>) {
        self.shared.reservations.lock().taken[self.number].0 = Some(handler);
    }
}

impl Drop for CqReservation {
    fn drop(&mut self) {
        self.shared.reservations.lock().released.push(self.number);
        self.group.announce_change();
    }
}

impl CqGroup {
    fn announce_change(&self) {
        self.changed.store(true, Ordering::Release);
        self.wake.notify_one();
    }
}

/// One poller's view of its `CqGroup`. Only `sleep` waits.
pub(crate) struct CqPoller {
    group: Arc<CqGroup>,
    /// Each queue, and whether it is armed.
    queues: Vec<(Arc<SharedCq>, bool)>,
    batch: Box<[Completion]>,
    /// The completion channel, which is readable when an armed queue has a completion. It is watched from
    /// the first `sleep` on, since that must happen on the poller's own thread.
    events: Option<WatchedFd>,
}

impl CqPoller {
    pub(crate) fn new(group: Arc<CqGroup>, batch: usize) -> Self {
        Self {
            group,
            queues: Vec::new(),
            batch: vec![Completion::default(); batch].into(),
            events: None,
        }
    }

    /// Handles one batch from each queue. False if all were empty.
    pub(crate) fn poll(&mut self) -> bool {
        if self.group.changed.load(Ordering::Relaxed)
            && self.group.changed.swap(false, Ordering::Acquire)
        {
            let queues = self.group.queues.lock();
            self.queues.extend(
                queues[self.queues.len()..].iter().map(|shared| (Arc::clone(shared), false)),
            );
            drop(queues);
            (0..self.queues.len()).for_each(|index| self.reclaim(index));
            // Report work, so that the poller does not sleep before it has armed a new queue.
            return true;
        }
        (0..self.queues.len()).map(|index| self.poll_queue(index)).sum::<usize>() > 0
    }

    fn poll_queue(&mut self, index: usize) -> usize {
        let shared = &self.queues[index].0;
        // If a queue cannot be polled, its queue pairs stall, time out and are replaced.
        let completions = shared.queue.poll(&mut self.batch).unwrap_or_default();
        for completion in completions {
            let (reservation, chain) = ((completion.id() >> 32) as usize, completion.id() as u32);
            let handler = shared
                .reservations
                .lock()
                .taken
                .get(reservation)
                .and_then(|(handler, _)| handler.as_ref()?.upgrade());
            match handler {
                Some(handler) if completion.succeeded() => handler.complete(chain),
                Some(handler) => handler.fail(&|| shared.queue.explain(completion)),
                None => {}
            }
        }
        completions.len()
    }

    /// Frees the reservations of destroyed queue pairs, after draining any completions that they left.
    fn reclaim(&mut self, index: usize) {
        let shared = Arc::clone(&self.queues[index].0);
        let released = std::mem::take(&mut shared.reservations.lock().released);
        let mut ahead = if released.is_empty() { 0 } else { shared.depth };
        while ahead > 0
            && let polled @ 1.. = self.poll_queue(index)
        {
            ahead = ahead.saturating_sub(polled);
        }
        let reservations = &mut *shared.reservations.lock();
        released
            .into_iter()
            .for_each(|reservation| reservations.free += reservations.taken.remove(reservation).1);
    }

    pub(crate) fn arm(&mut self) -> io::Result<()> {
        for (shared, armed) in self.queues.iter_mut().filter(|(_, armed)| !armed) {
            shared.queue.arm()?;
            *armed = true;
        }
        Ok(())
    }

    /// Ends when an armed queue has a completion, or the group has changed.
    pub(super) async fn sleep(&mut self) -> io::Result<()> {
        let events =
            self.events.take().map_or_else(|| super::ffi::watch(self.group.channel.fd()), Ok)?;
        let event = self
            .events
            .insert(events)
            .async_io(Interest::READABLE, |_| self.group.channel.next_event());
        tokio::select! {
            tag = event => self.queues.get_mut(tag?).into_iter().for_each(|(_, armed)| *armed = false),
            () = self.group.wake.notified() => {}
        }
        Ok(())
    }
}
