//! Promise 4: a notification never overtakes its data, and never hides a failure.

use futures::StreamExt;
use towline::*;

use crate::support::*;

crate::scenarios![
    a_delayed_lane_delays_the_notification if lacks_proxy,
    the_receiver_learns_of_every_kind_of_failure if lacks_proxy,
    the_two_ends_agree_when_cancel_races_completion,
    payloads_up_to_the_limit_arrive_whole_and_in_order,
    an_unread_flood_is_bounded_and_loses_nothing,
    a_lost_peer_is_reported,
];

async fn a_delayed_lane_delays_the_notification(path: Path) {
    let pair = path.proxied_pair(8 * MIB).await;
    pair.proxy().hold([Flow::Up(3)]);
    let mut write = pair.connection.write(pair.all().notify("request 1"));
    pair.proxy().holding(256 * KIB).await;
    assert_pending(&mut write);
    assert!(pair.target.notifications().try_recv().is_none());
    pair.proxy().release();
    assert_eq!(arrived(&pair.target).await, b"request 1");
    assert_holds(&pair.remote, &noise(1, 8 * MIB));
    write.await.unwrap();
}

async fn the_receiver_learns_of_every_kind_of_failure(path: Path) {
    let pair = path.proxied_pair(2 * MIB).await;
    let expect = async |transfer: Transfer, payload: &[u8], kind| {
        fails(transfer.await, kind);
        pair.proxy().release();
        let (heard, error) = failed(&pair.target).await;
        assert_eq!((heard.as_slice(), error.kind()), (payload, kind));
    };
    let mut batch = pair.all();
    batch.push(&pair.local, 0, &pair.descriptor, 2 * MIB, 1);
    expect(pair.connection.write(batch.notify("bad range")), b"bad range", ErrorKind::OutOfBounds)
        .await;

    let (mut batch, revoked) =
        (pair.all(), pair.remote.grant(.., Access::ReadWrite).unwrap().descriptor());
    batch.push(&pair.local, 0, &revoked, 0, 1);
    expect(pair.connection.read(batch.notify("revoked")), b"revoked", ErrorKind::Revoked).await;

    pair.proxy().hold(Flow::lanes(Flow::Up));
    expect(
        pair.connection.write(pair.all().notify("late")).timeout(SHORT),
        b"late",
        ErrorKind::TimedOut,
    )
    .await;

    pair.connection.notify("nothing came between").await.unwrap();
    assert_eq!(arrived(&pair.target).await, b"nothing came between");
}

async fn the_two_ends_agree_when_cancel_races_completion(path: Path) {
    let (pair, mut random) = (path.pair(KIB).await, fastrand::Rng::with_seed(1));
    for round in 0..shrunk(1000, 5) as u32 {
        let write = pair.connection.write(pair.all().notify(round.to_le_bytes()));
        (0..random.usize(..1 << (round % 10))).for_each(|_| std::thread::yield_now());
        write.cancel();
        let heard = if write.await.is_ok() {
            arrived(&pair.target).await
        } else {
            failed(&pair.target).await.0
        };
        assert_eq!(heard, round.to_le_bytes());
    }
}

async fn payloads_up_to_the_limit_arrive_whole_and_in_order(path: Path) {
    let pair = path.pair(KIB).await;
    let payloads = [0, 1, 64 * KIB, 5000].map(|len| noise(len, len));
    futures::future::try_join_all(payloads.iter().map(|payload| pair.connection.notify(payload)))
        .await
        .unwrap();
    let over = noise(0, 64 * KIB + 1);
    assert!(
        fails(pair.connection.notify(&over).await, ErrorKind::LimitExceeded)
            .to_string()
            .contains("65537")
    );
    fails(pair.connection.write(pair.all().notify(&over)).await, ErrorKind::LimitExceeded);
    assert_holds(&pair.remote, &noise(2, KIB));

    let mut stream = pair.target.notifications();
    for sent in payloads {
        let Some(Notification::Arrived { peer, connection, payload, .. }) = stream.next().await
        else {
            panic!()
        };
        assert!(payload == sent && peer == pair.initiator.id());
        connection.notify("thanks").await.unwrap();
        assert_eq!(arrived(&pair.initiator).await, b"thanks");
    }
    assert!(stream.try_recv().is_none());
}

async fn an_unread_flood_is_bounded_and_loses_nothing(path: Path) {
    let pair = path.pair(KIB).await;
    let payload = |index: u64| noise(index, 64 * KIB);
    let mut flood: Vec<Transfer> =
        (0..200).map(|index| pair.connection.notify(payload(index))).collect();
    let fits = 63;
    futures::future::try_join_all(flood.drain(..fits)).await.unwrap();
    assert_pending(&mut flood[0]);
    // Last first, so that none slips through once the one before it has gone.
    for waiting in flood.into_iter().rev() {
        fails(waiting.deadline(std::time::Instant::now()).await, ErrorKind::TimedOut);
    }
    pair.connection.write(pair.all()).await.unwrap();

    let more: Vec<Transfer> =
        (1000..1200).map(|index| pair.connection.notify(payload(index))).collect();
    for index in (0..fits as u64).chain(1000..1200) {
        assert!(arrived(&pair.target).await == payload(index));
    }
    futures::future::try_join_all(more).await.unwrap();
}

async fn a_lost_peer_is_reported(path: Path) {
    let (engine, peer) = (path.engine(), Peer::start(path, KIB));
    let connection = engine.session(&peer.address).await.unwrap();
    let (id, address) = (connection.peer_id(), peer.address.clone());
    drop(peer);
    let (who, error) = lost(&engine).await;
    assert_eq!((Some(who), error.peer(), connection.peer_id()), (id, Some(address.as_str()), None));
}
