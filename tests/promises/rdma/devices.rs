//! The engine and its devices: limits, credit, settings, and calls that fail.

use std::time::{Duration, Instant};

use futures::future::{join_all, try_join_all};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use towline::*;

use crate::support::spy::{Spy, lacks_spy};
use crate::support::*;

crate::scenarios![
    verbs_is_chosen_when_both_ends_have_it on Verbs,
    sixteen_blocks_share_a_post_and_a_completion on Verbs if lacks_spy,
    neighbours_merge_and_gather on Verbs if lacks_spy,
    every_setting_reaches_the_device on Verbs if lacks_spy,
    blocks_cross_region_and_message_limits_whole on Verbs if lacks_spy,
    full_queues_forced_into_error_end_every_request_once on Verbs if lacks_spy,
    each_set_up_call_fails_in_turn_and_nothing_leaks on Verbs if lacks_spy,
    an_old_library_is_enough on Verbs if lacks_spy,
    the_nearest_nic_is_preferred on Verbs if lacks_wires,
    a_device_that_refuses_a_region_costs_only_itself on Verbs if lacks_wires,
    slow_ports_are_left_out_unless_they_are_named on Verbs if lacks_wires,
    another_namespaces_gids_are_not_used on Verbs if lacks_wires,
    a_dead_device_stops_no_other on Verbs if lacks_wires,
    a_stall_times_out_beside_transfers_that_move on Verbs if lacks_spy,
    a_small_memlock_limit_is_named_and_tcp_works on Verbs,
    gaps_close_to_the_spin_time_stall_nothing on Verbs,
    resources_return_to_their_baseline on Verbs if lacks_wires,
];

async fn both_ways(pair: &Pair, batch: Batch) {
    let len = pair.local.len();
    pair.connection.write(batch.clone()).await.unwrap();
    assert_holds(&pair.remote, &noise(1, len));
    pair.remote.copy_in(0, &noise(3, len)).unwrap();
    pair.connection.read(batch).await.unwrap();
    assert_holds(&pair.local, &noise(3, len));
}

fn by_rdma(connection: &Connection) -> u64 {
    connection.stats().rails.iter().map(|rail| rail.bytes).sum()
}

async fn verbs_is_chosen_when_both_ends_have_it(path: Path) {
    let any = || path.engine_with(|config| config.transports.push(Transport::Tcp));
    let without = path.engine_with(|config| {
        (config.transports, config.rdma_library) = (Transport::ALL.to_vec(), "libabsent.so".into());
    });
    for (target, transport, bytes) in
        [(any(), Transport::Verbs, 2 * MIB), (without.clone(), Transport::Tcp, 0)]
    {
        let pair = Pair::new(any(), target, MIB, false).await;
        assert_eq!(pair.connection.stats().transport, Some(transport));
        both_ways(&pair, pair.all()).await;
        assert_eq!(by_rdma(&pair.connection), bytes);
    }
    let address = without.listen("127.0.0.1:0").await.unwrap().local_addr();
    fails(path.engine().session(address).await, ErrorKind::Unsupported);

    let mut misspelt = Config::default();
    misspelt.rdma_devices = vec!["mlx9_9".into()];
    assert!(fails(Engine::new(misspelt), ErrorKind::InvalidInput).to_string().contains("mlx9_9"));
}

async fn sixteen_blocks_share_a_post_and_a_completion(path: Path) {
    let (spy, blocks) = (Spy::new(path), shrunk(16_384, 4));
    for block in [4 * KIB, 32 * KIB] {
        let blocks = if block > 4 * KIB { 256 } else { blocks };
        let pair = spy.pair(blocks * block, |_| {}).await;
        pair.warm_up().await;
        ["posts", "completions", "requests"].iter().for_each(|name| _ = spy.set(name, 0));
        both_ways(&pair, backwards(&pair.local, &pair.descriptor, block)).await;
        let [posts, completions, requests] =
            ["posts", "completions", "requests"].map(|name| spy.get(name));
        println!("{} blocks of {block}: {posts} posts, {completions} completions", 2 * blocks);
        assert!(
            requests >= 2 * blocks && posts.max(completions) * 16 <= 2 * blocks,
            "{posts}, {completions}"
        );
    }
    assert_eq!(spy.get("overruns"), 0);
    assert!(spy.get("relaxed") > 0);
}

