//! The native halves of `towline.Listener` and `towline.ConnectRequest`.

use futures::{FutureExt, TryFutureExt};
use pyo3::prelude::*;
use rustix_futex_sync::Mutex;

use crate::connection::Connection;
use crate::errors::{OrRaise, invalid};
use crate::fork::OfProcess;
use crate::operation::Operation;

#[pyclass(frozen, module = "towline._native")]
pub(crate) struct Listener(pub(crate) OfProcess<towline::Listener>);

#[pymethods]
impl Listener {
    #[getter]
    fn port(&self) -> PyResult<u16> {
        Ok(self.0.get()?.local_addr().port())
    }

    #[getter]
    fn address(&self) -> PyResult<String> {
        Ok(self.0.get()?.advertised_addr().or_raise()?.to_string())
    }

    #[getter]
    fn ticket(&self) -> PyResult<String> {
        Ok(self.0.get()?.ticket().or_raise()?.to_string())
    }

    fn accept(&self) -> PyResult<Operation> {
        let listener = self.0.get()?.clone();
        Ok(Operation::new(async move { listener.accept().await.map(Connection::new) }))
    }

    /// Gives the request, and the peer's address, id, tag and private data.
    fn next_request(&self) -> PyResult<Operation> {
        let listener = self.0.get()?.clone();
        Ok(Operation::new(async move {
            let request = listener.next_request().await?;
            let (address, id) = (request.address().to_string(), request.peer_id().to_string());
            let (tag, data) = (request.tag().to_owned(), request.private_data().to_vec());
            Ok((ConnectRequest(OfProcess::new(Mutex::new(Some(request)))), address, id, tag, data))
        }))
    }

    fn stop(&self) -> PyResult<Operation> {
        Ok(Operation::fence(self.0.get()?.stop().map(Ok)))
    }
}

#[pyclass(frozen, module = "towline._native")]
pub(crate) struct ConnectRequest(OfProcess<Mutex<Option<towline::ConnectRequest>>>);

impl ConnectRequest {
    fn take(&self) -> PyResult<towline::ConnectRequest> {
        let request = self.0.get()?.lock().take();
        request.ok_or_else(|| invalid("the request has been decided already"))
    }
}

#[pymethods]
impl ConnectRequest {
    fn accept(&self, data: &[u8]) -> PyResult<Operation> {
        Ok(Operation::new(self.take()?.accept(data).map_ok(Connection::new)))
    }

    fn reject(&self, reason: &str) -> PyResult<()> {
        self.take().map(|request| request.reject(reason))
    }
}
