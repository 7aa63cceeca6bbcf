//! The data path of a stream transport: a link's lanes, and the replacement of those that are lost.
//!
//! ```text
//! up ──▶ stopping ──▶ down ──▶ up, as the next generation
//! ```
//!
//! The dialler dials a replacement only once its own end of the old lane has stopped. The listener
//! confirms one only once its end has. So a slice that goes again is never overtaken by its first attempt.

mod width;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures::future::LocalBoxFuture;
use futures::{FutureExt, StreamExt, TryFutureExt};
use serde::{Deserialize, Serialize};
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::task::AbortOnDropHandle;

use self::width::{AddedLane, Width, WidthMessage};
use super::byte_stream::ByteStream;
use super::lane;
use super::lane::{ForNics, LaneHandle};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::net::{Joining, handshake};
use crate::protocol::{Activity, Slice, SliceLimits};
use crate::runtime::{TaskSet, task};
use crate::transport::{
    DataPath, Environment, Hints, InlinePath, OpenPath, PathContext, PathOutput,
};
use crate::wire::codec;

/// A slice under which this many lanes are lost will never get through.
const ATTEMPTS: u8 = 16;
/// A lane that is lost this soon makes its replacement wait, longer each time.
const SHORT_LIFE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

#[async_trait]
pub(super) trait LaneDialler: Send + Sync {
    /// Succeeds if a new stream reaches the peer. A transport that loses no packets has no need to try.
    async fn try_route(&self) -> Result<()> {
        Err(Error::unsupported("a new lane would do no better"))
    }

    /// When it ends, the peer has stopped that lane's earlier generations.
    async fn dial(&self, lane: u16, generation: u32) -> Result<Arc<dyn ByteStream>>;
}

/// Answers the dialler. Call it only once the lane's earlier generations have stopped.
type Adopt = dyn Fn(Joining) -> Result<Arc<dyn ByteStream>> + Send;

pub(super) struct LaneAcceptor {
    pub(super) joins: flume::r#async::RecvStream<'static, Joining>,
    pub(super) adopt: Box<Adopt>,
}

/// Where a link's lanes come from.
pub(super) enum LaneSource {
    Dialled(Arc<dyn LaneDialler>),
    Accepted(LaneAcceptor),
}

#[derive(Serialize, Deserialize)]
enum LaneMessage {
    /// From the listener, which cannot dial a replacement itself.
    LaneLost {
        lane: u16,
        generation: u32,
    },
    Width(WidthMessage),
}

impl LaneMessage {
    fn send(&self, out: &mut PathOutput) {
        out.messages.push(codec::encode_body(self));
    }
}

enum LaneEvent {
    Lost {
        generation: u32,
        error: Error,
    },
    /// With the slices that it had not finished.
    Stopped(Vec<Slice>),
    /// With its generation.
    Dialled(Result<(u32, Arc<dyn ByteStream>)>),
    /// A new stream has reached the peer, after this lane had fallen silent.
    Overtaken {
        generation: u32,
        heard_at: Option<Instant>,
    },
    Joined(Box<Joining>),
    /// Its memory is on a device, and cannot be pulled.
    ForNics(Box<Slice>),
    /// This one and the next are about no one lane.
    Added(Result<Vec<AddedLane>>),
    Width(WidthMessage),
}

pub(super) struct Lanes {
    env: Arc<Environment>,
    context: PathContext,
    source: LaneSource,
    encrypts: bool,
    within_process: bool,
    width: Width,
    /// One for each lane that the link may ever have.
    slots: Vec<LaneSlot>,
    /// Each event has its lane's number. The futures are of lanes that are starting or stopping.
    tasks: TaskSet<(usize, LaneEvent)>,
}

#[derive(Default)]
struct LaneSlot {
    state: LaneState,
    generation: u32,
    /// The last generation that was dialled, whatever became of it. The listener takes only a higher one.
    dialled: Arc<AtomicU32>,
    /// When it last came up, or began to stop.
    since: Option<Instant>,
    pause: Duration,
    /// The slices that wait for the replacement.
    waiting: Vec<Slice>,
    /// The replacement: on its way from the dialler's side, or unconfirmed on the listener's.
    dialling: Option<AbortOnDropHandle<()>>,
    joining: Option<Joining>,
    /// Its place among the engine's added lanes.
    permit: Option<OwnedSemaphorePermit>,
}

