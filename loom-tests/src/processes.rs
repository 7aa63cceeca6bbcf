//! Models of a ring's position and a pull offer's slot. Two threads stand for the two processes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use loom::cell::Cell;
use loom::sync::atomic::AtomicU32;
use loom::thread;

use crate::interprocess::{OfferSlot, RingPosition};
use crate::models::model;

const TAG: u64 = 256;

#[derive(Default)]
struct Shared {
    position: RingPosition,
    slot: OfferSlot,
    bytes: Cell<u32>,
    /// Bytes that may be read while they change.
    racing: AtomicU32,
}

// SAFETY: loom checks every access to the cell, and fails the test if two of them race.
unsafe impl Sync for Shared {}

fn beside<T: 'static>(other: fn(&Shared) -> T) -> (Arc<Shared>, thread::JoinHandle<T>) {
    let shared = Arc::new(Shared::default());
    shared.slot.offer(TAG);
    let theirs = Arc::clone(&shared);
    (shared, thread::spawn(move || other(&theirs)))
}

#[test]
fn a_reader_sees_the_bytes_or_is_woken() {
    model(|| {
        let (shared, writer) = beside(|shared| {
            shared.bytes.set(1);
            shared.position.advance(1)
        });
        shared.position.ask();
        let saw = shared.position.read() == 1 && shared.bytes.get() == 1;
        assert!(writer.join().unwrap() || saw);
    });
}

#[test]
fn bytes_that_are_withdrawn_are_not_being_read() {
    model(|| {
        let (shared, puller) = beside(|shared| {
            if shared.slot.begin(TAG) {
                assert!(shared.bytes.get() == 0 && shared.slot.end(TAG));
            }
        });
        if shared.slot.withdraw(TAG) {
            shared.bytes.set(1);
            shared.slot.offer(2 * TAG);
        }
        puller.join().unwrap();
    });
}

#[test]
fn a_copy_that_counts_came_before_the_invalidation() {
    model(|| {
        let (shared, puller) = beside(|shared| {
            let copied = shared.slot.begin(TAG).then(|| shared.racing.load(Relaxed));
            shared.bytes.set(1);
            copied.filter(|_| shared.slot.end(TAG))
        });
        let was_over = !shared.slot.invalidate();
        shared.racing.store(1, Relaxed);
        // Loom never lets a load see a later store, so the cell shows that they are ordered.
        if was_over {
            assert_eq!(shared.bytes.get(), 1);
        }
        assert_ne!(puller.join().unwrap(), Some(1));
    });
}
