//! A short transfer is posted on its caller's thread. The promises hold for it all the same.

use std::sync::{Arc, Barrier};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures::FutureExt;
use towline::*;

use crate::support::*;

crate::scenarios![
    a_short_transfer_needs_no_worker on Lanes,
    a_failed_write_and_its_retry_keep_their_order_across_lanes on Lanes,
    a_cancelled_write_holds_back_an_earlier_ones_notification on Lanes,
    one_that_nobody_looks_at_still_times_out on Lanes,
    flush_and_either_ends_disconnect_wait_for_it on Lanes,
    it_goes_again_if_its_lane_is_lost on Lanes,
    the_lane_finishes_a_frame_that_the_socket_took_in_part on Tcp,
    both_ends_wait_cancel_and_drop_at_once on Lanes,
];

const LONGEST: u64 = 16 * KIB;
const SHORT_LANE: usize = 1;

/// Whether every I/O thread is waiting for events, and so every actor and lane is asleep.
fn io_threads_are_idle() -> bool {
    std::fs::read_dir("/proc/self/task").unwrap().flatten().all(|thread| {
        let read = |file| std::fs::read_to_string(thread.path().join(file)).unwrap_or_default();
        let call = read("syscall").split(' ').next().and_then(|number| number.parse().ok());
        !read("comm").starts_with("towline-io")
            || call.is_some_and(|call| ![-1, libc::SYS_futex].contains(&call))
    })
}

/// Starts transfers, and checks that they are posted inline.
struct InlinePosts(Log);

impl InlinePosts {
    fn new() -> Self {
        Self(Log::capture(tracing::Level::TRACE))
    }

    fn count(&self) -> usize {
        self.0.text().matches("posted inline").count()
    }

    fn short(&self, start: impl FnOnce() -> Transfer) -> Transfer {
        // Nothing announces that a task has gone to sleep.
        let began = std::time::Instant::now();
        while !io_threads_are_idle() {
            assert!(began.elapsed() < LONG, "an I/O thread never goes to sleep");
            std::thread::yield_now();
        }
        let (before, transfer) = (self.count(), start());
        assert_eq!(self.count(), before + 1, "it went through the actor");
        transfer
    }
}

/// Holds the thread that wakes it, between two meetings at the barrier.
struct Trap(Barrier);

impl Wake for Trap {
    fn wake(self: Arc<Self>) {
        self.0.wait();
        self.0.wait();
    }
}

fn wait_briefly() {
    let mut polls = 0;
    let mut second_poll = std::future::poll_fn(|cx| {
        polls += 1;
        cx.waker().wake_by_ref();
        if polls == 2 { Poll::Ready(()) } else { Poll::Pending }
    });
    wait_for(&mut second_poll, Duration::MAX);
}

async fn a_short_transfer_needs_no_worker(path: Path) {
    let engine = path.engine_with(|config| config.workers = 1);
    let pair = Pair::new(engine, path.engine(), LONGEST, false).await;
    pair.connection.read(pair.all()).await.unwrap();

    let other = path.engine();
    let listener = other.listen("127.0.0.1:0").await.unwrap();
    let mut bait = pair.initiator.session(listener.local_addr()).await.unwrap().recv(Blocks::new());
    let trap = Arc::new(Trap(Barrier::new(2)));
    assert!(bait.poll_unpin(&mut Context::from_waker(&Waker::from(trap.clone()))).is_pending());
    let _sent = listener.accept().await.unwrap().send(Blocks::new());
    trap.0.wait();

    let finish = |mut transfer: Transfer| loop {
        // A caller looks for its answer only after a short wait.
        wait_briefly();
        if let Some(result) = transfer.wait_for(Duration::from_micros(1)) {
            break assert_eq!(result.unwrap(), LONGEST);
        }
    };
    for (seed, block) in [(3, LONGEST), (5, LONGEST / 256)] {
        pair.local.copy_in(0, &noise(seed, LONGEST)).unwrap();
        finish(pair.connection.write(backwards(&pair.local, &pair.descriptor, block)));
        assert_holds(&pair.remote, &noise(seed, LONGEST));
        pair.remote.copy_in(0, &noise(seed + 1, LONGEST)).unwrap();
        finish(pair.connection.read(backwards(&pair.local, &pair.descriptor, block)));
        assert_holds(&pair.local, &noise(seed + 1, LONGEST));
    }
    let stats = pair.connection.stats();
    assert_eq!(
        (stats.transfers, stats.bytes_sent, stats.bytes_received),
        (5, 2 * LONGEST, 3 * LONGEST)
    );
    trap.0.wait();
}

