//! The secret, and those who try to get in without it.

use std::io::Write;
use std::net::{SocketAddr, TcpListener, TcpStream};

use towline::*;

use crate::support::raw::{self, PREAMBLE, expect};
use crate::support::tls::Socket;
use crate::support::*;

crate::scenarios![
    both_ends_must_have_a_credential_in_common,
    a_slip_in_the_settings_starts_no_engine on Once,
    a_secret_file_works_however_it_was_saved on Once,
    refusals_are_logged_at_a_bounded_rate_and_without_secrets on Once,
    a_recorded_handshake_cannot_be_replayed on Once,
    a_relay_cannot_pass_a_proof_on on Once,
    a_lane_must_prove_the_token_on_its_own_socket on Once,
    a_false_listener_hears_nothing_of_the_users on Once,
];

const NEW: &str = "a newer secret than the other";

fn try_engine(path: Path, settings: &[(&str, &str)]) -> Result<Engine> {
    let mut config = path.config();
    config.secret = None;
    settings.iter().try_for_each(|(name, value)| config.set(name, value))?;
    Engine::new(config)
}

async fn both_ends_must_have_a_credential_in_common(path: Path) {
    let engines = [
        &[("secret", SECRET)][..],
        &[("secret", NEW), ("old_secret", SECRET)],
        &[("secret", NEW)],
        &[("trust", "network")],
    ]
    .map(|settings| try_engine(path, settings).unwrap());
    for (listening, target) in engines.iter().enumerate() {
        let address = target.listen("127.0.0.1").await.unwrap().local_addr();
        for (dialling, engine) in engines.iter().enumerate() {
            let dialled = engine.connect(address, ConnectOptions::new()).await;
            if dialling == listening
                || (dialling.abs_diff(listening) == 1 && dialling.max(listening) < 3)
            {
                dialled.unwrap().disconnect().await.unwrap();
            } else {
                let error = fails(dialled, ErrorKind::Unauthorized);
                assert!(
                    error.to_string().contains("TOWLINE_SECRET") && !error.is_retryable(),
                    "{error}"
                );
            }
        }
    }
}

async fn a_slip_in_the_settings_starts_no_engine(path: Path) {
    for (settings, says) in [
        (&[("secret", "fifteen letters")][..], "head -c 32 /dev/urandom"),
        (&[("secret", SECRET), ("trust", "network")], "lets anyone in"),
        (&[("secret", "/proc/self/status")], "put the path in TOWLINE_SECRET_FILE"),
        (&[("secret", "$(cat towline.secret)")], "unexpanded"),
        (&[("old_secret", SECRET)], "needs a TOWLINE_SECRET"),
        (&[("secret", SECRET), ("secret_file", "/dev/null")], "both set"),
        (&[("secret_file", SECRET)], "No such file"),
        (&[("secret_file", "/dev/null")], "head -c 32 /dev/urandom"),
        (&[("secret_file", "/dev/zero")], "16 to 4096 bytes"),
        (&[("trust", "yes")], "credentials or network"),
        (&[("encryption", "required"), ("transports", "verbs")], "RDMA is not encrypted"),
    ] {
        let said = try_engine(path, settings).unwrap_err().to_string();
        assert!(said.contains(says) && !said.contains(SECRET), "{said}");
    }
    let mut config = path.config();
    config.secret = Some(Secret::new(""));
    fails(Engine::new(config), ErrorKind::InvalidInput);
    let error =
        fails(RpmemServer::start(&path.config(), "127.0.0.1", "file"), ErrorKind::InvalidInput);
    assert!(error.to_string().contains("TOWLINE_ALLOW"));
}

async fn a_secret_file_works_however_it_was_saved(path: Path) {
    let target = try_engine(path, &[("secret", "the first line\nand the second")]).unwrap();
    let address = target.listen("127.0.0.1").await.unwrap().local_addr();
    let from_file = |bytes: &[u8]| {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(bytes).unwrap();
        try_engine(path, &[("secret_file", file.path().to_str().unwrap())])
    };
    let windows = "\u{feff}the first line\r\nand the second\r\n";
    for text in [" the first line\nand the second\n", windows] {
        from_file(text.as_bytes()).unwrap().session(address).await.unwrap();
    }
    let wide: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(fails(from_file(&wide), ErrorKind::InvalidInput).to_string().contains("UTF-16"));
}

