//! The manual, tickets, bad input and `towline info`.

use std::fs::{self};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use tempfile::tempdir;

use crate::support::*;

/// Runs the `console` example of a page, on a free port. It checks what each command prints.
fn run_example(page: &str, folder: &Path) {
    let example = page.split("```console\n").nth(1).unwrap().split("```").next().unwrap();
    let (mut servers, mut address) = (Vec::new(), String::from("127.0.0.1:0"));
    for step in example.split("$ towline ").skip(1) {
        let (line, printed) = step.split_once('\n').unwrap();
        let line = line.replace("127.0.0.1:7400", &address);
        let mut command =
            towline(folder, &line.trim_end_matches(" &").split(' ').collect::<Vec<_>>());
        if !line.ends_with('&') {
            assert_eq!(succeeds(&mut command), printed, "{line}");
            continue;
        }
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let banner = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        address = banner.rsplit(' ').next().unwrap().into();
        let (files, out) = (tempdir().unwrap(), tempdir().unwrap());
        servers.push(Server { child, address: address.clone(), files, out });
    }
}

#[test]
fn the_manuals_examples_run() {
    let (folder, weights) = (tempdir().unwrap(), noise(5_000_000));
    let file = |name| folder.path().join(name);
    fs::write(file("model.safetensors"), &weights).unwrap();
    fs::write(file("config.json"), noise(665)).unwrap();
    fs::create_dir(file("pools")).unwrap();
    run_example(include_str!("../../docs/cli.md"), folder.path());
    run_example(include_str!("../../docs/pools.md"), folder.path());
    fs::create_dir(file("model")).unwrap();
    for name in ["model.safetensors", "config.json"] {
        fs::copy(file(name), file("model").join(name)).unwrap();
    }
    run_example(include_str!("../../docs/folders.md"), folder.path());
    for copy in ["weights.bin", "copy/model.safetensors", "pools/model.safetensors"] {
        assert!(fs::read(file(copy)).unwrap() == weights);
    }
}

#[test]
fn a_stranger_needs_the_ticket_and_no_error_repeats_it() {
    let (files, home) = (tempdir().unwrap(), tempdir().unwrap());
    fs::write(files.path().join("a"), "private").unwrap();
    let arguments = ["serve", "a", "--pools", ".", "--ticket", "--listen", "127.0.0.1:0"];
    let mut child = towline(files.path(), &arguments).stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let mut last_words = lines.map(|line| line.unwrap().rsplit(' ').next().unwrap().to_owned());
    let (address, ticket) = (last_words.next().unwrap(), last_words.next().unwrap());
    let server = Server { child, address, files, out: tempdir().unwrap() };
    let stranger = |arguments: &[&str]| {
        let mut command = towline(server.out.path(), arguments);
        command.env("XDG_CONFIG_HOME", home.path());
        command
    };
    fails(&mut stranger(&["ls", &server.address]), "TOWLINE_SECRET");
    succeeds(&mut stranger(&["pull", &ticket, "a"]));
    succeeds(&mut stranger(&["push", "a", &ticket, "b"]));
    assert!(
        succeeds(&mut stranger(&["ls", &ticket])).ends_with("b\n")
            && server.pulled("a") == b"private"
    );
    for slip in [&[&*ticket][..], &["ls", "a", &ticket], &["push", &ticket, "a"]] {
        fails(&mut stranger(slip), "(a ticket)");
    }
    fails(&mut stranger(&["push", "a", &ticket, &ticket]), "only ADDR can be a ticket");
}

#[test]
fn bad_input_gets_one_clear_line() {
    let server = Server::serving(&[("a", b"")]);
    let run = |arguments: &[&str]| towline(server.files.path(), arguments);
    fails(&mut run(&["serve", "missing"]), "missing");
    fails(&mut run(&["serve", "/dev/null"]), "regular file");
    fails(&mut run(&["serve", "/proc/self/status"]), "longer than its size");
    fails(&mut run(&["serve", "a", "./a"]), "also named");
    fails(&mut run(&["serve", "a", "--listen", &server.address]), "in use");
    fails(&mut run(&["serve"]), "FILE");
    fails(
        &mut run(&["serve", "a", "--port", "1"]),
        "unexpected argument '--port' found (see --help)",
    );
    fails(&mut run(&["serve", "a", "--lisen", "1"]), "--listen");
    fails(&mut run(&["serve", "--pools", "a", "--listen", "127.0.0.1:0"]), "Not a directory");
    fails(&mut run(&["serve", "--rpmem", "127.0.0.1", "a", "a"]), "one FILE");
    let rpmem = |file| run(&["serve", "--rpmem", "127.0.0.1", file]);
    fails(&mut rpmem("a"), "TOWLINE_ALLOW");
    fails(rpmem("a").env("TOWLINE_ALLOW", "127.0.0.1"), "empty");
    fs::write(server.files.path().join("b"), "b").unwrap();
    fails(
        rpmem("b").env("TOWLINE_TRUST", "network").env("TOWLINE_RDMA_LIBRARY", "libabsent.so"),
        "rpmem needs RDMA",
    );
    fails(&mut run(&["ls", "7400"]), "HOST:PORT");
    fails(&mut run(&["bench", &server.address]), "bench --listen");
    fails(&mut run(&["bench", "--workload", "kv8k"]), "kv32k");
    fails(&mut run(&["bench", "--seconds", "-1"]), "0 to 3600");
    fails(
        run(&["bench", "--transport", "verbs"]).env("TOWLINE_RDMA_LIBRARY", "libabsent.so"),
        "libibverbs",
    );
    fails(run(&["info"]).env("TOWLINE_IO", "kqueue"), "TOWLINE_IO");
    fails(run(&["info"]).env("TOWLINE_LOG", "loud"), "TOWLINE_LOG");
    let misspelt = run(&["ls", &server.address]).env("TOWLINE_ZERO_COPY", "off").output().unwrap();
    assert!(String::from_utf8_lossy(&misspelt.stderr).contains("not a setting"));
}

#[test]
fn a_server_ends_cleanly_on_a_signal() {
    let mut server = Server::serving(&[("a", b"")]);
    kill_process(Pid::from_child(&server.child), Signal::TERM).unwrap();
    assert!(server.child.wait().unwrap().success());
}

#[test]
fn info_says_what_works_and_why_the_rest_does_not() {
    let said = succeeds(
        towline(Path::new("."), &["info"])
            .env("TOWLINE_IO", " EPOLL ")
            .env("TOWLINE_RDMA_LIBRARY", "libabsent.so")
            .env("TOWLINE_TCP_WINDOW", "64k"),
    );
    for line in [
        "epoll      works, in use",
        "tcp        works",
        "local      works",
        "GPUs",
        "verbs      unavailable: ",
        "64KiB",
    ] {
        assert!(said.contains(line), "{said}");
    }
}
