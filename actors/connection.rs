//! The connection actor: runs one `Protocol` against real sockets and real time.
//!
//! ```text
//! dialled:   idle ──▶ dialling ──▶ linked ──▶ idle ...     until closed, or idle with no handle
//! accepted:                        linked                  until closed or lost
//! ```
//!
//! It empties its mailbox in every state. Only while a link ends does it pause, for at most 100 ms.

use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use futures::future::OptionFuture;
use tokio::time::Sleep;
use tokio_util::task::AbortOnDropHandle;

use super::handle::{Closer, Mailbox};
use super::handshake::{self, Established};
use super::link::Link;
use super::{Command, Context, Handle, task};
use crate::address::Address;
use crate::error::{Error, Result};
use crate::protocol::{Event, Ledger, Protocol};
use crate::transport::tcp::Driver;
use crate::wire::control::{Answer, Control};
use crate::wire::fault::Fault;

/// After this many commands and turns, the actor lets the rest of its thread run.
const BUDGET: usize = 256;
/// When a lane breaks, the control stream gets this long to bring the peer's last answers and reason.
const LAST_WORDS: Duration = Duration::from_millis(50);

/// How often to look again while the whole engine's inbox is full.
const FULL_INBOX: Duration = Duration::from_millis(100);

pub(super) enum Origin {
    Dialled { address: Address, session: u64 },
    Accepted { link: Established, predecessor: Option<Closer> },
}

struct Actor {
    context: Arc<Context>,
    driver: Rc<Driver>,
    worker: usize,
    ledger: Arc<Ledger>,
    protocol: Protocol,
    spent: usize,
    timer: Pin<Box<Sleep>>,
    lost_shard: Option<(Instant, Error)>,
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
        timer: Box::pin(tokio::time::sleep(Duration::ZERO)),
        spent: 0,
        lost_shard: None,
        context,
        driver,
        worker,
        mailbox,
    };
    match origin {
        Origin::Dialled { address, session } => actor.keep_session(handle, address, session).await,
        Origin::Accepted { link, predecessor } => {
            OptionFuture::from(predecessor.map(|predecessor| predecessor.exited())).await;
            actor.linked(&handle, link, false).await;
        }
    }
}

impl Actor {
    async fn keep_session(&mut self, handle: Arc<Handle>, address: Address, session: u64) {
        // The cache keeps a live session, but only the caller's handles keep a dead one.
        let weak = Arc::downgrade(&handle);
        drop(handle);
        while self.ledger.end.get().is_none()
            && let Some(handle) = weak.upgrade()
        {
            self.turn_unlinked().await;
            if !self.protocol.wants_link() {
                drop(handle);
                self.wait(None, std::future::pending::<()>()).await;
                continue;
            }
            match self.dialling(&address, session).await {
                Ok(link) => self.linked(&handle, link, true).await,
                Err(error) => {
                    tracing::debug!(%error, "dial failed");
                    self.protocol.link_down(&error, false);
                }
            }
        }
    }

    async fn dialling(&mut self, address: &Address, session: u64) -> Result<Established> {
        let (context, to) = (Arc::clone(&self.context), address.clone());
        let dial = async move { context.in_time(handshake::dial(&context, &to, session)).await };
        let dial = task::spawn(&self.context.accept_runtime, &format!("dial {address}"), dial);
        let mut dial = pin!(AbortOnDropHandle::new(dial));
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

    async fn linked(&mut self, handle: &Arc<Handle>, established: Established, dialled: bool) {
        let (peer, transport, patience) =
            (established.peer, established.transport, established.patience);
        let error = match Link::open(&self.context, &self.ledger, self.worker, established, dialled)
            .await
        {
            Ok(mut link) => {
                let shape = link.shape();
                tracing::debug!(%peer, %transport, shards = shape.shards, "connected");
                if !dialled {
                    link.queue(&Answer::Ready {});
                }
                self.protocol.link_up(peer, shape, patience, Instant::now());
                let Err(error) = self.serve(handle, &mut link).await;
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
        self.lost_shard = None;
        self.ledger.tally.lock().unlink();
        if !dialled {
            let _ = self.ledger.end.set(error.clone());
        }
        self.protocol.link_down(&error, dialled && self.ledger.end.get().is_none());
        let _ = self.protocol.advance(Instant::now());
        self.protocol.out = Default::default();
        if error.kind() != crate::ErrorKind::Closed {
            self.context.inbox.report_loss(peer, error.with_peer(&self.ledger.peer));
        }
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
            self.protocol.advance(now)?;
            link.dispatch(&mut self.protocol.out, now)?;
            if transport.replace(link.transport()) != transport {
                self.ledger.tally.lock().link = Some((link.peer, link.transport()));
            }
            self.carry_out(handle, link)?;
            if let Some((_, error)) = self.lost_shard.take_if(|(until, _)| *until <= now) {
                return Err(error);
            }
            self.wait(link.wake_at(), link.ready()).await;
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
        let lost_shard = self.lost_shard.as_ref().map(|&(until, _)| until);
        let wake_at = self
            .protocol
            .wake_at()
            .into_iter()
            .chain(lost_shard)
            .chain(until)
            .min()
            .map(Into::into);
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
        // A cancel that came before this command must be known before it is.
        self.take_events(now);
        self.spent += 1;
        match command {
            Command::Start(ticket) => self.protocol.submit(ticket, now),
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
            Event::ShardLost(error) => {
                self.lost_shard.get_or_insert((now + LAST_WORDS, error));
            }
            Event::Cancelled(job) => self.protocol.cancelled(job),
            Event::Nudge => {}
        }
    }
}
