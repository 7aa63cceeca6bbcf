//! Promises 3, 7 and 9: the session cache, and peers that die, stall and restart.

use std::net::TcpListener;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use towline::*;

use crate::support::*;

crate::scenarios![
    a_pause_is_survived_after_the_peer_has_stopped_listening on Tcp,
    concurrent_callers_share_one_dial,
    connections_outlast_their_listener,
    a_closed_session_leaves_the_cache,
    close_is_heard_by_a_busy_actor,
    a_killed_peer_fails_its_transfers,
    heartbeats_keep_an_idle_peer_and_find_a_frozen_one,
    a_restarted_peer_is_a_new_peer,
    a_cut_link_comes_back_by_itself if lacks_proxy,
    silent_listeners_delay_no_live_peer,
    the_connection_limit_is_named_and_recovers,
    peers_that_come_and_go_leave_nothing if lacks_closing,
    an_engine_can_dial_itself,
    the_revision_tells_when_a_lookup_may_be_stale,
    closing_an_engine_ends_it_for_every_clone,
];

async fn concurrent_callers_share_one_dial(path: Path) {
    let (engine, target) = (path.engine(), path.engine());
    let proxy = Proxy::to(target.listen("127.0.0.1:0").await.unwrap().local_addr()).await;
    let callers = (0..32).map(|caller| {
        let (engine, address) =
            (engine.clone(), format!("{}{}", " ".repeat(caller % 3), proxy.address));
        tokio::spawn(async move {
            engine.session(address).await.unwrap().notify("hello").await.unwrap()
        })
    });
    try_join_all(callers).await.unwrap();
    assert_eq!(engine.session(proxy.address).await.unwrap().stats().transfers, 32);
    assert_eq!(proxy.sockets(), path.sockets_of_a_link());
}

async fn connections_outlast_their_listener(path: Path) {
    let pair = path.pair(MIB).await;
    let address = pair.listener.local_addr();
    pair.listener.accept().await.unwrap();
    fails(pair.initiator.listen(address).await, ErrorKind::AlreadyExists);
    let (waiting, ()) = tokio::join!(pair.listener.accept(), async { pair.listener.stop().await });
    fails(waiting, ErrorKind::Closed);
    pair.connection.write(pair.all()).await.unwrap();
    assert!(fails(path.engine().session(address).await, ErrorKind::Refused).is_retryable());
    pair.target.listen(address).await.unwrap();
    path.engine().session(address).await.unwrap();
}

async fn a_closed_session_leaves_the_cache(path: Path) {
    let pair = path.pair(KIB).await;
    let closed = pair.connection.close();
    let fresh = pair.initiator.session(pair.listener.local_addr()).await.unwrap();
    closed.await;
    fails(pair.connection.write(pair.all()).await, ErrorKind::Closed);
    fresh.write(pair.all()).await.unwrap();
    // The old connection's end has not evicted the new one.
    assert_eq!(
        pair.initiator.session(pair.listener.local_addr()).await.unwrap().stats().transfers,
        1
    );
    assert!(pair.initiator.notifications().try_recv().is_none());
}

/// The peer's patience is so long that no heartbeat would make up for a lost wake-up.
async fn close_is_heard_by_a_busy_actor(path: Path) {
    let patient = || path.engine_with(|config| config.peer_timeout = Duration::from_secs(3600));
    let (engine, target) = (patient(), patient());
    let address = target.listen("127.0.0.1:0").await.unwrap().local_addr();
    for round in (0..300).step_by(300 / shrunk(300, 10) as usize) {
        let connection = engine.session(address).await.unwrap();
        let _posted: Vec<Transfer> =
            (0..round * 3).map(|_| connection.recv(Blocks::new())).collect();
        connection.close().await;
    }
}

