//! The rpmem server, against a client in C, over the guest's second wire.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};

use tempfile::TempDir;
use towline::*;

use crate::support::disk::{self, Call};
use crate::support::*;

crate::scenarios![
    a_client_maps_reads_writes_and_commits on Verbs if lacks_wires,
    every_address_and_length_is_checked on Verbs if lacks_wires,
    the_map_is_exclusive_until_its_client_goes on Verbs if lacks_wires,
    disk_errors_are_followed_by_no_success on Verbs if lacks_wires,
    only_listed_clients_get_in on Verbs if lacks_wires,
];

const OPEN: i64 = 0;
const CLOSE: i64 = 2;
const MAP: i64 = 4;
const UNMAP: i64 = 6;
const COMMIT: i64 = 8;
const LEN: i64 = 100_000;

struct Served {
    server: RpmemServer,
    file: PathBuf,
    _folder: TempDir,
}

impl Served {
    fn new(change: impl FnOnce(&mut Config)) -> Self {
        let (folder, mut config) = (disk::folder(), Config::default());
        let file = folder.path().join("file");
        fs::write(&file, noise(2, LEN as u64)).unwrap();
        config.set("allow", "198.18.0.0/16").unwrap();
        change(&mut config);
        Self {
            server: RpmemServer::start(&config, "198.18.1.2", &file).unwrap(),
            file,
            _folder: folder,
        }
    }

    fn try_client(&self, from: &str) -> Option<Client> {
        let (program, address) = (
            library::program("rpmem_client.c", &["-lrdmacm", "-libverbs"]),
            self.server.local_addr(),
        );
        let mut command = Command::new(program);
        command.args([&address.ip().to_string(), &address.port().to_string(), from]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut client = Client { said: BufReader::new(child.stdout.take().unwrap()), child };
        (client.hear() == "connected").then_some(client)
    }

    fn client(&self) -> Client {
        self.try_client("198.18.1.1").unwrap()
    }
}

struct Client {
    child: Child,
    said: BufReader<ChildStdout>,
}

impl Client {
    fn hear(&mut self) -> String {
        let mut line = String::new();
        assert!(self.said.read_line(&mut line).unwrap() > 0, "the client has exited");
        line.trim().into()
    }

    fn order(&mut self, line: String) -> String {
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
        self.hear()
    }

    /// The response's number and address, or `None` if it was disconnected.
    fn send(&mut self, opcode: i64, number: i64, address: i64) -> Option<(i64, i64)> {
        let said = self.order(format!("send {opcode} {number} {address} 48"));
        let fields: Vec<i64> =
            said.split(' ').map(|field| field.parse().ok()).collect::<Option<_>>()?;
        assert_eq!(fields[0], opcode + 1);
        Some((fields[1], fields[2]))
    }

