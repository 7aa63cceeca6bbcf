//! What the engine itself costs for each block and slice, with no bytes moving.

// These are private to the library, and depend on nothing else in it.
#[allow(dead_code)]
#[path = "../src/wire/slicing.rs"]
mod slicing;
#[allow(dead_code, unused_imports)]
#[path = "../src/sync/mod.rs"]
mod sync;

use std::hint::black_box;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use towline::{Access, Batch, Config, Engine};

use slicing::{BlockList, Place, Run};

const BLOCKS: u64 = 16_384;
const LEN: u64 = 4096;

fn scattered(index: u64) -> u64 {
    index * 7919 % BLOCKS * LEN
}

fn submission(criterion: &mut Criterion) {
    let engine = Engine::new(Config::default()).unwrap();
    let regions = [(); 64].map(|()| engine.alloc(BLOCKS * LEN).unwrap());
    let grants = regions.each_ref().map(|region| region.grant(.., Access::Write).unwrap());
    let remotes = grants.each_ref().map(|grant| grant.descriptor());
    let mut group = criterion.benchmark_group("submission");
    group.throughput(Throughput::Elements(BLOCKS));
    for (name, mask) in [("push, one region", 0), ("push, 64 regions in turn", 63)] {
        group.bench_function(name, |bencher| {
            bencher.iter(|| {
                let mut batch = Batch::new();
                for index in 0..BLOCKS {
                    let layer = index as usize & mask;
                    batch.push(
                        &regions[layer],
                        scattered(index),
                        &remotes[layer],
                        index * LEN,
                        LEN,
                    );
                }
                batch
            });
        });
    }
    group.throughput(Throughput::Elements(1));
    group.bench_function("grant and drop", |bencher| {
        bencher.iter(|| regions[0].grant(..LEN, Access::Write))
    });
    let peer = futures::executor::block_on(async {
        engine.session(engine.listen("127.0.0.1:0").await?.local_addr()).await
    });
    let peer = peer.unwrap();
    group.bench_function("empty batch, to the actor and back", |bencher| {
        bencher.iter(|| peer.write(Batch::new()).wait().unwrap());
    });
}

fn slicing(criterion: &mut Criterion) {
    let places: Vec<Place> =
        (0..BLOCKS).map(|index| Place { local: scattered(index), remote: index * LEN }).collect();
    let list =
        BlockList { runs: &[Run { region: 0, grant: 0, len: LEN, first: 0 }], places: &places };
    let mut group = criterion.benchmark_group("slicing");
    group.throughput(Throughput::Elements(BLOCKS)).bench_function("cut and walk", |bencher| {
        bencher.iter(|| {
            let mut rest = list.cut(0, 0, BLOCKS * LEN);
            while rest.bytes() > 0 {
                for group in rest.split_front(list, 1 << 20, 4096).groups(list) {
                    for block in group.local().zip(group.remote()) {
                        black_box(block);
                    }
                }
            }
        });
    });
}

fn counter(criterion: &mut Criterion) {
    const SLICES: u64 = 64;
    let mut group = criterion.benchmark_group("counter");
    group.throughput(Throughput::Elements(SLICES)).bench_function(
        "lease and count down",
        |bencher| {
            bencher.iter(|| {
                let counter = sync::Counter::<()>::new(SLICES);
                for _ in 0..SLICES {
                    drop(counter.gate().enter());
                    counter.advance(1, |_| {});
                }
                counter.outcome()
            });
        },
    );
}

criterion_group!(benches, submission, slicing, counter);
criterion_main!(benches);
