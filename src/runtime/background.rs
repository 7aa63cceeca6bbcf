//! A thread for work that must hold up neither an I/O thread nor a caller's executor.
//!
//! Any thread may queue work. The queue has no limit of its own.

use std::collections::VecDeque;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::ThreadId;

use rustix_futex_sync::{Condvar, Mutex, MutexGuard};

use crate::error::{Error, Result};

/// Runs work in order, on one thread. Without a `KeepAlive`, that thread ends when it is idle and starts
/// again on demand. So a region that outlives its engine keeps no thread.
#[derive(Clone)]
pub(crate) struct BackgroundThread(Arc<BackgroundShared>);

struct BackgroundShared {
    name: &'static str,
    state: Mutex<WorkQueue>,
    changed: Condvar,
}

#[derive(Default)]
struct WorkQueue {
    queue: VecDeque<Box<dyn FnOnce() + Send>>,
    thread: Option<ThreadId>,
    /// How much work has been queued so far, and how much of that has ended.
    queued: u64,
    ended: u64,
    is_kept: bool,
}

/// Keeps the thread running until it is dropped, so that no work depends on starting a new thread.
pub(crate) struct KeepAlive(BackgroundThread);

impl Drop for KeepAlive {
    fn drop(&mut self) {
        self.0.0.state.lock().is_kept = false;
        self.0.0.changed.notify_all();
    }
}

impl BackgroundThread {
    pub(crate) fn new(name: &'static str) -> Self {
        Self(Arc::new(BackgroundShared { name, state: Mutex::default(), changed: Condvar::new() }))
    }

    pub(crate) fn keep(&self) -> Result<KeepAlive> {
        let mut state = self.0.state.lock();
        self.start(&mut state).map_err(Error::no_thread)?;
        state.is_kept = true;
        Ok(KeepAlive(self.clone()))
    }

    fn start(&self, state: &mut WorkQueue) -> io::Result<()> {
        if state.thread.is_none() {
            let (builder, shared) = (std::thread::Builder::new(), Arc::clone(&self.0));
            let thread = builder
                .name(self.0.name.into())
                .spawn(super::numa::unconfined(move || shared.work()))?;
            state.thread = Some(thread.thread().id());
        }
        Ok(())
    }

    /// Queues `work`. It runs on the calling thread instead if no thread can be started, or if the caller
    /// is the background thread itself, which could otherwise wait for its own queue.
    pub(crate) fn run(&self, work: impl FnOnce() + Send + 'static) {
        let mut state = self.0.state.lock();
        if state.thread == Some(std::thread::current().id()) || self.start(&mut state).is_err() {
            drop(state);
            return work();
        }
        state.queue.push_back(Box::new(work));
        state.queued += 1;
        self.0.changed.notify_all();
    }

    pub(crate) fn is_this_thread(&self) -> bool {
        self.0.state.lock().thread == Some(std::thread::current().id())
    }

    /// How much work has yet to begin.
    pub(crate) fn backlog(&self) -> usize {
        self.0.state.lock().queue.len()
    }

    /// Blocks until the work that was queued so far has ended.
    pub(crate) fn catch_up(&self) {
        let state = self.0.state.lock();
        if state.thread != Some(std::thread::current().id()) {
            let queued = state.queued;
            drop(self.0.changed.wait_while(state, |state| state.ended < queued));
        }
    }
}

impl BackgroundShared {
    fn work(&self) {
        let mut state = self.state.lock();
        loop {
            if let Some(work) = state.queue.pop_front() {
                // The work may be the program's own code, and its panic must not strand the rest.
                let _ = MutexGuard::unlocked(&mut state, || catch_unwind(AssertUnwindSafe(work)));
                state.ended += 1;
                self.changed.notify_all();
            } else if state.is_kept {
                state = self.changed.wait(state);
            } else {
                state.thread = None;
                return;
            }
        }
    }
}