async fn neighbours_merge_and_gather(path: Path) {
    let spy = Spy::new(path);
    let pair = spy.pair(256 * KIB, |config| config.rdma_sge = 4).await;
    pair.warm_up().await;
    // Each chain of a write ends in one more request, its flush.
    for (local_is_contiguous, requests) in [(true, 1 + 1), (false, 64 / 4 + 1)] {
        let (mut batch, mut expected, source) = (Batch::new(), Vec::new(), noise(1, 256 * KIB));
        for index in 0..64 {
            let from = 4 * KIB * if local_is_contiguous { index } else { 63 - index };
            batch.push(&pair.local, from, &pair.descriptor, index * 4 * KIB, 4 * KIB);
            expected.extend_from_slice(&source[from as usize..][..4096]);
        }
        spy.set("requests", 0);
        pair.connection.write(batch).await.unwrap();
        assert_eq!(spy.get("requests"), requests);
        assert_holds(&pair.remote, &expected);
    }
}

async fn every_setting_reaches_the_device(path: Path) {
    let spy = Spy::new(path);
    let pair = spy.pair(MIB, |config| {
        (config.rdma_queue_pairs, config.rdma_workers, config.rdma_shards) = (Some(6), 2, 3);
        (config.rdma_cq_depth, config.rdma_outstanding, config.rdma_requests_per_post) =
            (500, 20, 5);
        (config.rdma_poll_batch, config.rdma_sge, config.rdma_inline_size) = (7, 2, 16);
        (config.rdma_slice_size, config.rdma_fragment_limit) = (8 * KIB, KIB);
        (config.rdma_mtu, config.rdma_traffic_class) = (512, 96);
        (config.rdma_ack_timeout, config.rdma_retry_count) = (19, 5);
        (config.rdma_service_level, config.rdma_relaxed_ordering) = (3, false);
    });
    let pair = pair.await;
    until(|| pair.connection.stats().rails[0].queue_pairs == 6).await;
    both_ways(&pair, pair.all()).await;
    let write = async |blocks: &[(u64, u64, u64)]| {
        let mut batch = Batch::new();
        blocks
            .iter()
            .for_each(|&(from, to, len)| batch.push(&pair.local, from, &pair.descriptor, to, len));
        ["most_bytes", "inlined"].iter().for_each(|name| _ = spy.set(name, 0));
        pair.connection.write(batch).await.unwrap();
        (spy.get("most_bytes"), spy.get("inlined"))
    };
    assert_eq!(write(&[(0, 0, 9 * KIB)]).await, (9 * KIB, 0));
    assert_eq!(write(&[(0, 0, 9 * KIB + 17)]).await, (8 * KIB, 0));
    assert_eq!(write(&[(0, 0, 16), (100, 100, 17)]).await, (17, 1));
    assert_eq!(write(&[(0, 0, 50), (200, 50, 50), (400, 100, 50)]).await, (100, 0));
    for (name, value) in [
        ("pairs", 6),
        ("queues", 3),
        ("cq_depth", 500),
        ("most_outstanding", 20),
        ("most_per_post", 5),
        ("most_polled", 7),
        ("most_entries", 2),
        ("mtu", 512),
        ("traffic_class", 96),
        ("ack_timeout", 19),
        ("retries", 5),
        ("service_level", 3),
        ("relaxed", 0),
    ] {
        assert_eq!(spy.get(name), value, "{name}");
    }
    let names = std::fs::read_dir("/proc/self/task")
        .unwrap()
        .map(|thread| std::fs::read_to_string(thread.unwrap().path().join("comm")));
    assert_eq!(names.flatten().filter(|name| name == "towline-cq\n").count(), 2 + 1);

    let refused = |change: fn(&mut Config)| {
        let mut config = spy.config();
        change(&mut config);
        Engine::new(config).unwrap_err().to_string()
    };
    assert!(refused(|config| config.rdma_port = Some(200)).contains("TOWLINE_RDMA_PORT"));
    assert!(refused(|config| config.rdma_gid_index = Some(255)).contains("no GID at index 255"));
    let config = spy.config();
    let port =
        RdmaPort::list(&config).unwrap().into_iter().find(|port| port.usable.is_ok()).unwrap();
    assert_eq!(spy.get("gid_index"), u64::from(port.usable.unwrap()));
}

