//! The command on simulated GPUs, and on the real libfabric.

use std::path::Path;
use std::process::Command;

use crate::support::*;

/// Runs with a simulated driver of this name, built from this source.
fn with_driver(folder: &Path, (source, name): (&str, &str), arguments: &[&str]) -> Command {
    let sources = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/promises/support/simulated");
    let mut compiler = Command::new("cc");
    succeeds(
        compiler
            .args(["-O1", "-shared", "-fPIC", source, "-o"])
            .arg(folder.join(name))
            .current_dir(sources),
    );
    let mut command = towline(folder, arguments);
    command.env("LD_LIBRARY_PATH", folder).env("TOWLINE_TRANSPORTS", "local,tcp");
    command
}

#[test]
fn selftest_tries_each_transport_and_gpu() {
    let folder = tempfile::tempdir().unwrap();
    let report = json(&mut with_driver(
        folder.path(),
        ("hip.c", "libamdhip64.so.7"),
        &["selftest", "--json"],
    ));
    let rows = report["results"].as_array().unwrap().iter();
    let rows: Vec<_> =
        rows.map(|row| format!("{} {} {}", row["transport"], row["gpus"], row["way"])).collect();
    assert_eq!(rows.len(), 6, "{rows:?}");
    assert_eq!(
        rows[1..5],
        [
            r#""local" [0,1] "by IPC""#,
            r#""local" [1,0] "by IPC""#,
            r#""tcp" null "encrypted""#,
            r#""tcp" [0,1] "staged through the host""#,
        ]
    );
}

#[test]
fn selftest_finds_a_driver_that_loses_bytes() {
    let folder = tempfile::tempdir().unwrap();
    let arguments = ["selftest", "--transport", "tcp"];
    let output = with_driver(folder.path(), ("hip.c", "libamdhip64.so.7"), &arguments)
        .env("LOSES_A_COPY", "1")
        .output();
    let (status, said) =
        output.map(|it| (it.status, String::from_utf8(it.stdout).unwrap())).unwrap();
    assert!(!status.success() && said.contains("host           ok"), "{said}");
    assert!(said.contains("FAILED: reading blocks of 8192 bytes: byte "), "{said}");
}

#[test]
#[ignore = "needs root and libfabric, for a network of its own"]
fn libfabrics_tcp_provider_is_used_only_when_it_is_asked_for_in_a_network_of_its_own() {
    let run = |provider: &str, arguments: &str| {
        let mut command = Command::new("unshare");
        let script = format!("ip link set lo up && exec \"$0\" {arguments}");
        command
            .args(["--net", "sh", "-c", &script, env!("CARGO_BIN_EXE_towline")])
            .env("FI_PROVIDER", provider);
        command
    };
    let said = succeeds(&mut run("tcp", "bench --transport libfabric --shrink 64 --seconds 0"));
    assert_eq!(said.lines().filter(|line| line.starts_with("libfabric")).count(), 10, "{said}");
    assert!(
        succeeds(&mut run("tcp", "selftest --transport libfabric")).contains("ok, by lo to lo")
    );
    assert!(!succeeds(&mut run("tcp", "bench --workload ping --seconds 0")).contains("libfabric"));
    fails(&mut run("", "bench --transport libfabric"), "FI_PROVIDER");
    fails(&mut run("shm", "bench --transport libfabric"), "shm provider cannot fence");
}

#[test]
#[ignore = "needs root and libfabric's headers, for a network and a PCI bus of its own"]
fn info_draws_the_nearest_ports_in_a_network_of_its_own() {
    let folder = tempfile::tempdir().unwrap();
    with_driver(folder.path(), ("efa.c", "libfabric.so.1"), &[]);
    with_driver(folder.path(), ("cuda.c", "libcuda.so.1"), &[]);
    let script =
        "mount -t tmpfs bus /sys/bus && mkdir -p /sys/bus/pci/devices && cd /sys/bus/pci/devices
        for device in ffff:00:00.0 ffff:a1:00.0 ffff:b0:00.0; do
            mkdir -p ../../pci0:0/port/$device && ln -s ../../pci0:0/port/$device .
        done
        echo 0x030200 | tee ffff:a1:00.0/class >ffff:b0:00.0/class && exec \"$0\" info";
    let mut command = Command::new("unshare");
    command.args(["--net", "--mount", "sh", "-c", script, env!("CARGO_BIN_EXE_towline")]);
    command.envs([("FI_PROVIDER", "efa"), ("TOWLINE_TRANSPORTS", "libfabric")]);
    let said = succeeds(command.env("LD_LIBRARY_PATH", folder.path()));
    assert!(said.contains("Nearest ports\n  GPU 1, GPU at ffff:b0:00.0\n  └─ efa0:1\n"), "{said}");
}
