//! What a link waits for beside its control stream: slow verbs calls, pollers and gates.

use std::task::{Context, Poll};

use futures::channel::mpsc::{self, UnboundedReceiver, UnboundedSender};
use futures::future::LocalBoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::runtime::Handle;

use super::pools::Pools;
use crate::wakers;

/// Queue pairs, holds and slices bound what is in it.
pub(super) struct Chores<T> {
    general: Handle,
    fences: Handle,
    sender: UnboundedSender<T>,
    receiver: UnboundedReceiver<T>,
    waits: FuturesUnordered<LocalBoxFuture<'static, Option<T>>>,
    ready: Vec<T>,
}

impl<T: Send + 'static> Chores<T> {
    pub(super) fn new(pools: &Pools) -> Self {
        let (sender, receiver) = mpsc::unbounded();
        let (general, fences) = (pools.general.clone(), pools.fences.clone());
        Self {
            general,
            fences,
            sender,
            receiver,
            waits: FuturesUnordered::new(),
            ready: Vec::new(),
        }
    }

    pub(super) fn sender(&self) -> UnboundedSender<T> {
        self.sender.clone()
    }

    pub(super) fn open(&self, call: impl FnOnce() -> T + Send + 'static) {
        self.run_on(&self.general, call);
    }

    pub(super) fn destroy(&self, call: impl FnOnce() -> T + Send + 'static) {
        self.run_on(&self.fences, call);
    }

    /// Runs it on a thread of `pool`. It runs to its end even if the link is gone by then.
    pub(super) fn run_on(&self, pool: &Handle, call: impl FnOnce() -> T + Send + 'static) {
        let sender = self.sender();
        pool.spawn_blocking(move || drop(sender.unbounded_send(wakers::holding(call))));
    }

    pub(super) fn wait(&self, future: impl Future<Output = Option<T>> + 'static) {
        self.waits.push(future.boxed_local());
    }

    /// Ready when `take` has something. Call it after every `wait`, before sleeping.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while let Poll::Ready(Some(news)) = self.waits.poll_next_unpin(cx) {
            self.ready.extend(news);
        }
        while let Poll::Ready(Some(news)) = self.receiver.poll_next_unpin(cx) {
            self.ready.push(news);
        }
        if self.ready.is_empty() { Poll::Pending } else { Poll::Ready(()) }
    }

    pub(super) fn take(&mut self) -> Vec<T> {
        std::mem::take(&mut self.ready)
    }
}