async fn a_killed_peer_fails_its_transfers(path: Path) {
    let (engine, peer) = (path.engine(), Peer::start(path, 32 * MIB));
    let (connection, local) =
        (engine.session(&peer.address).await.unwrap(), engine.alloc(32 * MIB).unwrap());
    let batch = whole(&local, &connection.lookup("kv").await.unwrap());
    peer.freeze();
    let transfers = [
        connection.write(batch.clone()),
        connection.read(batch.clone()),
        connection.send(Blocks::new()),
    ];
    let lookup = connection.lookup("kv");
    let kill = async {
        path.stuck(&connection).await;
        drop(peer);
    };
    let (lookup, results, ()) = tokio::join!(lookup, join_all(transfers), kill);
    for error in results.into_iter().map(Result::unwrap_err).chain(lookup.err()) {
        assert!(error.is_retryable() && error.kind() != ErrorKind::TimedOut, "{error}");
    }
    fails(connection.write(batch).await, ErrorKind::Refused);
}

async fn heartbeats_keep_an_idle_peer_and_find_a_frozen_one(path: Path) {
    let patience = patience() / 2;
    let (engine, peer) =
        (path.engine_with(|config| config.peer_timeout = patience), Peer::start(path, KIB));
    let connection = engine.session(&peer.address).await.unwrap();
    let mut receive = connection.recv(Blocks::new());
    assert!(receive.wait_for(2 * patience).is_none());
    peer.freeze();
    assert!(fails(receive.await, ErrorKind::ConnectionLost).to_string().contains("silent"));
    lost(&engine).await;
}

async fn a_restarted_peer_is_a_new_peer(path: Path) {
    let (engine, mut peer) = (path.engine(), Peer::start(path, KIB));
    let (connection, local) =
        (engine.session(&peer.address).await.unwrap(), filled(&engine, &noise(1, KIB)));
    for _ in 0..5 {
        let (old, address) = (connection.lookup("kv").await.unwrap(), peer.address.clone());
        drop(peer);
        peer = Peer::start_at(path, KIB, &address);
        let found = try_join_all((0..8).map(|_| connection.lookup("kv"))).await.unwrap();
        assert!(found.iter().all(|new| new.engine() != old.engine()));
        local.copy_in(0, &noise(1, KIB)).unwrap();
        let error = fails(connection.write(whole(&local, &old)).await, ErrorKind::PeerRestarted);
        assert!(error.to_string().contains("restarted") && !error.is_retryable());
        connection.read(whole(&local, &found[0])).await.unwrap();
        assert_holds(&local, &noise(2, KIB));
    }
}

async fn the_revision_tells_when_a_lookup_may_be_stale(path: Path) {
    let pair = path.pair(KIB).await;
    let first = pair.connection.revision().await.unwrap();
    drop(pair.remote.grant(.., Access::Read).unwrap());
    let published = pair.remote.grant(.., Access::Read).unwrap().publish_unnamed().unwrap();
    assert_eq!(pair.connection.revision().await.unwrap(), first);
    published.revoke().await.unwrap();
    assert_ne!(pair.connection.revision().await.unwrap(), first);

    pair.target.close();
    let successor = path.engine();
    successor.listen(pair.listener.local_addr()).await.unwrap();
    assert_ne!(pair.connection.revision().await.unwrap(), first);
}

async fn closing_an_engine_ends_it_for_every_clone(path: Path) {
    let pair = path.pair(KIB).await;
    let (clone, receive) = (pair.initiator.clone(), pair.connection.recv(Blocks::new()));
    pair.initiator.close();
    fails(receive.result().unwrap(), ErrorKind::Closed);
    fails(clone.session(pair.listener.local_addr()).await, ErrorKind::Closed);
    assert!(clone.notifications().recv().await.is_none());
    clone.close();
    pair.local.deregister().await.unwrap();
    lost(&pair.target).await;
}

