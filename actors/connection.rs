//! The connection actor: runs one `Protocol` against real sockets and real time.
//!
//! ```text
//! dialled:   idle ──▶ dialling ──▶ linked ──▶ idle ...     until closed, or idle with no handle
//! accepted:                        linked                  until closed or lost
//! ```
//!
//! An accepted connection that a session of ours has come to share goes on as a dialled one.
//!
//! It empties its mailbox in every state, except while it waits for a link's transports to stop.

use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use tokio::time::Sleep;
use tokio_util::task::AbortOnDropHandle;

use super::accept::Request;
use super::handle::Mailbox;
use super::handshake::{self, Dial, Dialled, Established};
use super::link::Link;
use super::{Command, Context, Handle, task};
use crate::error::{Error, ErrorKind, Result};
use crate::id::EngineId;
use crate::protocol::{Event, Ledger, Protocol, Rhythm, Terms};
use crate::transport::lane::{Driver, SHORTCUT_PATROL, Shortcut};
use crate::wire::control::Control;
use crate::wire::fault::Fault;
use crate::{ConnectionState, PeerEvent};

/// After this many commands and turns, the actor lets the rest of its thread run.
const BUDGET: usize = 256;
/// How often to look again while the whole engine's inbox is full.
const FULL_INBOX: Duration = Duration::from_millis(100);

pub(super) enum Origin {
    /// If it `shares`, it gives way to a connection that the peer has made to us.
    Dialled {
        dial: Arc<Dial>,
        shares: bool,
    },
    Accepted(Box<Established>),
}

struct Actor {
    context: Arc<Context>,
    driver: Rc<Driver>,
    worker: usize,
    ledger: Arc<Ledger>,
    protocol: Protocol,
    shortcut: Arc<Shortcut>,
    /// As the shortcut has them.
    terms: Option<Terms>,
    next_patrol: Option<Instant>,
    spent: usize,
    timer: Pin<Box<Sleep>>,
    lost_lanes: Vec<(usize, u32, Error)>,
    /// The last link, and the engine at its other end.
    last: Option<(u128, EngineId)>,
    /// Last, so that whoever awaits our exit finds every job ended.
    mailbox: Mailbox,
}

pub(super) async fn run(
    context: Arc<Context>,
    driver: Rc<Driver>,
    worker: usize,
    handle: Arc<Handle>,
    mailbox: Mailbox,
    origin: Origin,
) {
    let mut actor = Actor {
        protocol: Protocol::new(Arc::clone(&context.grants), &context.config),
        ledger: Arc::clone(&handle.ledger),
        shortcut: Arc::clone(&handle.shortcut),
        terms: None,
        next_patrol: None,
        timer: Box::pin(tokio::time::sleep(Duration::ZERO)),
        spent: 0,
        lost_lanes: Vec::new(),
        last: None,
        context,
        driver,
        worker,
        mailbox,
    };
    let (dial, shares) = match origin {
        Origin::Dialled { dial, shares } => (Some(dial), shares),
        Origin::Accepted(link) => (actor.linked(&handle, *link).await, false),
    };
    if let Some(dial) = dial {
        actor.keep_session(handle, dial, shares).await;
    }
}

impl Actor {
    async fn keep_session(&mut self, handle: Arc<Handle>, dial: Arc<Dial>, shares: bool) {
        // The cache keeps a live session, but only the caller's handles keep a dead one.
        let weak = Arc::downgrade(&handle);
        drop(handle);
        while self.ledger.end.get().is_none()
            && let Some(handle) = weak.upgrade()
        {
            self.turn_unlinked().await;
            if !self.protocol.wants_link() {
                if self.protocol.is_leaving() {
                    handle.parted.store(true, Ordering::Relaxed);
                    handle.closer().close(Error::disconnected());
                }
                drop(handle);
                self.wait(None, std::future::pending::<()>()).await;
                continue;
            }
            handle.enter(ConnectionState::Connecting);
            match self.dialling(&dial, shares && self.last.is_none()).await {
                Ok(Dialled::Link(mut link)) => {
                    handle.introduce(&mut link);
                    self.linked(&handle, *link).await;
                }
                Ok(Dialled::Shared(successor)) => {
                    let alias =
                        Request::Alias { address: dial.address.clone(), serial: successor.serial };
                    let _ = self.context.parent.try_send(alias);
                    let _ = handle.successor.set(successor);
                    handle.closer().close(Error::disconnected());
                }
                Err(error) => {
                    tracing::debug!(%error, "dial failed");
                    self.unlinked(&handle, &error, false);
                }
            }
        }
    }

