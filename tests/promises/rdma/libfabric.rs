//! What only libfabric has, on the simulated EFA device.

use towline::*;

use crate::support::library::{self, Library};
use crate::support::*;

crate::scenarios![
    blocks_share_doorbells_and_neighbours_merge on Efa,
    a_nic_that_refuses_a_region_costs_only_itself on Efa,
    a_dead_nics_slices_go_by_the_others on Efa,
    every_nic_carries_a_long_transfer on Efa,
    a_device_that_cannot_write_is_not_used on Efa,
    shm_refuses_a_peer_in_its_own_process on Shm,
    an_endpoint_that_survives_fails_its_transfers_fence on Efa,
];

pub fn efa(nics: u64) -> Library {
    let library = Library::load(library::fabric("efa"));
    library.set("nics", nics);
    library
}

/// The local and the remote NIC of each rail that has carried more than one byte, with its bytes.
pub fn rails_used(connection: &Connection) -> Vec<(String, u64)> {
    let used = connection.stats().rails.into_iter().filter(|rail| rail.bytes > 1);
    used.map(|rail| (format!("{} {}", rail.local, rail.remote), rail.bytes)).collect()
}

async fn blocks_share_doorbells_and_neighbours_merge(path: Path) {
    let (efa, pair) = (efa(1), path.pair(4 * MIB).await);
    pair.warm_up().await;
    let counts = || ["requests", "doorbells"].map(|name| efa.set(name, 0));
    counts();
    pair.connection.write(backwards(&pair.local, &pair.descriptor, 64 * KIB)).await.unwrap();
    assert!(matches!(counts(), [64, ..=32]));
    let mut neighbours = Batch::new();
    (0..64).for_each(|at| neighbours.push(&pair.local, at * KIB, &pair.descriptor, at * KIB, KIB));
    pair.connection.read(neighbours).await.unwrap();
    assert_eq!(counts()[0], 1);
}

async fn a_nic_that_refuses_a_region_costs_only_itself(path: Path) {
    let (log, efa, len) = (Log::capture(tracing::Level::WARN), efa(2), 8 * MIB);
    let pair = path.pair(1).await;
    let refused_by = |nic: u64, engine: &Engine, seed| {
        efa.set("refusing_nics", 1 << nic);
        filled(engine, &noise(seed, len))
    };
    // No rail between NICs of one name serves these two.
    let (local, remote) = (refused_by(0, &pair.initiator, 3), refused_by(1, &pair.target, 4));
    let grant = remote.grant(.., Access::Write).unwrap();
    pair.connection.write(whole(&local, &grant.descriptor())).await.unwrap();
    assert_holds(&remote, &noise(3, len));
    assert_eq!(rails_used(&pair.connection), [("efa1 efa0".into(), len)]);
    assert_eq!(log.text().matches("only by the other NICs").count(), 2, "{}", log.text());
    efa.set("refusing_nics", 3);
    fails(pair.initiator.alloc(1), ErrorKind::Io);
}

async fn a_dead_nics_slices_go_by_the_others(path: Path) {
    let (efa, pair) = (efa(2), path.pair(16 * MIB).await);
    pair.warm_up().await;
    efa.set("dead_nics", 1);
    pair.connection.write(pair.all()).await.unwrap();
    assert_holds(&pair.remote, &noise(1, 16 * MIB));
    assert!(pair.connection.stats().rails.iter().any(|rail| rail.failures > 0));
    assert!(rails_used(&pair.connection).iter().all(|(rail, _)| rail == "efa1 efa1"));
}

async fn every_nic_carries_a_long_transfer(path: Path) {
    let (_efa, pair) = (efa(32), path.pair(64 * MIB).await);
    pair.warm_up().await;
    assert_eq!(pair.connection.stats().rails.len(), 4);
    while rails_used(&pair.connection).len() < 32 {
        let all = (0..4).map(|_| pair.connection.write(pair.all()));
        futures::future::try_join_all(all).await.unwrap();
    }
    assert_holds(&pair.remote, &noise(1, 64 * MIB));
}

async fn an_endpoint_that_survives_fails_its_transfers_fence(path: Path) {
    let (efa, pair) = (efa(1), path.proxied_pair(MIB).await);
    pair.proxy().hold(Flow::lanes(Flow::Up));
    let write = pair.connection.write(pair.all());
    pair.proxy().holding(KIB).await;
    efa.set("keeps_endpoints", 1);
    write.cancel();
    fails(write.await, ErrorKind::FenceFailed);
    fails(pair.local.deregister().await, ErrorKind::FenceFailed);
}

async fn a_device_that_cannot_write_is_not_used(path: Path) {
    efa(1).set("is_old", 1);
    let error = path.transport.probe_with(&path.config()).unwrap_err();
    assert!(error.to_string().contains("unless the device can WRITE"), "{error}");
}

async fn shm_refuses_a_peer_in_its_own_process(path: Path) {
    let engine = path.engine_with(|config| {
        config.libfabric_library = Config::default().libfabric_library;
        config.rdma_rail_timeout = std::time::Duration::from_millis(200);
    });
    let listener = engine.listen("127.0.0.1").await.unwrap();
    let error = fails(engine.session(listener.local_addr()).await, ErrorKind::Unreachable);
    assert!(error.to_string().contains("a peer in this process"), "{error}");
}
