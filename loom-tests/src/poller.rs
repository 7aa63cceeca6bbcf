//! Models of a send queue's credit and a poller's sleep, against a device that runs on another thread.

use std::collections::VecDeque;
use std::sync::Arc;

use loom::cell::Cell;
use loom::future::block_on;
use loom::sync::{Condvar, Mutex};
use loom::thread;

use crate::models::model;
use crate::pipeline::{Cost, Pipeline, SendQueue};
use crate::poll_loop::{Completions, spin_then_sleep};

/// A send queue with room for one chain, and its completion queue.
#[derive(Default)]
struct Device {
    state: Mutex<Hardware>,
    changed: Condvar,
    /// What the slices write.
    memory: Cell<u32>,
}

// SAFETY: loom checks every access to the cell, and fails the test if two of them race.
unsafe impl Sync for Device {}

#[derive(Default)]
struct Hardware {
    running: Option<u64>,
    destroyed: bool,
    completions: VecDeque<u64>,
    armed: bool,
    has_event: bool,
}

impl Device {
    /// Carries out the chain that is posted, waiting for one unless the queue pair is destroyed.
    fn step(&self) {
        let mut state = self.state.lock().unwrap();
        while state.running.is_none() && !state.destroyed {
            state = self.changed.wait(state).unwrap();
        }
        if let Some(chain) = state.running.take() {
            self.memory.set(self.memory.get() + 1);
            state.completions.push_back(chain);
            state.has_event |= std::mem::take(&mut state.armed);
            self.changed.notify_all();
        }
    }
}

struct QueuePair(Arc<Device>);

struct Slice {
    name: u8,
    chains_left: u32,
}

impl SendQueue for QueuePair {
    type Work = Slice;
    type Error = ();

    fn add(&mut self, slice: &mut Slice, bytes: &mut u64) -> bool {
        if *bytes == 0 {
            (*bytes, slice.chains_left) = (1, slice.chains_left - 1);
        }
        slice.chains_left == 0
    }

    fn post(&mut self, serial: u64) -> Result<usize, ()> {
        let mut state = self.0.state.lock().unwrap();
        assert!(
            state.running.replace(serial).is_none() && state.completions.is_empty(),
            "an overrun"
        );
        self.0.changed.notify_all();
        Ok(1)
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        let mut state = self.0.state.lock().unwrap();
        (state.running, state.destroyed) = (None, true);
        self.0.changed.notify_all();
    }
}

struct Poller {
    device: Arc<Device>,
    pipeline: Arc<Pipeline<QueuePair>>,
    done: Vec<Slice>,
    /// The poller stops sleeping once this many slices are done.
    expected: usize,
}

impl Poller {
    fn new(expected: usize) -> Self {
        let device = Arc::new(Device::default());
        let pipeline =
            Pipeline::new(QueuePair(Arc::clone(&device)), Cost { requests: 0, bytes: 0 });
        Self { device, pipeline: Arc::new(pipeline), done: Vec::new(), expected }
    }

    fn spawn_device(&self, steps: u32) -> thread::JoinHandle<()> {
        let device = Arc::clone(&self.device);
        thread::spawn(move || (0..steps).for_each(|_| device.step()))
    }
}

impl Completions for Poller {
    fn poll(&mut self) -> bool {
        let Some(chain) = self.device.state.lock().unwrap().completions.pop_front() else {
            return false;
        };
        assert_eq!(self.pipeline.complete(|oldest| oldest == chain, &mut self.done), Ok(true));
        true
    }

    async fn keep_spinning(&mut self, found: bool) -> bool {
        found
    }

    fn arm(&mut self) {
        self.device.state.lock().unwrap().armed = true;
    }

    async fn sleep(&mut self) {
        let mut state = self.device.state.lock().unwrap();
        while self.done.len() < self.expected && !std::mem::take(&mut state.has_event) {
            state = self.device.changed.wait(state).unwrap();
        }
    }
}

fn submit(pipeline: &Pipeline<QueuePair>, name: u8, chains_left: u32) {
    let mut done = Vec::new();
    pipeline.submit(Slice { name, chains_left }, false);
    pipeline.pump(&mut done).unwrap();
    assert!(done.is_empty());
}

/// The second slice may find no credit just as the poller returns some and goes to sleep. A lost
/// wake-up shows as a deadlock.
#[test]
fn credit_return_against_sleep() {
    model(|| {
        let mut poller = Poller::new(2);
        submit(&poller.pipeline, 1, 1);
        let (device, pipeline) = (poller.spawn_device(2), Arc::clone(&poller.pipeline));
        let actor = thread::spawn(move || submit(&pipeline, 2, 1));
        while poller.done.len() < 2 {
            block_on(spin_then_sleep(&mut poller));
        }
        assert_eq!(
            (poller.done[0].name, poller.done[1].name, poller.device.memory.get()),
            (1, 2, 2)
        );
        [device, actor].into_iter().for_each(|thread| thread.join().unwrap());
    });
}

/// Each slice comes out once, from the poller or from the teardown, and the device is done with it by
/// then.
#[test]
fn completion_against_teardown() {
    model(|| {
        let mut poller = Poller::new(0);
        submit(&poller.pipeline, 1, 1);
        submit(&poller.pipeline, 2, 2);
        let (device, pipeline, hardware) =
            (poller.spawn_device(2), Arc::clone(&poller.pipeline), Arc::clone(&poller.device));
        let teardown = thread::spawn(move || {
            let stranded = pipeline.shut();
            hardware.memory.set(100);
            stranded
        });
        poller.poll();
        let stranded = teardown.join().unwrap();
        device.join().unwrap();
        poller.poll();
        let names: Vec<u8> = poller.done.iter().chain(&stranded).map(|slice| slice.name).collect();
        assert_eq!((names, poller.device.memory.get()), (vec![1, 2], 100));
    });
}

/// A slice that is stopped half-way comes out only when the part that was posted has completed.
#[test]
fn completion_against_recall() {
    model(|| {
        let mut poller = Poller::new(0);
        submit(&poller.pipeline, 1, 3);
        let (pipeline, hardware) = (Arc::clone(&poller.pipeline), Arc::clone(&poller.device));
        let actor = thread::spawn(move || {
            let mut done = Vec::new();
            pipeline.sweep(|_| true, &mut done);
            assert!(done.is_empty() || hardware.state.lock().unwrap().running.is_none());
            done.len()
        });
        poller.device.step();
        poller.poll();
        let swept = actor.join().unwrap();
        if poller.done.is_empty() {
            poller.device.step();
            poller.poll();
        }
        assert_eq!(swept + poller.done.len(), 1);
        assert!(
            poller.done[0].chains_left > 0 && poller.device.state.lock().unwrap().running.is_none()
        );
    });
}
