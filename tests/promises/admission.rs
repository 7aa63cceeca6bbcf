//! Who gets in: the allow-list, the secret, and limits on strangers.

use std::io::{Read, Write};
use std::net::TcpStream;

use hmac::{Hmac, KeyInit, Mac};
use rmpv::Value;
use towline::*;

use crate::support::raw::{self, PREAMBLE, expect, message};
use crate::support::*;

crate::scenarios![
    the_allow_list_checks_address_tag_and_count,
    a_peers_own_dead_link_does_not_lock_it_out on Tcp,
    both_ends_must_prove_the_secret,
    the_secret_may_be_in_a_file_and_reaches_no_log on Tcp,
    a_recorded_handshake_cannot_be_replayed on Tcp,
    a_lane_needs_the_secret_as_well_as_the_token on Tcp,
    a_listener_without_the_secret_is_found_out on Tcp,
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
    assert!(
        fails(dial("").await, ErrorKind::Unauthorized)
            .to_string()
            .contains("127.0.0.1 is not on the allow-list")
    );
    // It is turned away before it is even challenged.
    let said = raw::read_until_closed(&mut TcpStream::connect(address).unwrap());
    assert!(!String::from_utf8_lossy(&said).contains("Challenge"));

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

fn with_secret(path: Path, secret: Option<&str>) -> Engine {
    path.engine_with(|config| config.secret = secret.map(Secret::new))
}

async fn both_ends_must_prove_the_secret(path: Path) {
    let pair =
        Pair::new(with_secret(path, Some("one")), with_secret(path, Some("one")), MIB, false).await;
    pair.connection.write(pair.all()).await.unwrap();
    let open = with_secret(path, None);
    let [guarded, open] =
        [pair.listener.local_addr(), open.listen("127.0.0.1").await.unwrap().local_addr()];
    for (secret, address) in [(Some("two"), guarded), (None, guarded), (Some("one"), open)] {
        let error =
            fails(with_secret(path, secret).session(address).await, ErrorKind::Unauthorized);
        assert!(error.to_string().contains("TOWLINE_SECRET") && !error.is_retryable(), "{error}");
    }
}

async fn the_secret_may_be_in_a_file_and_reaches_no_log(path: Path) {
    let (log, mut file) =
        (Log::capture(tracing::Level::TRACE), tempfile::NamedTempFile::new().unwrap());
    let from_file = |file: &std::path::Path| {
        let mut config = path.config();
        config.secret_file = Some(file.into());
        Engine::new(config)
    };
    for bad in [file.path(), "/dev/zero".as_ref(), "/nonexistent".as_ref()] {
        assert!(
            fails(from_file(bad), ErrorKind::InvalidInput)
                .to_string()
                .contains("TOWLINE_SECRET_FILE")
        );
    }
    file.write_all(b"Open Sesame\r\n").unwrap();
    let pair = Pair::new(
        from_file(file.path()).unwrap(),
        with_secret(path, Some("Open Sesame")),
        KIB,
        true,
    )
    .await;
    fails(
        with_secret(path, Some("Sesame")).session(pair.listener.local_addr()).await,
        ErrorKind::Unauthorized,
    );
    let on_the_wire =
        Flow::first_link().flat_map(|flow| pair.proxy().opening(flow)).collect::<Vec<u8>>();
    let all = format!("{} {:?} {}", log.text(), pair.target, String::from_utf8_lossy(&on_the_wire));
    assert!(all.contains("handshake failed") && all.contains("Welcome") && !all.contains("Sesame"));
}

async fn a_recorded_handshake_cannot_be_replayed(path: Path) {
    let pair =
        Pair::new(with_secret(path, Some("one")), with_secret(path, Some("one")), KIB, true).await;
    for socket in [0, 1] {
        let mut replay = TcpStream::connect(pair.listener.local_addr()).unwrap();
        let recorded = pair.proxy().opening(Flow::Up(socket));
        let len = 12 + u32::from_le_bytes(recorded[8..12].try_into().unwrap()) as usize;
        replay.write_all(&recorded[..len]).unwrap();
        raw::read_bytes(&mut replay, 8);
        assert_eq!(expect(&mut replay, "Refused")["fault"]["code"], 23.into());
    }
    pair.connection.write(pair.all()).await.unwrap();
    assert_eq!(pair.proxy().sockets(), 1 + LANES);
}

/// As `docs/protocol.md` describes it.
fn proof(secret: &str, role: &str, facts: [&[u8]; 5]) -> Value {
    let mut mac = Hmac::<sha2::Sha256>::new_from_slice(secret.as_bytes()).unwrap();
    mac.update(&[role.as_bytes(), &[0], &facts.concat()].concat());
    mac.finalize().into_bytes().to_vec().into()
}

async fn a_lane_needs_the_secret_as_well_as_the_token(path: Path) {
    let target = with_secret(path, Some("one"));
    let address = target.listen("127.0.0.1").await.unwrap().local_addr();
    let (mut control, challenge) = raw::knock(address);
    let bytes = |value: &Value| value.as_slice().unwrap().to_vec();
    let (engine, nonce) = (bytes(&challenge["engine"]), [7; 16]);
    let facts: [&[u8]; 5] =
        [&bytes(&challenge["nonce"]), &engine, &nonce, &raw::MOCK_ID, &5u128.to_be_bytes()];
    let hello = raw::hello(
        raw::capabilities("tcp", &raw::one_lane()),
        5,
        &nonce,
        proof("one", "towline hello", facts),
    );
    control.write_all(&[PREAMBLE, &hello].concat()).unwrap();
    let welcome = expect(&mut control, "Welcome");
    control.write_all(&raw::chosen("tcp")).unwrap();
    assert_eq!(welcome["proof"], proof("one", "towline welcome", facts));

    for (secret, role, answer) in [
        ("two", "towline join", "Refused"),
        ("one", "towline joined", "Refused"),
        ("one", "towline join", "Joined"),
    ] {
        let (mut lane, challenge) = raw::knock(address);
        let facts: [&[u8]; 5] =
            [&bytes(&challenge["nonce"]), &engine, &nonce, &bytes(&welcome["token"]), &[0; 16]];
        let join = [
            ("token", welcome["token"].clone()),
            ("lane", 0.into()),
            ("generation", 0.into()),
            ("nonce", nonce[..].into()),
            ("proof", proof(secret, role, facts)),
        ];
        lane.write_all(&[PREAMBLE, &message("Join", join)].concat()).unwrap();
        expect(&mut lane, answer);
    }
    expect(&mut control, "Ready");
}

/// It returns the dialler's own proof, which is all that it could have.
async fn a_listener_without_the_secret_is_found_out(path: Path) {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let impostor = std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        let challenge = message(
            "Challenge",
            [
                ("engine", raw::MOCK_ID[..].into()),
                ("nonce", [1u8; 16][..].into()),
                ("screened", false.into()),
            ],
        );
        stream.write_all(&[PREAMBLE, &challenge].concat()).unwrap();
        raw::read_bytes(&mut stream, 8);
        let proof = expect(&mut stream, "Hello")["proof"].clone();
        stream
            .write_all(&message(
                "Welcome",
                [
                    ("capabilities", raw::capabilities("tcp", &raw::one_lane())),
                    ("data", Vec::<u8>::new().into()),
                    ("token", [2u8; 16][..].into()),
                    ("proof", proof),
                ],
            ))
            .unwrap();
    });
    fails(with_secret(path, Some("one")).session(address).await, ErrorKind::Unauthorized);
    impostor.join().unwrap();
}

