//! What only GPU memory has. Those `on Gpu` run on a real one too.
#![allow(unsafe_code)]

use towline::*;

use crate::support::library::gpu_driver as driver;
use crate::support::*;

crate::scenarios![
    a_device_pointer_and_its_gpu_are_recognised on Gpu,
    every_pairing_of_host_and_device_moves on Gpu,
    another_process_is_read_and_written on Gpu,
    no_driver_is_started_or_asked_without_need on SimulatedGpu,
    small_blocks_move_in_batches_through_pinned_buffers on SimulatedGpu,
    an_old_driver_is_enough on SimulatedGpu,
    nothing_ends_before_the_devices_copy_and_others_go_on on SimulatedGpu,
    a_broken_device_fails_its_transfers_and_no_others on SimulatedGpu,
    memory_of_many_mappings_moves on SimulatedGpu,
    an_allocation_is_opened_once_and_closed_with_its_region on Ipc,
    what_cannot_be_opened_is_staged on Ipc,
    a_copy_that_outlasts_revoke_does_not_count on Ipc,
];

pub fn part_of(engine: &Engine, whole: &Region, offset: u64, len: u64) -> Result<Region> {
    // SAFETY: the owner keeps `whole` allocated, and no test deregisters it.
    unsafe {
        engine.lend(whole.as_ptr().wrapping_add(offset as usize), len as usize, whole.clone())
    }
}

async fn a_device_pointer_and_its_gpu_are_recognised(path: Path) {
    let (engine, gpus) = (path.engine(), Gpu::list().unwrap());
    for gpu in &gpus {
        let whole = engine.alloc_on_gpu(gpu.index, 2 * MIB).unwrap();
        assert_holds(&whole, &[0; 2 << 20]);
        let part = part_of(&engine, &whole, 1001, 5).unwrap();
        assert_eq!([whole.gpu(), part.gpu()], [Some(gpu.index); 2]);
        part.copy_in(0, b"bytes").unwrap();
        assert_eq!(&contents(&whole)[1000..1007], b"\0bytes\0");
        let handle = part.ipc_handle().unwrap();
        assert_eq!((handle.base, handle.len), (whole.as_ptr() as u64, 2 * MIB));
        fails(part_of(&engine, &whole, 1, 1 << 40), ErrorKind::InvalidInput);
        // SAFETY: it is refused.
        fails(unsafe { engine.lend_host(whole.as_ptr(), 1, ()) }, ErrorKind::InvalidInput);
        assert_eq!(gpu.pci_address, gpu.pci_address.to_lowercase());
    }
    let host = engine.alloc(KIB).unwrap();
    assert_eq!(part_of(&engine, &host, 0, KIB).unwrap().gpu(), None);
    // The thread has no context of ours. Other drivers have no way to leave it without a device.
    assert_eq!(Gpu::current(), (gpus[0].vendor != GpuVendor::Cuda).then_some(0));
    fails(host.ipc_handle(), ErrorKind::InvalidInput);
    fails(engine.alloc_on_gpu(gpus.len() as u32, 1), ErrorKind::InvalidInput);
    let error = fails(engine.alloc_on_gpu(0, 1 << 50), ErrorKind::LimitExceeded);
    assert!(
        error.to_string().to_lowercase().replace(['_', ' '], "").contains("outofmemory"),
        "{error}"
    );
    assert!(engine.alloc_on_gpu(0, 0).unwrap().is_empty());
}

async fn every_pairing_of_host_and_device_moves(path: Path) {
    let (pair, len, last_gpu) =
        (path.pair(1).await, 3 * MIB, Gpu::list().unwrap().len() as u32 - 1);
    let back = pair.listener.accept().await.unwrap();
    let kinds = |engine: &Engine| {
        let mut bytes = vec![0; len as usize];
        // SAFETY: the vector is the owner, and nothing else touches it.
        let lent = unsafe { engine.lend(bytes.as_mut_ptr(), bytes.len(), bytes) };
        [lent, engine.alloc(len), engine.alloc_on_gpu(0, len), engine.alloc_on_gpu(last_gpu, len)]
            .map(Result::unwrap)
    };
    let (near, far, mut seed) = (kinds(&pair.initiator), kinds(&pair.target), 0);
    let grants = far.each_ref().map(|region| region.grant(.., Access::ReadWrite).unwrap());
    let mut renew = |region: &Region| {
        seed += 1;
        region.copy_in(0, &noise(seed, len)).map(|()| noise(seed, len)).unwrap()
    };
    for (local, (remote, grant)) in
        near.iter().flat_map(|local| far.iter().zip(&grants).map(move |far| (local, far)))
    {
        for batch in [384, 96 * KIB].map(|block| backwards(local, &grant.descriptor(), block)) {
            let sent = renew(local);
            pair.connection.write(batch.clone()).await.unwrap();
            assert_holds(remote, &sent);
            let sent = renew(remote);
            pair.connection.read(batch).await.unwrap();
            assert_holds(local, &sent);
        }
        let (sent, receive) = (renew(local), back.recv(Blocks::single(remote, 0, len)));
        tokio::try_join!(pair.connection.send(Blocks::single(local, 0, len)), receive).unwrap();
        assert_holds(remote, &sent);
    }

    // All kinds in each slice.
    let (sent, mut batch) = (near.each_ref().map(&mut renew), Batch::new());
    for offset in (0..len).step_by(16 << 10) {
        for (local, grant) in near.iter().zip(grants.iter().rev()) {
            batch.push(local, offset, &grant.descriptor(), offset, 16 * KIB);
        }
    }
    pair.connection.write(batch).await.unwrap();
    far.iter().rev().zip(sent).for_each(|(remote, sent)| assert_holds(remote, &sent));
}

