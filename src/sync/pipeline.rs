//! The credit of one send queue, shared by whoever submits work and whoever sees it complete.
//!
//! Work is posted in chains, each of which ends in the one request that is signalled. Whoever
//! holds the lock posts while there is credit, so work waits only behind a chain that is in flight,
//! and that chain's completion posts it. Nobody has to be woken for credit.
//!
//! | State | Work comes out | Why that is safe |
//! |---|---|---|
//! | running | when the last chain that carries it completes | the queue completes in order |
//! | failed | only if none of it was posted | any prefix of any chain may be running |
//! | shut | from `shut`, all of it | the queue is destroyed first |

use std::collections::VecDeque;

use super::shim::Mutex;

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Cost {
    pub(crate) requests: usize,
    pub(crate) bytes: u64,
}

/// A queue that takes chains of requests. Dropping it must stop all that was posted.
pub(crate) trait SendQueue {
    type Work;
    type Error;

    /// Adds as much of `work` as fits to the next chain, and adds its length to `bytes`. True if none of
    /// `work` is left to add.
    fn add(&mut self, work: &mut Self::Work, bytes: &mut u64) -> bool;

    /// Posts the chain, and gives the number of its requests.
    fn post(&mut self, serial: u64) -> Result<usize, Self::Error>;
}

pub(crate) struct Pipeline<Q: SendQueue>(Mutex<PipelineState<Q>>);

struct PipelineState<Q: SendQueue> {
    /// It is the first field, so that the queue is destroyed before the work is dropped.
    queue: Option<Q>,
    failed: bool,
    /// No chain is begun while more than this is in flight.
    threshold: Cost,
    in_flight: Cost,
    chains: VecDeque<Cost>,
    /// The serial number of the last chain that has completed. Chains are numbered from 1.
    completed: u64,
    /// Work that has more to post. The first queue is for urgent work, and the second for the rest.
    waiting: [VecDeque<QueuedWork<Q::Work>>; 2],
    /// Work that has nothing more to post, in the order of its last chain.
    posted: VecDeque<QueuedWork<Q::Work>>,
}

struct QueuedWork<W> {
    work: W,
    last_chain: u64,
}

impl<Q: SendQueue> Pipeline<Q> {
    /// The queue must have room for `threshold.requests` and one whole chain.
    pub(crate) fn new(queue: Q, threshold: Cost) -> Self {
        let (failed, in_flight, chains, completed, waiting, posted) = Default::default();
        let queue = Some(queue);
        Self(Mutex::new(PipelineState {
            queue,
            failed,
            threshold,
            in_flight,
            chains,
            completed,
            waiting,
            posted,
        }))
    }

    /// Only queues the work, so that several pieces can share a chain. `pump` must follow.
    pub(crate) fn submit(&self, work: Q::Work, urgent: bool) {
        self.0.lock().waiting[usize::from(!urgent)].push_back(QueuedWork { work, last_chain: 0 });
    }

    pub(crate) fn pump(&self, done: &mut Vec<Q::Work>) -> Result<(), Q::Error> {
        self.0.lock().pump(done)
    }

    /// Completes the oldest chain, and posts more with the credit that this returns. False, with no
    /// effect, if `is_oldest` rejects that chain's serial number.
    pub(crate) fn complete(
        &self,
        is_oldest: impl FnOnce(u64) -> bool,
        done: &mut Vec<Q::Work>,
    ) -> Result<bool, Q::Error> {
        let state = &mut *self.0.lock();
        if state.failed {
            return Ok(true);
        }
        let oldest = state.completed + 1;
        let Some(chain) = state.chains.pop_front_if(|_| is_oldest(oldest)) else {
            return Ok(false);
        };
        state.completed = oldest;
        state.in_flight.requests -= chain.requests;
        state.in_flight.bytes -= chain.bytes;
        while let Some(entry) = state.posted.pop_front_if(|entry| entry.last_chain <= oldest) {
            done.push(entry.work);
        }
        state.pump(done).map(|()| true)
    }

    pub(crate) fn completed(&self) -> u64 {
        self.0.lock().completed
    }

    /// Calls `unwanted` on every piece of work, and posts no more of those for which it is true.
    pub(crate) fn sweep(
        &self,
        mut unwanted: impl FnMut(&mut Q::Work) -> bool,
        done: &mut Vec<Q::Work>,
    ) {
        let state = &mut *self.0.lock();
        state.posted.iter_mut().for_each(|entry| _ = unwanted(&mut entry.work));
        for list in 0..state.waiting.len() {
            for mut entry in std::mem::take(&mut state.waiting[list]) {
                if unwanted(&mut entry.work) {
                    state.park(entry, done);
                } else {
                    state.waiting[list].push_back(entry);
                }
            }
        }
    }

    /// Stops all further posting. True for the first call.
    pub(crate) fn fail(&self) -> bool {
        !std::mem::replace(&mut self.0.lock().failed, true)
    }

    /// Destroys the queue, outside the lock, and gives all unfinished work.
    pub(crate) fn shut(&self) -> Vec<Q::Work> {
        let (queue, posted, waiting) = {
            let state = &mut *self.0.lock();
            state.failed = true;
            (
                state.queue.take(),
                std::mem::take(&mut state.posted),
                std::mem::take(&mut state.waiting),
            )
        };
        drop(queue);
        posted.into_iter().chain(waiting.into_iter().flatten()).map(|entry| entry.work).collect()
    }
}

impl<Q: SendQueue> PipelineState<Q> {
    fn pump(&mut self, done: &mut Vec<Q::Work>) -> Result<(), Q::Error> {
        while !self.failed
            && self.in_flight.requests <= self.threshold.requests
            && self.in_flight.bytes <= self.threshold.bytes
        {
            let serial = self.completed + self.chains.len() as u64 + 1;
            let bytes = self.fill_chain(serial, done);
            let Some(queue) = self.queue.as_mut().filter(|_| bytes > 0) else { break };
            let requests = queue.post(serial).inspect_err(|_| self.failed = true)?;
            self.chains.push_back(Cost { requests, bytes });
            self.in_flight.requests += requests;
            self.in_flight.bytes += bytes;
        }
        Ok(())
    }

    fn fill_chain(&mut self, serial: u64, done: &mut Vec<Q::Work>) -> u64 {
        let mut bytes = 0;
        while let Some(queue) = &mut self.queue
            && let Some(list) = self.waiting.iter_mut().find(|list| !list.is_empty())
        {
            let before = bytes;
            let finished = queue.add(&mut list[0].work, &mut bytes);
            if bytes > before {
                list[0].last_chain = serial;
            }
            let Some(entry) = list.pop_front_if(|_| finished) else { break };
            self.park(entry, done);
        }
        bytes
    }

    /// Takes work that has nothing more to post. It is done once its last chain has completed.
    fn park(&mut self, entry: QueuedWork<Q::Work>, done: &mut Vec<Q::Work>) {
        if entry.last_chain <= self.completed {
            return done.push(entry.work);
        }
        let place = self.posted.partition_point(|earlier| earlier.last_chain <= entry.last_chain);
        self.posted.insert(place, entry);
    }
}
