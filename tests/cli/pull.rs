//! `towline pull` of one file.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use tempfile::tempdir;
use towline::{Access, Config, Engine};

use crate::support::*;

#[test]
fn files_are_served_listed_and_pulled() {
    let large = noise((37 << 20) + 5);
    let files: [(&str, &[u8]); 3] =
        [("model weights.bin", &large), ("caf\u{e9}", b"accent"), ("empty", b"")];
    let server = Server::serving(&files);
    assert_eq!(
        succeeds(&mut server.client("ls", &[])),
        "38797317  model weights.bin\n       6  caf\u{e9}\n       0  empty\n"
    );
    for (name, bytes) in files {
        succeeds(&mut server.client("pull", &[name]));
        assert!(server.pulled(name) == bytes);
    }
    succeeds(&mut server.client("pull", &["cafe\u{301}", "decomposed"]));
    assert_eq!(server.pulled("decomposed"), b"accent");
    assert_eq!(names(server.out.path()), ["caf\u{e9}", "decomposed", "empty", "model weights.bin"]);
}

#[test]
fn out_may_be_a_directory_a_link_or_a_pipe() {
    let server = Server::serving(&[("a", b"new")]);
    let out = |name| server.out.path().join(name);
    fs::create_dir(out("directory")).unwrap();
    succeeds(&mut server.client("pull", &["a", "directory"]));
    assert_eq!(server.pulled("directory/a"), b"new");

    fs::write(out("private"), "older and longer").unwrap();
    fs::set_permissions(out("private"), fs::Permissions::from_mode(0o600)).unwrap();
    std::os::unix::fs::symlink("private", out("link")).unwrap();
    succeeds(&mut server.client("pull", &["a", "link"]));
    assert!(!out("link").is_symlink() && server.pulled("link") == b"new");
    assert_eq!(server.pulled("private"), b"older and longer");
    assert_eq!(out("link").metadata().unwrap().mode() & 0o777, 0o600);
    std::os::unix::fs::symlink("/dev/null", out("sink")).unwrap();
    succeeds(&mut server.client("pull", &["a", "sink"]));
    assert!(out("sink").is_symlink());

    assert_eq!(succeeds(&mut server.client("pull", &["a", "/dev/stdout"])), "new");
    std::os::unix::fs::symlink("directory/later", out("dangling")).unwrap();
    succeeds(&mut server.client("pull", &["a", "dangling"]));
    assert!(server.pulled("dangling") == b"new" && !out("directory/later").exists());
    fails(&mut server.client("pull", &["a", "missing/a"]), "missing/a");
    fails(&mut server.client("pull", &["a", "missing/"]), "no directory");
}

#[test]
fn redirected_output_is_continued_and_not_replaced() {
    let server = Server::serving(&[("a", b"shard ")]);
    let log = File::create(server.out.path().join("log")).unwrap();
    for out in ["/dev/stdout", "-", "/dev/fd/1"] {
        succeeds(server.client("pull", &["a", out]).stdout(log.try_clone().unwrap()));
    }
    assert_eq!(server.pulled("log"), b"shard shard shard ");
    assert_eq!(names(server.out.path()), ["log"]);
}

#[test]
fn a_file_that_is_rewritten_or_replaced_is_served_anew() {
    let server = Server::serving(&[("a", b"")]);
    let (file, draft) = (server.files.path().join("a"), server.files.path().join("draft"));
    fs::write(&file, "grown").unwrap();
    assert_eq!(succeeds(&mut server.client("pull", &["a", "-"])), "grown");
    fs::write(&draft, "newer").and_then(|()| fs::rename(&draft, &file)).unwrap();
    assert_eq!(succeeds(&mut server.client("pull", &["a", "-"])), "newer");
    fs::remove_file(&file).unwrap();
    fails(&mut server.client("pull", &["a"]), "nothing named");
}

