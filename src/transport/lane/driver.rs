//! What the lanes on one thread share: its runtime, of either kind, and its spare buffers.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use super::buffer::LARGE;
use super::runnable::Runnable;
use crate::config::IoDriver;
use crate::error::{Error, ErrorKind, Result};
use crate::limits;
use crate::memory::{Grants, Memory};
use crate::transport::tcp;
use crate::wire::frame::ALIGNMENT;

const RING_ENTRIES: u32 = 256;
/// Every lane may have an operation pending in each direction.
const COMPLETION_ENTRIES: u32 = 4096;
const SPARE_BUFFERS: usize = 8;
const KEPT_STAGING_BUFFERS: usize = 4;

pub(crate) struct Driver {
    kind: IoDriver,
    pub(crate) runnable: Runnable,
    spare_buffers: RefCell<Vec<Vec<u8>>>,
    /// One that nobody else holds is free.
    staging: RefCell<Vec<Arc<Memory>>>,
    /// How many operations have been queued for the ring, and how many are known to have reached it.
    queued: Cell<u64>,
    submitted: Cell<u64>,
}

impl Driver {
    /// Runs `main` on this thread, which must not be in a runtime already.
    pub(crate) fn run<T>(kind: IoDriver, main: impl AsyncFnOnce(Rc<Driver>) -> T) -> Result<T> {
        let (runnable, spare_buffers, staging, queued, submitted) = Default::default();
        let driver = Rc::new(Self { kind, runnable, spare_buffers, staging, queued, submitted });
        let main = main(Rc::clone(&driver));
        let result = match kind {
            IoDriver::Uring => ring_runtime().and_then(|runtime| {
                runtime.block_on(async {
                    tcp::try_ring(&driver).await?;
                    Ok(main.await)
                })
            }),
            IoDriver::Epoll => (tokio::runtime::Builder::new_current_thread().enable_all().build())
                .map(|runtime| tokio::task::LocalSet::new().block_on(&runtime, main)),
        };
        result.map_err(|error| {
            let hint = match (kind, error.raw_os_error()) {
                (IoDriver::Uring, Some(libc::EPERM)) => {
                    " (refused by a seccomp profile or kernel.io_uring_disabled)"
                }
                (IoDriver::Uring, Some(libc::ENOSYS)) => {
                    " (refused by a seccomp profile, or not in this kernel)"
                }
                _ => "",
            };
            Error::new(
                ErrorKind::Unsupported,
                format!("cannot start the {kind} driver{hint}: {error}"),
            )
        })
    }

    pub(in crate::transport) fn kind(&self) -> IoDriver {
        self.kind
    }

    /// Lets the thread's other tasks and its I/O run. tokio-uring submits only when the thread
    /// parks, which it does not do for `yield_now`.
    pub(crate) async fn breathe(&self) {
        match self.kind {
            IoDriver::Uring => drop(self.through_ring(tokio_uring::no_op()).await),
            IoDriver::Epoll => tokio::task::yield_now().await,
        }
    }

    /// Like `breathe`, but cheaper while the ring has nothing to submit.
    pub(super) async fn glance(&self) {
        if self.submitted.get() < self.queued.get() {
            self.breathe().await;
        } else {
            tokio::task::yield_now().await;
        }
    }

    /// Every operation on the ring is awaited through this.
    pub(in crate::transport) async fn through_ring<T>(
        &self,
        operation: impl Future<Output = T>,
    ) -> T {
        let number = self.queued.get() + 1;
        self.queued.set(number);
        let output = operation.await;
        self.submitted.set(self.submitted.get().max(number));
        output
    }

    /// Room for one slice of memory that may fault.
    pub(super) fn staging(&self, grants: &Grants) -> Result<Arc<Memory>> {
        let mut kept = self.staging.borrow_mut();
        if let Some(free) = kept.iter_mut().position(|buffer| Arc::get_mut(buffer).is_some()) {
            return Ok(Arc::clone(&kept[free]));
        }
        let buffer = Arc::new(Memory::allocate(grants, limits::SLICE_BYTES as u64)?);
        if kept.len() < KEPT_STAGING_BUFFERS {
            kept.push(Arc::clone(&buffer));
        }
        Ok(buffer)
    }

    pub(super) fn take_buffer(&self) -> Vec<u8> {
        self.spare_buffers
            .borrow_mut()
            .pop()
            .unwrap_or_else(|| Vec::with_capacity(LARGE + ALIGNMENT))
    }

    pub(super) fn give_buffer(&self, mut buffer: Vec<u8>) {
        buffer.clear();
        let mut spare = self.spare_buffers.borrow_mut();
        if spare.len() < SPARE_BUFFERS && (LARGE..=2 * LARGE).contains(&buffer.capacity()) {
            spare.push(buffer);
        }
    }
}

fn ring_runtime() -> io::Result<tokio_uring::Runtime> {
    // tokio-uring panics if it cannot register a ring, so see first that one can be made at all.
    let mut ring = tokio_uring::uring_builder();
    ring.setup_cqsize(COMPLETION_ENTRIES);
    let trial = ring.build(RING_ENTRIES)?;
    // Without these, pending receives each take a kernel thread, and completions can be lost.
    if !(trial.params().is_feature_fast_poll() && trial.params().is_feature_nodrop()) {
        return Err(io::Error::other("the kernel is older than 5.7"));
    }
    // Where only `io_uring_enter` is refused, tokio-uring would wait for ever.
    trial.submit()?;
    drop(trial);
    tokio_uring::Runtime::new(tokio_uring::builder().entries(RING_ENTRIES).uring_builder(&ring))
}

impl IoDriver {
    /// Tries this driver on this machine. The error says why it does not work.
    pub fn probe(self) -> Result<()> {
        let thread = std::thread::Builder::new().spawn(move || Driver::run(self, async |_| ()));
        let thread = thread.map_err(|error| Error::io("cannot start a thread", &error))?;
        thread
            .join()
            .unwrap_or_else(|_| Err(Error::new(ErrorKind::Unsupported, "the trial panicked")))
    }
}
