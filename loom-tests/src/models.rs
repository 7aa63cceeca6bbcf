//! Models of the slice counter and the lease gate. Each test covers one race.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Waker};

use loom::cell::Cell;
use loom::future::block_on;
use loom::thread;

use crate::counter::Counter;
use crate::gate::Gate;

/// Without a bound on preemptions, the models with three threads take many minutes.
pub fn model(test: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    builder.check(test);
}

type Outcome = Result<(), &'static str>;

/// A transfer with one cell of memory for each of its slices.
struct Transfer {
    counter: Counter<&'static str>,
    memory: Vec<Cell<u32>>,
    decisions: Cell<u32>,
}

// SAFETY: loom checks every access to the cells, and fails the test if two of them race.
unsafe impl Sync for Transfer {}

impl Transfer {
    fn new(slices: u64) -> Arc<Self> {
        let memory = (0..slices).map(|_| Cell::new(0)).collect();
        Arc::new(Self { counter: Counter::new(slices), memory, decisions: Cell::new(0) })
    }

    fn spawn(self: &Arc<Self>, work: impl FnOnce(&Self) + 'static) -> thread::JoinHandle<()> {
        let transfer = Arc::clone(self);
        thread::spawn(move || work(&transfer))
    }

    fn decided(&self) {
        self.decisions.set(self.decisions.get() + 1);
    }

    /// Only the counter orders this write, as when a NIC has placed the bytes.
    fn complete(&self, slice: usize) {
        self.memory[slice].set(1);
        self.counter.advance(1, |_| self.decided());
    }

    /// Completes a slice under a lease, as a lane does.
    fn complete_under_lease(&self, slice: usize) {
        let Some(lease) = self.counter.gate().enter() else { return };
        self.memory[slice].set(1);
        drop(lease);
        self.counter.advance(1, |_| self.decided());
    }

    fn fail(&self, why: &'static str) {
        self.counter.end(Err(why), |_| self.decided());
    }

    fn wait(&self) -> Outcome {
        let mut watch = self.counter.gate().watch();
        block_on(poll_fn(|cx| self.counter.poll(&mut watch, cx)))
    }
}

#[test]
fn last_slice_against_waker_registration() {
    model(|| {
        let transfer = Transfer::new(2);
        transfer.spawn(|transfer| transfer.complete(0));
        transfer.spawn(|transfer| transfer.complete(1));
        assert_eq!(transfer.wait(), Ok(()));
        assert!(transfer.memory.iter().all(|slice| slice.get() == 1));
    });
}

#[test]
fn waker_replaced() {
    model(|| {
        let transfer = Transfer::new(1);
        transfer.spawn(|transfer| transfer.complete(0));
        let mut watch = transfer.counter.gate().watch();
        let _ = transfer.counter.poll(&mut watch, &mut Context::from_waker(Waker::noop()));
        assert_eq!(block_on(poll_fn(|cx| transfer.counter.poll(&mut watch, cx))), Ok(()));
        assert_eq!(transfer.memory[0].get(), 1);
    });
}

#[test]
fn failure_against_success() {
    model(|| {
        let transfer = Transfer::new(1);
        let threads = [
            transfer.spawn(|transfer| transfer.complete_under_lease(0)),
            transfer.spawn(|transfer| transfer.fail("timeout")),
        ];
        let outcome = transfer.wait();
        let before = transfer.memory[0].replace(2);
        assert!(outcome.is_err() || before == 1);
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(
            (transfer.wait(), transfer.decisions.get(), transfer.memory[0].get()),
            (outcome, 1, 2)
        );
    });
}

#[test]
fn notification_against_cancel() {
    model(|| {
        let transfer = Transfer::new(1);
        transfer.spawn(|transfer| transfer.fail("cancelled"));
        let notified = transfer.counter.decide(Ok(()), |_| transfer.decided());
        assert_eq!(transfer.wait(), notified);
    });
}

/// Dropping the handle cancels the transfer without waiting. Whoever deregisters the memory next must
/// still find it quiet.
#[test]
fn drop_against_completion() {
    model(|| {
        let transfer = Transfer::new(1);
        let lane = transfer.spawn(|transfer| transfer.complete_under_lease(0));
        let mut watch = transfer.counter.gate().watch();
        let _ = transfer.counter.poll(&mut watch, &mut Context::from_waker(Waker::noop()));
        transfer.fail("dropped");
        drop(watch);
        block_on(transfer.counter.gate().fence());
        transfer.memory[0].set(2);
        lane.join().unwrap();
        assert_eq!((transfer.decisions.get(), transfer.memory[0].get()), (1, 2));
    });
}

fn spawn_with(
    gate: &Arc<Gate>,
    memory: &Arc<Transfer>,
    work: fn(&Arc<Gate>, &Cell<u32>),
) -> thread::JoinHandle<()> {
    let gate = Arc::clone(gate);
    memory.spawn(move |transfer| work(&gate, &transfer.memory[0]))
}

#[test]
fn lease_against_revoke() {
    model(|| {
        let (gate, region) = (Gate::new(), Transfer::new(1));
        let lane = spawn_with(&gate, &region, |gate, memory| {
            if let Some(_lease) = gate.enter() {
                memory.set(1);
            }
        });
        block_on(gate.fence());
        region.memory[0].set(2);
        lane.join().unwrap();
        assert!(region.memory[0].get() == 2 && gate.enter().is_none());
    });
}

/// A writer that is stuck on a frozen peer must hear of the revoke, or both would wait for ever.
#[test]
fn stuck_lease_against_revoke() {
    model(|| {
        let (gate, region) = (Gate::new(), Transfer::new(1));
        spawn_with(&gate, &region, |gate, memory| {
            let Some(_lease) = gate.enter() else { return };
            block_on(Gate::first_closed([gate].into_iter()));
            assert_eq!(memory.get(), 0);
        });
        block_on(gate.fence());
        region.memory[0].set(2);
    });
}

/// A drop may come after a revoke, and the holder that is waiting for a peer must hear of it.
#[test]
fn urgency_reaches_a_holder_that_has_seen_the_gate_close() {
    model(|| {
        let (gate, region) = (Gate::new(), Transfer::new(1));
        spawn_with(&gate, &region, |gate, memory| {
            let Some(_lease) = gate.enter() else { return };
            block_on(Gate::first_urgent([gate].into_iter()));
            assert_eq!(memory.get(), 0);
        });
        gate.close();
        gate.close_urgently();
        block_on(gate.fence());
        region.memory[0].set(2);
    });
}

#[test]
fn a_fence_that_has_ended_knows_whether_it_is_broken() {
    model(|| {
        let gate = Gate::new();
        let lease = gate.enter().unwrap();
        thread::spawn(move || lease.gate().mark_broken());
        block_on(gate.fence());
        assert!(gate.is_broken());
    });
}

#[test]
fn a_quiet_gate_shows_what_its_closer_did() {
    model(|| {
        let (gate, region) = (Gate::new(), Transfer::new(1));
        spawn_with(&gate, &region, |gate, memory| {
            memory.set(1);
            gate.close();
        });
        let mut watch = gate.watch();
        block_on(poll_fn(|cx| watch.poll_quiet(cx)));
        assert_eq!(region.memory[0].get(), 1);
    });
}
