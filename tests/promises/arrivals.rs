//! Promise 4, for a receiver that awaits one request.

use futures::FutureExt;
use towline::*;

use crate::support::*;

crate::scenarios![
    each_request_gets_its_own_arrival_or_failure,
    only_the_awaited_peers_loss_ends_an_arrival on Host,
    a_dropped_arrival_loses_nothing on Once,
    the_notifications_of_dropped_arrivals_never_block_their_sender on Once,
];

async fn each_request_gets_its_own_arrival_or_failure(path: Path) {
    let pair = path.pair(MIB).await;
    let (mut good, bad) = (pair.target.arrival("good"), pair.target.arrival("bad"));
    pair.connection.notify("early").await.unwrap();
    pair.connection.notify("for the stream").await.unwrap();
    let stale = pair.remote.grant(.., Access::Write).unwrap().descriptor();
    fails(
        pair.connection.write(whole(&pair.local, &stale).notify("bad")).await,
        ErrorKind::Revoked,
    );
    fails(bad.await, ErrorKind::Revoked);
    assert!((&mut good).now_or_never().is_none());

    let _write = pair.connection.write(pair.all().notify("good"));
    assert_eq!(good.await.unwrap().peer, pair.initiator.id());
    assert_holds(&pair.remote, &noise(1, MIB));
    pair.target.arrival("early").now_or_never().unwrap().unwrap();
    assert_eq!(arrived(&pair.target).await, b"for the stream");
    assert!(pair.target.notifications().try_recv().is_none());

    let never = pair.target.arrival("never");
    pair.target.close();
    fails(never.await, ErrorKind::Closed);
}

async fn only_the_awaited_peers_loss_ends_an_arrival(path: Path) {
    let pair = path.pair(KIB).await;
    let back = pair.listener.accept().await.unwrap();
    let (mut from_anyone, mut from_peer) = (pair.target.arrival("1"), back.arrival("2"));
    let stranger = path.engine();
    stranger.session(pair.listener.local_addr()).await.unwrap().notify("2").await.unwrap();
    drop(stranger);
    assert_eq!(arrived(&pair.target).await, b"2");
    lost(&pair.target).await;
    assert!(
        (&mut from_anyone).now_or_never().is_none() && (&mut from_peer).now_or_never().is_none()
    );

    pair.connection.notify("last words").await.unwrap();
    pair.initiator.close();
    assert!(fails(from_peer.await, ErrorKind::ConnectionLost).is_retryable());
    back.arrival("last words").await.unwrap();
    fails(back.arrival("too late").await, ErrorKind::ConnectionLost);
    assert!(from_anyone.now_or_never().is_none());
}

async fn a_dropped_arrival_loses_nothing(path: Path) {
    let pair = path.pair(KIB).await;
    drop(pair.target.arrival("after the drop"));
    let unread = pair.target.arrival("before the drop");
    for payload in ["after the drop", "before the drop", "last"] {
        pair.connection.notify(payload).await.unwrap();
    }
    pair.target.arrival("last").await.unwrap();
    drop(unread);
    pair.target.arrival("before the drop").now_or_never().unwrap().unwrap();
    assert_eq!(arrived(&pair.target).await, b"after the drop");
}

/// Nobody reads the stream, and three times the connection's credit comes too late.
async fn the_notifications_of_dropped_arrivals_never_block_their_sender(path: Path) {
    let pair = path.pair(KIB).await;
    for request in 0..200 {
        drop(pair.target.arrival(noise(request, 64 * KIB)));
        pair.connection.notify(noise(request, 64 * KIB)).timeout(patience()).await.unwrap();
    }
    pair.target.arrival(noise(199, 64 * KIB)).await.unwrap();
    let notifications = pair.target.notifications();
    assert!(std::iter::from_fn(|| notifications.try_recv()).count() < 64);
}
