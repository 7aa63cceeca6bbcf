//! How a waker reaches an asyncio loop without the GIL.
//!
//! Any thread may run a waker, which queues its token and signals an eventfd. The loop watches that
//! descriptor, and takes the tokens on its own thread.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::task::{Wake, Waker};

use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};
use rustix_futex_sync::Mutex;

use crate::collector::Uncollected;

struct WakeQueue {
    event: OwnedFd,
    /// The token of each waker that has fired. The number of waiting tasks bounds the list.
    woken: Mutex<Vec<u64>>,
}

struct TokenWaker(Arc<WakeQueue>, u64);

impl Wake for TokenWaker {
    fn wake(self: Arc<Self>) {
        let Self(queue, token) = &*self;
        let mut woken = queue.woken.lock();
        woken.push(*token);
        if woken.len() == 1 {
            drop(woken);
            // The write fails only if the counter is full, and then the descriptor is readable already.
            let _ = rustix::io::write(&queue.event, &1u64.to_ne_bytes());
        }
    }
}

#[pyclass(frozen, module = "towline._native")]
pub(crate) struct Doorbell(Arc<WakeQueue>);

impl Doorbell {
    pub(crate) fn waker(&self, token: u64) -> Waker {
        Arc::new(TokenWaker(Arc::clone(&self.0), token)).into()
    }
}

#[pymethods]
impl Doorbell {
    #[new]
    fn new() -> std::io::Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self(Arc::new(WakeQueue { event, woken: Mutex::default() })))
    }

    fn fileno(&self) -> i32 {
        self.0.event.as_raw_fd()
    }

    fn answer(&self) -> Uncollected<Vec<u64>> {
        // Reset the eventfd before taking the list. A token that comes too late for this list then finds
        // it empty, and signals again.
        let _ = rustix::io::read(&self.0.event, &mut [0; 8]);
        Uncollected(std::mem::take(&mut self.0.woken.lock()))
    }
}
