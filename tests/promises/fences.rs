//! Promise 5: `revoke` is a fence. And no byte of a failed write lands after a later success.
#![allow(unsafe_code)]

use std::io::Write;
use std::sync::Arc;

use towline::*;

use crate::support::raw::{self, Mock};
use crate::support::*;

crate::scenarios![
    a_write_held_in_the_network_cannot_land_after_revoke if lacks_proxy,
    revoke_in_the_middle_of_a_frame_spares_other_grants on Host if lacks_proxy,
    a_frozen_reader_never_sees_later_contents,
    revoke_finishes_a_stuck_answer_with_the_earlier_bytes on Tcp,
    revoke_races_writers,
    dropping_a_grant_revokes_it,
    only_a_transfer_that_met_no_live_grant_is_called_stale if lacks_proxy,
    an_old_descriptor_never_reaches_new_memory_at_its_address,
    overlapping_registrations_are_independent,
    a_retry_is_not_overtaken_by_the_write_that_failed if lacks_proxy,
    a_message_is_not_overtaken_by_a_write_that_failed if lacks_proxy,
    a_dead_links_bytes_cannot_land_after_its_successor_starts if lacks_proxy,
    answers_that_wait_in_a_socket_keep_their_earlier_bytes on Tcp,
    a_cancel_spares_the_other_transfers_and_their_lanes on Lanes,
    a_peer_that_vanishes_raises_no_signal on Tcp,
];

async fn a_write_held_in_the_network_cannot_land_after_revoke(path: Path) {
    let pair = path.proxied_pair(2 * MIB).await;
    pair.proxy().hold(Flow::lanes(Flow::Up));
    let write = pair.connection.write(pair.all());
    pair.proxy().holding(2 * MIB).await;
    pair.grant.revoke().await.unwrap();
    pair.remote.copy_in(0, &noise(3, 2 * MIB)).unwrap();
    pair.proxy().release();
    assert!(!fails(write.await, ErrorKind::Revoked).is_retryable());
    pair.connection.notify("the lanes are drained").await.unwrap();
    assert_holds(&pair.remote, &noise(3, 2 * MIB));
}

async fn revoke_in_the_middle_of_a_frame_spares_other_grants(path: Path) {
    for block in [256, MIB] {
        let pair = path.proxied_pair(MIB).await;
        let other = pair.target.alloc(MIB).unwrap();
        let other_grant = other.grant(.., Access::Write).unwrap();
        pair.proxy().allow(Flow::lanes(Flow::Up), 300 * KIB);
        let doomed = pair.connection.write(backwards(&pair.local, &pair.descriptor, block));
        let before = noise(2, MIB);
        until(|| contents(&pair.remote) != before).await;
        let bystanders: Vec<_> = (0..8)
            .map(|_| pair.connection.write(whole(&pair.local, &other_grant.descriptor())))
            .collect();

        pair.grant.revoke().await.unwrap();
        pair.remote.copy_in(0, &noise(3, MIB)).unwrap();
        pair.proxy().release();
        fails(doomed.await, ErrorKind::Revoked);
        futures::future::try_join_all(bystanders).await.unwrap();
        assert_holds(&pair.remote, &noise(3, MIB));
        assert_holds(&other, &noise(1, MIB));
        assert_eq!(pair.proxy().sockets(), path.sockets_of_a_link());
    }
}

async fn a_frozen_reader_never_sees_later_contents(path: Path) {
    let (len, engine) = (shrunk(64 * MIB, 8), path.engine());
    let region = filled(&engine, &noise(1, len));
    let grant = region.grant(.., Access::Read).unwrap().publish("kv").unwrap();
    let listener = engine.listen("127.0.0.1:0").await.unwrap();
    let mut reader = Peer::start(path, len);
    reader.read_in_a_loop(listener.local_addr());
    let connection = listener.accept().await.unwrap();
    until(|| connection.stats().bytes_sent > 0).await;
    reader.freeze();
    grant.revoke().await.unwrap();
    region.copy_in(0, &noise(3, len)).unwrap();
    reader.thaw();
    assert_eq!(reader.hear(), "Revoked");
}

