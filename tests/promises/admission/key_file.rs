//! With nothing set: the user's key file, or else the same user on the same host.
#![allow(unsafe_code)]

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;

use tempfile::{TempDir, tempdir};
use towline::*;

use crate::support::*;

crate::scenarios![
    one_home_is_enough_and_two_are_strangers,
    processes_that_start_at_once_agree_on_one_key on Once,
    without_a_key_the_same_user_gets_in_on_this_host_alone on Once,
    without_a_key_another_user_stays_out on Once if lacks_root,
    a_key_that_others_could_know_is_not_used on Once,
];

fn engine_at(path: Path, home: impl AsRef<std::ffi::OsStr>, transports: &[Transport]) -> Engine {
    // SAFETY: the scenario has this process to itself, and idle engines read no variable.
    unsafe {
        std::env::remove_var("XDG_CONFIG_HOME");
        std::env::set_var("HOME", home);
    }
    path.engine_with(|config| (config.secret, config.transports) = (None, transports.into()))
}

fn key_in(home: &TempDir) -> PathBuf {
    home.path().join(".config/towline/key")
}

async fn dial(from: &Engine, to: &Engine) -> Result<Connection> {
    from.session(to.listen("127.0.0.1").await?.local_addr()).await
}

async fn one_home_is_enough_and_two_are_strangers(path: Path) {
    let [home, other] = [(); 2].map(|()| tempdir().unwrap());
    let [first, second, stranger] =
        [&home, &home, &other].map(|home| engine_at(path, home.path(), path.transports));
    dial(&first, &second).await.unwrap();
    assert_eq!(key_in(&home).metadata().unwrap().mode() & 0o777, 0o600);
    let said = fails(dial(&stranger, &first).await, ErrorKind::Unauthorized).to_string();
    assert!(said.contains("TOWLINE_SECRET") && said.contains(key_in(&other).to_str().unwrap()));
    assert!(!said.contains(home.path().to_str().unwrap()), "{said}");
    let with_a_copy = path
        .engine_with(|config| (config.secret, config.secret_file) = (None, Some(key_in(&home))));
    dial(&with_a_copy, &first).await.unwrap();
    fails(dial(&path.engine(), &first).await, ErrorKind::Unauthorized);
}

async fn processes_that_start_at_once_agree_on_one_key(path: Path) {
    for _ in 0..5 {
        let home = tempdir().unwrap();
        let variables = [
            ("PEER_HAS_NO_SECRET", ""),
            ("XDG_CONFIG_HOME", ""),
            ("HOME", home.path().to_str().unwrap()),
        ];
        let all_started = std::sync::Barrier::new(9);
        let (addresses, listed) = std::sync::mpsc::channel();
        std::thread::scope(|scope| {
            for _ in 0..8 {
                // A peer dies with the thread that started it.
                scope.spawn(|| {
                    let peer = Peer::start_with(path, KIB, &variables);
                    addresses.send(peer.address.clone()).unwrap();
                    all_started.wait();
                });
            }
            let addresses: Vec<String> = listed.iter().take(8).collect();
            let engine = engine_at(path, home.path(), path.transports);
            let sessions = futures::executor::block_on(engine.sessions(addresses));
            sessions.into_iter().for_each(|session| _ = session.unwrap());
            all_started.wait();
        });
        assert_eq!(fs::read_dir(key_in(&home).parent().unwrap()).unwrap().count(), 1);
    }
}

async fn without_a_key_the_same_user_gets_in_on_this_host_alone(path: Path) {
    let (home, both) = (tempdir().unwrap(), [Transport::Local, Transport::Tcp]);
    let [first, second] = ["/nonexistent", "/dev/null"].map(|home| engine_at(path, home, &both));
    let with_key = engine_at(path, home.path(), &both);
    let by_tcp = engine_at(path, "/nonexistent", &[Transport::Tcp]);
    let with_secret = path.engine_with(|config| config.transports = both.into());
    assert!(!fs::exists("/nonexistent").unwrap());
    for (other, gets_in) in
        [(&second, true), (&with_key, true), (&by_tcp, false), (&with_secret, false)]
    {
        for dialled in [dial(&first, other).await, dial(other, &first).await] {
            match gets_in {
                true => assert!(dialled.unwrap().is_local()),
                false => assert!(
                    fails(dialled, ErrorKind::Unauthorized).to_string().contains("TOWLINE_SECRET")
                ),
            }
        }
    }
    let (address, relay) =
        super::secrets::relay_to(second.listen("127.0.0.1").await.unwrap().local_addr());
    let said = fails(first.session(address).await, ErrorKind::Unauthorized).to_string();
    assert!(said.contains("/nonexistent"), "{said}");
    relay.join().unwrap();
}

async fn without_a_key_another_user_stays_out(path: Path) {
    let engine = engine_at(path, "/nonexistent", &[Transport::Local]);
    for user in ["0", "65534"] {
        let variables =
            [("PEER_HAS_NO_SECRET", ""), ("TOWLINE_TRANSPORTS", "local"), ("PEER_USER", user)];
        let peer = Peer::start_with(path, KIB, &variables);
        let kind = engine.session(&peer.address).await.err().map(|error| error.kind());
        assert_eq!(kind, (user != "0").then_some(ErrorKind::Unauthorized));
    }
    // In a user namespace with no numbers, every user looks the same.
    let mut command = crate::in_namespaces(&["--user"], "peer");
    command.env("PEER_HAS_NO_SECRET", "").env("TOWLINE_TRANSPORTS", "local");
    let peer = Peer::spawn(command, path, KIB, "127.0.0.1:0");
    fails(engine.session(&peer.address).await, ErrorKind::Unauthorized);
}

async fn a_key_that_others_could_know_is_not_used(path: Path) {
    let (log, home) = (Log::capture(tracing::Level::WARN), tempdir().unwrap());
    let credential =
        || engine_at(path, home.path(), path.transports).describe_credential().to_owned();
    let set_mode = |path: &std::path::Path, mode| {
        fs::set_permissions(path, Permissions::from_mode(mode)).unwrap()
    };
    set_mode(home.path(), 0o1777);
    assert!(credential().contains("every user can write") && !key_in(&home).exists());
    set_mode(home.path(), 0o755);
    assert!(credential().starts_with("its user's key file"));
    let key = key_in(&home);
    for (folder, mode) in key.ancestors().skip(1).zip([0o770, 0o777, 0o777]) {
        set_mode(folder, mode);
        assert!(credential().starts_with("no secret and no key file"));
        set_mode(folder, 0o755);
    }
    assert_eq!(log.text(), "");
    set_mode(&key, 0o644);
    assert!(credential().contains("chmod 600") && log.text().contains("chmod 600"));
    set_mode(&key, 0o600);
    fs::write(&key, "").unwrap();
    assert!(credential().contains("16 to 4096 bytes"));
}