impl LaneSlot {
    fn heard_at(&self) -> Option<Instant> {
        let LaneState::Up(handle) = &self.state else { return None };
        handle.heard_at()
    }
}

#[derive(Default)]
enum LaneState {
    Up(LaneHandle),
    Stopping,
    #[default]
    Down,
}

fn lost(why: impl fmt::Display) -> Error {
    Error::connection_lost(format!("a lane was lost, and {why}"))
}

/// Calls `dial` again through an outage, for as long as the peer may be silent.
async fn through_outage<T, F: Future<Output = Result<T>>>(
    config: &Config,
    mut dial: impl FnMut() -> F,
) -> Result<T> {
    use ErrorKind::{Io, TimedOut, Unreachable};
    let give_up = Instant::now() + config.peer_timeout;
    loop {
        match handshake::in_time(config, dial()).await {
            Err(error)
                if matches!(error.kind(), Unreachable | TimedOut | Io)
                    && Instant::now() < give_up =>
            {
                tracing::debug!(%error, "dialling a lane again");
                tokio::time::sleep(LONGEST_PAUSE).await;
            }
            dialled => return dialled,
        }
    }
}

impl Lanes {
    pub(super) fn opener(
        env: Arc<Environment>,
        source: LaneSource,
        streams: Vec<Arc<dyn ByteStream>>,
        most: usize,
    ) -> OpenPath {
        Box::new(move |context| {
            let now = Instant::now();
            let mut lanes = Self {
                encrypts: streams.iter().all(|stream| stream.encrypts()),
                within_process: streams.iter().any(|stream| stream.is_within_process()),
                width: Width::new(&env.config, streams.len(), now),
                slots: std::iter::repeat_with(LaneSlot::default).take(most).collect(),
                tasks: TaskSet::new(),
                env,
                context,
                source,
            };
            lanes.set_open(streams.len());
            for (lane, stream) in streams.into_iter().enumerate() {
                lanes.start(lane, 0, stream, now);
            }
            Box::new(lanes)
        })
    }

    fn start(&mut self, lane: usize, generation: u32, stream: Arc<dyn ByteStream>, now: Instant) {
        let (env, events) = (Arc::clone(&self.env), self.tasks.sender());
        let on_loss = move |error| events.send((lane, LaneEvent::Lost { generation, error }));
        let for_nics = self.context.has_fallback.then(|| -> ForNics {
            let events = self.tasks.sender();
            Box::new(move |slice| events.send((lane, LaneEvent::ForNics(Box::new(slice)))))
        });
        let (handle, task) = lane::open(stream, &self.env, &self.context.shared, lane == 0);
        let worker = self.context.worker + lane;
        let name = format!("lane {lane} {}", self.context.shared.peer);
        self.tasks.push(async move {
            env.workers.spawn(worker, name, |driver| task.run(driver, on_loss, for_nics)).await;
            None
        });
        let slot = &mut self.slots[lane];
        slot.waiting.drain(..).for_each(|slice| handle.post(slice));
        (slot.state, slot.generation, slot.since) = (LaneState::Up(handle), generation, Some(now));
    }

    /// Begins to replace a lane, if it is still that generation or none is given.
    fn stop(&mut self, lane: usize, generation: Option<u32>, now: Instant) {
        let is_meant = |slot: &&mut LaneSlot| generation.is_none_or(|lost| lost == slot.generation);
        let Some(slot) = self.slots.get_mut(lane).filter(is_meant) else { return };
        match std::mem::replace(&mut slot.state, LaneState::Stopping) {
            LaneState::Up(handle) => {
                let longer = (2 * slot.pause).clamp(Duration::from_millis(1), LONGEST_PAUSE);
                let was_brief = slot.since.replace(now).is_some_and(|up| now - up < SHORT_LIFE);
                slot.pause = if was_brief { longer } else { Duration::ZERO };
                self.tasks.push(
                    handle.stop().map(move |slices| Some((lane, LaneEvent::Stopped(slices)))),
                );
            }
            other => slot.state = other,
        }
    }

