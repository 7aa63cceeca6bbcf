//! The native half of `towline.PeerEvents`.

use std::sync::Arc;

use pyo3::prelude::*;
use tokio::sync::Mutex;
use towline::{Error, ErrorKind, PeerEvent};

use crate::engine::Cause;
use crate::fork::OfProcess;
use crate::operation::Operation;

/// The fields of `towline.PeerEvent`, in their order.
#[derive(Default)]
struct Fields {
    kind: &'static str,
    peer: Option<String>,
    address: Option<String>,
    error: Option<Cause>,
    goodbye: bool,
    previous: Option<String>,
    missed: u64,
}

fn fields_of(event: PeerEvent) -> Option<Fields> {
    let about = |kind, peer: towline::EngineId, address: Arc<str>| Fields {
        kind,
        peer: Some(peer.to_string()),
        address: Some(address.to_string()),
        ..Fields::default()
    };
    Some(match event {
        PeerEvent::Connected { peer, address, .. } => about("connected", peer, address),
        PeerEvent::Disconnected { peer, address, .. } => {
            Fields { goodbye: true, ..about("disconnected", peer, address) }
        }
        PeerEvent::Lost { peer, address, error, goodbye, .. } => {
            Fields { error: Some(Cause(error)), goodbye, ..about("lost", peer, address) }
        }
        PeerEvent::Restarted { peer, previous, address, .. } => {
            Fields { previous: Some(previous.to_string()), ..about("restarted", peer, address) }
        }
        PeerEvent::Missed { count, .. } => {
            Fields { kind: "missed", missed: count, ..Fields::default() }
        }
        _ => return None,
    })
}

#[pyclass(frozen, module = "towline._native")]
pub(crate) struct PeerEvents(OfProcess<Arc<Mutex<towline::PeerEvents>>>);

impl PeerEvents {
    pub(crate) fn new(events: towline::PeerEvents) -> Self {
        Self(OfProcess::new(Arc::new(Mutex::new(events))))
    }
}

#[pymethods]
impl PeerEvents {
    fn next(&self) -> PyResult<Operation> {
        let events = Arc::clone(self.0.get()?);
        Ok(Operation::new(async move {
            let mut events = events.lock().await;
            while let Some(event) = events.recv().await {
                if let Some(it) = fields_of(event) {
                    return Ok((
                        it.kind,
                        it.peer,
                        it.address,
                        it.error,
                        it.goodbye,
                        it.previous,
                        it.missed,
                    ));
                }
            }
            Err(Error::new(ErrorKind::Closed, "the engine has stopped"))
        }))
    }
}
