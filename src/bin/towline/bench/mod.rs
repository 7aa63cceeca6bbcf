//! `towline bench`: times transfers between an initiator and a target, and checks every byte.

mod child;
mod initiator;
mod report;
mod target;
mod workload;

use std::num::NonZeroU64;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::ValueEnum;
use towline::{Config, Engine, ErrorKind, Transport};

use self::child::Child;
use self::initiator::Initiator;
use self::report::Row;
use self::workload::{Memory, Op, Workload, name};
use crate::terminal::progress_bar;

#[derive(clap::Args)]
pub struct Options {
    /// Where `towline bench --listen` waits, as HOST:PORT or a ticket [default: start a second process on this host]
    #[arg(value_name = "ADDR")]
    address: Option<String>,
    /// Be the far end for other hosts, at HOST:PORT
    #[arg(long, value_name = "ADDR", conflicts_with_all = ["address", "workload", "op", "memory", "seconds", "shrink", "json"])]
    pub listen: Option<String>,
    /// With --listen, print a ticket: one word that works as ADDR, and lets in whoever has it
    #[arg(long, requires = "listen")]
    ticket: bool,
    /// Any of local, verbs and tcp [default: all that work]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    transport: Vec<Transport>,
    /// Any of weights, kv32k, kv4k, token and ping [default: every one]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = choice::<Workload>)]
    workload: Vec<Workload>,
    /// Any of write and read [default: both]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = choice::<Op>)]
    op: Vec<Op>,
    /// Where the blocks are at both ends: allocated, lent or gpu
    #[arg(long, value_name = "KIND", default_value = "allocated", value_parser = choice::<Memory>)]
    memory: Memory,
    /// How long to measure each row
    #[arg(long, default_value = "1", value_parser = seconds, allow_negative_numbers = true)]
    seconds: Duration,
    /// Move only one in N of each workload's blocks, for slow links
    #[arg(long, value_name = "N", default_value = "1")]
    shrink: NonZeroU64,
    /// Print JSON, with the median seconds per transfer
    #[arg(long)]
    json: bool,
    /// Exit when standard input closes, so as not to outlive the parent
    #[arg(long, hide = true, requires = "listen")]
    child: bool,
}

fn choice<T: ValueEnum>(text: &str) -> Result<T> {
    T::from_str(text.trim(), true).map_err(|_| {
        let names: Vec<String> = T::value_variants().iter().map(name).collect();
        anyhow!("it takes {}", names.join(", "))
    })
}

fn seconds(text: &str) -> Result<Duration> {
    let number = text.trim().trim_end_matches(['s', 'S']).trim_end().parse().ok();
    let number = number.filter(|seconds: &f64| (0.0..=3600.0).contains(seconds));
    number
        .map(Duration::from_secs_f64)
        .ok_or_else(|| anyhow!("it takes a number from 0 to 3600, such as 0.5"))
}

/// The values of `all` that were chosen, each once, or all of them if none was.
fn chosen<T: Copy + PartialEq>(all: &[T], chosen: &[T]) -> Vec<T> {
    all.iter().copied().filter(|value| chosen.is_empty() || chosen.contains(value)).collect()
}

/// Whether the error means that a transport cannot be used after all. It may work here while the peer
/// lacks it, or while the pool cannot be pinned.
fn is_lack_of_transport(error: &anyhow::Error) -> bool {
    use ErrorKind::{LimitExceeded, Unreachable, Unsupported};
    error.downcast_ref().is_some_and(|error: &towline::Error| {
        matches!(error.kind(), Unsupported | Unreachable | LimitExceeded)
    })
}

pub async fn run(options: Options) -> Result<()> {
    let mut config = Config::from_env()?;
    for transport in &options.transport {
        transport
            .probe_with(&config)
            .map_err(|reason| anyhow!("the {transport} transport is unavailable: {reason}"))?;
    }
    if !options.transport.is_empty() {
        config.transports = options.transport.clone();
    }
    if let Some(address) = &options.listen {
        return tokio::select! {
            result = target::run(config, address, options.ticket) => result,
            () = child::orphaned(), if options.child => Ok(()),
        };
    }
    let driver = Engine::new(config.clone())?.io_driver();

    let mut transports = chosen(Transport::ALL, &config.transports);
    transports.retain(|transport| transport.probe_with(&config).is_ok());
    let workloads = chosen(Workload::value_variants(), &options.workload);
    let ops = chosen(Op::value_variants(), &options.op);
    let bar = progress_bar(
        (transports.len() * workloads.len() * ops.len()) as u64,
        "{msg:20} [{wide_bar}] {pos}/{len}",
    )?;
    let mut rows = Vec::new();
    for &transport in &transports {
        config.transports = vec![transport];
        let measured = async {
            let (address, _child) = match &options.address {
                Some(address) => (address.clone(), None),
                None => Child::start(transport).map(|(address, child)| (address, Some(child)))?,
            };
            let engine = Engine::new(config.clone())?;
            let initiator = Initiator::connect(&engine, &address, options.memory).await?;
            for &workload in &workloads {
                for &op in &ops {
                    bar.set_message(format!("{transport} {} {}", name(&workload), name(&op)));
                    let median =
                        initiator.measure(workload, options.shrink, op, options.seconds).await?;
                    rows.push(Row::new(
                        initiator.transport()?,
                        workload,
                        options.shrink,
                        op,
                        median,
                    ));
                    bar.inc(1);
                }
            }
            anyhow::Ok(())
        };
        let optional = options.transport.is_empty() && Some(&transport) != transports.last();
        match measured.await {
            Err(error) if optional && is_lack_of_transport(&error) => {
                bar.suspend(|| tracing::warn!("skipping {transport}: {error:#}"));
            }
            result => result?,
        }
    }
    drop(bar);
    if options.json { report::json(&rows) } else { report::table(&rows, &config, driver) }
}