    /// After an outage TCP may pause for seconds more, where a new socket works at once. The lane stays until
    /// one does, because the peer may only be frozen, and may have stopped listening.
    fn race(&mut self, lane: usize) {
        let (LaneSource::Dialled(dialler), Some(slot)) = (&self.source, self.slots.get_mut(lane))
        else {
            return;
        };
        let LaneState::Up(_) = slot.state else { return };
        let won = LaneEvent::Overtaken { generation: slot.generation, heard_at: slot.heard_at() };
        let (dialler, env) = (Arc::clone(dialler), Arc::clone(&self.env));
        self.slots[lane].dialling = Some(self.spawn_dial(lane, async move {
            through_outage(&env.config, || dialler.try_route()).await.ok().map(|()| won)
        }));
    }

    /// The outcome comes back as an event.
    fn spawn_dial(
        &self,
        lane: usize,
        dial: impl Future<Output = Option<LaneEvent>> + Send + 'static,
    ) -> AbortOnDropHandle<()> {
        let (name, events) =
            (format!("dial lane {lane} {}", self.context.shared.peer), self.tasks.sender());
        let dial = dial.map(move |event| event.into_iter().for_each(|it| events.send((lane, it))));
        AbortOnDropHandle::new(task::spawn(&self.env.runtime, &name, dial))
    }

    /// Takes the next step towards a replacement, if the lane is down. One that is not open gets none, unless
    /// the dialler is adding it.
    fn replace(&mut self, lane: usize, out: &mut PathOutput, now: Instant) {
        let slot @ LaneSlot { state: LaneState::Down, .. } = &mut self.slots[lane] else { return };
        let (generation, pause, dialled) = (slot.generation, slot.pause, Arc::clone(&slot.dialled));
        let is_open = lane < self.width.open;
        if !is_open && !slot.admit_added(&self.env) {
            return;
        }
        match (&self.source, slot.joining.take()) {
            (LaneSource::Dialled(dialler), _) => {
                tracing::debug!(lane, "replacing a lane");
                let (dialler, env) = (Arc::clone(dialler), Arc::clone(&self.env));
                let dial = async move {
                    tokio::time::sleep(pause).await;
                    // Each try has a number of its own, since the listener may have taken the one before.
                    let dial = || {
                        let generation = dialled.fetch_add(1, Ordering::Relaxed).wrapping_add(1);
                        dialler.dial(lane as u16, generation).map_ok(move |it| (generation, it))
                    };
                    Some(LaneEvent::Dialled(through_outage(&env.config, dial).await))
                };
                self.slots[lane].dialling = Some(self.spawn_dial(lane, dial));
            }
            (LaneSource::Accepted(acceptor), Some(joining)) => {
                if let (generation, Ok(stream)) = (joining.generation, (acceptor.adopt)(joining)) {
                    self.start(lane, generation, stream, now);
                } else if !is_open {
                    slot.permit = None;
                }
            }
            (LaneSource::Accepted(_), None) => {
                LaneMessage::LaneLost { lane: lane as u16, generation }.send(out);
            }
        }
    }
}

impl DataPath for Lanes {
    fn limits(&self, _behind: Option<SliceLimits>) -> SliceLimits {
        SliceLimits {
            shards: self.width.dealt_to(),
            width: self.width.dealt_to() - 1,
            slice_bytes: self.env.config.tcp_slice_size,
            window: self.env.config.tcp_window,
            within_process: self.within_process,
        }
    }

    fn takes_slices_back(&self) -> bool {
        true
    }

    fn encrypts(&self) -> bool {
        self.encrypts
    }

    fn receive(&mut self, message: &[u8], now: Instant) -> Result<()> {
        match codec::decode_body(message)? {
            LaneMessage::LaneLost { lane, generation } => {
                self.stop(lane.into(), Some(generation), now)
            }
            LaneMessage::Width(message) => self.tasks.sender().send((0, LaneEvent::Width(message))),
        }
        Ok(())
    }

    fn report(&mut self, observe: &mut dyn FnMut(Activity)) {
        for (shard, slot) in self.slots[..self.width.dealt_to()].iter().enumerate() {
            if let Some(at) = slot.heard_at() {
                observe(Activity::Heard { shard, at });
            }
        }
    }