/// The mock asks for far more than the sockets hold, and reads nothing until the revoke is over.
async fn revoke_finishes_a_stuck_answer_with_the_earlier_bytes(path: Path) {
    let pair = path.pair(4 * MIB).await;
    let _first = pair.listener.accept().await.unwrap();
    let mut mock = Mock::connect(pair.listener.local_addr());
    let connection = pair.listener.accept().await.unwrap();
    let request = raw::request(raw::READ, &raw::key(&pair.descriptor), 0, 4 * MIB as u32);
    mock.lane.write_all(&request.repeat(32)).unwrap();
    until(|| connection.stats().bytes_sent > 0).await;
    pair.connection.read(pair.all()).await.unwrap();

    pair.grant.revoke().await.unwrap();
    pair.remote.copy_in(0, &noise(3, 4 * MIB)).unwrap();
    let kinds = (0..32).map(|_| {
        let (kind, ..) = mock.next_header();
        assert!(
            kind == raw::DONE
                || raw::read_bytes(&mut mock.lane, 4 * MIB as usize) == noise(2, 4 * MIB)
        );
        kind
    });
    let kinds: Vec<u8> = kinds.collect();
    assert_eq!((kinds[0], kinds[31]), (raw::DATA, raw::DONE));
}

async fn revoke_races_writers(path: Path) {
    let pair = path.pair(2 * MIB).await;
    let fresh = noise(3, 2 * MIB);
    for round in 0..shrunk(100, 16) as usize {
        let grant = pair.remote.grant(.., Access::Write).unwrap();
        let batch = backwards(&pair.local, &grant.descriptor(), [512, 128 * KIB][round % 2]);
        let mut writes: Vec<_> = (0..4).map(|_| pair.connection.write(batch.clone())).collect();
        while writes[round % 4].progress().done == 0 {
            std::thread::yield_now();
        }
        grant.revoke().await.unwrap();
        pair.remote.copy_in(0, &fresh).unwrap();
        futures::future::join_all(writes.drain(..)).await;
        pair.connection.notify("").await.unwrap();
        assert_holds(&pair.remote, &fresh);
    }
}

async fn dropping_a_grant_revokes_it(path: Path) {
    let pair = path.pair(KIB).await;
    let batch = pair.all();
    drop(pair.grant);
    fails(pair.connection.write(batch).await, ErrorKind::Revoked);
    assert_holds(&pair.remote, &noise(2, KIB));
}

async fn only_a_transfer_that_met_no_live_grant_is_called_stale(path: Path) {
    let pair = path.proxied_pair(MIB).await;
    let gone = pair.remote.grant(.., Access::ReadWrite).unwrap().descriptor();
    for (start, len) in [Connection::write, Connection::read]
        .into_iter()
        .flat_map(|start| [(start, 64), (start, MIB)])
    {
        let refused = start(&pair.connection, Batch::single(&pair.local, 0, &gone, 0, len));
        assert!(fails(refused.await, ErrorKind::Revoked).was_stale_on_arrival());
    }
    // It has several slices, of which one could have landed before the next was refused.
    let several = pair.connection.write(backwards(&pair.local, &gone, 64));
    assert!(!fails(several.await, ErrorKind::Revoked).was_stale_on_arrival());

    pair.connection.notify("the lanes are drained").await.unwrap();
    if path.memory == Memory::Host {
        pair.proxy().allow(Flow::lanes(Flow::Up), 300 * KIB);
        let cut_short = pair.connection.write(pair.all());
        until(|| contents(&pair.remote) != noise(2, MIB)).await;
        pair.grant.revoke().await.unwrap();
        pair.proxy().release();
        assert!(!fails(cut_short.await, ErrorKind::Revoked).was_stale_on_arrival());
    }
}

