//! Background work whose results go to one task, which polls the set beside its other work.
//!
//! Results come from local futures, or from other threads through a sender. The set has no limit of its
//! own, so each user bounds the work that it starts.

use std::task::{Context, Poll};

use futures::future::LocalBoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};

use super::pool::BlockingPool;
use super::wakers;

pub(crate) struct TaskSet<T: 'static> {
    running: FuturesUnordered<LocalBoxFuture<'static, Option<T>>>,
    sender: flume::Sender<T>,
    sent: flume::r#async::RecvStream<'static, T>,
    results: Vec<T>,
}

/// It is weak, so that dropping the set drops the queued results. One of them may hold leases, or a sender.
pub(crate) struct ResultSender<T>(flume::WeakSender<T>);

impl<T> ResultSender<T> {
    pub(crate) fn send(&self, result: T) {
        if let Some(sender) = self.0.upgrade() {
            let _ = sender.send(result);
        }
    }
}

impl<T: Send> TaskSet<T> {
    pub(crate) fn new() -> Self {
        let (sender, receiver) = flume::unbounded();
        Self {
            running: FuturesUnordered::new(),
            sender,
            sent: receiver.into_stream(),
            results: Vec::new(),
        }
    }

    pub(crate) fn sender(&self) -> ResultSender<T> {
        ResultSender(self.sender.downgrade())
    }

    /// Adds a local future. It first runs in the next `poll`.
    pub(crate) fn push(&self, future: impl Future<Output = Option<T>> + 'static) {
        self.running.push(future.boxed_local());
    }

    /// Runs `call` on a blocking thread of `pool`, to its end even if the set is dropped.
    pub(crate) fn spawn_blocking(
        &self,
        pool: &BlockingPool,
        call: impl FnOnce() -> T + Send + 'static,
    ) {
        let sender = self.sender();
        pool.spawn(move || sender.send(wakers::holding(call)));
    }

    /// Runs the local futures. It is ready when `take` has results to give.
    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while let Poll::Ready(Some(result)) = self.running.poll_next_unpin(cx) {
            self.results.extend(result);
        }
        while let Poll::Ready(Some(result)) = self.sent.poll_next_unpin(cx) {
            self.results.push(result);
        }
        if self.results.is_empty() { Poll::Pending } else { Poll::Ready(()) }
    }

    pub(crate) fn take(&mut self) -> Vec<T> {
        std::mem::take(&mut self.results)
    }

    /// Runs the local futures to their ends, and drops every result.
    pub(crate) async fn finish(self) {
        self.running.count().await;
    }
}

#[test]
fn dropping_the_set_drops_a_queued_result_that_has_a_sender() {
    struct Report {
        _sender: ResultSender<Report>,
        _lease: std::sync::Arc<()>,
    }
    let (set, lease) = (TaskSet::new(), std::sync::Arc::new(()));
    set.sender().send(Report { _sender: set.sender(), _lease: lease.clone() });
    drop(set);
    assert_eq!(std::sync::Arc::strong_count(&lease), 1);
}
