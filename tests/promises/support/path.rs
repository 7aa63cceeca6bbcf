//! The paths that bytes can take. A new transport is a row in `PATHS`.
#![allow(unsafe_code)]

use std::sync::OnceLock;

use towline::{Encryption, GpuVendor, IoDriver, Transport};

#[derive(Clone, Copy)]
pub struct Path {
    pub name: &'static str,
    /// All that its engines allow.
    pub transports: &'static [Transport],
    /// The best of those.
    pub transport: Transport,
    pub driver: IoDriver,
    pub encryption: Encryption,
    pub pull: Pull,
    /// Where `filled` puts its regions.
    pub memory: Memory,
    /// Whose driver is simulated, if a scenario needs one.
    pub vendor: GpuVendor,
    /// Which of libfabric's providers it uses, if any. `efa` is simulated.
    pub provider: &'static str,
}

/// How two local engines of one test reach each other's memory.
#[derive(Clone, Copy, PartialEq)]
pub enum Pull {
    Never,
    AsTwoProcesses,
    AsOneProcess,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Memory {
    Host,
    SimulatedGpu,
    RealGpu,
}

const fn path(
    name: &'static str,
    transports: &'static [Transport],
    driver: IoDriver,
    pull: Pull,
    memory: Memory,
) -> Path {
    let (encryption, vendor, provider) = (Encryption::On, GpuVendor::Cuda, "");
    Path {
        name,
        transports,
        transport: transports[0],
        driver,
        encryption,
        pull,
        memory,
        vendor,
        provider,
    }
}

const fn of_vendor(
    name: &'static str,
    vendor: GpuVendor,
    transports: &'static [Transport],
) -> Path {
    let pull =
        if matches!(transports[0], Transport::Local) { Pull::AsTwoProcesses } else { Pull::Never };
    Path { vendor, ..path(name, transports, IoDriver::Epoll, pull, Memory::SimulatedGpu) }
}

const fn by_libfabric(name: &'static str, provider: &'static str, memory: Memory) -> Path {
    Path { provider, ..path(name, &[Transport::Libfabric], IoDriver::Epoll, Pull::Never, memory) }
}

const fn in_clear(path: Path) -> Path {
    Path { encryption: Encryption::Off, ..path }
}

#[rustfmt::skip]
pub const PATHS: [Path; 22] = {
    use {GpuVendor::*, IoDriver::*, Memory::*, Pull::*, Transport::*};
    [
        path("tcp_uring",      &[Tcp],        Uring, Never,          Host),
        path("tcp_epoll",      &[Tcp],        Epoll, Never,          Host),
        path("verbs",          &[Verbs],      Epoll, Never,          Host),
        path("verbs_tcp",      &[Verbs, Tcp], Uring, Never,          Host),
        path("local_pull",     &[Local],      Uring, AsTwoProcesses, Host),
        path("local_direct",   &[Local],      Epoll, AsOneProcess,   Host),
        path("local_ring",     &[Local],      Epoll, Never,          Host),
        path("gpu_tcp",        &[Tcp],        Uring, Never,          SimulatedGpu),
        path("gpu_local",      &[Local],      Epoll, AsTwoProcesses, SimulatedGpu),
        path("real_gpu_tcp",   &[Tcp],        Epoll, Never,          RealGpu),
        path("real_gpu_local", &[Local],      Epoll, AsOneProcess,   RealGpu),
        in_clear(path("clear_uring", &[Tcp], Uring, Never, Host)),
        in_clear(path("clear_epoll", &[Tcp], Epoll, Never, Host)),
        of_vendor("rocm_tcp",     Rocm,   &[Tcp]),
        of_vendor("rocm_local",   Rocm,   &[Local]),
        of_vendor("ascend_tcp",   Ascend, &[Tcp]),
        of_vendor("ascend_local", Ascend, &[Local]),
        by_libfabric("efa",          "efa",   Host),
        by_libfabric("fabric_tcp",   "tcp",   Host),
        by_libfabric("fabric_shm",   "shm",   Host),
        by_libfabric("cuda_efa",     "efa",   SimulatedGpu),
        Path { vendor: Rocm, ..by_libfabric("rocm_efa", "efa", SimulatedGpu) },
    ]
};

/// The path of this process's test.
pub static CURRENT: OnceLock<Path> = OnceLock::new();

/// Stands in for libc's. An engine that mistakes its own number takes a peer in this process for
/// another, and reaches it through the kernel. So every scenario covers the ways between processes.
#[unsafe(no_mangle)]
extern "C" fn getpid() -> i32 {
    let mistaken = CURRENT.get().is_some_and(|path| path.pull == Pull::AsTwoProcesses);
    if mistaken { i32::MAX } else { rustix::process::getpid().as_raw_pid() }
}

/// The paths that a scenario is about.
#[derive(Clone, Copy)]
pub enum On {
    All,
    /// One, for scenarios in which the transport plays no part.
    Once,
    /// With host memory, as are those down to `Local`.
    Host,
    Tcp,
    /// Without TCP behind it, unless the scenario adds that.
    Verbs,
    /// Verbs and libfabric, likewise.
    Rdma,
    /// The simulated EFA device.
    Efa,
    /// libfabric's provider of that name.
    Shm,
    /// TCP and local.
    Lanes,
    /// One local path, for scenarios that arrange their own peers.
    Local,
    /// Local engines that know that they share a process.
    OneProcess,
    Gpu,
    /// Whose bytes are staged, or pulled on this host.
    SimulatedGpu,
    SimulatedCuda,
    /// Host memory, and one path of each other vendor.
    Streams,
    /// A simulated GPU that a NIC reaches.
    GpuDirect,
    /// A simulated GPU's peers on this host.
    Ipc,
}

impl On {
    pub fn covers(self, path: Path) -> bool {
        let on_host = path.memory == Memory::Host;
        match self {
            On::All => true,
            On::Once => path.name == "tcp_epoll",
            On::Host => on_host,
            On::Tcp => on_host && path.transport == Transport::Tcp,
            On::Verbs => on_host && path.transports == [Transport::Verbs],
            On::Rdma => on_host && !path.has_lanes(),
            On::Efa => on_host && path.provider == "efa",
            On::Shm => path.provider == "shm",
            On::Lanes => on_host && !path.is_rdma(),
            On::Local => on_host && path.pull == Pull::AsTwoProcesses,
            On::OneProcess => {
                path.transport == Transport::Local && path.pull != Pull::AsTwoProcesses
            }
            On::Gpu => !on_host,
            On::SimulatedGpu => path.memory == Memory::SimulatedGpu && !path.is_rdma(),
            On::SimulatedCuda => On::SimulatedGpu.covers(path) && path.vendor == GpuVendor::Cuda,
            On::Streams => on_host || (On::Ipc.covers(path) && path.vendor != GpuVendor::Cuda),
            On::GpuDirect => !on_host && path.is_rdma(),
            On::Ipc => path.memory == Memory::SimulatedGpu && path.transport == Transport::Local,
        }
    }
}