    async fn dialling(&mut self, dial: &Arc<Dial>, shares: bool) -> Result<Dialled> {
        let (context, name, dial) =
            (Arc::clone(&self.context), format!("dial {}", dial.address), Arc::clone(dial));
        let after = self.last.map(|(link, _)| link);
        let dial = async move { handshake::dial(&context, &dial, after, shares).await };
        let mut dial =
            pin!(AbortOnDropHandle::new(task::spawn(&self.context.accept_runtime, &name, dial)));
        loop {
            self.check_open()?;
            if let Some(result) = self.wait(None, &mut dial).await {
                return result.unwrap_or_else(|_| Err(Error::engine_stopped()));
            }
            self.turn_unlinked().await;
        }
    }

    async fn turn_unlinked(&mut self) {
        self.empty_mailbox().await;
        // Only a link can fail, and without one the outbox holds nothing else.
        let _ = self.protocol.advance(Instant::now());
        self.protocol.out.ended.clear();
    }

    /// Runs a link to its end, and gives the way to dial the next.
    async fn linked(
        &mut self,
        handle: &Arc<Handle>,
        established: Established,
    ) -> Option<Arc<Dial>> {
        let (peer, patience, address) =
            (established.card.engine, established.patience(), Arc::clone(&self.ledger.peer));
        tracing::debug!(%peer, transport = %established.transport, "connected");
        let rhythm = if established.is_dialled() {
            Rhythm::Follows
        } else {
            Rhythm::Leads(self.context.started)
        };
        established.registration.attach(handle);
        let last = self.last.replace((established.registration.id(), peer));
        if let Some((_, previous)) = last.filter(|&(_, previous)| previous != peer) {
            self.announce(PeerEvent::Restarted { peer, previous, address: Arc::clone(&address) });
        }
        self.announce(PeerEvent::Connected { peer, address: Arc::clone(&address) });
        let error = match Link::open(&self.context, handle, self.worker, established) {
            Ok(mut link) => {
                self.protocol.link_up(peer, link.shape(), patience, rhythm, Instant::now());
                let Err(error) = self.serve(handle, &mut link).await;
                self.set_terms(None, Instant::now());
                // What was settled before the end still counts.
                self.protocol.out.control.push(Control::Close { fault: Fault::new(&error) });
                let _ = self.carry_out(handle, &mut link);
                link.close().await;
                error
            }
            Err(error) => error,
        };
        tracing::debug!(%peer, %error, "disconnected");
        // Every shard has stopped, so this leaves none of their events for the next link.
        self.take_events(Instant::now());
        self.lost_lanes.clear();
        self.ledger.tally.lock().unlink();
        let (parted, dial) = (self.protocol.has_parted(), handle.dial_or_end(&error));
        // A session that the peer has disconnected goes on, and has yet to end.
        handle
            .parted
            .store(parted && (dial.is_none() || self.protocol.is_leaving()), Ordering::Relaxed);
        self.unlinked(handle, &error, true);

        let by_us = matches!(error.kind(), ErrorKind::Closed | ErrorKind::Cancelled);
        let error = error.with_peer(&address);
        if !by_us {
            self.context.inbox.report_loss(peer, error.clone());
        }
        if !by_us && !parted {
            self.context.inbox.fail_claims_on(peer, &error);
        }
        self.announce(if by_us || parted {
            PeerEvent::Disconnected { peer, address }
        } else {
            PeerEvent::Lost { peer, address, error }
        });
        dial
    }

    /// Fails the jobs, after a link that was `lost` or a dial that failed.
    fn unlinked(&mut self, handle: &Handle, error: &Error, lost: bool) {
        if self.protocol.is_leaving() {
            let _ = self.ledger.end.set(error.clone());
        }
        handle.last_loss.send_replace(Some(error.clone()));
        let goes_on = self.ledger.end.get().is_none();
        if goes_on {
            handle.enter(ConnectionState::Idle);
        }
        self.protocol.link_down(error, lost && goes_on);
        let _ = self.protocol.advance(Instant::now());
        self.protocol.out = Default::default();
    }

    fn announce(&self, event: PeerEvent) {
        let _ = self.context.peer_events.send(event);
    }

