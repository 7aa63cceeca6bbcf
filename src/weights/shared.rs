//! The state of one engine's `Weights`, and the thread that runs its tasks.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use rustix_futex_sync::Mutex;

use super::buffers::Buffers;
use super::catalog::Catalog;
use super::limits;
use super::messages::SERVICE;
use super::scope::{EndOnDrop, TaskScope};
use super::serve::accept_readers;
use super::tensor::Tensor;
use super::version::DeltaBase;
use crate::runtime::{BlockingPool, DetachedRuntime, Threads};
use crate::{Engine, Result};

/// What tasks may hold.
pub(super) struct WeightsState {
    pub(super) buffers: Arc<Buffers>,
    pub(super) catalog: Arc<Catalog>,
    pub(super) scope: TaskScope,
    pub(super) history: Mutex<HashMap<String, History>>,
    /// The fetches that go on sharing, each with the addresses of its tensors.
    shares: Mutex<Vec<(Vec<Range<u64>>, TaskScope)>>,
}

/// What is kept of a name from one version to the next.
#[derive(Default)]
pub(super) struct History {
    pub(super) newest: u64,
    pub(super) bases: HashMap<String, Arc<DeltaBase>>,
}

/// What callers hold. Dropping it stops every task, and then the thread.
pub(super) struct Handles {
    pub(super) shared: Arc<WeightsState>,
    _tasks: EndOnDrop,
    _thread: Threads,
}

impl Handles {
    pub(super) fn start(engine: &Engine) -> Result<Arc<Self>> {
        let service = engine.service(SERVICE)?;
        let runtime = DetachedRuntime::start(|builder| builder.enable_time())?;
        let pool = BlockingPool::start("towline-hash", crate::limits::BLOCKING_THREADS)?;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let scope =
            TaskScope::new(runtime.handle().clone(), pool, cores.min(limits::HASHING_THREADS));
        let mut thread = Threads::default();
        let stop = thread.stop.clone();
        thread.spawn("towline-weights".into(), move || runtime.block_on(stop.cancelled()))?;

        let (buffers, catalog) = (Buffers::new(engine), Arc::<Catalog>::default());
        drop(scope.spawn(accept_readers(
            service,
            Arc::clone(&catalog),
            Arc::clone(&buffers),
            scope.clone(),
        )));
        let (history, shares) = Default::default();
        let shared =
            Arc::new(WeightsState { buffers, catalog, scope: scope.clone(), history, shares });
        Ok(Arc::new(Self { shared, _tasks: EndOnDrop(scope), _thread: thread }))
    }
}

/// Sorted by their starts.
pub(super) fn address_ranges<'a>(tensors: impl Iterator<Item = &'a Tensor>) -> Vec<Range<u64>> {
    let mut ranges: Vec<_> =
        tensors.map(Tensor::addresses).filter(|range| !range.is_empty()).collect();
    ranges.sort_unstable_by_key(|range| range.start);
    ranges
}

fn overlap(mut ours: &[Range<u64>], mut theirs: &[Range<u64>]) -> bool {
    while let ([here, our_rest @ ..], [there, their_rest @ ..]) = (ours, theirs) {
        match (here.end <= there.start, there.end <= here.start) {
            (true, _) => ours = our_rest,
            (_, true) => theirs = their_rest,
            _ => return true,
        }
    }
    false
}

impl WeightsState {
    pub(super) fn note_sharing(&self, ranges: Vec<Range<u64>>, scope: TaskScope) {
        self.shares.lock().push((ranges, scope));
    }

    /// Stops every fetch that shares any of these addresses, and waits until none of their bytes can leave.
    pub(super) fn stop_sharing(
        &self,
        ranges: &[Range<u64>],
    ) -> impl Future<Output = ()> + Send + use<> {
        let mut shares = self.shares.lock();
        shares.retain(|(_, scope)| !scope.is_idle());
        let ending: Vec<_> = shares
            .iter()
            .filter(|(shared, _)| overlap(shared, ranges))
            .map(|(_, scope)| scope.end())
            .collect();
        async { drop(futures::future::join_all(ending).await) }
    }
}
