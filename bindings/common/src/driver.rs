//! The thread that takes work forward while no caller polls it.

use std::thread::JoinHandle;

use futures::StreamExt;
use futures::channel::mpsc::{self, UnboundedSender};
use futures::future::BoxFuture;
use rustix_futex_sync::Mutex;
use towline::{Error, ErrorKind, Result};

pub(crate) struct Driver {
    /// The tickets bound what is in it.
    tasks: UnboundedSender<BoxFuture<'static, ()>>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Driver {
    pub(crate) fn start() -> Result<Self> {
        let (tasks, arrivals) = mpsc::unbounded();
        let run =
            move || futures::executor::block_on(arrivals.for_each_concurrent(None, |task| task));
        let thread = std::thread::Builder::new().name("towline-driver".into()).spawn(run);
        let thread = thread.map_err(|error| {
            Error::new(ErrorKind::Io, format!("cannot start a thread: {error}"))
        })?;
        Ok(Self { tasks, thread: Mutex::new(Some(thread)) })
    }

    /// After `finish`, the task runs here: with the engine closed, it has nothing to wait for.
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        if let Err(refused) = self.tasks.unbounded_send(Box::pin(task)) {
            let mut task = refused.into_inner();
            while futures::FutureExt::now_or_never(&mut task).is_none() {
                std::thread::yield_now();
            }
        }
    }

    /// Waits for every task.
    pub(crate) fn finish(&self) {
        self.tasks.close_channel();
        drop(self.thread.lock().take().map(JoinHandle::join));
    }
}
