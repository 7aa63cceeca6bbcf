//! GPU events for Python, behind which transfers and grants can be ordered.

use pyo3::prelude::*;

use crate::errors::OrRaise;
use crate::fork::OfProcess;
use crate::operation::Operation;

/// The GPU events that a transfer must wait for.
pub(crate) type Events<'py> = Option<Vec<PyRef<'py, GpuEvent>>>;

#[pyclass(frozen, module = "towline._native")]
pub(crate) struct GpuEvent(pub(crate) OfProcess<towline::GpuEvent>);

impl GpuEvent {
    #[allow(unsafe_code)]
    pub(crate) fn record(
        py: Python<'_>,
        engine: &towline::Engine,
        gpu: u32,
        stream: usize,
    ) -> PyResult<Self> {
        let record = || {
            // SAFETY: `_streams.py` passes only the default stream, or one of torch's, which are never
            // destroyed. Mooncake's interface makes it the caller's duty to pass a live one.
            unsafe { engine.record_gpu_event(gpu, std::ptr::with_exposed_provenance_mut(stream)) }
        };
        Ok(Self(OfProcess::new(py.detach(record).or_raise()?)))
    }
}

/// Orders a batch or a message behind all of `events`.
pub(crate) fn after<T>(
    work: T,
    events: Events,
    wait: fn(T, &towline::GpuEvent) -> T,
) -> PyResult<T> {
    events.iter().flatten().try_fold(work, |work, event| Ok(wait(work, event.0.get()?)))
}

#[pymethods]
impl GpuEvent {
    fn reached(&self) -> PyResult<Operation> {
        let event = self.0.get()?.clone();
        Ok(Operation::new(async move { event.reached().await.map(|()| None::<bool>) }))
    }
}
