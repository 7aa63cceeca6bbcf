//! The CPU that each RDMA transport spends on a block, against a device that completes at once.
//!
//! `cargo bench --bench rdma_cost`. It needs the headers of libibverbs and libfabric, and no device.
//! The time is that of every thread of both engines, from the first `push` to the caller's wake-up.

#[path = "../tests/common/counting.rs"]
mod counting;

use std::error::Error;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use towline::{Access, Batch, Config, Connection, Engine, Transfer, Transport};

const BLOCKS: u64 = 16_384;
const LEN: u64 = 4096;
const BATCHES: u64 = 300;
const ROUNDS: usize = 9;
const LIBRARY: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/instant");

fn cpu() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

fn main() -> Result<(), Box<dyn Error>> {
    // Without a real EFA device, an engine needs this in order to load libfabric.
    if std::env::var_os("FI_PROVIDER").is_none() {
        return Err(Command::new(std::env::current_exe()?).env("FI_PROVIDER", "efa").exec().into());
    }
    println!(
        "medians of {ROUNDS} rounds of {BATCHES} batches of {BLOCKS} blocks of {LEN} bytes, for each block"
    );
    println!(
        "{:11}{:8}{:8}{:>9}{:>9}{:>14}",
        "transport", "op", "regions", "CPU, ns", "wall, ns", "allocations"
    );
    measure(Transport::Verbs, "benches/instant_verbs.c")?;
    measure(Transport::Libfabric, "tests/promises/support/simulated/efa.c")
}

fn measure(transport: Transport, source: &str) -> Result<(), Box<dyn Error>> {
    let (library, mut compiler) = (format!("{LIBRARY}_{transport}.so"), Command::new("cc"));
    compiler.args(["-O2", "-shared", "-fPIC", "-DINSTANT", source, "-o", &library]);
    if !compiler.current_dir(env!("CARGO_MANIFEST_DIR")).status()?.success() {
        return Err("cannot build the device".into());
    }
    let mut config = Config::default();
    (config.transports, config.rdma_library) = (vec![transport], library.into());
    config.libfabric_library = config.rdma_library.clone();
    let (near, far) = (Engine::new(config.clone())?, Engine::new(config)?);
    let peer = futures::executor::block_on(async {
        near.session(far.listen("127.0.0.1:0").await?.local_addr()).await
    })?;
    // Every other slot, in a scattered order, so that no two blocks merge.
    let places: Vec<(u64, u64)> = (0..BLOCKS)
        .map(|index| (index * 7919 % BLOCKS * 2 * LEN, index * 5987 % BLOCKS * 2 * LEN))
        .collect();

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
        println!("{transport:11}{op:8}{regions:<8}{cpu:9.1}{wall:9.1}{allocations:14.3}");
    }
    Ok(())
}
