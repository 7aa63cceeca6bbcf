//! Services and restricted listeners: their connections reach nothing else of the engine.

use futures::FutureExt;
use towline::*;

use crate::support::*;

crate::scenarios![
    a_service_gets_only_its_own_connections on Once,
    a_restricted_listener_admits_only_its_ticket on Once,
];

/// Checks that the two ends can exchange a message and use a descriptor, and nothing more.
async fn assert_private(ends: [(&Engine, Connection); 2]) {
    let regions = ends.each_ref().map(|(engine, _)| filled(engine, &noise(1, KIB)));
    let grants =
        regions.each_ref().map(|it| it.grant(.., Access::Read).unwrap().publish("kv").unwrap());
    for (near, far) in [(0, 1), (1, 0)] {
        let connection = &ends[near].1;
        fails(connection.lookup("kv").await, ErrorKind::Unauthorized);
        fails(connection.published().await, ErrorKind::Unauthorized);
        connection.read(whole(&regions[near], &grants[far].descriptor())).await.unwrap();
        let received = ends[far].1.recv(Blocks::single(&regions[far], 0, KIB));
        connection.send(Blocks::single(&regions[near], 0, 5)).await.unwrap();
        assert_eq!(received.await.unwrap(), 5);
    }
    let mut events = ends.each_ref().map(|(engine, _)| engine.peer_events());
    assert!(ends[0].1.notify("request 1").await.is_err());
    for (_, connection) in &ends {
        connection.wait_for_state(|_| false).await;
    }
    assert!(events.iter_mut().all(|events| events.recv().now_or_never().is_none()));
    assert!(ends.iter().all(|(engine, _)| engine.notifications().try_recv().is_none()));
}

async fn a_service_gets_only_its_own_connections(path: Path) {
    let (host, guest) = (path.engine(), path.engine());
    let listener = host.listen("127.0.0.1:0").await.unwrap();
    let dial = || guest.connect(listener.local_addr(), ConnectOptions::new().service("layer"));
    fails(dial().await, ErrorKind::NotFound);
    let service = host.service("layer").unwrap();
    fails(host.service("layer"), ErrorKind::AlreadyExists);

    let (_plain, dialled) =
        (guest.session(listener.local_addr()).await.unwrap(), dial().await.unwrap());
    let (accepted, _) = (service.accept().await.unwrap(), listener.accept().await.unwrap());
    assert!(
        service.accept().now_or_never().is_none() && listener.accept().now_or_never().is_none()
    );
    assert_private([(&guest, dialled), (&host, accepted)]).await;

    drop(service);
    fails(dial().await, ErrorKind::NotFound);
    let service = host.service("layer").unwrap();
    host.close();
    fails(service.accept().await, ErrorKind::Closed);
}

async fn a_restricted_listener_admits_only_its_ticket(path: Path) {
    let (host, guest) = (path.engine(), path.engine());
    let (listener, service) =
        (host.listen_restricted("127.0.0.1:0").await.unwrap(), host.service("layer").unwrap());
    fails(guest.session(listener.local_addr()).await, ErrorKind::Unauthorized);
    let (ticket, other) = (listener.ticket().unwrap(), host.listen("127.0.0.1:0").await.unwrap());
    fails(guest.session(format!("{ticket}@{}", other.local_addr())).await, ErrorKind::Unauthorized);
    fails(
        guest.session(format!("{}@{}", other.ticket().unwrap(), listener.local_addr())).await,
        ErrorKind::Unauthorized,
    );
    let dialled = guest.connect(&ticket, ConnectOptions::new().service("layer")).await.unwrap();
    assert_private([(&guest, dialled), (&host, listener.accept().await.unwrap())]).await;
    assert!(service.accept().now_or_never().is_none());
    fails(guest.session(&ticket).await.unwrap().published().await, ErrorKind::Unauthorized);
}
