//! The native half of `towline.Engine`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use futures::TryFutureExt;
use pyo3::prelude::*;
use towline::{Config, ConnectOptions, Error, ErrorKind, Notification};

use crate::collector::Uncollected;
use crate::connection::Connection;
use crate::errors::{OrRaise, exception};
use crate::event::{Events, GpuEvent, after};
use crate::fork::OfProcess;
use crate::listener::Listener;
use crate::numbers::Numbers;
use crate::operation::Operation;
use crate::peer_events::PeerEvents;
use crate::pools::{PoolServer, Pools};
use crate::region::{Grant, Region, access};
use crate::table::BlockTable;

/// The settings from the environment, with `settings` applied over them.
pub(crate) fn config(settings: &[(String, String)]) -> towline::Result<Config> {
    // Importing does not start the log, since the command line has its own.
    towline_bindings::logging::start();
    let mut config = Config::from_env()?;
    settings.iter().try_for_each(|(name, value)| config.set(name, value))?;
    Ok(config)
}

/// An error that Python gets as an exception object, without its being raised.
pub(crate) struct Cause(pub(crate) Error);

impl<'py> IntoPyObject<'py> for Cause {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        Ok(exception(&self.0).into_value(py).into_bound(py).into_any())
    }
}

/// A notification for Python: the peer, and whichever of a connection, a payload and an error its kind
/// has. Last is whether a lost peer has said goodbye.
type NotificationFields = (String, Option<Connection>, Vec<u8>, Option<Cause>, bool);

fn fields_of(notification: Notification) -> Option<NotificationFields> {
    Some(match notification {
        Notification::Arrived { peer, connection, payload, .. } => {
            (peer.to_string(), Some(Connection::new(connection)), payload, None, false)
        }
        Notification::Failed { peer, connection, payload, error, .. } => (
            peer.to_string(),
            Some(Connection::new(connection)),
            payload,
            Some(Cause(error)),
            false,
        ),
        Notification::PeerLost { peer, error, goodbye, .. } => {
            (peer.to_string(), None, Vec::new(), Some(Cause(error)), goodbye)
        }
        _ => return None,
    })
}

/// Waits for an arrival, and gives the sender's id and connection.
pub(crate) fn sender_of(arrival: towline::Arrival) -> Operation {
    Operation::new(
        arrival.map_ok(|sender| (sender.peer.to_string(), Connection::new(sender.connection))),
    )
}

#[pyclass(frozen, weakref, module = "towline._native")]
pub(crate) struct Engine(pub(crate) OfProcess<towline::Engine>);

#[pymethods]
impl Engine {
    #[new]
    fn new(py: Python<'_>, settings: Vec<(String, String)>) -> PyResult<Self> {
        let config = config(&settings).or_raise()?;
        Ok(Self(OfProcess::new(py.detach(|| towline::Engine::new(config)).or_raise()?)))
    }

    #[getter]
    fn id(&self) -> PyResult<String> {
        Ok(self.0.get()?.id().to_string())
    }

    fn alloc(&self, py: Python<'_>, len: u64) -> PyResult<Region> {
        let engine = self.0.get()?;
        Ok(Region(OfProcess::new(py.detach(|| engine.alloc(len)).or_raise()?)))
    }

    fn lend(&self, buffer: &Bound<'_, PyAny>, holds: &Bound<'_, PyAny>) -> PyResult<Region> {
        Region::lend(self.0.get()?, buffer, holds)
    }

    fn record_event(&self, py: Python<'_>, gpu: u32, stream: usize) -> PyResult<GpuEvent> {
        GpuEvent::record(py, self.0.get()?, gpu, stream)
    }

    fn arrival(&self, payload: &[u8]) -> PyResult<Operation> {
        Ok(sender_of(self.0.get()?.arrival(payload)))
    }

    fn lend_device(
        &self,
        address: usize,
        len: usize,
        is_read_only: bool,
        owner: Bound<'_, PyAny>,
    ) -> PyResult<Region> {
        Region::lend_device(self.0.get()?, (address, len, is_read_only), owner)
    }

    fn listen(&self, address: String, is_screened: bool) -> PyResult<Operation> {
        let engine = self.0.get()?.clone();
        Ok(Operation::new(async move {
            let listener = match is_screened {
                true => engine.listen_screened(address).await?,
                false => engine.listen(address).await?,
            };
            Ok(Listener(OfProcess::new(listener)))
        }))
    }

    fn connect(&self, address: String, tag: Option<String>, data: &[u8]) -> PyResult<Operation> {
        let (engine, options) = (self.0.get()?.clone(), ConnectOptions::new().private_data(data));
        let options = tag.into_iter().fold(options, ConnectOptions::tag);
        Ok(Operation::new(
            async move { engine.connect(address, options).await.map(Connection::new) },
        ))
    }

    fn connections(&self) -> PyResult<Uncollected<Vec<Connection>>> {
        Ok(Uncollected(self.0.get()?.connections().into_iter().map(Connection::new).collect()))
    }

    fn peer_events(&self) -> PyResult<PeerEvents> {
        Ok(PeerEvents::new(self.0.get()?.peer_events()))
    }

    /// As JSON.
    fn stats(&self) -> PyResult<String> {
        Ok(serde_json::to_string(&self.0.get()?.stats()).expect("its keys are names"))
    }

    fn grant_blocks(
        &self,
        table: &BlockTable,
        indices: Option<Numbers>,
        terms: (String, Option<String>),
        events: Events,
    ) -> PyResult<Grant> {
        let (rights, name) = terms;
        let blocks = after(table.blocks(indices)?, events, towline::Blocks::after)?;
        let grant = self.0.get()?.grant_blocks(blocks, access(&rights)?);
        Grant::published(grant, name.as_deref(), false)
    }

    fn shutdown(&self) -> PyResult<Operation> {
        Ok(Operation::new(self.0.get()?.shutdown().map_ok(|()| None::<bool>)))
    }

    fn session(&self, address: String) -> PyResult<Operation> {
        let engine = self.0.get()?.clone();
        Ok(Operation::new(async move { engine.session(address).await.map(Connection::new) }))
    }

    fn pools(&self, address: String) -> PyResult<Operation> {
        let engine = self.0.get()?.clone();
        Ok(Operation::new(async move {
            Ok(Pools(OfProcess::new(towline::Pools::connect(&engine, address).await?)))
        }))
    }

    fn serve_pools(
        &self,
        py: Python<'_>,
        listener: &Listener,
        folder: &[u8],
    ) -> PyResult<PoolServer> {
        let (engine, listener, folder) =
            (self.0.get()?, listener.0.get()?, OsStr::from_bytes(folder));
        let server =
            py.detach(|| towline::PoolServer::start(engine, listener, folder)).or_raise()?;
        Ok(PoolServer(OfProcess::new(Some(server).into())))
    }

    fn next_notification(&self) -> PyResult<Operation> {
        let stream = self.0.get()?.notifications();
        Ok(Operation::new(async move {
            while let Some(notification) = stream.recv().await {
                if let Some(fields) = fields_of(notification) {
                    return Ok(fields);
                }
            }
            Err(Error::new(ErrorKind::Closed, "the engine has stopped"))
        }))
    }

    /// Stops the engine. False in a forked child, where there is nothing to close.
    fn close(&self, py: Python<'_>) -> bool {
        self.0.own().inspect(|engine| py.detach(|| engine.close())).is_some()
    }
}
