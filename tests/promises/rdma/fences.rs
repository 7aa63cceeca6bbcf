//! The promises, once the keys are known and the NICs work without either process.

use std::time::Duration;

use futures::future::{join_all, try_join_all};
use towline::*;

use crate::support::*;

crate::scenarios![
    a_frozen_target_is_written_and_read on Verbs,
    a_killed_target_fails_transfers_that_have_its_keys on Rdma,
    a_frozen_writers_held_packets_cannot_land_after_revoke on Rdma if lacks_packets,
    a_frozen_receiver_cannot_hold_a_cancelled_send on Rdma if lacks_proxy,
    deregistering_stops_a_read_that_is_on_the_wire on Rdma if lacks_proxy,
    a_forged_descriptor_gains_nothing on Rdma,
    a_message_of_tiny_blocks_arrives on Rdma,
    a_short_transfer_passes_a_burst on Rdma if lacks_proxy,
    a_throttled_rail_that_keeps_completing_is_not_dead on Verbs if lacks_wires,
];

fn lacks_packets(path: Path) -> Option<String> {
    let is_real = !["", "efa"].contains(&path.provider);
    lacks_proxy(path).or(is_real.then(|| "the real library's packets cannot be held".into()))
}

async fn with_keys(path: Path, len: u64) -> (Engine, Peer, Connection, Region, Descriptor) {
    let (engine, peer) = (path.engine(), Peer::start(path, len));
    let connection = engine.session(&peer.address).await.unwrap();
    let remote = connection.lookup("kv").await.unwrap();
    warm_up(&engine, &connection, &remote).await;
    let local = filled(&engine, &noise(1, len));
    (engine, peer, connection, local, remote)
}

async fn a_frozen_target_is_written_and_read(path: Path) {
    let (engine, peer, connection, local, remote) = with_keys(path, MIB).await;
    peer.freeze();
    connection.write(whole(&local, &remote)).await.unwrap();
    let copy = engine.alloc(MIB).unwrap();
    connection.read(whole(&copy, &remote)).await.unwrap();
    assert_holds(&copy, &noise(1, MIB));
    // Its NIC cannot vouch for the process.
    assert_pending(&mut connection.notify("are you there"));
}

async fn a_killed_target_fails_transfers_that_have_its_keys(path: Path) {
    let (_engine, peer, connection, local, remote) = with_keys(path, 4 * MIB).await;
    let stream = async |start: fn(&Connection, Batch) -> Transfer| loop {
        if let Err(error) = start(&connection, whole(&local, &remote)).await {
            break error;
        }
    };
    let kill = async {
        until(|| connection.stats().bytes_sent > 0).await;
        drop(peer);
    };
    let (write, read, ()) = tokio::join!(stream(Connection::write), stream(Connection::read), kill);
    assert!(
        [write, read]
            .iter()
            .all(|error| error.is_retryable() && error.kind() != ErrorKind::TimedOut)
    );
}

async fn a_frozen_writers_held_packets_cannot_land_after_revoke(path: Path) {
    let (engine, wire) = (path.engine(), Wire::new(0));
    let region = filled(&engine, &noise(1, MIB));
    let grant = region.grant(.., Access::Write).unwrap().publish("kv").unwrap();
    let listener = engine.listen("127.0.0.1:0").await.unwrap();
    let mut writer = Peer::start(path, MIB);
    writer.write_in_a_loop(listener.local_addr());
    let connection = listener.accept().await.unwrap();
    until(|| connection.stats().bytes_received > 0).await;
    wire.allow(300 * KIB);
    wire.holding().await;
    writer.freeze();

    grant.revoke().await.unwrap();
    region.copy_in(0, &noise(3, MIB)).unwrap();
    wire.release();
    assert_holds(&region, &noise(3, MIB));
    writer.thaw();
    assert_eq!(writer.hear(), "Revoked");
    assert_holds(&region, &noise(3, MIB));
    assert!(connection.peer_id().is_some());
}

/// The receiver is only deaf, so that its NIC has READs under way and it never releases them.
async fn a_frozen_receiver_cannot_hold_a_cancelled_send(path: Path) {
    let pair = path.proxied_pair(MIB).await;
    let (back, wire) = (pair.listener.accept().await.unwrap(), pair.proxy().wire.as_ref().unwrap());
    wire.allow(300 * KIB);
    let receive = pair.connection.recv(Blocks::single(&pair.local, 0, MIB));
    let send = back.send(Blocks::single(&pair.remote, 0, MIB));
    wire.holding().await;
    pair.proxy().hold_control();
    send.cancel();
    fails(send.await, ErrorKind::Cancelled);
    pair.remote.copy_in(0, &noise(3, MIB)).unwrap();
    pair.proxy().release();
    if receive.await.is_ok() {
        assert_holds(&pair.local, &noise(2, MIB));
    }
    assert_each_byte_from(&pair.local, &noise(1, MIB), &noise(2, MIB));
}

