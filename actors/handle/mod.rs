//! What callers hold of the actors. Any thread may use all of it, and no call blocks.
//!
//! A `ConnectionHandle` takes commands in, through its `mailbox`. Notifications come out through the
//! engine's `inbox`.

mod inbox;
mod list;
mod listener;
mod mailbox;
mod services;
mod state;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use rustix_futex_sync::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::{CancellationToken, DropGuard};

pub(crate) use self::inbox::{Inbox, InboxClaim, InboxContent, InboxItem};
pub(crate) use self::list::ConnectionList;
pub(crate) use self::listener::{Decision, ListenerHandle, ListenerKind, PendingRequest};
pub(crate) use self::mailbox::Command;
use self::mailbox::{HeldMailbox, Mailbox};
pub(crate) use self::services::{Backlog, Services};
pub use self::state::{ConnectionState, PeerEvent};
use crate::error::{Error, ErrorKind, Result};
use crate::id::EngineId;
use crate::limits;
use crate::memory::Plan;
use crate::net::Destination;
use crate::protocol::{
    CompletionGuard, ConnectionShared, EngineMeter, Event, Job, JobId, Protocol, Work,
};
use crate::runtime::wakers;
use crate::sync::{TaskLock, TaskLockGuard};
use crate::transport::InlinePath;

/// What a connection needs in order to dial, again and again.
pub(crate) struct Dial {
    pub(crate) address: Destination,
    pub(crate) session: u64,
    pub(crate) service: Option<String>,
    pub(crate) tag: String,
    pub(crate) data: Vec<u8>,
}

/// What the two ends told each other's programs.
#[derive(Default)]
pub(crate) struct PeerData {
    /// The dialler's.
    pub(crate) tag: String,
    /// The other end's.
    pub(crate) data: Vec<u8>,
}

pub(crate) struct ConnectionHandle {
    pub(crate) shared: Arc<ConnectionShared>,
    pub(super) serial: u64,
    pub(crate) state: watch::Sender<ConnectionState>,
    /// Why the last link ended, or the last dial failed.
    pub(super) last_loss: watch::Sender<Option<Error>>,
    /// Weak, because the items in it hold their connections.
    inbox: Weak<Inbox>,
    pub(crate) peer_data: Mutex<PeerData>,
    /// How to reach the peer again. An accepted connection has none, unless a session shares it.
    dial: Mutex<Option<Arc<Dial>>>,
    /// The connection that took this one's place in its first dial.
    pub(crate) successor: OnceLock<Arc<ConnectionHandle>>,
    leaving: AtomicBool,
    /// Both ends drained before it ended.
    pub(super) parted: AtomicBool,
    pub(crate) detached: Arc<Semaphore>,
    /// The cost of this connection's notifications in the inbox.
    pub(super) unread: AtomicU64,
    commands: flume::WeakSender<Command>,
    mailbox: Arc<TaskLock<HeldMailbox>>,
    exited: CancellationToken,
    next_job: AtomicU64,
}

/// The actor's end of a handle. Dropping it ends every job, and then tells callers that the actor has gone.
pub(super) struct ActorEnd {
    pub(super) mailbox: HeldMailbox,
    pub(super) lock: Arc<TaskLock<HeldMailbox>>,
    _closed: CloseState,
    _exited: DropGuard,
}

struct CloseState(watch::Sender<ConnectionState>);

impl Drop for CloseState {
    fn drop(&mut self) {
        self.0.send_replace(ConnectionState::Closed);
    }
}

/// Closes a connection without keeping it alive.
#[derive(Clone)]
pub(crate) struct Closer {
    shared: Arc<ConnectionShared>,
    exited: CancellationToken,
}

impl ConnectionHandle {
    pub(super) fn new(
        peer: String,
        serial: u64,
        (inbox, meter): (&Arc<Inbox>, &Arc<EngineMeter>),
        protocol: Protocol,
    ) -> (Arc<Self>, ActorEnd) {
        let ((_sender, commands), (tell, events)) = (flume::unbounded(), flume::unbounded());
        let (peer_data, dial, successor, leaving, parted, unread, exited) = Default::default();
        let handle = Self {
            shared: ConnectionShared::new(peer.into(), tell, meter),
            state: watch::Sender::new(ConnectionState::Connecting),
            last_loss: watch::Sender::new(None),
            inbox: Arc::downgrade(inbox),
            detached: Arc::new(Semaphore::new(limits::DETACHED_TRANSFERS)),
            commands: _sender.downgrade(),
            mailbox: Arc::new(TaskLock::new()),
            next_job: AtomicU64::new(1),
            serial,
            peer_data,
            dial,
            successor,
            leaving,
            parted,
            unread,
            exited,
        };
        let mailbox = Mailbox { protocol, inline: None, commands, events, _sender };
        let end = ActorEnd {
            mailbox: HeldMailbox(Some(Box::new(mailbox))),
            lock: Arc::clone(&handle.mailbox),
            _closed: CloseState(handle.state.clone()),
            _exited: handle.exited.clone().drop_guard(),
        };
        (Arc::new(handle), end)
    }

