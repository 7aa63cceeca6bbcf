mod dial_order;
pub mod disk;
pub mod library;
pub mod log;
pub mod path;
pub mod peer;
pub mod proxy;
pub mod raw;
pub mod ring;
pub mod spy;
pub mod tls;
pub mod wire;

use std::fmt::Debug;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use towline::*;

pub use log::Log;
pub use path::{Memory, Path, Pull};
pub use peer::Peer;
pub use proxy::{Flow, Proxy};
pub use wire::{Wire, lacks_wires};

/// Every engine has this, unless its scenario is about credentials.
pub const SECRET: &str = "the secret of the promise suite";
pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
/// Lane 0 is for short transfers, and four are for long ones.
pub const LANES: usize = 5;
/// A timeout that is meant to pass.
pub const SHORT: Duration = Duration::from_millis(200);
/// One that is not.
pub const LONG: Duration = Duration::from_secs(60);

/// Whether this runs under `scripts/rdma-guest`.
pub fn in_guest() -> bool {
    std::env::var_os("RDMA_GUEST").is_some()
}

/// A size or count, or a part of it where all is slow: in the guest, and on the real libfabric.
pub fn shrunk(usual: u64, by: u64) -> u64 {
    let is_slow = path::CURRENT.get().is_some_and(|path| ["tcp", "shm"].contains(&path.provider));
    if in_guest() || is_slow { usual / by } else { usual }
}

/// A timeout that a fault is meant to pass, and that healthy work before or after it must not.
pub fn patience() -> Duration {
    Duration::from_secs(if in_guest() { 6 } else { 2 })
}

pub fn lacks_root(_: Path) -> Option<String> {
    let unshares = std::process::Command::new("unshare").args(["--pid", "--fork", "true"]).output();
    (!unshares.is_ok_and(|output| output.status.success())).then(|| "needs root".into())
}

/// For scenarios that hold data back.
pub fn lacks_proxy(path: Path) -> Option<String> {
    lacks_wires(path).filter(|_| path.transport == Transport::Verbs)
}

/// In the guest, engines take the two ends of a wire in turn. Elsewhere they share a device.
fn rdma_device() -> String {
    static ENGINES: AtomicUsize = AtomicUsize::new(0);
    static FIRST: OnceLock<String> = OnceLock::new();
    if in_guest() {
        let in_peer = std::env::args().len() > 1;
        return format!(
            "rxe{}",
            (ENGINES.fetch_add(1, Ordering::Relaxed) + usize::from(in_peer)) % 2
        );
    }
    let first =
        || RdmaPort::list(&Config::default()).unwrap().into_iter().find(|port| port.usable.is_ok());
    FIRST
        .get_or_init(|| first().map(|port| format!("{}:{}", port.device, port.port)).unwrap())
        .clone()
}

impl Path {
    pub fn lacks(self) -> Option<String> {
        if self.memory == Memory::RealGpu {
            return Some("needs a GPU: scripts/test-gpu".into());
        }
        if self.transport == Transport::Libfabric {
            let header = "/usr/include/rdma/fabric.h";
            let lack = (!std::fs::exists(header).unwrap()).then(|| format!("needs {header}"));
            let is_old = self.provider == "shm" && std::env::var_os("LIBFABRIC_2").is_none();
            return lack.or_else(|| is_old.then(|| "needs libfabric 2: scripts/test-paths".into()));
        }
        self.driver.probe().and(self.transport.probe()).err().map(|reason| reason.to_string())
    }

    pub fn is_rdma(self) -> bool {
        self.transport.is_rdma()
    }

    pub fn is_polled(self) -> bool {
        ["tcp", "shm"].contains(&self.provider) && std::env::var_os("LIBFABRIC_2").is_some()
    }

    pub fn has_lanes(self) -> bool {
        !self.transports.iter().all(|transport| transport.is_rdma())
    }

    pub fn sockets_of_a_link(self) -> usize {
        if self.has_lanes() { 1 + LANES } else { 1 }
    }

    /// Waits until a transfer to a frozen peer is as far as it can get. By RDMA it lacks the keys.
    pub async fn stuck(self, connection: &Connection) {
        until(|| self.is_rdma() || connection.stats().bytes_sent > 0).await;
    }

