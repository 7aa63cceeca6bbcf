//! Keeps a busy I/O thread on the NUMA node of the memory that it copies.
//!
//! The thread samples where its bytes lie. While they are all on one node, it runs only on that node's cores.
//! It never takes a core that it was not allowed to begin with.

#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ptr::null;
use std::sync::Arc;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A sample is a system call, which is nothing beside copying this much.
const BYTES_PER_SAMPLE: usize = 4 << 20;
/// A thread moves once this many samples in a row agree.
const AGREEING_SAMPLES: u32 = 8;

thread_local! {
    /// While this thread keeps to a node, the cores that it had before.
    static FREE_CORES: Cell<Option<CpuSet>> = const { Cell::new(None) };
}

/// Wraps a new thread's work, so that it does not keep to the node of the thread that starts it.
pub(super) fn unconfined(work: impl FnOnce() + Send) -> impl FnOnce() + Send {
    let free = FREE_CORES.get();
    move || {
        free.inspect(|cores| _ = sched_setaffinity(None, cores));
        work();
    }
}

/// The NUMA node of the page at this address, if there is one. It causes no page fault.
fn node_at(address: *const u8) -> Option<u32> {
    let (call, mut node) = (libc::SYS_move_pages, -1i32);
    // SAFETY: without a list of nodes it moves nothing. It reads only `address`, and writes only `node`.
    unsafe { libc::syscall(call, 0, 1usize, &raw const address, null::<i32>(), &raw mut node, 0) };
    node.try_into().ok()
}

/// The cores of each node that an engine may use. There is a permit for each core, so that its I/O threads
/// do not crowd onto a node.
pub(crate) struct NodeCores(HashMap<u32, (CpuSet, Arc<Semaphore>)>);

impl NodeCores {
    /// `None` unless the calling thread may run on several nodes.
    pub(super) fn find() -> Option<Arc<Self>> {
        let allowed = sched_getaffinity(None).ok()?;
        let node = |entry: std::fs::DirEntry| {
            let number = entry.file_name().to_str()?.strip_prefix("node")?.parse().ok()?;
            let list = std::fs::read_to_string(entry.path().join("cpulist")).ok()?;
            let cores = listed_cores(&list, &allowed).filter(|cores| cores.count() > 0)?;
            Some((number, (cores, Arc::new(Semaphore::new(cores.count() as usize)))))
        };
        let entries = std::fs::read_dir("/sys/devices/system/node").ok()?;
        let by_node: HashMap<_, _> = entries.flatten().filter_map(node).collect();
        (by_node.len() > 1).then(|| Arc::new(Self(by_node)))
    }
}

/// Those cores of a list such as `0-3,8` that are `allowed`.
fn listed_cores(list: &str, allowed: &CpuSet) -> Option<CpuSet> {
    let mut cores = CpuSet::new();
    for range in list.trim().split(',') {
        let (low, high) = range.split_once('-').unwrap_or((range, range));
        let listed = low.parse().ok()?..=high.parse::<usize>().ok()?.min(CpuSet::MAX_CPU - 1);
        listed.filter(|&core| allowed.is_set(core)).for_each(|core| cores.set(core));
    }
    Some(cores)
}

/// Only the thread that made it may use it.
pub(crate) struct ThreadAffinity {
    nodes: Arc<NodeCores>,
    state: RefCell<AffinityState>,
}

#[derive(Default)]
struct AffinityState {
    unsampled_bytes: usize,
    /// The last sample, and how many in a row have agreed with it.
    node: u32,
    agreeing: u32,
    /// It is held while the thread keeps to that node.
    core: Option<OwnedSemaphorePermit>,
}

impl ThreadAffinity {
    pub(super) fn new(nodes: Arc<NodeCores>) -> Self {
        Self { nodes, state: RefCell::default() }
    }

    /// Takes note that the thread is about to copy `bytes`, of which some are at `address`.
    pub(crate) fn copies(&self, address: *const u8, bytes: usize) {
        let state = &mut *self.state.borrow_mut();
        state.unsampled_bytes += bytes;
        if state.unsampled_bytes < BYTES_PER_SAMPLE {
            return;
        }
        state.unsampled_bytes = 0;
        if let Some(node) = node_at(address) {
            self.follow(state, node);
        }
    }

    fn follow(&self, state: &mut AffinityState, node: u32) {
        if node != state.node {
            if state.core.take().is_some() {
                leave(&self.nodes.0[&state.node].0);
            }
            (state.node, state.agreeing) = (node, 0);
        }
        state.agreeing = state.agreeing.saturating_add(1);
        if state.agreeing >= AGREEING_SAMPLES
            && state.core.is_none()
            && let Some((cores, permits)) = self.nodes.0.get(&node)
        {
            state.core = Arc::clone(permits).try_acquire_owned().ok().filter(|_| keep_to(cores));
        }
    }
}

/// False if somebody has taken one of these cores from this thread.
fn keep_to(cores: &CpuSet) -> bool {
    let has_all =
        |free: &CpuSet| (0..CpuSet::MAX_CPU).all(|it| free.is_set(it) || !cores.is_set(it));
    let free = sched_getaffinity(None).ok().filter(has_all);
    FREE_CORES.set(free.filter(|_| sched_setaffinity(None, cores).is_ok()));
    FREE_CORES.get().is_some()
}

/// If somebody has chosen other cores for this thread meanwhile, their choice stands.
fn leave(cores: &CpuSet) {
    if let Some(free) = FREE_CORES.take().filter(|_| sched_getaffinity(None).as_ref() == Ok(cores))
    {
        let _ = sched_setaffinity(None, &free);
    }
}

#[test]
fn a_thread_keeps_to_a_node_until_it_meets_another_and_passes_nothing_on() {
    let current = || sched_getaffinity(None).unwrap();
    let (all, mut first) = (current(), CpuSet::new());
    first.set((0..).find(|&core| all.is_set(core)).unwrap());
    let permits = Arc::new(Semaphore::new(1));
    let nodes = NodeCores([(0, (first, Arc::clone(&permits)))].into());
    let affinity = ThreadAffinity::new(Arc::new(nodes));
    let meet = |node| affinity.follow(&mut affinity.state.borrow_mut(), node);
    (1..AGREEING_SAMPLES).for_each(|_| meet(0));
    assert_eq!(current(), all);
    meet(0);
    assert_eq!((current(), permits.available_permits()), (first, 0));
    std::thread::spawn(unconfined(move || assert_eq!(current(), all))).join().unwrap();
    meet(1);
    assert_eq!((current(), permits.available_permits()), (all, 1));
}
