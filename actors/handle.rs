//! The way into a connection actor.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use rustix_futex_sync::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Inbox;
use super::handshake::{Dial, Established, Introduction};
use crate::ConnectionState;
use crate::error::{Error, ErrorKind, Result};
use crate::id::EngineId;
use crate::limits;
use crate::memory::Plan;
use crate::protocol::{Event, Job, JobId, Ledger, Ticket, Work};
use crate::transport::lane::Shortcut;

pub(crate) enum Command {
    Start(Ticket),
    /// The job's timeout or deadline has changed.
    Retime(JobId),
    Disconnect,
    /// The handle keeps a session from ending while the command is on its way.
    Adopt(Arc<Job>, OwnedSemaphorePermit, Arc<Handle>),
}

pub(crate) struct Handle {
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) shortcut: Arc<Shortcut>,
    pub(super) serial: u64,
    pub(crate) state: watch::Sender<ConnectionState>,
    /// Why the last link ended, or the last dial failed.
    pub(super) last_loss: watch::Sender<Option<Error>>,
    /// Weak, because the letters in it hold their connections.
    inbox: Weak<Inbox>,
    pub(crate) introduction: Mutex<Introduction>,
    /// How to reach the peer again. An accepted connection has none, unless it is shared.
    dial: Mutex<Option<Arc<Dial>>>,
    /// The connection that took this one's place in its first dial.
    pub(crate) successor: OnceLock<Arc<Handle>>,
    leaving: AtomicBool,
    /// Both ends drained before it ended.
    pub(super) parted: AtomicBool,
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
    _closed: Closed,
    _exited: DropGuard,
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        // After a panic a ticket may lie there, and keep its own channel alive.
        self.events.drain();
    }
}

struct Closed(watch::Sender<ConnectionState>);

impl Drop for Closed {
    fn drop(&mut self) {
        self.0.send_replace(ConnectionState::Closed);
    }
}

/// Closes a connection without keeping it alive.
#[derive(Clone)]
pub(crate) struct Closer {
    ledger: Arc<Ledger>,
    exited: CancellationToken,
}

impl Handle {
    pub(super) fn new(peer: String, serial: u64, inbox: &Arc<Inbox>) -> (Arc<Self>, Mailbox) {
        let (_keep_open, commands) = flume::unbounded();
        let (tell, events) = flume::unbounded();
        let (introduction, dial, successor, leaving, parted) = Default::default();
        let handle = Self {
            serial,
            shortcut: Arc::default(),
            state: watch::Sender::new(ConnectionState::Connecting),
            last_loss: watch::Sender::new(None),
            inbox: Arc::downgrade(inbox),
            introduction,
            dial,
            successor,
            leaving,
            parted,
            ledger: Ledger::new(peer.into(), tell),
            detached: Arc::new(Semaphore::new(limits::DETACHED_TRANSFERS)),
            unread: AtomicU64::new(0),
            commands: _keep_open.downgrade(),
            exited: CancellationToken::new(),
            next_job: AtomicU64::new(1),
        };
        let _closed = Closed(handle.state.clone());
        let _exited = handle.exited.clone().drop_guard();
        (Arc::new(handle), Mailbox { commands, events, _keep_open, _closed, _exited })
    }

    /// Also says whether the job took the shortcut.
    pub(crate) fn start(
        &self,
        work: Work,
        plan: Plan,
        notice: Option<Vec<u8>>,
    ) -> (Arc<Job>, bool) {
        let id = self.next_job.fetch_add(1, Ordering::Relaxed);
        let job = Arc::new(Job::new(id, work, plan, notice, Arc::clone(&self.ledger)));
        for event in job.plan.events() {
            let ledger = Arc::clone(&self.ledger);
            event.on_end(move || ledger.tell(Event::GpuEventEnded(id)));
        }
        let ticket = Ticket(Arc::clone(&job));
        match self.ledger.end.get() {
            // Only what was under way at the close is cancelled.
            Some(end) if end.kind() == ErrorKind::Cancelled => {
                ticket.refuse(Error::new(ErrorKind::Closed, end.message()))
            }
            None if !self.is_leaving() => match self.shortcut.start(ticket) {
                Ok(()) => return (job, true),
                Err(ticket) => self.submit(ticket),
            },
            _ => self.submit(ticket),
        }
        (job, false)
    }

    /// Waiting for room would block the caller's executor, so a full mailbox is an error.
    fn submit(&self, ticket: Ticket) {
        let Some(commands) = self.commands.upgrade() else { return };
        if commands.len() < limits::COMMANDS {
            let _ = commands.send(Command::Start(ticket));
        } else {
            let message = format!("{} calls are waiting to start already", limits::COMMANDS);
            ticket.refuse(Error::new(ErrorKind::LimitExceeded, message));
        }
    }

    /// Makes known who is at the other end of a new link.
    pub(super) fn introduce(&self, link: &mut Established) {
        *self.introduction.lock() = std::mem::take(&mut link.introduction);
        self.ledger.tally.lock().link = Some((link.card.engine, link.transport));
        self.enter(ConnectionState::Connected);
    }

    pub(crate) fn peer_id(&self) -> Option<EngineId> {
        self.ledger.tally.lock().link.map(|(peer, _)| peer)
    }

    /// An engine that has gone has an empty one.
    pub(crate) fn inbox(&self) -> Arc<Inbox> {
        self.inbox.upgrade().unwrap_or_else(Inbox::new)
    }

    /// Ends when a link is lost after this call, or when it is polled while there is none.
    pub(crate) fn loss(self: &Arc<Self>) -> impl Future<Output = Error> + use<> {
        let (mut losses, mut states) = (self.last_loss.subscribe(), self.state.subscribe());
        let handle = Arc::clone(self);
        async move {
            let has_no_link =
                |state: &_| matches!(state, ConnectionState::Idle | ConnectionState::Closed);
            tokio::select! {
            _ = losses.changed() => {}
            _ = states.wait_for(has_no_link) => {}
            }
            let error =
                handle.ledger.end.get().cloned().or_else(|| handle.last_loss.borrow().clone());
            error.unwrap_or_else(Error::engine_stopped).with_peer(&handle.ledger.peer)
        }
    }

    pub(super) fn enter(&self, state: ConnectionState) {
        self.state.send_if_modified(|current| std::mem::replace(current, state) != state);
    }

    /// Lets the connection dial when it has lost its link. False if it is ending.
    pub(super) fn adopt_dial(&self, dial: &Arc<Dial>) -> bool {
        let mut own = self.dial.lock();
        own.get_or_insert_with(|| Arc::clone(dial));
        self.ledger.end.get().is_none() && !self.is_leaving()
    }

    /// After a link has ended: how to dial the next. If there is no way, the connection ends.
    pub(super) fn dial_or_end(&self, error: &Error) -> Option<Arc<Dial>> {
        let dial = self.dial.lock();
        if dial.is_none() {
            let _ = self.ledger.end.set(error.clone());
        }
        dial.clone()
    }

    pub(crate) fn is_leaving(&self) -> bool {
        self.leaving.load(Ordering::Relaxed)
    }

    pub(crate) fn disconnect(self: &Arc<Self>) -> impl Future<Output = Result<()>> + use<> {
        self.leaving.store(true, Ordering::Relaxed);
        self.send(Command::Disconnect);
        let handle = Arc::clone(self);
        async move {
            handle.exited.cancelled().await;
            handle
                .parted
                .load(Ordering::Relaxed)
                .then_some(())
                .ok_or_else(|| handle.ledger.end_reason())
        }
    }

    /// Never blocks. Each command but `Start` belongs to a handle, so those are bounded too.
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
