//! What connections cost: idle, when their peer is killed, and to make.
//!
//! `cargo bench --bench connections`. The peer is a second process, on loopback.

use std::error::Error;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use futures::executor::block_on;
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit};
use towline::{Access, Batch, Config, ConnectOptions, Descriptor, Engine};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const IDLE_PEERS: usize = 1000;
/// Four rounds of heartbeats.
const IDLE_TIME: Duration = Duration::from_secs(20);
const LEN: u64 = 16 << 20;

fn engine() -> Result<Engine> {
    Ok(Engine::new(Config::from_env()?)?)
}

struct Server {
    child: Child,
    address: String,
    memory: Descriptor,
}

impl Server {
    fn start() -> Result<Self> {
        let mut child = Command::new(std::env::current_exe()?)
            .arg("server")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let line = BufReader::new(child.stdout.take().ok_or("no pipe")?)
            .lines()
            .next()
            .ok_or("no server")??;
        let (address, memory) = serde_json::from_str(&line)?;
        Ok(Self { child, address, memory })
    }

    fn run() -> Result<()> {
        let engine = engine()?;
        let grant = engine.alloc(LEN)?.grant(.., Access::ReadWrite)?;
        let address = block_on(engine.listen("127.0.0.1"))?.local_addr();
        println!("{}", serde_json::to_string(&(address, grant.descriptor()))?);
        std::io::stdin().lines().count();
        Ok(())
    }

    fn resident_kib(&self) -> Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        Ok(status
            .lines()
            .find_map(|line| line.strip_prefix("VmRSS:")?.trim().strip_suffix(" kB")?.parse().ok())
            .ok_or("no VmRSS")?)
    }

    fn cpu(&self) -> Result<Duration> {
        let mut nanoseconds = 0;
        for thread in std::fs::read_dir(format!("/proc/{}/task", self.child.id()))? {
            nanoseconds += std::fs::read_to_string(thread?.path().join("schedstat"))?
                .split(' ')
                .next()
                .ok_or("no time")?
                .parse::<u64>()?;
        }
        Ok(Duration::from_nanos(nanoseconds))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn report(what: &str, mut samples: Vec<Duration>) {
    samples.sort();
    let at = |percent: usize| samples[(samples.len() - 1) * percent / 100];
    println!(
        "{what}: median {:.2?}, 99th percentile {:.2?}, longest {:.2?}, of {}",
        at(50),
        at(99),
        at(100),
        samples.len()
    );
}

fn main() -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    if std::env::args().any(|argument| argument == "server") {
        return Server::run();
    }
    let (engine, server) = (engine()?, Server::start()?);
    let local = engine.alloc(LEN)?;
    let connect_and_write = |server: &Server| {
        let connection = block_on(engine.connect(&server.address, ConnectOptions::new()))?;
        connection.write(Batch::single(&local, 0, &server.memory, 0, 64)).wait().map(|_| connection)
    };
    let first_write = |_| {
        let began = Instant::now();
        let (connection, took) = (connect_and_write(&server)?, began.elapsed());
        block_on(connection.disconnect()).map(|()| took)
    };
    report("connect and first write", (0..500).map(first_write).collect::<towline::Result<_>>()?);

    let kill = |_| {
        let victim = Server::start()?;
        let connection = connect_and_write(&victim)?;
        let writes: Vec<_> = (0..1000)
            .map(|_| connection.write(Batch::single(&local, 0, &victim.memory, 0, LEN)))
            .collect();
        while writes[0].progress().done == 0 {
            std::thread::yield_now();
        }
        let began = Instant::now();
        kill_process(Pid::from_child(&victim.child), Signal::KILL)?;
        let failed = writes.into_iter().filter_map(|write| write.wait().err()).count();
        (failed > 0).then(|| began.elapsed()).ok_or("the writes won the race".into())
    };
    report("kill, until 1,000 transfers have failed", (0..30).map(kill).collect::<Result<_>>()?);

    let server = Server::start()?;
    let (before, mut peers) = (server.resident_kib()?, Vec::new());
    for _ in 0..IDLE_PEERS {
        peers.push(connect_and_write(&server)?);
        // Real peers do not share a clock, so they come one by one.
        std::thread::sleep(IDLE_TIME / 4 / IDLE_PEERS as u32);
    }
    let cpu = server.cpu()?;
    std::thread::sleep(IDLE_TIME);
    let (each, share) = (
        (server.resident_kib()? - before) / IDLE_PEERS as f64,
        (server.cpu()? - cpu).div_duration_f64(IDLE_TIME),
    );
    println!(
        "{IDLE_PEERS} idle peers: {each:.0} KiB resident each, {:.2}% of a core in all",
        100.0 * share
    );
    peers.iter().all(|peer| peer.peer_id().is_some()).then_some(()).ok_or("a peer was lost".into())
}
