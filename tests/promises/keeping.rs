//! Keeping a connection: probes, events, socket options, and lanes that are lost.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use futures::future::try_join_all;
use towline::*;

use crate::support::*;

crate::scenarios![
    a_probe_tells_a_frozen_peer_from_a_live_one,
    events_tell_of_connections_losses_and_restarts,
    every_socket_gets_the_options on Tcp,
    lanes_cut_in_the_middle_of_transfers_are_replaced on Lanes,
    a_stuck_lane_is_replaced_and_cannot_land_late on Lanes,
    a_lane_that_only_the_listener_misses_is_replaced on Lanes,
    a_lane_that_cannot_be_replaced_ends_the_link on Tcp,
    a_slice_that_kills_every_lane_ends on Lanes,
];

async fn a_probe_tells_a_frozen_peer_from_a_live_one(path: Path) {
    let (engine, peer) =
        (path.engine_with(|config| config.timeout = patience() / 2), Peer::start(path, KIB));
    let connection = engine.session(&peer.address).await.unwrap();
    assert!(!connection.probe().await.unwrap().is_zero());
    peer.freeze();
    fails(connection.probe().await, ErrorKind::TimedOut);
    peer.thaw();
    connection.probe().await.unwrap();
}

async fn events_tell_of_connections_losses_and_restarts(path: Path) {
    let (engine, first) = (path.engine(), Peer::start(path, KIB));
    let ([mut events, mut twin], at) =
        ([(); 2].map(|()| engine.peer_events()), first.address.clone());
    let connection = engine.session(&at).await.unwrap();
    let old = connection.peer_id().unwrap();
    assert!(
        matches!(events.recv().await, Some(PeerEvent::Connected { peer, address, .. }) if peer == old && *address == at)
    );
    drop(first);
    assert!(
        matches!(events.recv().await, Some(PeerEvent::Lost { peer, error, .. }) if peer == old && error.is_retryable())
    );
    let _second = Peer::start_at(path, KIB, &at);
    connection.probe().await.unwrap();
    let new = connection.peer_id().unwrap();
    assert!(
        matches!(events.recv().await, Some(PeerEvent::Restarted { peer, previous, .. }) if (peer, previous) == (new, old))
    );
    assert!(matches!(events.recv().await, Some(PeerEvent::Connected { peer, .. }) if peer == new));
    drop(engine);
    assert_eq!(futures::StreamExt::count(&mut twin).await, 5);
}

#[allow(unsafe_code)]
async fn every_socket_gets_the_options(path: Path) {
    let engine = path.engine_with(|config| {
        (config.tcp_no_delay, config.tcp_syn_count, config.tcp_congestion) =
            (false, Some(3), Some("reno".into()));
        (config.tcp_send_buffer, config.tcp_receive_buffer) = (Some(32 * KIB), Some(48 * KIB));
        (config.tcp_keepalive_count, config.tcp_user_timeout) = (7, Some(LONG));
    });
    let pair = Pair::new(engine.clone(), engine, MIB, false).await;
    pair.connection.write(pair.all()).await.unwrap();
    let descriptors: Vec<i32> = std::fs::read_dir("/proc/self/fd")
        .unwrap()
        .map(|fd| fd.unwrap().file_name().to_str().unwrap().parse().unwrap())
        .collect();
    // SAFETY: the engine keeps its sockets open, and calls on a descriptor that has gone only fail.
    let descriptors = descriptors.into_iter().map(|fd| unsafe { BorrowedFd::borrow_raw(fd) });
    let mut seen = 0;
    for fd in descriptors {
        let socket = socket2::SockRef::from(&fd);
        if !socket.peer_addr().is_ok_and(|peer| peer.is_ipv4()) {
            continue;
        }
        let (mut syn_count, mut len) = (0, 4);
        // SAFETY: it writes one integer.
        unsafe {
            libc::getsockopt(
                fd.as_raw_fd(),
                libc::IPPROTO_TCP,
                libc::TCP_SYNCNT,
                (&raw mut syn_count).cast(),
                &raw mut len,
            )
        };
        // The kernel doubles buffer sizes, for its own bookkeeping.
        assert_eq!(
            (socket.send_buffer_size().unwrap(), socket.recv_buffer_size().unwrap()),
            (64 << 10, 96 << 10)
        );
        assert_eq!(
            (socket.tcp_nodelay().unwrap(), syn_count, socket.tcp_user_timeout().unwrap()),
            (false, 3, Some(LONG))
        );
        let keepalive = (
            socket.tcp_keepalive_time().unwrap(),
            socket.tcp_keepalive_interval().unwrap(),
            socket.tcp_keepalive_retries().unwrap(),
        );
        assert_eq!(keepalive, (Duration::from_secs(10), Duration::from_secs(2), 7));
        assert!(
            socket.keepalive().unwrap() && socket.tcp_congestion().unwrap().starts_with(b"reno")
        );
        seen += 1;
    }
    assert_eq!(seen, 2 * (1 + LANES));
}

