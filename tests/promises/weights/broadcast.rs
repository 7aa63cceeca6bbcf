//! Readers that pass on what they have.

use futures::future::join_all;
use towline::weights::*;

use super::Node;
use crate::support::*;

crate::scenarios![
    readers_that_come_together_all_get_the_version on Host,
    a_sharer_that_has_changed_spoils_nobody on Once,
    sharing_ends_before_an_overwrite_and_with_the_version on Once,
];

fn sharing() -> FetchOptions {
    FetchOptions::new().share()
}

async fn readers_that_come_together_all_get_the_version(path: Path) {
    let (trainer, values) = (Node::start(path).await, noise(1, shrunk(8 * MIB, 8)));
    let _published = trainer.publish(&trainer.matrix(&values), PublishOptions::new()).await;
    let read = async |seed| {
        let replica = Node::start(path).await;
        let ours = replica.matrix(&noise(seed, values.len() as u64));
        let fetched = replica.fetch(&trainer.address, &ours, sharing()).await.unwrap();
        assert_holds(ours.region(), &values);
        fetched
    };
    join_all((0..shrunk(4, 2)).map(|reader| read(2 + reader))).await;
}

/// Lets little through from the publisher, so that a reader must take the rest from a sharer.
async fn throttled(trainer: &Node) -> Proxy {
    let proxy = Proxy::to(trainer.address.parse().unwrap()).await;
    proxy.allow(Flow::lanes(Flow::Down), 64 * KIB);
    proxy
}

async fn a_sharer_that_has_changed_spoils_nobody(path: Path) {
    let ([trainer, first, second], values) = (
        [Node::start(path).await, Node::start(path).await, Node::start(path).await],
        noise(1, 16 * MIB),
    );
    // A reader that shares gets checksums even so.
    let _published =
        trainer.publish(&trainer.matrix(&values), PublishOptions::new().without_checksums()).await;
    let shared = first.matrix(&noise(2, 16 * MIB));
    let _sharing = first.fetch(&trainer.address, &shared, sharing()).await.unwrap();
    let log = Log::capture(tracing::Level::DEBUG);
    for is_changed in [false, true] {
        let (proxy, ours) = (throttled(&trainer).await, second.matrix(&noise(3, 16 * MIB)));
        let (done, mut progress) = tokio::sync::watch::channel(0);
        let options = sharing().progress(move |progress| _ = done.send_replace(progress.done));
        let release = async {
            if is_changed {
                until(|| log.text().contains("does not match its checksum")).await;
            } else {
                progress.wait_for(|&done| done > 12 * MIB).await.unwrap();
            }
            proxy.release();
        };
        let report =
            tokio::join!(second.fetch(proxy.address, &ours, options), release).0.unwrap().report();
        assert_holds(ours.region(), &values);
        let trusted = if is_changed {
            report.from_publishers == 16 * MIB
        } else {
            report.from_sharers > 12 * MIB
        };
        assert!(trusted && report.from_sharers > 0, "{report:?}");
        shared.region().copy_in(0, &noise(4, 16 * MIB)).unwrap();
    }
}

async fn sharing_ends_before_an_overwrite_and_with_the_version(path: Path) {
    let (trainer, replica) = (Node::start(path).await, Node::start(path).await);
    let published = trainer.publish(&trainer.matrix(&noise(1, MIB)), PublishOptions::new()).await;
    let (ours, beside) = (replica.matrix(&noise(2, MIB)), replica.matrix(&noise(2, MIB)));
    let fetch = async |into, options| replica.fetch(&trainer.address, into, options).await.unwrap();
    let (first, side_copy) = (fetch(&ours, sharing()).await, fetch(&beside, sharing()).await);
    assert!(first.is_sharing() && side_copy.is_sharing());
    // A fetch that only waits for the next version has nothing to write yet.
    fails(
        replica.fetch(&trainer.address, &ours, sharing().newer_than(1).timeout(SHORT)).await,
        towline::ErrorKind::TimedOut,
    );
    assert!(first.is_sharing());
    let second = fetch(&ours, FetchOptions::new()).await;
    assert!(!first.is_sharing() && !second.is_sharing() && side_copy.is_sharing());
    drop(published);
    until(|| !side_copy.is_sharing()).await;
    // The withdrawal races with the end of the fetch.
    for _ in 0..50 {
        let published =
            trainer.publish(&trainer.matrix(&noise(1, MIB)), PublishOptions::new()).await;
        let fetched = fetch(&ours, sharing()).await;
        drop(published);
        until(|| !fetched.is_sharing()).await;
    }
}
