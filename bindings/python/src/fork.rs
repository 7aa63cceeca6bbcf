//! Keeps a forked child from using its parent's engines.
//!
//! The child has an engine's memory but not its threads, so locks that they held stay locked. Using or
//! even dropping such an object could hang. So in the child, using it is an error and dropping it leaks
//! it.

use std::sync::atomic::{AtomicU32, Ordering};

use pyo3::prelude::*;
use towline::{Error, ErrorKind};

use crate::errors::exception;

static FORKS: AtomicU32 = AtomicU32::new(0);

#[pyfunction]
pub(crate) fn after_fork() {
    FORKS.fetch_add(1, Ordering::Relaxed);
}

#[derive(PartialEq, Eq, Hash)]
pub(crate) struct OfProcess<T> {
    /// `None` only while it is dropped.
    value: Option<T>,
    forks: u32,
}

impl<T> OfProcess<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: Some(value), forks: FORKS.load(Ordering::Relaxed) }
    }

    pub(crate) fn own(&self) -> Option<&T> {
        self.value.as_ref().filter(|_| self.forks == FORKS.load(Ordering::Relaxed))
    }

    /// Gives the value even in a forked child, for the few calls that take no lock.
    pub(crate) fn inherited(&self) -> &T {
        self.value.as_ref().expect("only dropping takes it")
    }

    pub(crate) fn get(&self) -> PyResult<&T> {
        let message = "the engine was made before this process was forked; make one in the child";
        self.own().ok_or_else(|| exception(&Error::new(ErrorKind::Closed, message)))
    }
}

impl<T> Drop for OfProcess<T> {
    fn drop(&mut self) {
        if self.own().is_none() {
            std::mem::forget(self.value.take());
        }
    }
}
