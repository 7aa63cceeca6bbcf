//! Our ends of the peer's endpoints. We only open and close them, on blocking threads.

use std::collections::HashMap;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{Shared, join_all};
use tokio::sync::oneshot;

use super::TargetEvent;
use crate::error::{Error, Result};
use crate::limits;
use crate::runtime::TaskSet;
use crate::transport::rdma::Rdma;
use crate::transport::rdma::messages::ToInitiator;
use crate::transport::rdma::provider::TargetEndpoint;
use crate::wire::Fault;

pub(super) struct TargetEndpoints {
    stages: HashMap<u64, TargetStage>,
    rdma: Arc<Rdma>,
}

enum TargetStage {
    /// The peer does not know its address yet, so nothing can come through it.
    Opening {
        wanted: bool,
    },
    Open(Box<dyn TargetEndpoint>),
    /// It gives whether the device has closed it. An event says so too, but nobody takes events once the
    /// link is ending.
    Closing(Shared<oneshot::Receiver<bool>>),
}

impl TargetEndpoints {
    pub(super) fn new(rdma: Arc<Rdma>) -> Self {
        Self { stages: HashMap::new(), rdma }
    }

    pub(super) fn any_open(&self) -> bool {
        self.stages.values().any(|stage| matches!(stage, TargetStage::Open(_)))
    }

    /// An error ends the link.
    pub(super) fn open(
        &mut self,
        id: u64,
        nic: usize,
        peer: Vec<u8>,
        tasks: &TaskSet<TargetEvent>,
    ) -> Result<()> {
        let provider = Arc::clone(&self.rdma.provider);
        if nic >= provider.nics().len()
            || self.stages.len() == limits::LINK_QUEUE_PAIRS
            || self.stages.contains_key(&id)
        {
            return Err(Error::protocol(
                "a queue pair on no NIC, with a number in use, or above the limit",
            ));
        }
        self.stages.insert(id, TargetStage::Opening { wanted: true });
        tasks.spawn_blocking(&self.rdma.opening, move || {
            TargetEvent::Opened(id, provider.serve(nic, &peer))
        });
        Ok(())
    }

    pub(super) fn opened(
        &mut self,
        id: u64,
        opened: Result<(Box<dyn TargetEndpoint>, Vec<u8>)>,
        tasks: &TaskSet<TargetEvent>,
    ) -> Option<ToInitiator> {
        let wanted = matches!(self.stages.remove(&id), Some(TargetStage::Opening { wanted: true }));
        let (endpoint, at) = match opened {
            Ok(opened) => opened,
            Err(error) => {
                return Some(ToInitiator::Closed { pair: id, fault: Some(Fault::new(&error)) });
            }
        };
        self.stages.insert(id, TargetStage::Open(endpoint));
        if !wanted {
            self.close(id, tasks);
        }
        wanted.then_some(ToInitiator::Opened { pair: id, at })
    }

    /// An endpoint that is unknown was closed by us, and the peer has been told.
    pub(super) fn close(&mut self, id: u64, tasks: &TaskSet<TargetEvent>) {
        let Some(stage) = self.stages.remove(&id) else { return };
        let next = match stage {
            TargetStage::Opening { .. } => TargetStage::Opening { wanted: false },
            TargetStage::Open(endpoint) => {
                let (report, closed) = oneshot::channel();
                tasks.spawn_blocking(&self.rdma.closing, move || {
                    let is_closed = endpoint.close();
                    let _ = report.send(is_closed);
                    TargetEvent::Closed(id, is_closed)
                });
                TargetStage::Closing(closed.shared())
            }
            closing => closing,
        };
        self.stages.insert(id, next);
    }

    pub(super) fn closed(&mut self, id: u64) -> ToInitiator {
        self.stages.remove(&id);
        ToInitiator::Closed { pair: id, fault: None }
    }

    /// If the future gives true, nothing can land through an endpoint that the peer knows of now.
    pub(super) fn close_all(
        &mut self,
        tasks: &TaskSet<TargetEvent>,
    ) -> impl Future<Output = bool> + use<> {
        let open = self.stages.iter().filter(|(_, stage)| matches!(stage, TargetStage::Open(_)));
        for id in open.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.close(id, tasks);
        }
        let closing = self.stages.values().filter_map(|stage| match stage {
            TargetStage::Closing(closed) => Some(closed.clone()),
            _ => None,
        });
        join_all(closing).map(|all| all.into_iter().all(|closed| closed == Ok(true)))
    }
}
