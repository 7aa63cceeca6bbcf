//! Publishing and fetching tensors: types, versions, failures and deltas.

pub mod broadcast;
pub mod files;
pub mod layouts;

use std::pin::pin;

use futures::FutureExt;
use towline::weights::*;
use towline::*;

use crate::support::*;

crate::scenarios![
    a_mismatch_names_the_tensor_before_any_byte_moves on Once,
    a_change_after_publishing_is_never_a_silent_mixture,
    a_withdrawal_spoils_a_fetch_and_lets_no_later_byte_out on Lanes,
    a_dropped_fetch_writes_no_more on Lanes,
    a_reader_waits_for_the_next_version_at_every_source on Once,
    a_source_that_is_lost_is_done_without on Lanes,
    tied_tensors_move_once on Once,
    sources_that_disagree_are_refused on Once,
    a_tie_is_checked_across_the_stages_of_a_pipeline on Once,
    a_reader_with_the_version_before_fetches_only_what_changed,
];

pub struct Node {
    pub engine: Engine,
    pub weights: Weights,
    pub address: String,
}

impl Node {
    pub async fn start(path: Path) -> Self {
        let engine = path.engine();
        let address = engine.listen("127.0.0.1:0").await.unwrap().local_addr().to_string();
        Self { weights: Weights::new(&engine).unwrap(), engine, address }
    }

    /// A matrix of bf16 with 512 columns.
    pub fn matrix(&self, bytes: &[u8]) -> Tensor {
        Tensor::new(&filled(&self.engine, bytes), 0, DType::BF16, &[bytes.len() as u64 / KIB, 512])
    }

    pub async fn publish(&self, tensor: &Tensor, options: PublishOptions) -> Publication {
        self.weights.publish("policy", [("w", tensor.clone())], options).await.unwrap()
    }

    pub async fn fetch(
        &self,
        source: impl ToString,
        into: &Tensor,
        options: FetchOptions,
    ) -> Result<Fetched> {
        self.weights.fetch([source], "policy", [("w", into.clone())], options).await
    }
}

async fn a_mismatch_names_the_tensor_before_any_byte_moves(path: Path) {
    let (trainer, replica) = (Node::start(path).await, Node::start(path).await);
    let (theirs, ours) =
        (filled(&trainer.engine, &noise(1, KIB)), filled(&replica.engine, &noise(2, KIB)));
    let published = [
        ("good", Tensor::new(&theirs, 0, DType::U8, &[8])),
        ("w", Tensor::new(&theirs, 8, DType::F32, &[4, 8]).shard(&[8, 8], &[0, 0])),
    ];
    let _published =
        trainer.weights.publish("policy", published, PublishOptions::new()).await.unwrap();
    let at_8 = |dtype, shape: &[u64]| Tensor::new(&ours, 8, dtype, shape);
    let right = || at_8(DType::F32, &[4, 8]).shard(&[8, 8], &[0, 0]);
    let cases = [
        (
            vec![("w", at_8(DType::BF16, &[8, 8]))],
            "\"w\": its type is float32 at the source, but bfloat16 here",
        ),
        (
            vec![("w", at_8(DType::F32, &[4, 16]))],
            "\"w\": its shape is [8, 8] at the source, but [4, 16] here",
        ),
        (vec![("w", at_8(DType::F32, &[8, 8]))], "\"w\": no source has its slice [4:8, 0:8]"),
        (
            vec![("w", right()), ("v", Tensor::new(&ours, 512, DType::U8, &[1]))],
            "\"v\": the source has no such tensor",
        ),
        (vec![], "\"w\": the source has it"),
        (vec![("w", right().strides(&[0, 4]))], "\"w\": it cannot be written"),
        (vec![("w", right().strides(&[KIB as i64, 4]))], "\"w\": it does not fit"),
        (vec![("w", right().shard(&[8, 8], &[5, 0]))], "\"w\": a shard of shape"),
        (vec![("w", Tensor::new(&ours, 4, DType::F32, &[8, 8]))], "\"w\": it overlaps \"good\""),
        (
            vec![("w", Tensor::new(&ours, 4, DType::F32, &[8, 8]).strides(&[64, 4]))],
            "\"w\": it overlaps \"good\"",
        ),
        (vec![("w", at_8(DType::F32, &[u64::MAX, 8]))], "\"w\": its shape"),
    ];
    let good = || [("good", Tensor::new(&ours, 0, DType::U8, &[8]))];
    for (into, saying) in cases {
        let into = good().into_iter().chain(into);
        let error = replica
            .weights
            .fetch([&trainer.address], "policy", into, FetchOptions::new())
            .await
            .unwrap_err();
        assert!(error.to_string().contains(saying) && !error.is_spoilt(), "{error}");
    }
    fails(
        replica.weights.fetch([&trainer.address], "other", good(), FetchOptions::new()).await,
        ErrorKind::NotFound,
    );
    assert_holds(&ours, &noise(2, KIB));
    replica
        .weights
        .fetch([&trainer.address], "policy", good(), FetchOptions::new().subset())
        .await
        .unwrap();
    assert_holds(&ours, &[&noise(1, KIB)[..8], &noise(2, KIB)[8..]].concat());
}

