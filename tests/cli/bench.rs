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
            let times =
                ["seconds", "p90_seconds", "p99_seconds"].map(|name| row[name].as_f64().unwrap());
            assert!(times[0] > 0.0 && times.is_sorted() && row["transfers"].as_u64() > Some(0));
            let expected = serde_json::json!({
                "transport": "tcp", "workload": workload, "op": op, "blocks": blocks, "bytes": blocks * len,
            });
            assert!(
                expected.as_object().unwrap().iter().all(|(name, value)| row[name] == *value),
                "{row}"
            );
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

#[test]
fn bench_takes_a_block_size_and_count() {
    let bench = |size, count| {
        let arguments = ["--block-size", size, "--blocks", count, "--seconds", "0", "--json"];
        towline(Path::new("."), &[&["bench"], &arguments[..]].concat())
    };
    let row = &json(&mut bench("72 k", "100"))["results"][0];
    assert!(row["blocks"] == 100 && row["bytes"] == 7200 << 10, "{row}");
    assert!(json(&mut bench("3", "7"))["results"][0]["bytes"] == 21);
    fails(&mut bench("0", "1"), "1 blocks of 0 bytes");
    fails(&mut bench("1000G", "1000G"), "512 MiB");
}
