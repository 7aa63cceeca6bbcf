//! The process's tables of engines and connections, which all threads share. A handle is a number in a
//! table and never a pointer, so a stale or made-up handle is only an error.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix_futex_sync::RwLock;
use towline::Result;
use towline_bindings::invalid;

use crate::conn::Conn;
use crate::engine::Engine;

/// The caller sees it as a pointer, and 0 is NULL.
pub(crate) type Handle = usize;

pub(crate) static ENGINES: Handles<Engine> = Handles::new("engine");
pub(crate) static CONNS: Handles<Conn> = Handles::new("connection");

static NEXT: AtomicUsize = AtomicUsize::new(1 << 16);
static FIRST_OF_THIS_PROCESS: AtomicUsize = AtomicUsize::new(0);

/// Makes all earlier handles invalid in a forked child. The child has the engines' memory but not their
/// threads, so it must neither use nor drop them.
pub(crate) extern "C" fn disown_after_fork() {
    FIRST_OF_THIS_PROCESS.store(NEXT.load(Ordering::Relaxed), Ordering::Relaxed);
}

fn is_own(handle: Handle) -> bool {
    handle >= FIRST_OF_THIS_PROCESS.load(Ordering::Relaxed)
}

pub(crate) struct Handles<T> {
    what: &'static str,
    live: RwLock<BTreeMap<Handle, Arc<T>>>,
}

impl<T> Handles<T> {
    const fn new(what: &'static str) -> Self {
        Self { what, live: RwLock::new(BTreeMap::new()) }
    }

    pub(crate) fn add(&self, value: Arc<T>) -> Handle {
        // Handles are multiples of 16, in case the caller keeps flags in a pointer's low bits.
        let handle = NEXT.fetch_add(16, Ordering::Relaxed);
        self.live.write().insert(handle, value);
        handle
    }

    pub(crate) fn find(&self, handle: Handle) -> Option<Arc<T>> {
        is_own(handle).then(|| self.live.read().get(&handle).cloned())?
    }

    pub(crate) fn get(&self, handle: Handle) -> Result<Arc<T>> {
        let state = if handle == 0 { "NULL" } else { "destroyed, or is not of this process" };
        self.find(handle).ok_or_else(|| invalid(format!("the {} handle is {state}", self.what)))
    }

    pub(crate) fn all(&self) -> Vec<Arc<T>> {
        let live = self.live.read();
        live.iter()
            .filter(|(handle, _)| is_own(**handle))
            .map(|(_, value)| Arc::clone(value))
            .collect()
    }

    pub(crate) fn remove(&self, handle: Handle) -> Option<Arc<T>> {
        is_own(handle).then(|| self.live.write().remove(&handle))?
    }

    pub(crate) fn remove_if(&self, unwanted: impl Fn(&T) -> bool) -> Vec<Arc<T>> {
        let mut live = self.live.write();
        live.extract_if(.., |_, value| unwanted(value)).map(|(_, value)| value).collect()
    }
}
