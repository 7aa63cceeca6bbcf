//! The choice of rails, on made-up wirings and on models of real machines.

use super::*;
use crate::transport::rdma::topology::far_from_gpu;
use crate::transport::rdma::topology::machines::Machine;

fn nics(prefix: &str, count: usize) -> Vec<NicInfo> {
    let nic =
        |index| NicInfo { name: format!("{prefix}{index}"), network: "RoCE".into(), gid: None };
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
    assert_eq!(used(&candidates(&nics("a", 2), &nics("a", 2), false), 4), [(0, 0, 2), (1, 1, 2)]);
    assert_eq!(used(&candidates(&nics("a", 1), &nics("b", 2), false), 4), [(0, 0, 2), (0, 1, 2)]);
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
    let count = |theirs: &[NicInfo], affinity| candidates(&nics("a", 2), theirs, affinity).len();
    assert_eq!(
        (count(&nics("a", 2), false), count(&nics("a", 2), true), count(&nics("b", 2), true)),
        (4, 2, 4)
    );
    let mut infiniband = nics("a", 1);
    infiniband[0].network = "InfiniBand".into();
    assert_eq!(count(&infiniband, false), 0);
}

/// The rails that a slice between these GPUs gets, at two such machines, beyond those that every link has.
fn between(machine: &Machine, gpus: [usize; 2], rails: &[Rail]) -> Vec<(usize, usize)> {
    let need = RailNeed(gpus.map(|gpu| NicReach {
        far: far_from_gpu(&machine.gpus[gpu], &machine.ports, 0),
        barred: 0,
        is_on_gpu: true,
    }));
    assert!(need.is_special());
    let shares =
        plan(rails, 0, [(need, need.width([machine.ports.len(); 2]))].into_iter(), |_| true);
    let used = rails.iter().zip(shares).filter(|(_, share)| *share > 0);
    let mut used: Vec<_> = used.map(|(rail, _)| (rail.local, rail.remote)).collect();
    used.sort();
    used
}

#[test]
fn any_two_gpus_use_the_nics_that_are_nearest_at_each_end() {
    for machine in [Machine::dgx_h100(), Machine::with_storage_nics(), Machine::aws_p5()] {
        let machine = machine.in_use();
        let (nics, each) = (nics("a", machine.ports.len()), machine.ports.len() / 8);
        let rails = candidates(&nics, &nics, false);
        for (from, to) in (0..64).map(|pair| (pair / 8, pair % 8)) {
            let used = between(&machine, [from, to], &rails);
            let (local, mut remote): (Vec<_>, Vec<_>) = used.into_iter().unzip();
            remote.sort();
            let near = |gpu: usize| Vec::from_iter(gpu * each..(gpu + 1) * each);
            assert_eq!((local, remote), (near(from), near(to)));
        }
    }
}

#[test]
fn far_rails_serve_only_while_the_near_one_has_failed() {
    let (machine, nics, now) = (Machine::dgx_h100().in_use(), nics("a", 8), Instant::now());
    let mut rails = candidates(&nics, &nics, false);
    let near = rails.iter().position(|rail| (rail.local, rail.remote) == (0, 5)).unwrap();
    rails[near].failed(now);
    // These are far at one end only, and stay on one switch where the network is cabled by rail.
    assert_eq!(between(&machine, [0, 5], &rails), [(0, 0), (5, 5)]);
    rails[near].retry_if_due(LONGEST_BACKOFF, now + FIRST_BACKOFF);
    assert_eq!(between(&machine, [0, 5], &rails), [(0, 0), (0, 5), (5, 5)]);
    rails[near].succeeded(now);
    assert_eq!(between(&machine, [0, 5], &rails), [(0, 5)]);
}

#[test]
fn a_nic_that_has_refused_the_memory_is_never_planned_for_it() {
    let rails = candidates(&nics("a", 2), &nics("a", 2), false);
    let need = RailNeed([1, 2].map(|barred| NicReach { barred, ..NicReach::default() }));
    let shares = plan(&rails, 0, [(need, 2)].into_iter(), |_| true);
    let used = rails.iter().zip(shares).filter(|(_, share)| *share > 0);
    assert_eq!(used.map(|(rail, _)| (rail.local, rail.remote)).collect::<Vec<_>>(), [(1, 0)]);
}
