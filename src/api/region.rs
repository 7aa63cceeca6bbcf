//! `Region`, a shared handle to registered memory, and `Allocation`, its bytes after deregistration.

use std::fmt;
use std::fs::File;
use std::ops::{Deref, DerefMut, Range, RangeBounds};
use std::sync::Arc;

use super::gpu_event::GpuEvent;
use super::grant::Grant;
use crate::device::IpcHandle;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{GrantTarget, Grants, Memory, Pages, bounded};
use crate::runtime::fence;
use crate::wire::Access;

/// Registered memory, private until [granted](Self::grant). Clones share it.
///
/// A peer may write it at any time, so it never gives out a `&[u8]`. The memory lives until it is
/// deregistered, or until the last region, grant, batch and transfer that use it are gone.
#[derive(Clone)]
pub struct Region {
    pub(crate) memory: Arc<Memory>,
    pub(super) grants: Arc<Grants>,
}

impl Region {
    /// Its length in bytes.
    pub fn len(&self) -> u64 {
        self.memory.len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether it may be written. Only memory that was lent read-only may not.
    pub fn is_writable(&self) -> bool {
        self.memory.is_writable()
    }

    /// Its first byte. The pointer is valid while this handle lives: for lent and GPU memory until the
    /// region is deregistered, and for allocated host memory until
    /// [`into_allocation`](Self::into_allocation).
    pub fn as_ptr(&self) -> *mut u8 {
        self.memory.base()
    }

    /// For a forked child: keeps its writes to an [allocated](crate::Engine::alloc) region from reaching the
    /// parent. Pages that the child has not written may still show the parent's later writes.
    ///
    /// # Safety
    ///
    /// Call it only in the child, before it starts a thread. The bytes must not have been taken by
    /// [`into_allocation`](Self::into_allocation).
    #[allow(unsafe_code)]
    pub unsafe fn unshare_after_fork(&self) -> Result<()> {
        // SAFETY: no other thread exists.
        unsafe { self.memory.unshare() }.map_err(|error| Error::io("cannot map the region", &error))
    }

    /// The index of the GPU that it is on, or `None` for host memory.
    pub fn gpu(&self) -> Option<u32> {
        self.memory.device().map(|device| device.gpu.index)
    }

    /// The handle of the GPU allocation that holds it. It fails for host memory, and for memory
    /// that the driver cannot export in this way.
    pub fn ipc_handle(&self) -> Result<IpcHandle> {
        self.memory.export()
    }

    /// Copies `bytes` to `offset`. If a peer writes there at the same time, each byte may come from
    /// either.
    pub fn copy_in(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.memory.copy_in(offset, bytes)
    }

    /// Fills `bytes` from `offset`. If a peer writes there at the same time, each byte is old or new.
    pub fn copy_out(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.memory.copy_out(offset, bytes)
    }

    /// Fills `len` bytes at `offset` of host memory from `position` in a file. It blocks, and a file
    /// that ends too soon is [`FileChanged`](ErrorKind::FileChanged).
    pub fn copy_from_file(&self, offset: u64, len: u64, file: &File, position: u64) -> Result<()> {
        self.memory.read_file(offset, len, file, position)
    }

    /// Writes `len` bytes at `offset` of host memory to `position` in a file. It blocks, and syncs nothing.
    pub fn copy_to_file(&self, offset: u64, len: u64, file: &File, position: u64) -> Result<()> {
        self.memory.write_file(offset, len, file, position)
    }

    /// Gives peers the right to use `range`. It sends nothing, and is cheap enough to do per request.
    pub fn grant(&self, range: impl RangeBounds<u64>, access: Access) -> Result<Grant> {
        self.issue(range, access, None)
    }

    /// Like [`grant`](Self::grant), but peers' transfers wait until a GPU's stream has reached `event`.
    /// The descriptor can be sent at once.
    pub fn grant_after(
        &self,
        range: impl RangeBounds<u64>,
        access: Access,
        event: &GpuEvent,
    ) -> Result<Grant> {
        self.issue(range, access, Some(event))
    }

    fn issue(
        &self,
        range: impl RangeBounds<u64>,
        access: Access,
        after: Option<&GpuEvent>,
    ) -> Result<Grant> {
        let Range { start, end } = bounded(range, self.len()).map_err(|Range { start, end }| {
            let message =
                format!("cannot grant {start}..{end} of a region of {} bytes", self.len());
            Error::new(ErrorKind::OutOfBounds, message)
        })?;
        if access.allows(Access::Write) && !self.memory.is_writable() {
            return Err(Memory::read_only());
        }
        let target =
            GrantTarget::Range { memory: Arc::clone(&self.memory), start, len: end - start };
        let events = after.and_then(GpuEvent::unless_reached).into_iter().collect();
        Grant::new(&self.grants, target, access, events)
    }

    /// Revokes every grant, and fails the transfers that still need the region, for all clones.
    ///
    /// It begins at the call. When the future ends, the engine will never touch the memory again,
    /// and has dropped the owner of lent memory. It waits for a peer, and fails, only as
    /// [`Grant::revoke`] does. A transfer that is only waiting, such as a posted receive, may learn
    /// of it up to a heartbeat later.
    ///
    /// Cancel-safe: call it again to wait again.
    pub fn deregister(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        let (wider, memory) = (self.grants.deregister(&self.memory), Arc::clone(&self.memory));
        let fences: Vec<_> = wider.iter().chain([memory.gate()]).map(fence::begin).collect();
        async move {
            for quiet in fences {
                quiet.await?;
            }
            memory.release().await
        }
    }

    /// [Deregisters](Self::deregister) an allocated region and hands over its bytes, without a copy.
    ///
    /// It fails for lent and GPU memory, or if a clone has taken the bytes already.
    ///
    /// Cancel-safe if a clone is kept.
    pub async fn into_allocation(self) -> Result<Allocation> {
        self.deregister().await?;
        let mapping = self.memory.take_mapping();
        mapping.map(Allocation).ok_or_else(|| {
            Error::invalid("the region's bytes are lent, on a GPU, or taken already")
        })
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("start", &self.as_ptr()).field("len", &self.len()).finish()
    }
}

/// The bytes of a deregistered [`Region`], now an ordinary `[u8]` that no peer can reach.
#[derive(Debug)]
pub struct Allocation(Pages);

impl Deref for Allocation {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl DerefMut for Allocation {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.0.bytes_mut()
    }
}
