//! Gives a busy link more lanes, and closes them once it is idle. Only the dialler opens and closes them.
//!
//! ```text
//! dialler                           listener
//!            ◀── Widen ────           its own transfers keep the lanes busy
//!   joins the new lanes
//!            ─── Widened ──▶          both ends deal slices to them
//!            ─── Narrow ───▶          the dialler has no slice on the added lanes, and deals none
//!            ◀── Narrowed ──          whether the same now holds for the listener
//!   closes the added lanes
//! ```
//!
//! So no slice ever waits for a lane to be added, and none is on a lane that is closed.

use std::mem::take;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::task::AbortOnDropHandle;

use super::{LaneEvent, LaneMessage, LaneSlot, LaneSource, LaneState, Lanes};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::net::handshake;
use crate::runtime::has_spare_descriptors;
use crate::transport::stream::byte_stream::ByteStream;
use crate::transport::{Environment, Hints, PathOutput};

/// Lanes are busy if each is given `BUSY_BYTES` in this time, which is 500 MB/s. Slower ones wait for the
/// network, and more of them would only lengthen its queues. The figure is just below the 5 Gb/s to which
/// some clouds limit each socket.
const BUSY_PERIOD: Duration = Duration::from_millis(50);
const BUSY_BYTES: u64 = 24 << 20;
/// The pause after lanes could not be added. It doubles each time.
const RETRY_PAUSES: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(300);

#[derive(Serialize, Deserialize)]
pub(super) enum WidthMessage {
    /// With the number that were busy, since more may have been added meanwhile.
    Widen {
        lanes: u16,
    },
    Widened {
        lanes: u16,
    },
    Narrow {},
    Narrowed {
        agreed: bool,
    },
}

/// A lane that has joined, with its generation and its place among the engine's added lanes.
pub(super) type AddedLane = (u32, Arc<dyn ByteStream>, OwnedSemaphorePermit);

/// Every count includes the lane for short transfers.
pub(super) struct Width {
    /// The lanes that a link starts with, and keeps.
    first: usize,
    /// The lanes that may have slices. A lost one among them is replaced.
    pub(super) open: usize,
    change: Option<WidthChange>,
    demand: Demand,
    retry_pause: Duration,
    retry_at: Instant,
    /// The added lanes cannot have been idle for long enough before this.
    next_look: Instant,
}

/// What the dialler is waiting for.
enum WidthChange {
    Widening { _dialling: AbortOnDropHandle<()> },
    Narrowing,
}

/// Counts the bytes that the lanes are given. Credit paces those, so they come as fast as the lanes move them.
struct Demand {
    per_lane: u64,
    /// Those that `exceeds` has not seen yet.
    new_bytes: u64,
    bytes: u64,
    since: Instant,
}

impl Demand {
    fn new(config: &Config, now: Instant) -> Self {
        // A small window limits a lane as a busy core does.
        let per_lane = BUSY_BYTES.min(config.tcp_window * 3 / 2);
        Self { per_lane, new_bytes: 0, bytes: 0, since: now }
    }

    /// Whether that many lanes are busy. After a true answer it counts afresh.
    fn exceeds(&mut self, lanes: usize, now: Instant) -> bool {
        if self.bytes == 0 || now - self.since > BUSY_PERIOD {
            (self.bytes, self.since) = (0, now);
        }
        self.bytes += take(&mut self.new_bytes);
        let is_busy = self.bytes >= self.per_lane * lanes as u64;
        if is_busy {
            self.bytes = 0;
        }
        is_busy
    }
}

impl Width {
    pub(super) fn new(config: &Config, first: usize, now: Instant) -> Self {
        let (demand, retry_pause) = (Demand::new(config, now), *RETRY_PAUSES.start());
        let (open, retry_at, next_look) = (first, now, now);
        Self { first, open, change: None, demand, retry_pause, retry_at, next_look }
    }

    /// The lanes that take new slices from this end.
    pub(super) fn dealt_to(&self) -> usize {
        if matches!(self.change, Some(WidthChange::Narrowing)) { self.first } else { self.open }
    }

    pub(super) fn count(&mut self, bytes: u64) {
        self.demand.new_bytes += bytes;
    }

    fn for_long_transfers(&self) -> usize {
        (self.open - 1).max(1)
    }
}

impl Lanes {
    pub(super) fn fit_width(&mut self, hints: &Hints<'_>, out: &mut PathOutput, now: Instant) {
        let (width, is_dialler) = (&mut self.width, matches!(self.source, LaneSource::Dialled(_)));
        if width.demand.exceeds(width.for_long_transfers(), now) && width.open < self.slots.len() {
            match is_dialler {
                true => self.widen(now),
                false => send(WidthMessage::Widen { lanes: width.open as u16 }, out),
            }
        } else if is_dialler
            && width.open > width.first
            && width.change.is_none()
            && width.next_look <= now
            && hints.busy_shards <= width.first
        {
            // Heartbeats wake the actor often enough for this, so it needs no timer.
            let added = self.slots[width.first..width.open].iter();
            let used_at = added.filter_map(|slot| slot.heard_at().or(slot.since)).max();
            width.next_look = used_at.unwrap_or(now) + self.env.config.peer_timeout;
            if width.next_look <= now {
                width.change = Some(WidthChange::Narrowing);
                width.next_look = now + self.env.config.peer_timeout;
                send(WidthMessage::Narrow {}, out);
            }
        }
    }

