//! Two hosts, each a network namespace, with several links and a firewall between them.
//!
//! Each test runs in a namespace of its own, which ends with it.

pub mod clusters;

use std::time::Duration;

use towline::*;

use crate::support::wire::run;
use crate::support::*;

crate::scenarios![
    interfaces_are_listed_and_chosen on Tcp if needs_root,
    lanes_are_striped_over_shared_subnets on Tcp if needs_root,
    added_lanes_reach_every_interface on Tcp if needs_root,
    a_shared_bridge_a_down_link_and_a_stranger_are_avoided on Tcp if needs_root,
    dropping_every_packet_fails_and_then_heals on Tcp if needs_root,
    a_filtered_stripe_fails_no_transfer on Tcp if needs_root,
    no_route_is_unreachable_and_a_zone_id_works on Tcp if needs_root,
    only_an_open_listener_warns on Once if needs_root,
    a_ticket_finds_the_one_address_that_works on Once if needs_root,
    a_peer_that_fails_the_trial_is_not_local on Tcp if needs_root,
];

fn needs_root(_: Path) -> Option<String> {
    Some("needs root, iproute2 and nftables: run it with --ignored".into())
}

/// Host 2. We are host 1, and link N joins 10.0.N.1 to 10.0.N.2.
struct Far {
    peer: Peer,
    port: u16,
}

impl Far {
    fn start(path: Path, len: u64, links: usize) -> Self {
        Self::link(Peer::start_on_own_host(path, len, &[]), links)
    }

    fn link(peer: Peer, links: usize) -> Self {
        let far = Self { port: peer.address.rsplit(':').next().unwrap().parse().unwrap(), peer };
        for link in 0..links {
            run(&format!(
                "ip link add eth{link} type veth peer name eth{link} netns {}",
                far.peer.pid()
            ));
            for (host, run) in [(1, &run as &dyn Fn(&str) -> String), (2, &|line| far.run(line))] {
                run(&format!("ip address add 10.0.{link}.{host}/24 dev eth{link}"));
                run(&format!("ip link set eth{link} up"));
            }
        }
        while [run("ip -brief link"), far.run("ip -brief link")]
            .iter()
            .any(|shown| shown.matches(" UP ").count() < links)
        {}
        far
    }

    fn run(&self, line: &str) -> String {
        run(&format!("nsenter --target {} --net {line}", self.peer.pid()))
    }

    fn address(&self) -> String {
        format!("10.0.0.2:{}", self.port)
    }

    fn drop_packets(&self, matching: &str) {
        let chain = "add table inet t ; add chain inet t c { type filter hook input priority 0 ; }";
        self.run(&format!("nft {chain} ; add rule inet t c {matching} drop"));
    }

    /// Writes `noise(seed)` and reads it back.
    async fn exchange(&self, engine: &Engine, seed: u64, len: u64) -> Result<()> {
        let connection = engine.session(self.address()).await?;
        let (remote, source, sink) =
            (connection.lookup("kv").await?, filled(engine, &noise(seed, len)), engine.alloc(len)?);
        connection.write(whole(&source, &remote)).await?;
        connection.read(whole(&sink, &remote)).await?;
        assert_holds(&sink, &noise(seed, len));
        Ok(())
    }
}

fn sent(link: usize) -> u64 {
    std::fs::read_to_string(format!("/sys/class/net/eth{link}/statistics/tx_bytes"))
        .unwrap()
        .trim()
        .parse()
        .unwrap()
}

