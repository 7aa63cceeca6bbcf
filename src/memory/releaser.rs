//! The two threads that let go of memory, so that no I/O thread and no caller's executor has to.

use crate::background::{Background, Keeper};
use crate::error::Result;
use crate::limits;

#[derive(Clone)]
pub(crate) struct Releaser {
    /// Unpins and unmaps. It runs none of the program's code, so anyone may wait for it.
    own: Background,
    /// Runs the program's destructors, which may take any lock. Only `deregister` waits for it.
    foreign: Background,
}

impl Releaser {
    pub(crate) fn new() -> Self {
        Self { own: Background::new("towline-release"), foreign: Background::new("towline-owners") }
    }

    pub(crate) fn keep(&self) -> Result<[Keeper; 2]> {
        Ok([self.own.keep()?, self.foreign.keep()?])
    }

    /// Runs `work` on the first thread, and then drops what it gives on the second.
    pub(super) fn run<T: Send + 'static>(&self, work: impl FnOnce() -> Option<T> + Send + 'static) {
        if self.foreign.is_this_thread() {
            // A destructor may wait for this, and would then be waiting for itself.
            return drop(work());
        }
        let releaser = self.clone();
        self.own.run(move || work().into_iter().for_each(|owner| releaser.drop_foreign(owner)));
    }

    pub(super) fn drop_foreign(&self, owner: impl Send + 'static) {
        self.foreign.run(move || drop(owner));
    }

    pub(super) fn is_behind(&self) -> bool {
        self.own.backlog() >= limits::RELEASE_BACKLOG
    }

    /// Blocks until all that was dropped so far has been unpinned and unmapped.
    pub(crate) fn catch_up(&self) {
        self.own.catch_up();
    }
}
