//! Runs the C++ and ctypes callers against the built library, on each transport.
//!
//! `FLAGCX_HEADERS` names a folder with another `flagcx_p2p.h` to compile against, and `CALLER_PREFIX`
//! a command such as `valgrind --error-exitcode=1` to run the C++ caller under.

use std::path::{Path, PathBuf};
use std::process::Command;

use libtest_mimic::{Arguments, Failed, Trial};
use tempfile::TempDir;
use towline::Transport;

const CRATE: &str = env!("CARGO_MANIFEST_DIR");

const ON_ALL: &[&str] = &[
    "asTheNixlPluginCalls",
    "asVllmCalls",
    "messages",
    "aFailedTransferFailsItsNotification",
    "registeringAgain",
    "mrDestroyIsAFence",
    "settings",
    "ctypes",
];
const ON_TCP: &[&str] = &[
    "exports",
    "nullAndStaleHandles",
    "registering",
    "aRegionAbove4Gib",
    "unpolledIdsDoNotLeak",
    "connectWaitsForThePeer",
    "endingFromAnExitHandler",
    "handlesDoNotCrossAFork",
    "interfaces",
    "ipv6",
];
const ON_LANES: &[&str] = &["gpuMemory"];
const IN_THE_GUEST: &[&str] = &["choosingDevices", "aGidThatIsNotThere"];

/// The texts that a scenario must have printed, separated by commas.
fn expected_log(scenario: &str) -> &'static str {
    match scenario {
        "settings" => {
            "FLAGCX_P2P_SHARD_COUNT is \"65\",_QUEUE_PAIRS=2\n,_WORKERS=3\n,_SHARDS=1\n,_CQ_DEPTH=1024\n,\
             _REQUESTS_PER_POST=2\n,_OUTSTANDING=48\n,_POLL_BATCH=5\n,_SLICE_SIZE=64KiB\n,\
             _FRAGMENT_LIMIT=512,_SGE=3\n,_INLINE_SIZE=0,_PORT=1\n,_MTU=1KiB\n,_TRAFFIC_CLASS=104\n,\
             _RETRY_COUNT=6\n,_ACK_TIMEOUT=18\n,_DEVICE_AFFINITY=on\n"
        }
        "choosingDevices" => "_DEVICES=rxe1:1,rxe2:1\n",
        _ => "",
    }
}

fn library() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libflagcx.so")
}

fn run(command: &mut Command) -> Result<String, Failed> {
    let output = command.output()?;
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if output.status.success() {
        Ok(said)
    } else {
        Err(format!("{}\n{said}", output.status).into())
    }
}

/// Builds the C++ caller. The RDMA guest is too slow to compile, so there it uses the host's build.
fn compile(in_guest: bool) -> Result<PathBuf, Failed> {
    let (program, own_headers) =
        (library().with_file_name("flagcx-caller"), Path::new(CRATE).join("include"));
    if !in_guest {
        let headers =
            std::env::var_os("FLAGCX_HEADERS").map(PathBuf::from).into_iter().chain([own_headers]);
        let folder = program.parent().unwrap().display();
        let partial = program.with_extension(std::process::id().to_string());
        run(Command::new("c++")
            .args(["-std=c++17", "-g", "-Wall", "-Wextra", "-Werror", "-pthread", "-o"])
            .args([&partial, &Path::new(CRATE).join("tests/caller.cc"), &library()])
            .arg("-ldl")
            .arg(format!("-Wl,--disable-new-dtags,-rpath,{folder}"))
            .args(headers.flat_map(|folder| ["-I".into(), folder])))?;
        std::fs::rename(partial, &program)?;
    }
    Ok(program)
}

/// Checks that the library exports exactly the functions that the C++ caller uses, which is all of them.
fn exports(caller: &Path) -> Result<(), Failed> {
    let names = |file: &Path, which| -> Result<Vec<String>, Failed> {
        let listed = run(Command::new("nm").args(["-D", "-j", which]).arg(file))?;
        Ok(listed.lines().filter(|name| name.contains("flagcxP2p")).map(String::from).collect())
    };
    let exported = names(&library(), "--defined-only")?;
    assert_eq!(exported, names(caller, "--undefined-only")?);
    assert_eq!(
        (exported.len(), exported.iter().filter(|name| name.starts_with("_Z")).count()),
        (40, 32)
    );
    Ok(())
}

