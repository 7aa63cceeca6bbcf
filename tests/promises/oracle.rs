//! Random operations, checked against plain arrays. `SEED=n` replays one run.

use std::ops::Range;

use fastrand::Rng;
use towline::*;

use crate::support::*;

crate::scenarios![random_operations_match_plain_arrays];

const REGIONS: usize = 3;
const LEN: u64 = 512 * KIB;

struct Side {
    _engine: Engine,
    connection: Connection,
    regions: Vec<Region>,
    arrays: Vec<Vec<u8>>,
    grants: Vec<Known>,
}

struct Known {
    grant: Grant,
    region: usize,
    start: u64,
    revoked: bool,
}

impl Side {
    fn new(engine: Engine, connection: Connection, random: &mut Rng) -> Self {
        let arrays: Vec<Vec<u8>> = (0..REGIONS).map(|_| noise(random.u64(..), LEN)).collect();
        let regions = arrays.iter().map(|bytes| filled(&engine, bytes)).collect();
        Self { _engine: engine, connection, regions, arrays, grants: Vec::new() }
    }

    fn grant(&mut self, region: usize, random: &mut Rng) {
        let (start, end) = (random.u64(..KIB), LEN - random.u64(..KIB));
        let grant = self.regions[region].grant(start..end, Access::ReadWrite).unwrap();
        self.grants.push(Known { grant, region, start, revoked: false });
    }
}

/// Disjoint ranges clear of the ends of a region, of one order of size, and often neighbours.
fn ranges(random: &mut Rng) -> Vec<Range<u64>> {
    let (scale, count) = (1 << random.u32(..19), 1 << random.u32(..13));
    let (mut ranges, mut at) = (Vec::new(), KIB);
    while ranges.len() < count && at < LEN - KIB {
        let end = (at + random.u64(..=scale)).min(LEN - KIB);
        ranges.push(at..end);
        at = end + if random.bool() { 0 } else { random.u64(..=scale) };
    }
    if random.bool() {
        random.shuffle(&mut ranges);
    }
    ranges
}

fn span(start: u64, len: u64) -> Range<usize> {
    start as usize..(start + len) as usize
}

async fn one_sided(near: &mut Side, far: &mut Side, random: &mut Rng) {
    let writes = random.bool();
    let live: Vec<&Known> = far.grants.iter().filter(|known| !known.revoked).collect();
    let (mut batch, mut bytes) = (Batch::new(), 0);
    let (mut local, mut known) = (0, live[0]);
    for range in ranges(random) {
        if random.u8(..8) == 0 {
            (local, known) = (random.usize(..REGIONS), live[random.usize(..live.len())]);
        }
        // Destinations never overlap. Sources may.
        let len = range.end - range.start;
        let source = if random.bool() { range.start } else { random.u64(KIB..=LEN - KIB - len) };
        let (here, there) = if writes { (source, range.start) } else { (range.start, source) };
        batch.push(&near.regions[local], here, &known.grant.descriptor(), there - known.start, len);
        let (here, there) = (
            &mut near.arrays[local][span(here, len)],
            &mut far.arrays[known.region][span(there, len)],
        );
        if writes {
            there.copy_from_slice(here)
        } else {
            here.copy_from_slice(there)
        }
        bytes += len;
    }
    let transfer = if writes { near.connection.write(batch) } else { near.connection.read(batch) };
    assert_eq!(transfer.await.unwrap(), bytes);
}

async fn two_sided(near: &mut Side, far: &mut Side, random: &mut Rng) {
    let mut blocks = |side: &Side| {
        let places: Vec<_> =
            ranges(random).into_iter().map(|range| (random.usize(..REGIONS), range)).collect();
        let mut blocks = Blocks::new();
        places.iter().for_each(|(region, range)| {
            blocks.push(&side.regions[*region], range.start, range.end - range.start)
        });
        let bytes = places
            .into_iter()
            .flat_map(|(region, range)| range.map(move |at| (region, at as usize)));
        (blocks, bytes.collect::<Vec<_>>())
    };
    let ((message, from), (buffer, to)) = (blocks(near), blocks(far));
    let (sent, received) = tokio::join!(near.connection.send(message), far.connection.recv(buffer));
    for result in [sent, received] {
        let expected = if from.len() <= to.len() {
            Ok(from.len() as u64)
        } else {
            Err(ErrorKind::MessageTooLarge)
        };
        assert_eq!(result.map_err(|error| error.kind()), expected);
    }
    if from.len() <= to.len() {
        from.into_iter()
            .zip(to)
            .for_each(|(from, to)| far.arrays[to.0][to.1] = near.arrays[from.0][from.1]);
    }
}

async fn run(path: Path, seed: u64) {
    let mut random = Rng::with_seed(seed);
    let mut engine = || {
        path.engine_with(|config| {
            config.tcp_lanes = random.usize(1..=LANES);
            config.tcp_max_lanes = random.usize(1..=2 * LANES);
            config.tcp_slice_size = (4096 << random.u32(..10)) + random.u64(..100);
            config.tcp_window = 4096 << random.u32(..12);
            config.rdma_queue_pairs = Some(random.usize(1..=8));
            config.rdma_outstanding = random.usize(2..300);
            config.rdma_requests_per_post = random.usize(2..100);
            config.rdma_slice_size = random.u64(..2) * random.u64(KIB..MIB);
            config.rdma_fragment_limit = random.u64(..8 * KIB);
            (config.rdma_sge, config.rdma_inline_size) = (random.usize(1..=32), random.u64(..=KIB));
            (config.rdma_workers, config.rdma_poll_batch) =
                (random.usize(1..=2), random.usize(1..=64));
        })
    };
    let pair = Pair::new(engine(), engine(), 1, false).await;
    let back = pair.listener.accept().await.unwrap();
    let mut sides = [
        Side::new(pair.initiator, pair.connection, &mut random),
        Side::new(pair.target, back, &mut random),
    ];
    sides
        .iter_mut()
        .for_each(|side| (0..REGIONS).for_each(|region| side.grant(region, &mut random)));
    for _ in 0..100 {
        random.shuffle(&mut sides);
        let [near, far] = &mut sides;
        match random.u8(..10) {
            0 => {
                let (index, region) = (random.usize(..far.grants.len()), random.usize(..REGIONS));
                far.grant(region, &mut random);
                let known = &mut far.grants[index];
                known.grant.revoke().await.unwrap();
                known.revoked = true;
                let batch =
                    Batch::single(&near.regions[0], 0, &known.grant.descriptor(), 0, LEN / 2);
                let transfer = if random.bool() {
                    near.connection.write(batch)
                } else {
                    near.connection.read(batch)
                };
                fails(transfer.await, ErrorKind::Revoked);
            }
            1 => {
                let region = random.usize(..REGIONS);
                near.arrays[region] = noise(random.u64(..), LEN);
                near.regions[region].copy_in(0, &near.arrays[region]).unwrap();
            }
            2..5 => two_sided(near, far, &mut random).await,
            _ => one_sided(near, far, &mut random).await,
        }
        for side in &sides {
            side.regions
                .iter()
                .zip(&side.arrays)
                .for_each(|(region, array)| assert_holds(region, array));
        }
    }
}

async fn random_operations_match_plain_arrays(path: Path) {
    let seeds = std::env::var("SEED")
        .map_or(0..=shrunk(11, 8), |seed| seed.parse().map(|seed| seed..=seed).unwrap());
    for seed in seeds {
        eprintln!("SEED={seed}");
        run(path, seed).await;
    }
}
