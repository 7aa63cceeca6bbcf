//! `towline bench`.

use std::path::Path;

use tempfile::tempdir;

use crate::support::*;

#[test]
fn bench_runs_every_workload_both_ways() {
    let said = succeeds(&mut towline(
        Path::new("."),
        &["bench", "--json", "--seconds", "0", "--transport", "tcp"],
    ));
    let report: serde_json::Value = serde_json::from_str(&said).unwrap();
    let mut rows = report["results"].as_array().unwrap().iter();
    let workloads = [
        ("weights", 64, 4 << 20),
        ("kv32k", 4096, 32 << 10),
        ("kv4k", 16_384, 4096),
        ("token", 65_536, 256),
        ("ping", 1, 64),
    ];
    for (workload, blocks, len) in workloads {
        for op in ["write", "read"] {
            let row = rows.next().unwrap();
            let seconds = row["seconds"].as_f64().filter(|&seconds| seconds > 0.0).unwrap();
            let expected = serde_json::json!({
                "transport": "tcp", "workload": workload, "op": op, "blocks": blocks, "bytes": blocks * len, "seconds": seconds,
            });
            assert_eq!(*row, expected);
        }
    }
    assert!(rows.next().is_none());
}

#[test]
fn bench_runs_against_a_listening_one() {
    let server = Server::start(tempdir().unwrap(), &["bench"]);
    let arguments =
        ["--workload", "Ping, KV4K", "--op", "READ", "--transport", "TCP", "--seconds", "0.01"];
    let said = succeeds(&mut server.client("bench", &arguments));
    let rows: Vec<Vec<&str>> = said
        .lines()
        .filter(|line| line.starts_with("tcp"))
        .map(|line| line.split_whitespace().take(3).collect())
        .collect();
    assert_eq!(rows, [["tcp", "kv4k", "read"], ["tcp", "ping", "read"]]);
}

#[test]
fn bench_shows_every_transport_that_works() {
    let arguments =
        ["bench", "--workload", "kv32k", "--memory", "Lent", "--shrink", "16", "--seconds", "0"];
    let said =
        succeeds(towline(Path::new("."), &arguments).env("TOWLINE_RDMA_LIBRARY", "libabsent.so"));
    let rows: Vec<&str> = said
        .lines()
        .filter(|line| line.contains("kv32k"))
        .flat_map(|line| line.split(' ').next())
        .collect();
    assert_eq!(rows, ["local", "local", "tcp", "tcp"]);
}