async fn refusals_are_logged_at_a_bounded_rate_and_without_secrets(path: Path) {
    let (log, pair) = (Log::capture(tracing::Level::TRACE), path.pair(KIB).await);
    let stranger = try_engine(path, &[("secret", NEW)]).unwrap();
    let mut errors = Vec::new();
    for _ in 0..30 {
        errors.push(fails(
            stranger.session(pair.listener.local_addr()).await,
            ErrorKind::Unauthorized,
        ));
    }
    until(|| log.text().matches("refused 127.0.0.1:").count() == 30).await;
    let all = format!("{} {errors:?} {:?} {:?}", log.text(), pair.target, stranger.config());
    let warnings: Vec<&str> = all.lines().filter(|line| line.contains("WARN")).collect();
    assert!(warnings.len() == 10 && warnings[0].contains("TOWLINE_SECRET"), "{warnings:?}");
    assert!(!all.contains(SECRET) && !all.contains(NEW));
}

async fn a_recorded_handshake_cannot_be_replayed(path: Path) {
    let pair = path.proxied_pair(KIB).await;
    let mut events = pair.target.peer_events();
    for socket in [0, 1] {
        let mut replay = TcpStream::connect(pair.listener.local_addr()).unwrap();
        replay.write_all(&pair.proxy().recording(Flow::Up(socket))).unwrap();
        raw::read_until_closed(&mut replay);
    }
    pair.connection.write(pair.all()).await.unwrap();
    assert_eq!(pair.proxy().sockets(), 1 + LANES);
    assert!(futures::FutureExt::now_or_never(events.recv()).is_none());
}

/// Ends TLS on both sides, and passes the first message of each on as it is.
pub fn relay_to(target: SocketAddr) -> (SocketAddr, std::thread::JoinHandle<()>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let pass = |from: &mut Socket, to: &mut Socket| {
        let start = raw::read_bytes(from, 12);
        let rest = raw::read_bytes(from, u32::from_le_bytes(*start.last_chunk().unwrap()) as usize);
        to.write_all(&[start, rest].concat()).unwrap();
    };
    let address = listener.local_addr().unwrap();
    let relay = std::thread::spawn(move || {
        let (mut near, mut far) = (Socket::accept(&listener), Socket::connect(target));
        pass(&mut near, &mut far);
        pass(&mut far, &mut near);
        assert!(raw::read_until_closed(&mut near).is_empty());
    });
    (address, relay)
}

async fn a_relay_cannot_pass_a_proof_on(path: Path) {
    let target = path.engine();
    let (address, relay) = relay_to(target.listen("127.0.0.1").await.unwrap().local_addr());
    let error = fails(path.engine().session(address).await, ErrorKind::Unauthorized);
    assert!(error.to_string().contains("the peer refused"), "{error}");
    relay.join().unwrap();
}

async fn a_lane_must_prove_the_token_on_its_own_socket(path: Path) {
    let target = path.engine();
    let address = target.listen("127.0.0.1").await.unwrap().local_addr();
    let (mut control, link) = raw::greet(address, "tcp", &raw::one_lane());
    for case in 0..4 {
        let mut lane = Socket::connect(address);
        let (proof, answer) = match case {
            0 => (link.proof("towline join", &control.binding), "Refused"),
            1 => (link.proof("towline joined", &lane.binding), "Refused"),
            2 => (
                tls::proof(SECRET.as_bytes(), "towline join", &lane.binding, &[0; 6]).into(),
                "Refused",
            ),
            _ => (link.proof("towline join", &lane.binding), "Joined"),
        };
        raw::open(&mut lane, &link.join(proof), answer);
    }
    expect(&mut control, "Ready");
}

/// It gives no proof, or returns the dialler's own, which is all that it could have.
async fn a_false_listener_hears_nothing_of_the_users(path: Path) {
    let with_key_file = try_engine(path, &[("transports", "local")]).unwrap();
    for (engine, reflects) in
        [(path.engine(), true), (path.engine(), false), (with_key_file, false)]
    {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let impostor = std::thread::spawn(move || {
            let mut socket = Socket::accept(&listener);
            raw::read_bytes(&mut socket, 8);
            let heard = expect(&mut socket, "Authenticate");
            assert_eq!(heard.as_map().unwrap().len(), 2);
            let proof = if reflects { heard["proofs"][0].clone() } else { rmpv::Value::Nil };
            socket.write_all(&[PREAMBLE, &raw::authenticated(proof)].concat()).unwrap();
            raw::read_until_closed(&mut socket)
        });
        let options = ConnectOptions::new().tag("a tag").private_data("a prompt");
        let error = fails(engine.connect(address, options).await, ErrorKind::Unauthorized);
        assert!(error.to_string().contains("did not prove itself"), "{error}");
        assert!(impostor.join().unwrap().is_empty());
    }
}
