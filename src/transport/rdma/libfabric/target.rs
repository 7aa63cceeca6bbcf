//! Our end of an endpoint that the peer has opened. It posts nothing, but most providers serve the peer only
//! while its queue is polled.

use std::sync::{Arc, Weak};

use rustix_futex_sync::Mutex;

use super::ffi::{FabricEndpoint, WaitState};
use super::poller::{PollMember, PollSet, PolledEndpoint};
use super::unwatched;
use crate::error::Result;
use crate::transport::rdma::provider::TargetEndpoint;
use crate::transport::rdma::registration::OwnPage;

/// `None` once it is closed.
type TargetSlot = Mutex<Option<FabricEndpoint>>;

pub(super) struct FabricTarget {
    endpoint: Arc<TargetSlot>,
    member: PollMember,
    /// The provider may be in the middle of a probe.
    _page: Arc<OwnPage>,
}

impl FabricTarget {
    pub(super) fn start(
        endpoint: FabricEndpoint,
        set: &Arc<PollSet>,
        page: &Arc<OwnPage>,
    ) -> Result<Self> {
        let slot = Arc::new(Mutex::new(None));
        let member = set.add(Arc::downgrade(&slot) as Weak<TargetSlot>);
        member.watch(slot.lock().insert(endpoint).wait_fd()).map_err(unwatched)?;
        member.wake();
        Ok(Self { endpoint: slot, member, _page: Arc::clone(page) })
    }

    /// The lock makes this wait for a poller that is inside the provider.
    fn shut(&self) -> bool {
        let endpoint = self.endpoint.lock().take();
        endpoint.is_none_or(|endpoint| {
            self.member.forget(endpoint.wait_fd());
            endpoint.close()
        })
    }
}

impl TargetEndpoint for FabricTarget {
    fn close(self: Box<Self>) -> bool {
        self.shut()
    }
}

impl Drop for FabricTarget {
    fn drop(&mut self) {
        self.shut();
    }
}

impl PolledEndpoint for TargetSlot {
    /// A request that fails is reported to the peer too, which decides what follows.
    fn progress(&self) -> bool {
        self.lock().iter_mut().for_each(|endpoint| _ = endpoint.completions(&mut [0; 8]));
        false
    }

    fn arm(&self) -> WaitState {
        self.lock().as_mut().map_or(WaitState::Armed, FabricEndpoint::arm)
    }
}
