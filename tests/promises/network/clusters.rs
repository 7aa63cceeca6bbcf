//! Host names, outages, slow links and CPU quotas.

use std::time::Duration;

use towline::*;

use super::{Far, needs_root, sent};
use crate::support::wire::run;
use crate::support::*;

crate::scenarios![
    a_host_that_maps_its_name_to_loopback_is_reached on Once if needs_root,
    an_outage_shorter_than_the_timeout_is_survived on Tcp if needs_root,
    on_a_slow_link_nothing_waits_behind_a_long_transfer on Tcp if needs_root,
    threads_follow_the_cpu_quota on Once if needs_root,
];

/// Covers a file, in the test's own mount namespace.
fn cover(path: &str, text: &str) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    run(&format!("mount --bind {} {path}", file.path().display()));
}

async fn a_host_that_maps_its_name_to_loopback_is_reached(path: Path) {
    let (mut far, engine) = (Far::start(path, KIB, 2), path.engine());
    for change in ["flush dev eth0", "add 169.254.0.1/16 dev eth0"] {
        run(&format!("ip address {change}"));
    }
    cover("/etc/hosts", "127.0.0.1 localhost alias\n127.0.1.1 gpu7\n");
    let log = Log::capture(tracing::Level::WARN);
    let _grant = filled(&engine, &noise(5, KIB)).grant(.., Access::Read).unwrap().publish("kv");
    let advertised = engine.listen("gpu7:0").await.unwrap().advertised_addr().unwrap();
    assert_eq!(advertised.ip().to_string(), "10.0.1.1");
    far.peer.fetch(advertised, 5);

    assert!(engine.listen("localhost:0").await.unwrap().local_addr().ip().is_loopback());
    assert_eq!(log.text(), "");
    assert!(engine.listen("alias:0").await.unwrap().local_addr().ip().is_loopback());
    assert!(log.text().contains("other hosts cannot connect"));
}

/// While the link is down there is no route, so every dial fails at once.
async fn an_outage_shorter_than_the_timeout_is_survived(path: Path) {
    let far = Far::start(path, 16 * MIB, 1);
    let engine = path.engine_with(|config| config.timeout = Duration::from_secs(6));
    let mut events = engine.peer_events();
    run("tc qdisc add dev eth0 root tbf rate 200mbit burst 64k limit 1m");
    let outage = async {
        until(|| sent(0) > 2 * MIB).await;
        run("ip link set eth0 down");
        tokio::time::sleep(Duration::from_millis(4200)).await;
        run("ip link set eth0 up");
    };
    tokio::join!(far.exchange(&engine, 3, 16 * MIB), outage).0.unwrap();
    assert!(matches!(events.recv().await, Some(PeerEvent::Connected { .. })));
    assert!(futures::FutureExt::now_or_never(events.recv()).is_none());
}

/// It counts the bytes that go first. The link moves 12 MB a second. It drops nothing, since a lane that
/// waits to send again would let any number of bytes pass.
async fn on_a_slow_link_nothing_waits_behind_a_long_transfer(path: Path) {
    let (far, engine) = (Far::start(path, 128 * MIB, 1), path.engine());
    let (connection, local) =
        (engine.session(far.address()).await.unwrap(), engine.alloc(128 * MIB).unwrap());
    let remote = connection.lookup("kv").await.unwrap();
    run("tc qdisc add dev eth0 root tbf rate 100mbit burst 64k limit 64m");
    let goes_soon = async |len| {
        let before = sent(0);
        connection.write(Batch::single(&local, 0, &remote, 0, len)).await.unwrap();
        let meanwhile = sent(0) - before;
        // Each of its slices waits behind a window. With fixed windows, 32 MiB would go first.
        assert!(meanwhile < 8 * MIB + 6 * len, "{len} bytes took as long as {meanwhile}");
    };
    let long = connection.write(whole(&local, &remote));
    until(|| sent(0) > 8 * MIB).await;
    for len in [128 * KIB, 129 * KIB, MIB, MIB + 1] {
        goes_soon(len).await;
    }
    long.cancel();
    goes_soon(2 * MIB).await;
    fails(long.await, ErrorKind::Cancelled);
}

async fn threads_follow_the_cpu_quota(_: Path) {
    cover(&format!("/proc/{}/cgroup", rustix::process::getpid().as_raw_pid()), "0::/\n");
    run("mount -t tmpfs tmpfs /sys/fs/cgroup");
    std::fs::write("/sys/fs/cgroup/cgroup.controllers", "cpu\n").unwrap();
    let threads = |quota: &str| {
        std::fs::write("/sys/fs/cgroup/cpu.max", format!("{quota} 100000\n")).unwrap();
        let config = Config::default();
        (config.workers, config.tcp_lanes, config.tcp_max_lanes)
    };
    let cores = (rustix::thread::sched_getaffinity(None).unwrap().count() as usize).min(32);
    assert_eq!(threads("max"), (cores + 1, cores.min(4), cores));
    assert_eq!(threads("50000"), (2, 1, 1));
}
