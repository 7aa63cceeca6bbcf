//! Promise 8: the target checks everything, and nothing that a peer sends can cause a panic.

use std::io::Write;
use std::net::{TcpListener, TcpStream};

use rmpv::Value;
use towline::*;

use crate::support::raw::{self, *};
use crate::support::tls::Socket;
use crate::support::*;

crate::scenarios![
    bad_requests_are_refused_and_the_next_one_works on Tcp,
    a_broken_peer_is_cut_off_alone on Tcp,
    mutated_frames_never_reach_outside_the_grant on Tcp,
    a_lying_target_fails_the_transfer on Tcp,
    strangers_at_the_listener_are_closed,
    dialling_a_stranger_says_what_it_found,
    a_dialler_of_another_version_is_told_ours on Once,
    a_dialler_that_is_slow_to_speak_still_connects on Once,
    a_peers_text_stays_text,
];

const REVOKED: u8 = 1;
const OUT_OF_BOUNDS: u8 = 2;
const ACCESS_DENIED: u8 = 3;

async fn bad_requests_are_refused_and_the_next_one_works(path: Path) {
    let pair = path.pair(300).await;
    let grants = [Access::ReadWrite, Access::Read, Access::Write]
        .map(|access| pair.remote.grant(100..200, access).unwrap());
    let [both, readable, writable] = grants.each_ref().map(|grant| key(&grant.descriptor()));
    let (mut mock, mut expected) = (Mock::connect(pair.listener.local_addr()), noise(2, 300));
    let unknown = vec![0; 16];
    for (key, offset, len, status) in [
        (&unknown, 0, 1, REVOKED),
        (&both, 0, 101, OUT_OF_BOUNDS),
        (&both, 100, 1, OUT_OF_BOUNDS),
        (&both, u64::MAX, 2, OUT_OF_BOUNDS),
        (&both, 0u64.wrapping_sub(100), 100, OUT_OF_BOUNDS),
        (&both, 0, 4 << 20, OUT_OF_BOUNDS),
    ] {
        assert_eq!(mock.write(key, offset, &vec![0xee; len]), status);
        assert_eq!(mock.read(key, offset, len as u32), Err(status));
    }
    assert_eq!(mock.write(&readable, 0, b"x"), ACCESS_DENIED);
    assert_eq!(mock.read(&writable, 0, 1), Err(ACCESS_DENIED));
    assert_eq!(mock.write(&both, 98, b"ok"), 0);
    expected[198..200].copy_from_slice(b"ok");
    assert_eq!(mock.read(&both, 0, 100).unwrap(), expected[100..200]);
    assert_holds(&pair.remote, &expected);
}

async fn a_broken_peer_is_cut_off_alone(path: Path) {
    let pair = path.pair(4 * MIB).await;
    let key = key(&pair.descriptor);
    let mut lying_table = request(WRITE, &key, 0, 8);
    lying_table[8] = 9;
    let frames = [
        header(99, 0, 0, 0, 0),
        header(WRITE, 1, u32::MAX, 1, 0),
        header(WRITE, 1, 1, u32::MAX, 0),
        header(READ, 0, 0, 0, 0),
        header(DONE, 0, 0, 0, 5),
        header(DATA, 0, 0, 1, 5),
        header(10, 0, 0, 0, 5),
        lying_table,
        request(READ, &key, 0, 4 << 20).repeat(200),
    ];
    let notify = |len| {
        message(
            "Notify",
            [("id", 1.into()), ("payload", vec![0u8; len].into()), ("failure", Value::Nil)],
        )
    };
    let nested = (0..500).fold(Value::Nil, |inner, _| Value::Array(vec![inner]));
    let width = |name, fields| {
        let body = encode(&map([("Width", map([(name, fields)]))]));
        message("Path", [("transport", "tcp".into()), ("body", body.into())])
    };
    let messages = [
        u32::MAX.to_le_bytes().to_vec(),
        vec![3, 0, 0, 0, 0xc1, 0xc1, 0xc1],
        message("Nonesuch", []),
        message("Heartbeat", [("deep", nested)]),
        message("Noted", [("id", 1.into())]),
        message("Offer", [("id", 1.into()), ("grant", key.clone().into()), ("bytes", 1.into())])
            .repeat(1025),
        message("Query", [("id", 1.into()), ("query", map([("List", map([("from", 0.into())]))]))])
            .repeat(1000),
        notify(65_537),
        notify(65_536).repeat(80),
        width("Widen", map([("lanes", 2.into())])),
        width("Widened", map([("lanes", 0.into())])),
        width("Widened", map([("lanes", 34.into())])),
        width("Narrowed", map([("agreed", true.into())])),
    ];
    let cases =
        frames.map(|bytes| (true, bytes)).into_iter().chain(messages.map(|bytes| (false, bytes)));
    for (index, (on_lane, bytes)) in cases.enumerate() {
        let mut mock = Mock::connect(pair.listener.local_addr());
        let _ = if on_lane { &mut mock.lane } else { &mut mock.control }.write_all(&bytes);
        read_until_closed(&mut mock.control);
        let error = loop {
            if let Some(Notification::PeerLost { error, .. }) =
                pair.target.notifications().recv().await
            {
                break error;
            }
        };
        assert_eq!(error.kind(), ErrorKind::Protocol, "case {index}: {error}");
        pair.connection.read(pair.all()).await.unwrap();
        assert_holds(&pair.local, &noise(2, 4 * MIB));
    }
}

