//! The I/O threads. Each has a runtime of its own, and a task stays on the thread that it starts on.
//!
//! Any thread may start a task on a worker, through that worker's mailbox.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::background::BackgroundThread;
use super::driver::Driver;
use super::threads::Threads;
use super::{task, wakers};
use crate::config::{Config, IoDriver};
use crate::error::{Error, Result};
use crate::limits;

struct SpawnOrder {
    name: String,
    start: Box<dyn FnOnce(Rc<Driver>) -> LocalBoxFuture<'static, ()> + Send>,
}

pub(crate) struct Workers {
    mailboxes: Vec<flume::Sender<SpawnOrder>>,
    next: AtomicUsize,
}

impl Workers {
    pub(crate) fn start(config: &Config) -> Result<(Self, Threads, IoDriver)> {
        match config.io {
            Some(driver) => Self::start_on(driver, config.workers),
            None => Self::start_on(IoDriver::Uring, config.workers).or_else(|reason| {
                tracing::info!(%reason, "falling back to epoll");
                Self::start_on(IoDriver::Epoll, config.workers)
            }),
        }
    }

    fn start_on(kind: IoDriver, count: usize) -> Result<(Self, Threads, IoDriver)> {
        let (mut mailboxes, mut threads) = (Vec::new(), Threads::default());
        let wake_thread = BackgroundThread::new(wakers::WAKE_THREAD_NAME);
        let keeper = Arc::new(wake_thread.keep()?);
        for index in 0..count {
            let (mailbox, orders) = flume::bounded(limits::MAILBOX);
            let (report, started) = flume::bounded(1);
            let (stop, wake_thread, keeper) =
                (threads.stop.clone(), wake_thread.clone(), Arc::clone(&keeper));
            threads.spawn(format!("towline-io-{index}"), move || {
                let _keeper = keeper;
                wakers::set_wake_thread(wake_thread);
                let ran = Driver::run(kind, async |driver| {
                    let _ = report.send(Ok(()));
                    let _ =
                        task::spawn_local(&format!("worker {index}"), work(driver, orders, stop))
                            .await;
                });
                if ran.is_err() {
                    let _ = report.send(ran);
                }
            })?;
            started.recv().map_err(|_| Error::unsupported(format!("{kind} did not start")))??;
            mailboxes.push(mailbox);
        }
        Ok((Self { mailboxes, next: AtomicUsize::new(0) }, threads, kind))
    }

    /// The worker whose turn it is to take a connection.
    pub(crate) fn pick(&self) -> usize {
        self.next.fetch_add(1, Ordering::Relaxed) % self.mailboxes.len()
    }

    /// Starts a task on the worker with this index, modulo the number of workers.
    pub(crate) async fn spawn<F: Future<Output = ()> + 'static>(
        &self,
        worker: usize,
        name: String,
        start: impl FnOnce(Rc<Driver>) -> F + Send + 'static,
    ) {
        let order = SpawnOrder { name, start: Box::new(|driver| start(driver).boxed_local()) };
        // The send cannot fail, because the workers outlive everyone who starts tasks.
        let _ = self.mailboxes[worker % self.mailboxes.len()].send_async(order).await;
    }
}

async fn work(driver: Rc<Driver>, orders: flume::Receiver<SpawnOrder>, stop: CancellationToken) {
    let tasks = TaskTracker::new();
    while let Some(Ok(SpawnOrder { name, start })) =
        stop.run_until_cancelled(orders.recv_async()).await
    {
        let task = driver.runnable.clone().count(start(Rc::clone(&driver)));
        task::spawn_local(&name, tasks.track_future(task));
    }
    tasks.close();
    tasks.wait().await;
}
