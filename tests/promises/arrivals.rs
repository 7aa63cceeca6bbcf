//! Promise 4, for a receiver that awaits one request.

use std::cell::Cell;

use futures::FutureExt;
use towline::*;

use crate::support::*;

crate::scenarios![
    each_request_gets_its_own_arrival_or_failure,
    only_the_awaited_peers_loss_ends_an_arrival on Host,
    a_dropped_arrival_loses_nothing on Once,
    unclaimed_notifications_never_block_their_sender on Once,
    a_dead_engines_notification_is_not_its_successors on Once,
    the_loss_of_the_peers_other_connection_ends_an_arrival on Tcp,
    a_thread_local_may_drop_an_arrival on Once,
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

/// Nobody reads the stream, and more comes than the engine keeps.
async fn unclaimed_notifications_never_block_their_sender(path: Path) {
    let pair = path.pair(KIB).await;
    let payload = |request: u64| request.to_le_bytes().repeat(8 * KIB as usize);
    for request in 0..1100 {
        if request == 50 {
            drop(pair.target.arrival("the first claim"));
        }
        pair.connection.notify(payload(request)).timeout(patience()).await.unwrap();
    }
    pair.target.arrival(payload(1099)).await.unwrap();
    pair.target.arrival(payload(100)).await.unwrap();
    assert!(pair.target.arrival(payload(0)).now_or_never().is_none());
}

async fn a_dead_engines_notification_is_not_its_successors(path: Path) {
    let (receiver, first) = (path.engine(), path.engine());
    let listener = first.listen("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr();
    let session = receiver.session(address).await.unwrap();
    listener.accept().await.unwrap().notify("request 1").await.unwrap();
    first.close();
    fails(session.arrival("its loss").await, ErrorKind::ConnectionLost);

    let second = path.engine();
    let listener = second.listen(address).await.unwrap();
    session.probe().await.unwrap();
    let mut arrival = session.arrival("request 1");
    assert!((&mut arrival).now_or_never().is_none());
    listener.accept().await.unwrap().notify("request 1").await.unwrap();
    assert_eq!(arrival.await.unwrap().peer, second.id());
}

async fn the_loss_of_the_peers_other_connection_ends_an_arrival(path: Path) {
    let pair = path.pair(KIB).await;
    let listener = pair.initiator.listen("127.0.0.1:0").await.unwrap();
    let healthy =
        pair.target.connect(listener.local_addr(), ConnectOptions::default()).await.unwrap();
    let arrival = healthy.arrival("request");
    pair.connection.close().await;
    fails(arrival.await, ErrorKind::ConnectionLost);
    healthy.probe().await.unwrap();
}

async fn a_thread_local_may_drop_an_arrival(path: Path) {
    thread_local!(static KEPT: Cell<Option<Arrival>> = const { Cell::new(None) });
    let pair = path.pair(KIB).await;
    let engine = pair.target.clone();
    let keep = move || {
        // Touched first, it is destroyed after the engine's own thread-locals.
        KEPT.set(Some(engine.arrival("kept")));
        drop(engine.arrival("dropped"));
    };
    std::thread::spawn(keep).join().unwrap();
    pair.connection.notify("kept").await.unwrap();
    assert_eq!(arrived(&pair.target).await, b"kept");
}