    fn post(&mut self, slice: Slice) {
        self.width.count(slice.cut.bytes());
        match &mut self.slots[slice.shard] {
            LaneSlot { state: LaneState::Up(handle), .. } => handle.post(slice),
            slot => slot.waiting.push(slice),
        }
    }

    fn advance(&mut self, hints: &Hints<'_>, out: &mut PathOutput, now: Instant) -> Result<()> {
        hints.stuck_shards.iter().for_each(|&lane| self.stop(lane, None, now));
        hints.silent_shards.iter().for_each(|&lane| self.race(lane));
        for (lane, event) in self.tasks.take() {
            match event {
                // Only a peer that breaks the protocol loses its link with its lane.
                LaneEvent::Lost { error, .. } if error.kind() == ErrorKind::Protocol => {
                    return Err(error);
                }
                LaneEvent::Lost { generation, error } => {
                    tracing::debug!(lane, %error, "lane lost");
                    self.stop(lane, Some(generation), now);
                }
                LaneEvent::Stopped(mut slices) => {
                    slices.iter_mut().for_each(|slice| slice.attempts += 1);
                    if slices.iter().any(|slice| slice.attempts == ATTEMPTS) {
                        return Err(lost("so was every one that took its place"));
                    }
                    self.slots[lane].waiting.extend(slices);
                    self.slots[lane].state = LaneState::Down;
                    self.replace(lane, out, now);
                }
                LaneEvent::Overtaken { generation, heard_at } => {
                    if self.slots[lane].heard_at() == heard_at {
                        self.stop(lane, Some(generation), now);
                    }
                }
                // The lane was closed while its replacement was on its way.
                LaneEvent::Dialled(_) if lane >= self.width.open => {}
                LaneEvent::Dialled(Ok((generation, stream))) => {
                    self.start(lane, generation, stream, now)
                }
                // The peer's lanes can close before its last control messages arrive, and those decide.
                LaneEvent::Dialled(Err(error)) if hints.has_drained => {
                    tracing::debug!(lane, %error, "no new lane, but the link is ending");
                }
                LaneEvent::Dialled(Err(error)) => {
                    return Err(lost(format_args!("no new one can be made: {}", error.message())));
                }
                LaneEvent::ForNics(slice) => out.declined.push(*slice),
                LaneEvent::Added(added) => self.take_added(added, out, now),
                LaneEvent::Width(message) => self.take_width_message(message, hints, out, now)?,
                LaneEvent::Joined(joining) => {
                    let newest = |slot: &LaneSlot| {
                        slot.joining.as_ref().map_or(slot.generation, |it| it.generation)
                    };
                    if self.slots.get(lane).is_some_and(|slot| joining.generation > newest(slot)) {
                        self.slots[lane].joining = Some(*joining);
                        self.stop(lane, None, now);
                        self.replace(lane, out, now);
                    }
                }
            }
        }
        self.fit_width(hints, out, now);
        match self.wake_at() {
            Some(due) if due <= now => Err(lost("the peer made no new one")),
            _ => Ok(()),
        }
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while let LaneSource::Accepted(acceptor) = &mut self.source
            && let Poll::Ready(Some(joining)) = acceptor.joins.poll_next_unpin(cx)
        {
            self.tasks.sender().send((joining.lane, LaneEvent::Joined(Box::new(joining))));
        }
        self.tasks.poll(cx)
    }

    /// When the listener stops waiting for a replacement.
    fn wake_at(&self) -> Option<Instant> {
        let LaneSource::Accepted(_) = self.source else { return None };
        let down = self.slots[..self.width.open]
            .iter()
            .filter(|slot| matches!(slot.state, LaneState::Down));
        down.filter_map(|slot| Some(slot.since? + self.env.config.peer_timeout)).min()
    }

    fn inline(&self) -> Option<Arc<dyn InlinePath>> {
        let LaneState::Up(handle) = &self.slots[0].state else { return None };
        Some(handle.inline())
    }

    fn shutdown(self: Box<Self>) -> LocalBoxFuture<'static, ()> {
        for slot in self.slots {
            if let LaneState::Up(handle) = slot.state {
                self.tasks.push(handle.stop().map(|_| None));
            }
        }
        Box::pin(self.tasks.finish())
    }
}