#[test]
fn a_pull_never_mixes_two_versions() {
    let server = Server::serving(&[("a", &vec![b'A'; 64 << 20])]);
    let mut command = server.client("pull", &["a", "-"]);
    let mut pull = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    // The pull waits for us with half of the file unread.
    pull.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    kill_process(Pid::from_child(&server.child), Signal::STOP).unwrap();
    change_unseen(&server.files.path().join("a"));
    kill_process(Pid::from_child(&server.child), Signal::CONT).unwrap();
    let output = pull.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("changed"));
}

#[test]
fn a_replaced_file_keeps_its_mode_its_acl_and_its_owner() {
    const ACL: &str = "system.posix_acl_access";
    // The version, then a tag, rights and id for the owner, user 1234, the group, the mask and others.
    let entries = [(1, 7, 0), (2, 4, 1234), (4, 0, 0), (0x10, 5, 0), (0x20, 6, 0)];
    let words = entries.into_iter().flat_map(|(tag, rights, id)| [tag | rights << 16, id]);
    let acl: Vec<u8> = std::iter::once(2).chain(words).flat_map(u32::to_le_bytes).collect();
    let acl_of = |file| {
        let mut acl = [0; 64];
        rustix::fs::getxattr(file, ACL, &mut acl[..]).map(|_| acl).ok()
    };
    let server = Server::start(tempdir().unwrap(), &["serve", "--pools", "."]);
    let files = [server.files.path().join("a"), server.out.path().join("copy")];
    let facts = || {
        files.each_ref().map(|file| {
            file.metadata().map(|it| (it.mode(), it.uid(), it.gid(), acl_of(file))).unwrap()
        })
    };
    for file in &files {
        fs::write(file, "older").unwrap();
        // Only root may give a file away. For others the owner stays their own.
        let _ = std::os::unix::fs::chown(file, Some(4321), Some(4322));
        // Some file systems have no ACLs.
        let _ = rustix::fs::setxattr(file, ACL, &acl, rustix::fs::XattrFlags::empty());
        fs::set_permissions(file, fs::Permissions::from_mode(0o2756)).unwrap();
    }
    let before = facts();
    fs::write(server.out.path().join("a"), "new").unwrap();
    succeeds(&mut towline(server.out.path(), &["push", "a", &server.address]));
    succeeds(&mut server.client("pull", &["a", "copy"]));
    assert_eq!((facts(), server.pulled("copy")), (before, b"new".to_vec()));
}

#[test]
fn a_failed_pull_keeps_the_older_file() {
    let server = Server::serving(&[("a", &noise(20 << 20))]);
    fs::write(server.out.path().join("a"), "older").unwrap();
    fails(&mut server.client("pull", &["b", "a"]), "nothing named \"b\"");
    let source = File::options().write(true).open(server.files.path().join("a")).unwrap();
    for out in ["a", "fresh"] {
        source.set_len(1 << 30).and_then(|()| source.write_all_at(START, 0)).unwrap();
        let pull = server.client("pull", &["a", out]).stderr(Stdio::piped()).spawn().unwrap();
        until_it_has_written(server.out.path());
        source.set_len(20 << 20).unwrap();
        let output = pull.wait_with_output().unwrap();
        assert!(
            !output.status.success() && String::from_utf8_lossy(&output.stderr).contains("changed")
        );
    }
    assert_eq!(
        (names(server.out.path()), server.pulled("a")),
        (vec!["a".to_owned()], b"older".to_vec())
    );
    succeeds(&mut server.client("ls", &[]));
}

