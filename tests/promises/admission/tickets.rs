//! Tickets: they need no secret, admit one way, and die with their listener.

use std::io::Write;
use std::net::TcpListener;

use towline::*;

use crate::support::tls::Socket;
use crate::support::*;

crate::scenarios![
    a_ticket_needs_no_secret_and_admits_one_way,
    a_ticket_dies_with_its_listener on Once,
    a_ticket_can_be_made_to_need_the_secret_too on Once,
    a_ticket_is_never_proved_to_another_engine on Once,
    a_tickets_link_is_shared_by_no_session on Once,
    a_ticket_holder_cannot_pose_as_a_peer_that_we_dial on Once,
    a_ticket_reaches_no_log_error_or_debug_output on Once,
];

fn stranger(path: Path) -> Engine {
    path.engine_with(|config| config.secret = Some(Secret::new("the secret of another cluster")))
}

async fn a_ticket_needs_no_secret_and_admits_one_way(path: Path) {
    let (pair, guest) = (path.pair(MIB).await, stranger(path));
    pair.listener.accept().await.unwrap();
    let own = filled(&guest, &noise(3, MIB));
    let published = own.grant(.., Access::Read).unwrap().publish("weights").unwrap();
    let (folder, own_listener) =
        (tempfile::tempdir().unwrap(), guest.listen("127.0.0.1").await.unwrap());
    let _pools = PoolServer::start(&guest, &own_listener, folder.path()).unwrap();

    let ticket = pair.listener.ticket().unwrap();
    let connection = guest.session(&ticket).await.unwrap();
    connection.write(whole(&own, &connection.lookup("kv").await.unwrap())).await.unwrap();
    assert_holds(&pair.remote, &noise(3, MIB));
    assert_eq!(connection.peer_address(), pair.listener.local_addr().to_string());
    fails(guest.session(pair.listener.local_addr()).await, ErrorKind::Unauthorized);

    let (back, descriptor) = (pair.listener.accept().await.unwrap(), published.descriptor());
    fails(back.lookup("weights").await, ErrorKind::Unauthorized);
    fails(
        back.lookup_address(descriptor.address(), 1, Access::Read).await,
        ErrorKind::Unauthorized,
    );
    fails(back.published().await, ErrorKind::Unauthorized);
    fails(Pools::connect(&pair.target, own_listener.local_addr()).await, ErrorKind::Unauthorized);
    // What the guest hands over itself still works.
    back.read(whole(&pair.remote, &descriptor)).await.unwrap();

    Pools::connect(&pair.target, own_listener.ticket().unwrap())
        .await
        .unwrap()
        .list()
        .await
        .unwrap();
    pair.target.set_allow_list(Some(Vec::new())).unwrap();
    fails(guest.connect(&ticket, ConnectOptions::new()).await, ErrorKind::Unauthorized);
}

async fn a_ticket_can_be_made_to_need_the_secret_too(path: Path) {
    let engine = |secret: &str, needs| {
        path.engine_with(|config| {
            (config.secret, config.ticket_needs_secret) = (Some(Secret::new(secret)), needs)
        })
    };
    let target = engine(SECRET, true);
    let ticket = target.listen("127.0.0.1").await.unwrap().ticket().unwrap();
    engine(SECRET, true).session(&ticket).await.unwrap();
    for (secret, needs) in [("the secret of another cluster", true), (SECRET, false)] {
        let guest = engine(secret, needs);
        let connection = guest.connect(&ticket, ConnectOptions::new().lazy()).await.unwrap();
        assert_eq!(connection.peer_id(), None);
        fails(connection.probe().await, ErrorKind::Unauthorized);
    }
}

async fn a_ticket_dies_with_its_listener(path: Path) {
    // It must die even for a holder who has the secret too.
    let (engine, target) = (path.engine(), path.engine());
    let listener = target.listen("127.0.0.1").await.unwrap();
    let (address, ticket) = (listener.local_addr(), listener.ticket().unwrap());
    let dial = || engine.connect(&ticket, ConnectOptions::new());
    let live = dial().await.unwrap();
    listener.stop().await;
    fails(dial().await, ErrorKind::Refused);
    let log = Log::capture(tracing::Level::WARN);
    for (count, successor) in [(1, target.clone()), (2, path.engine())] {
        let listener = successor.listen(address).await.unwrap();
        let error = fails(dial().await, ErrorKind::Unauthorized);
        assert!(error.to_string().contains("dies with"), "{error}");
        until(|| log.text().matches("dies with").count() == count).await;
        listener.stop().await;
    }
    live.probe().await.unwrap();
}