    /// Also gives the path on which the caller may poll for the answer, if the job suits that.
    pub(crate) fn start(
        &self,
        work: Work,
        plan: Plan,
        notification: Option<Vec<u8>>,
    ) -> (Arc<Job>, Option<Weak<dyn InlinePath>>) {
        let id = self.next_job.fetch_add(1, Ordering::Relaxed);
        let shared = Arc::clone(&self.shared);
        let job = Arc::new(Job::new(id, work, plan, notification, shared, Instant::now()));
        for event in job.plan.events() {
            let shared = Arc::clone(&self.shared);
            event.on_end(move || shared.tell(Event::GpuEventEnded(id)));
        }
        let guard = CompletionGuard(Arc::clone(&job));
        let inline = wakers::postponed(|| {
            // Only what was under way at the close is cancelled.
            if let Some(end) =
                self.shared.end.get().filter(|end| end.kind() == ErrorKind::Cancelled)
            {
                guard.refuse(Error::new(ErrorKind::Closed, end.message()));
                return None;
            }
            let suits = |mailbox: &TaskLockGuard<HeldMailbox>| {
                mailbox.inline.iter().all(|path| path.suits(&job))
            };
            let mailbox = self.borrow_mailbox().filter(suits);
            let inline =
                mailbox.as_ref().and_then(|mailbox| mailbox.inline.as_ref().map(Arc::downgrade));
            self.obey(mailbox, Command::Start(guard));
            inline
        });
        (job, inline)
    }

    pub(crate) fn retime(&self, job: JobId) {
        wakers::postponed(|| self.obey(self.borrow_mailbox(), Command::Retime(job)));
    }

    /// Polls for the answer to a job that `start` has posted on `path`, for as long as `again` says.
    pub(crate) fn poll_answer(
        &self,
        path: &dyn InlinePath,
        job: JobId,
        again: &mut dyn FnMut() -> bool,
    ) {
        wakers::postponed(|| match path.poll_answer(job, again).then(|| self.borrow_mailbox()) {
            Some(Some(mut mailbox)) => mailbox.caller_turn(None, &self.shared),
            Some(None) => self.shared.wake(),
            None => {}
        });
    }

    /// Gives the mailbox if the actor is asleep on a link with an inline path, and no command is waiting.
    fn borrow_mailbox(&self) -> Option<TaskLockGuard<'_, HeldMailbox>> {
        let is_idle = |mailbox: &TaskLockGuard<HeldMailbox>| {
            mailbox.inline.is_some() && mailbox.commands.is_empty()
        };
        self.mailbox.try_lock().filter(is_idle).filter(|_| self.shared.end.get().is_none())
    }

    /// Carries the command out in the borrowed mailbox, or else leaves it to the actor.
    fn obey(&self, mailbox: Option<TaskLockGuard<'_, HeldMailbox>>, command: Command) {
        match mailbox {
            Some(mut mailbox) => mailbox.caller_turn(Some(command), &self.shared),
            None => self.send(command),
        }
    }

    /// Waiting for room would block the caller's executor, so a full mailbox fails the job. Every other
    /// command belongs to a handle, so those are bounded too.
    pub(crate) fn send(&self, command: Command) {
        let Some(commands) = self.commands.upgrade() else { return };
        match command {
            Command::Start(guard) if commands.len() >= limits::COMMANDS => {
                let message = format!("{} calls are waiting to start already", limits::COMMANDS);
                guard.refuse(Error::over_limit(message));
            }
            command => drop(commands.send(command)),
        }
        self.shared.wake();
    }

    pub(crate) fn peer_id(&self) -> Option<EngineId> {
        self.shared.meter.counters.lock().link.map(|(peer, _)| peer)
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
                handle.shared.end.get().cloned().or_else(|| handle.last_loss.borrow().clone());
            error.unwrap_or_else(Error::engine_stopped).with_peer(&handle.shared.peer)
        }
    }

    pub(super) fn enter(&self, state: ConnectionState) {
        self.state.send_if_modified(|current| std::mem::replace(current, state) != state);
    }

    /// Lets the connection dial when it has lost its link. False if it is ending.
    pub(super) fn adopt_dial(&self, dial: &Arc<Dial>) -> bool {
        let mut own = self.dial.lock();
        own.get_or_insert_with(|| Arc::clone(dial));
        self.shared.end.get().is_none() && !self.is_leaving()
    }

    /// After a link has ended: how to dial the next. If there is no way, the connection ends.
    pub(super) fn dial_or_end(&self, error: &Error) -> Option<Arc<Dial>> {
        let mut dial = self.dial.lock();
        // A service keeps state for each connection, and would take a new link for a new client.
        dial.take_if(|dial| dial.service.is_some());
        if dial.is_none() {
            let _ = self.shared.end.set(error.clone());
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
            let has_parted = handle.parted.load(Ordering::Relaxed);
            if has_parted { Ok(()) } else { Err(handle.shared.end_reason()) }
        }
    }

    pub(crate) fn closer(&self) -> Closer {
        Closer { shared: Arc::clone(&self.shared), exited: self.exited.clone() }
    }
}

impl Drop for ConnectionHandle {
    /// An idle session ends with its last handle.
    fn drop(&mut self) {
        self.shared.wake();
    }
}

impl Closer {
    pub(crate) fn close(&self, reason: Error) {
        if self.shared.end.set(reason).is_ok() {
            self.shared.wake();
        }
    }

    pub(crate) fn exited(&self) -> impl Future<Output = ()> + use<> {
        self.exited.clone().cancelled_owned()
    }
}