/// Registers the bytes of `backing` once more, in the same engine.
fn alias(engine: &Engine, backing: &Region, offset: usize, len: usize, token: Arc<()>) -> Region {
    // SAFETY: the owner keeps `backing` allocated, and no test deregisters it.
    unsafe { engine.lend(backing.as_ptr().add(offset), len, (backing.clone(), token)) }.unwrap()
}

async fn an_old_descriptor_never_reaches_new_memory_at_its_address(path: Path) {
    let pair = path.pair(4 * KIB).await;
    let (backing, token) = (pair.target.alloc(4 * KIB).unwrap(), Arc::new(()));
    let mut old: Option<Descriptor> = None;
    for _ in 0..300 {
        let region = alias(&pair.target, &backing, 0, 4096, Arc::clone(&token));
        let grant = region.grant(.., Access::ReadWrite).unwrap();
        let bystander = pair.connection.write(pair.all());
        if let Some(old) = old.replace(grant.descriptor()) {
            assert_eq!(old.address(), grant.descriptor().address());
            let error =
                fails(pair.connection.write(whole(&pair.local, &old)).await, ErrorKind::Revoked);
            assert!(error.to_string().contains("stale"));
        }
        bystander.await.unwrap();
        region.deregister().await.unwrap();
        assert_eq!(Arc::strong_count(&token), 1);
    }
    assert_holds(&backing, &[0; 4096]);
}

async fn overlapping_registrations_are_independent(path: Path) {
    let pair = path.pair(KIB).await;
    let [same, nested] = [(0, 1024), (100, 50)]
        .map(|(at, len)| alias(&pair.target, &pair.remote, at, len, Arc::default()));
    let (gone, readable) =
        (same.grant(.., Access::ReadWrite).unwrap(), nested.grant(.., Access::Read).unwrap());
    same.deregister().await.unwrap();
    fails(pair.connection.write(whole(&pair.local, &gone.descriptor())).await, ErrorKind::Revoked);
    let part = Batch::single(&pair.local, 0, &readable.descriptor(), 0, 50);
    fails(pair.connection.write(part.clone()).await, ErrorKind::AccessDenied);
    pair.connection.read(part).await.unwrap();
    assert_eq!(contents(&pair.local)[..50], noise(2, KIB)[100..150]);
    pair.connection.write(pair.all()).await.unwrap();
}

async fn a_retry_is_not_overtaken_by_the_write_that_failed(path: Path) {
    let pair = path.proxied_pair(4 * MIB).await;
    pair.proxy().hold([Flow::Up(2)]);
    let first = pair.connection.write(pair.all());
    pair.proxy().holding(256 * KIB).await;
    first.cancel();
    fails(first.await, ErrorKind::Cancelled);

    // In pieces, so that most of them would take the lanes that are free.
    pair.local.copy_in(0, &noise(3, 4 * MIB)).unwrap();
    let piece = |index: u64| {
        Batch::single(&pair.local, index * 64 * KIB, &pair.descriptor, index * 64 * KIB, 64 * KIB)
    };
    let mut retries: Vec<Transfer> =
        (0..64).map(|index| pair.connection.write(piece(index))).collect();
    // With TCP behind it, RDMA's queue pairs are cut off, and the retries need not wait for them.
    if !(path.is_rdma() && path.has_lanes()) {
        assert_pending(&mut retries[0]);
    }
    pair.proxy().release();
    futures::future::try_join_all(retries).await.unwrap();
    pair.proxy().drained().await;
    assert_holds(&pair.remote, &noise(3, 4 * MIB));
}

async fn a_message_is_not_overtaken_by_a_write_that_failed(path: Path) {
    let pair = path.proxied_pair(2 * MIB).await;
    let back = pair.listener.accept().await.unwrap();
    pair.proxy().hold([Flow::Up(3)]);
    let write = pair.connection.write(pair.all());
    pair.proxy().holding(256 * KIB).await;
    drop(write);

    let message = filled(&pair.initiator, b"fresh");
    let _send = pair.connection.send(Blocks::single(&message, 0, 5));
    let mut receive = back.recv(Blocks::single(&pair.remote, MIB, 5));
    assert_pending(&mut receive);
    pair.proxy().release();
    receive.await.unwrap();
    pair.proxy().drained().await;
    assert!(contents(&pair.remote)[MIB as usize..].starts_with(b"fresh"));
}

