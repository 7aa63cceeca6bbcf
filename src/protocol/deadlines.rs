//! Heartbeats, silence and stalls.
//!
//! No job has a timer of its own. A sweep looks at them all, a few times in each timeout and again when
//! the first would expire. So a transfer that ends in time costs no timer operation.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::shared::JobId;
use super::{JobRecord, JobStage, Protocol};
use crate::config::DURATIONS;
use crate::error::{Error, Result};
use crate::limits;
use crate::wire::Control;

/// How many sweeps there are in each timeout, and how many heartbeats in each of the peer's.
const LOOKS_PER_TIMEOUT: u32 = 4;
/// A shard is looked at eight times in each timeout, and counts as silent at this look. That is after 6.25 s of
/// the default 10, when TCP has sent its last retransmission that could still be in time.
const SILENT_LOOKS: u32 = 5;
/// A timer this late means that this process was stopped, which says nothing about the peer.
const SUSPENDED: Duration = Duration::from_secs(2);
/// The pause between sweeps grows by this for each job, which keeps them to a small share of a core.
const PAUSE_PER_JOB: Duration = Duration::from_micros(2);

/// Who chooses when heartbeats are sent. Waking a thread costs more than a heartbeat does, so a listener
/// with many idle peers sends all of theirs at once.
#[derive(Clone, Copy)]
pub(crate) enum HeartbeatRole {
    /// The listener beats on ticks that count from this instant, together with its other links.
    Leads(Instant),
    /// The dialler answers each beat. Its own timer is a little later, in case no beat comes.
    Follows,
}

impl HeartbeatRole {
    fn next(self, period: Duration, now: Instant) -> Instant {
        let Self::Leads(epoch) = self else { return now + period + period / 8 };
        let (latest, tick) = (now + period, period / 4);
        latest - Duration::from_nanos(((latest - epoch).as_nanos() % tick.as_nanos()) as u64)
    }
}

/// A sign of progress that a data path has seen. It keeps timeouts from expiring.
pub(crate) enum Activity {
    /// The peer's process has sent bytes that reached this shard.
    Heard { shard: usize, at: Instant },
    /// Our slices are moving, which a NIC can do while the peer's process is frozen.
    Moved,
    /// The peer's NIC is reading our memory.
    Served,
}

pub(super) struct Liveness {
    role: HeartbeatRole,
    heard_at: Instant,
    served_at: Instant,
    resumed_at: Instant,
    heartbeat: Duration,
    next_heartbeat: Instant,
    next_check: Instant,
    /// For each shard that may be stuck: since when it is silent, and at how many looks the peer was not.
    suspicions: [Option<(Instant, u32)>; limits::LANES],
    next_shard_look: Instant,
}

impl Liveness {
    pub(super) fn new(peer_timeout: Duration, role: HeartbeatRole, now: Instant) -> Self {
        let heartbeat =
            peer_timeout.clamp(*DURATIONS.start(), *DURATIONS.end()) / LOOKS_PER_TIMEOUT;
        Self {
            heard_at: now,
            served_at: now,
            resumed_at: now,
            heartbeat,
            role,
            next_heartbeat: role.next(heartbeat, now),
            next_check: now,
            suspicions: [None; _],
            next_shard_look: now,
        }
    }

    pub(super) fn heartbeat_arrived(&mut self, echo: bool, now: Instant) {
        let is_time = matches!(self.role, HeartbeatRole::Follows)
            && self.next_heartbeat < now + self.heartbeat / 2;
        if echo || is_time {
            self.next_heartbeat = now;
        }
    }
}

impl Protocol {
    /// When `advance` must next be called.
    pub(crate) fn wake_at(&self) -> Option<Instant> {
        let link = self
            .link
            .as_ref()
            .map(|link| link.liveness.next_heartbeat.min(link.liveness.next_check));
        link.into_iter().chain(self.next_sweep).min()
    }

    pub(crate) fn observe(&mut self, activity: Activity, now: Instant) {
        let Some(link) = &mut self.link else { return };
        match activity {
            Activity::Heard { shard, at } => {
                link.scheduler.observe(shard, at);
                self.heard(at);
            }
            Activity::Moved => link.scheduler.all_moved(now),
            Activity::Served => link.liveness.served_at = now,
        }
    }

