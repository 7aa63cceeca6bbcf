//! A thread for work that must hold up neither an I/O thread nor a caller's executor.

use std::collections::VecDeque;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::ThreadId;

use rustix_futex_sync::{Condvar, Mutex, MutexGuard};

use crate::error::{Error, Result};

/// Runs work in order, on one thread. Without a `Keeper`, that thread ends when it is idle and starts
/// again on demand. So a region that outlives its engine keeps no thread.
#[derive(Clone)]
pub(crate) struct Background(Arc<Shared>);

struct Shared {
    name: &'static str,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Box<dyn FnOnce() + Send>>,
    thread: Option<ThreadId>,
    is_working: bool,
    is_kept: bool,
}

/// While it lives the thread does too, so that no work depends on starting one.
pub(crate) struct Keeper(Background);

impl Drop for Keeper {
    fn drop(&mut self) {
        self.0.0.state.lock().is_kept = false;
        self.0.0.changed.notify_one();
    }
}

impl Background {
    pub(crate) fn new(name: &'static str) -> Self {
        Self(Arc::new(Shared { name, state: Mutex::default(), changed: Condvar::new() }))
    }

    pub(crate) fn keep(&self) -> Result<Keeper> {
        let mut state = self.0.state.lock();
        self.start(&mut state).map_err(|error| Error::io("cannot start a thread", &error))?;
        state.is_kept = true;
        Ok(Keeper(self.clone()))
    }

    fn start(&self, state: &mut State) -> io::Result<()> {
        if state.thread.is_none() {
            let (builder, shared) = (std::thread::Builder::new(), Arc::clone(&self.0));
            let thread = builder.name(self.0.name.into()).spawn(move || shared.work())?;
            state.thread = Some(thread.thread().id());
        }
        Ok(())
    }

    /// Work runs at once if no thread can be started. So does work that comes from the thread itself,
    /// so that it can be waited for there.
    pub(crate) fn run(&self, work: impl FnOnce() + Send + 'static) {
        let mut state = self.0.state.lock();
        if state.thread == Some(std::thread::current().id()) || self.start(&mut state).is_err() {
            drop(state);
            return work();
        }
        state.queue.push_back(Box::new(work));
        self.0.changed.notify_one();
    }

    pub(crate) fn is_this_thread(&self) -> bool {
        self.0.state.lock().thread == Some(std::thread::current().id())
    }

    /// How much work has yet to begin.
    pub(crate) fn backlog(&self) -> usize {
        self.0.state.lock().queue.len()
    }

    /// Blocks until the work that was given so far has ended.
    pub(crate) fn catch_up(&self) {
        let state = self.0.state.lock();
        if state.is_working || !state.queue.is_empty() {
            drop(state);
            let (running, ended) = tokio::sync::oneshot::channel::<()>();
            self.run(move || drop(running));
            let _ = crate::wakers::block_on(ended);
        }
    }
}

impl Shared {
    fn work(&self) {
        let mut state = self.state.lock();
        loop {
            if let Some(work) = state.queue.pop_front() {
                state.is_working = true;
                // The work may be the program's own code, and its panic must not strand the rest.
                let _ = MutexGuard::unlocked(&mut state, || catch_unwind(AssertUnwindSafe(work)));
                state.is_working = false;
            } else if state.is_kept {
                state = self.changed.wait(state);
            } else {
                state.thread = None;
                return;
            }
        }
    }
}
