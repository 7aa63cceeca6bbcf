//! Promise 6: dropping a `Transfer` or a `Grant` is a fence, on whichever thread that happens.
#![allow(unsafe_code)]

use std::pin::pin;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use futures::FutureExt;
use towline::*;

use crate::support::*;

crate::scenarios![
    a_read_that_a_timeout_drops_never_lands_afterwards,
    a_dropped_write_never_carries_later_bytes,
    a_dropped_grant_takes_no_write_and_gives_no_later_bytes,
    a_drop_waits_for_no_frozen_process on Host,
    a_drop_waits_for_no_held_network if lacks_proxy,
    a_waker_may_drop_what_its_own_thread_is_sending on Host,
    a_waker_may_start_thousands_of_transfers on Once,
    an_owner_is_dropped_by_neither_a_worker_nor_the_callers_executor on Host,
    registering_waits_for_no_owners_destructor on Host,
];

/// Only a drop that needs no peer can end before the test's watchdog does.
fn patient(path: Path) -> Engine {
    path.engine_with(|config| config.rdma_drain_timeout = 10 * LONG)
}

/// Waits until the transfer is under way, so that the drop meets a copy.
fn under_way(transfer: &Transfer) {
    while transfer.progress().done == 0 && transfer.result().is_none() {
        std::thread::yield_now();
    }
}

const LATER: u8 = 0xee;

/// What the caller puts there next. The end is written first, since a copy runs the other way.
fn reuse(region: &Region) {
    for at in (0..region.len() / (64 * KIB)).rev() {
        region.copy_in(at * 64 * KIB, &[LATER; 64 << 10]).unwrap();
    }
}

fn earlier(region: &Region) {
    region.copy_in(0, &vec![1; region.len() as usize]).unwrap();
}

fn rounds() -> impl Iterator<Item = u64> {
    [4 * KIB, 256 * KIB].into_iter().cycle().take(shrunk(24, 6) as usize)
}

async fn a_read_that_a_timeout_drops_never_lands_afterwards(path: Path) {
    let pair = path.pair(shrunk(8 * MIB, 4)).await;
    let other = filled(&pair.initiator, &noise(1, pair.local.len()));
    for block in rounds() {
        let read = pair.connection.read(backwards(&pair.local, &pair.descriptor, block));
        under_way(&read);
        let _ = tokio::time::timeout(Duration::ZERO, read).await;
        reuse(&pair.local);
        // This follows the late answers down every lane.
        pair.connection.read(whole(&other, &pair.descriptor)).await.unwrap();
        assert_holds(&pair.local, &vec![LATER; pair.local.len() as usize]);
    }
}

async fn a_dropped_write_never_carries_later_bytes(path: Path) {
    let pair = path.pair(shrunk(8 * MIB, 4)).await;
    earlier(&pair.remote);
    for block in rounds() {
        earlier(&pair.local);
        let write = pair.connection.write(backwards(&pair.local, &pair.descriptor, block));
        under_way(&write);
        drop(write);
        reuse(&pair.local);
        pair.connection.notify("the failed write has drained").await.unwrap();
        assert!(!contents(&pair.remote).contains(&LATER));
    }
}

async fn a_dropped_grant_takes_no_write_and_gives_no_later_bytes(path: Path) {
    let pair = path.pair(shrunk(8 * MIB, 4)).await;
    let sink = filled(&pair.initiator, &vec![1; pair.local.len() as usize]);
    earlier(&pair.local);
    for block in rounds() {
        earlier(&pair.remote);
        let grant = pair.remote.grant(.., Access::ReadWrite).unwrap();
        let write = pair.connection.write(backwards(&pair.local, &grant.descriptor(), block));
        let read = pair.connection.read(backwards(&sink, &grant.descriptor(), block));
        under_way(&write);
        drop(grant);
        reuse(&pair.remote);
        let _ = tokio::join!(write, read);
        pair.connection.notify("the failed write has drained").await.unwrap();
        assert_holds(&pair.remote, &vec![LATER; pair.remote.len() as usize]);
        assert!(!contents(&sink).contains(&LATER));
    }
}

