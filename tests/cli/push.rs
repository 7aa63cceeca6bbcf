//! `towline push`, and the pools that it makes.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use tempfile::tempdir;

use crate::support::*;

#[test]
fn pools_are_pushed_replaced_listed_and_pulled() {
    let (files, large) = (tempdir().unwrap(), noise((101 << 20) + 5));
    fs::create_dir(files.path().join("pools"))
        .and_then(|()| fs::write(files.path().join("file"), "served"))
        .unwrap();
    let server = Server::start(files, &["serve", "file", "--pools", "pools"]);
    let push = |arguments: &[&str]| {
        towline(
            server.out.path(),
            &[&["push", arguments[0], &server.address], &arguments[1..]].concat(),
        )
    };
    for (bytes, arguments) in
        [(&b"older"[..], &["model"][..]), (&large, &["model"]), (b"", &["model", "caf\u{e9}"])]
    {
        fs::write(server.out.path().join("model"), bytes).unwrap();
        succeeds(&mut push(arguments));
    }
    assert_eq!(
        succeeds(&mut server.client("ls", &[])),
        "        6  file\n        0  caf\u{e9}\n105906181  model\n"
    );
    for (name, bytes) in [("model", &large[..]), ("cafe\u{301}", b""), ("file", b"served")] {
        succeeds(&mut server.client("pull", &[name]));
        assert!(server.pulled(name) == bytes);
    }
    fails(&mut server.client("pull", &["absent"]), "nothing named");
    fails(&mut push(&["model", "../escape"]), "plain file name");
    fails(&mut push(&["model", "file"]), "read-only file");
    fails(&mut push(&["missing"]), "missing");
    fails(&mut push(&["/dev/null"]), "regular file");
    fails(&mut push(&["/proc/self/cmdline"]), "changed");
    // The server removes a draft only once it has seen its client go.
    while names(&server.files.path().join("pools")) != ["caf\u{e9}", "model"] {
        std::thread::yield_now();
    }
    let plain = Server::serving(&[("a", b"")]);
    fails(&mut towline(plain.files.path(), &["push", "a", &plain.address]), "offers no pools");
}

#[test]
fn a_push_shares_a_servers_small_room_for_maps() {
    let (files, bytes) = (tempdir().unwrap(), noise(50 << 20));
    let mut command = towline(files.path(), &["serve", "--pools", "."]);
    command.env("TOWLINE_POOL_MAX_MAPPED", "16m");
    let server = Server::run(files, command);
    fs::write(server.out.path().join("a"), &bytes).unwrap();
    succeeds(&mut towline(server.out.path(), &["push", "a", &server.address]));
    assert!(fs::read(server.files.path().join("a")).unwrap() == bytes);
}

#[test]
fn a_push_that_is_cut_short_keeps_the_older_pool() {
    for victim_is_server in [true, false] {
        let server = Server::start(tempdir().unwrap(), &["serve", "--pools", "."]);
        fs::write(server.files.path().join("huge"), "older").unwrap();
        File::create(server.out.path().join("huge")).unwrap().set_len(2 << 30).unwrap();
        let mut push = towline(server.out.path(), &["push", "huge", &server.address])
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        while names(server.files.path()).len() == 1 {
            std::thread::yield_now();
        }
        kill_process(
            Pid::from_child(if victim_is_server { &server.child } else { &push }),
            Signal::KILL,
        )
        .unwrap();
        assert!(!push.wait().unwrap().success());
        let folder = server.files.path().to_str().unwrap();
        // The next server clears away what a killed one has left, once that has quite gone.
        while names(server.files.path()) != ["huge"] {
            drop(
                victim_is_server
                    .then(|| Server::start(tempdir().unwrap(), &["serve", "--pools", folder])),
            );
        }
        assert_eq!(fs::read(server.files.path().join("huge")).unwrap(), b"older");
    }
}

#[test]
fn a_push_never_mixes_two_versions() {
    let server = Server::start(tempdir().unwrap(), &["serve", "--pools", "."]);
    let source = server.out.path().join("a");
    fs::write(&source, vec![b'A'; 256 << 20]).unwrap();
    let mut command = towline(server.out.path(), &["push", "a", &server.address]);
    let push = command.stderr(Stdio::piped()).spawn().unwrap();
    let has_first_byte = |name: &String| {
        let (draft, mut first) = (File::open(server.files.path().join(name)), [0]);
        draft.and_then(|draft| draft.read_exact_at(&mut first, 0)).is_ok() && first == *b"A"
    };
    while !names(server.files.path()).iter().any(has_first_byte) {
        std::thread::yield_now();
    }
    kill_process(Pid::from_child(&server.child), Signal::STOP).unwrap();
    change_unseen(&source);
    kill_process(Pid::from_child(&server.child), Signal::CONT).unwrap();
    let output = push.wait_with_output().unwrap();
    // If all of it had been read and checked before the change, that version is whole.
    match fs::read(server.files.path().join("a")) {
        Ok(pushed) => assert!(output.status.success() && !pushed.contains(&b'B')),
        Err(_) => assert!(String::from_utf8_lossy(&output.stderr).contains("changed")),
    }
}
