//! A connection's protocol and the queues that feed it: the one way in for every job.
//!
//! The actor holds all of it under a `TaskLock`, and takes nothing from the queues without that lock. So
//! while the actor sleeps, a caller may take a turn in its place and find everything in order. Such a turn
//! does no I/O but one inline post. It wakes the actor for whatever else has come up.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::OwnedSemaphorePermit;

use super::ConnectionHandle;
use crate::protocol::{CompletionGuard, ConnectionShared, Event, Job, JobId, Protocol};
use crate::transport::InlinePath;

pub(crate) enum Command {
    Start(CompletionGuard),
    /// The job's timeout or deadline has changed.
    Retime(JobId),
    Disconnect,
    /// Takes over a detached job. The handle keeps a session from ending while this is on its way.
    Adopt(Arc<Job>, OwnedSemaphorePermit, Arc<ConnectionHandle>),
}

pub(crate) struct Mailbox {
    pub(crate) protocol: Protocol,
    /// That of the link's first data path. Without one, callers take no turns.
    pub(crate) inline: Option<Arc<dyn InlinePath>>,
    pub(super) commands: flume::Receiver<Command>,
    pub(super) events: flume::Receiver<Event>,
    /// Handles have weak senders. So dropping this drops the queued commands, which ends their jobs.
    pub(super) _sender: flume::Sender<Command>,
}

/// The mailbox as the lock passes it round. It is empty only in the hands of one who has passed it on.
#[derive(Default)]
pub(crate) struct HeldMailbox(pub(super) Option<Box<Mailbox>>);

impl Deref for HeldMailbox {
    type Target = Mailbox;

    fn deref(&self) -> &Mailbox {
        self.0.as_ref().expect("it is held")
    }
}

impl DerefMut for HeldMailbox {
    fn deref_mut(&mut self) -> &mut Mailbox {
        self.0.as_mut().expect("it is held")
    }
}

impl Mailbox {
    pub(crate) fn take_events(&mut self, now: Instant) {
        self.events.try_iter().for_each(|event| self.protocol.handle_event(event, now));
    }

    /// Takes the events, and up to `most` commands. Gives how many commands it took.
    pub(crate) fn take_commands(&mut self, most: usize, now: Instant) -> usize {
        let mut taken = 0;
        while taken < most
            && let Ok(command) = self.commands.try_recv()
        {
            self.obey(command, now);
            taken += 1;
        }
        self.take_events(now);
        taken
    }

    fn obey(&mut self, command: Command, now: Instant) {
        // A cancel that came before this command must be known first, or a retry could overtake it.
        self.take_events(now);
        match command {
            Command::Start(guard) => self.protocol.submit(guard, now),
            Command::Disconnect => self.protocol.leave(),
            Command::Retime(job) => self.protocol.watch(job, now),
            Command::Adopt(job, permit, _handle) => self.protocol.adopt(&job, permit),
        }
    }

    /// Takes a turn on a caller's thread, and wakes the actor if that leaves anything to do.
    pub(super) fn caller_turn(&mut self, command: Option<Command>, shared: &ConnectionShared) {
        let (now, timer) = (Instant::now(), self.protocol.wake_at());
        match command {
            Some(command) => self.obey(command, now),
            None => self.take_events(now),
        }
        let must_end_link = self.protocol.advance_jobs(now).is_err();
        let out = &mut self.protocol.out;
        // The newest slice is usually the caller's own. The path refuses one that does not suit it.
        if let Some(inline) = &self.inline
            && let Some(slice) = out.slices.pop()
        {
            out.slices.extend(inline.try_post(slice));
        }
        // Ending any other job would run its waker here, perhaps under a lock of the caller's.
        out.ended.retain(|job| !job.gate().is_closed());
        if must_end_link || !out.is_empty() || self.protocol.wake_at() != timer {
            shared.wake();
        }
    }
}
