//! A device's shared completion queues, and what their pollers do with them.
//!
//! A queue pair reserves room for its whole send queue when it is made, since after an error every
//! request completes, signalled or not. So no queue can overrun, and a stalled peer holds no credit
//! that another needs. When the queues are full, another is opened.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use rustix_futex_sync::Mutex;
use slab::Slab;
use tokio::sync::Notify;

use super::ffi::{Channel, Completion, CompletionQueue, Context, Readiness};
use super::pipe::{Pipe, Work};
use crate::config::Config;

pub(super) struct Queues {
    context: Arc<Context>,
    stations: Vec<Arc<Station>>,
    all: Mutex<Vec<Arc<Shared>>>,
    /// How many to open before any is shared.
    spread: usize,
    /// That many of `all` take no more queue pairs.
    retired: AtomicUsize,
    opened: AtomicUsize,
    depth: usize,
}

/// Where one poller finds its work.
pub(crate) struct Station {
    channel: Arc<Channel>,
    /// Its queues. Each rings the channel with its place here.
    queues: Mutex<Vec<Arc<Shared>>>,
    /// A queue is new, or a seat was vacated.
    changed: AtomicBool,
    call: Notify,
}

struct Shared {
    queue: Arc<CompletionQueue>,
    station: usize,
    depth: usize,
    seats: Mutex<Seats>,
}

struct Seats {
    /// Each one's pipe and its room.
    taken: Slab<(Weak<Pipe>, usize)>,
    free: usize,
    /// Still taken, because the queue may hold their completions.
    vacated: Vec<usize>,
}

/// A queue pair's room in a completion queue. Drop it after the queue pair.
pub(super) struct Seat {
    shared: Arc<Shared>,
    station: Arc<Station>,
    number: usize,
}

impl Queues {
    pub(super) fn new(context: &Arc<Context>, config: &Config) -> io::Result<Self> {
        let station = |_| {
            let (queues, changed, call) = Default::default();
            Ok(Arc::new(Station { channel: Channel::new(context)?, queues, changed, call }))
        };
        Ok(Self {
            context: Arc::clone(context),
            stations: (0..config.rdma_workers).map(station).collect::<io::Result<_>>()?,
            all: Mutex::default(),
            retired: AtomicUsize::new(0),
            opened: AtomicUsize::new(0),
            spread: config.rdma_shards.max(config.rdma_workers),
            depth: config.rdma_cq_depth.min(context.capabilities.cq_depth),
        })
    }

    pub(super) fn stations(&self) -> &[Arc<Station>] {
        &self.stations
    }

    pub(super) fn depth(&self) -> usize {
        self.depth
    }

    /// One of the queues has failed. Its queue pairs fail with it, and their successors need another.
    pub(super) fn retire(&self) {
        self.retired.store(self.opened.load(Ordering::Relaxed), Ordering::Relaxed);
    }

    /// `room` must be at most `depth`. It may open a queue, so it is slow.
    pub(super) fn reserve(&self, room: usize) -> io::Result<Seat> {
        let mut all = self.all.lock();
        let usable = &all[self.retired.load(Ordering::Relaxed)..];
        let emptiest = usable
            .iter()
            .map(|shared| (shared.seats.lock().free, shared))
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
            let mut seats = shared.seats.lock();
            seats.free -= room;
            seats.taken.insert((Weak::new(), room))
        };
        Ok(Seat { station: Arc::clone(&self.stations[shared.station]), shared, number })
    }

    fn open(&self, index: usize) -> io::Result<Arc<Shared>> {
        let (place, tag) = (index % self.stations.len(), index / self.stations.len());
        let station = &self.stations[place];
        let queue =
            CompletionQueue::new(&self.context, self.depth, Some(&station.channel), tag, place)?;
        let seats = Mutex::new(Seats { taken: Slab::new(), free: self.depth, vacated: Vec::new() });
        let shared = Arc::new(Shared { queue, station: place, depth: self.depth, seats });
        station.queues.lock().push(Arc::clone(&shared));
        station.announce_change();
        Ok(shared)
    }
}

