//! The connection actor: runs one `Protocol` against real sockets and real time.
//!
//! ```text
//! dialled:   idle ──▶ dialling ──▶ linked ──▶ idle ...     until closed, or idle with no handle
//! accepted:                        linked                  until closed or lost
//! ```
//!
//! An accepted connection goes on as a dialled one if a session of ours has come to share it.
//!
//! Each state has its own loop of turns. A turn checks whether to stop, empties the mailbox, advances the
//! protocol, carries out its outbox, and sleeps. Only the actor touches its `Link`. While it sleeps, a
//! caller may borrow the mailbox; see `handle::mailbox`.

mod answers;
mod control;
mod link;

use std::convert::Infallible;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use tokio::time::Sleep;
use tokio_util::task::AbortOnDropHandle;

use self::link::Link;
use super::context::EngineContext;
use super::handle::{ActorEnd, ConnectionHandle, ConnectionState, Dial, PeerEvent};
use super::handshake::Dialled;
use super::messages::{AcceptRequest, Established};
use crate::actors::handshake;
use crate::error::{Error, ErrorKind, Result};
use crate::id::EngineId;
use crate::protocol::{ConnectionShared, HeartbeatRole, Outbox, Protocol};
use crate::runtime::{Driver, task};
use crate::wire::{Control, Fault};

/// After this many commands and turns, the actor lets the rest of its thread run.
const BUDGET: usize = 256;
/// How often to look again while the whole engine's inbox is full.
const FULL_INBOX: Duration = Duration::from_millis(100);

pub(super) enum LinkOrigin {
    /// If it `shares`, it gives way to a connection that the peer has made to us.
    Dialled {
        dial: Arc<Dial>,
        shares: bool,
    },
    Accepted(Box<Established>),
}

struct ConnectionActor {
    context: Arc<EngineContext>,
    driver: Rc<Driver>,
    worker: usize,
    shared: Arc<ConnectionShared>,
    /// How much of `BUDGET` is used.
    spent: usize,
    timer: Pin<Box<Sleep>>,
    /// The last link's id, and the engine at its other end.
    last: Option<(u128, EngineId)>,
    end: ActorEnd,
}

pub(super) async fn run(
    context: Arc<EngineContext>,
    driver: Rc<Driver>,
    worker: usize,
    handle: Arc<ConnectionHandle>,
    end: ActorEnd,
    origin: LinkOrigin,
) {
    let shared = Arc::clone(&handle.shared);
    let timer = Box::pin(tokio::time::sleep(Duration::ZERO));
    let mut actor =
        ConnectionActor { context, driver, worker, shared, spent: 0, timer, last: None, end };
    let (dial, shares) = match origin {
        LinkOrigin::Dialled { dial, shares } => (Some(dial), shares),
        LinkOrigin::Accepted(link) => (actor.linked(&handle, *link).await, false),
    };
    if let Some(dial) = dial {
        actor.keep_session(handle, dial, shares).await;
    }
}

impl ConnectionActor {
    fn protocol(&mut self) -> &mut Protocol {
        &mut self.end.mailbox.protocol
    }

    /// The idle state. It dials whenever a job needs a link.
    async fn keep_session(&mut self, handle: Arc<ConnectionHandle>, dial: Arc<Dial>, shares: bool) {
        // The cache keeps a live session, but only the caller's handles keep an idle one.
        let weak = Arc::downgrade(&handle);
        drop(handle);
        while self.shared.end.get().is_none()
            && let Some(handle) = weak.upgrade()
        {
            self.turn_unlinked().await;
            if !self.protocol().wants_link() {
                if self.protocol().is_leaving() {
                    handle.parted.store(true, Ordering::Relaxed);
                    handle.closer().close(Error::disconnected());
                }
                drop(handle);
                self.sleep(None, std::future::pending::<()>()).await;
                continue;
            }
            handle.enter(ConnectionState::Connecting);
            match self.dialling(&dial, shares && self.last.is_none()).await {
                Ok(Dialled::Link(mut link)) => {
                    link.introduce(&handle);
                    self.linked(&handle, *link).await;
                }
                Ok(Dialled::Shared(successor)) => {
                    let alias = AcceptRequest::Alias {
                        address: dial.address.clone(),
                        serial: successor.serial,
                    };
                    let _ = self.context.parent.try_send(alias);
                    let _ = handle.successor.set(successor);
                    handle.closer().close(Error::disconnected());
                }
                Err(error) => {
                    tracing::debug!(%error, "dial failed");
                    self.fail_jobs(&handle, &error, false);
                }
            }
        }
    }

