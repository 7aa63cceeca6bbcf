//! Which pairs of NICs a link should use. It is given the time, and does no I/O.
//!
//! A rail is one of our NICs and one of the peer's. Queue pairs are spread so that the NICs at both
//! ends carry equal shares. A rail that fails rests, and its share goes to the others meanwhile.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use crate::limits;
use crate::transport::rdma::messages::NicInfo;

const FIRST_REST: Duration = Duration::from_millis(250);
/// Also how long a rail must work before its earlier failures are forgotten.
pub(super) const LONGEST_REST: Duration = Duration::from_secs(30);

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
    Rests { since: Instant },
}

impl Rail {
    pub(super) fn works(&self) -> bool {
        matches!(self.state, RailState::Works { .. })
    }

    fn rests(&self) -> bool {
        matches!(self.state, RailState::Rests { .. })
    }

    pub(super) fn proved(&mut self, now: Instant) {
        if !self.works() {
            self.state = RailState::Works { since: now };
        }
    }

    pub(super) fn failed(&mut self, now: Instant) {
        if matches!(self.state, RailState::Works { since } if now - since > LONGEST_REST) {
            self.failures = 0;
        }
        (self.failures, self.state) =
            (self.failures.saturating_add(1), RailState::Rests { since: now });
    }

    /// Ends a rest that is over, or has lasted `longest`.
    pub(super) fn wake(&mut self, longest: Duration, now: Instant) {
        let rest = (FIRST_REST * (1 << self.failures.saturating_sub(1).min(16))).min(longest);
        if matches!(self.state, RailState::Rests { since } if now - since >= rest) {
            self.state = RailState::Untried;
        }
    }
}

/// The rails that could work, likeliest first. With `affinity`, a NIC whose name the peer has too
/// pairs with that one alone.
pub(super) fn candidates(ours: &[NicInfo], theirs: &[NicInfo], affinity: bool) -> Vec<Rail> {
    let mut endpoints = Vec::new();
    for (local, near) in ours.iter().enumerate() {
        let reachable = || {
            theirs
                .iter()
                .enumerate()
                .filter(|(_, far)| far.gid.is_ethernet() == near.gid.is_ethernet())
        };
        let bound = affinity && reachable().any(|(_, far)| far.name == near.name);
        for (remote, far) in reachable().filter(|(_, far)| !bound || far.name == near.name) {
            // In a cluster of like machines, NICs of one name share a switch.
            let doubt = (
                far.name != near.name,
                Reverse(near.gid.shared_prefix(far.gid)),
                local.abs_diff(remote),
            );
            endpoints.push((doubt, local, remote));
        }
    }
    endpoints.sort();
    endpoints
        .into_iter()
        .map(|(_, local, remote)| Rail { local, remote, failures: 0, state: RailState::Untried })
        .collect()
}

/// How many of `count` queue pairs each rail should have.
pub(super) fn spread(rails: &[Rail], count: usize, is_up: impl Fn(usize) -> bool) -> Vec<usize> {
    let mut shares = vec![0; rails.len()];
    let (mut local, mut remote) = ([0; limits::NICS], [0; limits::NICS]);
    for _ in 0..count {
        let usable =
            rails.iter().enumerate().filter(|(_, rail)| !rail.rests() && is_up(rail.local));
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
    fn a_failed_rail_rests_ever_longer_and_comes_back() {
        let (mut rails, mut now) =
            (candidates(&nics("a", 1), &nics("a", 2), false), Instant::now());
        for rest in [1, 2, 4].map(|times| FIRST_REST * times) {
            rails[0].failed(now);
            rails[0].wake(LONGEST_REST, now + rest / 2);
            assert_eq!(used(&rails, 4), [(0, 1, 4)]);
            now += rest;
            rails[0].wake(LONGEST_REST, now);
            assert_eq!(used(&rails, 4), [(0, 0, 2), (0, 1, 2)]);
        }
    }

    /// Whatever the cabling, trying what `spread` asks for ends with every NIC in use.
    #[test]
    fn probing_finds_any_wiring() {
        for seed in 0..200 {
            let mut wiring: Vec<usize> = (0..8).collect();
            fastrand::Rng::with_seed(seed).shuffle(&mut wiring);
            let (mut rails, now) =
                (candidates(&nics("a", 8), &nics("a", 8), false), Instant::now());
            while let shares = spread(&rails, 8, |_| true)
                && rails.iter().zip(&shares).any(|(rail, &share)| share > 0 && !rail.works())
            {
                for (rail, _) in rails.iter_mut().zip(shares).filter(|(_, share)| *share > 0) {
                    if wiring[rail.local] == rail.remote {
                        rail.proved(now)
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
        let endpoints =
            |theirs: &[NicInfo], affinity| candidates(&nics("a", 2), theirs, affinity).len();
        assert_eq!(
            (
                endpoints(&nics("a", 2), false),
                endpoints(&nics("a", 2), true),
                endpoints(&nics("b", 2), true)
            ),
            (4, 2, 4)
        );
        let mut infiniband = nics("a", 1);
        infiniband[0].gid.kind = GidKind::InfiniBand;
        assert_eq!(endpoints(&infiniband, false), 0);
    }
}