    fn number(&mut self, opcode: i64, number: i64, address: i64) -> i64 {
        self.send(opcode, number, address).unwrap().0
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

async fn a_client_maps_reads_writes_and_commits(_: Path) {
    let (served, mut expected) = (Served::new(|_| {}), noise(2, LEN as u64));
    let mut client = served.client();
    assert_eq!(client.number(OPEN, 7, 7), LEN);
    let (key, address) = client.send(MAP, LEN - 1, 7).unwrap();
    let hex: String = expected[40_000..60_000].iter().map(|byte| format!("{byte:02x}")).collect();
    assert!(client.order(format!("read {key} {} 20000", address + 40_000)) == hex);
    for round in 0..20 {
        let (text, at) = (format!("round-{round:02}"), 1000 * round as usize + 3);
        client.order(format!("write {key} {} {text}", address + at as i64));
        assert_eq!(client.number(COMMIT, 8, address + at as i64), 0);
        expected[at..at + 8].copy_from_slice(text.as_bytes());
        assert!(fs::read(&served.file).unwrap() == expected);
    }
    client.order(format!("write {key} {address} uncommitted"));
    assert_eq!([client.number(UNMAP, LEN - 1, address), client.number(CLOSE, 7, 7)], [0, 0]);
    assert!(fs::read(&served.file).unwrap() == expected);
    assert_eq!(client.order(format!("read {key} {address} 1")), "gone");

    let mut idle = served.client();
    drop(served);
    assert_eq!(idle.send(OPEN, 0, 0), None);
}

async fn every_address_and_length_is_checked(_: Path) {
    let served = Served::new(|_| {});
    let mut client = served.client();
    assert_eq!([COMMIT, UNMAP].map(|opcode| client.number(opcode, 0, 0)), [-1, -1]);
    let with_one_client = descriptors_and_threads();
    let (key, start) = client.send(MAP, 5000, 0).unwrap();
    client.order(format!("write {key} {start} spoilt"));
    for (len, address) in [
        (5001, start),
        (1, start + 5000),
        (2, start - 1),
        (-1, start),
        (i32::MIN.into(), start),
        (1, -1),
        (1, 0),
    ] {
        assert_eq!([COMMIT, UNMAP].map(|opcode| client.number(opcode, len, address)), [-1, -1]);
    }
    assert_eq!(
        [client.number(UNMAP, 4999, start), client.number(COMMIT, 1, start + 4999)],
        [-1, 0]
    );
    assert!(fs::read(&served.file).unwrap() == noise(2, LEN as u64));
    assert_eq!(client.order(format!("read {key} {} 2", start + 4999)), "gone");
    drop(client);

    for order in [
        format!("{MAP} {} 0 48", LEN + 1),
        format!("{MAP} 0 0 48"),
        format!("{MAP} -1 0 48"),
        "1 0 0 48".into(),
        "0 0 0 47".into(),
        "0 0 0 49".into(),
    ] {
        assert_eq!(served.client().order(format!("send {order}")), "gone", "{order}");
    }
    assert!(served.client().send(MAP, LEN, 0).is_some());
    until(|| descriptors_and_threads().iter().zip(with_one_client).all(|(&now, then)| now < then))
        .await;
}

async fn the_map_is_exclusive_until_its_client_goes(_: Path) {
    let served = Served::new(|config| config.peer_timeout = patience() / 2);
    let [mut first, mut second, mut third] = [(); 3].map(|()| served.client());
    let (key, address) = first.send(MAP, 10, 0).unwrap();
    assert_eq!(
        [second.number(OPEN, 0, 0), second.number(COMMIT, 1, address), second.number(CLOSE, 0, 0)],
        [0, -1, 0]
    );
    assert_eq!(third.send(MAP, 10, 0), None);
    assert_eq!(served.client().order(format!("read {key} {address} 1")), "gone");
    drop(first);
    until(|| second.number(OPEN, 0, 0) == LEN).await;

    // Silence alone ends nothing, but a client whose host has gone sends no disconnection.
    let (mut near, wire) = (served.try_client("198.18.1.2").unwrap(), Wire::new(1));
    second.send(MAP, 10, 0).unwrap();
    tokio::time::sleep(patience()).await;
    assert_eq!(near.number(OPEN, 0, 0), 0);
    wire.hold();
    until(|| near.number(OPEN, 0, 0) == LEN).await;
}

async fn disk_errors_are_followed_by_no_success(_: Path) {
    let served = Served::new(|_| {});
    for (failing, later) in
        [(Some(Call::Write), -1), (None, 0), (Some(Call::SyncData), -1), (None, -1)]
    {
        let mut client = served.client();
        let (_, address) = client.send(MAP, 10, 0).unwrap();
        if let Some(call) = failing {
            disk::fail(call, libc::EIO);
            assert_eq!(client.number(COMMIT, 10, address), -1);
            disk::mend();
        }
        assert_eq!([client.number(COMMIT, 10, address), client.number(CLOSE, 0, 0)], [later, 0]);
    }
}

async fn only_listed_clients_get_in(_: Path) {
    let served = Served::new(|config| config.set("allow", "198.18.1.1 max=1").unwrap());
    assert!(served.try_client("198.18.1.2").is_none());
    let mut client = served.client();
    assert!(served.try_client("198.18.1.1").is_none() && client.number(OPEN, 0, 0) == LEN);
    let mut trusting = Config::default();
    trusting.trust = Trust::Network;
    fails(RpmemServer::start(&trusting, "198.18.1.2", &served.file), ErrorKind::AlreadyExists);
}
