//! The far ends of the peer's queue pairs. The device serves them without us.

use std::collections::HashMap;
use std::sync::Arc;

use futures::FutureExt;
use tokio_util::sync::CancellationToken;

use super::chores::Chores;
use super::fabric::Fabric;
use super::ffi::{Completion, CompletionQueue, Depths, QueuePair, Span, Survival};
use super::target::News;
use super::{failed, undestroyed};
use crate::error::{Error, Result};
use crate::limits;
use crate::wire::fault::Fault;
use crate::wire::rdma::{Endpoint, ToInitiator};

#[derive(Default)]
pub(super) struct Hosted(HashMap<u64, Stage>);

enum Stage {
    /// The peer does not know its number yet, so nothing can come through it.
    Opening {
        wanted: bool,
    },
    Open(Guest),
    /// Cancelled once it is destroyed.
    Closing(CancellationToken, Survival),
}

pub(super) struct Guest {
    pair: QueuePair,
    _sweep: Sweep,
}

/// Empties the queue when dropped. Some devices leave an entry there for a queue pair that ends.
struct Sweep(Arc<CompletionQueue>);

impl Drop for Sweep {
    fn drop(&mut self) {
        let mut room = [Completion::default(); 8];
        while self.0.poll(&mut room).is_ok_and(|polled| !polled.is_empty()) {}
    }
}

/// Slow.
fn open(fabric: &Fabric, nic: usize, peer: &Endpoint) -> Result<(Guest, Endpoint)> {
    let device = &fabric.nics[nic].device;
    let _sweep = Sweep(Arc::clone(&device.hosts_queue));
    let pair =
        QueuePair::new(&device.hosts_queue, Depths { requests: 1, entries: 1, inline_bytes: 0 });
    let pair = pair.map_err(|error| failed("cannot make a queue pair", &error))?;
    let end = fabric.end(nic, &pair, device.context.capabilities.reads_served, peer.gid)?;
    fabric.connect(&pair, &end, peer, true)?;
    Ok((Guest { pair, _sweep }, end.endpoint))
}

impl Hosted {
    pub(super) fn any_open(&self) -> bool {
        self.0.values().any(|stage| matches!(stage, Stage::Open(_)))
    }

    /// An error ends the link.
    pub(super) fn open(
        &mut self,
        id: u64,
        nic: usize,
        peer: Endpoint,
        fabric: &Arc<Fabric>,
        chores: &Chores<News>,
    ) -> Result<()> {
        if nic >= fabric.nics.len()
            || self.0.len() == limits::LINK_QUEUE_PAIRS
            || self.0.contains_key(&id)
        {
            return Err(Error::protocol("a queue pair that cannot be"));
        }
        self.0.insert(id, Stage::Opening { wanted: true });
        let fabric = Arc::clone(fabric);
        chores.open(move || {
            News::Opened(
                id,
                open(&fabric, nic, &peer).map(|(pair, at)| (pair, at, fabric.probe_page(nic))),
            )
        });
        Ok(())
    }

    pub(super) fn opened(
        &mut self,
        id: u64,
        opened: Result<(Guest, Endpoint, Span)>,
        chores: &Chores<News>,
    ) -> Option<ToInitiator> {
        let wanted = matches!(self.0.remove(&id), Some(Stage::Opening { wanted: true }));
        let (pair, at, probe) = match opened {
            Ok(opened) => opened,
            Err(error) => {
                return Some(ToInitiator::Closed { pair: id, fault: Some(Fault::new(&error)) });
            }
        };
        self.0.insert(id, Stage::Open(pair));
        if !wanted {
            self.close(id, chores);
        }
        wanted.then_some(ToInitiator::Opened {
            pair: id,
            at,
            probe: probe.address,
            probe_key: probe.key,
        })
    }

    /// One that is unknown was cut off, and the peer has been told.
    pub(super) fn close(&mut self, id: u64, chores: &Chores<News>) {
        let Some(stage) = self.0.remove(&id) else { return };
        let next = match stage {
            Stage::Opening { .. } => Stage::Opening { wanted: false },
            Stage::Open(pair) => {
                let (gone, survival) = (CancellationToken::new(), pair.pair.survival());
                let in_order = (pair, gone.clone().drop_guard());
                chores.destroy(move || {
                    drop(in_order);
                    News::Destroyed(id)
                });
                Stage::Closing(gone, survival)
            }
            closing => closing,
        };
        self.0.insert(id, next);
    }

    /// An error ends the link. The queue pair then stays listed, so that every later `cut_off` fails.
    pub(super) fn destroyed(&mut self, id: u64) -> Result<ToInitiator> {
        if matches!(self.0.get(&id), Some(Stage::Closing(_, survival)) if survival.has_survived()) {
            return Err(undestroyed());
        }
        self.0.remove(&id);
        Ok(ToInitiator::Closed { pair: id, fault: None })
    }

    /// If the future gives true, nothing that the peer posts on a queue pair it knows of can land.
    pub(super) fn cut_off(&mut self, chores: &Chores<News>) -> impl Future<Output = bool> + use<> {
        let open = self.0.iter().filter(|(_, stage)| matches!(stage, Stage::Open(_)));
        open.map(|(&id, _)| id)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.close(id, chores));
        let closing = self.0.values().filter_map(|stage| match stage {
            Stage::Closing(gone, survival) => {
                let survival = survival.clone();
                Some(gone.clone().cancelled_owned().map(move |()| survival.has_survived()))
            }
            _ => None,
        });
        let all = futures::future::join_all(closing);
        async { !all.await.contains(&true) }
    }
}
