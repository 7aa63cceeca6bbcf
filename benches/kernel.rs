//! `towline bench` as a share of what bare system calls reach (`limit.c`), in alternating rounds.
//!
//! `cargo bench --bench kernel [-- ROUNDS] [tcp | local]`. Both send in clear, with the system's
//! congestion control.

mod common;

use std::process::Command;

use common::{Result, TOWLINE, median, output};

const WORKLOADS: [&str; 4] = ["weights", "kv32k", "kv4k", "token"];
const LIMIT: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/limit");

/// Each has a transport, a kind of memory, and the methods of `limit.c` that it is held against, for
/// `token` and for the rest.
const CASES: [[&str; 4]; 3] = [
    ["tcp", "allocated", "tcp,staged", "tcp,staged"],
    ["local", "lent", "staged", "cma"],
    ["local", "allocated", "staged", "memcpy"],
];

/// The best figure of these methods, on one thread or two, in GB/s.
fn limit(workload: &str, methods: &str) -> Result<f64> {
    let table = output(Command::new(LIMIT).args([workload, methods]))?;
    let figures = table.split([' ', '/', '\n']).filter_map(|word| word.parse().ok());
    Ok(figures.reduce(f64::max).ok_or("limit printed no figure")?)
}

fn towline(workload: &str, transport: &str, memory: &str) -> Result<[f64; 2]> {
    common::rates(Command::new(TOWLINE).env("TOWLINE_ENCRYPTION", "off").args([
        "bench",
        "--workload",
        workload,
        "--transport",
        transport,
        "--memory",
        memory,
    ]))
}

fn main() -> Result<()> {
    let rounds =
        std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(9usize).max(1);
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/limit.c");
    output(Command::new("cc").args(["-O2", "-pthread", source, "-o", LIMIT]))?;
    let congestion = std::fs::read_to_string("/proc/sys/net/ipv4/tcp_congestion_control")?;
    println!(
        "{} congestion control; medians of {rounds} rounds, in GB/s and of each round's ratio",
        congestion.trim()
    );
    println!(
        "{:17}{:10}{:18}{:>6}{:>16}{:>16}",
        "path", "workload", "against", "limit", "write", "read"
    );
    let named = |case: &[&str; 4]| std::env::args().any(|argument| argument == case[0]);
    let cases = CASES.iter().filter(|case| named(case) || !CASES.iter().any(named));
    for (&[transport, memory, for_token, for_rest], workload) in
        cases.flat_map(|case| WORKLOADS.map(|workload| (case, workload)))
    {
        let methods = if workload == "token" { for_token } else { for_rest };
        let samples: Vec<_> = (0..rounds)
            .map(|_| Ok((limit(workload, methods)?, towline(workload, transport, memory)?)))
            .collect::<Result<_>>()?;
        print!(
            "{transport:6}{memory:11}{workload:10}{methods:18}{:6.2}",
            median(samples.iter().map(|sample| sample.0))
        );
        for op in 0..2 {
            let rate = median(samples.iter().map(|(_, ours)| ours[op]));
            print!(
                "{rate:10.2}{:5.0}%",
                100.0 * median(samples.iter().map(|(limit, ours)| ours[op] / limit))
            );
        }
        println!();
    }
    Ok(())
}
