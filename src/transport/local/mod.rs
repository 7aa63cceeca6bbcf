//! The same host: a lane's frames go through a ring in shared memory, and most payloads do not
//! travel at all. Their owner *lends* them, and the destination's owner *pulls* them in one copy.
//!
//! ```text
//! Local        an engine's part: what it allows, and what it has mapped of its peers
//!  └─ End        one lane's: the ring, and the Unix socket that wakes it
//!      ├─ Duplex     sends and receives
//!      ├─ Lender     offers leased bytes, and takes them back when their gate closes
//!      └─ Borrower   knows the peer's regions, and pulls
//! ```
//!
//! **A process writes only its own memory**, so grants and bounds are checked as on TCP. A loan that
//! cannot be pulled is declined, and its bytes then go through the ring.

mod borrower;
mod duplex;
mod end;
pub(crate) mod hatch;
mod imports;
mod lender;
mod ring;

use std::sync::Arc;

use tokio::sync::Semaphore;

pub(super) use borrower::{Borrower, Source};
pub(super) use duplex::Duplex;
pub(super) use end::End;
pub(super) use lender::Lender;
pub(crate) use ring::Ring;

use self::imports::Imports;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::limits;
use crate::memory::device::Accelerators;
use crate::memory::{Grants, HUGE_PAGE, Memory};

/// The ways in which one process can pull from another, as bits.
mod way {
    /// `process_vm_readv`
    pub(super) const ATTACH: u64 = 1;
    /// It maps the lender's memory files.
    pub(super) const MAP: u64 = 2;
    /// It opens the lender's GPU allocations.
    pub(super) const IPC: u64 = 4;
    /// The two are one process.
    pub(super) const DIRECT: u64 = 8;
}

pub(crate) struct Local {
    pulls: bool,
    grants: Arc<Grants>,
    imports: Imports,
    shared_regions: Arc<Semaphore>,
}

pub(crate) fn probe() -> Result<()> {
    let tried = || Ring::create().and_then(|_| hatch::bind());
    tried().map(drop).map_err(|error| {
        let message = format!("cannot make shared memory or a Unix socket: {error}");
        Error::new(ErrorKind::Unsupported, message)
    })
}

impl Local {
    pub(crate) fn open(
        config: &Config,
        grants: &Arc<Grants>,
        accelerators: &Arc<Accelerators>,
    ) -> Result<Arc<Self>> {
        probe()?;
        let setting =
            |name| std::fs::read_to_string(format!("/proc/sys/{name}")).unwrap_or_default();
        // Yama does not guard /proc/PID/fd, so a memory file would get round it. And under strict
        // accounting a file's pages are refused only when they are touched, by SIGBUS.
        let shares = config.local_pull
            && matches!(setting("kernel/yama/ptrace_scope").trim(), "" | "0")
            && setting("vm/overcommit_memory").trim() != "2";
        Ok(Arc::new(Self {
            pulls: config.local_pull,
            grants: Arc::clone(grants),
            imports: Imports::new(accelerators),
            shared_regions: Arc::new(Semaphore::new(if shares {
                limits::SHARED_REGIONS
            } else {
                0
            })),
        }))
    }

    /// Memory that peers can map. `None` where private memory must do.
    pub(crate) fn allocate(&self, len: u64) -> Option<Memory> {
        let permit = Arc::clone(&self.shared_regions).try_acquire_owned().ok();
        let permit = permit.filter(|_| (HUGE_PAGE as u64..=isize::MAX as u64).contains(&len))?;
        Memory::allocate_shared(&self.grants, len, permit)
            .inspect_err(|error| tracing::debug!(%error, "allocating private memory"))
            .ok()
    }
}
