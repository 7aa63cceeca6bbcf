//! The steps by which an endpoint opens and closes.
//! The provider's slow calls run on blocking threads, and come back as `InitiatorEvent`s.
//!
//! ```text
//! creating ─▶ asking ─▶ connecting ─▶ probing ─▶ up ─▶ retiring
//!                └──────────┴────────────┴───────┴────────┴─▶ closing
//! ```
//!
//! An endpoint is *asking* while it waits for the peer to open the other end, and *probing* until a test
//! transfer has completed. A *retiring* one takes no new slices, and is closed once it is idle.
//!
//! An endpoint is never repaired: both ends are destroyed, and a new one takes its place. Its slices go
//! again only after both ends are gone, so that nothing of the first attempt can land later.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Instant;

use super::{EndpointRole, EndpointSlot, EndpointStage, Endpoints, LiveEndpoint};
use crate::error::{Error, Result};
use crate::transport::rdma::attempt::Attempt;
use crate::transport::rdma::initiator::{InitiatorEvent, InitiatorWork};
use crate::transport::rdma::messages::ToTarget;
use crate::transport::rdma::provider::{Reporter, UnconnectedEndpoint};

impl Endpoints {
    pub(crate) fn created(
        &mut self,
        id: u64,
        made: Result<Box<dyn UnconnectedEndpoint>>,
        work: &mut InitiatorWork,
        now: Instant,
    ) {
        match (self.endpoints.get_mut(&id), made) {
            (Some(EndpointSlot { rail, stage: stage @ EndpointStage::Creating }), Ok(made)) => {
                let nic = self.rails[*rail].remote as u8;
                work.messages.push(ToTarget::Open { pair: id, nic, from: made.address() });
                *stage = EndpointStage::Asking(made);
            }
            (_, Ok(made)) => self.discard(id, made, work),
            (_, Err(error)) => self.never_made(id, error, work, now),
        }
    }

    /// The peer has opened its end, so connect ours. Does nothing if we have begun to close it meanwhile.
    pub(crate) fn opened(&mut self, id: u64, peer: Vec<u8>, work: &mut InitiatorWork) {
        let Some(slot) = self.endpoints.get_mut(&id) else { return };
        let made = match std::mem::replace(&mut slot.stage, EndpointStage::Connecting) {
            EndpointStage::Asking(made) => made,
            other => return slot.stage = other,
        };
        let (events, remote_nic) = (work.tasks.sender(), self.rails[slot.rail].remote);
        let reporter = Arc::new(Reporter {
            link: Arc::clone(&self.common),
            // The send fails only if the link has stopped, and that has ended every transfer.
            tell: Box::new(move |event| events.send(InitiatorEvent::Endpoint(id, event))),
            backlog: AtomicU64::new(0),
            rail_bytes: Arc::clone(&self.rail_counters[slot.rail].1),
        });
        work.tasks.spawn_blocking(&self.rdma.opening, move || {
            let connected = made.connect(remote_nic, &peer, Arc::clone(&reporter));
            InitiatorEvent::Connected(
                id,
                connected.map(|endpoint| LiveEndpoint::new(endpoint, reporter)),
            )
        });
    }

    pub(crate) fn connected(
        &mut self,
        id: u64,
        made: Result<LiveEndpoint>,
        work: &mut InitiatorWork,
        now: Instant,
    ) {
        match (self.stage(id), made) {
            (Some(stage @ EndpointStage::Connecting), Ok(live)) => {
                *stage = EndpointStage::Live(live)
            }
            (_, Ok(live)) => self.discard(id, live, work),
            (_, Err(error)) => self.never_made(id, error, work, now),
        }
    }

    fn stage(&mut self, id: u64) -> Option<&mut EndpointStage> {
        self.endpoints.get_mut(&id).map(|slot| &mut slot.stage)
    }

    /// The ids of the endpoints that `pick` chooses. The caller may close them as it goes.
    pub(super) fn ids(&self, pick: impl Fn(&EndpointSlot) -> bool) -> Vec<u64> {
        self.endpoints.iter().filter(|(_, slot)| pick(slot)).map(|(&id, _)| id).collect()
    }

    fn never_made(&mut self, id: u64, error: Error, work: &mut InitiatorWork, now: Instant) {
        self.failed(id, error, work, now);
        self.destroyed(id, Vec::new(), work);
    }

    pub(crate) fn probed(&mut self, id: u64, now: Instant) {
        let Some(EndpointSlot { rail, stage: EndpointStage::Live(live) }) =
            self.endpoints.get_mut(&id)
        else {
            return;
        };
        let stats = &self.rail_counters[*rail].0;
        if !self.rails[*rail].works() && stats.failures > 0 {
            tracing::info!("the rail from {} to {} works again", stats.local, stats.remote);
        }
        self.rails[*rail].succeeded(now);
        (live.role, self.stale) = (EndpointRole::Up, true);
    }

