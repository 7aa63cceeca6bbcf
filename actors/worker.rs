//! The I/O threads. Each has a runtime of its own, and a task stays on the thread that it starts on.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::{Threads, task};
use crate::background::Background;
use crate::config::{Config, IoDriver};
use crate::error::{Error, ErrorKind, Result};
use crate::threads::IO_THREAD;
use crate::transport::lane::Driver;
use crate::{limits, wakers};

struct Order {
    name: String,
    start: Box<dyn FnOnce(Rc<Driver>) -> LocalBoxFuture<'static, ()> + Send>,
}

pub(super) struct Workers {
    mailboxes: Vec<flume::Sender<Order>>,
    next: AtomicUsize,
}

impl Workers {
    pub(super) fn start(config: &Config) -> Result<(Self, Threads, IoDriver)> {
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
        let wake_thread = Background::new(wakers::WAKE_THREAD_NAME);
        let keeper = Arc::new(wake_thread.keep()?);
        for index in 0..count {
            let (mailbox, orders) = flume::bounded(limits::MAILBOX);
            let (report, started) = flume::bounded(1);
            let (stop, wake_thread, keeper) =
                (threads.stop.clone(), wake_thread.clone(), Arc::clone(&keeper));
            threads.spawn(format!("{IO_THREAD}-{index}"), move || {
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
            started.recv().map_err(|_| {
                Error::new(ErrorKind::Unsupported, format!("{kind} did not start"))
            })??;
            mailboxes.push(mailbox);
        }
        Ok((Self { mailboxes, next: AtomicUsize::new(0) }, threads, kind))
    }

    /// The worker whose turn it is to take a connection.
    pub(super) fn pick(&self) -> usize {
        self.next.fetch_add(1, Ordering::Relaxed) % self.mailboxes.len()
    }

    /// `worker` wraps around.
    pub(super) async fn spawn<F: Future<Output = ()> + 'static>(
        &self,
        worker: usize,
        name: String,
        start: impl FnOnce(Rc<Driver>) -> F + Send + 'static,
    ) {
        let order = Order { name, start: Box::new(|driver| start(driver).boxed_local()) };
        // Workers outlive everyone who sends orders.
        let _ = self.mailboxes[worker % self.mailboxes.len()].send_async(order).await;
    }
}

async fn work(driver: Rc<Driver>, orders: flume::Receiver<Order>, stop: CancellationToken) {
    let tasks = TaskTracker::new();
    while let Some(Ok(Order { name, start })) = stop.run_until_cancelled(orders.recv_async()).await
    {
        let task = driver.runnable.clone().count(start(Rc::clone(&driver)));
        task::spawn_local(&name, tasks.track_future(task));
    }
    tasks.close();
    tasks.wait().await;
}
