//! Making connections and ending them.

use std::net::TcpListener;
use std::sync::Arc;

use futures::future::{join_all, try_join_all};
use towline::ConnectionState::*;
use towline::*;

use crate::support::*;

crate::scenarios![
    private_data_crosses_both_ways,
    a_request_is_rejected_now_or_accepted_later,
    every_way_of_failing_has_its_own_kind,
    retries_reach_a_listener_that_starts_late,
    the_state_can_be_read_and_awaited,
    a_disconnect_succeeds_though_the_lanes_close_first on Lanes,
    disconnecting_drains_both_ends if lacks_proxy,
    closing_cancels_what_is_queued,
    a_disconnect_from_a_frozen_peer_ends,
    batches_of_peers_have_a_result_each,
    peers_that_dial_each_other_share_one_connection,
    a_shared_connection_comes_back_from_either_end,
    a_shared_session_is_accepted_and_drains_undisturbed on Lanes,
    a_closed_shared_links_bytes_cannot_land_late on Lanes,
    many_peers_connect_at_once on Lanes,
    listeners_take_ports_from_the_range_and_stop_alone,
];

async fn private_data_crosses_both_ways(path: Path) {
    let (engine, target) = (path.engine(), path.engine());
    let listener = target.listen_screened("127.0.0.1").await.unwrap();
    let (ours, theirs) = (noise(1, 64 * KIB), noise(2, 64 * KIB));
    let serve = async {
        let request = listener.next_request().await.unwrap();
        assert_eq!((request.tag(), request.peer_id()), ("Prefill 7", engine.id()));
        assert!(request.private_data() == ours && request.address().ip().is_loopback());
        request.accept(&theirs).await
    };
    let options = ConnectOptions::new().tag("Prefill 7").private_data(&ours);
    let (near, far) =
        tokio::try_join!(engine.connect(listener.local_addr(), options), serve).unwrap();
    assert!(
        near.private_data() == theirs && far.private_data() == ours && far.tag() == "Prefill 7"
    );
    far.notify("hello").await.unwrap();

    let open = target.listen("127.0.0.1").await.unwrap();
    let dial =
        |data: &[u8]| engine.connect(open.local_addr(), ConnectOptions::new().private_data(data));
    let _both = tokio::try_join!(dial(b"x"), dial(b"x")).unwrap();
    for _ in 0..2 {
        assert_eq!(open.accept().await.unwrap().private_data(), b"x");
    }
    assert!(
        fails(dial(&[0; 65_537]).await, ErrorKind::LimitExceeded).to_string().contains("65537")
    );
    fails(open.next_request().await, ErrorKind::InvalidInput);
}

async fn a_request_is_rejected_now_or_accepted_later(path: Path) {
    let (engine, target) = (path.engine(), path.engine());
    let listener = target.listen_screened("127.0.0.1").await.unwrap();
    let dial = |tag: &str| {
        let (engine, options, address) =
            (engine.clone(), ConnectOptions::new().tag(tag), listener.local_addr());
        tokio::spawn(async move { engine.connect(address, options).await })
    };
    let (patient, waiting) = (dial("patient"), listener.next_request().await.unwrap());
    let rude = dial("rude");
    listener.next_request().await.unwrap().reject("say\nplease");
    let error = fails(rude.await.unwrap(), ErrorKind::Rejected);
    assert!(error.to_string().ends_with("say\\nplease") && !error.is_retryable(), "{error}");
    let ignored = dial("ignored");
    drop(listener.next_request().await.unwrap());
    fails(ignored.await.unwrap(), ErrorKind::Rejected);

    let (hasty, abandoned) = (dial("hasty"), listener.next_request().await.unwrap());
    hasty.abort();
    assert!(hasty.await.is_err() && !patient.is_finished());
    waiting.accept(b"").await.unwrap();
    patient.await.unwrap().unwrap().probe().await.unwrap();
    // It fails, unless the handshake won the race against the close.
    if let Ok(connection) = abandoned.accept(b"").await {
        connection.wait_for_state(|_| false).await;
    }
}

