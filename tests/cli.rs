//! The `towline` command, as a user runs it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::{TempDir, tempdir};
use towline::{Access, Config, Engine};

fn towline(directory: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_towline"));
    command.current_dir(directory).args(arguments);
    command
}

#[track_caller]
fn succeeds(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn fails(command: &mut Command, saying: &str) {
    let output = command.output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(matches!(output.status.code(), Some(1 | 2)), "{}: {said}", output.status);
    assert!(
        said.starts_with("towline: ") && said.lines().count() == 1 && said.contains(saying),
        "{said}"
    );
}

fn names(directory: &Path) -> Vec<String> {
    let mut names: Vec<_> = fs::read_dir(directory)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

struct Server {
    child: Child,
    address: String,
    files: TempDir,
    out: TempDir,
}

impl Server {
    fn start(files: TempDir, arguments: &[&str]) -> Self {
        let command = towline(files.path(), arguments);
        Self::run(files, command)
    }

    fn run(files: TempDir, mut command: Command) -> Self {
        let mut child =
            command.args(["--listen", "127.0.0.1:0"]).stdout(Stdio::piped()).spawn().unwrap();
        let banner = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self {
            child,
            address: banner.rsplit(' ').next().unwrap().into(),
            files,
            out: tempdir().unwrap(),
        }
    }

    fn serving(files: &[(&str, &[u8])]) -> Self {
        let directory = tempdir().unwrap();
        files
            .iter()
            .for_each(|(name, bytes)| fs::write(directory.path().join(name), bytes).unwrap());
        let arguments: Vec<&str> =
            ["serve"].into_iter().chain(files.iter().map(|file| file.0)).collect();
        Self::start(directory, &arguments)
    }

    /// One sparse file, named "huge".
    fn serving_sparse(len: u64) -> Self {
        let directory = tempdir().unwrap();
        File::create(directory.path().join("huge"))
            .unwrap()
            .write_all_at(b"the end", len - 7)
            .unwrap();
        Self::start(directory, &["serve", "huge"])
    }

    fn client(&self, verb: &str, arguments: &[&str]) -> Command {
        towline(self.out.path(), &[&[verb, &self.address], arguments].concat())
    }

    fn pulled(&self, name: &str) -> Vec<u8> {
        fs::read(self.out.path().join(name)).unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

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
    fails(&mut push(&["."]), "regular file");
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

/// Changes the first byte and the last, and puts the file's time back.
fn change_unseen(path: &Path) {
    let file = File::options().write(true).open(path).unwrap();
    let before = file.metadata().unwrap();
    [0, before.len() - 1].into_iter().for_each(|at| file.write_all_at(b"B", at).unwrap());
    file.set_modified(before.modified().unwrap()).unwrap();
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
    run_example(include_str!("../docs/cli.md"), folder.path());
    run_example(include_str!("../docs/pools.md"), folder.path());
    for copy in ["weights.bin", "pools/model.safetensors"] {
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

fn until_it_has_written(pull: &Child) {
    let has_written = || {
        let mut open = fs::read_dir(format!("/proc/{}/fd", pull.id())).unwrap().flatten();
        open.any(|fd| {
            let is_output = fs::read_link(fd.path())
                .is_ok_and(|to| !to.starts_with("/memfd:towline-region (deleted)"));
            is_output
                && fs::metadata(fd.path()).is_ok_and(|file| file.is_file() && file.len() >= 4 << 20)
        })
    };
    while !has_written() {
        std::thread::yield_now();
    }
}

#[test]
fn a_failed_pull_keeps_the_older_file() {
    let server = Server::serving(&[("a", &noise(20 << 20))]);
    fs::write(server.out.path().join("a"), "older").unwrap();
    fails(&mut server.client("pull", &["b", "a"]), "nothing named \"b\"");
    let source = File::options().write(true).open(server.files.path().join("a")).unwrap();
    for out in ["a", "fresh"] {
        source.set_len(2 << 30).unwrap();
        let pull = server.client("pull", &["a", out]).stderr(Stdio::piped()).spawn().unwrap();
        until_it_has_written(&pull);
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
fn a_pull_that_is_cut_short_leaves_no_partial_file() {
    for (victim_is_server, signal) in
        [(true, Signal::KILL), (false, Signal::INT), (false, Signal::TERM)]
    {
        let server = Server::serving_sparse(2 << 30);
        fs::write(server.out.path().join("huge"), "older").unwrap();
        let pull = server.client("pull", &["huge"]).stderr(Stdio::piped()).spawn().unwrap();
        until_it_has_written(&pull);
        kill_process(Pid::from_child(if victim_is_server { &server.child } else { &pull }), signal)
            .unwrap();
        let output = pull.wait_with_output().unwrap();
        let ending = if victim_is_server { (Some(1), None) } else { (None, Some(signal.as_raw())) };
        assert_eq!(
            ((output.status.code(), output.status.signal()), output.stderr.lines().count()),
            (ending, 1)
        );
        assert_eq!(
            (names(server.out.path()), server.pulled("huge")),
            (vec!["huge".to_owned()], b"older".to_vec())
        );
    }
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

#[test]
fn bad_input_gets_one_clear_line() {
    let server = Server::serving(&[("a", b"")]);
    let run = |arguments: &[&str]| towline(server.files.path(), arguments);
    fails(&mut run(&["serve", "missing"]), "missing");
    fails(&mut run(&["serve", "."]), "directory");
    fails(&mut run(&["serve", "/dev/null"]), "regular file");
    fails(&mut run(&["serve", "/proc/self/status"]), "longer than its size");
    fails(&mut run(&["serve", "a", "./a"]), "also named");
    fails(&mut run(&["serve", "a", "--listen", &server.address]), "in use");
    fails(&mut run(&["serve"]), "FILE");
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
    fails(&mut run(&["ls", "localhost"]), "HOST:PORT");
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
        "epoll  works, in use",
        "tcp    works",
        "local  works",
        "GPUs",
        "verbs  unavailable: ",
        "64KiB",
    ] {
        assert!(said.contains(line), "{said}");
    }
}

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
        "verbs  works",
        "in use, MTU ",
        "(preferred)",
        "Locked memory: 8.00 MiB",
        "ulimit -l unlimited",
    ] {
        assert!(said.contains(line), "{said}");
    }
}