async fn a_change_after_publishing_is_never_a_silent_mixture(path: Path) {
    let (trainer, replica) = (Node::start(path).await, Node::start(path).await);
    let (theirs, ours) = (trainer.matrix(&noise(1, MIB)), replica.matrix(&noise(2, MIB)));
    let columns = |first| {
        Tensor::new(ours.region(), 0, DType::BF16, &[1024, 128]).shard(&[1024, 512], &[0, first])
    };
    let _published = trainer.publish(&theirs, PublishOptions::new()).await;
    replica.fetch(&trainer.address, &columns(0), FetchOptions::new()).await.unwrap();
    theirs.region().copy_in(MIB - KIB, &[!noise(1, MIB)[(MIB - KIB) as usize]]).unwrap();
    // The publisher has the first slice's checksums already. It notices the change when it makes the last one's.
    for (into, is_spoilt) in [(ours.clone(), true), (columns(0), true), (columns(128), false)] {
        let error = fails(
            replica.fetch(&trainer.address, &into, FetchOptions::new()).await,
            ErrorKind::ChecksumMismatch,
        );
        assert_eq!(
            (error.is_spoilt(), error.to_string().contains("spoilt")),
            (is_spoilt, is_spoilt),
            "{error}"
        );
        assert!(error.to_string().contains("\"w\""), "{error}");
    }
}

/// Starts a fetch of 8 MiB through a proxy, and waits until that holds its values back.
async fn stuck_fetch<'a>(
    replica: &'a Node,
    proxy: &Proxy,
    others: &[&str],
    into: &Tensor,
) -> std::pin::Pin<Box<impl Future<Output = Result<Fetched>> + use<'a>>> {
    let sources: Vec<String> = [proxy.address.to_string()]
        .into_iter()
        .chain(others.iter().map(|it| it.to_string()))
        .collect();
    let half = |name, offset| (name, Tensor::new(into.region(), offset, DType::U8, &[4 * MIB]));
    let mut fetch = Box::pin(replica.weights.fetch(
        sources,
        "policy",
        [half("a", 0), half("b", 4 * MIB)],
        FetchOptions::new(),
    ));
    proxy.allow(Flow::lanes(Flow::Down), 64 * KIB);
    tokio::select! {
        ended = &mut fetch => panic!("{ended:?}"),
        () = proxy.holding(KIB) => fetch,
    }
}

async fn publish_halves(trainer: &Node, options: PublishOptions) -> (Region, Publication) {
    let region = filled(&trainer.engine, &noise(1, 8 * MIB));
    let half = |name, offset| (name, Tensor::new(&region, offset, DType::U8, &[4 * MIB]));
    let published = trainer
        .weights
        .publish("policy", [half("a", 0), half("b", 4 * MIB)], options)
        .await
        .unwrap();
    (region, published)
}

async fn a_withdrawal_spoils_a_fetch_and_lets_no_later_byte_out(path: Path) {
    let (trainer, replica) = (Node::start(path).await, Node::start(path).await);
    let (theirs, published) =
        publish_halves(&trainer, PublishOptions::new().without_checksums()).await;
    let (proxy, ours) =
        (Proxy::to(trainer.address.parse().unwrap()).await, replica.matrix(&noise(2, 8 * MIB)));
    let fetch = stuck_fetch(&replica, &proxy, &[], &ours).await;
    published.withdraw().await;
    theirs.copy_in(0, &noise(3, 8 * MIB)).unwrap();
    proxy.release();
    match fetch.await {
        Ok(_) => assert_holds(ours.region(), &noise(1, 8 * MIB)),
        Err(error) => assert!(
            error.is_spoilt() && error.to_string().contains("nothing is published"),
            "{error}"
        ),
    }
    assert_each_byte_from(ours.region(), &noise(2, 8 * MIB), &noise(1, 8 * MIB));
}

