//! Answers those of the peer's questions that must wait: for a disk, or for a GPU's stream.

use std::sync::Arc;

use futures::FutureExt;

use crate::error::{Error, Result};
use crate::limits;
use crate::protocol::Question;
use crate::runtime::TaskSet;
use crate::transport::Environment;
use crate::wire::Control;

pub(super) struct Answers {
    env: Arc<Environment>,
    pub(super) tasks: TaskSet<Control>,
    open_queries: usize,
    open_awaits: usize,
}

impl Answers {
    pub(super) fn new(env: &Arc<Environment>) -> Self {
        Self { env: Arc::clone(env), tasks: TaskSet::new(), open_queries: 0, open_awaits: 0 }
    }

    /// An error ends the link.
    pub(super) fn begin(&mut self, question: Question) -> Result<()> {
        let grants = Arc::clone(&self.env.grants);
        match question {
            Question::Query { id, query } if self.open_queries < limits::OPEN_QUERIES => {
                self.open_queries += 1;
                let reply = move || Control::Reply { id, page: grants.answer_blocking(&query) };
                self.tasks.spawn_blocking(&self.env.runtime, reply);
            }
            Question::Await { grant } if self.open_awaits < limits::OPEN_AWAITS => {
                self.open_awaits += 1;
                self.tasks
                    .push(grants.await_event(grant).map(move |()| Some(Control::Ready { grant })));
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
