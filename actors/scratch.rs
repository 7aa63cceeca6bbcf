//! The memory on which peers measure their links. It is made when the first of them asks.

use std::sync::Arc;

use rustix_futex_sync::Mutex;

use crate::error::Result;
use crate::limits;
use crate::memory::{GrantTarget, Grants, IssuedGrant, Memory};
use crate::sync::Gate;
use crate::transport::Transports;
use crate::wire::{Access, Page, Published};

const LEN: u64 = limits::SLICE_BYTES as u64;

/// One grant is only read and the other only written, so that no peer sees another's bytes.
#[derive(Default)]
pub(super) struct ScratchMemory(Mutex<Option<[IssuedGrant; 2]>>);

impl ScratchMemory {
    /// It blocks.
    pub(super) fn page(&self, grants: &Arc<Grants>, transports: &Transports) -> Page {
        let mut made = self.0.lock();
        let issued = match made.take().map_or_else(|| make(grants, transports), Ok) {
            Ok(issued) => made.insert(issued),
            Err(error) => return Page::failed(&error),
        };
        let row =
            |grant: &IssuedGrant| Published { name: None, descriptor: grant.entry().descriptor };
        Page { rows: issued.iter().map(row).collect(), ..Page::default() }
    }
}

fn make(grants: &Arc<Grants>, transports: &Transports) -> Result<[IssuedGrant; 2]> {
    let mut memory = Memory::allocate(&grants.allocator, 2 * LEN)?;
    transports.register(&mut memory)?;
    let memory = Arc::new(memory);
    let issue = |start, access| {
        let target = GrantTarget::Range { memory: Arc::clone(&memory), start, len: LEN };
        grants.issue(target, access, Gate::new(), Vec::new())
    };
    Ok([issue(0, Access::Read)?, issue(LEN, Access::Write)?])
}
