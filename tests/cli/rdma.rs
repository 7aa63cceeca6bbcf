//! The command on an RDMA device.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::tempdir;
use towline::Config;

use crate::support::*;

/// Keeps both ends on one device, and off TCP.
fn by_rdma(mut command: Command) -> Command {
    let ports = towline::RdmaPort::list(&Config::default()).unwrap();
    let port = ports.iter().find(|port| port.usable.is_ok()).unwrap();
    command.env("TOWLINE_TRANSPORTS", "verbs").env("TOWLINE_RDMA_DEVICES", &port.device);
    command
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_serves_and_pulls() {
    let large = noise((9 << 20) + 5);
    let server = Server::serving(&[("weights", &large), ("empty", b"")]);
    for (name, bytes) in [("weights", &large[..]), ("empty", b"")] {
        succeeds(&mut by_rdma(server.client("pull", &[name])));
        assert!(server.pulled(name) == bytes);
    }
    File::options()
        .write(true)
        .open(server.files.path().join("weights"))
        .unwrap()
        .set_len(5)
        .unwrap();
    succeeds(&mut by_rdma(server.client("pull", &["weights"])));
    assert_eq!(server.pulled("weights"), large[..5]);
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_serves_rpmem_only_when_told_whom_and_ends_on_a_signal() {
    let files = tempdir().unwrap();
    fs::write(files.path().join("a"), "a").unwrap();
    let mut command = towline(files.path(), &["serve", "--rpmem", "0.0.0.0", "a"]);
    fails(command.env_remove("TOWLINE_ALLOW"), "TOWLINE_TRUST=network");
    let mut child = command
        .env("TOWLINE_TRUST", "network")
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let banner = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    assert!(
        banner.starts_with("serving a to rpmem clients on 0.0.0.0:") && !banner.ends_with(":0"),
        "{banner}"
    );
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    assert!(child.wait().unwrap().success());
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_bench_runs_every_workload_both_ways() {
    let arguments = ["bench", "--transport", "verbs", "--shrink", "64", "--seconds", "0"];
    let said = succeeds(&mut by_rdma(towline(Path::new("."), &arguments)));
    assert_eq!(said.lines().filter(|line| line.starts_with("verbs")).count(), 10, "{said}");
    assert!(said.contains("256 x 4 KiB") && said.contains("Every byte verified"), "{said}");
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_info_lists_ports_and_advises() {
    let mut limited = Command::new("sh");
    limited.args(["-c", "ulimit -l 8192 && exec \"$0\" info", env!("CARGO_BIN_EXE_towline")]);
    let said = succeeds(&mut limited);
    for line in [
        "verbs      works",
        "Gb/s, MTU ",
        "(preferred)",
        "Locked memory: 8.00 MiB",
        "ulimit -l unlimited",
    ] {
        assert!(said.contains(line), "{said}");
    }
}