async fn a_failed_write_and_its_retry_keep_their_order_across_lanes(path: Path) {
    // Too long for the short lane.
    let (long, posts) = (256 * KIB, InlinePosts::new());
    for (first, second, held) in [(long, KIB, SHORT_LANE + 1), (KIB, long, SHORT_LANE)] {
        let pair = path.proxied_pair(long).await;
        let write =
            |len| pair.connection.write(Batch::single(&pair.local, 0, &pair.descriptor, 0, len));
        pair.connection.probe().await.unwrap();
        pair.proxy().hold([Flow::Up(held)]);
        let failed = if first == long { write(first) } else { posts.short(|| write(first)) };
        let stuck = tokio::time::timeout(LONG / 2, pair.proxy().holding(KIB)).await;
        assert!(stuck.is_ok(), "socket {held} does not hold the write: {failed:?}");
        failed.cancel();
        fails(failed.wait(), ErrorKind::Cancelled);
        pair.local.copy_in(0, &noise(3, KIB)).unwrap();
        let mut retry = write(second);
        assert_pending(&mut retry);
        pair.proxy().release();
        retry.await.unwrap();
        assert_eq!(contents(&pair.remote)[..KIB as usize], noise(3, KIB));
    }
}

async fn a_cancelled_write_holds_back_an_earlier_ones_notification(path: Path) {
    let pair = path.proxied_pair(256 * KIB).await;
    let (answer, posts) = (Flow::Down(SHORT_LANE + 1), InlinePosts::new());
    pair.connection.probe().await.unwrap();
    pair.proxy().hold([Flow::Up(SHORT_LANE), answer]);
    let mut earlier = pair.connection.write(pair.all().notify("done"));
    pair.proxy().holding(1).await;
    let cancelled = posts
        .short(|| pair.connection.write(Batch::single(&pair.local, 0, &pair.descriptor, 0, KIB)));
    cancelled.cancel();
    pair.proxy().allow([answer], KIB);
    assert!(tokio::time::timeout(SHORT, &mut earlier).await.is_err());
    assert!(pair.target.notifications().try_recv().is_none());
    pair.proxy().release();
    assert_eq!(arrived(&pair.target).await, b"done");
}

async fn one_that_nobody_looks_at_still_times_out(path: Path) {
    let pair = path.proxied_pair(KIB).await;
    let posts = InlinePosts::new();
    pair.connection.probe().await.unwrap();
    pair.proxy().hold([Flow::Down(SHORT_LANE)]);
    // The default timeout is too long to be what makes the engine look.
    let read = posts.short(|| pair.connection.read(pair.all())).timeout(SHORT);
    let waited = tokio::time::timeout(LONG / 8, until(|| pair.connection.stats().errors == 1));
    waited.await.expect("only a heartbeat would have ended it");
    pair.proxy().release();
    let other = pair.initiator.alloc(KIB).unwrap();
    pair.connection.read(whole(&other, &pair.descriptor)).wait().unwrap();
    fails(read.await, ErrorKind::TimedOut);
    assert_holds(&pair.local, &noise(1, KIB));
}

