//! Leases that are held in a peer's name, while its NIC or its process can reach our memory.
//!
//! Such a lease could make a fence wait for the peer. So every holder takes the same steps:
//!
//! 1. Wait until it is `recalled`, and then ask the peer to let go.
//! 2. If the peer does, drop it.
//! 3. If it is `overdue` first, cut the peer off, in a way that needs nothing from the peer. Then drop it.
//!
//! It belongs to one I/O thread.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use crate::memory::Scatter;
use crate::runtime::wakers::HoldsLeases;
use crate::sync::{FirstClosed, Gate, Lease};

pub(crate) struct RemoteLease {
    gates: Vec<Arc<Gate>>,
    /// The leases, and whatever keeps their memory registered.
    _held: Box<dyn Any>,
    _holds: HoldsLeases,
}

impl RemoteLease {
    /// Leases all of `gates`, unless one is closed. It keeps `memory` for as long as the leases.
    pub(crate) fn take(gates: Vec<Arc<Gate>>, memory: impl Any) -> Option<Self> {
        let leases: Vec<Lease> = gates.iter().map(Gate::enter).collect::<Option<_>>()?;
        Some(Self { gates, _held: Box::new((leases, memory)), _holds: HoldsLeases::new() })
    }

    /// Takes over the leases of `bytes`.
    pub(crate) fn of(bytes: Scatter) -> Self {
        Self {
            gates: bytes.gates().cloned().collect(),
            _held: Box::new(bytes),
            _holds: HoldsLeases::new(),
        }
    }

    /// Ends when somebody wants the memory back.
    pub(crate) fn recalled(&self) -> FirstClosed {
        Gate::first_closed(self.gates.iter())
    }

    /// Ends `usual` after its first poll, or `urgent` after a gate is closed urgently if that is sooner.
    pub(crate) fn overdue(
        &self,
        usual: Duration,
        urgent: Duration,
    ) -> impl Future<Output = ()> + use<> {
        let became_urgent = Gate::first_urgent(self.gates.iter());
        async move {
            let hurried = async {
                became_urgent.await;
                tokio::time::sleep(urgent).await;
            };
            let _ = tokio::time::timeout(usual, hurried).await;
        }
    }

    /// For a peer that could not be cut off. Every fence on the memory then fails.
    pub(crate) fn mark_broken(&self) {
        self.gates.iter().for_each(|gate| gate.mark_broken());
    }
}