    /// Fails the endpoint's rail. Its other endpoints are closed too, so that their slices need not wait
    /// for a timeout of their own.
    pub(crate) fn failed(&mut self, id: u64, error: Error, work: &mut InitiatorWork, now: Instant) {
        let rail = match self.endpoints.get(&id) {
            None | Some(EndpointSlot { stage: EndpointStage::Closing { .. }, .. }) => return,
            Some(slot) => slot.rail,
        };
        let stats = &mut self.rail_counters[rail].0;
        let message = format!("{} to {}: {}", stats.local, stats.remote, error.message());
        let error = Error::new(error.kind(), message);
        match self.rails[rail].works() {
            true => tracing::warn!(%error, "an RDMA rail has failed"),
            false => tracing::debug!(%error, "an RDMA rail does not work"),
        }
        stats.failures += 1;
        self.rails[rail].failed(now);
        for id in self.ids(|slot| slot.rail == rail) {
            self.close(id, Some(error.clone()), work);
        }
        self.last_fault = Some(error);
    }

    pub(super) fn close(&mut self, id: u64, fault: Option<Error>, work: &mut InitiatorWork) {
        let Some(EndpointSlot { rail, stage }) = self.endpoints.remove(&id) else { return };
        self.stale = true;
        let peer_closed = matches!(stage, EndpointStage::Creating);
        match stage {
            // A blocking call has the endpoint. It counts against the limit until that call returns, and
            // is destroyed then.
            EndpointStage::Creating | EndpointStage::Connecting => {}
            EndpointStage::Closing { .. } => {
                self.endpoints.insert(id, EndpointSlot { rail, stage });
                return;
            }
            EndpointStage::Asking(made) => self.discard(id, made, work),
            EndpointStage::Live(LiveEndpoint { endpoint, .. }) => {
                let provider = Arc::clone(&self.rdma.provider);
                work.tasks.spawn_blocking(&self.rdma.closing, move || {
                    match endpoint.close() {
                        Ok(mut attempts) => {
                            attempts.iter_mut().for_each(Attempt::leave_local_memory);
                            InitiatorEvent::Closed(id, attempts)
                        }
                        Err(attempts) => {
                            attempts.iter().for_each(Attempt::break_gates);
                            // Leak the provider, since the device may still write to the provider's own
                            // pages too.
                            std::mem::forget(provider);
                            InitiatorEvent::NotClosed
                        }
                    }
                })
            }
        }
        if !peer_closed {
            work.messages.push(ToTarget::Close { pair: id });
        }
        let stage = EndpointStage::Closing { unfinished: None, peer_closed, fault };
        self.endpoints.insert(id, EndpointSlot { rail, stage });
    }

    /// The peer's end is gone: because we asked, because it could not be made, or because the peer has
    /// cut us off from its memory.
    pub(crate) fn closed(
        &mut self,
        id: u64,
        fault: Option<Error>,
        work: &mut InitiatorWork,
        now: Instant,
    ) {
        match fault {
            Some(error) => self.failed(id, error, work, now),
            None => self.close(id, None, work),
        }
        if let Some(EndpointStage::Closing { peer_closed, .. }) = self.stage(id) {
            *peer_closed = true;
        }
        self.remove_if_closed(id, work);
    }

    pub(crate) fn destroyed(&mut self, id: u64, attempts: Vec<Attempt>, work: &mut InitiatorWork) {
        if let Some(EndpointStage::Closing { unfinished, .. }) = self.stage(id) {
            *unfinished = Some(attempts);
        }
        self.remove_if_closed(id, work);
    }

    fn remove_if_closed(&mut self, id: u64, work: &mut InitiatorWork) {
        let Some(EndpointStage::Closing { unfinished: Some(attempts), peer_closed: true, fault }) =
            self.stage(id)
        else {
            return;
        };
        work.unrouted.extend(attempts.drain(..).map(|attempt| attempt.after_close(fault.as_ref())));
        self.endpoints.remove(&id);
        self.stale = true;
    }

    /// Destroys every endpoint. The slices on each are dropped once it is gone.
    pub(crate) fn stop(mut self, work: &mut InitiatorWork) {
        for id in self.ids(|_| true) {
            self.close(id, None, work);
        }
    }

    /// Destroys an endpoint that never had a slice.
    fn discard(&self, id: u64, endpoint: impl Send + 'static, work: &InitiatorWork) {
        work.tasks.spawn_blocking(&self.rdma.closing, move || {
            drop(endpoint);
            InitiatorEvent::Closed(id, Vec::new())
        });
    }
}