async fn a_dropped_fetch_writes_no_more(path: Path) {
    let (trainer, replica) = (Node::start(path).await, Node::start(path).await);
    let _published = publish_halves(&trainer, PublishOptions::new()).await;
    let (proxy, ours) =
        (Proxy::to(trainer.address.parse().unwrap()).await, replica.matrix(&noise(2, 8 * MIB)));
    drop(stuck_fetch(&replica, &proxy, &[], &ours).await);
    ours.region().copy_in(0, &noise(3, 8 * MIB)).unwrap();
    proxy.release();
    proxy.drained().await;
    assert_holds(ours.region(), &noise(3, 8 * MIB));
}

async fn a_source_that_is_lost_is_done_without(path: Path) {
    let (lost, other, replica) =
        (Node::start(path).await, Node::start(path).await, Node::start(path).await);
    let _published = (
        publish_halves(&lost, PublishOptions::new()).await,
        publish_halves(&other, PublishOptions::new()).await,
    );
    let (proxy, ours) =
        (Proxy::to(lost.address.parse().unwrap()).await, replica.matrix(&noise(2, 8 * MIB)));
    let fetch = stuck_fetch(&replica, &proxy, &[&other.address], &ours).await;
    lost.engine.close();
    proxy.cut(0..=LANES);
    fetch.await.unwrap();
    assert_holds(ours.region(), &noise(1, 8 * MIB));
}

async fn a_reader_waits_for_the_next_version_at_every_source(path: Path) {
    let (trainers, replica) =
        ([Node::start(path).await, Node::start(path).await], Node::start(path).await);
    let publish = async |rank: usize, version: u64| {
        let shard = trainers[rank]
            .matrix(&noise(version, 2 * KIB)[rank * 1024..][..1024])
            .shard(&[2, 512], &[rank as u64, 0]);
        trainers[rank].publish(&shard, PublishOptions::new().version(version)).await
    };
    let (sources, ours) =
        (trainers.each_ref().map(|it| &it.address), replica.matrix(&noise(0, 2 * KIB)));
    let fetch = |options| replica.weights.fetch(sources, "policy", [("w", ours.clone())], options);
    let _first = (publish(0, 7).await, publish(1, 7).await);
    fails(fetch(FetchOptions::new().version(8)).await, ErrorKind::NotFound);
    assert!(
        !fails(fetch(FetchOptions::new().newer_than(7).timeout(SHORT)).await, ErrorKind::TimedOut)
            .is_spoilt()
    );

    let (mut next, mut newest) = (
        pin!(fetch(FetchOptions::new().newer_than(7))),
        pin!(replica.weights.describe(sources, "policy", FetchOptions::new())),
    );
    assert!((&mut next).now_or_never().is_none());
    let _ahead = publish(0, 8).await;
    assert!(
        tokio::time::timeout(SHORT, futures::future::select(&mut next, &mut newest)).await.is_err()
    );
    let _behind = publish(1, 8).await;
    assert_eq!((next.await.unwrap().version(), newest.await.unwrap().version), (8, 8));
    assert_holds(ours.region(), &noise(8, 2 * KIB));
    assert_eq!(fetch(FetchOptions::new().version(7)).await.unwrap().version(), 7);
    assert_holds(ours.region(), &noise(7, 2 * KIB));
    assert_eq!(
        trainers[0].publish(&trainers[0].matrix(&[0; 1024]), PublishOptions::new()).await.version(),
        9
    );
}

async fn tied_tensors_move_once(path: Path) {
    let (trainer, replica) = (Node::start(path).await, Node::start(path).await);
    let ([first, copy, other], ours) =
        ([1, 1, 3].map(|seed| trainer.matrix(&noise(seed, KIB))), replica.matrix(&noise(2, KIB)));
    for (head, outcome) in [(&other, None), (&first, Some(Some(0))), (&copy, Some(None))] {
        let tensors = [("embedding", first.clone()), ("head", head.clone())];
        let _published =
            trainer.weights.publish("policy", tensors, PublishOptions::new()).await.unwrap();
        let into = [("embedding", ours.clone()), ("head", ours.clone())];
        let fetched =
            replica.weights.fetch([&trainer.address], "policy", into, FetchOptions::new()).await;
        let Some(tied_to) = outcome else {
            assert!(
                fetched
                    .unwrap_err()
                    .to_string()
                    .contains("\"head\": it is the same tensor as \"embedding\"")
            );
            assert_holds(ours.region(), &noise(2, KIB));
            continue;
        };
        assert_eq!(fetched.unwrap().report().from_publishers, KIB);
        assert_holds(ours.region(), &noise(1, KIB));
        let description = replica
            .weights
            .describe([&trainer.address], "policy", FetchOptions::new())
            .await
            .unwrap();
        assert_eq!(description.tensors[1].tied_to, tied_to);
    }
}

