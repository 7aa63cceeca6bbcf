//! No allocation per block, anywhere in either engine.

#[path = "common/counting.rs"]
mod counting;

use towline::{Access, Batch, Config, Engine, Transport};

/// One test, since the count is of the whole process. `benches/verbs_cost.rs` counts for verbs.
#[tokio::test]
async fn allocations_follow_slices_and_not_blocks() {
    for (transport, pulls) in
        [(Transport::Tcp, false), (Transport::Local, false), (Transport::Local, true)]
    {
        let mut config = Config::default();
        (config.transports, config.local_pull) = (vec![transport], pulls);
        count_on(config).await;
    }
}

async fn count_on(config: Config) {
    let (blocks, len) = (65_536, 256);
    let [initiator, target] = [(); 2].map(|()| Engine::new(config.clone()).unwrap());
    let [local, remote] =
        [&initiator, &target].map(|engine| engine.alloc(2 * blocks * len).unwrap());
    let grant = remote.grant(.., Access::ReadWrite).unwrap();
    let peer =
        initiator.session(target.listen("127.0.0.1:0").await.unwrap().local_addr()).await.unwrap();
    for start in [towline::Connection::write, towline::Connection::read] {
        let before = counting::allocations();
        let mut batch = Batch::new();
        (0..blocks).for_each(|block| {
            batch.push(&local, 2 * block * len, &grant.descriptor(), 2 * block * len, len)
        });
        start(&peer, batch).await.unwrap();
        let allocations = counting::allocations() - before;
        assert!(allocations < blocks / 16, "{allocations} allocations for {blocks} blocks");
    }
}
