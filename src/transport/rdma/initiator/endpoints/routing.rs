//! Chooses the endpoint for each attempt, and notes the rails that its memory needs.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::{EndpointRole, EndpointStage, Endpoints, LiveEndpoint};
use crate::error::Error;
use crate::limits;
use crate::transport::rdma::attempt::Attempt;
use crate::transport::rdma::initiator::rails::{Rail, RailNeed};

/// How long the first slices of some memory wait for its own rail, before they take a worse one. Opening a
/// rail takes a few milliseconds, but finding that it does not work takes seconds.
const OWN_RAIL_WAIT: Duration = Duration::from_millis(250);

/// Memory that has endpoints of its own.
pub(super) struct KnownNeed {
    pub(super) need: RailNeed,
    pub(super) width: usize,
    since: Instant,
}

/// An attempt that no endpoint has taken.
pub(crate) enum NotSubmitted {
    /// Its own rail is being opened.
    Yet(Box<Attempt>),
    /// No rail that is up can reach its memory.
    Barred(Box<Attempt>),
}

impl Endpoints {
    /// Gives the attempt to the endpoint that should finish it first. The caller must call `reconcile` and
    /// `pump` afterwards.
    pub(crate) fn submit(
        &mut self,
        attempt: Box<Attempt>,
        now: Instant,
    ) -> Result<(), NotSubmitted> {
        // Shard 0 has the short transfers.
        let (need, urgent) = (RailNeed(attempt.reach), attempt.pending.slice.shard == 0);
        let is_new = need.is_special() && self.note(need, now);
        if !urgent && !need.is_special() && self.count < self.full_count {
            (self.count, self.stale) = (self.full_count, true);
        }
        let up = self.endpoints.values_mut().filter_map(|slot| match &mut slot.stage {
            EndpointStage::Live(live) if live.role == EndpointRole::Up => {
                let rail: &Rail = &self.rails[slot.rail];
                Some((need.distance(rail)?, live))
            }
            _ => None,
        });
        // A NIC that is far from host memory counts as a quarter as fast, so it gets work once the near ones
        // are busy. One that is far from a GPU would only slow the near ones down.
        let cost = |((from_gpus, from_host), live): &(_, &mut LiveEndpoint)| -> (u32, u64, u64) {
            // Idle endpoints take turns. Otherwise a small window would leave most rails unused.
            (*from_gpus, (live.backlog() + attempt.bytes()) << (2u32 * from_host), live.dealt)
        };
        let best = || need.best(&self.rails, |nic| self.rdma.provider.is_up(nic));
        let Some(((from_gpus, _), live)) = up.min_by_key(cost) else {
            let is_coming = is_new && best().is_some();
            return Err(if is_coming {
                NotSubmitted::Yet(attempt)
            } else {
                NotSubmitted::Barred(attempt)
            });
        };
        if from_gpus > 0 && is_new && best().is_some_and(|(least, _)| least < from_gpus) {
            return Err(NotSubmitted::Yet(attempt));
        } else if from_gpus > 0 && !std::mem::replace(&mut self.has_gone_far, true) {
            let reason = self.last_fault.as_ref().map_or("no nearer rail is open", Error::message);
            tracing::warn!(%reason, "GPU memory moves by a NIC that is far from it, which is slower");
        }
        live.reporter.backlog.fetch_add(attempt.bytes(), Ordering::Relaxed);
        live.dealt += if urgent { 0 } else { attempt.bytes() };
        live.endpoint.submit(attempt, urgent);
        live.needs_pump = true;
        Ok(())
    }

    /// Gives the need endpoints of its own, up to the limit. True while its slices should wait for those.
    fn note(&mut self, need: RailNeed, now: Instant) -> bool {
        if let Some(known) = self.needs.iter().find(|known| known.need == need) {
            return now - known.since < OWN_RAIL_WAIT.min(self.rdma.rail_timeout());
        }
        let width = need.width([self.rdma.provider.nics().len(), self.theirs.len()]);
        let taken: usize = self.needs.iter().map(|known| known.width).sum();
        let has_room = taken + width <= limits::NEAR_QUEUE_PAIRS;
        if has_room {
            self.needs.push(KnownNeed { need, width, since: now });
            self.stale = true;
        }
        has_room
    }
}