async fn flush_and_either_ends_disconnect_wait_for_it(path: Path) {
    let posts = InlinePosts::new();
    for case in 0..3 {
        let pair = path.proxied_pair(KIB).await;
        let back = pair.listener.accept().await.unwrap();
        pair.connection.probe().await.unwrap();
        pair.proxy().hold([Flow::Up(SHORT_LANE)]);
        let write = posts.short(|| pair.connection.write(pair.all()));
        let mut waiting = match case {
            0 => pair.connection.flush().map(|flushed| flushed.map(drop)).boxed(),
            1 => pair.connection.disconnect().boxed(),
            _ => back.disconnect().boxed(),
        };
        assert!(wait_for(&mut waiting, SHORT).is_none(), "case {case}");
        pair.proxy().release();
        waiting.await.unwrap();
        assert_eq!(write.result().expect("it has ended").unwrap(), KIB);
        assert_holds(&pair.remote, &noise(1, KIB));
    }
}

async fn it_goes_again_if_its_lane_is_lost(path: Path) {
    let posts = InlinePosts::new();
    let pair = path.proxied_pair(KIB).await;
    pair.connection.probe().await.unwrap();
    pair.proxy().hold([Flow::Up(SHORT_LANE)]);
    let write = posts.short(|| pair.connection.write(pair.all()));
    pair.proxy().cut([SHORT_LANE]);
    write.wait().unwrap();
    assert_holds(&pair.remote, &noise(1, KIB));
    pair.connection.read(pair.all()).wait().unwrap();
}

async fn the_lane_finishes_a_frame_that_the_socket_took_in_part(path: Path) {
    let cramped = || {
        path.engine_with(|config| {
            (config.tcp_send_buffer, config.tcp_receive_buffer) = (Some(4 * KIB), Some(4 * KIB))
        })
    };
    let pair = Pair::new(cramped(), cramped(), LONGEST, false).await;
    let posts = InlinePosts::new();
    for seed in 3..6 {
        pair.local.copy_in(0, &noise(seed, LONGEST)).unwrap();
        pair.connection.probe().await.unwrap();
        posts
            .short(|| pair.connection.write(backwards(&pair.local, &pair.descriptor, 64)))
            .wait()
            .unwrap();
        pair.local.copy_in(0, &noise(1, LONGEST)).unwrap();
        pair.connection.read(pair.all()).wait().unwrap();
        assert_holds(&pair.local, &noise(seed, LONGEST));
    }
}

async fn both_ends_wait_cancel_and_drop_at_once(path: Path) {
    let (pair, posts) = (path.pair(LONGEST).await, InlinePosts::new());
    let back = pair.listener.accept().await.unwrap();
    let caller = |seed: u64, near: &Engine, connection: &Connection, far: &Engine| {
        let (local, remote) = (near.alloc(LONGEST).unwrap(), far.alloc(LONGEST).unwrap());
        let grant = remote.grant(.., Access::ReadWrite).unwrap();
        let mut random = fastrand::Rng::with_seed(seed);
        // Callers end one after another, so the last has the lane to itself.
        for _ in 0..seed * shrunk(300, 10) {
            let len = 1 << random.u32(..=LONGEST.ilog2());
            let batch = || Batch::single(&local, 0, &grant.descriptor(), 0, len);
            let (sent, mut found) = (noise(random.u64(..), len), vec![0; len as usize]);
            match random.u8(..16) {
                0 => drop(connection.write(batch())),
                1 => {
                    let mut read = connection.read(batch());
                    read.wait_for(Duration::from_micros(random.u64(..30)));
                    read.cancel();
                    assert!(read.wait().err().is_none_or(|why| why.kind() == ErrorKind::Cancelled));
                }
                2 => _ = connection.flush().wait().unwrap(),
                _ => {}
            }
            local.copy_in(0, &sent).unwrap();
            connection.write(batch()).wait().unwrap();
            local.copy_in(0, &found).unwrap();
            futures::executor::block_on(connection.read(batch())).unwrap();
            local.copy_out(0, &mut found).unwrap();
            assert!(found == sent, "seed {seed}");
            connection.read(batch()).wait().unwrap();
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| caller(1, &pair.initiator, &pair.connection, &pair.target));
        scope.spawn(|| caller(2, &pair.target, &back, &pair.initiator));
        caller(4, &pair.initiator, &pair.connection, &pair.target);
    });
    assert!(posts.count() > 100);
    pair.connection.disconnect().await.unwrap();
}
