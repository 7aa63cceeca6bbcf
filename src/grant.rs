use std::fmt;
use std::sync::Arc;

use crate::memory::{Grants, Issued, Target};
use crate::sync::Gate;
use crate::{Access, Descriptor, Error, ErrorKind, Result, limits};

/// The revocable right to read or write a range of a [`Region`](crate::Region).
///
/// Peers come by it through its [`descriptor`](Self::descriptor) or, once it is published, by name
/// or address. Dropping it revokes it, but does not wait for a copy that is under way: before
/// reusing the memory, await [`revoke`](Self::revoke).
#[must_use = "dropping a grant revokes it"]
pub struct Grant(Issued);

impl Grant {
    pub(crate) fn new(grants: &Arc<Grants>, target: Target, access: Access) -> Result<Self> {
        grants.issue(target, access, Gate::new()).map(Self)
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
        self.0.publish(Some(name)).map(|()| self)
    }

    /// Lets every peer find the grant by address, from now until it is revoked.
    pub fn publish_unnamed(self) -> Result<Self> {
        self.0.publish(None).map(|()| self)
    }

    /// Ends the grant. It begins at the call, and the future is a fence: when it ends, no write
    /// under the grant can land, and no read of later contents can succeed.
    ///
    /// Transfers under other grants go on. Over TCP it waits for no peer. A peer that holds the
    /// grant's RDMA keys gets `TOWLINE_RDMA_DRAIN_TIMEOUT` to give them back, and is then cut off.
    /// One on this host gets half a second to finish a copy that it has begun.
    ///
    /// Cancel-safe: call it again to wait again.
    pub fn revoke(&self) -> impl Future<Output = ()> + Send + use<> {
        self.0.withdraw();
        self.0.entry().gate.fence()
    }
}

pub(crate) fn check_name(name: &str) -> Result<()> {
    let (len, limit) = (name.len(), limits::NAME_BYTES);
    let kind = match len {
        0 => ErrorKind::InvalidInput,
        1..=limits::NAME_BYTES => return Ok(()),
        _ => ErrorKind::LimitExceeded,
    };
    Err(Error::new(kind, format!("a grant's name is 1 to {limit} bytes, not {len}")))
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.0.entry().gate.close();
    }
}

impl fmt::Debug for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Grant").field(&self.descriptor()).finish()
    }
}