async fn mutated_frames_never_reach_outside_the_grant(path: Path) {
    let (pair, mut random) = (path.pair(3 * KIB).await, fastrand::Rng::with_seed(8));
    let grant = pair.remote.grant(KIB..2 * KIB, Access::ReadWrite).unwrap();
    for _ in 0..300 {
        let mut mock = Mock::connect(pair.listener.local_addr());
        let mut frame =
            [request(random.u8(WRITE..=READ), &key(&grant.descriptor()), 1000, 24), vec![0xee; 24]]
                .concat();
        for _ in 0..random.usize(1..4) {
            frame[random.usize(..14) + 64 * random.usize(..2)] =
                random.choice([0, 1, 2, 25, 0x7f, 0xff]).unwrap();
        }
        mock.lane.write_all(&frame).unwrap();
        let _ = mock.lane.tcp.shutdown(std::net::Shutdown::Write);
        read_until_closed(&mut mock.lane);
    }
    let (after, before) = (contents(&pair.remote), noise(2, 3 * KIB));
    assert!(after[..1024] == before[..1024] && after[2048..] == before[2048..]);
    assert!(after != before, "no mutated frame was valid, so this tested too little");
}

async fn a_lying_target_fails_the_transfer(path: Path) {
    let pair = path.pair(KIB).await;
    pair.listener.accept().await.unwrap();
    let mut bytes = pair.descriptor.to_bytes();
    bytes[4..20].copy_from_slice(&MOCK_ID);
    let batch = Batch::single(&pair.remote, 0, &Descriptor::from_bytes(&bytes).unwrap(), 0, 100);
    for (writes, kind, len) in
        [(false, DATA, 101), (false, DATA, 99), (false, DONE, 0), (true, DATA, 100)]
    {
        let mut mock = Mock::connect(pair.listener.local_addr());
        let connection = pair.listener.accept().await.unwrap();
        let transfer =
            if writes { connection.write(batch.clone()) } else { connection.read(batch.clone()) };
        let (_, _, tag) = mock.next_header();
        mock.lane
            .write_all(&[header(kind, 0, 0, len, tag), vec![0xee; len as usize]].concat())
            .unwrap();
        fails(transfer.await, ErrorKind::Protocol);
        assert_holds(&pair.remote, &noise(2, KIB));
    }
}

