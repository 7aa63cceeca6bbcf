//! What Prometheus gets.

use std::io::{Read, Write};
use std::process::{Command, Stdio};

use towline::*;

use crate::support::*;

crate::scenarios![
    eight_processes_share_a_port_and_promtool_agrees on Once if lacks_promtool,
    a_program_feeds_its_own_registry on Once,
    a_bad_address_is_named on Once,
];

fn lacks_promtool(_: Path) -> Option<String> {
    Command::new("promtool").arg("--version").output().err().map(|_| "needs promtool".into())
}

/// Holds a port that engines may share, and takes none of its connections.
fn reserve_port() -> (tokio::net::TcpSocket, String) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.set_reuseport(true).and(socket.bind("127.0.0.1:0".parse().unwrap())).unwrap();
    let address = socket.local_addr().unwrap().to_string();
    (socket, address)
}

fn ask(address: &str, request: &str) -> String {
    let (mut socket, mut reply) = (std::net::TcpStream::connect(address).unwrap(), String::new());
    socket.write_all(request.as_bytes()).and(socket.read_to_string(&mut reply)).unwrap();
    reply
}

fn scrape(address: &str) -> String {
    let reply = ask(address, "GET /metrics HTTP/1.1\r\nhost: a\r\n\r\n");
    reply.split_once("\r\n\r\n").unwrap().1.into()
}

fn values(text: &str, series: &str) -> Vec<u64> {
    let lines = text.lines().filter(|line| line.starts_with(series));
    lines.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect()
}

async fn eight_processes_share_a_port_and_promtool_agrees(path: Path) {
    let (_reserved, address) = reserve_port();
    let start = || Peer::start_with(path, MIB, &[("TOWLINE_METRICS", &address)]);
    let mut peers: Vec<Peer> = (0..8).map(|_| start()).collect();
    let first = peers[0].address.clone();
    peers[5].fetch(first, 2);

    let text = scrape(&address);
    assert_eq!(values(&text, "towline_received_bytes_total"), [0, 0, 0, 0, 0, MIB, 0, 0]);
    assert_eq!(values(&text, r#"towline_connections{engine="0",transport="tcp"}"#), [1]);
    let slowest = r#"towline_transfer_duration_seconds_bucket{engine="5",le="+Inf"}"#;
    assert_eq!(values(&text, slowest), [1], "{text}");
    let mut promtool = Command::new("promtool");
    let mut promtool = promtool.args(["check", "metrics"]).stdin(Stdio::piped()).spawn().unwrap();
    promtool.stdin.take().unwrap().write_all(text.as_bytes()).unwrap();
    assert!(promtool.wait().unwrap().success(), "{text}");

    assert!(ask(&address, "GET /other HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 404"));
    assert!(ask(&address, "\0\r\n\r\n").starts_with("HTTP/1.1 400"));
    // The others answer when the first has died, and its successor takes its number.
    drop(peers.remove(0));
    let processes = || values(&scrape(&address), "towline_process_id");
    let ids = |peers: &[Peer]| peers.iter().map(|peer| u64::from(peer.pid())).collect::<Vec<_>>();
    assert_eq!(processes(), ids(&peers));
    peers.insert(0, start());
    assert_eq!(processes(), ids(&peers));
}

async fn a_program_feeds_its_own_registry(path: Path) {
    let (pair, mut text) = (path.pair(KIB).await, String::new());
    let mut registry = prometheus_client::registry::Registry::default();
    registry.register_collector(Box::new(pair.initiator.metrics_collector()));
    pair.connection.write(pair.all()).await.unwrap();
    drop(pair);
    prometheus_client::encoding::text::encode(&mut text, &registry).unwrap();
    assert_eq!(values(&text, "towline_sent_bytes_total"), [KIB]);
    assert!(text.contains(r#"towline_transfer_duration_seconds_bucket{le="+Inf"} 1"#), "{text}");
}

async fn a_bad_address_is_named(path: Path) {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    for (typed, cause) in
        [("9464".into(), "HOST:PORT"), (taken.local_addr().unwrap().to_string(), "in use")]
    {
        let mut config = path.config();
        config.metrics = Some(typed);
        let error = Engine::new(config).unwrap_err().to_string();
        assert!(error.contains("TOWLINE_METRICS") && error.contains(cause), "{error}");
    }
}
