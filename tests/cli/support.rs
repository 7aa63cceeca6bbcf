//! Runs the command, and servers of it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use tempfile::{TempDir, tempdir};

pub fn towline(directory: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_towline"));
    command.current_dir(directory).args(arguments);
    command
}

#[track_caller]
pub fn succeeds(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn json(command: &mut Command) -> serde_json::Value {
    serde_json::from_str(&succeeds(command)).unwrap()
}

#[track_caller]
pub fn fails(command: &mut Command, saying: &str) {
    let output = command.output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(matches!(output.status.code(), Some(1 | 2)), "{}: {said}", output.status);
    assert!(
        said.starts_with("towline: ") && said.lines().count() == 1 && said.contains(saying),
        "{said}"
    );
}

pub fn names(directory: &Path) -> Vec<String> {
    let mut names: Vec<_> = fs::read_dir(directory)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

pub fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

/// What a sparse file begins with.
pub const START: &[u8; 9] = b"the start";

pub struct Server {
    pub child: Child,
    pub address: String,
    pub files: TempDir,
    pub out: TempDir,
}

impl Server {
    pub fn start(files: TempDir, arguments: &[&str]) -> Self {
        let mut command = towline(files.path(), arguments);
        command.env("TOWLINE_LOG", "warn");
        Self::run(files, command)
    }

    pub fn run(files: TempDir, mut command: Command) -> Self {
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

    pub fn serving(files: &[(&str, &[u8])]) -> Self {
        let directory = tempdir().unwrap();
        files
            .iter()
            .for_each(|(name, bytes)| fs::write(directory.path().join(name), bytes).unwrap());
        let arguments: Vec<&str> =
            ["serve"].into_iter().chain(files.iter().map(|file| file.0)).collect();
        Self::start(directory, &arguments)
    }

    /// One sparse file, named "huge".
    pub fn serving_sparse(len: u64) -> Self {
        let directory = tempdir().unwrap();
        let file = File::create(directory.path().join("huge")).unwrap();
        file.write_all_at(START, 0).and_then(|()| file.write_all_at(b"the end", len - 7)).unwrap();
        Self::start(directory, &["serve", "huge"])
    }

    pub fn client(&self, verb: &str, arguments: &[&str]) -> Command {
        towline(self.out.path(), &[&[verb, &self.address], arguments].concat())
    }

    pub fn pulled(&self, name: &str) -> Vec<u8> {
        fs::read(self.out.path().join(name)).unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Changes the first byte and the last, and puts the file's time back.
pub fn change_unseen(path: &Path) {
    let file = File::options().write(true).open(path).unwrap();
    let before = file.metadata().unwrap();
    [0, before.len() - 1].into_iter().for_each(|at| file.write_all_at(b"B", at).unwrap());
    file.set_modified(before.modified().unwrap()).unwrap();
}

/// Waits until a pull into this folder has written the start of its file.
pub fn until_it_has_written(out: &Path) {
    let has_begun = |file: walkdir::DirEntry| {
        let mut start = [0; START.len()];
        let read = File::open(file.path()).and_then(|file| file.read_exact_at(&mut start, 0));
        read.is_ok() && start == *START
    };
    while !walkdir::WalkDir::new(out).min_depth(2).into_iter().flatten().any(has_begun) {
        std::thread::yield_now();
    }
}