    /// Takes note that the peer's process has sent something.
    pub(crate) fn heard(&mut self, at: Instant) {
        if let Some(link) = &mut self.link {
            link.liveness.heard_at = link.liveness.heard_at.max(at);
        }
    }

    /// Plans a sweep in time for the job's timeout and deadline. Call it whenever either may have changed.
    pub(crate) fn watch(&mut self, id: JobId, now: Instant) {
        let Some(record) = self.records.get(&id) else { return };
        record.guard.timeouts.lock().is_known = true;
        let look =
            self.stall_limit(record).and_then(|limit| now.checked_add(limit / LOOKS_PER_TIMEOUT));
        let deadline = record.guard.timeouts.lock().deadline;
        if let Some(at) = look.into_iter().chain(deadline).min() {
            // Timers cannot count to the end of time.
            self.sweep_by(at.min(now + *DURATIONS.end()));
        }
    }

    pub(crate) fn sweep_by(&mut self, at: Instant) {
        let at = self.rested_at.map_or(at, |rested| rested.max(at));
        self.next_sweep = Some(self.next_sweep.map_or(at, |planned| planned.min(at)));
    }

    pub(super) fn keep_time(&mut self, now: Instant) -> Result<()> {
        let Some(due) = self.wake_at().filter(|&due| due <= now) else { return Ok(()) };
        if let Some(link) = &mut self.link {
            let liveness = &mut link.liveness;
            if now - due > SUSPENDED {
                liveness.resumed_at = now;
            }
            if liveness.next_heartbeat <= now {
                liveness.next_heartbeat = liveness.role.next(liveness.heartbeat, now);
                self.out.control.push(Control::Heartbeat { echo: false });
            }
            liveness.next_check = liveness.role.next(self.peer_timeout / LOOKS_PER_TIMEOUT, now);
            let mut too_long = |since: Instant| {
                let due = since.max(liveness.resumed_at) + self.peer_timeout;
                liveness.next_check = liveness.next_check.min(due);
                due <= now
            };
            let lost = |what| Error::connection_lost(format!("{what} for {:?}", self.peer_timeout));
            if too_long(liveness.heard_at) {
                return Err(lost("the peer has been silent"));
            } else if link.scheduler.stuck_since().is_some_and(&mut too_long) {
                return Err(lost("a lane has been stuck"));
            }
            // A disconnect fails if nothing moves. Stalled transfers usually time out before that.
            let answered_at = [
                link.notifications.queue.moved_at,
                link.queries.moved_at,
                link.messages.sends.moved_at,
            ];
            let moved_at = answered_at
                .into_iter()
                .fold(link.scheduler.last_moved_at().max(liveness.served_at), Instant::max);
            if link.drain.since.is_some_and(|since| too_long(since.max(moved_at))) {
                return Err(Error::timed_out(format!(
                    "timed out: nothing drained for {:?}",
                    self.peer_timeout
                )));
            }
        }
        if self.rested_at.is_none_or(|rested| rested <= now) {
            self.sweep(now);
        }
        self.look_at_shards(now);
        Ok(())
    }

    /// Reports a shard that is silent while the peer answers heartbeats, early enough for its data path to
    /// replace it before its transfers time out.
    fn look_at_shards(&mut self, now: Instant) {
        let period = self.timeout.min(self.peer_timeout) / (2 * LOOKS_PER_TIMEOUT);
        let Some(link) = self.link.as_mut().filter(|link| link.scheduler.stuck_since().is_some())
        else {
            return;
        };
        let liveness = &mut link.liveness;
        if liveness.next_shard_look <= now {
            liveness.next_shard_look = now + period;
            for (lane, (since, suspicion)) in
                link.scheduler.silences().zip(&mut liveness.suspicions).enumerate()
            {
                let Some(since) = since.filter(|&since| now - since >= period) else { continue };
                // The second look leaves a peer that has just woken the time to catch up.
                let looks = match *suspicion {
                    Some((known, looks)) if known == since => {
                        looks.saturating_add((liveness.heard_at > since + period).into())
                    }
                    _ => {
                        self.out.control.push(Control::Heartbeat { echo: true });
                        0
                    }
                };
                *suspicion = Some((since, looks));
                self.out.stuck_shards.extend((looks == 2).then_some(lane));
                let has_become_silent =
                    (now - since).div_duration_f64(period) as u32 == SILENT_LOOKS;
                self.out.silent_shards.extend(has_become_silent.then_some(lane));
            }
        }
        let next = liveness.next_shard_look;
        self.sweep_by(next);
    }

