//! Random shapes, layouts and shards, checked against a copy that goes value by value.

use fastrand::Rng;
use towline::weights::*;
use towline::*;

use super::Node;
use crate::support::*;

crate::scenarios![
    any_slice_in_any_layout_is_fetched_exactly,
    a_batch_repeats_a_block_along_its_axes
];

/// A shard in memory with random gaps, and a random order and direction of its axes.
struct Laid {
    start: Vec<u64>,
    shape: Vec<u64>,
    strides: Vec<i64>,
    origin: i64,
    bytes: Vec<u8>,
}

impl Laid {
    fn new(random: &mut Rng, start: Vec<u64>, shape: Vec<u64>, item: u64) -> Self {
        let mut axes: Vec<usize> = (0..shape.len()).rev().collect();
        let is_plain = random.bool();
        let mut seldom = || !is_plain && random.u8(..4) == 0;
        let (mut strides, mut origin, mut stride) = (vec![0; shape.len()], 3, item as i64);
        if seldom() || seldom() {
            axes.reverse();
        }
        for axis in axes {
            stride *= if seldom() { 2 } else { 1 };
            strides[axis] = stride;
            if seldom() {
                (strides[axis], origin) =
                    (-stride, origin + stride * (shape[axis].max(1) as i64 - 1));
            }
            stride *= shape[axis].max(1) as i64;
        }
        Self { start, shape, strides, origin, bytes: noise(random.u64(..), stride as u64 + 3) }
    }

    /// Puts in the shard's values, from those of the whole tensor in C order.
    fn fill(&mut self, whole: &[u64], values: &[u8], item: usize) {
        for nth in 0..self.shape.iter().product() {
            let (mut rest, mut at, mut from, mut step) = (nth, self.origin, 0, 1);
            for axis in (0..whole.len()).rev() {
                let index = rest % self.shape[axis];
                (at, from) = (
                    at + index as i64 * self.strides[axis],
                    from + (self.start[axis] + index) * step,
                );
                (rest, step) = (rest / self.shape[axis], step * whole[axis]);
            }
            self.bytes[at as usize..][..item]
                .copy_from_slice(&values[from as usize * item..][..item]);
        }
    }

    fn tensor(&self, engine: &Engine, dtype: DType, whole: &[u64]) -> Tensor {
        Tensor::new(&filled(engine, &self.bytes), self.origin as u64, dtype, &self.shape)
            .strides(&self.strides)
            .shard(whole, &self.start)
    }
}

async fn any_slice_in_any_layout_is_fetched_exactly(path: Path) {
    let shapes: [&[u64]; 9] = [
        &[],
        &[0, 5],
        &[7],
        &[70_001],
        &[33, 17],
        &[300, 700],
        &[2, 70_000],
        &[3, 150, 600],
        &[5, 1, 4, 3],
    ];
    let (trainers, replica) =
        ([Node::start(path).await, Node::start(path).await], Node::start(path).await);
    for seed in 0..if path.name == "tcp_epoll" { 24 } else { shrunk(2, 2) } {
        let (mut random, mut published, mut into, mut expected) =
            (Rng::with_seed(seed), [vec![], vec![]], vec![], vec![]);
        for (name, whole) in
            shapes.into_iter().enumerate().filter(|(_, whole)| !in_guest() || whole.len() != 3)
        {
            let dtype = [DType::F8E4M3, DType::BF16, DType::F32][random.usize(..3)];
            let (item, zeros) = (dtype.size(), vec![0; whole.len()]);
            let values = noise(random.u64(..), whole.iter().product::<u64>() * item);
            let mut shards = [(zeros.clone(), whole.to_vec()), (zeros, whole.to_vec())];
            if let Some(axis) = random.choice(0..whole.len()) {
                let cut = random.u64(..=whole[axis]);
                (shards[0].1[axis], shards[1].0[axis], shards[1].1[axis]) =
                    (cut, cut, whole[axis] - cut);
            }
            for (rank, (start, shape)) in shards.into_iter().enumerate() {
                let mut laid = Laid::new(&mut random, start, shape, item);
                laid.fill(whole, &values, item as usize);
                published[rank]
                    .push((name.to_string(), laid.tensor(&trainers[rank].engine, dtype, whole)));
            }
            let slice = |&len: &u64| match (random.bool(), random.u64(..=len / 2)) {
                (true, _) => (0, len),
                (false, start) => (start, len - start - random.u64(..=len / 3)),
            };
            let (start, shape) = whole.iter().map(slice).unzip();
            let mut laid = Laid::new(&mut random, start, shape, item);
            into.push((name.to_string(), laid.tensor(&replica.engine, dtype, whole)));
            laid.fill(whole, &values, item as usize);
            expected.push((laid.shape.iter().product::<u64>() * item, laid.bytes));
        }
        let options = if seed % 2 == 0 {
            PublishOptions::new()
        } else {
            PublishOptions::new().without_checksums()
        };
        let mut publications = Vec::new();
        for (trainer, tensors) in trainers.iter().zip(published) {
            publications
                .push(trainer.weights.publish("policy", tensors, options.clone()).await.unwrap());
        }
        let sources = trainers.iter().map(|trainer| &trainer.address);
        let fetched = replica
            .weights
            .fetch(sources, "policy", into.clone(), FetchOptions::new())
            .await
            .unwrap();
        assert_eq!(
            fetched.report().from_publishers,
            expected.iter().map(|(len, _)| len).sum::<u64>()
        );
        for ((name, tensor), (_, bytes)) in into.iter().zip(&expected) {
            assert!(contents(tensor.region()) == *bytes, "seed {seed}, tensor {name}");
        }
    }
}

async fn a_batch_repeats_a_block_along_its_axes(path: Path) {
    let pair = path.pair(KIB).await;
    let read = |axes: &[Stride]| {
        let mut batch = Batch::new();
        batch.push_strided(&pair.local, 1, &pair.descriptor, 7, 3, axes);
        pair.connection.read(batch)
    };
    let (planes, rows) =
        (Stride { count: 2, local: 12, remote: 500 }, Stride { count: 4, local: 3, remote: 10 });
    assert_eq!(read(&[planes, Stride { count: 0, ..rows }]).await.unwrap(), 0);
    fails(read(&[Stride { remote: u64::MAX, ..rows }]).await, ErrorKind::OutOfBounds);
    fails(read(&[Stride { count: u64::MAX, ..rows }, planes]).await, ErrorKind::LimitExceeded);
    assert_eq!(read(&[planes, rows]).await.unwrap(), 24);
    let (mut expected, remote) = (noise(1, KIB), noise(2, KIB));
    for block in 0..8 {
        expected[1 + 3 * block..][..3]
            .copy_from_slice(&remote[7 + block / 4 * 500 + block % 4 * 10..][..3]);
    }
    assert_holds(&pair.local, &expected);
}