async fn strangers_at_the_listener_are_closed(path: Path) {
    let target = path.engine_with(|config| config.connect_timeout = 10 * SHORT);
    let address = target.listen("127.0.0.1:0").await.unwrap().local_addr();
    let stray = Welcomed { link: vec![0u8; 16].into(), token: Vec::new(), reply: Value::Nil };
    let greetings: [&[u8]; 6] = [
        PREAMBLE,
        b"GET / HTTP/1.1\r\n\r\n",
        b"TOWL",
        b"TOWLINE\x04\xff\xff\xff\xff",
        b"",
        &[PREAMBLE, &stray.join(vec![0u8; 32].into())].concat(),
    ];
    let mut strangers = greetings.map(|greeting| {
        let (mut inside, mut outside) =
            (Socket::connect(address), TcpStream::connect(address).unwrap());
        inside.write_all(greeting).and(outside.write_all(greeting)).unwrap();
        (inside, outside)
    });
    path.engine().session(address).await.unwrap().notify("meanwhile").await.unwrap();
    let answers = strangers.each_mut().map(|(inside, _)| read_until_closed(inside));
    assert!(answers[..5].iter().all(Vec::is_empty));
    assert!(String::from_utf8_lossy(&answers[5]).contains("Refused"));
    assert!(strangers.iter_mut().all(|(_, outside)| read_until_closed(outside).len() <= 8));
}

async fn dial_a_server_that_says(path: Path, in_tls: bool, answer: Vec<u8>) -> Error {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let server = std::thread::spawn(move || {
        let in_clear = || Socket { tcp: listener.accept().unwrap().0, binding: [0; 32], tls: None };
        let mut socket = if in_tls { Socket::accept(&listener) } else { in_clear() };
        socket.write_all(&answer).unwrap();
        read_until_closed(&mut socket);
    });
    let error = path.engine().session(address).await.unwrap_err();
    server.join().unwrap();
    error
}

async fn dialling_a_stranger_says_what_it_found(path: Path) {
    let tls_alert = [21, 3, 3, 0, 2, 2, 40];
    for said in [b"SSH-2.0-server\r\n", &tls_alert[..]] {
        let error = dial_a_server_that_says(path, false, said.into()).await;
        assert!(
            error.kind() == ErrorKind::Protocol && error.to_string().contains("does not speak")
        );
    }
    for (in_tls, version) in [(false, 1), (true, 5)] {
        let error =
            dial_a_server_that_says(path, in_tls, [b"TOWLINE", &[version][..]].concat()).await;
        let names_both =
            error.to_string().contains(&format!("version {version}, and this engine 4"));
        assert!(error.kind() == ErrorKind::WrongVersion && names_both, "{error}");
    }
}

async fn a_dialler_of_another_version_is_told_ours(path: Path) {
    let (log, target) = (Log::capture(tracing::Level::WARN), path.engine());
    let address = target.listen("127.0.0.1:0").await.unwrap().local_addr();
    // Version 1 waits for the listener to speak.
    assert_eq!(read_bytes(&mut TcpStream::connect(address).unwrap(), 8), PREAMBLE);
    until(|| log.text().contains("version 1 does, and this engine speaks 4")).await;
    let mut later = Socket::connect(address);
    later.write_all(b"TOWLINE\x05").unwrap();
    assert_eq!(read_bytes(&mut later, 8), PREAMBLE);
    until(|| log.text().contains("version 5, and this engine 4")).await;
}

async fn a_dialler_that_is_slow_to_speak_still_connects(path: Path) {
    let (engine, target) = (path.engine(), path.engine());
    let proxy = Proxy::to(target.listen("127.0.0.1:0").await.unwrap().local_addr()).await;
    proxy.hold_control();
    let released = async {
        until(|| proxy.has_carried(Flow::Down(0))).await;
        assert_eq!(proxy.recording(Flow::Down(0)), PREAMBLE);
        proxy.release();
    };
    tokio::join!(engine.session(proxy.address), released).0.unwrap();
    assert_eq!(proxy.sockets(), 1 + LANES);
}

async fn a_peers_text_stays_text(path: Path) {
    let text = format!("\x1b[2J\nforged line\u{202e}{}", "x".repeat(100_000));
    let refusal =
        message("Refused", [("fault", raw::map([("code", 200.into()), ("text", text.into())]))]);
    let said = dial_a_server_that_says(path, true, [PREAMBLE, &refusal].concat()).await.to_string();
    assert!(said.contains("forged line") && said.len() < 1000, "{said}");
    assert!(
        said.chars().all(|character| character.is_ascii() && !character.is_control()),
        "{said}"
    );
}