    pub(super) fn take_width_message(
        &mut self,
        message: WidthMessage,
        hints: &Hints<'_>,
        out: &mut PathOutput,
        now: Instant,
    ) -> Result<()> {
        let Width { first, open, ref mut change, .. } = self.width;
        match (message, &self.source) {
            (WidthMessage::Widen { lanes }, LaneSource::Dialled(_)) => {
                if usize::from(lanes) == open {
                    self.widen(now);
                }
            }
            (WidthMessage::Widened { lanes }, LaneSource::Accepted(_))
                if (open..=self.slots.len()).contains(&lanes.into()) =>
            {
                self.set_open(lanes.into());
                // One of them may have been lost already.
                for lane in open..lanes.into() {
                    self.slots[lane].since = Some(now);
                    self.replace(lane, out, now);
                }
            }
            (WidthMessage::Narrow {}, LaneSource::Accepted(_)) => {
                let agreed = hints.busy_shards <= first;
                self.set_open(if agreed { first } else { open });
                // One that is down gives its permit back.
                (self.width.open..open).for_each(|lane| self.replace(lane, out, now));
                send(WidthMessage::Narrowed { agreed }, out);
            }
            (WidthMessage::Narrowed { agreed }, _)
                if matches!(change, Some(WidthChange::Narrowing)) =>
            {
                tracing::debug!(agreed, "asked to close the added lanes");
                *change = None;
                self.set_open(if agreed { first } else { open });
                for lane in self.width.open..open {
                    self.slots[lane].dialling = None;
                    self.stop(lane, None, now);
                    self.replace(lane, out, now);
                }
            }
            _ => return Err(Error::protocol("a change of lanes that was not expected")),
        }
        Ok(())
    }

    /// Begins to double the lanes for long transfers.
    fn widen(&mut self, now: Instant) {
        let (LaneSource::Dialled(dialler), width) = (&self.source, &mut self.width) else { return };
        if width.change.is_some() || now < width.retry_at {
            return;
        }
        let (mut joins, wanted) = (Vec::new(), width.for_long_transfers());
        for (lane, slot) in self.slots.iter().enumerate().skip(width.open).take(wanted) {
            let (LaneState::Down, Some(permit)) = (&slot.state, lane_permit(&self.env)) else {
                break;
            };
            // An even generation takes the lane's own route.
            let generation = slot.dialled.load(Ordering::Relaxed).wrapping_add(2) & !1;
            slot.dialled.store(generation, Ordering::Relaxed);
            let dialler = Arc::clone(dialler);
            joins.push(async move {
                Ok((generation, dialler.dial(lane as u16, generation).await?, permit))
            });
        }
        if joins.is_empty() {
            return;
        }
        let (env, lane) = (Arc::clone(&self.env), width.open);
        let _dialling = self.spawn_dial(lane, async move {
            let added = handshake::in_time(&env.config, futures::future::try_join_all(joins)).await;
            Some(LaneEvent::Added(added))
        });
        self.width.change = Some(WidthChange::Widening { _dialling });
    }

    pub(super) fn take_added(
        &mut self,
        added: Result<Vec<AddedLane>>,
        out: &mut PathOutput,
        now: Instant,
    ) {
        let width = &mut self.width;
        width.change = None;
        let added = match added {
            Ok(added) => added,
            Err(error) => {
                tracing::debug!(%error, "no lanes could be added");
                width.retry_at = now + width.retry_pause;
                width.retry_pause = (2 * width.retry_pause).min(*RETRY_PAUSES.end());
                return;
            }
        };
        let lanes = width.open..width.open + added.len();
        for (lane, (generation, stream, permit)) in lanes.clone().zip(added) {
            self.slots[lane].permit = Some(permit);
            self.start(lane, generation, stream, now);
        }
        self.set_open(lanes.end);
        send(WidthMessage::Widened { lanes: lanes.end as u16 }, out);
    }

    pub(super) fn set_open(&mut self, lanes: usize) {
        self.width.open = lanes;
        self.context.shared.meter.counters.lock().lanes = self.width.for_long_transfers();
    }
}

impl LaneSlot {
    /// For a lane that is down and not open: whether the dialler is adding it, and there is room. It holds a
    /// permit only if so.
    pub(super) fn admit_added(&mut self, env: &Environment) -> bool {
        self.permit = self.joining.as_ref().and_then(|_| lane_permit(env));
        if let Some(mut joining) = self.joining.take_if(|_| self.permit.is_none()) {
            // The dialler may be replacing a lane that it has just added. After this kind it tries again.
            let why = Error::new(ErrorKind::Unreachable, "no more lanes can be added");
            drop(joining.socket.refuse::<()>(why));
        }
        self.permit.is_some()
    }
}

/// Room for one more added lane, if the engine has it.
fn lane_permit(env: &Environment) -> Option<OwnedSemaphorePermit> {
    Arc::clone(&env.added_lanes).try_acquire_owned().ok().filter(|_| has_spare_descriptors())
}

fn send(message: WidthMessage, out: &mut PathOutput) {
    LaneMessage::Width(message).send(out);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How often four lanes are found busy in a second in which a 4 MiB slice comes at each `gap`.
    fn times_busy(gap: Duration) -> usize {
        let start = Instant::now();
        let mut demand = Demand::new(&Config::default(), start);
        let slices = (0..).map(|index| gap * index).take_while(|at| at.as_secs() == 0);
        let is_busy = |at: &Duration| {
            demand.new_bytes += 4 << 20;
            demand.exceeds(4, start + *at)
        };
        slices.filter(is_busy).count()
    }

    #[test]
    fn lanes_are_busy_at_a_clouds_limit_for_a_socket_but_not_on_ten_gigabits() {
        let at_gigabits = |speed: f64| Duration::from_secs_f64(f64::from(32 << 20) / speed / 1e9);
        assert_eq!(times_busy(at_gigabits(10.0)), 0);
        assert!(times_busy(at_gigabits(4.0 * 5.0)) > 0);
    }
}