#[test]
fn a_pull_that_is_cut_short_keeps_the_older_file_and_is_resumed() {
    for (victim_is_server, signal) in
        [(true, Signal::KILL), (false, Signal::INT), (false, Signal::KILL)]
    {
        let server = Server::serving_sparse(512 << 20);
        fs::write(server.out.path().join("huge"), "older").unwrap();
        let mut command = server.client("pull", &["huge"]);
        let pull = command.env("TOWLINE_TIMEOUT", "2s").stderr(Stdio::piped()).spawn().unwrap();
        until_it_has_written(server.out.path());
        kill_process(Pid::from_child(if victim_is_server { &server.child } else { &pull }), signal)
            .unwrap();
        let status = pull.wait_with_output().unwrap().status;
        let ending = if victim_is_server { (Some(1), None) } else { (None, Some(signal.as_raw())) };
        assert_eq!((status.code(), status.signal()), ending);
        assert!(
            server.pulled("huge") == b"older"
                && names(server.out.path())[0].starts_with(".towline-")
        );

        let source = server.files.path().join("huge");
        let again = Server::start(tempdir().unwrap(), &["serve", source.to_str().unwrap()]);
        let said =
            towline(server.out.path(), &["pull", &again.address, "huge"]).output().unwrap().stderr;
        // The zeros of a sparse file count as being there too, so only the last piece is fetched.
        assert!(String::from_utf8_lossy(&said).contains("; 511.75 MiB was there already"));
        assert!(
            names(server.out.path()) == ["huge"]
                && server.pulled("huge") == fs::read(source).unwrap()
        );
    }
}

#[test]
fn a_second_name_is_not_taken_for_a_file_to_replace() {
    let server = Server::serving(&[("a.json", b"a"), ("b.json", b"b")]);
    fs::write(server.out.path().join("b.json"), "mine").unwrap();
    fails(&mut server.client("pull", &["a.json", "b.json"]), "./b.json");
    assert_eq!(server.pulled("b.json"), b"mine");
    succeeds(&mut server.client("pull", &["a.json", "./b.json"]));
    assert_eq!(server.pulled("b.json"), b"a");
}

/// The file is 1 TiB. Its end is read through the library, and its start through the command.
#[tokio::test]
async fn a_file_larger_than_memory_is_served() {
    let server = Server::serving_sparse(1 << 40);
    let engine = Engine::new(Config::default()).unwrap();
    let (peer, tail) = (engine.session(&server.address).await.unwrap(), engine.alloc(7).unwrap());
    let remote = peer.lookup("huge").await.unwrap();
    peer.read(towline::Batch::single(&tail, 0, &remote, (1 << 40) - 7, 7)).await.unwrap();
    assert_eq!(&*tail.into_allocation().await.unwrap(), b"the end");

    let mut pull =
        server.client("pull", &["huge", "/dev/stdout"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut start = pull.stdout.take().unwrap().take(512 << 20);
    assert_eq!(std::io::copy(&mut start, &mut std::io::sink()).unwrap(), 512 << 20);
    for process in [pull.id(), server.child.id()] {
        let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        assert!(peak.trim_end_matches("kB").trim().parse::<u64>().unwrap() < 128 << 10, "{peak}");
    }
    pull.kill().unwrap();
    pull.wait().unwrap();
}

#[tokio::test]
async fn a_peers_names_reach_neither_the_terminal_nor_a_path() {
    let (engine, directory) = (Engine::new(Config::default()).unwrap(), tempdir().unwrap());
    let region = engine.alloc(1).unwrap();
    let _grants = ["../escape", "\x1b[2J\nforged"]
        .map(|name| region.grant(.., Access::Read).unwrap().publish(name).unwrap());
    let address = engine.listen("127.0.0.1:0").await.unwrap().local_addr().to_string();
    let inner = directory.path().join("inner");
    fs::create_dir(&inner).unwrap();
    assert_eq!(
        succeeds(&mut towline(&inner, &["ls", &address])),
        "1  ../escape\n1  \\u{1b}[2J\\nforged\n"
    );
    fails(&mut towline(&inner, &["pull", &address, "../escape"]), "plain file name");
    fails(&mut towline(&inner, &["pull", &address, "../escape", "."]), "plain file name");
    assert_eq!(names(directory.path()), ["inner"]);
}
