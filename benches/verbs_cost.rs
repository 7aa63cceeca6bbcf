//! The CPU that the verbs transport spends on a block, against a device that completes at once.
//!
//! `cargo bench --bench verbs_cost`. It needs `infiniband/verbs.h`, and no RDMA device. The time is
//! that of every thread of both engines, from the first `push` to the caller's wake-up.

#[path = "../tests/common/counting.rs"]
mod counting;

use std::error::Error;
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use towline::{Access, Batch, Config, Connection, Engine, Transfer, Transport};

const BLOCKS: u64 = 16_384;
const LEN: u64 = 4096;
const BATCHES: u64 = 300;
const ROUNDS: usize = 9;
const LIBRARY: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/instant_verbs.so");

fn cpu() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

fn main() -> Result<(), Box<dyn Error>> {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/instant_verbs.c");
    if !Command::new("cc")
        .args(["-O2", "-shared", "-fPIC", source, "-o", LIBRARY])
        .status()?
        .success()
    {
        return Err("cannot build the device".into());
    }
    let mut config = Config::default();
    (config.transports, config.rdma_library) = (vec![Transport::Verbs], LIBRARY.into());
    let (near, far) = (Engine::new(config.clone())?, Engine::new(config)?);
    let peer = futures::executor::block_on(async {
        near.session(far.listen("127.0.0.1:0").await?.local_addr()).await
    })?;
    // Every other slot, in a scattered order, so that no two blocks merge.
    let places: Vec<(u64, u64)> = (0..BLOCKS)
        .map(|index| (index * 7919 % BLOCKS * 2 * LEN, index * 5987 % BLOCKS * 2 * LEN))
        .collect();

    println!(
        "medians of {ROUNDS} rounds of {BATCHES} batches of {BLOCKS} blocks of {LEN} bytes, for each block"
    );
    println!("{:8}{:8}{:>9}{:>9}{:>14}", "op", "regions", "CPU, ns", "wall, ns", "allocations");
    for (op, start, regions) in [
        ("write", Connection::write as fn(&_, _) -> Transfer, 1),
        ("read", Connection::read, 1),
        ("write", Connection::write, 64),
    ] {
        let layer = |_| {
            let grant = far.alloc(2 * BLOCKS * LEN)?.grant(.., Access::ReadWrite)?;
            Ok((near.alloc(2 * BLOCKS * LEN)?, grant.descriptor(), grant))
        };
        let layers: Vec<_> = (0..regions).map(layer).collect::<towline::Result<_>>()?;
        let round = |_| {
            let (cpu_before, began, allocations) = (cpu(), Instant::now(), counting::allocations());
            for _ in 0..BATCHES {
                let mut batch = Batch::with_capacity(places.len());
                for ((local, remote, _), places) in
                    layers.iter().zip(places.chunks(places.len() / regions))
                {
                    places.iter().for_each(|&(from, to)| batch.push(local, from, remote, to, LEN));
                }
                start(&peer, batch).wait()?;
            }
            let totals = [
                (cpu() - cpu_before).as_nanos(),
                began.elapsed().as_nanos(),
                (counting::allocations() - allocations).into(),
            ];
            Ok(totals.map(|total| total as f64 / (BATCHES * BLOCKS) as f64))
        };
        let mut rounds: Vec<[f64; 3]> = (0..ROUNDS).map(round).collect::<towline::Result<_>>()?;
        rounds.sort_by(|a, b| a[0].total_cmp(&b[0]));
        let [cpu, wall, allocations] = rounds[ROUNDS / 2];
        println!("{op:8}{regions:<8}{cpu:9.1}{wall:9.1}{allocations:14.3}");
    }
    Ok(())
}
