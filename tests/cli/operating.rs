//! What an operator uses: `check`, JSON, the default port and the server's log.

use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::json;
use tempfile::tempdir;

use crate::support::*;

#[test]
fn check_names_the_transport_and_why_not_a_better_one() {
    let server = Server::serving(&[("a", b"")]);
    let said = succeeds(&mut server.client("check", &[]));
    assert!(said.contains("transport      local") && !said.contains("not tcp"), "{said}");

    let mut over_tcp = server.client("check", &["--json"]);
    over_tcp.env("TOWLINE_TRANSPORTS", "verbs,tcp").env("TOWLINE_RDMA_LIBRARY", "libabsent.so");
    let report = json(&mut over_tcp);
    assert!(report["transport"] == "tcp" && report["encrypted"] == true, "{report}");
    let reasons = report["passed_over"].to_string();
    assert!(reasons.contains("TOWLINE_TRANSPORTS") && reasons.contains("libibverbs"), "{reasons}");
    for figure in ["round_trip_seconds", "write_bytes_per_second", "read_bytes_per_second"] {
        assert!(report[figure].as_f64() > Some(0.0));
    }
    let secret = ("TOWLINE_SECRET", "not the secret of the server");
    fails(server.client("check", &[]).envs([secret]), "TOWLINE_SECRET");
}

#[test]
fn ls_and_info_print_json() {
    let server = Server::serving(&[("a \u{1b}\"b", b"123")]);
    let said = succeeds(&mut server.client("ls", &["--json"]));
    assert!(!said.contains('\u{1b}'));
    let entry = &json(&mut server.client("ls", &["--json"]))["entries"][0];
    assert_eq!(
        [&entry["name"], &entry["kind"], &entry["bytes"]],
        [&json!("a \u{1b}\"b"), &json!("file"), &json!(3)]
    );

    let secret = "a secret that must not show";
    let info = json(towline(Path::new("."), &["info", "--json"]).env("TOWLINE_SECRET", secret));
    let tcp = info["transports"].as_array().unwrap().iter().find(|it| it["name"] == "tcp").unwrap();
    assert!(tcp["works"] == true && info["settings"]["TOWLINE_METRICS"] == "off", "{info}");
    assert!(!info.to_string().contains(secret));
}

#[test]
fn serve_logs_who_pulled_what() {
    let files = tempdir().unwrap();
    std::fs::write(files.path().join("model"), noise(1000)).unwrap();
    let mut command = towline(files.path(), &["serve", "model"]);
    command.stderr(Stdio::piped());
    let mut server = Server::run(files, command);
    succeeds(&mut server.client("pull", &["model"]));
    server.child.kill().unwrap();
    let log = std::io::read_to_string(server.child.stderr.take().unwrap()).unwrap();
    assert!(log.contains("127.0.0.1:") && log.ends_with("is pulling \"model\"\n"), "{log}");
}

#[test]
#[ignore = "needs root, for a network of its own: run it with --ignored"]
fn in_a_network_of_its_own_the_port_is_7400() {
    let script = "set -e; ip link set lo up; echo weights >a; mkfifo said
        $0 serve a --listen localhost >said & read -r banner <said; echo $banner
        $0 ls 127.0.0.1; $0 pull localhost a b; cmp a b";
    let (folder, mut command) = (tempdir().unwrap(), Command::new("unshare"));
    command.args(["--net", "--pid", "--fork", "sh", "-c", script, env!("CARGO_BIN_EXE_towline")]);
    let said = succeeds(command.current_dir(&folder));
    assert!(said.contains(":7400\n8  a\n"), "{said}");
}
