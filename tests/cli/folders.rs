//! Serving, pulling and pushing folders.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::tempdir;

use crate::support::*;

fn write(folder: &Path, name: &str, bytes: impl AsRef<[u8]>) {
    let path = folder.join(name);
    fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, bytes)).unwrap();
}

/// Each file's contents, and `None` for each folder.
fn tree(folder: &Path) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
    let found = walkdir::WalkDir::new(folder).min_depth(1).into_iter().map(Result::unwrap);
    found
        .map(|it| (it.path().strip_prefix(folder).unwrap().into(), fs::read(it.path()).ok()))
        .collect()
}

/// Gives what it says on standard error.
#[track_caller]
fn reports(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{said}");
    said
}

fn model() -> Server {
    let files = tempdir().unwrap();
    let folder = files.path().join("model");
    write(&folder, "weights", noise(4 << 20));
    write(&folder, "sub/deep/empty", "");
    write(&folder, "sub/run", "#!/bin/sh");
    fs::set_permissions(folder.join("sub/run"), fs::Permissions::from_mode(0o755)).unwrap();
    fs::create_dir(folder.join("hollow")).unwrap();
    (0..100).for_each(|index| write(&folder, &format!("kernels/caf\u{e9} {index}"), noise(index)));
    Server::start(files, &["serve", "model/"])
}

#[test]
fn a_folder_that_is_taken_for_a_file_says_so() {
    let server = model();
    write(server.out.path(), "file", "kept");
    fails(&mut server.client("pull", &["model/weights"]), "always pulled whole");
    fails(&mut server.client("pull", &["model/weights", "out"]), "always pulled whole");
    fails(&mut server.client("pull", &["model", "file"]), "is a folder, but file is a file");
    assert_eq!(names(server.out.path()), ["file"]);
}

#[test]
fn a_folder_is_copied_and_then_only_what_has_changed() {
    let server = model();
    let (source, copy) = (server.files.path().join("model"), server.out.path().join("model"));
    assert_eq!(succeeds(&mut server.client("ls", &[])), "4199263  model/\n");
    succeeds(&mut server.client("pull", &["model/"]));
    assert!(tree(&copy) == tree(&source));
    assert_eq!(
        [copy.join("sub/run"), copy.join("weights")]
            .map(|it| it.metadata().unwrap().mode() & 0o100),
        [0o100, 0]
    );

    let inode = || copy.join("kernels/caf\u{e9} 9").metadata().unwrap().ino();
    let before = inode();
    assert!(
        reports(&mut server.client("pull", &["model", "model"]))
            .contains("; 4.00 MiB was there already")
    );
    change_unseen(&source.join("weights"));
    fs::remove_file(source.join("sub/run")).unwrap();
    write(&source, "sub/run", "#!");
    write(&copy, "sub/deep/empty", "no longer");
    write(&copy, "mine", "kept");
    assert!(
        reports(&mut server.client("pull", &["model"])).contains("; 3.50 MiB was there already")
    );
    write(&source, "mine", "kept");
    assert!(tree(&copy) == tree(&source) && inode() == before);
    assert_eq!(copy.join("sub/run").metadata().unwrap().mode() & 0o111, 0);
    fails(&mut server.client("pull", &["model", "-"]), "is a folder");
}

#[test]
fn a_snapshots_links_are_followed_and_others_only_if_asked() {
    let (files, snapshot) = (tempdir().unwrap(), "hub/models--a--b/snapshots/rev");
    write(files.path(), "hub/models--a--b/blobs/0123", "blob");
    write(files.path(), "private/key", "secret");
    write(files.path(), &format!("{snapshot}/real"), "real");
    let private = files.path().join("private");
    let links = [
        ("config", Path::new("../../blobs/0123")),
        ("alias", Path::new("real")),
        ("loop", Path::new(".")),
        ("dangling", Path::new("gone")),
        ("folder", &private),
        ("key", &private.join("key")),
    ];
    links.iter().for_each(|(name, target)| {
        symlink(target, files.path().join(snapshot).join(name)).unwrap()
    });
    let path = files.path().join(snapshot).into_os_string().into_string().unwrap();
    for (flags, expected) in [
        (&[][..], &["alias", "config", "real"][..]),
        (&["--follow-links"], &["alias", "config", "folder", "key", "real"]),
    ] {
        let server = Server::start(tempdir().unwrap(), &[&["serve", &path], flags].concat());
        let said = reports(&mut server.client("pull", &["rev"]));
        assert!(said.contains(&format!("leaves out {} ", 7 - expected.len())), "{said}");
        assert_eq!(names(&server.out.path().join("rev")), expected);
        assert!(
            server.pulled("rev/config") == b"blob"
                && !server.out.path().join("rev/config").is_symlink()
        );
    }
}

