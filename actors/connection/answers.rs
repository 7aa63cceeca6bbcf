//! Answers those of the peer's questions that must wait: for a disk, or for a GPU's stream.

use std::sync::Arc;

use futures::FutureExt;

use crate::actors::context::EngineContext;
use crate::error::{Error, Result};
use crate::limits;
use crate::protocol::Question;
use crate::runtime::TaskSet;
use crate::wire::{Control, Page, Query};

pub(super) struct Answers {
    context: Arc<EngineContext>,
    /// The peer's address.
    peer: Arc<str>,
    pub(super) tasks: TaskSet<Control>,
    open_queries: usize,
    open_awaits: usize,
}

impl Answers {
    pub(super) fn new(context: &Arc<EngineContext>, peer: &Arc<str>) -> Self {
        let (context, peer) = (Arc::clone(context), Arc::clone(peer));
        Self { context, peer, tasks: TaskSet::new(), open_queries: 0, open_awaits: 0 }
    }

    /// An error ends the link.
    pub(super) fn begin(&mut self, question: Question) -> Result<()> {
        let env = &self.context.env;
        match question {
            Question::Query { id, query } if self.open_queries < limits::OPEN_QUERIES => {
                self.open_queries += 1;
                let (context, peer) = (Arc::clone(&self.context), Arc::clone(&self.peer));
                let reply = move || Control::Reply { id, page: answer(&context, &peer, &query) };
                self.tasks.spawn_blocking(&env.blocking, reply);
            }
            Question::Await { grant } if self.open_awaits < limits::OPEN_AWAITS => {
                self.open_awaits += 1;
                self.tasks.push(
                    env.grants.await_event(grant).map(move |()| Some(Control::Ready { grant })),
                );
            }
            _ => return Err(Error::protocol("too many unanswered queries")),
        }
        Ok(())
    }

    pub(super) fn take(&mut self) -> impl Iterator<Item = Control> {
        self.tasks.take().into_iter().inspect(|answer| match answer {
            Control::Ready { .. } => self.open_awaits -= 1,
            _ => self.open_queries -= 1,
        })
    }
}

fn answer(context: &EngineContext, peer: &str, query: &Query) -> Page {
    if let Query::Scratch {} = query {
        return context.scratch.page(&context.env.grants, &context.transports);
    }
    let page = context.env.grants.answer_blocking(query);
    // Only the lookup of a file comes this way.
    if let (Query::Name { name }, [_]) = (query, page.rows.as_slice()) {
        tracing::info!(target: "towline::access", "{peer} opened {name:?}");
    }
    page
}
