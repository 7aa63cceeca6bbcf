//! Promises 2, 3 and 6: every transfer ends, and then leaves our memory alone.
#![allow(unsafe_code)]

use std::sync::mpsc;
use std::time::{Duration, Instant};

use towline::*;

use crate::support::*;

crate::scenarios![
    no_success_while_the_target_is_stopped,
    a_read_that_timed_out_never_touches_its_buffer,
    a_read_cancelled_in_the_middle_of_a_frame_stops_there on Host if lacks_proxy,
    a_write_that_is_stuck_in_a_frame_keeps_its_earlier_bytes on Lanes,
    later_contents_of_a_failed_writes_source_never_leave if lacks_proxy,
    deregistering_fails_the_transfers_that_need_the_region on Host,
    the_default_timeout_and_a_deadline_both_end_a_stall,
    a_slow_link_that_keeps_moving_is_not_dead on Lanes,
    a_stopped_peer_delays_no_other,
    the_engine_holds_the_memory_of_a_detached_transfer if lacks_proxy,
    teardown_in_every_order_touches_no_freed_memory,
    the_engine_drops_while_facing_a_stopped_peer,
];

struct Frozen {
    peer: Peer,
    engine: Engine,
    connection: Connection,
    local: Region,
    remote: Descriptor,
}

async fn frozen(path: Path, engine: Engine, len: u64) -> Frozen {
    let peer = Peer::start(path, len);
    let connection = engine.session(&peer.address).await.unwrap();
    let remote = connection.lookup("kv").await.unwrap();
    peer.freeze();
    Frozen { local: filled(&engine, &noise(1, len)), peer, engine, connection, remote }
}

async fn no_success_while_the_target_is_stopped(path: Path) {
    let Frozen { peer, engine: _engine, connection, local, remote } =
        frozen(path, path.engine(), KIB).await;
    let mut write = connection.write(whole(&local, &remote));
    assert_pending(&mut write);
    assert_eq!(write.progress().done, 0);
    peer.thaw();
    assert_eq!(write.await.unwrap(), KIB);
}

async fn a_read_that_timed_out_never_touches_its_buffer(path: Path) {
    let Frozen { peer, engine, connection, local, remote } =
        frozen(path, path.engine(), 8 * MIB).await;
    let error =
        fails(connection.read(whole(&local, &remote)).timeout(SHORT).await, ErrorKind::TimedOut);
    assert!(error.is_retryable() && error.to_string().contains(&peer.address), "{error}");
    local.copy_in(0, &noise(3, 8 * MIB)).unwrap();
    peer.thaw();
    // This follows the late answers down every lane.
    let other = engine.alloc(8 * MIB).unwrap();
    connection.read(whole(&other, &remote)).await.unwrap();
    assert_holds(&other, &noise(2, 8 * MIB));
    assert_holds(&local, &noise(3, 8 * MIB));
}

async fn a_read_cancelled_in_the_middle_of_a_frame_stops_there(path: Path) {
    for block in [256, MIB] {
        let pair = path.proxied_pair(MIB).await;
        pair.proxy().allow(Flow::lanes(Flow::Down), 300 * KIB);
        let read = pair.connection.read(backwards(&pair.local, &pair.descriptor, block));
        let before = noise(1, MIB);
        until(|| contents(&pair.local) != before).await;
        read.cancel();
        fails(read.await, ErrorKind::Cancelled);
        pair.local.copy_in(0, &noise(3, MIB)).unwrap();
        pair.proxy().release();
        let other = pair.initiator.alloc(MIB).unwrap();
        let followers =
            (0..2 * LANES).map(|_| pair.connection.read(whole(&other, &pair.descriptor)));
        futures::future::try_join_all(followers).await.unwrap();
        assert_holds(&pair.local, &noise(3, MIB));
    }
}

async fn later_contents_of_a_failed_writes_source_never_leave(path: Path) {
    let len = 8 * MIB;
    let pair = path.proxied_pair(len).await;
    pair.proxy().hold(Flow::lanes(Flow::Up));
    fails(pair.connection.write(pair.all()).timeout(SHORT).await, ErrorKind::TimedOut);
    pair.local.copy_in(0, &noise(3, len)).unwrap();
    pair.proxy().release();
    pair.connection.read(pair.all()).await.unwrap();
    assert_each_byte_from(&pair.local, &noise(2, len), &noise(1, len));
}

