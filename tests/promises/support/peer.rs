//! A peer in a process of its own, which can be stopped and killed.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use rustix::process::{
    Pid, Resource, Rlimit, Signal, WaitOptions, kill_process, prlimit,
    set_parent_process_death_signal, waitpid,
};
use towline::{Access, Connection, PoolServer};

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

    pub fn start_on_own_host(path: Path, len: u64, variables: &[(&str, &str)]) -> Self {
        let mut command = crate::on_own_host("peer");
        command.envs(variables.iter().copied());
        Self::spawn(command, path, len, "[::]:0")
    }

    /// As process 1 of namespaces of its own, with no address randomised.
    pub fn start_in_container(path: Path, len: u64) -> Self {
        let command = crate::in_namespaces(
            &["--pid", "--mount-proc", "--kill-child", "setarch", "-R"],
            "peer",
        );
        Self::spawn(command, path, len, "127.0.0.1:0")
    }

    /// Makes it clear its region, READ `noise(seed)` from "kv" at `address`, and say how much it pulled.
    pub fn fetch(&mut self, address: impl ToString, seed: u64) -> u64 {
        writeln!(self.child.stdin.as_mut().unwrap(), "{seed} {}", address.to_string()).unwrap();
        self.hear().parse().unwrap()
    }

    pub fn ticket(&mut self) -> String {
        writeln!(self.child.stdin.as_mut().unwrap(), "ticket").unwrap();
        self.hear()
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn limit(&self, resource: Resource, limit: u64) {
        prlimit(
            Some(Pid::from_child(&self.child)),
            resource,
            Rlimit { current: Some(limit), ..rustix::process::getrlimit(resource) },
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

    pub fn spawn(mut command: Command, path: Path, len: u64, address: &str) -> Self {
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
    /// the error's kind, unless it has found a byte that is not from `noise(1)` or `noise(2)`.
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
    if let Ok(user) = std::env::var("PEER_USER") {
        let user = rustix::process::Uid::from_raw(user.parse().unwrap());
        rustix::thread::set_thread_res_uid(user, user, user).unwrap();
        rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::Dumpable)
            .unwrap();
    }
    set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    let [_, path, len, address] = std::env::args().collect::<Vec<_>>().try_into().unwrap();
    let path = super::path::PATHS.into_iter().find(|known| known.name == path).unwrap();
    let engine = super::path::CURRENT.get_or_init(|| path).engine_with(|config| {
        config.secret.take_if(|_| std::env::var_os("PEER_HAS_NO_SECRET").is_some());
        for name in [
            "TOWLINE_MAX_HANDSHAKES",
            "TOWLINE_METRICS",
            "TOWLINE_TRANSPORTS",
            "TOWLINE_LOCAL_PULL",
            "TOWLINE_TCP_MAX_LANES",
        ] {
            config.set(name, &std::env::var(name).unwrap_or_default()).unwrap();
        }
    });
    for fault in std::env::var("PEER_GPU").unwrap_or_default().split_whitespace() {
        super::library::gpu_driver().set(fault, 1);
    }
    let len = len.parse().unwrap();
    let region = filled(&engine, &noise(2, len));
    let _grant = region.grant(.., Access::ReadWrite).unwrap().publish("kv").unwrap();
    futures::executor::block_on(async {
        let listener = engine.listen(address).await.unwrap();
        let _server = std::env::var_os("PEER_POOLS").map(|folder| {
            crate::pools::durability::imitate_power_cuts();
            PoolServer::start(&engine, &listener, folder).unwrap()
        });
        println!("{}", listener.local_addr());
        for line in std::io::stdin().lines().map(Result::unwrap) {
            let Some((verb, address)) = line.split_once(' ') else {
                println!("{}", listener.ticket().unwrap());
                continue;
            };
            let start = if verb == "read" { Connection::read } else { Connection::write };
            let connection = engine.session(address).await.unwrap();
            let remote = connection.lookup("kv").await.unwrap();
            if let Ok(seed) = verb.parse() {
                region.copy_in(0, &vec![0; len as usize]).unwrap();
                connection.read(super::whole(&region, &remote)).await.unwrap();
                super::assert_holds(&region, &noise(seed, len));
                println!("{}", connection.stats().bytes_pulled);
                continue;
            }
            let (ours, theirs, mut sample) = (noise(2, len), noise(1, len), [0]);
            let error = loop {
                if let Err(error) = start(&connection, super::whole(&region, &remote)).await {
                    break error;
                }
                for at in (0..len as usize).step_by(4001) {
                    region.copy_out(at as u64, &mut sample).unwrap();
                    assert!(
                        [ours[at], theirs[at]].contains(&sample[0]),
                        "a success gave later contents"
                    );
                }
            };
            // One that was frozen as it began to copy the owner's own pages may have copied anything,
            // and has failed for that.
            if path.pull == super::Pull::Never {
                super::assert_each_byte_from(&region, &ours, &theirs);
            }
            println!("{:?}", error.kind());
        }
    });
}
