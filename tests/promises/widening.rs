//! Lanes and threads that a busy connection adds, and where those threads run.

use std::fs;

use rustix::process::{Resource, Rlimit};
use towline::*;

use crate::support::wire::run;
use crate::support::*;

crate::scenarios![
    either_end_adds_lanes_and_an_idle_link_closes_them on Lanes,
    the_end_that_allows_fewer_lanes_decides on Lanes,
    lanes_that_cannot_be_added_fail_no_transfer on Tcp,
    added_lanes_that_are_lost_fail_no_transfer on Lanes,
    lanes_stay_while_the_listener_has_slices_on_them on Tcp,
    an_engine_adds_only_so_many_lanes on Once,
    threads_start_when_lanes_need_them on Lanes,
    lanes_share_threads_if_no_more_can_start on Lanes,
    the_last_descriptors_are_left_to_the_program on Lanes,
    a_busy_thread_keeps_to_its_memorys_numa_node on Once if lacks_two_cores,
];

const LEN: u64 = MIB;

/// Its window is so small that any steady traffic keeps its lanes busy.
fn eager(path: Path, most: usize, change: impl FnOnce(&mut Config)) -> Engine {
    path.engine_with(|config| {
        (config.tcp_lanes, config.tcp_max_lanes) = (1, most);
        (config.tcp_window, config.tcp_slice_size) = (4 * KIB, 4 * KIB);
        change(config);
    })
}

async fn eager_pair(path: Path, most: usize, change: fn(&mut Config)) -> Pair {
    Pair::new(eager(path, most, change), eager(path, most, change), LEN, false).await
}

/// Writes fresh bytes from `from` to `to`, at least once, until `is_done`.
async fn write_until(by: &Connection, (from, to): (&Region, &Region), is_done: impl Fn() -> bool) {
    let grant = to.grant(.., Access::Write).unwrap();
    for seed in 10.. {
        let is_last = is_done();
        from.copy_in(0, &noise(seed, LEN)).unwrap();
        by.write(backwards(from, &grant.descriptor(), 8 * KIB)).await.unwrap();
        assert_holds(to, &noise(seed, LEN));
        if is_last {
            return;
        }
    }
}

impl Pair {
    async fn write_until(&self, is_done: impl Fn() -> bool) {
        write_until(&self.connection, (&self.local, &self.remote), is_done).await;
    }

    async fn widen_to(&self, lanes: usize) {
        self.write_until(|| self.connection.stats().lanes == lanes).await;
    }
}

fn io_threads() -> Vec<String> {
    let status = |task: fs::DirEntry| fs::read_to_string(task.path().join("status")).ok();
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten().filter_map(status);
    tasks.filter(|status| status.contains("towline-io-")).collect()
}

async fn either_end_adds_lanes_and_an_idle_link_closes_them(path: Path) {
    let pair = eager_pair(path, 7, |config| config.peer_timeout = patience()).await;
    let (back, [narrow, _]) = (pair.listener.accept().await.unwrap(), descriptors_and_threads());
    let both_have = |lanes| [&pair.connection, &back].iter().all(|it| it.stats().lanes == lanes);
    assert!(both_have(1));
    for (by, regions) in
        [(&pair.connection, (&pair.local, &pair.remote)), (&back, (&pair.remote, &pair.local))]
    {
        write_until(by, regions, || both_have(7)).await;
        until(|| both_have(1) && descriptors_and_threads()[0] <= narrow).await;
    }
    assert_eq!(pair.connection.stats().errors + back.stats().errors, 0);
}

async fn the_end_that_allows_fewer_lanes_decides(path: Path) {
    for (ours, theirs) in [(3, 8), (8, 3)] {
        let pair = Pair::new(eager(path, ours, |_| {}), eager(path, theirs, |_| {}), LEN, false);
        let pair = pair.await;
        pair.widen_to(3).await;
        pair.widen_to(3).await;
        assert_eq!(pair.connection.stats().lanes, 3);
    }
}

async fn lanes_that_cannot_be_added_fail_no_transfer(path: Path) {
    let log = Log::capture(tracing::Level::DEBUG);
    let pair = eager_pair(path, 4, |_| {}).await;
    pair.listener.stop().await;
    pair.write_until(|| log.text().contains("no lanes could be added")).await;
    assert_eq!(pair.connection.stats().lanes, 1);
}

async fn added_lanes_that_are_lost_fail_no_transfer(path: Path) {
    let pair = path.proxied(eager(path, 8, |_| {}), eager(path, 8, |_| {}), LEN).await;
    let back = pair.listener.accept().await.unwrap();
    pair.write_until(|| pair.connection.stats().lanes > 1).await;
    for round in 0..20 {
        let (near, far) = (&pair.local, &pair.remote);
        let (by, regions) = [(&pair.connection, (near, far)), (&back, (far, near))][round % 2];
        write_until(by, regions, || true).await;
        // Some of these are still joining.
        pair.proxy().cut(3..pair.proxy().sockets());
    }
    pair.widen_to(8).await;
}