async fn another_process_is_read_and_written(path: Path) {
    let (engine, len) = (path.engine(), 16 * MIB);
    let peer = Peer::start(path, len);
    let (connection, local) =
        (engine.session(&peer.address).await.unwrap(), filled(&engine, &noise(1, len)));
    let (remote, sink) =
        (connection.lookup("kv").await.unwrap(), engine.alloc_on_gpu(0, len).unwrap());
    for expected in [2, 1] {
        connection.read(backwards(&sink, &remote, 32 * KIB)).await.unwrap();
        assert_holds(&sink, &noise(expected, len));
        connection.write(backwards(&local, &remote, 4 * KIB)).await.unwrap();
    }
    assert_eq!(connection.stats().bytes_pulled, if connection.is_local() { 2 * len } else { 0 });
}

async fn no_driver_is_started_or_asked_without_need(path: Path) {
    let engine = path.engine();
    let host = engine.alloc(KIB).unwrap();
    part_of(&engine, &host, 0, KIB).unwrap();
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    assert!(!["libcuda", "libamdhip", "libascend"].iter().any(|name| maps.contains(name)));
    let driver = driver();
    // SAFETY: the owner keeps `host` allocated.
    unsafe { engine.lend_host(host.as_ptr(), 1, host.clone()) }.unwrap();
    assert_eq!(driver.get("probes"), 0);
    part_of(&engine, &host, 0, KIB).unwrap();
    assert_eq!((driver.get("probes"), Gpu::current(), driver.get("started")), (1, None, 0));
}

/// With pulling turned off, so that bytes go through the ring.
pub async fn staged_pair(path: Path, len: u64) -> Pair {
    let engine = || path.engine_with(|config| config.local_pull = false);
    Pair::new(engine(), engine(), len, false).await
}

async fn small_blocks_move_in_batches_through_pinned_buffers(path: Path) {
    let (pair, driver) = (staged_pair(path, 8 * MIB).await, driver());
    let calls = if path.vendor == GpuVendor::Cuda { "kernels" } else { "batches" };
    let counts = ["copies", "pageable_bytes", calls];
    counts.iter().for_each(|name| _ = driver.set(name, 0));
    pair.connection.write(backwards(&pair.local, &pair.descriptor, 256)).await.unwrap();
    // One for each slice at each end. A slice has 4,096 of these blocks, or 256 at the least window.
    let found = counts.map(|name| driver.get(name));
    assert!(matches!(found, [0, 0, 16..=256]), "{found:?}");
    assert_holds(&pair.remote, &noise(1, 8 * MIB));
    drop(pair);
    until(|| {
        let live = ["allocations", "pinned", "streams", "contexts", "errors_left"];
        live.map(|name| driver.get(name)) == [0; 5]
    })
    .await;
}

async fn an_old_driver_is_enough(path: Path) {
    let pair = path.pair(MIB).await;
    for (seed, block) in [(3, 256), (4, 64 * KIB)] {
        pair.local.copy_in(0, &noise(seed, MIB)).unwrap();
        pair.connection.write(backwards(&pair.local, &pair.descriptor, block)).await.unwrap();
        assert_holds(&pair.remote, &noise(seed, MIB));
    }
    assert!(driver().get("batches") == 0 && driver().get("copies") > 16);
}

async fn nothing_ends_before_the_devices_copy_and_others_go_on(path: Path) {
    let engine = || path.engine_with(|config| config.workers = 1);
    let (pair, driver) = (Pair::new(engine(), engine(), 8 * MIB, false).await, driver());
    let source = pair.initiator.alloc(8 * MIB).unwrap();
    driver.set("holds", 1);
    let mut write = pair.connection.write(whole(&source, &pair.descriptor).notify("landed"));
    // Other slices cross the network, and reach the device, on the same thread meanwhile.
    until(|| driver.get("waiting") > 0 && write.progress().done >= 2 * MIB).await;
    assert_pending(&mut write);
    assert!(pair.target.notifications().try_recv().is_none());
    driver.set("holds", 0);
    assert_eq!(arrived(&pair.target).await, b"landed");
    assert_holds(&pair.remote, &[0; 8 << 20]);
    write.await.unwrap();

    driver.set("holds", 1);
    let _write = pair.connection.write(Batch::single(&source, 0, &pair.descriptor, 0, 1));
    until(|| driver.get("waiting") > 0).await;
    assert!(tokio::time::timeout(SHORT, pair.grant.revoke()).await.is_err());
    driver.set("holds", 0);
    pair.grant.revoke().await.unwrap();
}