async fn sources_that_disagree_are_refused(path: Path) {
    let [first, second, replica] =
        [Node::start(path).await, Node::start(path).await, Node::start(path).await];
    let _first = first.publish(&first.matrix(&noise(1, KIB)), PublishOptions::new()).await;
    let _second = second.publish(&second.matrix(&noise(3, KIB)), PublishOptions::new()).await;
    let into = [("w", replica.matrix(&noise(2, KIB)))];
    let error = replica
        .weights
        .fetch([&first.address, &second.address], "policy", into, FetchOptions::new())
        .await
        .unwrap_err();
    assert!(
        error.to_string().contains("\"w\": two sources have different values")
            && !error.is_spoilt(),
        "{error}"
    );
}

async fn a_tie_is_checked_across_the_stages_of_a_pipeline(path: Path) {
    let [first, last, replica] =
        [Node::start(path).await, Node::start(path).await, Node::start(path).await];
    let (ours, options) = (replica.matrix(&noise(2, KIB)), || PublishOptions::new().version(1));
    let _first = first
        .weights
        .publish("policy", [("embedding", first.matrix(&noise(1, KIB)))], options())
        .await
        .unwrap();
    for (seed, is_same) in [(3, false), (1, true)] {
        let _last = last
            .weights
            .publish("policy", [("head", last.matrix(&noise(seed, KIB)))], options())
            .await
            .unwrap();
        let into = [("embedding", ours.clone()), ("head", ours.clone())];
        let fetched = replica
            .weights
            .fetch([&first.address, &last.address], "policy", into, FetchOptions::new())
            .await;
        assert_eq!(fetched.is_ok(), is_same);
        assert_holds(ours.region(), &noise(if is_same { 1 } else { 2 }, KIB));
    }
    // One of the names is enough.
    let ours = replica.matrix(&noise(2, KIB));
    let into = [("head", ours.clone()), ("embedding", ours.clone())];
    replica.weights.fetch([&first.address], "policy", into, FetchOptions::new()).await.unwrap();
    assert_holds(ours.region(), &noise(1, KIB));
}

async fn a_reader_with_the_version_before_fetches_only_what_changed(path: Path) {
    let (trainer, replica, mut values) =
        (Node::start(path).await, Node::start(path).await, noise(1, 2 * MIB));
    let (theirs, ours, cold) = (
        trainer.matrix(&values),
        replica.matrix(&noise(2, 2 * MIB)),
        replica.matrix(&noise(3, 2 * MIB)),
    );
    let shard =
        Tensor::new(&filled(&replica.engine, &noise(4, 400 * KIB)), 0, DType::BF16, &[2048, 100])
            .shard(&[2048, 512], &[0, 33]);
    let mut random = fastrand::Rng::with_seed(5);
    for (step, percent) in [0, 2, 0, 100].into_iter().enumerate() {
        values
            .chunks_mut(2)
            .for_each(|value| _ = (random.u8(..100) < percent).then(|| random.fill(value)));
        theirs.region().copy_in(0, &values).unwrap();
        let _published = trainer.publish(&theirs, PublishOptions::new().deltas()).await;
        for into in [&ours, &shard] {
            let report =
                replica.fetch(&trainer.address, into, FetchOptions::new()).await.unwrap().report();
            let expected =
                [report.len..report.len + 1, 1..report.len / 25, 0..1, report.len..report.len + 1];
            assert!(expected[step].contains(&report.from_publishers), "step {step}: {report:?}");
        }
        assert_holds(ours.region(), &values);
        assert_holds(
            shard.region(),
            &values.chunks(1024).flat_map(|row| &row[66..266]).copied().collect::<Vec<_>>(),
        );
        if step == 1 {
            replica.fetch(&trainer.address, &cold, FetchOptions::new()).await.unwrap();
            assert_holds(cold.region(), &values);
        }
    }
}
