//! GPU memory that a NIC reaches, on one host too.

use towline::*;

use crate::gpu::part_of;
use crate::support::library::gpu_driver;
use crate::support::*;

crate::scenarios![
    a_region_within_an_allocation_is_reached_in_place on GpuDirect,
    on_one_host_ipc_comes_first on GpuDirect,
    memory_that_has_no_handle_goes_by_rdma on GpuDirect,
    memory_that_cannot_be_opened_goes_by_rdma on GpuDirect,
    memory_that_no_nic_takes_either_is_staged on GpuDirect,
];

const LEN: u64 = 6 * MIB;

async fn a_region_within_an_allocation_is_reached_in_place(path: Path) {
    gpu_driver().set("maps_memory", 1);
    let pair = path.pair(LEN).await;
    let part = part_of(&pair.target, &pair.remote, 4096 + 24, 5 * MIB).unwrap();
    let grant = part.grant(.., Access::Write).unwrap();
    pair.connection
        .write(Batch::single(&pair.local, 0, &grant.descriptor(), 0, 5 * MIB))
        .await
        .unwrap();
    assert_holds(&part, &noise(1, LEN)[..5 << 20]);
    assert_eq!(gpu_driver().get("pinned"), 0);
}

/// Reads and writes the memory of a process on this host. Gives how many bytes went by RDMA.
async fn exchange(path: Path, faults: &[&str]) -> u64 {
    faults.iter().for_each(|fault| _ = gpu_driver().set(fault, 1));
    let (transports, variable) = ("local,libfabric,tcp", "TOWLINE_TRANSPORTS");
    let engine = path.engine_with(|config| {
        config.set(variable, transports).unwrap();
        config.local_pull = true;
    });
    let faults = faults.join(" ");
    let peer = Peer::start_with(
        path,
        LEN,
        &[(variable, transports), ("TOWLINE_LOCAL_PULL", "on"), ("PEER_GPU", &faults)],
    );
    let connection = engine.session(&peer.address).await.unwrap();
    assert!(connection.is_local() && connection.stats().rails.is_empty());
    let (remote, source) =
        (connection.lookup("kv").await.unwrap(), filled(&engine, &noise(1, LEN)));
    let sink = engine.alloc_on_gpu(1, LEN).unwrap();
    for expected in [2, 1] {
        connection.read(backwards(&sink, &remote, 32 * KIB)).await.unwrap();
        assert_holds(&sink, &noise(expected, LEN));
        connection.write(backwards(&source, &remote, 8 * KIB)).await.unwrap();
    }
    let stats = connection.stats();
    assert_eq!((stats.bytes_sent, stats.bytes_received), (2 * LEN, 2 * LEN));
    stats.rails.iter().map(|rail| rail.bytes).sum()
}

async fn on_one_host_ipc_comes_first(path: Path) {
    assert_eq!(exchange(path, &[]).await, 0);
    assert!(gpu_driver().get("opens") > 0);
}

async fn memory_that_has_no_handle_goes_by_rdma(path: Path) {
    assert_eq!(exchange(path, &["maps_memory"]).await, 4 * LEN);
    assert_eq!(gpu_driver().get("pinned"), 0);
}

async fn memory_that_cannot_be_opened_goes_by_rdma(path: Path) {
    let log = Log::capture(tracing::Level::WARN);
    assert_eq!(exchange(path, &["refuses_ipc"]).await, 4 * LEN);
    assert_eq!(log.text().matches("cannot be opened").count(), 1, "{}", log.text());
}

async fn memory_that_no_nic_takes_either_is_staged(path: Path) {
    assert_eq!(exchange(path, &["refuses_ipc", "refuses_dma_buf"]).await, 0);
}