impl Seat {
    pub(super) fn queue(&self) -> &Arc<CompletionQueue> {
        &self.shared.queue
    }

    /// What the requests of a chain carry, for the poller to find it by.
    pub(super) fn request_id(&self, chain: u64) -> u64 {
        (self.number as u64) << 32 | chain & u64::from(u32::MAX)
    }

    pub(super) fn occupy(&self, pipe: &Weak<Pipe>) {
        self.shared.seats.lock().taken[self.number].0 = Weak::clone(pipe);
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.shared.seats.lock().vacated.push(self.number);
        self.station.announce_change();
    }
}

impl Station {
    fn announce_change(&self) {
        self.changed.store(true, Ordering::Release);
        self.call.notify_one();
    }

    /// Readable when an armed queue has a completion.
    pub(crate) fn bell(&self) -> io::Result<Readiness> {
        self.channel.watch()
    }

    /// Ends when the poller should poll though no queue has rung. Cancel-safe.
    pub(crate) async fn called(&self) {
        self.call.notified().await;
    }
}

/// One poller's view of its station. Nothing here waits.
pub(crate) struct Sweeper {
    station: Arc<Station>,
    /// Each with whether it is armed.
    queues: Vec<(Arc<Shared>, bool)>,
    batch: Box<[Completion]>,
    done: Vec<Work>,
}

impl Sweeper {
    pub(crate) fn new(station: Arc<Station>, batch: usize) -> Self {
        Self {
            station,
            queues: Vec::new(),
            batch: vec![Completion::default(); batch].into(),
            done: Vec::new(),
        }
    }

    /// Handles one batch from each queue. False if all were empty.
    pub(crate) fn poll(&mut self) -> bool {
        if self.station.changed.load(Ordering::Relaxed)
            && self.station.changed.swap(false, Ordering::Acquire)
        {
            let queues = self.station.queues.lock();
            self.queues.extend(
                queues[self.queues.len()..].iter().map(|shared| (Arc::clone(shared), false)),
            );
            drop(queues);
            (0..self.queues.len()).for_each(|index| self.reclaim(index));
            // A new queue has yet to be armed.
            return true;
        }
        (0..self.queues.len()).map(|index| self.poll_queue(index)).sum::<usize>() > 0
    }

    fn poll_queue(&mut self, index: usize) -> usize {
        let shared = &self.queues[index].0;
        // The pipes of a queue that cannot be polled stall, and are replaced.
        let completions = shared.queue.poll(&mut self.batch).unwrap_or_default();
        for completion in completions {
            let (seat, chain) = ((completion.id() >> 32) as usize, completion.id() as u32);
            let pipe = shared.seats.lock().taken.get(seat).and_then(|(pipe, _)| pipe.upgrade());
            match pipe {
                Some(pipe) if completion.succeeded() => pipe.complete(chain, &mut self.done),
                Some(pipe) => pipe.fail(|| shared.queue.explain(completion)),
                None => {}
            }
        }
        completions.len()
    }

    /// Frees the seats of destroyed queue pairs, once whatever they left in the queue is out.
    fn reclaim(&mut self, index: usize) {
        let shared = Arc::clone(&self.queues[index].0);
        let vacated = std::mem::take(&mut shared.seats.lock().vacated);
        let mut ahead = if vacated.is_empty() { 0 } else { shared.depth };
        while ahead > 0
            && let polled @ 1.. = self.poll_queue(index)
        {
            ahead = ahead.saturating_sub(polled);
        }
        let seats = &mut *shared.seats.lock();
        vacated.into_iter().for_each(|seat| seats.free += seats.taken.remove(seat).1);
    }

    pub(crate) fn arm(&mut self) -> io::Result<()> {
        for (shared, armed) in self.queues.iter_mut().filter(|(_, armed)| !armed) {
            shared.queue.arm()?;
            *armed = true;
        }
        Ok(())
    }

    /// Takes one ring of the bell.
    pub(crate) fn take_ring(&mut self) -> io::Result<()> {
        if let Some((_, armed)) = self.queues.get_mut(self.station.channel.next_ring()?) {
            *armed = false;
        }
        Ok(())
    }
}
