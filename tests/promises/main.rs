//! The promises, tested on every path that bytes can take.
//!
//! Each test runs in a process of its own, which fails if any thread panics, if the test hangs, or
//! if descriptors or threads are left over.

mod admission;
mod arrivals;
mod buffers;
mod connecting;
mod containers;
mod data;
mod dropping;
mod encryption;
mod fences;
mod files;
mod gpu;
mod hosts;
mod inline;
mod keeping;
mod kernel;
mod local;
mod mapped;
mod messages;
mod metrics;
mod mock_peer;
mod network;
mod notifications;
mod oracle;
mod pools;
mod quiet;
mod rdma;
mod scattered;
mod services;
mod sessions;
mod shutdown;
mod statistics;
mod streams;
mod support;
mod weights;
mod widening;

use std::process::Command;
use std::time::{Duration, Instant};

use futures::future::LocalBoxFuture;
use libtest_mimic::{Arguments, Failed, Trial};
use rustix::process::{Resource, Rlimit};
use towline::{Encryption, Transport};

use support::path::{CURRENT, On, PATHS};
use support::{Memory, Path, Pull};

const ROLE: &str = "PROMISES_ROLE";

pub struct Scenario {
    name: &'static str,
    run: fn(Path) -> LocalBoxFuture<'static, ()>,
    /// Says what this machine lacks for it, if anything.
    lacks: fn(Path) -> Option<String>,
    on: On,
}

/// Lists a module's scenarios. One that needs something is written `name if check`, and one that
/// is about only some paths `name on Tcp`.
#[macro_export]
macro_rules! scenarios {
    (@lacks) => { |_| None };
    (@lacks $lacks:expr) => { $lacks };
    ($($name:ident $(on $paths:ident)? $(if $lacks:expr)?),+ $(,)?) => {
        pub const ALL: &[$crate::Scenario] = &[$($crate::Scenario {
            name: concat!(module_path!(), "::", stringify!($name)),
            run: |path| Box::pin($name(path)),
            lacks: $crate::scenarios!(@lacks $($lacks)?),
            on: [$($crate::On::$paths,)? $crate::On::All][0],
        }),+];
    };
}

fn cases() -> impl Iterator<Item = (String, Path, &'static Scenario)> {
    let about_bytes = [
        arrivals::ALL,
        buffers::ALL,
        data::ALL,
        dropping::ALL,
        fences::ALL,
        files::ALL,
        mapped::ALL,
        streams::ALL,
        gpu::ALL,
        kernel::ALL,
        rdma::direct::ALL,
        messages::ALL,
        notifications::ALL,
        oracle::ALL,
        pools::ALL,
        pools::durability::ALL,
        pools::rpmem::ALL,
        quiet::ALL,
        scattered::ALL,
        services::ALL,
        weights::ALL,
        weights::broadcast::ALL,
        weights::files::ALL,
        weights::layouts::ALL,
    ];
    let about_links = [
        admission::ALL,
        admission::key_file::ALL,
        admission::secrets::ALL,
        admission::tickets::ALL,
        encryption::ALL,
        connecting::ALL,
        containers::ALL,
        hosts::ALL,
        keeping::ALL,
        local::ALL,
        local::mock_peer::ALL,
        mock_peer::ALL,
        metrics::ALL,
        network::ALL,
        network::clusters::ALL,
        rdma::devices::ALL,
        rdma::fences::ALL,
        rdma::gpu::ALL,
        rdma::libfabric::ALL,
        rdma::mock_peer::ALL,
        rdma::rails::ALL,
        rdma::stuck::ALL,
        rdma::topology::ALL,
        sessions::ALL,
        shutdown::ALL,
        statistics::ALL,
        inline::ALL,
        widening::ALL,
    ];
    PATHS.into_iter().flat_map(move |path| {
        // The other paths make their links as one of these does.
        let has_own_links = path.memory == Memory::Host
            && !(path.is_rdma() && path.has_lanes())
            && (path.transport != Transport::Local || path.pull == Pull::AsTwoProcesses);
        // Encryption changes only what the lanes do.
        let is_about_lanes = |scenario: &Scenario| {
            ["inline", "keeping", "mock_peer"].iter().any(|it| scenario.name.contains(it))
        };
        let own_links = about_links.into_iter().flatten().filter(move |scenario| {
            has_own_links && (path.encryption == Encryption::On || is_about_lanes(scenario))
        });
        (about_bytes.into_iter().flatten().chain(own_links))
            .filter(move |scenario| scenario.on.covers(path))
            .map(move |scenario| (scenario.name.replacen("promises", path.name, 1), path, scenario))
    })
}

/// A path that differs little from another runs only some scenarios, unless all are asked for.
fn is_left_out(name: &str, path: Path, scenario: &Scenario) -> Option<String> {
    let modules: &[&str] = match path.name {
        _ if matches!(scenario.on, On::Once | On::OneProcess) => return None,
        "tcp_uring" | "local_pull" | "verbs" | "verbs_tcp" | "real_gpu_tcp" | "real_gpu_local" => {
            return None;
        }
        "tcp_epoll" => &["data", "fences", "quiet", "inline", "encryption", "mock_peer", "network"],
        "clear_uring" if support::in_guest() => return None,
        "efa" | "local_ring" => &["data", "fences", "rdma", "oracle"],
        "gpu_tcp" | "gpu_local" => &["gpu", "kernel", "fences", "mapped", "oracle"],
        _ => &["gpu", "rdma", "oracle", "inline"],
    };
    let is_chosen = name.split("::").nth(1).is_some_and(|module| modules.contains(&module));
    (!is_chosen && std::env::var_os("EVERY_SCENARIO").is_none())
        .then(|| "long: scripts/test-paths".into())
}

