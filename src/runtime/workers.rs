//! The I/O threads. Each has a runtime of its own, and a task stays on the thread that it starts on.
//!
//! Any thread may start a task on a worker, through that worker's mailbox. Only the first few workers start
//! with the engine, and each of the others starts with its first task.

use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use rustix_futex_sync::Mutex;
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::background::{BackgroundThread, KeepAlive};
use super::driver::Driver;
use super::numa::{NodeCores, ThreadAffinity};
use super::threads::Threads;
use super::{has_spare_descriptors, task, wakers};
use crate::config::{Config, IoDriver};
use crate::error::{Error, Result};
use crate::limits;

/// As many as one link uses before it adds lanes.
const FIRST_WORKERS: usize = 5;

struct SpawnOrder {
    name: String,
    start: Box<dyn FnOnce(Rc<Driver>) -> LocalBoxFuture<'static, ()> + Send>,
}

type WorkerMailbox = flume::Sender<SpawnOrder>;

pub(crate) struct Workers {
    mailboxes: Vec<OnceCell<WorkerMailbox>>,
    next: AtomicUsize,
    starter: WorkerStarter,
    /// The group that later workers belong to. It is empty once the engine has begun to stop.
    later_threads: Arc<Mutex<Threads>>,
}

/// What it takes to start one more.
struct WorkerStarter {
    kind: IoDriver,
    stop: CancellationToken,
    wake_thread: BackgroundThread,
    /// The workers keep the wake thread alive between them.
    keeper: Weak<KeepAlive>,
    nodes: Option<Arc<NodeCores>>,
}

impl WorkerStarter {
    /// Gives the worker's mailbox, and the channel on which it says whether it is running.
    fn start(
        &self,
        index: usize,
        threads: &mut Threads,
    ) -> Result<(WorkerMailbox, flume::Receiver<Result<()>>)> {
        let (mailbox, orders) = flume::bounded(limits::MAILBOX);
        let (report, started) = flume::bounded(1);
        let (kind, stop, wake_thread) = (self.kind, self.stop.clone(), self.wake_thread.clone());
        let (keeper, nodes) = (self.keeper.upgrade(), self.nodes.clone());
        threads.spawn(format!("towline-io-{index}"), move || {
            let _keeper = keeper;
            wakers::set_wake_thread(wake_thread);
            let ran = Driver::run(kind, nodes.map(ThreadAffinity::new), async |driver| {
                let _ = report.send(Ok(()));
                let name = format!("worker {index}");
                let _ = task::spawn_local(&name, work(driver, orders, stop)).await;
            });
            if ran.is_err() {
                let _ = report.send(ran);
            }
        })?;
        Ok((mailbox, started))
    }

    fn has_died(&self) -> Error {
        Error::unsupported(format!("{} did not start", self.kind))
    }
}

impl Workers {
    /// Gives the first workers' threads, whose `stop` ends the later ones too.
    pub(crate) fn start(
        config: &Config,
        later_threads: &Arc<Mutex<Threads>>,
    ) -> Result<(Self, Threads, IoDriver)> {
        let start_on = |kind| Self::start_on(kind, config, Arc::clone(later_threads));
        match config.io {
            Some(driver) => start_on(driver),
            None => start_on(IoDriver::Uring).or_else(|reason| {
                tracing::info!(%reason, "falling back to epoll");
                start_on(IoDriver::Epoll)
            }),
        }
    }

    fn start_on(
        kind: IoDriver,
        config: &Config,
        later_threads: Arc<Mutex<Threads>>,
    ) -> Result<(Self, Threads, IoDriver)> {
        let (mut mailboxes, mut threads) = (Vec::new(), Threads::default());
        let wake_thread = BackgroundThread::new(wakers::WAKE_THREAD_NAME);
        let keeper = Arc::new(wake_thread.keep()?);
        let starter = WorkerStarter {
            kind,
            stop: threads.stop.clone(),
            wake_thread,
            keeper: Arc::downgrade(&keeper),
            nodes: config.numa_affinity.then(NodeCores::find).flatten(),
        };
        for index in 0..config.workers.min(FIRST_WORKERS) {
            let (mailbox, started) = starter.start(index, &mut threads)?;
            started.recv().map_err(|_| starter.has_died())??;
            mailboxes.push(mailbox.into());
        }
        mailboxes.resize_with(config.workers, OnceCell::new);
        Ok((Self { mailboxes, next: AtomicUsize::new(0), starter, later_threads }, threads, kind))
    }

    /// At the limit of threads or of descriptors, one of the first workers stands in.
    async fn start_later(&self, index: usize) -> WorkerMailbox {
        let starting = match &mut *self.later_threads.lock() {
            threads if threads.handles.is_empty() => Err(Error::engine_stopped()),
            _ if !has_spare_descriptors() => Err(Error::over_limit("few descriptors are left")),
            threads => self.starter.start(index, threads),
        };
        let running = async {
            let (mailbox, started) = starting?;
            started.recv_async().await.map_err(|_| self.starter.has_died())?.map(|()| mailbox)
        };
        running.await.unwrap_or_else(|error| {
            tracing::debug!(%error, "worker {index} cannot start");
            self.mailboxes[index % FIRST_WORKERS].get().expect("it began with the engine").clone()
        })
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
        let index = worker % self.mailboxes.len();
        let mailbox = self.mailboxes[index].get_or_init(|| self.start_later(index)).await;
        // The send cannot fail, because the workers outlive everyone who starts tasks.
        let _ = mailbox.send_async(order).await;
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