async fn a_ticket_is_never_proved_to_another_engine(path: Path) {
    let (guest, target) = (stranger(path), path.engine());
    let listener = target.listen("127.0.0.1").await.unwrap();
    let (ticket, proxy) = (listener.ticket().unwrap(), Proxy::to(listener.local_addr()).await);
    guest.session(format!("{ticket}@{}", proxy.address)).await.unwrap();
    assert_eq!(proxy.sockets(), 1 + LANES);

    let impostor = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = impostor.local_addr().unwrap();
    let heard = std::thread::spawn(move || raw::read_until_closed(&mut Socket::accept(&impostor)));
    fails(guest.session(format!("{ticket}@{address}")).await, ErrorKind::Unauthorized);
    let heard = raw::expect(&mut &heard.join().unwrap()[8..], "Authenticate");
    assert_eq!(heard["proofs"], rmpv::Value::Array(Vec::new()));
}

/// The order of the two engines' ids decides who offers to share, so both orders are tried.
async fn a_tickets_link_is_shared_by_no_session(path: Path) {
    let engines = [path.engine(), path.engine()];
    for (guest, host) in [(&engines[0], &engines[1]), (&engines[1], &engines[0])] {
        let _grant =
            guest.alloc(1).unwrap().grant(.., Access::Read).unwrap().publish("kv").unwrap();
        let listeners =
            tokio::try_join!(host.listen("127.0.0.1"), guest.listen("127.0.0.1")).unwrap();
        let there = guest.session(listeners.0.ticket().unwrap()).await.unwrap();
        let back = host.session(listeners.1.local_addr()).await.unwrap();
        back.lookup("kv").await.unwrap();
        back.disconnect().await.unwrap();
        there.probe().await.unwrap();
    }
}

async fn a_ticket_holder_cannot_pose_as_a_peer_that_we_dial(path: Path) {
    let mut engines = [path.engine(), path.engine()];
    engines.sort_by_key(Engine::id);
    let [host, peer] = engines;
    let listeners = tokio::try_join!(host.listen("127.0.0.1"), peer.listen("127.0.0.1")).unwrap();
    let word = listeners.0.ticket().unwrap().to_string().to_uppercase();
    let bytes =
        data_encoding::BASE32_NOPAD.decode(&word.as_bytes()["towlineticket".len()..]).unwrap();

    let mut control = Socket::connect(listeners.0.local_addr());
    let proofs = vec![tls::proof(&bytes[1..17], "towline dialler", &control.binding, &[]).into()];
    let fields = [("credential", "Ticket".into()), ("proofs", rmpv::Value::Array(proofs))];
    raw::open(&mut control, &raw::message("Authenticate", fields), "Authenticated");
    let mut hello = raw::hello(raw::capabilities("tcp", &raw::one_lane()), "Any");
    let at = hello.windows(16).position(|window| window == raw::MOCK_ID).unwrap();
    hello[at..][..16]
        .copy_from_slice(&u128::from_str_radix(&peer.id().to_string(), 16).unwrap().to_be_bytes());
    control.write_all(&hello).unwrap();
    raw::expect(&mut control, "Welcome");

    let session = tokio::time::timeout(LONG / 2, host.session(listeners.1.local_addr())).await;
    session
        .expect("it waits to share the holder's link")
        .unwrap()
        .notify("for the peer")
        .await
        .unwrap();
    assert_eq!(arrived(&peer).await, b"for the peer");
}

async fn a_ticket_reaches_no_log_error_or_debug_output(path: Path) {
    let (log, guest, target) = (Log::capture(tracing::Level::TRACE), stranger(path), path.engine());
    let (listener, mut events) = (target.listen("127.0.0.1").await.unwrap(), guest.peer_events());
    let ticket = listener.ticket().unwrap();
    let (word, connection) = (ticket.to_string(), guest.session(&ticket).await.unwrap());
    let mut errors = vec![
        connection.lookup(&word).await.unwrap_err(),
        guest.listen(&word).await.unwrap_err(),
        guest.session(format!("tcp://{word}")).await.unwrap_err(),
        guest.session(format!("{word}:7400")).await.unwrap_err(),
        guest.session(&word[5..]).await.unwrap_err(),
        Config::default().set("timeout", &word).unwrap_err(),
    ];
    target.close();
    errors.push(connection.probe().await.unwrap_err());
    let event = events.recv().await;
    let all = format!("{} {errors:?} {ticket:?} {listener:?} {connection:?} {event:?}", log.text());
    assert!(all.contains("dial failed") && !all.contains(&word[15..39]), "{all}");
}
