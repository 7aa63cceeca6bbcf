//! A link's lanes, and the replacement of those that are lost.
//!
//! ```text
//! up ──▶ stopping ──▶ down ──▶ up, as the next generation
//! ```
//!
//! The dialler dials a successor only once its own end has stopped, and the listener confirms one
//! only once its own has. So a slice that goes again is never overtaken by its first attempt.

use std::sync::Arc;
use std::task::{self, Poll};
use std::time::{Duration, Instant};

use futures::future::{LocalBoxFuture, join_all};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio_util::task::AbortOnDropHandle;

use super::handshake::{Joining, Renewal};
use super::{Context, Handle, task as named};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::{Ledger, Slice};
use crate::transport::lane::{self, Shard, Shortcut, Stream};
use crate::wire::control::Control;

/// A slice under which this many lanes are lost will never get through.
const ATTEMPTS: u8 = 16;
/// A lane that is lost this soon makes its successor wait, longer each time.
const SHORT_LIFE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

pub(super) struct Lanes {
    context: Arc<Context>,
    ledger: Arc<Ledger>,
    shortcut: Arc<Shortcut>,
    worker: usize,
    renewal: Renewal,
    slots: Vec<Slot>,
    /// Lanes on their way to a worker, or stopping. Closing waits for these.
    settling: FuturesUnordered<LocalBoxFuture<'static, Option<News>>>,
    dials: FuturesUnordered<LocalBoxFuture<'static, News>>,
    news: Vec<News>,
}

enum News {
    Stopped(usize, Vec<Slice>),
    Dialled(usize, Result<Stream>),
    Offered(Box<Joining>),
}

struct Slot {
    state: State,
    generation: u32,
    since: Instant,
    pause: Duration,
    /// What waits for the successor.
    held: Vec<Slice>,
    offer: Option<Joining>,
}

enum State {
    Up(Shard),
    Stopping,
    Down,
}

impl Lanes {
    pub(super) fn new(
        context: &Arc<Context>,
        handle: &Handle,
        worker: usize,
        renewal: Renewal,
        streams: Vec<Stream>,
    ) -> Self {
        let (context, now) = (Arc::clone(context), Instant::now());
        let (ledger, shortcut) = (Arc::clone(&handle.ledger), Arc::clone(&handle.shortcut));
        let down = |_| {
            let (generation, pause, held, offer) = Default::default();
            Slot { state: State::Down, generation, since: now, pause, held, offer }
        };
        let (slots, (settling, dials, news)) =
            (streams.iter().map(down).collect(), Default::default());
        let mut lanes =
            Self { context, ledger, shortcut, worker, renewal, slots, settling, dials, news };
        streams
            .into_iter()
            .enumerate()
            .for_each(|(lane, stream)| lanes.start(lane, 0, stream, now));
        lanes
    }

    fn start(&mut self, lane: usize, generation: u32, stream: Stream, now: Instant) {
        let (context, worker) = (Arc::clone(&self.context), self.worker + lane);
        let (grants, blocking) = (Arc::clone(&context.grants), context.accept_runtime.clone());
        let (shard, task) = lane::open(
            stream,
            (lane, generation),
            (lane == 0).then(|| Arc::clone(&self.shortcut)),
            grants,
            Arc::clone(&self.ledger),
            blocking,
        );
        let name = format!("lane {lane} {}", self.ledger.peer);
        let started =
            async move { context.workers.spawn(worker, name, |driver| task.run(driver)).await };
        self.settling.push(started.map(|()| None).boxed_local());
        let slot = &mut self.slots[lane];
        slot.held.drain(..).for_each(|slice| shard.post(slice));
        (slot.state, slot.generation, slot.since) = (State::Up(shard), generation, now);
    }

