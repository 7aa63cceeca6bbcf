//! A caller that works in a sleeping task's place: the connection actor's, or a lane's.

use std::sync::Arc;

use loom::cell::Cell;
use loom::future::block_on;
use loom::sync::Notify;
use loom::thread;

use crate::interprocess::RingPosition;
use crate::models::model;
use crate::task_lock::TaskLock;

/// Stands for the state under the lock. Loom fails a test in which two threads race for it.
#[derive(Default)]
struct Turns(Cell<u32>);

// SAFETY: loom checks every access to the cell.
unsafe impl Sync for Turns {}

fn take_turn(turns: &Option<Arc<Turns>>) {
    let turns = &turns.as_ref().expect("the state is never lost").0;
    turns.set(turns.get() + 1);
}

#[test]
fn the_task_gets_its_state_back_with_every_callers_work() {
    model(|| {
        let (lock, mut state) = (Arc::new(TaskLock::new()), Some(Arc::<Turns>::default()));
        let callers = [(); 2].map(|()| {
            let lock = Arc::clone(&lock);
            thread::spawn(move || lock.try_lock().map(|state| take_turn(&state)))
        });
        block_on(lock.while_unlocked(&mut state, async {}));
        take_turn(&state);
        let taken = callers.into_iter().filter_map(|caller| caller.join().unwrap()).count();
        assert_eq!(state.unwrap().0.get(), 1 + taken as u32);
    });
}

#[test]
fn a_caller_that_polls_until_it_is_told_to_stop_lets_the_task_wake() {
    model(|| {
        let (lock, mut state) = (Arc::new(TaskLock::new()), Some(Arc::<Turns>::default()));
        let theirs = Arc::clone(&lock);
        let caller = thread::spawn(move || {
            let Some(state) = theirs.try_lock() else { return };
            while theirs.is_borrowed() {
                thread::yield_now();
            }
            drop(state);
            assert!(theirs.try_lock().is_none(), "it has got in ahead of the task");
        });
        block_on(lock.while_unlocked(&mut state, async {}));
        take_turn(&state);
        caller.join().unwrap();
    });
}

/// The state owns the unfinished jobs, so leaking it would hang their callers.
#[test]
fn the_state_is_dropped_if_the_task_ends_in_its_sleep() {
    model(|| {
        let (lock, turns) = (Arc::new(TaskLock::new()), Arc::<Turns>::default());
        let (theirs, mut state) = (Arc::clone(&lock), Some(Arc::clone(&turns)));
        let caller = thread::spawn(move || theirs.try_lock().map(|state| take_turn(&state)));
        let mut sleep = Box::pin(lock.while_unlocked(&mut state, std::future::pending::<()>()));
        assert!(
            sleep
                .as_mut()
                .poll(&mut std::task::Context::from_waker(std::task::Waker::noop()))
                .is_pending()
        );
        drop(sleep);
        caller.join().unwrap();
        assert_eq!(Arc::strong_count(&turns), 1);
    });
}

struct Lane {
    incoming: RingPosition,
    /// How much of the ring has been taken.
    reading: TaskLock<u64>,
    wake_reader: Notify,
}

/// The steps are those of `poll_answer` and of the reader's idle wait. The peer writes a frame that is not
/// the caller's answer, and loom reports a deadlock if the reader sleeps on.
#[test]
fn a_frame_that_comes_while_a_caller_polls_reaches_the_reader() {
    model(|| {
        let lane = Arc::new(Lane {
            incoming: RingPosition::default(),
            reading: TaskLock::new(),
            wake_reader: Notify::new(),
        });
        let (ours, theirs) = (Arc::clone(&lane), Arc::clone(&lane));
        thread::spawn(move || theirs.incoming.advance(1).then(|| theirs.wake_reader.notify()));
        thread::spawn(move || {
            let Some(mut taken) = ours.reading.try_lock() else { return };
            ours.incoming.mute();
            *taken = ours.incoming.read();
            ours.incoming.unmute();
            let is_left = *taken > 0;
            drop(taken);
            if is_left || ours.incoming.read() > 0 {
                ours.wake_reader.notify();
            }
        });
        let mut taken = 0;
        while taken == 0 && lane.incoming.read() == 0 {
            let idle = async {
                if !(lane.incoming.ask() && lane.incoming.read() > 0) {
                    lane.wake_reader.wait();
                }
            };
            block_on(lane.reading.while_unlocked(&mut taken, idle));
        }
    });
}

/// The steps are those of `Ring::is_read_within`. The lane asked for a wake-up before it went to sleep, and
/// does not ask again. A caller may take the first frame, so that the peer spares that wake-up.
#[test]
fn a_wake_up_that_the_peer_has_spared_is_still_owed_for_the_next_frame() {
    model(|| {
        let shared = Arc::new((RingPosition::default(), RingPosition::default(), Notify::new()));
        shared.0.ask();
        let (caller, peer) = (Arc::clone(&shared), Arc::clone(&shared));
        thread::spawn(move || caller.1.advance(caller.0.read()));
        thread::spawn(move || {
            let (written, taken, doorbell) = &*peer;
            if written.advance(1) {
                if taken.read() == 1 { _ = written.ask() } else { doorbell.notify() }
            }
            written.advance(2).then(|| doorbell.notify());
        });
        shared.2.wait();
    });
}
