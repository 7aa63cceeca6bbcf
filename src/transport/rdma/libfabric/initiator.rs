//! One of our endpoints. Its connection actor and a poller share it, under one lock.

use std::sync::{Arc, Weak};

use rustix_futex_sync::Mutex;

use super::ffi::{FabricEndpoint, WaitState};
use super::poller::{PollMember, PolledEndpoint};
use super::window::{EndedWork, RequestWindow, WindowEnds};
use super::{FabricAddress, Libfabric, unwatched};
use crate::error::Result;
use crate::runtime::wakers;
use crate::transport::rdma::attempt::Attempt;
use crate::transport::rdma::provider::{Endpoint, EndpointEvent, Reporter, UnconnectedEndpoint};
use crate::wire::codec;

pub(super) struct UnconnectedFabricEndpoint {
    pub(super) endpoint: FabricEndpoint,
    pub(super) address: Vec<u8>,
    pub(super) nic: usize,
    pub(super) provider: Arc<Libfabric>,
}

struct FabricInitiator {
    state: Mutex<SenderState>,
    member: PollMember,
    reporter: Arc<Reporter>,
    /// Keeps alive the pages that probes and flushes use.
    _provider: Arc<Libfabric>,
}

struct SenderState {
    /// `None` once it is closed.
    window: Option<RequestWindow>,
    /// It posts no more. Any of its requests may still be running.
    has_failed: bool,
}

impl UnconnectedEndpoint for UnconnectedFabricEndpoint {
    fn address(&self) -> Vec<u8> {
        self.address.clone()
    }

    fn connect(
        self: Box<Self>,
        remote_nic: usize,
        peer: &[u8],
        reporter: Arc<Reporter>,
    ) -> Result<Arc<dyn Endpoint>> {
        let peer: FabricAddress = codec::decode_body(peer)?;
        let Self { mut endpoint, nic, provider, .. } = *self;
        endpoint.set_peer(&peer.name)?;
        let (request_bytes, sink) =
            (provider.domains[nic].info.limits().1, provider.sink.local(nic)?);
        let ends = WindowEnds { nics: (nic, remote_nic), request_bytes, sink };
        let window = RequestWindow::new(endpoint, ends, provider.probe.local(nic)?, peer.probe);
        let mut watched = Ok(());
        let initiator = Arc::new_cyclic(|this: &Weak<FabricInitiator>| {
            let member = provider.next_poll_set().add(this.clone());
            watched = member.watch(window.endpoint.wait_fd());
            let state = Mutex::new(SenderState { window: Some(window), has_failed: false });
            FabricInitiator { state, member, reporter, _provider: provider }
        });
        watched.map_err(unwatched)?;
        Ok(initiator)
    }
}

impl FabricInitiator {
    /// Calls `step` unless the endpoint has failed, and reports what has ended once the lock is free.
    fn drive(&self, step: impl FnOnce(&mut RequestWindow, &mut EndedWork) -> Result<bool>) -> bool {
        let (mut state, mut ended) = (self.state.lock(), Vec::new());
        let SenderState { window: Some(window), has_failed: has_failed @ false } = &mut *state
        else {
            return false;
        };
        let outcome = step(window, &mut ended);
        if outcome.is_err() {
            *has_failed = true;
            // Nobody reads its queue now, so the descriptor could stay readable.
            self.member.forget(window.endpoint.wait_fd());
        }
        drop(state);
        self.report(ended);
        outcome.unwrap_or_else(|error| {
            (self.reporter.tell)(EndpointEvent::Failed(error.message().into()));
            false
        })
    }

    fn report(&self, ended: EndedWork) {
        wakers::postponed(|| {
            for work in ended {
                match work {
                    Some(attempt) => self.reporter.finish(*attempt),
                    None => (self.reporter.tell)(EndpointEvent::Works),
                }
            }
        });
    }
}

impl Endpoint for FabricInitiator {
    fn submit(&self, attempt: Box<Attempt>, urgent: bool) {
        self.state.lock().window.as_mut().expect("it is open").submit(attempt, urgent);
    }

    fn pump(&self) {
        self.drive(|window, ended| window.pump(ended).map(|()| true));
        self.member.wake();
    }

    fn completed(&self) -> u64 {
        self.state.lock().window.as_ref().map_or(0, |window| window.completed)
    }

    /// Flushes that this makes due are posted by the poller, which a busy endpoint keeps awake.
    fn sweep(&self, stop: &mut dyn FnMut(&mut Attempt) -> bool) {
        let mut ended = Vec::new();
        self.state.lock().window.iter_mut().for_each(|window| window.sweep(stop, &mut ended));
        self.report(ended);
    }

    fn close(&self) -> Result<Vec<Attempt>, Vec<Attempt>> {
        let Some(window) = self.state.lock().window.take() else { return Ok(Vec::new()) };
        self.member.forget(window.endpoint.wait_fd());
        window.close()
    }
}

impl PolledEndpoint for FabricInitiator {
    fn progress(&self) -> bool {
        self.drive(|window, ended| {
            window.complete(ended).inspect(|&found| _ = found.then(|| self.reporter.moved()))
        })
    }

    fn arm(&self) -> WaitState {
        let SenderState { window: Some(window), has_failed: false } = &mut *self.state.lock()
        else {
            return WaitState::Armed;
        };
        match window.endpoint.arm() {
            WaitState::Armed if window.is_busy() => WaitState::MustBePolled,
            state => state,
        }
    }
}

impl Drop for FabricInitiator {
    fn drop(&mut self) {
        self.state.get_mut().window.iter().for_each(|it| self.member.forget(it.endpoint.wait_fd()));
    }
}