    pub(super) fn len(&self) -> usize {
        self.slots.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// For each lane that is up, when the peer's bytes last reached it.
    pub(super) fn heard_at(&self) -> impl Iterator<Item = Option<Instant>> {
        self.slots.iter().map(|slot| match &slot.state {
            State::Up(shard) => shard.heard_at(),
            _ => None,
        })
    }

    pub(super) fn post(&mut self, slice: Slice) {
        match &mut self.slots[slice.shard] {
            Slot { state: State::Up(shard), .. } => shard.post(slice),
            slot => slot.held.push(slice),
        }
    }

    /// Begins to replace a lane, if it is still that generation or none is given.
    pub(super) fn replace(&mut self, lane: usize, generation: Option<u32>, now: Instant) {
        let Some(slot) = self
            .slots
            .get_mut(lane)
            .filter(|slot| generation.is_none_or(|lost| lost == slot.generation))
        else {
            return;
        };
        match std::mem::replace(&mut slot.state, State::Stopping) {
            State::Up(shard) => {
                let longer = (2 * slot.pause).clamp(Duration::from_millis(1), LONGEST_PAUSE);
                slot.pause = if now - slot.since < SHORT_LIFE { longer } else { Duration::ZERO };
                slot.since = now;
                self.settling.push(
                    shard.stop().map(move |slices| Some(News::Stopped(lane, slices))).boxed_local(),
                );
            }
            other => slot.state = other,
        }
    }

    /// Ready when `advance` has something to do.
    pub(super) fn poll(&mut self, cx: &mut task::Context<'_>) -> Poll<()> {
        while let Poll::Ready(Some(news)) = self.settling.poll_next_unpin(cx) {
            self.news.extend(news);
        }
        while let Poll::Ready(Some(news)) = self.dials.poll_next_unpin(cx) {
            self.news.push(news);
        }
        while let Renewal::Accepted { joins, .. } = &mut self.renewal
            && let Poll::Ready(Some(joining)) = joins.poll_recv(cx)
        {
            self.news.push(News::Offered(Box::new(joining)));
        }
        if self.news.is_empty() { Poll::Pending } else { Poll::Ready(()) }
    }

    /// When the listener stops waiting for a successor.
    pub(super) fn wake_at(&self) -> Option<Instant> {
        let down = self.slots.iter().filter(|slot| matches!(slot.state, State::Down));
        let since = down
            .map(|slot| slot.since)
            .min()
            .filter(|_| matches!(self.renewal, Renewal::Accepted { .. }));
        since.map(|since| since + self.context.config.peer_timeout)
    }

    /// An error ends the link. Once we have said that we have `drained`, the peer may end the link at
    /// any time, and its lanes can close before its last words arrive. The control stream then decides.
    pub(super) fn advance(
        &mut self,
        control: &mut Vec<Control>,
        drained: bool,
        now: Instant,
    ) -> Result<()> {
        let lost = |why: &str| {
            Error::new(ErrorKind::ConnectionLost, format!("a lane was lost, and {why}"))
        };
        for news in std::mem::take(&mut self.news) {
            match news {
                News::Stopped(lane, mut slices) => {
                    slices.iter_mut().for_each(|slice| slice.attempts += 1);
                    if slices.iter().any(|slice| slice.attempts == ATTEMPTS) {
                        return Err(lost("so was every one that took its place"));
                    }
                    self.slots[lane].held.extend(slices);
                    self.slots[lane].state = State::Down;
                    self.renew(lane, control, now);
                }
                News::Dialled(lane, Err(error)) if drained => {
                    tracing::debug!(lane, %error, "no new lane, but the link is ending");
                }
                News::Dialled(lane, stream) => {
                    let stream = stream.map_err(|error| {
                        lost(&format!("no new one can be made: {}", error.message()))
                    })?;
                    self.start(lane, self.slots[lane].generation.saturating_add(1), stream, now);
                }
                News::Offered(joining) => {
                    let lane = joining.lane;
                    let newest = |slot: &Slot| {
                        slot.offer.as_ref().map_or(slot.generation, |offer| offer.generation)
                    };
                    if self.slots.get(lane).is_some_and(|slot| joining.generation > newest(slot)) {
                        self.slots[lane].offer = Some(*joining);
                        self.replace(lane, None, now);
                        self.renew(lane, control, now);
                    }
                }
            }
        }
        if self.wake_at().is_some_and(|due| due <= now) {
            Err(lost("the peer made no new one"))
        } else {
            Ok(())
        }
    }

    fn renew(&mut self, lane: usize, control: &mut Vec<Control>, now: Instant) {
        let slot @ Slot { state: State::Down, .. } = &mut self.slots[lane] else { return };
        let (generation, pause) = (slot.generation, slot.pause);
        match (&self.renewal, slot.offer.take()) {
            (Renewal::Dialled(joiner), _) => {
                tracing::debug!(lane, "replacing a lane");
                let (joiner, context) = (Arc::clone(joiner), Arc::clone(&self.context));
                let dial = async move {
                    tokio::time::sleep(pause).await;
                    context.in_time(joiner.join(lane as u16, generation.saturating_add(1))).await
                };
                let name = format!("dial lane {lane} {}", self.ledger.peer);
                let dial =
                    AbortOnDropHandle::new(named::spawn(&self.context.accept_runtime, &name, dial));
                let dialled = move |joined: Result<_, _>| {
                    News::Dialled(lane, joined.unwrap_or_else(|_| Err(Error::engine_stopped())))
                };
                self.dials.push(dial.map(dialled).boxed_local());
            }
            (_, Some(joining)) => {
                let generation = joining.generation;
                if let Ok(stream) = joining.confirm() {
                    self.start(lane, generation, stream, now);
                }
            }
            (_, None) => control.push(Control::LaneLost { lane: lane as u16, generation }),
        }
    }

    /// When the future ends, no lane touches memory or sends an event.
    pub(super) async fn stop(self) {
        let up = self.slots.into_iter().filter_map(|slot| match slot.state {
            State::Up(shard) => Some(shard.stop()),
            _ => None,
        });
        futures::join!(join_all(up), self.settling.count());
    }
}
