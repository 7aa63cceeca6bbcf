//! Chooses which pairs of NICs a link uses. It does no I/O, and reads no clock.
//!
//! A rail is one of our NICs and one of the peer's. Endpoints are spread so that the NICs at both ends
//! carry equal shares. A rail that fails backs off, for twice as long each time, and its share goes to
//! the others meanwhile.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use crate::limits;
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
        let reachable = || {
            theirs
                .iter()
                .enumerate()
                .filter(|(_, far)| far.gid.is_ethernet() == near.gid.is_ethernet())
        };
        let bound = affinity && reachable().any(|(_, far)| far.name == near.name);
        for (remote, far) in reachable().filter(|(_, far)| !bound || far.name == near.name) {
            // In a cluster of like machines, NICs of the same name share a switch, so they rank first.
            let rank = (
                far.name != near.name,
                Reverse(near.gid.shared_prefix(far.gid)),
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

/// How many of `count` endpoints each rail should have.
pub(super) fn spread(rails: &[Rail], count: usize, is_up: impl Fn(usize) -> bool) -> Vec<usize> {
    let mut shares = vec![0; rails.len()];
    let (mut local, mut remote) = ([0; limits::NICS], [0; limits::NICS]);
    for _ in 0..count {
        let usable =
            rails.iter().enumerate().filter(|(_, rail)| !rail.backs_off() && is_up(rail.local));
        let Some((index, rail)) = usable.min_by_key(|(_, rail)| {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transport::rdma::messages::{Gid, GidKind};

    fn nics(prefix: &str, count: u128) -> Vec<NicInfo> {
        let nic = |index| NicInfo {
            name: format!("{prefix}{index}"),
            gid: Gid { value: 1, kind: GidKind::RoceV2 },
        };
        (0..count).map(nic).collect()
    }

    fn used(rails: &[Rail], count: usize) -> Vec<(usize, usize, usize)> {
        let shares = rails.iter().zip(spread(rails, count, |_| true));
        let mut used: Vec<_> =
            shares.filter(|(_, n)| *n > 0).map(|(rail, n)| (rail.local, rail.remote, n)).collect();
        used.sort();
        used
    }

    #[test]
    fn every_nic_gets_an_equal_share() {
        assert_eq!(
            used(&candidates(&nics("a", 2), &nics("a", 2), false), 4),
            [(0, 0, 2), (1, 1, 2)]
        );
        assert_eq!(
            used(&candidates(&nics("a", 1), &nics("b", 2), false), 4),
            [(0, 0, 2), (0, 1, 2)]
        );
    }

    #[test]
    fn a_failed_rail_backs_off_ever_longer_and_comes_back() {
        let mut rails = candidates(&nics("a", 1), &nics("a", 2), false);
        let mut now = Instant::now();
        for backoff in [1, 2, 4].map(|times| FIRST_BACKOFF * times) {
            rails[0].failed(now);
            rails[0].retry_if_due(LONGEST_BACKOFF, now + backoff / 2);
            assert_eq!(used(&rails, 4), [(0, 1, 4)]);
            now += backoff;
            rails[0].retry_if_due(LONGEST_BACKOFF, now);
            assert_eq!(used(&rails, 4), [(0, 0, 2), (0, 1, 2)]);
        }
    }

    /// Whatever the cabling, trying what `spread` asks for ends with every NIC in use.
    #[test]
    fn probing_finds_any_wiring() {
        for seed in 0..200 {
            let mut wiring: Vec<usize> = (0..8).collect();
            fastrand::Rng::with_seed(seed).shuffle(&mut wiring);
            let mut rails = candidates(&nics("a", 8), &nics("a", 8), false);
            let now = Instant::now();
            while let shares = spread(&rails, 8, |_| true)
                && rails.iter().zip(&shares).any(|(rail, &share)| share > 0 && !rail.works())
            {
                for (rail, _) in rails.iter_mut().zip(shares).filter(|(_, share)| *share > 0) {
                    if wiring[rail.local] == rail.remote {
                        rail.succeeded(now)
                    } else {
                        rail.failed(now)
                    }
                }
            }
            let expected: Vec<_> =
                wiring.iter().enumerate().map(|(local, &remote)| (local, remote, 1)).collect();
            assert_eq!(used(&rails, 8), expected, "seed {seed}");
        }
    }

    #[test]
    fn affinity_and_link_layers_rule_pairs_out() {
        let count =
            |theirs: &[NicInfo], affinity| candidates(&nics("a", 2), theirs, affinity).len();
        assert_eq!(
            (count(&nics("a", 2), false), count(&nics("a", 2), true), count(&nics("b", 2), true)),
            (4, 2, 4)
        );
        let mut infiniband = nics("a", 1);
        infiniband[0].gid.kind = GidKind::InfiniBand;
        assert_eq!(count(&infiniband, false), 0);
    }
}
