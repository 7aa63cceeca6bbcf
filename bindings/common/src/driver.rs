//! The thread that polls transfers to their ends, since the callers of these bindings do not poll them.

use std::thread::JoinHandle;

use futures::StreamExt;
use futures::channel::mpsc::{self, UnboundedSender};
use futures::future::BoxFuture;
use rustix_futex_sync::Mutex;
use towline::{Error, Result};

pub(crate) struct Driver {
    /// The limit on running transfers in `transfer_ids` bounds this queue.
    tasks: UnboundedSender<BoxFuture<'static, ()>>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Driver {
    pub(crate) fn start() -> Result<Self> {
        let (tasks, arrivals) = mpsc::unbounded();
        let run =
            move || futures::executor::block_on(arrivals.for_each_concurrent(None, |task| task));
        let thread = std::thread::Builder::new().name("towline-driver".into()).spawn(run);
        let thread = thread.map_err(Error::no_thread)?;
        Ok(Self { tasks, thread: Mutex::new(Some(thread)) })
    }

    /// Runs `task` on the thread. After `finish` it runs on the caller's thread, which is quick because
    /// the engine is closed and the task has nothing to wait for.
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        if let Err(refused) = self.tasks.unbounded_send(Box::pin(task)) {
            let mut task = refused.into_inner();
            while futures::FutureExt::now_or_never(&mut task).is_none() {
                std::thread::yield_now();
            }
        }
    }

    /// Waits for every task, and ends the thread.
    pub(crate) fn finish(&self) {
        self.tasks.close_channel();
        drop(self.thread.lock().take().map(JoinHandle::join));
    }
}