fn simulate_gpu(command: &mut Command, source: &str, driver: &str) -> Result<TempDir, Failed> {
    let (folder, sources) =
        (TempDir::new()?, Path::new(CRATE).join("../../tests/promises/support/simulated"));
    let files = [folder.path().join(driver), sources.join(source)];
    run(Command::new("cc").args(["-shared", "-fPIC", "-o"]).args(files))?;
    command.env("LD_LIBRARY_PATH", folder.path()).env("DRIVER", driver);
    Ok(folder)
}

fn scenario(caller: &Path, name: &str, transport: Transport, in_guest: bool) -> Result<(), Failed> {
    let mut command = match name {
        "exports" => return exports(caller),
        "ctypes" => {
            let mut python = Command::new("python3");
            python.arg("-S").args([Path::new(CRATE).join("tests/ctypes_caller.py"), library()]);
            python
        }
        _ => {
            let (mut shell, prefix) =
                (Command::new("env"), std::env::var("CALLER_PREFIX").unwrap_or_default());
            shell.args(prefix.split_whitespace()).arg(caller).arg(name);
            shell
        }
    };
    command.env("TOWLINE_TRANSPORTS", transport.to_string()).env("FLAGCX_SOCKET_IFNAME", "lo");
    command.envs(in_guest.then_some(("FLAGCX_IB_HCA", "rxe0")));
    if name == "gpuMemory" {
        let drivers = [
            ("cuda.c", "libcuda.so.1"),
            ("hip.c", "libamdhip64.so.7"),
            ("ascend.c", "libascendcl.so"),
        ];
        return drivers.into_iter().try_for_each(|(source, driver)| {
            let _folder = simulate_gpu(&mut command, source, driver)?;
            run(&mut command).map(|log| assert!(!log.contains("panicked"), "{log}"))
        });
    }
    let log = run(&mut command)?;
    assert!(!log.contains("panicked"), "{log}");
    match expected_log(name).split(',').find(|words| !log.contains(words)) {
        Some(missing) => Err(format!("{missing:?} is not in:\n{log}").into()),
        None => Ok(()),
    }
}

fn lack(name: &str, transport: Transport, in_guest: bool) -> Option<String> {
    let has = |program| Command::new(program).arg("--version").output().is_ok();
    let missing = match name {
        "ctypes" => (!in_guest && !has("python3")).then_some("needs python3"),
        _ if !in_guest && !has("c++") => Some("needs a C++ compiler"),
        "ipv6" => std::net::TcpListener::bind("[::1]:0").err().map(|_| "needs IPv6"),
        _ => (IN_THE_GUEST.contains(&name) && !in_guest).then_some("needs scripts/rdma-guest"),
    };
    missing.map(String::from).or_else(|| transport.probe().err().map(|reason| reason.to_string()))
}

fn main() {
    static CALLER: std::sync::OnceLock<Result<PathBuf, Failed>> = std::sync::OnceLock::new();
    let in_guest = std::env::var_os("RDMA_GUEST").is_some();
    let cases = [
        (Transport::Tcp, vec![ON_ALL, ON_LANES, ON_TCP]),
        (Transport::Local, vec![ON_ALL, ON_LANES]),
        (Transport::Verbs, vec![ON_ALL, IN_THE_GUEST]),
    ];
    let trials = cases.into_iter().flat_map(|(transport, names)| {
        names.concat().into_iter().map(move |name| {
            let lack = lack(name, transport, in_guest);
            let test = move || match name {
                "ctypes" => scenario(Path::new(""), name, transport, in_guest),
                _ => scenario(
                    &CALLER.get_or_init(|| compile(in_guest)).clone()?,
                    name,
                    transport,
                    in_guest,
                ),
            };
            Trial::test(format!("{transport}::{name}"), test)
                .with_ignored_flag(lack.is_some())
                .with_kind(lack.unwrap_or_default())
        })
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit();
}