    fn sweep(&mut self, now: Instant) {
        self.next_sweep = None;
        self.rested_at = Some(now + PAUSE_PER_JOB * self.records.len() as u32);
        for id in self.records.keys().copied().collect::<Vec<_>>() {
            match self.check_on(id, now) {
                Ok(()) => self.watch(id, now),
                Err(error) => self.settle(id, Err(error), now),
            }
        }
    }

    /// Waiting for a dial, a sender or other transfers has no timeout unless the caller sets one.
    fn stall_limit(&self, record: &JobRecord) -> Option<Duration> {
        let waits =
            matches!(record.stage, JobStage::Linking | JobStage::Posted | JobStage::Flushing)
                && !record.asked_again;
        record.guard.timeouts.lock().stall.or((!waits).then_some(self.timeout))
    }

    fn check_on(&mut self, id: JobId, now: Instant) -> Result<()> {
        let record = &self.records[&id];
        let job = &record.guard;
        job.check(self.grants.engine())?;
        if job.timeouts.lock().deadline.is_some_and(|deadline| deadline <= now) {
            return Err(Error::timed_out("the transfer's deadline has passed"));
        }
        let Some(limit) = self.stall_limit(record) else { return Ok(()) };
        let (moved_at, what) = match (&record.stage, &mut self.link) {
            (JobStage::Linking, _) if record.asked_again => (None, "no answer"),
            (_, None) | (JobStage::Linking, _) => (None, "no connection"),
            (JobStage::Waiting { grant: Some(_) }, _) => {
                (None, "the peer's GPU did not reach its event")
            }
            _ if !job.plan.is_ready() => (None, "the GPU did not reach its event"),
            // Its event has ended, and we are about to hear so.
            (JobStage::Waiting { grant: None }, _) => return Ok(()),
            (JobStage::Posted, _) => (None, "no message arrived"),
            (JobStage::Moving { .. } | JobStage::Flushing, Some(link)) => {
                (link.scheduler.moved_at(id), "nothing moved")
            }
            (JobStage::Asking, Some(link)) => (Some(link.queries.moved_at), "no answer"),
            (JobStage::Notifying, Some(link)) if link.notifications.queue.is_unanswered(id) => (
                Some(link.notifications.queue.moved_at),
                "the notification was sent but not confirmed",
            ),
            (JobStage::Notifying, Some(link)) => (
                Some(link.notifications.queue.moved_at),
                "the peer had no room for the notification",
            ),
            (JobStage::Offering { .. }, Some(link)) => {
                let sends = &mut link.messages.sends;
                // Sweeps go in order, so progress on this message also counts for those behind it.
                if job.moved.load(Ordering::Relaxed) > 0 {
                    let read_at =
                        link.scheduler.moved_at(id).into_iter().chain([link.liveness.served_at]);
                    sends.moved_at = read_at.fold(sends.moved_at, Instant::max);
                }
                (Some(sends.moved_at), "the peer did not receive the message")
            }
        };
        let resumed_at = self.link.as_ref().map(|link| link.liveness.resumed_at);
        // These wait for the slices of a failed write, and so move when those do.
        let held_back = matches!(record.stage, JobStage::Notifying | JobStage::Offering { .. });
        let drained_at = self
            .link
            .as_ref()
            .filter(|_| held_back)
            .and_then(|link| link.scheduler.stragglers_moved_at());
        let since = [moved_at, resumed_at, drained_at]
            .into_iter()
            .flatten()
            .fold(record.since, Instant::max);
        if now - since >= limit {
            return Err(Error::timed_out(format!("timed out: {what} for {limit:?}")));
        }
        self.sweep_by(since + limit.min(now - since + *DURATIONS.end()));
        Ok(())
    }
}