/// The window is wider than the sockets' buffers, so the writer is stuck in the middle of a frame.
async fn a_write_that_is_stuck_in_a_frame_keeps_its_earlier_bytes(path: Path) {
    let len = 64 * MIB;
    for block in [256, MIB] {
        let engine = path.engine_with(|config| (config.tcp_lanes, config.tcp_window) = (1, len));
        let Frozen { peer, engine: _engine, connection, local, remote } =
            frozen(path, engine, len).await;
        let write = connection.write(backwards(&local, &remote, block)).timeout(SHORT);
        fails(write.await, ErrorKind::TimedOut);
        // Offers take no room, so they all leave.
        assert!(
            (1..len + u64::from(path.pull != Pull::Never)).contains(&connection.stats().bytes_sent)
        );
        local.copy_in(0, &noise(3, len)).unwrap();
        peer.thaw();
        connection.read(whole(&local, &remote)).await.unwrap();
        assert_each_byte_from(&local, &noise(2, len), &noise(1, len));
    }
}

async fn deregistering_fails_the_transfers_that_need_the_region(path: Path) {
    let Frozen { peer, engine: _engine, connection, local, remote } =
        frozen(path, path.engine(), shrunk(64 * MIB, 4)).await;
    let transfers =
        [connection.write(whole(&local, &remote)), connection.read(whole(&local, &remote))];
    path.stuck(&connection).await;
    let mut bytes = local.clone().into_allocation().await.unwrap();
    bytes.fill(0xdd);
    peer.thaw();
    for transfer in transfers {
        fails(transfer.await, ErrorKind::Deregistered);
    }
    fails(connection.write(whole(&local, &remote)).await, ErrorKind::Deregistered);
    connection.close().await;
    assert!(bytes.iter().all(|&byte| byte == 0xdd));
}

async fn the_default_timeout_and_a_deadline_both_end_a_stall(path: Path) {
    let engine = path.engine_with(|config| config.timeout = SHORT);
    let Frozen { peer: _peer, engine: _engine, connection, local, remote } =
        frozen(path, engine, KIB).await;
    let mut patient = connection.read(whole(&local, &remote)).timeout(Duration::MAX);
    let dated =
        connection.read(whole(&local, &remote)).timeout(LONG).deadline(Instant::now() + SHORT);
    for transfer in [
        connection.notify("x"),
        connection.send(Blocks::new()),
        connection.write(whole(&local, &remote)),
        dated,
    ] {
        fails(transfer.await, ErrorKind::TimedOut);
    }
    fails(connection.lookup("kv").await, ErrorKind::TimedOut);
    assert_pending(&mut patient);
}

/// One slice takes longer than the timeout, and so does the wait of the transfer behind it.
async fn a_slow_link_that_keeps_moving_is_not_dead(path: Path) {
    let timeout = patience() / 2;
    let impatient = || {
        path.engine_with(|config| {
            (config.timeout, config.peer_timeout) = (timeout, timeout);
            (config.tcp_lanes, config.tcp_window) = (1, MIB);
        })
    };
    let trickle = async |start: fn(&Pair, &Connection) -> Vec<Transfer>| {
        let pair = Pair::new(impatient(), impatient(), MIB, true).await;
        let back = pair.listener.accept().await.unwrap();
        let flows = [Flow::Up(2), Flow::Down(2)];
        pair.proxy().hold(flows);
        let transfers = start(&pair, &back);
        for _ in 0..100 {
            pair.proxy().allow(flows, 8 * KIB);
            tokio::time::sleep(timeout / 40).await;
        }
        pair.proxy().release();
        futures::future::try_join_all(transfers).await.unwrap();
    };
    tokio::join!(
        trickle(|pair, _| vec![
            pair.connection.write(pair.all()),
            pair.connection.write(pair.all())
        ]),
        trickle(|pair, _| vec![pair.connection.read(pair.all()), pair.connection.read(pair.all())]),
        trickle(|pair, _| {
            let write = pair.connection.write(pair.all());
            futures::executor::block_on(pair.proxy().holding(MIB));
            drop(write);
            vec![pair.connection.notify("behind the failed write")]
        }),
        trickle(|pair, back| {
            let send = || pair.connection.send(Blocks::single(&pair.local, 0, MIB));
            let recv = || back.recv(Blocks::single(&pair.remote, 0, MIB));
            vec![send(), send(), recv(), recv()]
        }),
    );
}