async fn interfaces_are_listed_and_chosen(path: Path) {
    let _far = Far::start(path, KIB, 3);
    for change in [
        "link set eth0 mtu 9000",
        "link set eth2 down",
        "route add default via 10.0.1.2",
        "address add fd00::1/64 dev eth0 nodad",
    ] {
        run(&format!("ip {change}"));
    }
    let listed = Interface::list().unwrap();
    let facts = listed
        .iter()
        .filter(|one| one.name.starts_with("eth"))
        .map(|one| (one.up, one.mtu.unwrap(), one.speed, one.default_route, one.addresses.len()));
    assert_eq!(
        facts.collect::<Vec<_>>(),
        [
            (true, 9000, Some(10_000), false, 2),
            (true, 1500, Some(10_000), true, 1),
            (false, 1500, None, false, 1)
        ]
    );
    let advertised = async |list: &str, families: &[AddressFamily]| {
        let engine = path.engine_with(|config| {
            (config.interfaces, config.address_families) =
                (list.split_whitespace().map(String::from).collect(), families.into());
        });
        engine.listen("[::]").await?.advertised_addr().map(|address| address.ip().to_string())
    };
    use AddressFamily::*;
    assert_eq!(advertised("", &[Ipv4, Ipv6]).await.unwrap(), "10.0.1.1");
    assert_eq!(advertised("", &[Ipv6, Ipv4]).await.unwrap(), "fd00::1");
    assert_eq!(advertised("^eth1", &[Ipv4]).await.unwrap(), "10.0.0.1");
    assert!(
        fails(advertised("eth2", &[Ipv4]).await, ErrorKind::InvalidInput)
            .to_string()
            .contains("TOWLINE_INTERFACES")
    );
}

async fn added_lanes_reach_every_interface(path: Path) {
    let far = Far::link(Peer::start_on_own_host(path, MIB, &[("TOWLINE_TCP_MAX_LANES", "8")]), 8);
    let engine = path.engine_with(|config| {
        (config.tcp_max_lanes, config.tcp_window, config.tcp_slice_size) = (8, 4 * KIB, 4 * KIB);
    });
    while (0..8).any(|link| sent(link) < MIB) {
        far.exchange(&engine, 3, MIB).await.unwrap();
    }
}

async fn lanes_are_striped_over_shared_subnets(path: Path) {
    let far = Far::start(path, 16 * MIB, 3);
    far.exchange(&path.engine_with(|config| config.interfaces = vec!["^eth2".into()]), 1, 16 * MIB)
        .await
        .unwrap();
    // Beyond its first window, a lane's share follows its speed.
    assert!(
        sent(0) > 256 * KIB && sent(1) > 256 * KIB && sent(2) < 64 * KIB,
        "{:?}",
        [0, 1, 2].map(sent)
    );
}

/// Link 1 is down, and on link 2 the far host's address leads to another engine.
async fn a_shared_bridge_a_down_link_and_a_stranger_are_avoided(path: Path) {
    let far = Far::start(path, 8 * MIB, 3);
    for line in [
        "ip link add docker0 type veth peer name docker1",
        "ip address add 172.17.0.1/16 dev docker0",
        "ip link set docker0 up",
        "ip link set docker1 up",
    ] {
        run(line);
        far.run(line);
    }
    run("ip link set eth1 down");
    let stranger = path.engine();
    stranger.listen(format!("0.0.0.0:{}", far.port)).await.unwrap();
    run(
        "nft add table ip n ; add chain ip n c { type nat hook output priority 0 ; } ; add rule ip n c ip daddr 10.0.2.2 dnat to 10.0.2.1",
    );
    let (log, mut events) = (Log::capture(tracing::Level::DEBUG), stranger.peer_events());
    far.exchange(&path.engine(), 1, 8 * MIB).await.unwrap();
    assert!(sent(0) > 8 * MIB && futures::FutureExt::now_or_never(events.recv()).is_none());
    assert!(
        log.text().contains("another engine answers at 10.0.2.2") && !log.text().contains("172.17"),
        "{}",
        log.text()
    );
}