    pub fn config(self) -> Config {
        let mut config = Config::default();
        (config.transports, config.io) = (self.transports.into(), Some(self.driver));
        (config.workers, config.tcp_lanes, config.tcp_slice_size) = (2, LANES - 1, MIB);
        // Many scenarios count sockets, so only those that ask for it add lanes.
        config.tcp_max_lanes = 1;
        (config.timeout, config.peer_timeout, config.connect_timeout) = (LONG, LONG, LONG);
        config.local_pull = self.pull != Pull::Never;
        (config.secret, config.encryption) = (Some(Secret::new(SECRET)), self.encryption);
        // The device retries for 8.6 s, so that a wire that is held is not a rail that is dead.
        (config.rdma_rail_timeout, config.rdma_ack_timeout) = (LONG, 18);
        config.rdma_devices = match (self.transport, self.provider) {
            (Transport::Verbs, _) => vec![rdma_device()],
            (_, "tcp") => vec!["lo".into()],
            _ => Vec::new(),
        };
        if self.is_polled() {
            // It moves little at each poll, and a target that has slept is polled every millisecond.
            config.rdma_spin = Duration::from_millis(2);
        }
        if self.transport == Transport::Libfabric {
            config.libfabric_library = library::fabric(self.provider);
        }
        config
    }

    pub fn engine(self) -> Engine {
        self.engine_with(|_| {})
    }

    pub fn engine_with(self, change: impl FnOnce(&mut Config)) -> Engine {
        let mut config = self.config();
        change(&mut config);
        Engine::new(config).unwrap()
    }

    pub async fn pair(self, len: u64) -> Pair {
        Pair::new(self.engine(), self.engine(), len, false).await
    }

    pub async fn proxied_pair(self, len: u64) -> Pair {
        self.proxied(self.engine(), self.engine(), len).await
    }

    pub async fn proxied(self, initiator: Engine, target: Engine, len: u64) -> Pair {
        let mut pair = Pair::new(initiator, target, len, true).await;
        if self.is_rdma() {
            pair.proxy.as_mut().unwrap().wire = Some(Wire::new(0));
            pair.warm_up().await;
        }
        pair
    }
}

/// Two engines. `local` holds `noise(1)`, and `remote` holds `noise(2)` and is published as "kv".
pub struct Pair {
    pub initiator: Engine,
    pub target: Engine,
    pub listener: Listener,
    pub connection: Connection,
    pub local: Region,
    pub remote: Region,
    pub grant: Grant,
    pub descriptor: Descriptor,
    proxy: Option<Proxy>,
}

impl Pair {
    pub async fn new(initiator: Engine, target: Engine, len: u64, proxied: bool) -> Self {
        let (local, remote) = (filled(&initiator, &noise(1, len)), filled(&target, &noise(2, len)));
        let grant = remote.grant(.., Access::ReadWrite).unwrap().publish("kv").unwrap();
        let listener = target.listen("127.0.0.1:0").await.unwrap();
        let proxy = if proxied { Some(Proxy::to(listener.local_addr()).await) } else { None };
        let address = proxy.as_ref().map_or(listener.local_addr(), |proxy| proxy.address);
        let connection = initiator.session(address).await.unwrap();
        let descriptor = connection.lookup("kv").await.unwrap();
        Self { initiator, target, listener, connection, local, remote, grant, descriptor, proxy }
    }

    /// Gets the keys of "kv", and waits for every queue pair, so that the next transfer is posted at once.
    pub async fn warm_up(&self) {
        warm_up(&self.initiator, &self.connection, &self.descriptor).await;
    }

    pub fn proxy(&self) -> &Proxy {
        self.proxy.as_ref().unwrap()
    }

    pub fn all(&self) -> Batch {
        whole(&self.local, &self.descriptor)
    }
}

pub async fn warm_up(engine: &Engine, connection: &Connection, remote: &Descriptor) {
    let byte = engine.alloc(1).unwrap();
    connection.read(whole(&byte, remote)).await.unwrap();
    until(|| connection.stats().rails.iter().map(|rail| rail.queue_pairs).sum::<usize>() >= 4)
        .await;
}

pub fn whole(local: &Region, remote: &Descriptor) -> Batch {
    Batch::single(local, 0, remote, 0, local.len())
}

