//! `towline bench`: times transfers between an initiator and a target, and checks every byte.

mod initiator;
mod report;
mod target;
mod workload;

use std::ffi::OsString;
use std::num::NonZeroU64;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::ValueEnum;
use towline::{Config, Engine, ErrorKind, Transport};

use self::initiator::Initiator;
use self::report::Row;
use self::workload::{Memory, Op, Shape, Workload, name};
use crate::cli::arguments;
use crate::cli::child::{self, Child};
use crate::cli::terminal::progress_bar;

#[derive(clap::Args)]
pub struct Options {
    /// Where `towline bench --listen` waits, as HOST[:PORT] or a ticket [default: start a second process on this host]
    #[arg(value_name = "ADDR", value_parser = arguments::address)]
    address: Option<String>,
    /// Be the far end for other hosts, at HOST[:PORT]
    #[arg(long, value_name = "ADDR", value_parser = arguments::address, conflicts_with_all = ["address", "workload", "block_size", "blocks", "op", "memory", "seconds", "shrink", "json"])]
    pub listen: Option<String>,
    /// With --listen, print a ticket: one word that works as ADDR, and lets in whoever has it
    #[arg(long, requires = "listen")]
    ticket: bool,
    /// Any of local, verbs, libfabric and tcp [default: all that work]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    transport: Vec<Transport>,
    /// Any of weights, kv32k, kv4k, token and ping [default: every one]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = choice::<Workload>)]
    workload: Vec<Workload>,
    /// Measure blocks of this size, such as 72k, in place of the workloads [default with --blocks: 32k]
    #[arg(long, value_name = "SIZE", conflicts_with = "workload", value_parser = towline::parse_size)]
    block_size: Option<u64>,
    /// How many such blocks one transfer has [default with --block-size: 128 MiB of them, and at most 65536]
    #[arg(long, value_name = "N", conflicts_with = "workload", value_parser = towline::parse_size)]
    blocks: Option<u64>,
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
    /// Print JSON, with the seconds per transfer
    #[arg(long)]
    json: bool,
    /// Exit when standard input closes, so as not to outlive the parent
    #[arg(long, hide = true, requires = "listen")]
    child: bool,
}

impl Options {
    /// What to measure, each with its name.
    fn shapes(&self) -> Result<Vec<(String, Shape)>> {
        if self.block_size.or(self.blocks).is_none() {
            let workloads = chosen(Workload::value_variants(), &self.workload);
            return Ok(workloads
                .iter()
                .map(|it| (name(it), it.shape().shrunk(self.shrink)))
                .collect());
        }
        let len = self.block_size.unwrap_or(32 << 10);
        let blocks = self.blocks.unwrap_or(((128 << 20) / len.max(1)).clamp(1, 1 << 16));
        Ok(vec![("custom".into(), Shape { blocks, len }.shrunk(self.shrink).check()?)])
    }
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

pub async fn run(options: Options, program: &[OsString]) -> Result<()> {
    let (mut config, workloads) = (Config::from_env()?, options.shapes()?);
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
                None => {
                    let words = format!(
                        "bench --child --ticket --listen 127.0.0.1:0 --transport {transport}"
                    );
                    let (ticket, child) = Child::start(program, &Vec::from_iter(words.split(' ')))?;
                    (ticket, Some(child))
                }
            };
            let engine = Engine::new(config.clone())?;
            let initiator = Initiator::connect(&engine, &address, options.memory).await?;
            for (workload, shape) in &workloads {
                for &op in &ops {
                    bar.set_message(format!("{transport} {workload} {}", name(&op)));
                    let times = initiator.measure(*shape, op, options.seconds).await?;
                    rows.push(Row::new(initiator.transport()?, workload, *shape, op, &times));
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
