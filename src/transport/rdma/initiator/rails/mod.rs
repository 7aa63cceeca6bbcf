//! Chooses which pairs of NICs a link uses. It does no I/O, and reads no clock.
//!
//! A rail is one of our NICs and one of the peer's. Endpoints are spread so that the NICs at both ends
//! carry equal shares. A rail that fails backs off, for twice as long each time, and its share goes to
//! the others meanwhile.
//!
//! Memory on a GPU gets further endpoints, on the rails that are nearest to it at both ends. It takes another
//! rail only while those do not work.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use crate::limits;
use crate::transport::rdma::keys::NicReach;
use crate::transport::rdma::messages::NicInfo;

const FIRST_BACKOFF: Duration = Duration::from_millis(250);
/// The longest backoff. A rail that works for this long also has its earlier failures forgotten.
pub(super) const LONGEST_BACKOFF: Duration = Duration::from_secs(30);

pub(super) struct Rail {
    pub(super) local: usize,
    pub(super) remote: usize,
    failures: u32,
    state: RailState,
}

#[derive(Clone, Copy)]
enum RailState {
    Untried,
    Works { since: Instant },
    BacksOff { since: Instant },
}

impl Rail {
    pub(super) fn works(&self) -> bool {
        matches!(self.state, RailState::Works { .. })
    }

    fn backs_off(&self) -> bool {
        matches!(self.state, RailState::BacksOff { .. })
    }

    /// Whether nothing speaks against it.
    fn is_trusted(&self) -> bool {
        self.works() || self.failures == 0
    }

    pub(super) fn succeeded(&mut self, now: Instant) {
        if !self.works() {
            self.state = RailState::Works { since: now };
        }
    }

    pub(super) fn failed(&mut self, now: Instant) {
        if matches!(self.state, RailState::Works { since } if now - since > LONGEST_BACKOFF) {
            self.failures = 0;
        }
        (self.failures, self.state) =
            (self.failures.saturating_add(1), RailState::BacksOff { since: now });
    }

    /// Lets a failed rail be tried again if its backoff is over, or has lasted `longest`.
    pub(super) fn retry_if_due(&mut self, longest: Duration, now: Instant) {
        let backoff = (FIRST_BACKOFF * (1 << self.failures.saturating_sub(1).min(16))).min(longest);
        if matches!(self.state, RailState::BacksOff { since } if now - since >= backoff) {
            self.state = RailState::Untried;
        }
    }
}

/// The rails that could work, likeliest first. With `affinity`, a NIC pairs only with the peer's NIC of
/// the same name, if there is one.
pub(super) fn candidates(ours: &[NicInfo], theirs: &[NicInfo], affinity: bool) -> Vec<Rail> {
    let mut ranked = Vec::new();
    for (local, near) in ours.iter().enumerate() {
        let reachable = || theirs.iter().enumerate().filter(|(_, far)| far.network == near.network);
        let bound = affinity && reachable().any(|(_, far)| far.name == near.name);
        for (remote, far) in reachable().filter(|(_, far)| !bound || far.name == near.name) {
            // In a cluster of like machines, NICs of the same name share a switch, so they rank first.
            let rank = (
                far.name != near.name,
                Reverse(near.gid.zip(far.gid).map(|(near, far)| near.shared_prefix(far))),
                local.abs_diff(remote),
            );
            ranked.push((rank, local, remote));
        }
    }
    ranked.sort();
    ranked
        .into_iter()
        .map(|(_, local, remote)| Rail { local, remote, failures: 0, state: RailState::Untried })
        .collect()
}

/// The memory at the two ends of a slice, as far as it decides on rails.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct RailNeed(pub(super) [NicReach; 2]);

/// At how many of a rail's ends the NIC is far from a GPU, and at how many from host memory.
pub(super) type RailDistance = (u32, u32);

impl RailNeed {
    /// `None` if one of the rail's NICs cannot reach the memory at all.
    pub(super) fn distance(self, rail: &Rail) -> Option<RailDistance> {
        let ends = [(self.0[0], rail.local), (self.0[1], rail.remote)];
        let far = |is_on_gpu| {
            let is_far =
                |(reach, nic): &&(NicReach, _)| reach.is_on_gpu == is_on_gpu && reach.is_far(*nic);
            ends.iter().filter(is_far).count() as u32
        };
        (!ends.iter().any(|(reach, nic)| reach.bars(*nic))).then(|| (far(true), far(false)))
    }

    /// Whether the endpoints that every link has may not serve it.
    pub(super) fn is_special(self) -> bool {
        self.0.iter().any(|reach| reach.barred != 0 || (reach.is_on_gpu && reach.far != 0))
    }

    /// How many endpoints it should have: one for each NIC that is near a GPU. The two ends have `nics`.
    pub(super) fn width(self, nics: [usize; 2]) -> usize {
        let near = |(reach, nics): (NicReach, usize)| {
            (0..nics).filter(|&nic| reach.is_on_gpu && !reach.is_far(nic)).count()
        };
        self.0.into_iter().zip(nics).map(near).max().unwrap_or(0).clamp(2, 8)
    }

    /// The distance of the nearest rail that nothing speaks against.
    pub(super) fn best(
        self,
        rails: &[Rail],
        is_up: impl Fn(usize) -> bool,
    ) -> Option<RailDistance> {
        let trusted = rails.iter().filter(|rail| rail.is_trusted() && is_up(rail.local));
        trusted.filter_map(|rail| self.distance(rail)).min()
    }
}

/// How many endpoints each rail should have: `count` for any memory, and each need's own number.
pub(super) fn plan(
    rails: &[Rail],
    count: usize,
    needs: impl Iterator<Item = (RailNeed, usize)>,
    is_up: impl Fn(usize) -> bool,
) -> Vec<usize> {
    let mut shares = spread(rails, count, |rail| is_up(rail.local));
    for (need, count) in needs {
        let best = need.best(rails, &is_up);
        let distance = |rail: &Rail| need.distance(rail).filter(|_| is_up(rail.local));
        let serving = |rail: &Rail| rail.is_trusted() && best.is_some() && distance(rail) == best;
        // Nearer rails that have failed are tried beside those, which may have to serve for ever.
        let nearer =
            |rail: &Rail| distance(rail).is_some_and(|its| best.is_none_or(|best| its < best));
        for more in [spread(rails, count, serving), spread(rails, count, nearer)] {
            shares.iter_mut().zip(more).for_each(|(share, more)| *share = more.max(*share));
        }
    }
    shares
}

/// Deals `count` endpoints to the `allowed` rails that are not backing off.
fn spread(rails: &[Rail], count: usize, allowed: impl Fn(&Rail) -> bool) -> Vec<usize> {
    let mut shares = vec![0; rails.len()];
    let (mut local, mut remote) = ([0; limits::NICS], [0; limits::NICS]);
    let usable: Vec<_> =
        rails.iter().enumerate().filter(|(_, rail)| !rail.backs_off() && allowed(rail)).collect();
    for _ in 0..count {
        let Some(&(index, rail)) = usable.iter().min_by_key(|(_, rail)| {
            (local[rail.local] + remote[rail.remote], if rail.works() { 0 } else { rail.failures })
        }) else {
            break;
        };
        shares[index] += 1;
        local[rail.local] += 1;
        remote[rail.remote] += 1;
    }
    shares
}