async fn dropping_every_packet_fails_and_then_heals(path: Path) {
    let far = Far::start(path, 8 * MIB, 1);
    let engine = path.engine_with(|config| {
        (config.timeout, config.peer_timeout, config.connect_timeout) =
            (5 * SHORT, 10 * SHORT, 5 * SHORT)
    });
    let healthy = Pair::new(engine.clone(), path.engine(), MIB, false).await;
    let (connection, local) =
        (engine.session(far.address()).await.unwrap(), filled(&engine, &noise(1, 8 * MIB)));
    let batch = whole(&local, &connection.lookup("kv").await.unwrap());
    run("tc qdisc add dev eth0 root tbf rate 8mbit burst 64k limit 1m");
    let write = connection.write(batch.clone());
    until(|| sent(0) > 100 * KIB).await;
    far.drop_packets("iifname eth0");
    healthy.connection.write(healthy.all()).await.unwrap();
    assert!(write.await.unwrap_err().is_retryable());
    lost(&engine).await;
    fails(connection.write(batch).await, ErrorKind::TimedOut);
    run("tc qdisc del dev eth0 root");
    far.run("nft flush ruleset");
    far.exchange(&engine, 3, 8 * MIB).await.unwrap();
}

async fn a_filtered_stripe_fails_no_transfer(path: Path) {
    let far = Far::start(path, 16 * MIB, 2);
    let engine = path.engine_with(|config| config.timeout = Duration::from_secs(4));
    far.exchange(&engine, 1, 16 * MIB).await.unwrap();
    assert!(sent(1) > 256 * KIB);
    let mut events = engine.peer_events();
    far.drop_packets("iifname eth1");
    far.exchange(&engine, 3, 16 * MIB).await.unwrap();
    assert!(futures::FutureExt::now_or_never(events.recv()).is_none());
}

async fn no_route_is_unreachable_and_a_zone_id_works(path: Path) {
    let (far, engine) = (Far::start(path, KIB, 1), path.engine());
    fails(engine.session("10.9.9.9:7400").await, ErrorKind::Unreachable);
    run("ip address add fe80::1/64 dev eth0 nodad");
    far.run("ip address add fe80::2/64 dev eth0 nodad");
    let connection = engine.session(format!("[FE80::2%eth0]:{}", far.port)).await.unwrap();
    connection.lookup("kv").await.unwrap();
    assert_eq!(
        engine.session(connection.peer_address()).await.unwrap().peer_id(),
        connection.peer_id()
    );
}

async fn only_an_open_listener_warns(path: Path) {
    let log = Log::capture(tracing::Level::WARN);
    let open = path.engine_with(|config| (config.secret, config.trust) = (None, Trust::Network));
    let guarded = path.engine();
    tokio::try_join!(guarded.listen("0.0.0.0"), open.listen("127.0.0.1")).unwrap();
    open.set_allow_list(Some(Vec::new())).unwrap();
    open.listen("0.0.0.0").await.unwrap();
    assert_eq!(log.text(), "");
    open.set_allow_list(None).unwrap();
    open.listen("[::]").await.unwrap();
    assert_eq!(log.text().matches("whoever can reach it may connect").count(), 1);
}

/// The first address is silent, and the second is a bridge at which we reach ourselves.
async fn a_ticket_finds_the_one_address_that_works(path: Path) {
    let (mut far, engine) = (Far::start(path, KIB, 3), path.engine());
    far.drop_packets("ip daddr 10.0.0.2");
    run("ip address add 10.0.1.2/32 dev lo");
    engine.listen(format!("10.0.1.2:{}", far.port)).await.unwrap();
    let connection = engine.session(far.peer.ticket()).await.unwrap();
    assert_eq!(connection.peer_address(), far.address());
    connection.lookup("kv").await.unwrap();
}

async fn a_peer_that_fails_the_trial_is_not_local(path: Path) {
    let far =
        Far::link(Peer::start_on_own_host(path, MIB, &[("TOWLINE_TRANSPORTS", "local,tcp")]), 1);
    let engine = path.engine_with(|config| config.transports.push(Transport::Local));
    far.exchange(&engine, 3, MIB).await.unwrap();
    let connection = engine.session(far.address()).await.unwrap();
    assert!(!connection.is_local() && connection.stats().transport == Some(Transport::Tcp));
    let local_only = path.engine_with(|config| config.transports = vec![Transport::Local]);
    let error = fails(local_only.session(far.address()).await, ErrorKind::Unsupported);
    assert!(error.to_string().contains("different hosts"), "{error}");
}