    async fn dialling(&mut self, dial: &Arc<Dial>, shares: bool) -> Result<Dialled> {
        let (context, name, dial) =
            (Arc::clone(&self.context), format!("dial {}", dial.address), Arc::clone(dial));
        let after = self.last.map(|(link, _)| link);
        let dial = async move { handshake::dial(&context, &dial, after, shares).await };
        let mut dial = AbortOnDropHandle::new(task::spawn(&self.context.env.runtime, &name, dial));
        loop {
            self.check_open()?;
            if let Some(result) = self.sleep(None, &mut dial).await {
                return result.unwrap_or_else(|_| Err(Error::engine_stopped()));
            }
            self.turn_unlinked().await;
        }
    }

    async fn turn_unlinked(&mut self) {
        self.empty_mailbox().await;
        // Only a link can fail, and without one the outbox holds nothing but ended jobs.
        let _ = self.protocol().advance(Instant::now());
        self.protocol().out.ended.clear();
    }

    /// Runs a link to its end, and gives the way to dial the next.
    async fn linked(
        &mut self,
        handle: &Arc<ConnectionHandle>,
        established: Established,
    ) -> Option<Arc<Dial>> {
        let (peer, peer_timeout, address) =
            (established.peer, established.peer_timeout, Arc::clone(&self.shared.peer));
        tracing::debug!(%peer, transport = %established.paths[0].0, "connected");
        let role = match established.admission {
            Some(_) => HeartbeatRole::Leads(self.context.started),
            None => HeartbeatRole::Follows,
        };
        established.entry.attach(handle);
        let last = self.last.replace((established.entry.id(), peer));
        if let Some((_, previous)) = last.filter(|&(_, previous)| previous != peer) {
            self.announce(PeerEvent::Restarted { peer, previous, address: Arc::clone(&address) });
        }
        self.announce(PeerEvent::Connected { peer, address: Arc::clone(&address) });
        let error = match Link::open(&self.context, &self.shared, self.worker, established) {
            Ok(mut link) => {
                let limits = link.paths.limits();
                self.protocol().link_up(peer, limits, peer_timeout, role, Instant::now());
                let Err(error) = self.serve(handle, &mut link).await;
                self.end.mailbox.inline = None;
                // What was settled before the end still counts.
                self.protocol().out.control.push(Control::Close { fault: Fault::new(&error) });
                let _ = self.carry_out(handle, &mut link);
                link.close().await;
                error
            }
            Err(error) => error,
        };
        tracing::debug!(%peer, %error, "disconnected");
        // Every path has stopped, so this leaves none of their events for the next link.
        self.end.mailbox.take_events(Instant::now());
        self.shared.meter.counters.lock().unlink();
        let (parted, dial) = (self.protocol().has_parted(), handle.dial_or_end(&error));
        let goodbye = parted || self.protocol().was_closed_by_peer();
        // A session that the peer has disconnected goes on, and has yet to end.
        handle
            .parted
            .store(parted && (dial.is_none() || self.protocol().is_leaving()), Ordering::Relaxed);
        self.fail_jobs(handle, &error, true);
        let by_us = matches!(error.kind(), ErrorKind::Closed | ErrorKind::Cancelled);
        let error = error.with_peer(&address);
        let is_private = self.protocol().is_private();
        if !by_us && !is_private {
            self.context.inbox.report_loss(peer, error.clone(), goodbye);
        }
        if by_us || parted {
            self.announce(PeerEvent::Disconnected { peer, address });
        } else {
            if !is_private {
                self.context.inbox.fail_claims_on(peer, &error);
            }
            self.announce(PeerEvent::Lost { peer, address, error, goodbye });
        }
        dial
    }