async fn blocks_cross_region_and_message_limits_whole(path: Path) {
    let spy = Spy::new(path);
    ["region_limit", "message_limit"].iter().for_each(|name| _ = spy.set(name, MIB));
    let pair = Pair::new(spy.engine(|_| {}), spy.engine(|_| {}), 5 * MIB + 3, false).await;
    let (len, back) = (pair.local.len(), pair.listener.accept().await.unwrap());
    both_ways(&pair, pair.all()).await;

    // The boundaries of the two ends, and of the grant, all fall in different places.
    let part = pair.remote.grant(MIB - 7.., Access::Write).unwrap();
    pair.local.copy_in(0, &noise(4, len)).unwrap();
    pair.connection
        .write(Batch::single(&pair.local, 11, &part.descriptor(), 2, 3 * MIB))
        .await
        .unwrap();
    let mut expected = noise(3, len);
    expected[MIB as usize - 5..][..3 << 20].copy_from_slice(&noise(4, len)[11..][..3 << 20]);
    assert_holds(&pair.remote, &expected);

    let exchange = [
        pair.connection.send(Blocks::single(&pair.local, 5, len - 5)),
        back.recv(Blocks::single(&pair.remote, 0, len)),
    ];
    try_join_all(exchange).await.unwrap();
    assert!(contents(&pair.remote).starts_with(&noise(4, len)[5..]));
    assert!(
        fails(pair.initiator.alloc(1025 * MIB), ErrorKind::LimitExceeded)
            .to_string()
            .contains("1024")
    );
}

async fn full_queues_forced_into_error_end_every_request_once(path: Path) {
    let (spy, len) = (Spy::new(path), shrunk(64 * MIB, 16));
    let engine = spy.engine(|config| {
        (config.rdma_queue_pairs, config.rdma_outstanding, config.rdma_cq_depth) =
            (Some(8), 16, 32 * 16);
    });
    let mut pairs = Vec::new();
    for _ in 0..4 {
        let target =
            if in_guest() { Wire::engine(path, &[0], true, |_| {}) } else { path.engine() };
        pairs.push(Pair::new(engine.clone(), target, len, false).await);
    }
    join_all(pairs.iter().map(Pair::warm_up)).await;
    until(|| pairs.iter().all(|pair| pair.connection.stats().rails[0].queue_pairs == 8)).await;
    assert_eq!((spy.get("pairs"), spy.get("queues")), (32, 1));

    let wire = in_guest().then(|| Wire::new(0));
    wire.iter().for_each(Wire::hold);
    let start = |pair: &Pair, part: u64| {
        let mut batch = Batch::new();
        let blocks = (part * len / 8..(part + 1) * len / 8).step_by(4096).collect::<Vec<_>>();
        blocks
            .into_iter()
            .rev()
            .for_each(|at| batch.push(&pair.local, at, &pair.descriptor, at, 4096));
        pair.connection.write(batch)
    };
    let posts = spy.get("posts");
    let writes: Vec<Transfer> =
        pairs.iter().flat_map(|pair| (0..8).map(move |part| start(pair, part))).collect();
    until(|| spy.get("posts") >= posts + 2 * 32).await;
    let broken = spy.break_busy_pairs();
    assert!(broken == 32 || wire.is_none(), "{broken}");
    wire.iter().for_each(Wire::release);
    try_join_all(writes).await.unwrap();
    for pair in &pairs {
        assert_holds(&pair.remote, &noise(1, len));
        let stats = pair.connection.stats();
        assert_eq!((stats.bytes_sent, stats.transfers, stats.errors), (len, 1 + 8, 0));
    }
    assert_eq!((spy.get("overruns"), spy.get("most_outstanding")), (0, 16));
}

async fn each_set_up_call_fails_in_turn_and_nothing_leaks(path: Path) {
    let spy = Spy::new(path);
    // Each region is then two registrations, so that one can be left half done.
    spy.set("region_limit", 4 * KIB);
    let attempt = async || {
        let engine = || {
            let mut config = spy.config();
            config.rdma_queue_pairs = Some(1);
            Engine::new(config)
        };
        let (near, far) = (engine()?, engine()?);
        let (local, remote) = (near.alloc(8 * KIB)?, far.alloc(8 * KIB)?);
        local.copy_in(0, &noise(1, 8 * KIB))?;
        let grant = remote.grant(.., Access::Write)?;
        let connection = near.session(far.listen("127.0.0.1:0").await?.local_addr()).await?;
        connection.write(whole(&local, &grant.descriptor())).await?;
        assert_holds(&remote, &noise(1, 8 * KIB));
        Ok::<_, Error>(())
    };
    let mut errors = 0;
    for call in 1.. {
        spy.set("fail_in", call);
        if let Err(error) = attempt().await {
            assert!(error.to_string().contains("Input/output error"), "call {call}: {error}");
            errors += 1;
        }
        until(|| spy.get("live") == 0).await;
        if spy.get("fail_in") > 0 {
            break;
        }
    }
    assert!(errors >= 30, "only {errors} calls were seen to fail");
}