/// The rest are in `admission` and `mock_peer`.
async fn every_way_of_failing_has_its_own_kind(path: Path) {
    let engine = path
        .engine_with(|config| (config.connect_timeout, config.connect_retries) = (5 * SHORT, 0));
    let [closed, silent, resetting] = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let addresses = [&closed, &silent, &resetting].map(|listener| listener.local_addr().unwrap());
    drop(closed);
    let reset = std::thread::spawn(move || {
        socket2::Socket::from(resetting.accept().unwrap().0)
            .set_linger(Some(std::time::Duration::ZERO))
            .unwrap();
    });
    let kinds =
        engine.sessions(addresses).await.into_iter().map(|result| result.unwrap_err().kind());
    assert!(kinds.eq([ErrorKind::Refused, ErrorKind::TimedOut, ErrorKind::ConnectionLost]));
    reset.join().unwrap();
    let only_ipv6 = path.engine_with(|config| config.address_families = vec![AddressFamily::Ipv6]);
    fails(only_ipv6.session(addresses[1]).await, ErrorKind::Unreachable);
}

async fn retries_reach_a_listener_that_starts_late(path: Path) {
    let early = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, target) = (early.local_addr().unwrap(), path.engine());
    let hang_up = async |times| {
        let early = early.try_clone().unwrap();
        tokio::task::spawn_blocking(move || early.incoming().take(times).count()).await.unwrap()
    };
    let bounded = path.engine_with(|config| config.connect_retries = 2);
    let (result, _) = tokio::join!(bounded.session(address), hang_up(3));
    fails(result, ErrorKind::ConnectionLost);

    let persistent = path.engine_with(|config| config.connect_retries = 100);
    let dial = tokio::spawn(async move { persistent.session(address).await?.probe().await });
    hang_up(3).await;
    drop(early);
    target.listen(address).await.unwrap();
    dial.await.unwrap().unwrap();
}

async fn the_state_can_be_read_and_awaited(path: Path) {
    let (engine, peer) = (path.engine(), Peer::start(path, KIB));
    let (connection, address) =
        (engine.session(&peer.address).await.unwrap(), peer.address.clone());
    let becomes = |wanted| connection.wait_for_state(move |state| state == wanted);
    assert_eq!(connection.state(), Connected);
    drop(peer);
    assert_eq!(becomes(Idle).await, Idle);
    let peer = Peer::start_at(path, KIB, &address);
    peer.freeze();
    let notify = connection.notify("wake up");
    assert_eq!(becomes(Connecting).await, Connecting);
    peer.thaw();
    notify.await.unwrap();
    peer.freeze();
    let disconnect = connection.disconnect();
    assert_eq!(becomes(Disconnecting).await, Disconnecting);
    peer.thaw();
    disconnect.await.unwrap();
    assert_eq!(becomes(Connected).await, Closed);
}

/// The peer has closed its lanes and takes no new ones, while its last words are still on their way.
async fn a_disconnect_succeeds_though_the_lanes_close_first(path: Path) {
    let log = Log::capture(tracing::Level::DEBUG);
    let pair = path.proxied_pair(KIB).await;
    let back = pair.listener.accept().await.unwrap();
    pair.proxy().hold([Flow::Down(0)]);
    let disconnect = pair.connection.disconnect();
    back.wait_for_state(|_| false).await;
    until(|| log.text().contains("no new lane, but the link is ending")).await;
    pair.proxy().release();
    disconnect.await.unwrap();
}

async fn disconnecting_drains_both_ends(path: Path) {
    let pair = path.proxied_pair(2 * MIB).await;
    let (back, mut events) = (
        pair.listener.accept().await.unwrap(),
        [&pair.initiator, &pair.target].map(Engine::peer_events),
    );
    let (message, buffer) =
        (filled(&pair.target, &noise(3, MIB)), pair.initiator.alloc(MIB).unwrap());
    pair.proxy().hold(Flow::lanes(Flow::Up));
    let (write, send) = (
        pair.connection.write(pair.all().notify("last")),
        back.send(Blocks::single(&message, 0, MIB)),
    );
    let idle = back.recv(Blocks::new());
    back.probe().await.unwrap();
    let disconnect = pair.connection.disconnect();
    fails(pair.connection.write(pair.all()).await, ErrorKind::Closed);
    back.wait_for_state(|state| state == Disconnecting).await;
    assert!(
        fails(back.notify("late").await, ErrorKind::ConnectionLost)
            .to_string()
            .contains("disconnecting")
    );

    let next = pair.initiator.session(pair.proxy().address);
    let rest = async {
        pair.proxy().release();
        write.await.unwrap();
        try_join_all([send, pair.connection.recv(Blocks::single(&buffer, 0, MIB))]).await.unwrap();
        disconnect.await
    };
    tokio::try_join!(next, rest).unwrap().0.probe().await.unwrap();
    assert_holds(&pair.remote, &noise(1, 2 * MIB));
    assert_holds(&buffer, &noise(3, MIB));
    fails(idle.await, ErrorKind::ConnectionLost);
    assert_eq!(arrived(&pair.target).await, b"last");
    for events in &mut events {
        let ended = loop {
            match events.recv().await.unwrap() {
                PeerEvent::Connected { .. } => {}
                ended => break ended,
            }
        };
        assert!(matches!(ended, PeerEvent::Disconnected { .. }), "{ended:?}");
    }
}