async fn half_open_sockets_are_capped_and_flood_no_log(path: Path) {
    let (log, target) =
        (Log::capture(tracing::Level::INFO), path.engine_with(|config| config.max_handshakes = 4));
    let address = target.listen("127.0.0.1").await.unwrap().local_addr();
    let (quiet, mut silent) = (log.text(), Vec::from([(); 4].map(|()| raw::knock(address).0)));
    let mut fifth = TcpStream::connect(address).unwrap();
    fifth.set_read_timeout(Some(SHORT)).unwrap();
    assert!(fifth.read(&mut [0]).is_err());
    silent.pop();
    fifth.set_read_timeout(None).unwrap();
    assert_eq!(raw::read_bytes(&mut fifth, 8), PREAMBLE);
    drop(fifth);
    for _ in 0..100 {
        raw::knock(address).0.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    }
    assert_eq!(log.text(), quiet);
    // With every place taken by silence, one must give way long before its timeout.
    silent.push(raw::knock(address).0);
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
        ("proof", 0xc6),
    ] {
        let inner = if field == "transports" { b"\x81\xaccapabilities".as_slice() } else { b"" };
        let body = [
            b"\x81\xa5Hello",
            inner,
            &[0x81, 0xa0 + field.len() as u8],
            field.as_bytes(),
            &[marker, 0xff, 0xff, 0xff, 0xff],
        ]
        .concat();
        let (mut stream, _) = raw::knock(address);
        stream.write_all(&[PREAMBLE, &(body.len() as u32).to_le_bytes(), &body].concat()).unwrap();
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
