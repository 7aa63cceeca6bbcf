//! How a waker reaches an asyncio loop: through one descriptor, which the loop watches.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::task::{Wake, Waker};

use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};
use rustix_futex_sync::Mutex;

use crate::collector::Uncollected;

struct Bell {
    event: OwnedFd,
    /// One for each waker that has fired, so the waiting tasks bound it.
    rung: Mutex<Vec<u64>>,
}

struct Button(Arc<Bell>, u64);

impl Wake for Button {
    fn wake(self: Arc<Self>) {
        let Self(bell, token) = &*self;
        let mut rung = bell.rung.lock();
        rung.push(*token);
        if rung.len() == 1 {
            drop(rung);
            // It fails only if the counter is full, and so readable already.
            let _ = rustix::io::write(&bell.event, &1u64.to_ne_bytes());
        }
    }
}

#[pyclass(frozen, module = "towline._native")]
pub(crate) struct Doorbell(Arc<Bell>);

impl Doorbell {
    pub(crate) fn waker(&self, token: u64) -> Waker {
        Arc::new(Button(Arc::clone(&self.0), token)).into()
    }
}

#[pymethods]
impl Doorbell {
    #[new]
    fn new() -> std::io::Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self(Arc::new(Bell { event, rung: Mutex::default() })))
    }

    fn fileno(&self) -> i32 {
        self.0.event.as_raw_fd()
    }

    fn answer(&self) -> Uncollected<Vec<u64>> {
        // Reading comes first: a token that misses the list then finds it empty, and writes again.
        let _ = rustix::io::read(&self.0.event, &mut [0; 8]);
        Uncollected(std::mem::take(&mut self.0.rung.lock()))
    }
}