async fn a_dead_links_bytes_cannot_land_after_its_successor_starts(path: Path) {
    let pair = path.proxied_pair(MIB).await;
    pair.proxy().hold(Flow::first_link());
    let first = pair.connection.write(pair.all());
    pair.proxy().holding(MIB).await;
    pair.connection.close().await;
    fails(first.await, ErrorKind::Cancelled);

    pair.local.copy_in(0, &noise(3, MIB)).unwrap();
    pair.proxy().let_new_links_pass();
    let successor = pair.initiator.session(pair.proxy().address).await.unwrap();
    successor.write(pair.all()).await.unwrap();
    // The old link's end is still held, so only its successor can have ended it.
    assert!(lost(&pair.target).await.1.to_string().contains("reconnected"));
    pair.proxy().release();
    pair.proxy().drained().await;
    assert_holds(&pair.remote, &noise(3, MIB));
}

/// A mock that has asked for all of "kv", and has read none of it.
async fn stalled_reader(path: Path, target: Engine, len: u64) -> (Pair, Mock) {
    let pair = Pair::new(path.engine(), target, len, false).await;
    pair.listener.accept().await.unwrap();
    let mut mock = Mock::connect(pair.listener.local_addr());
    let connection = pair.listener.accept().await.unwrap();
    let request = raw::request(raw::READ, &raw::key(&pair.descriptor), 0, len as u32);
    mock.lane.write_all(&request).unwrap();
    until(|| connection.stats().bytes_sent > 0).await;
    (pair, mock)
}

/// The whole answer fits the sockets, so only the kernel has it when the grant is revoked.
async fn answers_that_wait_in_a_socket_keep_their_earlier_bytes(path: Path) {
    let (pair, mut mock) = stalled_reader(path, path.engine(), MIB).await;
    pair.grant.revoke().await.unwrap();
    pair.remote.copy_in(0, &noise(3, MIB)).unwrap();
    assert_eq!(mock.next_header().0, raw::DATA);
    assert!(raw::read_bytes(&mut mock.lane, MIB as usize) == noise(2, MIB));
}

async fn a_cancel_spares_the_other_transfers_and_their_lanes(path: Path) {
    let len = 16 * MIB;
    let pair = path.proxied_pair(len).await;
    let other = pair.target.alloc(len).unwrap();
    let (grant, spared) = (other.grant(.., Access::Write).unwrap(), noise(4, len));
    pair.proxy().hold(Flow::lanes(Flow::Up));
    let doomed = pair.connection.write(pair.all());
    let bystander =
        pair.connection.write(whole(&filled(&pair.initiator, &spared), &grant.descriptor()));
    pair.proxy().holding(MIB).await;
    doomed.cancel();
    fails(doomed.await, ErrorKind::Cancelled);
    pair.local.copy_in(0, &noise(3, len)).unwrap();
    pair.proxy().release();
    bystander.await.unwrap();
    pair.connection.notify("the lanes are drained").await.unwrap();
    assert_holds(&other, &spared);
    assert_each_byte_from(&pair.remote, &noise(2, len), &noise(1, len));
    assert_eq!(pair.proxy().sockets(), path.sockets_of_a_link());
}

/// A C program has not ignored SIGPIPE, as Rust's runtime has.
async fn a_peer_that_vanishes_raises_no_signal(path: Path) {
    // SAFETY: the default action runs no code of ours.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    let target = path.engine_with(|config| config.tcp_send_buffer = Some(64 * KIB));
    let (pair, mock) = stalled_reader(path, target, 4 * MIB).await;
    drop(mock);
    lost(&pair.target).await;
    pair.connection.read(pair.all()).await.unwrap();
    assert_holds(&pair.local, &noise(2, 4 * MIB));
}