async fn lanes_stay_while_the_listener_has_slices_on_them(path: Path) {
    let log = Log::capture(tracing::Level::DEBUG);
    let dialler = eager(path, 4, |config| config.peer_timeout = patience());
    let pair = path.proxied(dialler, eager(path, 4, |_| {}), LEN).await;
    let back = pair.listener.accept().await.unwrap();
    pair.write_until(|| back.stats().lanes == 4).await;
    pair.proxy().hold(Flow::lanes(Flow::Down));
    let release = async {
        until(|| log.text().contains("agreed=false")).await;
        assert_eq!(pair.connection.stats().lanes, 4);
        pair.proxy().release();
    };
    tokio::join!(write_until(&back, (&pair.remote, &pair.local), || true), release);
    until(|| back.stats().lanes == 1).await;
}

async fn an_engine_adds_only_so_many_lanes(path: Path) {
    let (log, target) = (Log::capture(tracing::Level::DEBUG), eager(path, 32, |_| {}));
    let pair = || Pair::new(eager(path, 32, |_| {}), target.clone(), LEN, false);
    let mut wide = Vec::new();
    for _ in 0..4 {
        wide.push(pair().await);
        wide.last().unwrap().widen_to(32).await;
        wide.last().unwrap().grant.revoke().await.unwrap();
    }
    // Those have added 124 of 128.
    let last = pair().await;
    last.write_until(|| log.text().contains("no more lanes can be added")).await;
    assert_eq!(last.connection.stats().lanes, 4);
    wide.clear();
    last.widen_to(32).await;
}

async fn threads_start_when_lanes_need_them(path: Path) {
    let pair = eager_pair(path, 8, |config| config.workers = 33).await;
    assert_eq!(io_threads().len(), 2 * 5);
    pair.widen_to(8).await;
    until(|| io_threads().len() == 2 * 9).await;
    drop(pair);
    until(|| io_threads().is_empty()).await;
}

async fn lanes_share_threads_if_no_more_can_start(path: Path) {
    let pair = eager_pair(path, 8, |config| config.workers = 33).await;
    for call in [libc::SYS_clone, libc::SYS_clone3] {
        seccompiler::apply_filter_all_threads(&refusing(call, libc::EAGAIN)).unwrap();
    }
    pair.widen_to(8).await;
    assert_eq!(io_threads().len(), 2 * 5);
}

async fn the_last_descriptors_are_left_to_the_program(path: Path) {
    let pair = eager_pair(path, 8, |config| config.workers = 33).await;
    let (before, [open, _]) =
        (rustix::process::getrlimit(Resource::Nofile), descriptors_and_threads());
    let lower = Rlimit { current: Some(open as u64 + 64), ..before };
    rustix::process::setrlimit(Resource::Nofile, lower).unwrap();
    // The later of these links would start threads.
    for _ in 0..6 {
        let link = pair.initiator.connect(pair.listener.local_addr(), ConnectOptions::new()).await;
        write_until(link.as_ref().unwrap(), (&pair.local, &pair.remote), || true).await;
        assert_eq!(link.unwrap().stats().lanes, 1);
    }
    assert_eq!(io_threads().len(), 2 * 5);
    rustix::process::setrlimit(Resource::Nofile, before).unwrap();
    pair.widen_to(8).await;
}

fn lacks_two_cores(path: Path) -> Option<String> {
    let cores = rustix::thread::sched_getaffinity(None).unwrap();
    let suits = cores.is_set(0) && cores.is_set(1);
    let is_one_node =
        fs::read_to_string("/sys/devices/system/node/online").is_ok_and(|it| it == "0\n");
    lacks_root(path).or((!suits || !is_one_node).then(|| "needs cores 0 and 1, on one node".into()))
}

/// All memory is really on node 0, so a made-up machine gives that node only core 1.
async fn a_busy_thread_keeps_to_its_memorys_numa_node(path: Path) {
    run("mount -t tmpfs nodes /sys/devices/system/node");
    for (node, cores) in [(0, "1\n"), (1, "0,2-4095\n"), (2, "\n")] {
        fs::create_dir(format!("/sys/devices/system/node/node{node}")).unwrap();
        fs::write(format!("/sys/devices/system/node/node{node}/cpulist"), cores).unwrap();
    }
    let kept = || io_threads().iter().filter(|it| it.contains("Cpus_allowed_list:\t1\n")).count();
    for is_on in [false, true] {
        let engine = || path.engine_with(|config| config.numa_affinity = is_on);
        let pair = Pair::new(engine(), engine(), 32 * MIB, false).await;
        assert_eq!(kept(), 0);
        for _ in 0..8 {
            pair.connection.write(pair.all()).await.unwrap();
        }
        // The node has one core, so only one thread of each engine keeps to it.
        assert_eq!(kept(), if is_on { 2 } else { 0 });
    }
}