async fn an_old_library_is_enough(path: Path) {
    let spy = Spy::built_with(path, "OLD");
    let mut config = spy.config();
    let old = format!("{:?}", RdmaPort::list(&config).unwrap());
    config.rdma_library = Config::default().rdma_library;
    assert_eq!(old, format!("{:?}", RdmaPort::list(&config).unwrap()));
    let pair = spy.pair(MIB, |_| {}).await;
    both_ways(&pair, pair.all()).await;
    assert_eq!(spy.get("relaxed"), 0);
}

/// The guest's memory is all on node 0.
async fn the_nearest_nic_is_preferred(path: Path) {
    let (spy, sysfs) = (Spy::new(path), tempfile::tempdir().unwrap());
    std::fs::create_dir(sysfs.path().join("device")).unwrap();
    std::fs::write(sysfs.path().join("device/numa_node"), "1\n").unwrap();
    let on = |devices: [&str; 2]| {
        spy.engine(|config| config.rdma_devices = devices.map(String::from).into())
    };
    spy.move_sysfs("rxe0", sysfs.path());
    for (near, far, slow) in
        [(["rxe0", "rxe2"], ["rxe1", "rxe3"], "rxe0"), (["rxe1", "rxe3"], ["rxe0", "rxe2"], "rxe1")]
    {
        let pair = Pair::new(on(near), on(far), 64 * KIB, false).await;
        pair.warm_up().await;
        let on_slow_rail =
            || pair.connection.stats().rails.iter().find(|rail| rail.local == slow).unwrap().bytes;
        let before = on_slow_rail();
        for _ in 0..10 {
            pair.connection.write(pair.all()).await.unwrap();
        }
        assert_eq!(on_slow_rail(), before);
    }
}

async fn a_device_that_refuses_a_region_costs_only_itself(path: Path) {
    let spy = Spy::new(path);
    let near = spy.engine(|config| config.rdma_devices = vec!["rxe0".into(), "rxe2".into()]);
    let pair = Pair::new(near, Wire::engine(path, &[0, 1], true, |_| {}), MIB, false).await;
    pair.warm_up().await;
    spy.set("fail_in", 1);
    let local = filled(&pair.initiator, &noise(3, MIB));
    let by = |nic| -> u64 {
        pair.connection.stats().rails.iter().filter(|it| it.local == nic).map(|it| it.bytes).sum()
    };
    let before = ["rxe0", "rxe2"].map(by);
    pair.connection.write(backwards(&local, &pair.descriptor, 64 * KIB)).await.unwrap();
    assert_holds(&pair.remote, &noise(3, MIB));
    assert_eq!(["rxe0", "rxe2"].map(by), [before[0], before[1] + MIB]);
}