async fn a_stopped_peer_delays_no_other(path: Path) {
    let engine = path.engine_with(|config| config.workers = 1);
    let Frozen { peer: _peer, engine, connection, local, remote } =
        frozen(path, engine, shrunk(64 * MIB, 4)).await;
    let stuck: Vec<Transfer> =
        (0..5000).map(|_| connection.write(whole(&local, &remote))).collect();
    let pair = Pair::new(engine, path.engine(), 16 * MIB, false).await;
    pair.connection.write(pair.all()).await.unwrap();
    assert!(stuck.iter().all(|transfer| transfer.result().is_none()));
}

async fn the_engine_holds_the_memory_of_a_detached_transfer(path: Path) {
    let len = shrunk(32 * MIB, 4);
    let pair = path.proxied_pair(len).await;
    pair.proxy().hold(Flow::lanes(Flow::Up));
    let source = filled(&pair.initiator, &noise(3, len));
    pair.connection.write(whole(&source, &pair.descriptor)).detach().await;
    drop(source);
    pair.proxy().release();
    pair.connection.flush().await.unwrap();
    assert_holds(&pair.remote, &noise(3, len));
}

/// Where another owner would free its bytes, this poisons them and keeps them for inspection.
struct Poisoning(Vec<u8>, mpsc::Sender<Vec<u8>>);

const POISON: u8 = 0xdd;

impl Drop for Poisoning {
    fn drop(&mut self) {
        self.0.fill(POISON);
        self.1.send(std::mem::take(&mut self.0)).unwrap();
    }
}

async fn teardown_in_every_order_touches_no_freed_memory(path: Path) {
    let len = shrunk(8 * MIB, 32);
    let target = path.engine();
    let remote = filled(&target, &vec![2; len as usize]);
    let address = target.listen("127.0.0.1:0").await.unwrap().local_addr();
    for case in 0..48 {
        let (engine, (grave, dug)) = (path.engine(), mpsc::channel());
        let mut owner = Poisoning(vec![1; len as usize], grave);
        // SAFETY: the owner keeps the heap block, and touches it only when dropped.
        let local = unsafe { engine.lend(owner.0.as_mut_ptr(), len as usize, owner) }.unwrap();
        let (connection, grant) =
            (engine.session(address).await.unwrap(), remote.grant(.., Access::ReadWrite).unwrap());
        let batch = backwards(&local, &grant.descriptor(), [256, 128 * KIB][case / 3 % 2]);
        let transfers: Vec<_> = (0..4)
            .flat_map(|_| [connection.write(batch.clone()), connection.read(batch.clone())])
            .collect();
        drop(batch);
        while transfers[1].progress().done == 0 {
            std::thread::yield_now();
        }

        let mut steps: Vec<Box<dyn FnOnce()>> = vec![
            Box::new(move || if case < 24 { drop(transfers) } else { std::mem::forget(transfers) }),
            Box::new(move || futures::executor::block_on(local.deregister()).unwrap()),
            Box::new(move || futures::executor::block_on(connection.close())),
            Box::new(move || drop(engine)),
        ];
        let mut order = case % 24;
        while !steps.is_empty() {
            let choices = steps.len();
            steps.remove(order % choices)();
            order /= choices;
        }
        grant.revoke().await.unwrap();
        assert!(
            !dug.try_recv().unwrap().iter().any(|&byte| byte != POISON),
            "case {case} wrote freed memory"
        );
        assert!(!contents(&remote).contains(&POISON), "case {case} sent freed memory");
    }
}

async fn the_engine_drops_while_facing_a_stopped_peer(path: Path) {
    drop(path.engine());
    let Frozen { peer, engine, connection, local, remote } =
        frozen(path, path.engine(), shrunk(64 * MIB, 4)).await;
    let transfers = [
        connection.write(whole(&local, &remote)),
        connection.recv(Blocks::new()),
        connection.notify("x"),
    ];
    let other_spelling = peer.address.replace("127.0.0.1", "localhost");
    assert!(tokio::time::timeout(SHORT, engine.session(other_spelling)).await.is_err());
    let notifications = engine.notifications();
    drop(engine);
    for transfer in transfers {
        fails(transfer.result().expect("it has ended"), ErrorKind::Closed);
    }
    fails(connection.write(whole(&local, &remote)).await, ErrorKind::Closed);
    assert!(notifications.recv().await.is_none());
}