async fn a_broken_device_fails_its_transfers_and_no_others(path: Path) {
    let pair = path.pair(4 * MIB).await;
    let (near, far) = (pair.initiator.alloc(4 * MIB).unwrap(), pair.target.alloc(4 * MIB).unwrap());
    let on_host = far.grant(.., Access::ReadWrite).unwrap();
    driver().set("is_broken", 1);
    for start in [Connection::write, Connection::read] {
        let ours = fails(
            start(&pair.connection, whole(&pair.local, &on_host.descriptor())).await,
            ErrorKind::Io,
        );
        let names = ["CUDA_ERROR_LAUNCH_FAILED", "hipErrorLaunchFailure", "error 507015"];
        assert!(names.iter().any(|name| ours.to_string().contains(name)), "{ours}");
        for local in [&near, &pair.local] {
            fails(
                start(&pair.connection, whole(local, &pair.descriptor).notify("x")).await,
                ErrorKind::Io,
            );
            assert_eq!(failed(&pair.target).await.0, b"x");
        }
        start(&pair.connection, whole(&near, &on_host.descriptor())).await.unwrap();
    }
    fails(pair.local.copy_out(0, &mut [0]), ErrorKind::Io);
}

/// As vLLM's sleep mode and PyTorch's expandable segments make it.
async fn memory_of_many_mappings_moves(path: Path) {
    let (log, len) = (Log::capture(tracing::Level::WARN), 7 * MIB);
    driver().set("maps_memory", 1);
    let pair = path.pair(len).await;
    let part = part_of(&pair.initiator, &pair.local, MIB, 5 * MIB).unwrap();
    fails(part.ipc_handle(), ErrorKind::Unsupported);
    for block in [4 * KIB, 5 * MIB] {
        pair.remote.copy_in(0, &noise(block, len)).unwrap();
        pair.connection.read(backwards(&part, &pair.descriptor, block)).await.unwrap();
        assert_holds(&part, &noise(block, len)[..5 << 20]);
    }
    let warnings = log.text().matches("cannot open some of our GPU memory").count();
    assert_eq!(warnings, usize::from(pair.connection.is_local()), "{}", log.text());
}

async fn an_allocation_is_opened_once_and_closed_with_its_region(path: Path) {
    let (pair, driver) = (path.pair(8 * MIB).await, driver());
    let parts =
        [0, 4 * MIB].map(|offset| part_of(&pair.target, &pair.remote, offset, 4 * MIB).unwrap());
    for (part, expected) in parts.iter().zip(noise(2, 8 * MIB).chunks(4 << 20)).cycle().take(6) {
        let grant = part.grant(.., Access::Read).unwrap();
        pair.connection
            .read(Batch::single(&pair.local, 0, &grant.descriptor(), 0, 4 * MIB))
            .await
            .unwrap();
        assert!(contents(&pair.local).starts_with(expected));
    }
    assert_eq!(pair.connection.stats().bytes_pulled, 24 * MIB);
    assert_eq!(["opens", "open", "pinned"].map(|name| driver.get(name)), [1, 1, 0]);
    futures::future::join_all(parts.iter().map(Region::deregister)).await;
    until(|| driver.get("open") == 0).await;
    assert_eq!(driver.get("exports"), 0);

    // Here the engine is the last to hold the source.
    let (allocations, source) =
        (driver.get("allocations"), filled(&pair.initiator, &noise(3, 8 * MIB)));
    pair.connection.write(whole(&source, &pair.descriptor)).detach().await;
    drop(source);
    until(|| driver.get("allocations") == allocations).await;
    assert_eq!([driver.get("opens"), driver.get("open_when_freed")], [2, 0]);

    let peer = Peer::start(path, KIB);
    let connection = pair.initiator.session(&peer.address).await.unwrap();
    connection
        .read(Batch::single(&pair.local, 0, &connection.lookup("kv").await.unwrap(), 0, KIB))
        .await
        .unwrap();
    assert_eq!(driver.get("open"), 1);
    drop(peer);
    until(|| driver.get("open") == 0).await;
}

async fn what_cannot_be_opened_is_staged(path: Path) {
    let (pair, driver) = (path.pair(16 * MIB).await, driver());
    driver.set("refuses_ipc", 1);
    pair.connection.read(pair.all()).await.unwrap();
    assert_holds(&pair.local, &noise(2, 16 * MIB));
    assert!(
        pair.connection.stats().bytes_pulled == 0
            && (1..=LANES as u64).contains(&driver.get("opens"))
    );
}

async fn a_copy_that_outlasts_revoke_does_not_count(path: Path) {
    let (pair, driver) = (path.pair(KIB).await, driver());
    driver.set("holds", 1);
    let read = pair.connection.read(pair.all());
    until(|| driver.get("waiting") > 0).await;
    pair.grant.revoke().await.unwrap();
    pair.remote.copy_in(0, &noise(3, KIB)).unwrap();
    driver.set("holds", 0);
    fails(read.await, ErrorKind::Revoked);
}