async fn a_drop_waits_for_no_frozen_process(path: Path) {
    let (log, len, engine) =
        (Log::capture(tracing::Level::DEBUG), shrunk(32 * MIB, 16), patient(path));
    let region = filled(&engine, &noise(1, len));
    let listener = engine.listen("127.0.0.1:0").await.unwrap();
    let (mut reader, mut connection) = (Peer::start(path, len), None);
    // A puller must be caught in the middle of a copy, which takes a few tries.
    loop {
        let grant = region.grant(.., Access::Read).unwrap().publish("kv").unwrap();
        reader.read_in_a_loop(listener.local_addr());
        if connection.is_none() {
            connection = Some(listener.accept().await.unwrap());
        }
        // The first read under this grant has ended, so the reader has found it.
        let sent = || connection.as_ref().unwrap().stats().bytes_sent;
        let before = sent();
        until(|| sent() > before + len).await;
        reader.freeze();
        drop(grant);
        region.copy_in(0, &noise(3, len)).unwrap();
        reader.thaw();
        assert_eq!(reader.hear(), "Revoked");
        region.copy_in(0, &noise(1, len)).unwrap();
        if path.pull == Pull::Never || log.text().contains("the peer is stopped") {
            break;
        }
    }
    assert!(!log.text().contains("the peer is late"));
}

async fn a_drop_waits_for_no_held_network(path: Path) {
    let len = shrunk(32 * MIB, 8);
    let mut pair = path.proxied(patient(path), patient(path), len).await;
    pair.proxy().hold(Flow::first_link());
    let transfers = [pair.connection.write(pair.all()), pair.connection.read(pair.all())];
    pair.proxy().holding(KIB).await;
    drop(transfers);
    reuse(&pair.local);
    // By RDMA the peer has this grant's keys, and cannot give them back.
    drop(std::mem::replace(&mut pair.grant, pair.remote.grant(.., Access::Read).unwrap()));
    pair.remote.copy_in(0, &noise(3, len)).unwrap();
    pair.proxy().release();
    pair.connection.notify("the failed write has drained").await.unwrap();
    assert_holds(&pair.local, &vec![LATER; len as usize]);
    assert_holds(&pair.remote, &noise(3, len));
}

/// Runs its code on whichever thread wakes it, as an executor that polls in place would.
struct Inline(Mutex<Option<Box<dyn FnOnce() + Send>>>);

impl Wake for Inline {
    fn wake(self: Arc<Self>) {
        let code = self.0.lock().unwrap().take();
        code.into_iter().for_each(|code| code());
    }
}

fn when_woken<F: Future>(future: std::pin::Pin<&mut F>, code: impl FnOnce() + Send + 'static) {
    let waker = Waker::from(Arc::new(Inline(Mutex::new(Some(Box::new(code))))));
    assert!(future.poll(&mut Context::from_waker(&waker)).is_pending());
}

/// The one worker is stuck in the middle of a write and of an answer, and has the leases of both.
async fn a_waker_may_drop_what_its_own_thread_is_sending(path: Path) {
    let len = shrunk(64 * MIB, 16);
    for by_notification in [false, true] {
        let engine = path.engine_with(|config| (config.workers, config.tcp_window) = (1, len));
        let (mut peer, region) = (Peer::start(path, len), filled(&engine, &noise(1, len)));
        let grant = region.grant(.., Access::Read).unwrap().publish("kv").unwrap();
        let listener = engine.listen("127.0.0.1:0").await.unwrap();
        peer.read_in_a_loop(listener.local_addr());
        let connection = listener.accept().await.unwrap();
        let remote = connection.lookup("kv").await.unwrap();
        until(|| connection.stats().bytes_sent > 0).await;
        peer.freeze();
        let write = connection.write(whole(&region, &remote));

        let (other, notifications) = (path.engine(), engine.notifications());
        let caller = other.session(listener.local_addr()).await.unwrap();
        let mut message = pin!(listener.accept().await.unwrap().recv(Blocks::new()));
        let (mut news, (done, dropped)) = (pin!(notifications.recv()), mpsc::channel());
        let code = move || {
            drop((write, grant));
            done.send(()).unwrap();
        };
        let _bait = if by_notification {
            when_woken(news.as_mut(), code);
            caller.notify("now")
        } else {
            when_woken(message.as_mut(), code);
            caller.send(Blocks::new())
        };
        dropped.recv().unwrap();
        region.copy_in(0, &noise(3, len)).unwrap();
        peer.thaw();
        assert_eq!(peer.hear(), "Revoked");
    }
}