    async fn serve(
        &mut self,
        handle: &Arc<Handle>,
        link: &mut Link,
    ) -> Result<std::convert::Infallible> {
        let mut transport = None;
        loop {
            self.check_open()?;
            self.empty_mailbox().await;
            let now = Instant::now();
            if self.context.inbox.has_room() {
                self.protocol.refill_credit(handle.unread.load(Ordering::Relaxed));
            } else {
                self.protocol.sweep_by(now + FULL_INBOX);
            }
            link.report(&mut self.protocol, now)?;
            self.set_terms(self.protocol.terms().filter(|_| link.has_shortcut()), now);
            self.lost_lanes.drain(..).try_for_each(|(lane, generation, error)| {
                link.lane_lost(lane, generation, error, now)
            })?;
            if self.protocol.is_draining() {
                handle.enter(ConnectionState::Disconnecting);
            }
            if self.next_patrol.is_some_and(|due| due <= now) {
                self.next_patrol = self.shortcut.patrol().then(|| now + SHORTCUT_PATROL);
            }
            self.protocol.advance(now)?;
            link.dispatch(&mut self.protocol, now)?;
            if transport.replace(link.transport()) != transport {
                self.ledger.tally.lock().link = Some((link.peer, link.transport()));
            }
            self.carry_out(handle, link)?;
            self.wait(link.wake_at().into_iter().chain(self.next_patrol).min(), link.ready()).await;
        }
    }

    fn set_terms(&mut self, terms: Option<Terms>, now: Instant) {
        if std::mem::replace(&mut self.terms, terms) != terms {
            self.shortcut.set_terms(terms);
            self.take_events(now);
            // One of those may have been about something that this turn has already checked.
            self.ledger.tell(Event::Nudge);
        }
    }

    fn check_open(&self) -> Result<()> {
        self.ledger.end.get().cloned().map_or(Ok(()), Err)
    }

    fn carry_out(&mut self, handle: &Arc<Handle>, link: &mut Link) -> Result<()> {
        let out = &mut self.protocol.out;
        out.control.drain(..).for_each(|message| link.queue(&message));
        let written = link.write();
        out.deliveries
            .drain(..)
            .for_each(|delivery| self.context.inbox.deliver(handle, link.peer, delivery));
        out.ended.clear();
        written
    }

    async fn empty_mailbox(&mut self) {
        if self.spent >= BUDGET {
            self.spent = 0;
            self.driver.breathe().await;
        }
        self.spent += 1;
        let now = Instant::now();
        while self.spent < BUDGET
            && let Ok(command) = self.mailbox.commands.try_recv()
        {
            self.obey(command, now);
        }
        self.take_events(now);
    }

    /// Sleeps until there is something to do, at the latest `until`. Gives `other`'s result if that was it.
    async fn wait<T>(
        &mut self,
        until: Option<Instant>,
        other: impl Future<Output = T>,
    ) -> Option<T> {
        // The nudge of a close may have been taken since the caller last looked.
        self.check_open().ok()?;
        let wake_at = self.protocol.wake_at().into_iter().chain(until).min().map(Into::into);
        if let Some(at) = wake_at.filter(|&at| at != self.timer.deadline()) {
            self.timer.as_mut().reset(at);
        }
        tokio::select! {
            biased;
            result = other => return Some(result),
            Ok(event) = self.mailbox.events.recv_async() => self.take_event(event, Instant::now()),
            Ok(command) = self.mailbox.commands.recv_async() => self.obey(command, Instant::now()),
            () = &mut self.timer, if wake_at.is_some() => {}
        }
        None
    }

    fn obey(&mut self, command: Command, now: Instant) {
        // A cancel or a transfer that came before this command must be known before it is.
        self.shortcut.declare();
        self.take_events(now);
        self.spent += 1;
        match command {
            Command::Start(ticket) => self.protocol.submit(ticket, now),
            Command::Disconnect => self.protocol.leave(),
            Command::Retime(job) => self.protocol.watch(job, now),
            Command::Adopt(job, permit, _handle) => self.protocol.adopt(&job, permit),
        }
    }

    fn take_events(&mut self, now: Instant) {
        while let Ok(event) = self.mailbox.events.try_recv() {
            self.take_event(event, now);
        }
    }

    fn take_event(&mut self, event: Event, now: Instant) {
        match event {
            Event::Answered { job, shard, bytes, result } => {
                self.protocol.slice_answered(job, shard, bytes, result, now);
            }
            Event::ShardLost { shard, generation, error } => {
                self.lost_lanes.push((shard, generation, error))
            }
            Event::Cancelled(job) => {
                // If it took the shortcut, it must be known before anything may pass it. The next
                // turn takes that event before it advances.
                self.shortcut.declare();
                self.protocol.cancelled(job);
            }
            Event::GpuEventEnded(job) => self.protocol.event_ended(job, now),
            Event::Departed(ticket) => self.protocol.departed(ticket, now),
            Event::ShortcutTaken => self.next_patrol = Some(now + SHORTCUT_PATROL),
            Event::Nudge => {}
        }
    }
}