async fn deregistering_stops_a_read_that_is_on_the_wire(path: Path) {
    let pair = path.proxied_pair(4 * MIB).await;
    pair.proxy().allow(Flow::lanes(Flow::Down), 300 * KIB);
    let read = pair.connection.read(pair.all());
    pair.proxy().holding(KIB).await;
    let other = pair.initiator.alloc(4 * MIB).unwrap();
    let bystander = pair.connection.read(whole(&other, &pair.descriptor));
    let mut bytes = pair.local.clone().into_allocation().await.unwrap();
    bytes.fill(0xdd);
    pair.proxy().release();
    fails(read.await, ErrorKind::Deregistered);
    bystander.await.unwrap();
    assert_holds(&other, &noise(2, 4 * MIB));
    assert!(bytes.iter().all(|&byte| byte == 0xdd));
}

/// The NIC would allow all of these, since its key is the whole region's.
async fn a_forged_descriptor_gains_nothing(path: Path) {
    let pair = path.pair(3 * KIB).await;
    let forged = |access| {
        let grant = pair.remote.grant(KIB..2 * KIB, access).unwrap();
        let mut bytes = grant.descriptor().to_bytes();
        bytes[3] = 3;
        bytes[36..52].fill(0xff);
        (grant, Descriptor::from_bytes(&bytes).unwrap())
    };
    let [(_a, readable), (_b, writable)] = [Access::Read, Access::Write].map(forged);
    let block = |remote, offset, len| Batch::single(&pair.local, 0, remote, offset, len);
    fails(pair.connection.write(block(&readable, 0, 1)).await, ErrorKind::AccessDenied);
    fails(pair.connection.read(block(&writable, 0, 1)).await, ErrorKind::AccessDenied);
    for (offset, len) in [(KIB, 1), (0, KIB + 1), (u64::MAX - KIB, KIB)] {
        fails(pair.connection.write(block(&writable, offset, len)).await, ErrorKind::OutOfBounds);
    }
    pair.connection.write(block(&writable, 0, KIB)).await.unwrap();
    let mut expected = noise(2, 3 * KIB);
    expected[1024..2048].copy_from_slice(&noise(1, 3 * KIB)[..1024]);
    assert_holds(&pair.remote, &expected);
}

/// More blocks than a map of keys holds, so they go through a staging buffer.
async fn a_message_of_tiny_blocks_arrives(path: Path) {
    let blocks = 100_000;
    let pair = path.pair(2 * blocks).await;
    let (back, mut message) = (pair.listener.accept().await.unwrap(), Blocks::new());
    (0..blocks).for_each(|index| message.push(&pair.local, 2 * index, 1));
    try_join_all([
        pair.connection.send(message),
        back.recv(Blocks::single(&pair.remote, 0, blocks)),
    ])
    .await
    .unwrap();
    let expected: Vec<u8> = noise(1, 2 * blocks).into_iter().step_by(2).collect();
    assert!(contents(&pair.remote).starts_with(&expected));
}

/// The wire stops before a third of the burst is through, so the order is the engine's choice.
async fn a_short_transfer_passes_a_burst(path: Path) {
    let len = 100_000 * 64;
    let pair = path.proxied_pair(len).await;
    pair.proxy().allow(Flow::lanes(Flow::Up), len / 2);
    let burst = pair.connection.write(backwards(&pair.local, &pair.descriptor, 64));
    pair.connection.write(Batch::single(&pair.local, 0, &pair.descriptor, 0, 64)).await.unwrap();
    assert!(burst.progress().done < len / 2);
    pair.proxy().release();
    burst.await.unwrap();
    assert_holds(&pair.remote, &noise(1, len));
}

/// Each transfer takes longer than every timeout, and so does the wait of the one behind it.
async fn a_throttled_rail_that_keeps_completing_is_not_dead(path: Path) {
    let timeout = Duration::from_secs(2);
    let impatient = |far| {
        Wire::engine(path, &[0], far, |config| {
            (config.timeout, config.peer_timeout, config.rdma_rail_timeout) =
                (timeout, timeout, timeout);
            (config.rdma_queue_pairs, config.rdma_slice_size, config.rdma_requests_per_post) =
                (Some(1), 16 * KIB, 4);
        })
    };
    let (pair, wire) =
        (Pair::new(impatient(false), impatient(true), MIB, false).await, Wire::new(0));
    wire.throttle(400 * KIB);
    let results = join_all([
        pair.connection.write(pair.all()),
        pair.connection.write(Batch::single(&pair.local, 0, &pair.descriptor, 0, MIB / 4)),
    ])
    .await;
    results.into_iter().for_each(|result| _ = result.unwrap());
    assert_holds(&pair.remote, &noise(1, MIB));
    assert_eq!(pair.connection.stats().rails[0].failures, 0);
}
