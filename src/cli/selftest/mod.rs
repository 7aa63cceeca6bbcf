//! `towline selftest`: tests the promises between two processes, on each transport and each kind of memory that
//! this machine has.

mod checks;
mod memory;
mod peer;

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use towline::{Config, Engine, Gpu, GpuVendor, Transport};

use self::checks::Checks;
use crate::cli::child::{self, Child};
use crate::cli::terminal::{printable, say, say_json};

const TIME_LIMIT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Options {
    /// Any of local, verbs, libfabric and tcp [default: all that work]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    transport: Vec<Transport>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Be the second process, until standard input closes
    #[arg(long, hide = true)]
    child: bool,
    /// The second process's GPU
    #[arg(long, hide = true, requires = "child")]
    gpu: Option<u32>,
}

pub async fn run(options: Options, program: &[OsString]) -> Result<()> {
    let mut config = Config::from_env()?;
    let is_named = !options.transport.is_empty();
    if is_named {
        config.transports = options.transport;
    }
    if options.child {
        return tokio::select! {
            result = peer::run(config, options.gpu) => result,
            () = child::orphaned() => Ok(()),
        };
    }
    let (gpus, mut rows) = (Gpu::list().unwrap_or_default(), Vec::new());
    for &transport in Transport::ALL.iter().filter(|it| config.transports.contains(it)) {
        if let Err(reason) = transport.probe_with(&config) {
            ensure!(!is_named, "the {transport} transport is unavailable: {reason}");
            continue;
        }
        // Each GPU is tried against the next. No NIC of the host reaches Ascend's memory.
        let pairs = gpus.iter().zip(gpus.iter().cycle().skip(1));
        let pairs =
            pairs.filter(|(gpu, _)| !(transport.is_rdma() && gpu.vendor == GpuVendor::Ascend));
        for pair in
            [None].into_iter().chain(pairs.map(|(ours, theirs)| Some([ours.index, theirs.index])))
        {
            let memory =
                pair.map_or("host".into(), |[ours, theirs]| format!("GPU {ours} and {theirs}"));
            let trial =
                tokio::time::timeout(TIME_LIMIT, try_one(&config, transport, pair, program));
            let outcome = trial.await.context("it did not end within a minute").flatten();
            let outcome = outcome.map_err(|error| printable(&format!("{error:#}")));
            if !options.json {
                let verdict = outcome
                    .as_ref()
                    .map_or_else(|why| format!("FAILED: {why}"), |way| format!("ok, {way}"));
                say(format_args!("{transport:<11}{memory:<15}{verdict}"))?;
            }
            let (way, failure) = (outcome.as_ref().ok(), outcome.as_ref().err());
            rows.push(
                json!({"transport": transport, "gpus": pair, "way": way, "failure": failure}),
            );
        }
    }
    if options.json {
        say_json(&json!({"results": rows}))?;
    }
    let failed = rows.iter().filter(|row| !row["failure"].is_null()).count();
    ensure!(!rows.is_empty(), "no transport works here, and `towline info` says why");
    ensure!(failed == 0, "{failed} of {} tests have failed", rows.len());
    Ok(())
}

/// Says how the bytes went.
async fn try_one(
    config: &Config,
    transport: Transport,
    gpus: Option<[u32; 2]>,
    program: &[OsString],
) -> Result<String> {
    let mut config = config.clone();
    config.transports = vec![transport];
    let engine = Engine::new(config)?;
    let region = memory::allocate(&engine, gpus.map(|[ours, _]| ours))?;
    let gpu = gpus.map(|[_, theirs]| format!(" --gpu {theirs}")).unwrap_or_default();
    let words = format!("selftest --child --transport {transport}{gpu}");
    let (ticket, child) = Child::start(program, &Vec::from_iter(words.split(' ')))?;
    let peer = engine.session(&ticket).await?;
    let remote = peer.lookup(peer::MEMORY).await?;
    Checks { engine, region, peer, remote }.run(child).await
}
