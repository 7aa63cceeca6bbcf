//! One open RDMA device: its completion queues, its ports' states, and the pollers that serve it.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use futures::future::BoxFuture;
use tokio::io::Interest;

use super::completions::{CqPoller, CqPool};
use super::ffi::{AsyncEvent, CompletionQueue, DeviceContext, failed};
use super::survey::UsablePort;
use crate::config::Config;
use crate::error::Result;
use crate::transport::Poller;

/// Each destroyed queue pair may leave one entry, so this exceeds the number of threads that may be
/// destroying queue pairs at once.
const TARGET_QUEUE_DEPTH: usize = 511;

pub(crate) struct VerbsDevice {
    pub(super) context: Arc<DeviceContext>,
    pub(super) relaxed_ordering: bool,
    pub(super) queues: CqPool,
    /// The completion queue of the queue pairs that serve a peer. They post nothing, so no poller serves
    /// it.
    pub(super) target_queue: Arc<CompletionQueue>,
    /// Each port in use, and whether it is up.
    pub(super) ports: Vec<(u8, AtomicBool)>,
    failed: AtomicBool,
}

impl VerbsDevice {
    pub(super) fn new(ports: &[UsablePort], config: &Config) -> Result<Self> {
        let context = Arc::clone(&ports[0].context);
        let unprepared = |error| failed(format_args!("cannot prepare {}", context.name), &error);
        Ok(Self {
            queues: CqPool::new(&context, config).map_err(unprepared)?,
            failed: AtomicBool::new(false),
            target_queue: CompletionQueue::new(&context, TARGET_QUEUE_DEPTH, None, 0, 0)
                .map_err(unprepared)?,
            ports: ports.iter().map(|usable| (usable.port, AtomicBool::new(true))).collect(),
            relaxed_ordering: config.rdma_relaxed_ordering,
            context,
        })
    }

    pub(super) fn name(&self) -> &str {
        &self.context.name
    }

    /// Makes a poller for each group of completion queues. Each takes `batch` completions at a time.
    pub(super) fn pollers(self: &Arc<Self>, batch: usize) -> impl Iterator<Item = Box<dyn Poller>> {
        self.queues.groups().iter().enumerate().map(move |(index, group)| {
            let queues = CqPoller::new(Arc::clone(group), batch);
            Box::new(DevicePoller { device: Arc::clone(self), index, queues }) as _
        })
    }

    /// Takes one of the device's events, without waiting. Links notice the new state at their next tick.
    fn take_event(&self) -> io::Result<()> {
        match self.context.next_event()? {
            AsyncEvent::DeviceFailed => return Err(io::Error::other("it reported a fatal error")),
            AsyncEvent::QueueFailed => self.queues.retire(),
            AsyncEvent::Other(kind) => tracing::debug!(kind, "RDMA event"),
            AsyncEvent::PortChanged => {
                for (port, up) in &self.ports {
                    let active = self.context.port(*port).is_ok_and(|state| state.active);
                    if up.swap(active, Ordering::Relaxed) != active {
                        let state = if active { "up again" } else { "down" };
                        tracing::warn!("port {port} of {} is {state}", self.name());
                    }
                }
            }
        }
        Ok(())
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failed.load(Ordering::Relaxed)
    }
}

struct DevicePoller {
    device: Arc<VerbsDevice>,
    index: usize,
    queues: CqPoller,
}

#[async_trait]
impl Poller for DevicePoller {
    fn name(&self) -> String {
        format!("{} {}", self.device.name(), self.index)
    }

    fn poll(&mut self) -> bool {
        self.queues.poll()
    }

    fn arm(&mut self) -> io::Result<()> {
        self.queues.arm()
    }

    async fn sleep(&mut self) -> io::Result<()> {
        self.queues.sleep().await
    }

    fn watch_device(&self) -> BoxFuture<'static, io::Result<Infallible>> {
        let (device, index) = (Arc::clone(&self.device), self.index);
        Box::pin(async move {
            // A device has one stream of events, so only its first poller takes them.
            if index > 0 {
                return std::future::pending().await;
            }
            let events = device.context.watch_events()?;
            loop {
                events.async_io(Interest::READABLE, |_| device.take_event()).await?;
            }
        })
    }

    fn fail(&self, error: &io::Error) {
        tracing::error!(%error, "RDMA device {} has failed, and is used no more", self.device.name());
        self.device.failed.store(true, Ordering::Relaxed);
    }
}
