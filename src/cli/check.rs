//! `towline check`: says whether this machine and a peer can work together, how, and how fast.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::json;
use towline::{Batch, Config, Connection, Descriptor, Engine, Region, Transfer};

use super::arguments;
use super::terminal::{duration, printable, rate, say, say_json};

const PROBES: usize = 21;
/// Transfers grow until one takes this long.
const ENOUGH: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Options {
    /// Where any engine listens, as HOST[:PORT] or a ticket
    #[arg(value_name = "ADDR", value_parser = arguments::address)]
    address: String,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(options: Options) -> Result<()> {
    let engine = Engine::new(Config::from_env()?)?;
    let peer = engine.session(&options.address).await?;
    let round_trip = round_trip(&peer).await?;
    let (source, sink) = peer.scratch_grants().await?;
    let region = engine.alloc(source.len().min(4 << 20))?;
    let write = speed(&region, &sink, |batch| peer.write(batch)).await?;
    let read = speed(&region, &source, |batch| peer.read(batch)).await?;
    let (stats, declined) = (peer.stats(), engine.stats().fallbacks.slices);
    let transport = stats.transport.context("the peer has gone")?;
    // The peer logs a goodbye, and not a failure.
    peer.disconnect().await?;

    if options.json {
        let passed_over = stats.passed_over.iter();
        let passed_over = passed_over
            .map(|(transport, reason)| json!({"transport": transport, "reason": reason}));
        return say_json(&json!({
            "peer": peer.peer_address(),
            "transport": transport,
            "encrypted": stats.encrypted,
            "passed_over": passed_over.collect::<Vec<_>>(),
            "slices_over_tcp": declined,
            "round_trip_seconds": round_trip.as_secs_f64(),
            "write_bytes_per_second": write,
            "read_bytes_per_second": read,
        }));
    }
    let line = |label: &str, text: &str| say(format_args!("{label:<15}{}", printable(text)));
    line("peer", &format!("{} answers, and lets us in", peer.peer_address()))?;
    line(
        "transport",
        &format!("{transport}, {}encrypted", if stats.encrypted { "" } else { "not " }),
    )?;
    for (better, reason) in &stats.passed_over {
        line(&format!("not {better}"), reason)?;
    }
    if declined > 0 && transport.is_rdma() {
        line("but", "some bytes went over TCP; `towline info` at each end has advice")?;
    }
    line("round trip", &duration(round_trip))?;
    line("write", &rate(write))?;
    line("read", &rate(read))
}

/// The median.
async fn round_trip(peer: &Connection) -> Result<Duration> {
    let mut times = Vec::new();
    while times.len() < PROBES && times.iter().sum::<Duration>() < 4 * ENOUGH {
        times.push(peer.probe().await?);
    }
    times.sort();
    Ok(times[times.len() / 2])
}

/// In bytes a second. The transfers double in length, so a slow link is not kept busy for long.
async fn speed(
    region: &Region,
    remote: &Descriptor,
    start: impl Fn(Batch) -> Transfer,
) -> Result<f64> {
    let (mut len, mut last) = (256u64 << 10, Duration::ZERO);
    loop {
        let (block, mut batch) = (len.min(region.len()).max(1), Batch::new());
        (0..len / block).for_each(|_| batch.push(region, 0, remote, 0, block));
        let began = Instant::now();
        let moved = start(batch).await?;
        let took = began.elapsed();
        // On a long link, a short transfer takes a round trip or two whatever its length.
        if took >= 8 * ENOUGH || (took >= ENOUGH && last >= ENOUGH / 4 && 2 * took >= 3 * last) {
            return Ok(moved as f64 / took.as_secs_f64());
        }
        (len, last) = (2 * len, took);
    }
}
