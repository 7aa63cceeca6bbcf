//! Stopping an engine gracefully, listing its connections, and telling a goodbye from a failure.

use futures::FutureExt;
use towline::*;

use crate::support::*;

crate::scenarios![
    a_shutdown_waits_for_what_either_end_has_started if lacks_proxy,
    connections_are_listed_until_they_end,
    a_goodbye_is_told_from_a_failure,
];

async fn a_shutdown_waits_for_what_either_end_has_started(path: Path) {
    let pair = path.proxied_pair(MIB).await;
    let (back, source) =
        (pair.listener.accept().await.unwrap(), filled(&pair.target, &noise(3, MIB)));
    let sink = filled(&pair.initiator, &noise(4, MIB));
    let grant = sink.grant(.., Access::Write).unwrap();
    pair.proxy().hold(Flow::lanes(Flow::Up).chain(Flow::lanes(Flow::Down)));
    let theirs = pair.connection.write(pair.all().notify("last"));
    pair.proxy().holding(1).await;
    let ours = back.write(whole(&source, &grant.descriptor()));

    let mut shutdown = Box::pin(pair.target.shutdown());
    let late = path.engine().session(pair.listener.local_addr()).await.unwrap_err();
    assert!(late.is_retryable(), "{late}");
    fails(back.notify("too late").await, ErrorKind::Closed);
    assert!(shutdown.as_mut().now_or_never().is_none());
    pair.proxy().release();
    tokio::try_join!(shutdown, theirs, ours).unwrap();
    assert_holds(&pair.remote, &noise(1, MIB));
    assert_holds(&sink, &noise(3, MIB));
    assert_eq!(arrived(&pair.target).await, b"last");
    fails(pair.target.listen("127.0.0.1:0").await, ErrorKind::Closed);
    pair.target.shutdown().await.unwrap();
}

async fn connections_are_listed_until_they_end(path: Path) {
    let pair = path.pair(KIB).await;
    let tagged = ConnectOptions::new().tag("second");
    let second = pair.initiator.connect(pair.listener.local_addr(), tagged).await.unwrap();
    assert_eq!(pair.initiator.connections(), [pair.connection.clone(), second.clone()]);
    let tags = || pair.target.connections().iter().map(Connection::tag).collect::<Vec<_>>();
    until(|| tags() == ["", "second"]).await;
    pair.connection.disconnect().await.unwrap();
    assert_eq!(pair.initiator.connections(), [second]);
    until(|| tags() == ["second"]).await;
}

async fn a_goodbye_is_told_from_a_failure(path: Path) {
    let engine = path.engine();
    let (listener, mut events) =
        (engine.listen("127.0.0.1:0").await.unwrap(), engine.peer_events());
    let mut said_goodbye = async || {
        let Some(Notification::PeerLost { goodbye, .. }) = engine.notifications().recv().await
        else {
            panic!("expected a loss")
        };
        loop {
            match events.recv().await.unwrap() {
                PeerEvent::Lost { goodbye: same, .. } => break assert_eq!(same, goodbye),
                PeerEvent::Disconnected { .. } => break assert!(goodbye),
                _ => {}
            }
        }
        goodbye
    };
    for way in 0..4 {
        let peer = path.engine();
        let connection = peer.session(listener.local_addr()).await.unwrap();
        connection.probe().await.unwrap();
        match way {
            0 => connection.disconnect().await.unwrap(),
            1 => connection.close().await,
            2 => peer.shutdown().await.unwrap(),
            _ => peer.close(),
        }
        assert!(said_goodbye().await, "way {way}");
    }
    let killed = Peer::start(path, KIB);
    engine.session(&killed.address).await.unwrap().probe().await.unwrap();
    drop(killed);
    assert!(!said_goodbye().await);
}