/// All of `local` in blocks of `block` bytes, last first so that none merge.
pub fn backwards(local: &Region, remote: &Descriptor, block: u64) -> Batch {
    let mut batch = Batch::new();
    for index in (0..local.len() / block).rev() {
        batch.push(local, index * block, remote, index * block, block);
    }
    batch
}

pub fn noise(seed: u64, len: u64) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub fn filled(engine: &Engine, bytes: &[u8]) -> Region {
    let (len, on_host) = (bytes.len() as u64, path::CURRENT.get().unwrap().memory == Memory::Host);
    let region = if on_host { engine.alloc(len) } else { engine.alloc_on_gpu(0, len) }.unwrap();
    region.copy_in(0, bytes).unwrap();
    region
}

pub fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len() as usize];
    region.copy_out(0, &mut bytes).unwrap();
    bytes
}

#[track_caller]
pub fn assert_holds(region: &Region, expected: &[u8]) {
    let found = contents(region);
    assert_eq!(found.len(), expected.len());
    if found != expected {
        panic!("byte {} is wrong", found.iter().zip(expected).position(|(a, b)| a != b).unwrap());
    }
}

#[track_caller]
pub fn assert_each_byte_from(region: &Region, old: &[u8], new: &[u8]) {
    let stray = contents(region)
        .iter()
        .enumerate()
        .position(|(at, &byte)| byte != old[at] && byte != new[at]);
    assert_eq!(stray, None, "a byte is neither old nor new");
}

#[track_caller]
pub fn fails<T: Debug>(result: Result<T>, kind: ErrorKind) -> Error {
    let error = result.expect_err("it should have failed");
    assert_eq!(error.kind(), kind, "{error}");
    error
}

/// Only time can show that something does not happen.
#[track_caller]
pub fn assert_pending(transfer: &mut Transfer) {
    let result = transfer.wait_for(SHORT);
    assert!(result.is_none(), "it ended with {result:?}");
}

/// For conditions that no event announces.
#[track_caller]
pub fn until(mut reached: impl FnMut() -> bool) -> impl Future<Output = ()> {
    let (caller, began) = (std::panic::Location::caller(), std::time::Instant::now());
    async move {
        while !reached() {
            assert!(began.elapsed() < LONG, "the condition at {caller} was never reached");
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}

pub async fn arrived(engine: &Engine) -> Vec<u8> {
    match engine.notifications().recv().await {
        Some(Notification::Arrived { payload, .. }) => payload,
        other => panic!("expected an arrival, got {other:?}"),
    }
}

pub async fn failed(engine: &Engine) -> (Vec<u8>, Error) {
    match engine.notifications().recv().await {
        Some(Notification::Failed { payload, error, .. }) => (payload, error),
        other => panic!("expected a failure, got {other:?}"),
    }
}

pub async fn lost(engine: &Engine) -> (EngineId, Error) {
    match engine.notifications().recv().await {
        Some(Notification::PeerLost { peer, error, .. }) => (peer, error),
        other => panic!("expected a loss, got {other:?}"),
    }
}

pub fn descriptors_and_threads() -> [usize; 2] {
    ["/proc/self/fd", "/proc/self/task"].map(|path| std::fs::read_dir(path).unwrap().count())
}

/// A number from a `Name: value` file of /proc.
pub fn proc_number(path: &str, name: &str) -> u64 {
    let text = std::fs::read_to_string(path).unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

/// A seccomp filter that fails one system call.
pub fn refusing(call: libc::c_long, errno: i32) -> BpfProgram {
    let (refuse, architecture) =
        (SeccompAction::Errno(errno as u32), std::env::consts::ARCH.try_into().unwrap());
    SeccompFilter::new([(call, vec![])].into(), SeccompAction::Allow, refuse, architecture)
        .unwrap()
        .try_into()
        .unwrap()
}

pub fn lacks_file_mappings(path: Path) -> Option<String> {
    (!["", "efa"].contains(&path.provider)).then(|| "this provider takes no mapped file".into())
}

pub fn lacks_own_sockets(path: Path) -> Option<String> {
    (!path.provider.is_empty()).then(|| "the library has sockets and threads of its own".into())
}

pub fn lacks_sleep(path: Path) -> Option<String> {
    path.is_polled().then(|| "this provider must be polled".into())
}