async fn closing_cancels_what_is_queued(path: Path) {
    let (engine, peer) = (path.engine(), Peer::start(path, KIB));
    let connection = engine.session(&peer.address).await.unwrap();
    peer.freeze();
    let queued: Vec<Transfer> = (0..3000).map(|_| connection.notify("x")).collect();
    connection.close().await;
    join_all(queued).await.into_iter().for_each(|result| _ = fails(result, ErrorKind::Cancelled));
    fails(connection.notify("x").await, ErrorKind::Closed);
    fails(connection.disconnect().await, ErrorKind::Cancelled);
}

async fn a_disconnect_from_a_frozen_peer_ends(path: Path) {
    let (engine, peer) =
        (path.engine_with(|config| config.peer_timeout = patience() / 2), Peer::start(path, KIB));
    let connection = engine.session(&peer.address).await.unwrap();
    peer.freeze();
    assert!(connection.disconnect().await.unwrap_err().is_retryable());
    assert_eq!(connection.state(), Closed);
}

async fn batches_of_peers_have_a_result_each(path: Path) {
    let (engine, [first, second]) = (path.engine(), [(); 2].map(|()| Peer::start(path, KIB)));
    let mut results = engine.sessions([&first.address, "no port", &second.address]).await;
    fails(results.remove(1), ErrorKind::InvalidInput);
    let connections: Vec<Connection> = results.into_iter().map(Result::unwrap).collect();
    second.freeze();
    let all = Connection::disconnect_all(&connections);
    connections[0].wait_for_state(|_| false).await;
    drop(second);
    let [first, second] = all.await.try_into().unwrap();
    first.unwrap();
    fails(second, ErrorKind::ConnectionLost);
}

fn sockets() -> usize {
    let links = std::fs::read_dir("/proc/self/fd")
        .unwrap()
        .filter_map(|fd| std::fs::read_link(fd.unwrap().path()).ok());
    links.filter(|link| link.to_string_lossy().starts_with("socket:")).count()
}

async fn peers_that_dial_each_other_share_one_connection(path: Path) {
    let count = shrunk(16, 4) as usize;
    let engines: Vec<Engine> = (0..count)
        .map(|_| path.engine_with(|config| (config.workers, config.tcp_lanes) = (1, 1)))
        .collect();
    let listeners =
        try_join_all(engines.iter().map(|engine| engine.listen("127.0.0.1"))).await.unwrap();
    let (before, barrier) = (sockets(), Arc::new(tokio::sync::Barrier::new(count * count)));
    let dial = |(engine, listener): (&Engine, &Listener)| {
        let (engine, address, barrier) =
            (engine.clone(), listener.local_addr(), Arc::clone(&barrier));
        tokio::spawn(async move {
            barrier.wait().await;
            let connection = engine.session(address).await.unwrap();
            connection.notify("first").await.unwrap();
            connection
        })
    };
    let all =
        engines.iter().flat_map(|engine| listeners.iter().map(move |listener| (engine, listener)));
    let connections = try_join_all(all.map(dial)).await.unwrap();
    for (near, far) in (0..count).flat_map(|near| (0..near).map(move |far| (near, far))) {
        // A message arrives only on the connection that it was sent on.
        let (forth, back) = (&connections[near * count + far], &connections[far * count + near]);
        try_join_all([forth.send(Blocks::new()), back.recv(Blocks::new())]).await.unwrap();
        let cached = engines[far].session(listeners[near].local_addr()).await.unwrap();
        assert_eq!(cached.stats().transfers, 2);
    }
    let local_sockets = usize::from(path.transport == Transport::Local);
    let (links, each) =
        (count * (count + 1) / 2, local_sockets + if path.is_rdma() { 2 } else { 6 });
    until(|| lacks_own_sockets(path).is_some() || sockets() == before + links * each).await;
}