fn main() {
    match std::env::var(ROLE) {
        Ok(role) if role == "peer" => support::peer::main(),
        Ok(name) => run_here(&name),
        Err(_) => {
            let missing = PATHS.map(|path| (path.name, path.lacks()));
            let trials = cases().map(|(name, path, scenario)| {
                let of_path =
                    missing.iter().find(|(name, _)| *name == path.name).unwrap().1.clone();
                let lack = of_path
                    .or_else(|| (scenario.lacks)(path))
                    .or_else(|| is_left_out(&name, path, scenario));
                Trial::test(name.clone(), move || run_in_child(&name, path))
                    .with_ignored_flag(lack.is_some())
                    .with_kind(lack.unwrap_or_default())
            });
            let mut arguments = Arguments::from_args();
            if support::in_guest() {
                // They share its wires.
                arguments.test_threads = Some(1);
            }
            libtest_mimic::run(&arguments, trials.collect()).exit();
        }
    }
}

pub fn this_program(role: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.env(ROLE, role);
    command
}

/// Like `this_program`, under `unshare` with these arguments.
pub fn in_namespaces(arguments: &[&str], role: &str) -> Command {
    let mut command = Command::new("unshare");
    command.args(arguments).arg(std::env::current_exe().unwrap()).env(ROLE, role);
    command
}

/// In a network namespace of its own that has only loopback.
pub fn on_own_host(role: &str) -> Command {
    let script = "mount -t sysfs sysfs /sys && ip link set lo up && exec \"$0\" \"$@\"";
    in_namespaces(&["--net", "--mount", "sh", "-c", script], role)
}

fn run_in_child(name: &str, path: Path) -> Result<(), Failed> {
    let mut command = if name.contains("::network::") {
        on_own_host(name)
    } else if ["a_full_disk", "a_block_device", "::topology::", "numa"]
        .iter()
        .any(|it| name.contains(it))
    {
        in_namespaces(&["--mount"], name)
    } else {
        this_program(name)
    };
    if path.memory == Memory::SimulatedGpu
        || name.contains("rdma::gpu::")
        || name.contains("::streams::")
        || name.contains("::topology::")
    {
        let version = if name.contains("an_old_driver") { "OLD" } else { "NEW" };
        let folder = support::library::simulated_gpu(path.vendor, version);
        let others = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let folders = [folder].into_iter().chain(std::env::split_paths(&others));
        command.env("LD_LIBRARY_PATH", std::env::join_paths(folders).unwrap());
        // A real GPU of another vendor must not be preferred.
        command.envs(["CUDA", "HIP"].map(|vendor| (format!("{vendor}_VISIBLE_DEVICES"), "-1")));
    }
    if !path.provider.is_empty() {
        command.envs([("FI_PROVIDER", path.provider), ("FI_SHM_DISABLE_CMA", "1")]);
    }
    if path.provider == "shm" {
        let kept = support::library::built("simulated/kept_mappings.c", "NEW", "kept.so");
        command.env("LD_PRELOAD", kept);
    }
    let output = command.output()?;
    if output.status.success() {
        return Ok(());
    }
    if support::in_guest() {
        drop([0, 1].map(support::Wire::new));
    }
    Err(format!("{}\n{}", output.status, String::from_utf8_lossy(&output.stderr)).into())
}

fn run_here(name: &str) {
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    if let Ok(level) = std::env::var("TOWLINE_LOG") {
        tracing_subscriber::fmt().with_max_level(level.parse::<tracing::Level>().unwrap()).init();
    }
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(1);
    }));
    std::thread::spawn(|| {
        // `scripts/test-rdma` takes a longer silence for a guest that has stopped.
        std::thread::sleep(Duration::from_secs(if support::in_guest() { 80 } else { 180 }));
        panic!("the test hangs");
    });
    let runtime = || {
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap()
    };
    // If any crate turns its signal feature on, tokio keeps a pipe from its first runtime on.
    drop(runtime());
    let baseline = support::descriptors_and_threads();
    let (_, path, scenario) = cases().find(|case| case.0 == name).unwrap();
    runtime().block_on((scenario.run)(*CURRENT.get_or_init(|| path)));
    if path.memory == Memory::RealGpu
        || path.provider == "tcp"
        || ["::rpmem::", "that_survives"].iter().any(|it| name.contains(it))
    {
        // The driver, libfabric and librdmacm keep descriptors of their own, and so does a device that is stuck.
        return;
    }
    // Threads for blocking calls end a moment after their engine, and nothing announces it.
    let began = Instant::now();
    while support::descriptors_and_threads().iter().zip(baseline).any(|(&now, before)| now > before)
    {
        let now = support::descriptors_and_threads();
        assert!(
            began.elapsed() < support::LONG,
            "descriptors and threads went from {baseline:?} to {now:?}"
        );
        std::thread::yield_now();
    }
}
