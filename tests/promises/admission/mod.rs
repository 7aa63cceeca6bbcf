//! Promise 11, who gets in: the allow-list, and limits on strangers. Each credential has a module.

pub mod key_file;
pub mod secrets;
pub mod tickets;

use std::io::{Read, Write};
use std::net::TcpStream;
use towline::*;

use crate::support::raw::{self, PREAMBLE, expect};
use crate::support::tls::Socket;
use crate::support::*;

crate::scenarios![
    the_allow_list_checks_address_tag_and_count,
    a_peers_own_dead_link_does_not_lock_it_out on Tcp,
    half_open_sockets_are_capped_and_flood_no_log on Tcp,
    running_out_of_descriptors_spares_existing_peers on Tcp,
    lengths_past_a_limit_are_refused_under_a_memory_cap on Tcp,
];

fn rules(list: &[&str]) -> Option<Vec<Allow>> {
    Some(list.iter().map(|rule| rule.parse().unwrap()).collect())
}

async fn the_allow_list_checks_address_tag_and_count(path: Path) {
    let (engine, target) =
        (path.engine(), path.engine_with(|config| config.allow = rules(&["10.0.0.0/8"])));
    let address = target.listen("127.0.0.1").await.unwrap().local_addr();
    let dial = |tag: &str| engine.connect(address, ConnectOptions::new().tag(tag));
    let log = Log::capture(tracing::Level::WARN);
    assert!(fails(dial("").await, ErrorKind::Unauthorized).to_string().contains("TOWLINE_ALLOW"));
    assert!(log.text().contains("127.0.0.1 is not on the allow-list"));
    // It gets TLS's alert `access_denied`, before it has said anything.
    let said = raw::read_until_closed(&mut TcpStream::connect(address).unwrap());
    assert_eq!(said, [21, 3, 3, 0, 2, 2, 49]);

    target
        .set_allow_list(rules(&["127.0.0.0/8 tag=decode max=1", "127.0.0.1 tag=prefill"]))
        .unwrap();
    fails(dial("other").await, ErrorKind::Unauthorized);
    let first = dial("decode").await.unwrap();
    assert!(fails(dial("decode").await, ErrorKind::Refused).to_string().contains("limit of 1"));
    let tagged = path.engine_with(|config| config.tag = "prefill".into());
    let session = tagged.session(address).await.unwrap();
    first.close().await;
    lost(&target).await;
    dial("decode").await.unwrap();

    target.set_allow_list(rules(&[])).unwrap();
    fails(dial("prefill").await, ErrorKind::Unauthorized);
    session.probe().await.unwrap();
    target.set_allow_list(None).unwrap();
    dial("other").await.unwrap();
}

async fn a_peers_own_dead_link_does_not_lock_it_out(path: Path) {
    let target = path.engine_with(|config| config.allow = rules(&["127.0.0.1 max=1"]));
    let pair = Pair::new(path.engine(), target, KIB, true).await;
    pair.proxy().hold(Flow::first_link());
    pair.connection.close().await;
    pair.initiator.session(pair.proxy().address).await.unwrap();
}

async fn half_open_sockets_are_capped_and_flood_no_log(path: Path) {
    let (log, target) =
        (Log::capture(tracing::Level::INFO), path.engine_with(|config| config.max_handshakes = 4));
    let address = target.listen("127.0.0.1").await.unwrap().local_addr();
    let (quiet, mut silent) = (log.text(), Vec::from([(); 4].map(|()| Socket::connect(address))));
    let mut fifth = TcpStream::connect(address).unwrap();
    fifth.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    fifth.set_read_timeout(Some(SHORT)).unwrap();
    assert!(
        fifth.read(&mut [0]).is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
    );
    silent.pop();
    fifth.set_read_timeout(None).unwrap();
    raw::read_until_closed(&mut fifth);
    for _ in 0..100 {
        Socket::connect(address).write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    }
    assert_eq!(log.text(), quiet);
    // With every place taken by silence, one must give way long before its timeout.
    silent.push(Socket::connect(address));
    path.engine_with(|config| config.connect_timeout = LONG / 2).session(address).await.unwrap();
}

async fn running_out_of_descriptors_spares_existing_peers(path: Path) {
    let (engine, peer) = (
        path.engine_with(|config| (config.connect_timeout, config.tcp_lanes) = (10 * SHORT, 1)),
        Peer::start(path, KIB),
    );
    let existing = engine.session(&peer.address).await.unwrap();
    peer.limit(rustix::process::Resource::Nofile, 64);
    let ticks = peer.cpu_ticks();
    let results = futures::future::join_all(
        (0..200).map(|_| engine.connect(&peer.address, ConnectOptions::new())),
    )
    .await;
    assert!(
        results
            .iter()
            .filter_map(|result| result.as_ref().err())
            .filter(|error| error.is_retryable())
            .count()
            > 180
    );
    // Spinning for those two seconds would take 200.
    assert!(in_guest() || peer.cpu_ticks() - ticks < 100);
    existing.lookup("kv").await.unwrap();
    futures::future::join_all(results.iter().flatten().map(Connection::close)).await;
    while engine.connect(&peer.address, ConnectOptions::new()).await.is_err() {}
}

async fn lengths_past_a_limit_are_refused_under_a_memory_cap(path: Path) {
    let peer = Peer::start(path, KIB);
    peer.limit(rustix::process::Resource::Data, 1 << 30);
    let address = peer.address.parse().unwrap();
    // MessagePack's longest array, map, string and bytes, where each of them is expected.
    for (field, marker) in [
        ("transports", 0xdd),
        ("capabilities", 0xdf),
        ("tag", 0xdb),
        ("data", 0xc6),
        ("proofs", 0xdd),
    ] {
        let inner = if field == "transports" { b"\x81\xaccapabilities".as_slice() } else { b"" };
        let (mut stream, start) = match field {
            "proofs" => (Socket::connect(address), [PREAMBLE, b"\x81\xacAuthenticate"]),
            _ => (raw::admitted(address).0, [b"".as_slice(), b"\x81\xa5Hello"]),
        };
        let body = [
            start[1],
            inner,
            &[0x81, 0xa0 + field.len() as u8],
            field.as_bytes(),
            &[marker, 0xff, 0xff, 0xff, 0xff],
        ]
        .concat();
        stream.write_all(&[start[0], &(body.len() as u32).to_le_bytes(), &body].concat()).unwrap();
        assert!(raw::read_until_closed(&mut stream).is_empty());
    }
    let mut mocks = [(); 3].map(|()| raw::Mock::connect(address));
    mocks[0].control.write_all(&u32::MAX.to_le_bytes()).unwrap();
    mocks[1].lane.write_all(&raw::header(raw::WRITE, 1, u32::MAX, 1, 0)).unwrap();
    mocks[2].lane.write_all(&raw::header(raw::READ, 1, 1, u32::MAX, 0)).unwrap();
    for mock in &mut mocks {
        assert_eq!(expect(&mut mock.control, "Close")["fault"]["code"], 20.into());
    }
    path.engine().session(address).await.unwrap().lookup("kv").await.unwrap();
}