async fn a_shared_connection_comes_back_from_either_end(path: Path) {
    for _ in 0..4 {
        let (a, b) = (path.engine(), path.engine());
        let [at_a, at_b] = [a.listen("127.0.0.1").await, b.listen("127.0.0.1").await]
            .map(|listener| listener.unwrap().local_addr());
        let proxy = Proxy::to(at_b).await;
        let (forth, back) =
            (a.session(proxy.address).await.unwrap(), b.session(at_a).await.unwrap());
        try_join_all([forth.send(Blocks::new()), back.recv(Blocks::new())]).await.unwrap();
        proxy.cut([0]);
        tokio::join!(lost(&a), lost(&b));
        try_join_all([forth.notify("again"), back.notify("again")]).await.unwrap();
    }
}

async fn a_shared_session_is_accepted_and_drains_undisturbed(path: Path) {
    for share_first in [true, false, false, false] {
        let pair = path.proxied_pair(MIB).await;
        let (listener, accepted) = (
            pair.initiator.listen("127.0.0.1").await.unwrap(),
            pair.listener.accept().await.unwrap(),
        );
        if share_first {
            let session = pair.target.session(listener.local_addr()).await.unwrap();
            try_join_all([
                session.send(Blocks::new()),
                listener.accept().await.unwrap().recv(Blocks::new()),
            ])
            .await
            .unwrap();
        }
        pair.proxy().hold(Flow::lanes(Flow::Up));
        let write = pair.connection.write(pair.all());
        pair.proxy().holding(MIB).await;
        let disconnect = accepted.disconnect();
        let mut next = Box::pin(pair.target.session(listener.local_addr()));
        assert!(tokio::time::timeout(SHORT, &mut next).await.is_err());
        pair.proxy().release();
        tokio::try_join!(write, disconnect, next).unwrap();
    }
}

/// Engine ids are random, so over the rounds each end has the lower one.
async fn a_closed_shared_links_bytes_cannot_land_late(path: Path) {
    for _ in 0..6 {
        let (a, b) = (path.engine(), path.engine());
        let (sink, source) = (a.alloc(MIB).unwrap(), filled(&b, &noise(1, MIB)));
        let grant = sink.grant(.., Access::Write).unwrap();
        let [at_a, at_b] = [a.listen("127.0.0.1").await, b.listen("127.0.0.1").await]
            .map(|listener| listener.unwrap().local_addr());
        let proxy = Proxy::to(at_b).await;
        let (_forth, back) =
            (a.session(proxy.address).await.unwrap(), b.session(at_a).await.unwrap());
        proxy.hold(Flow::first_link());
        let _stale = back.write(whole(&source, &grant.descriptor()));
        proxy.holding(MIB).await;
        back.close().await;
        source.copy_in(0, &noise(2, MIB)).unwrap();
        b.session(at_a).await.unwrap().write(whole(&source, &grant.descriptor())).await.unwrap();
        assert!(lost(&a).await.1.to_string().contains("reconnected"));
        proxy.release();
        proxy.drained().await;
        assert_holds(&sink, &noise(2, MIB));
    }
}

async fn many_peers_connect_at_once(path: Path) {
    let (engine, peer) =
        (path.engine(), Peer::start_with(path, KIB, &[("TOWLINE_MAX_HANDSHAKES", "8")]));
    let dial =
        async |_| engine.connect(&peer.address, ConnectOptions::new()).await?.lookup("kv").await;
    try_join_all((0..shrunk(256, 4)).map(dial)).await.unwrap();
}

async fn listeners_take_ports_from_the_range_and_stop_alone(path: Path) {
    // Below the ports that the kernel hands out, and on an address of this test's own.
    let (host, range) =
        (format!("127.7.{}.{}", fastrand::u8(..), fastrand::u8(1..255)), 7410..=7412);
    let engine = path.engine_with(|config| config.port_range = Some(range.clone()));
    let listeners = try_join_all(
        [host.clone(), format!("{host}:0"), format!(" {host} ")].map(|at| engine.listen(at)),
    )
    .await
    .unwrap();
    assert!(listeners.iter().all(|listener| range.contains(&listener.local_addr().port())));
    assert!(
        fails(engine.listen(&host).await, ErrorKind::AlreadyExists)
            .to_string()
            .contains("TOWLINE_PORT_RANGE")
    );
    listeners[1].stop().await;
    let results = path.engine().sessions(listeners.iter().map(Listener::local_addr)).await;
    assert!(results.iter().map(Result::is_ok).eq([true, false, true]));
    assert_eq!(engine.listen(&host).await.unwrap().local_addr(), listeners[1].local_addr());
}
