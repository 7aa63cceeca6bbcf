//! Keeps a busy I/O thread on the NUMA node of the memory that it copies.
//!
//! The thread samples where its bytes lie. While they are all on one node, it runs only on that node's cores.
//! It never takes a core that it was not allowed to begin with.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A sample is a system call, which is nothing beside copying this much.
const BYTES_PER_SAMPLE: usize = 4 << 20;
/// A thread moves once this many samples in a row agree.
const AGREEING_SAMPLES: u32 = 8;

/// The NUMA node of the page at this address. A page that is absent is brought in.
pub(crate) fn node_at(address: *const u8) -> Option<u32> {
    const NODE_OF_ADDRESS: libc::c_ulong = 3;
    let (mut node, call) = (0u32, libc::SYS_get_mempolicy);
    // SAFETY: it writes only `node`, and looks the address up without following it.
    let code =
        unsafe { libc::syscall(call, &raw mut node, 0usize, 0usize, address, NODE_OF_ADDRESS) };
    (code == 0).then_some(node)
}

/// The cores that an engine may use. Its I/O threads share this.
pub(crate) struct NodeCores {
    allowed: CpuSet,
    /// Each node's share of those, with a permit for each core, so that threads do not crowd onto a node.
    by_node: HashMap<u32, (CpuSet, Arc<Semaphore>)>,
}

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
        (by_node.len() > 1).then(|| Arc::new(Self { allowed, by_node }))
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
    node: Option<u32>,
    agreeing: u32,
    /// It is held while the thread keeps to that node.
    core: Option<OwnedSemaphorePermit>,
    /// The cores that we last chose.
    chosen: CpuSet,
}

impl ThreadAffinity {
    pub(super) fn new(nodes: Arc<NodeCores>) -> Self {
        // The thread that started this one may have been keeping to a node.
        let _ = sched_setaffinity(None, &nodes.allowed);
        let state = AffinityState { chosen: nodes.allowed, ..AffinityState::default() };
        Self { nodes, state: RefCell::new(state) }
    }

    /// Takes note that the thread is about to copy `bytes`, of which some are at `address`.
    pub(crate) fn copies(&self, address: *const u8, bytes: usize) {
        let state = &mut *self.state.borrow_mut();
        state.unsampled_bytes += bytes;
        if state.unsampled_bytes < BYTES_PER_SAMPLE {
            return;
        }
        let node = node_at(address);
        if node != state.node && state.core.take().is_some() {
            state.keep_to(&self.nodes.allowed);
        }
        state.agreeing = if node == state.node { state.agreeing.saturating_add(1) } else { 1 };
        (state.node, state.unsampled_bytes) = (node, 0);
        if state.agreeing >= AGREEING_SAMPLES
            && state.core.is_none()
            && let Some((cores, permits)) = node.and_then(|node| self.nodes.by_node.get(&node))
            && let Ok(core) = Arc::clone(permits).try_acquire_owned()
        {
            state.core = Some(core);
            state.keep_to(cores);
        }
    }
}

impl AffinityState {
    /// If somebody else has chosen this thread's cores since we did, their choice stands.
    fn keep_to(&mut self, cores: &CpuSet) {
        if sched_getaffinity(None) == Ok(self.chosen) && sched_setaffinity(None, cores).is_ok() {
            self.chosen = *cores;
        }
    }
}