/// The waker runs on the actor's own thread, so the actor takes none of them meanwhile.
async fn a_waker_may_start_thousands_of_transfers(path: Path) {
    let pair = path.pair(KIB).await;
    let (back, (started, transfers)) = (pair.listener.accept().await.unwrap(), mpsc::channel());
    let (mut bait, connection) =
        (pin!(pair.connection.recv(Blocks::new())), pair.connection.clone());
    let batch = pair.all();
    when_woken(bait.as_mut(), move || {
        let all: Vec<_> = (0..5000).map(|_| connection.write(batch.clone())).collect();
        started.send(all).unwrap();
    });
    back.send(Blocks::new()).await.unwrap();
    futures::future::try_join_all(transfers.recv().unwrap()).await.unwrap();
    assert_holds(&pair.remote, &noise(1, KIB));
}

/// Says on which thread it is dropped, and takes a grant with it.
struct Owner {
    _bytes: Vec<u8>,
    _grant: Grant,
    thread: mpsc::Sender<String>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.thread.send(std::thread::current().name().unwrap_or_default().into()).unwrap();
    }
}

async fn an_owner_is_dropped_by_neither_a_worker_nor_the_callers_executor(path: Path) {
    let (pair, (thread, threads)) = (path.pair(MIB).await, mpsc::channel());
    let lend = || {
        let (mut bytes, _grant) = (noise(3, MIB), pair.local.grant(.., Access::Read).unwrap());
        let start = bytes.as_mut_ptr();
        let owner = Owner { _bytes: bytes, _grant, thread: thread.clone() };
        // SAFETY: the owner keeps the heap block, and nothing else touches it.
        unsafe { pair.initiator.lend(start, MIB as usize, owner) }.unwrap()
    };
    lend().deregister().await.unwrap();
    assert_eq!(threads.try_recv().unwrap(), "towline-owners");

    // A posted receive keeps its region until the message comes, so the engine is its last holder.
    let receive = pair.connection.recv(Blocks::single(&lend(), 0, MIB));
    receive.detach().await;
    let back = pair.listener.accept().await.unwrap();
    back.send(Blocks::single(&pair.remote, 0, MIB)).await.unwrap();
    assert_eq!(threads.recv().unwrap(), "towline-owners");
}

/// As with a pool of buffers, whose lock is held to take one and is taken to give one back.
async fn registering_waits_for_no_owners_destructor(path: Path) {
    struct Pooled(Vec<u8>, Arc<Mutex<Vec<Vec<u8>>>>);

    impl Drop for Pooled {
        fn drop(&mut self) {
            self.1.lock().unwrap().push(std::mem::take(&mut self.0));
        }
    }

    let (engine, pool) = (path.engine(), Arc::new(Mutex::new(Vec::new())));
    let mut owner = Pooled(noise(1, KIB), Arc::clone(&pool));
    // SAFETY: the owner keeps the heap block, and nothing else touches it.
    let region = unsafe { engine.lend(owner.0.as_mut_ptr(), KIB as usize, owner) }.unwrap();
    let deregistered = {
        let _taking = pool.lock().unwrap();
        let mut deregistered = Box::pin(region.deregister());
        assert!((&mut deregistered).now_or_never().is_none());
        engine.alloc(KIB).unwrap();
        deregistered
    };
    deregistered.await.unwrap();
    assert_eq!(pool.lock().unwrap().len(), 1);
}
