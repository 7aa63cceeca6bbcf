//! `Grant`, the owner's handle to an entry in the engine's table of grants. Revoking closes its gate.

use std::fmt;
use std::sync::Arc;

use crate::device::EventStatus;
use crate::error::{Error, ErrorKind, Result};
use crate::limits;
use crate::memory::{GrantTarget, Grants, IssuedGrant};
use crate::runtime::fence;
use crate::sync::Gate;
use crate::wire::{Access, Descriptor};

/// The revocable right to read or write a range of a [`Region`](crate::Region), or
/// [scattered blocks](crate::Engine::grant_blocks).
///
/// Peers come by it through its [`descriptor`](Self::descriptor) or, once it is published, by name
/// or address.
///
/// Dropping it revokes it, and returns once no peer can reach the memory. It may block while a copy
/// ends, or while the queue pairs of a peer that holds its keys are cut off. Awaiting
/// [`revoke`](Self::revoke) blocks no thread.
#[must_use = "dropping a grant revokes it"]
pub struct Grant(IssuedGrant);

impl Grant {
    pub(crate) fn new(
        grants: &Arc<Grants>,
        target: GrantTarget,
        access: Access,
        after: Vec<Arc<EventStatus>>,
    ) -> Result<Self> {
        grants.issue(target, access, Gate::new(), after).map(Self)
    }

    /// The grant in a form that can be sent to a peer.
    pub fn descriptor(&self) -> Descriptor {
        self.0.entry().descriptor
    }

    /// Lets every peer find the grant, by `name` or by address, from now until it is revoked.
    ///
    /// A name is 1 to 1,024 bytes, compared exactly, and unique in the engine. On an error the
    /// grant is dropped, and so revoked.
    pub fn publish(self, name: &str) -> Result<Self> {
        check_name(name)?;
        self.0.publish(Some(name), None).map(|()| self)
    }

    /// Lets every peer find the grant by address, from now until it is revoked.
    pub fn publish_unnamed(self) -> Result<Self> {
        self.0.publish(None, None).map(|()| self)
    }

    /// Ends the grant. It begins at the call, and the future is a fence: when it ends, no write
    /// under the grant can land, and no later contents can leave.
    ///
    /// Transfers under other grants go on. A peer that holds the grant's RDMA keys gets
    /// `TOWLINE_RDMA_DRAIN_TIMEOUT` to give them back, and is then cut off. The only error is
    /// [`FenceFailed`](ErrorKind::FenceFailed), from a device that could not be stopped.
    ///
    /// Cancel-safe: call it again to wait again.
    pub fn revoke(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        self.0.withdraw();
        fence::begin(&self.0.entry().gate)
    }
}

pub(crate) fn check_name(name: &str) -> Result<()> {
    let (len, limit) = (name.len(), limits::NAME_BYTES);
    let kind = match len {
        0 => ErrorKind::InvalidInput,
        1..=limits::NAME_BYTES => return Ok(()),
        _ => ErrorKind::LimitExceeded,
    };
    Err(Error::new(kind, format!("a name is 1 to {limit} bytes, not {len}")))
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.0.withdraw();
        fence::block(&self.0.entry().gate);
    }
}

impl fmt::Debug for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Grant").field(&self.descriptor()).finish()
    }
}