async fn slow_ports_are_left_out_unless_they_are_named(path: Path) {
    let (spy, sysfs) = (Spy::new(path), tempfile::tempdir().unwrap());
    std::fs::create_dir_all(sysfs.path().join("ports/1")).unwrap();
    std::fs::write(sysfs.path().join("ports/1/rate"), "400 Gb/sec (4X NDR)\n").unwrap();
    ["rxe2", "rxe3"].iter().for_each(|device| spy.move_sysfs(device, sysfs.path()));
    let used = |rules: &str| {
        let mut config = spy.config();
        config.set("rdma_devices", rules).unwrap();
        let ports = RdmaPort::list(&config).unwrap().into_iter().filter(|port| port.usable.is_ok());
        ports.map(|port| port.device).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(["auto", "^rxe2", "rxe0,rxe3"].map(used), ["rxe2 rxe3", "rxe3", "rxe0 rxe3"]);
}

#[allow(unsafe_code)]
async fn another_namespaces_gids_are_not_used(path: Path) {
    let config = path.config();
    let in_a_pod = std::thread::spawn(move || {
        // SAFETY: it changes only this thread's network.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
        Transport::Verbs.probe_with(&config)
    });
    let error = fails(in_a_pod.join().unwrap(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("no GID in this network namespace"), "{error}");
}

async fn a_dead_device_stops_no_other(path: Path) {
    let (spy, wire) = (Spy::new(path), Wire::new(1));
    let near = spy.engine(|config| config.rdma_devices = vec!["rxe0".into(), "rxe2".into()]);
    let pair = Pair::new(near, Wire::engine(path, &[0, 1], true, |_| {}), 4 * MIB, false).await;
    pair.warm_up().await;
    spy.set("events_are_fatal", 1);
    wire.cut();
    pair.connection.write(pair.all()).await.unwrap();
    let later = filled(&pair.initiator, &noise(3, 4 * MIB));
    pair.connection.write(whole(&later, &pair.descriptor)).await.unwrap();
    assert_holds(&pair.remote, &noise(3, 4 * MIB));
}

/// The stalled one is from a region that could not be pinned, and so takes a lane that is held.
async fn a_stall_times_out_beside_transfers_that_move(path: Path) {
    let (spy, any) = (Spy::new(path), |config: &mut Config| {
        config.transports = vec![Transport::Verbs, Transport::Tcp]
    });
    let pair = Pair::new(spy.engine(any), path.engine_with(any), 64, true).await;
    pair.warm_up().await;
    spy.set("fail_in", 1);
    let unpinned = pair.initiator.alloc(64).unwrap();
    pair.proxy().hold(Flow::lanes(Flow::Up));
    let stalled = pair.connection.read(whole(&unpinned, &pair.descriptor)).timeout(SHORT);
    while stalled.result().is_none() {
        pair.connection.read(pair.all()).await.unwrap();
    }
    fails(stalled.await, ErrorKind::TimedOut);
}

async fn a_small_memlock_limit_is_named_and_tcp_works(path: Path) {
    let [any, other] = [(); 2].map(|()| {
        path.engine_with(|config| config.transports = vec![Transport::Verbs, Transport::Tcp])
    });
    let (only, pair) = (path.engine(), Pair::new(any, other, MIB, false).await);
    pair.warm_up().await;
    let back = pair.listener.accept().await.unwrap();
    // Both apply to the thread that registers, which is this one.
    let mut rights = capabilities(None).unwrap();
    rights.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, rights).unwrap();
    setrlimit(Resource::Memlock, Rlimit { current: Some(64 * KIB), maximum: Some(64 * KIB) })
        .unwrap();

    let pinned = proc_number("/proc/self/status", "VmPin");
    let said = fails(only.alloc(MIB), ErrorKind::LimitExceeded).to_string();
    assert!(
        said.contains("1048576 bytes of locked memory") && said.contains("(ulimit -l) is 65536"),
        "{said}"
    );
    assert!(proc_number("/proc/self/status", "VmPin") <= pinned);

    let (before, unpinned) = (by_rdma(&pair.connection), filled(&pair.target, &noise(5, MIB)));
    let grant = unpinned.grant(.., Access::Read).unwrap();
    pair.connection.read(whole(&pair.local, &grant.descriptor())).await.unwrap();
    assert_holds(&pair.local, &noise(5, MIB));
    let source = filled(&pair.initiator, &noise(6, MIB));
    pair.connection.write(whole(&source, &pair.descriptor)).await.unwrap();
    assert_holds(&pair.remote, &noise(6, MIB));
    assert_eq!(by_rdma(&pair.connection), before);
    try_join_all([
        pair.connection.recv(Blocks::single(&source, 0, MIB)),
        back.send(Blocks::single(&unpinned, 0, MIB)),
    ])
    .await
    .unwrap();
    assert_holds(&source, &noise(5, MIB));
}

/// Nothing but a completion wakes the poller, so one that it missed would hang this.
async fn gaps_close_to_the_spin_time_stall_nothing(path: Path) {
    let spin = Duration::from_micros(if in_guest() { 1000 } else { 100 });
    let engine =
        path.engine_with(|config| (config.rdma_spin, config.rdma_queue_pairs) = (spin, Some(1)));
    let (pair, mut random) =
        (Pair::new(engine, path.engine(), 64, false).await, fastrand::Rng::with_seed(3));
    for _ in 0..shrunk(20_000, 20) {
        pair.connection.write(pair.all()).wait().unwrap();
        let until = Instant::now() + spin.mul_f64(1.5 * random.f64());
        while Instant::now() < until {}
    }
    assert_eq!(pair.connection.stats().rails[0].failures, 0);
}

async fn resources_return_to_their_baseline(path: Path) {
    let resources = || wire::run("rdma resource");
    let baseline = resources();
    let pair = path.pair(MIB).await;
    pair.warm_up().await;
    let (connected, address) = (resources(), pair.listener.local_addr());
    assert_ne!(connected, baseline);
    for _ in 0..3 {
        let mut visitor = Peer::start(path, MIB);
        visitor.read_in_a_loop(address);
        let connection =
            std::iter::repeat_with(|| futures::executor::block_on(pair.listener.accept()).unwrap());
        let connection = connection
            .take(2)
            .find(|connection| connection.peer_id() != Some(pair.initiator.id()))
            .unwrap();
        until(|| connection.stats().bytes_sent > 0).await;
    }
    until(|| resources() == connected).await;
    drop(pair);
    until(|| resources() == baseline).await;
}
