//! A simulated GPU's memory behind Soft-RoCE. The spy turns its dma-bufs into real registrations.
#![allow(unsafe_code)]

use towline::*;

use crate::support::library::gpu_driver;
use crate::support::spy::{Spy, lacks_spy};
use crate::support::*;

crate::scenarios![
    gpu_memory_is_registered_by_dma_buf_and_never_inlined on Verbs if lacks_spy,
    gpu_memory_that_cannot_be_registered_is_staged on Verbs if lacks_spy,
    a_chain_is_flushed_once_for_each_device_that_it_wrote on Verbs if lacks_spy,
];

const LEN: u64 = 256 * KIB;

/// Writes and reads regions that begin within a page. Gives how many bytes went by RDMA.
async fn exchange(initiator: Engine, target: Engine) -> u64 {
    let pair = Pair::new(initiator, target, KIB, false).await;
    pair.warm_up().await;
    let [local, remote] = [&pair.initiator, &pair.target].map(|engine| {
        let whole = engine.alloc_on_gpu(0, 2 * LEN).unwrap();
        // SAFETY: the owner keeps the memory allocated.
        unsafe { engine.lend(whole.as_ptr().wrapping_add(4096 + 24), LEN as usize, whole) }.unwrap()
    });
    let grant = remote.grant(.., Access::ReadWrite).unwrap();
    local.copy_in(0, &noise(1, LEN)).unwrap();
    pair.connection.write(Batch::single(&local, 0, &grant.descriptor(), 0, 16)).await.unwrap();
    pair.connection.write(backwards(&local, &grant.descriptor(), 4 * KIB)).await.unwrap();
    assert_holds(&remote, &noise(1, LEN));
    remote.copy_in(0, &noise(2, LEN)).unwrap();
    pair.connection.read(whole(&local, &grant.descriptor())).await.unwrap();
    assert_holds(&local, &noise(2, LEN));
    pair.connection.stats().rails.iter().map(|rail| rail.bytes).sum()
}

async fn gpu_memory_is_registered_by_dma_buf_and_never_inlined(path: Path) {
    let (spy, driver) = (Spy::new(path), gpu_driver());
    assert!(exchange(spy.engine(|_| {}), spy.engine(|_| {})).await > 2 * LEN);
    assert_eq!([spy.get("dma_bufs"), driver.get("synchronous")], [4, 4]);
    assert_eq!([spy.get("inlined"), driver.get("pinned")], [0, 0]);
}

async fn a_chain_is_flushed_once_for_each_device_that_it_wrote(path: Path) {
    let spy = Spy::new(path);
    // With two requests to a chain, a block and its flush fill one.
    for (per_post, flushes) in [(64, 3), (2, 8)] {
        let initiator = spy.engine(|config| config.rdma_requests_per_post = per_post);
        let pair = Pair::new(initiator, spy.engine(|_| {}), KIB, false).await;
        let on_gpus = [0, 1, 0].map(|gpu| pair.target.alloc_on_gpu(gpu, KIB).unwrap());
        let regions: Vec<_> = on_gpus.iter().chain([&pair.remote]).collect();
        let grants: Vec<_> =
            regions.iter().map(|region| region.grant(.., Access::Write).unwrap()).collect();
        let mut batch = Batch::new();
        for at in [512, 0] {
            grants
                .iter()
                .for_each(|grant| batch.push(&pair.local, at, &grant.descriptor(), at, 512));
        }
        pair.warm_up().await;
        spy.set("reads", 0);
        pair.connection.write(batch).await.unwrap();
        assert_eq!(spy.get("reads"), flushes);
        regions.iter().for_each(|region| assert_holds(region, &noise(1, KIB)));
    }
}

async fn gpu_memory_that_cannot_be_registered_is_staged(path: Path) {
    let driver = gpu_driver();
    driver.set("refuses_dma_buf", 1);
    let with_tcp = || path.engine_with(|config| config.transports.push(Transport::Tcp));
    assert_eq!(exchange(with_tcp(), with_tcp()).await, 1);
    let error = path.engine().alloc_on_gpu(0, LEN).unwrap_err();
    assert!(error.to_string().contains("dma-buf or a peer-memory module"), "{error}");
}
