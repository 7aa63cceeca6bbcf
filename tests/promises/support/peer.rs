//! A peer in a process of its own, which can be stopped and killed.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use rustix::process::{
    Pid, Resource, Rlimit, Signal, WaitOptions, kill_process, prlimit,
    set_parent_process_death_signal, waitpid,
};
use towline::{Access, Batch, Config, Connection};

use super::{Path, filled, noise};

/// It publishes `noise(2)` as "kv".
pub struct Peer {
    pub address: String,
    child: Child,
    said: BufReader<ChildStdout>,
}

impl Peer {
    pub fn start(path: Path, len: u64) -> Self {
        Self::start_at(path, len, "127.0.0.1:0")
    }

    pub fn start_at(path: Path, len: u64, address: &str) -> Self {
        Self::spawn(crate::this_program("peer"), path, len, address)
    }

    pub fn start_with(path: Path, len: u64, variables: &[(&str, &str)]) -> Self {
        let mut command = crate::this_program("peer");
        command.envs(variables.iter().copied());
        Self::spawn(command, path, len, "127.0.0.1:0")
    }

    pub fn start_on_own_host(path: Path, len: u64) -> Self {
        Self::spawn(crate::on_own_host("peer"), path, len, "[::]:0")
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn limit(&self, resource: Resource, limit: u64) {
        prlimit(
            Some(Pid::from_child(&self.child)),
            resource,
            Rlimit { current: Some(limit), maximum: Some(limit) },
        )
        .unwrap();
    }

    /// In hundredths of a second.
    pub fn cpu_ticks(&self) -> u64 {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.pid())).unwrap();
        stat.rsplit(") ")
            .next()
            .unwrap()
            .split(' ')
            .skip(11)
            .take(2)
            .map(|ticks| ticks.parse::<u64>().unwrap())
            .sum()
    }

    fn spawn(mut command: Command, path: Path, len: u64, address: &str) -> Self {
        command
            .args([path.name, &len.to_string(), address])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut peer = Self {
            address: String::new(),
            said: BufReader::new(child.stdout.take().unwrap()),
            child,
        };
        peer.address = peer.hear();
        peer
    }

    pub fn hear(&mut self) -> String {
        let mut line = String::new();
        assert!(self.said.read_line(&mut line).unwrap() > 0, "the peer has exited");
        line.trim().into()
    }

    /// Makes it READ all of "kv" at `address`, again and again until a read fails. It then says
    /// the error's kind, and whether each of its bytes is still from `noise(1)` or `noise(2)`.
    pub fn read_in_a_loop(&mut self, address: impl ToString) {
        writeln!(self.child.stdin.as_mut().unwrap(), "read {}", address.to_string()).unwrap();
    }

    pub fn write_in_a_loop(&mut self, address: impl ToString) {
        writeln!(self.child.stdin.as_mut().unwrap(), "write {}", address.to_string()).unwrap();
    }

    pub fn freeze(&self) {
        kill_process(Pid::from_child(&self.child), Signal::STOP).unwrap();
        waitpid(Some(Pid::from_child(&self.child)), WaitOptions::UNTRACED).unwrap();
    }

    pub fn thaw(&self) {
        kill_process(Pid::from_child(&self.child), Signal::CONT).unwrap();
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

pub fn main() {
    set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    let [_, path, len, address] = std::env::args().collect::<Vec<_>>().try_into().unwrap();
    let engine =
        crate::paths().into_iter().find(|known| known.name == path).unwrap().engine_with(
            |config| config.max_handshakes = Config::from_env().unwrap().max_handshakes,
        );
    let len = len.parse().unwrap();
    let region = filled(&engine, &noise(2, len));
    let _grant = region.grant(.., Access::ReadWrite).unwrap().publish("kv").unwrap();
    futures::executor::block_on(async {
        println!("{}", engine.listen(address).await.unwrap().local_addr());
        for line in std::io::stdin().lines().map(Result::unwrap) {
            let (verb, address) = line.split_once(' ').unwrap();
            let start = if verb == "read" { Connection::read } else { Connection::write };
            let connection = engine.session(address).await.unwrap();
            let remote = connection.lookup("kv").await.unwrap();
            let error = loop {
                if let Err(error) =
                    start(&connection, Batch::single(&region, 0, &remote, 0, len)).await
                {
                    break error;
                }
            };
            super::assert_each_byte_from(&region, &noise(2, len), &noise(1, len));
            println!("{:?}", error.kind());
        }
    });
}
