//! Numbers transfers, for callers that ask about them by id. Any thread may start one or ask.
//!
//! Only running and failed transfers are recorded. So a transfer that succeeds leaves nothing behind,
//! even if nobody asks about it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use futures::FutureExt;
use rustix_futex_sync::Mutex;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use towline::{Error, Result};

use crate::driver::Driver;

/// Beyond this many unfinished transfers, the next waits.
const RUNNING: usize = 1 << 16;
const REMEMBERED_FAILURES: usize = 1 << 16;

#[derive(Clone, Debug)]
pub enum Status {
    Running,
    Ended(Result<()>),
    /// The id was never issued, or is too old to be remembered.
    Unknown,
}

/// An id that has been issued and is in neither map has succeeded, unless it is at most
/// `forgotten_up_to`.
#[derive(Default)]
struct Records {
    last_id: u64,
    /// Each running transfer, with a token that is cancelled when it ends.
    running: HashMap<u64, CancellationToken>,
    failures: BTreeMap<u64, Error>,
    forgotten_up_to: u64,
}

impl Records {
    fn end(&mut self, id: u64, outcome: Result<()>) {
        self.running.remove(&id);
        self.failures.extend(outcome.err().map(|error| (id, error)));
        if self.failures.len() > REMEMBERED_FAILURES {
            let oldest = self.failures.pop_first().map_or(0, |(id, _)| id);
            self.forgotten_up_to = self.forgotten_up_to.max(oldest);
        }
    }

    fn status(&self, id: u64) -> Status {
        match self.failures.get(&id) {
            Some(error) => Status::Ended(Err(error.clone())),
            None if self.running.contains_key(&id) => Status::Running,
            None if id <= self.forgotten_up_to || id > self.last_id => Status::Unknown,
            None => Status::Ended(Ok(())),
        }
    }
}

pub struct TransferIds {
    records: Arc<Mutex<Records>>,
    room: Arc<Semaphore>,
    pub(crate) driver: Driver,
}

impl TransferIds {
    pub(crate) fn new() -> Result<Self> {
        let room = Arc::new(Semaphore::new(RUNNING));
        Ok(Self { records: Arc::default(), room, driver: Driver::start()? })
    }

    /// Waits for room, starts a transfer, and gives its id. Ids start at 1.
    pub async fn issue<F>(&self, start: impl FnOnce(u64) -> F) -> u64
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let room = Arc::clone(&self.room).acquire_owned().await;
        let ended = CancellationToken::new();
        let id = {
            let mut records = self.records.lock();
            records.last_id += 1;
            let id = records.last_id;
            records.running.insert(id, ended.clone());
            id
        };
        let (work, records) = (start(id), Arc::clone(&self.records));
        let mut task = Box::pin(async move {
            let outcome = work.await;
            records.lock().end(id, outcome);
            ended.cancel();
            drop(room);
        });
        // Poll once on this thread, so that transfers start in the caller's order.
        if task.as_mut().now_or_never().is_none() {
            self.driver.spawn(task);
        }
        id
    }

    pub fn status(&self, id: u64) -> Status {
        self.records.lock().status(id)
    }

    pub async fn ended(&self, id: u64) -> Status {
        let running = self.records.lock().running.get(&id).cloned();
        if let Some(ended) = running {
            ended.cancelled().await;
        }
        self.status(id)
    }
}

#[cfg(test)]
mod tests {
    use futures::channel::oneshot;
    use futures::executor::block_on;
    use futures::future::ready;

    use super::*;

    #[test]
    fn a_transfer_that_nobody_asks_about_leaves_nothing() {
        let (ids, (end, ended)) = (TransferIds::new().unwrap(), oneshot::channel());
        let id = block_on(ids.issue(|_| ended.map(Result::unwrap)));
        assert!(matches!(ids.status(id), Status::Running));
        end.send(Ok(())).unwrap();
        ids.driver.finish();
        assert!(ids.records.lock().running.is_empty());
        assert!(matches!(ids.status(id), Status::Ended(Ok(()))));
        assert!(matches!([0, id + 1].map(|id| ids.status(id)), [Status::Unknown, Status::Unknown]));
    }

    #[test]
    fn a_forgotten_failure_never_reads_as_a_success() {
        let ids = TransferIds::new().unwrap();
        for _ in 0..=REMEMBERED_FAILURES {
            block_on(ids.issue(|_| ready(Err(crate::invalid("no")))));
        }
        assert!(matches!(
            [1, 2].map(|id| ids.status(id)),
            [Status::Unknown, Status::Ended(Err(_))]
        ));
    }

    #[test]
    fn a_full_table_makes_the_caller_wait() {
        let (ids, (end, ended)) = (TransferIds::new().unwrap(), oneshot::channel::<()>());
        let ended = ended.map(|_| Ok(())).shared();
        for _ in 0..RUNNING {
            block_on(ids.issue(|_| ended.clone()));
        }
        let mut next = Box::pin(ids.issue(|_| ready(Ok(()))));
        assert_eq!(next.as_mut().now_or_never(), None);
        drop(end);
        assert_eq!(block_on(next), RUNNING as u64 + 1);
    }
}
