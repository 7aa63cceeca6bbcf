//! The way into a connection actor.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::error::Error;
use crate::limits;
use crate::memory::Plan;
use crate::protocol::{Event, Job, JobId, Ledger, Ticket, Work};

pub(crate) enum Command {
    Start(Ticket),
    /// The job's timeout or deadline has changed.
    Retime(JobId),
    /// The handle keeps a session from ending while the command is on its way.
    Adopt(Arc<Job>, OwnedSemaphorePermit, Arc<Handle>),
}

pub(crate) struct Handle {
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) detached: Arc<Semaphore>,
    /// The cost of this connection's notifications in the inbox.
    pub(super) unread: AtomicU64,
    /// Weak, so that the actor's exit drops the queued commands, which ends their jobs.
    commands: flume::WeakSender<Command>,
    exited: CancellationToken,
    next_job: AtomicU64,
}

/// The actor's end.
pub(super) struct Mailbox {
    pub(super) commands: flume::Receiver<Command>,
    pub(super) events: flume::Receiver<Event>,
    _keep_open: flume::Sender<Command>,
    _exited: DropGuard,
}

/// Closes a connection without keeping it alive.
#[derive(Clone)]
pub(crate) struct Closer {
    ledger: Arc<Ledger>,
    exited: CancellationToken,
}

impl Handle {
    pub(super) fn new(peer: String) -> (Arc<Self>, Mailbox) {
        let (_keep_open, commands) = flume::bounded(limits::MAILBOX);
        let (tell, events) = flume::unbounded();
        let handle = Self {
            ledger: Ledger::new(peer.into(), tell),
            detached: Arc::new(Semaphore::new(limits::DETACHED_TRANSFERS)),
            unread: AtomicU64::new(0),
            commands: _keep_open.downgrade(),
            exited: CancellationToken::new(),
            next_job: AtomicU64::new(1),
        };
        let _exited = handle.exited.clone().drop_guard();
        (Arc::new(handle), Mailbox { commands, events, _keep_open, _exited })
    }

    pub(crate) fn start(&self, work: Work, plan: Plan, notice: Option<Vec<u8>>) -> Arc<Job> {
        let id = self.next_job.fetch_add(1, Ordering::Relaxed);
        let job = Arc::new(Job::new(id, work, plan, notice, Arc::clone(&self.ledger)));
        self.send(Command::Start(Ticket(Arc::clone(&job))));
        job
    }

    /// Blocks while the mailbox is full. That is brief, because the actor empties its mailbox
    /// even when the peer is frozen.
    pub(crate) fn send(&self, command: Command) {
        if let Some(commands) = self.commands.upgrade() {
            let _ = commands.send(command);
        }
    }

    pub(crate) fn closer(&self) -> Closer {
        Closer { ledger: Arc::clone(&self.ledger), exited: self.exited.clone() }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.ledger.tell(Event::Nudge);
    }
}

impl Closer {
    pub(crate) fn close(&self, reason: Error) {
        if self.ledger.end.set(reason).is_ok() {
            self.ledger.tell(Event::Nudge);
        }
    }

    pub(crate) fn exited(&self) -> impl Future<Output = ()> + use<> {
        self.exited.clone().cancelled_owned()
    }
}