async fn lanes_cut_in_the_middle_of_transfers_are_replaced(path: Path) {
    let (len, mut seed) = (2 * MIB, 10);
    let pair = path.proxied_pair(4 * len).await;
    let (back, grant) =
        (pair.listener.accept().await.unwrap(), pair.local.grant(.., Access::Write).unwrap());
    let mut events = pair.initiator.peer_events();
    for block in [256, 64 * KIB, len] {
        seed += 2;
        let [ours, theirs] = [seed, seed + 1].map(|seed| noise(seed, 4 * len));
        pair.local.copy_in(0, &ours).and(pair.remote.copy_in(0, &theirs)).unwrap();
        let part = |local, remote: &Descriptor, index: u64| {
            let mut batch = Batch::new();
            (0..len / block)
                .rev()
                .map(|at| index * len + at * block)
                .for_each(|at| batch.push(local, at, remote, at, block));
            batch
        };
        let lanes = pair.proxy().sockets() - LANES..pair.proxy().sockets();
        pair.proxy()
            .allow(lanes.clone().flat_map(|lane| [Flow::Up(lane), Flow::Down(lane)]), 300 * KIB);
        let transfers = [
            pair.connection.write(part(&pair.local, &pair.descriptor, 0)),
            pair.connection.send(Blocks::single(&pair.local, len, len)),
            back.recv(Blocks::single(&pair.remote, len, len)),
            pair.connection.read(part(&pair.local, &pair.descriptor, 2)),
            back.write(part(&pair.remote, &grant.descriptor(), 3)),
        ];
        pair.proxy().holding(MIB).await;
        pair.proxy().cut(lanes.clone());
        try_join_all(transfers).await.unwrap();
        let expected = [&ours[..2 * len as usize], &theirs[2 * len as usize..]].concat();
        assert_holds(&pair.local, &expected);
        assert_holds(&pair.remote, &expected);
        until(|| pair.proxy().sockets() == lanes.end + LANES).await;
        try_join_all((0..20).map(|_| pair.connection.read(pair.all()))).await.unwrap();
    }
    assert!(futures::FutureExt::now_or_never(events.recv()).is_none());
}

async fn a_stuck_lane_is_replaced_and_cannot_land_late(path: Path) {
    let engine = path.engine_with(|config| config.timeout = patience());
    let pair = Pair::new(engine, path.engine(), 8 * MIB, true).await;
    pair.proxy().hold(Flow::lanes(Flow::Up));
    pair.connection.write(pair.all()).await.unwrap();
    assert_holds(&pair.remote, &noise(1, 8 * MIB));
    pair.remote.copy_in(0, &noise(3, 8 * MIB)).unwrap();
    pair.proxy().release();
    pair.proxy().drained().await;
    pair.connection.read(pair.all()).await.unwrap();
    assert_holds(&pair.remote, &noise(3, 8 * MIB));
}

/// Only the listener has anything to send, and the dialler hears nothing of the lanes' ends.
async fn a_lane_that_only_the_listener_misses_is_replaced(path: Path) {
    let target = path.engine_with(|config| config.timeout = patience());
    let pair = Pair::new(path.engine(), target, MIB, true).await;
    let (back, grant) =
        (pair.listener.accept().await.unwrap(), pair.local.grant(.., Access::Write).unwrap());
    pair.proxy().hold(Flow::lanes(Flow::Down));
    back.write(whole(&pair.remote, &grant.descriptor())).await.unwrap();
    assert_holds(&pair.local, &noise(2, MIB));
}

async fn a_lane_that_cannot_be_replaced_ends_the_link(path: Path) {
    let pair = path.proxied_pair(8 * MIB).await;
    pair.listener.stop().await;
    pair.proxy().hold(Flow::lanes(Flow::Up));
    let write = pair.connection.write(pair.all());
    pair.proxy().holding(MIB).await;
    pair.proxy().cut(1..=LANES);
    assert!(
        fails(write.await, ErrorKind::ConnectionLost)
            .to_string()
            .contains("no new one can be made")
    );
}

/// Bytes keep arriving, so no timeout would end it.
async fn a_slice_that_kills_every_lane_ends(path: Path) {
    let pair = path.proxied_pair(MIB).await;
    pair.proxy().cut_each_after(100 * KIB);
    assert!(
        fails(pair.connection.read(pair.all()).await, ErrorKind::ConnectionLost)
            .to_string()
            .contains("every one")
    );
}
