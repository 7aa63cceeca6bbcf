//! A fence fails closed: if the device will not let go, the memory stays held and the caller hears.
#![allow(unsafe_code)]

use std::sync::Arc;

use towline::*;

use crate::support::spy::{Spy, lacks_spy};
use crate::support::*;

crate::scenarios![
    a_queue_pair_of_ours_that_survives_fails_its_transfers_fence on Verbs if lacks_both,
    a_peers_queue_pair_that_survives_fails_revoke on Verbs if lacks_spy,
    a_registration_that_survives_fails_deregister on Verbs if lacks_spy,
];

fn lacks_both(path: Path) -> Option<String> {
    lacks_spy(path).or_else(|| lacks_wires(path))
}

/// A region whose owner keeps a clone of `token`.
fn lend(engine: &Engine, token: &Arc<()>) -> Region {
    let mut bytes = noise(1, MIB);
    // SAFETY: the owner keeps the heap block, and nothing else touches it.
    unsafe { engine.lend(bytes.as_mut_ptr(), bytes.len(), (bytes, Arc::clone(token))) }.unwrap()
}

async fn assert_stays_held(engine: &Engine, region: Region, token: &Arc<()>) {
    fails(region.deregister().await, ErrorKind::FenceFailed);
    drop(region);
    // Regions are released in order, so this one's end shows that the other has had its turn.
    let _ = engine.alloc(1).unwrap().deregister().await;
    assert_eq!(Arc::strong_count(token), 2);
}

async fn a_queue_pair_of_ours_that_survives_fails_its_transfers_fence(path: Path) {
    let (spy, token) = (Spy::new(path), Arc::new(()));
    let pair = path.proxied(spy.engine(|_| {}), path.engine(), MIB).await;
    let region = lend(&pair.initiator, &token);
    pair.proxy().hold(Flow::lanes(Flow::Up));
    let write = pair.connection.write(whole(&region, &pair.descriptor));
    pair.proxy().holding(KIB).await;
    spy.set("keeps_pairs", 1);
    write.cancel();
    assert!(!fails(write.await, ErrorKind::FenceFailed).is_retryable());
    pair.proxy().release();
    assert_stays_held(&pair.initiator, region, &token).await;
}

async fn a_peers_queue_pair_that_survives_fails_revoke(path: Path) {
    let (spy, token) = (Spy::new(path), Arc::new(()));
    let pair = Pair::new(path.engine(), spy.engine(|_| {}), MIB, true).await;
    let region = lend(&pair.target, &token);
    let grant = region.grant(.., Access::ReadWrite).unwrap();
    pair.warm_up().await;
    pair.connection.write(whole(&pair.local, &grant.descriptor())).await.unwrap();
    pair.proxy().hold_control();
    spy.set("keeps_pairs", 1);
    fails(grant.revoke().await, ErrorKind::FenceFailed);
    // The peer has the keys of this one too.
    fails(pair.grant.revoke().await, ErrorKind::FenceFailed);
    drop(grant);
    assert_stays_held(&pair.target, region, &token).await;
}

async fn a_registration_that_survives_fails_deregister(path: Path) {
    let (spy, token) = (Spy::new(path), Arc::new(()));
    let engine = spy.engine(|_| {});
    let region = lend(&engine, &token);
    spy.set("keeps_registrations", 1);
    assert_stays_held(&engine, region, &token).await;
}