#[test]
fn a_link_in_the_copy_does_not_lead_a_pull_out_of_it() {
    let (server, elsewhere) = (model(), tempdir().unwrap());
    write(elsewhere.path(), "blob", "shared");
    let copy = server.out.path().join("model");
    fs::create_dir(&copy).unwrap();
    symlink(elsewhere.path(), copy.join("sub"))
        .and_then(|()| symlink(elsewhere.path().join("blob"), copy.join("weights")))
        .unwrap();
    fails(&mut server.client("pull", &["model"]), "it is a link");
    fs::remove_file(copy.join("sub")).unwrap();
    succeeds(&mut server.client("pull", &["model"]));
    assert_eq!(tree(elsewhere.path()), [("blob".into(), Some(b"shared".to_vec()))].into());
    assert!(tree(&copy) == tree(&server.files.path().join("model")));
}

#[test]
fn a_pull_outlasts_its_servers_restart() {
    let mut server = Server::serving_sparse(512 << 20);
    let pull = server.client("pull", &["huge"]).stderr(Stdio::piped()).spawn().unwrap();
    until_it_has_written(server.out.path());
    kill_process(Pid::from_child(&pull), Signal::STOP).unwrap();
    fails(&mut server.client("pull", &["huge"]), "another pull");
    server.child.kill().and_then(|()| server.child.wait()).unwrap();
    kill_process(Pid::from_child(&pull), Signal::CONT).unwrap();
    let mut again = towline(server.files.path(), &["serve", "huge", "--listen", &server.address]);
    server.child = again.stdout(Stdio::null()).spawn().unwrap();
    let output = pull.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(server.pulled("huge") == fs::read(server.files.path().join("huge")).unwrap());
}

#[test]
fn a_second_folders_name_is_not_taken_for_the_copy() {
    let files = tempdir().unwrap();
    ["a/x", "b/x"].iter().for_each(|name| write(files.path(), name, name));
    let server = Server::start(files, &["serve", "a", "b"]);
    succeeds(&mut server.client("pull", &["b"]));
    fails(&mut server.client("pull", &["a/", "b/"]), "./b");
    assert_eq!(server.pulled("b/x"), b"b/x");
}

#[test]
fn pulls_that_share_all_get_the_folder() {
    let server = model();
    let outs = ["a", "b", "c"];
    let pulls = outs.map(|out| {
        server.client("pull", &["model", out, "--share"]).stderr(Stdio::null()).spawn().unwrap()
    });
    for (mut pull, out) in pulls.into_iter().zip(outs) {
        assert!(pull.wait().unwrap().success());
        assert!(tree(&server.out.path().join(out)) == tree(&server.files.path().join("model")));
    }
}

#[test]
fn a_pushed_folder_can_be_pulled_and_no_other_can_be_reached() {
    let (source, files) = (model(), tempdir().unwrap());
    write(files.path(), "private/key", "secret");
    let server = Server::start(files, &["serve", "--pools", "."]);
    let push = |arguments: &[&str]| {
        towline(source.files.path(), &[&["push", "model", &server.address], arguments].concat())
    };
    succeeds(&mut push(&[]));
    // A folder in the place of one file makes the next push fail half-way.
    let in_the_way = server.files.path().join("model/weights");
    fs::remove_file(&in_the_way).and_then(|()| fs::create_dir(&in_the_way)).unwrap();
    fails(&mut push(&[]), "weights");
    fails(&mut server.client("pull", &["model"]), "has not finished");
    fs::remove_dir(in_the_way).unwrap();
    succeeds(&mut push(&[]));
    assert_eq!(succeeds(&mut server.client("ls", &[])), "4199263  model/\n");
    succeeds(&mut server.client("pull", &["model"]));
    fs::remove_dir(source.files.path().join("model/hollow")).unwrap();
    assert!(tree(&server.out.path().join("model")) == tree(&source.files.path().join("model")));
    assert_eq!(succeeds(&mut server.client("pull", &["model/sub/run", "-"])), "#!/bin/sh");

    fails(&mut push(&["private"]), "not made by a client");
    fails(&mut server.client("pull", &["private/key", "-"]), "not made by a client");
    fails(&mut server.client("pull", &["private"]), "regular file");
    symlink("../private", server.files.path().join("model/link")).unwrap();
    fails(&mut push(&["model/link"]), "links are not followed");
    assert_eq!(names(&server.files.path().join("private")), ["key"]);
}
