//! Transfers by number. Each tidies up after itself, so one that is never asked about costs nothing.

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
    /// Never issued, or too long ago.
    Unknown,
}

/// An id that is issued and in neither map has succeeded, unless it is forgotten.
#[derive(Default)]
struct Book {
    last_id: u64,
    /// Each with the signal of its end.
    running: HashMap<u64, CancellationToken>,
    failures: BTreeMap<u64, Error>,
    forgotten_up_to: u64,
}

impl Book {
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

pub struct Tickets {
    book: Arc<Mutex<Book>>,
    room: Arc<Semaphore>,
    pub(crate) driver: Driver,
}

impl Tickets {
    pub(crate) fn new() -> Result<Self> {
        let room = Arc::new(Semaphore::new(RUNNING));
        Ok(Self { book: Arc::default(), room, driver: Driver::start()? })
    }

    /// Waits for room, starts a transfer, and gives its id. Ids start at 1.
    pub async fn issue<F>(&self, start: impl FnOnce(u64) -> F) -> u64
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let room = Arc::clone(&self.room).acquire_owned().await;
        let ended = CancellationToken::new();
        let id = {
            let mut book = self.book.lock();
            book.last_id += 1;
            let id = book.last_id;
            book.running.insert(id, ended.clone());
            id
        };
        let (work, book) = (start(id), Arc::clone(&self.book));
        let mut task = Box::pin(async move {
            let outcome = work.await;
            book.lock().end(id, outcome);
            ended.cancel();
            drop(room);
        });
        // The first poll is here, so that transfers start in the caller's order.
        if task.as_mut().now_or_never().is_none() {
            self.driver.spawn(task);
        }
        id
    }

    pub fn status(&self, id: u64) -> Status {
        self.book.lock().status(id)
    }

    pub async fn ended(&self, id: u64) -> Status {
        let running = self.book.lock().running.get(&id).cloned();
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
        let (tickets, (end, ended)) = (Tickets::new().unwrap(), oneshot::channel());
        let id = block_on(tickets.issue(|_| ended.map(Result::unwrap)));
        assert!(matches!(tickets.status(id), Status::Running));
        end.send(Ok(())).unwrap();
        tickets.driver.finish();
        assert!(tickets.book.lock().running.is_empty());
        assert!(matches!(tickets.status(id), Status::Ended(Ok(()))));
        assert!(matches!(
            [0, id + 1].map(|id| tickets.status(id)),
            [Status::Unknown, Status::Unknown]
        ));
    }

    #[test]
    fn a_forgotten_failure_never_reads_as_a_success() {
        let tickets = Tickets::new().unwrap();
        for _ in 0..=REMEMBERED_FAILURES {
            block_on(tickets.issue(|_| ready(Err(crate::invalid("no")))));
        }
        assert!(matches!(
            [1, 2].map(|id| tickets.status(id)),
            [Status::Unknown, Status::Ended(Err(_))]
        ));
    }

    #[test]
    fn a_full_book_makes_the_caller_wait() {
        let (tickets, (end, ended)) = (Tickets::new().unwrap(), oneshot::channel::<()>());
        let ended = ended.map(|_| Ok(())).shared();
        for _ in 0..RUNNING {
            block_on(tickets.issue(|_| ended.clone()));
        }
        let mut next = Box::pin(tickets.issue(|_| ready(Ok(()))));
        assert_eq!(next.as_mut().now_or_never(), None);
        drop(end);
        assert_eq!(block_on(next), RUNNING as u64 + 1);
    }
}