    /// The linked state. The error says why the link must end.
    async fn serve(
        &mut self,
        handle: &Arc<ConnectionHandle>,
        link: &mut Link,
    ) -> Result<Infallible> {
        let mut reported = None;
        loop {
            self.check_open()?;
            self.empty_mailbox().await;
            let (now, protocol) = (Instant::now(), &mut self.end.mailbox.protocol);
            if self.context.inbox.has_room() {
                protocol.refill_credit(handle.unread.load(Ordering::Relaxed));
            } else {
                protocol.sweep_by(now + FULL_INBOX);
            }
            link.report(protocol, now)?;
            if protocol.is_draining() {
                handle.enter(ConnectionState::Disconnecting);
            }
            protocol.advance(now)?;
            link.dispatch(protocol, now)?;
            let current = Some((link.paths.transport(), link.paths.is_starting()));
            if std::mem::replace(&mut reported, current) != current {
                let mut counters = self.shared.meter.counters.lock();
                counters.link = Some((link.peer, link.paths.transport()));
                counters.choice = link.paths.choice(&link.left_out);
            }
            self.carry_out(handle, link)?;
            self.end.mailbox.inline = link.paths.inline();
            self.sleep(link.paths.wake_at(), link.ready()).await;
        }
    }

    /// Messages leave before callers wake, so that one who exits at once cannot keep them from the peer.
    fn carry_out(&mut self, handle: &Arc<ConnectionHandle>, link: &mut Link) -> Result<()> {
        let out = &mut self.end.mailbox.protocol.out;
        let written = link.control.write(out.control.drain(..));
        out.deliveries
            .drain(..)
            .for_each(|delivery| self.context.inbox.deliver(handle, link.peer, delivery));
        out.ended.clear();
        written
    }

    /// Call it after a link that was `lost`, or a dial that failed.
    fn fail_jobs(&mut self, handle: &ConnectionHandle, error: &Error, lost: bool) {
        if self.protocol().is_leaving() {
            let _ = self.shared.end.set(error.clone());
        }
        handle.last_loss.send_replace(Some(error.clone()));
        let (goes_on, now) = (self.shared.end.get().is_none(), Instant::now());
        if goes_on {
            handle.enter(ConnectionState::Idle);
        }
        self.protocol().link_down(error, lost && goes_on, now);
        let _ = self.protocol().advance(now);
        self.protocol().out = Outbox::default();
    }

    fn announce(&mut self, event: PeerEvent) {
        if !self.protocol().is_private() {
            let _ = self.context.peer_events.send(event);
        }
    }

    fn check_open(&self) -> Result<()> {
        self.shared.end.get().cloned().map_or(Ok(()), Err)
    }

    async fn empty_mailbox(&mut self) {
        if self.spent >= BUDGET {
            self.spent = 0;
            self.driver.submit_and_yield().await;
        }
        self.spent += 1 + self.end.mailbox.take_commands(BUDGET - self.spent, Instant::now());
        if self.spent > BUDGET {
            // Commands may be left.
            self.shared.wake();
        }
    }

    /// Sleeps until there is something to do, at the latest `until`. Gives `other`'s result if that was it.
    async fn sleep<T>(
        &mut self,
        until: Option<Instant>,
        other: impl Future<Output = T>,
    ) -> Option<T> {
        let wake_at = self.protocol().wake_at().into_iter().chain(until).min().map(Into::into);
        if let Some(at) = wake_at.filter(|&at| at != self.timer.deadline()) {
            self.timer.as_mut().reset(at);
        }
        let sleep = async {
            tokio::select! {
                biased;
                result = other => Some(result),
                () = self.shared.woken() => None,
                () = &mut self.timer, if wake_at.is_some() => None,
            }
        };
        self.end.lock.while_unlocked(&mut self.end.mailbox, sleep).await
    }
}