async fn a_cut_link_comes_back_by_itself(path: Path) {
    // By RDMA only a completion shows progress, and the guest is slow to reach the first.
    let (engine, len) =
        (path.engine_with(|config| config.peer_timeout = patience()), shrunk(8 * MIB, 16));
    let pair = path.proxied(engine, path.engine(), len).await;
    pair.proxy().hold(Flow::first_link());
    pair.proxy().hold_new_sockets();
    let error = fails(pair.connection.write(pair.all()).await, ErrorKind::ConnectionLost);
    let names_the_timeout = error.to_string().contains(&format!("for {:?}", patience()));
    assert!(error.is_retryable() && names_the_timeout, "{error}");
    pair.proxy().let_new_links_pass();
    pair.connection.write(pair.all()).await.unwrap();
    assert_holds(&pair.remote, &noise(1, len));
}

async fn a_pause_is_survived_after_the_peer_has_stopped_listening(path: Path) {
    let engine = path.engine_with(|config| config.timeout = 2 * patience());
    let pair = path.proxied(engine, path.engine(), MIB).await;
    pair.listener.stop().await;
    pair.proxy().hold(Flow::first_link());
    let (write, sockets) = (pair.connection.write(pair.all()), pair.proxy().sockets());
    until(|| pair.proxy().sockets() > sockets).await;
    pair.proxy().release();
    write.await.unwrap();
}

async fn silent_listeners_delay_no_live_peer(path: Path) {
    let pair = path.pair(8 * MIB).await;
    let silent: Vec<TcpListener> =
        (0..16).map(|_| TcpListener::bind("127.0.0.1:0").unwrap()).collect();
    let dials = silent
        .iter()
        .map(|listener| Box::pin(pair.initiator.session(listener.local_addr().unwrap())));
    let other = path.engine();
    tokio::select! {
        biased;
        (ended, ..) = futures::future::select_all(dials) => panic!("{ended:?}"),
        () = async {
            pair.connection.write(pair.all()).await.unwrap();
            pair.initiator.session(other.listen("127.0.0.1:0").await.unwrap().local_addr()).await.unwrap();
        } => {}
    }
    let hasty = path.engine_with(|config| config.connect_timeout = SHORT);
    fails(hasty.session(silent[0].local_addr().unwrap()).await, ErrorKind::TimedOut);
}

async fn the_connection_limit_is_named_and_recovers(path: Path) {
    let pair =
        Pair::new(path.engine(), path.engine_with(|config| config.max_connections = 1), KIB, false)
            .await;
    let (extra, address) = (path.engine(), pair.listener.local_addr());
    let error = fails(extra.session(address).await, ErrorKind::Refused);
    assert!(error.to_string().contains("TOWLINE_MAX_CONNECTIONS"), "{error}");
    pair.connection.write(pair.all()).await.unwrap();
    pair.connection.close().await;
    while let Err(error) = extra.session(address).await {
        assert_eq!(error.kind(), ErrorKind::Refused);
    }
}

fn lacks_closing(path: Path) -> Option<String> {
    (path.provider == "tcp").then(|| "this provider leaks a socket that is still connecting".into())
}

async fn peers_that_come_and_go_leave_nothing(path: Path) {
    let (target, visitor) = (path.engine(), path.engine());
    let address = target.listen("127.0.0.1:0").await.unwrap().local_addr();
    // A poller opens a descriptor when it first sleeps.
    visitor.session(address).await.unwrap().close().await;
    let [baseline, _] = descriptors_and_threads();
    for _ in 0..shrunk(1000, 50) {
        let mid_handshake = std::net::TcpStream::connect(address).unwrap();
        visitor.session(address).await.unwrap().close().await;
        drop(mid_handshake);
    }
    until(|| descriptors_and_threads()[0] <= baseline).await;
}

async fn an_engine_can_dial_itself(path: Path) {
    let engine = path.engine();
    let pair = Pair::new(engine.clone(), engine, MIB, false).await;
    pair.connection.write(pair.all()).await.unwrap();
    assert_holds(&pair.remote, &noise(1, MIB));
}
