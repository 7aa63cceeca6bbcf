//! Answers the peer's questions that must wait: for a disk, or for a GPU's stream.

use std::sync::Arc;
use std::task::{Context, Poll};

use futures::future::LocalBoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::runtime::Handle;

use crate::error::{Error, Result};
use crate::limits;
use crate::memory::Grants;
use crate::protocol::Question;
use crate::wire::control::{Control, Page};

type Pending = FuturesUnordered<LocalBoxFuture<'static, Control>>;

pub(super) struct Answers {
    grants: Arc<Grants>,
    blocking: Handle,
    queries: Pending,
    awaits: Pending,
    pub(super) ready: Vec<Control>,
}

impl Answers {
    pub(super) fn new(grants: Arc<Grants>, blocking: Handle) -> Self {
        let (queries, awaits, ready) = Default::default();
        Self { grants, blocking, queries, awaits, ready }
    }

    /// An error ends the link.
    pub(super) fn begin(&mut self, question: Question) -> Result<()> {
        match question {
            Question::Query { id, query } if self.queries.len() < limits::OPEN_QUERIES => {
                let grants = Arc::clone(&self.grants);
                let page = self.blocking.spawn_blocking(move || grants.answer_blocking(&query));
                let stopped = |_| Page::failed(&Error::engine_stopped());
                let reply = move |page: Result<_, _>| Control::Reply {
                    id,
                    page: page.unwrap_or_else(stopped),
                };
                self.queries.push(page.map(reply).boxed_local());
            }
            Question::Await { grant } if self.awaits.len() < limits::OPEN_AWAITS => {
                let ended = self.grants.await_event(grant);
                self.awaits.push(ended.map(move |()| Control::Ready { grant }).boxed_local());
            }
            _ => return Err(Error::protocol("too many unanswered queries")),
        }
        Ok(())
    }

    /// Ready when `ready` has something.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        for pending in [&mut self.queries, &mut self.awaits] {
            while let Poll::Ready(Some(answer)) = pending.poll_next_unpin(cx) {
                self.ready.push(answer);
            }
        }
        if self.ready.is_empty() { Poll::Pending } else { Poll::Ready(()) }
    }
}
