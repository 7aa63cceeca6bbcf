//! What an engine has mapped of its peers' memory. Each is opened once, for as long as a lane has it.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::sync::{Arc, Weak};

use rustix_futex_sync::Mutex;

use super::{Local, Ring, way};
use crate::error::{Error, Result};
use crate::memory::Memory;
use crate::memory::device::{Accelerator, Accelerators};
use crate::wire::origin::Origin;

/// The lender's process, the origin, and the GPU of ours on which it is opened.
type Key = (i32, Origin, Option<u32>);

pub(super) struct Imports {
    /// Each has a lock of its own, so that a slow one delays no other.
    opened: Mutex<HashMap<Key, Arc<Mutex<Weak<Memory>>>>>,
    accelerators: Arc<Accelerators>,
}

impl Imports {
    pub(super) fn new(accelerators: &Arc<Accelerators>) -> Self {
        Self { opened: Mutex::default(), accelerators: Arc::clone(accelerators) }
    }
}

/// What is needed to open one origin, on another thread.
pub(super) struct Order {
    pid: i32,
    /// `None` for the addresses of this process.
    origin: Option<Origin>,
    destination: Option<Arc<Accelerator>>,
}

impl Order {
    /// `None` if the peer may not lend in this way, or it cannot serve this destination.
    pub(super) fn new(
        ring: &Ring,
        origin: Option<&Origin>,
        destination: Option<&Arc<Accelerator>>,
    ) -> Option<Self> {
        let (way, destination) = match origin {
            None | Some(Origin::Gpu { .. }) => (way::DIRECT, None),
            Some(Origin::File { .. }) => (way::MAP, None),
            // For host memory it would take a context, and so memory, on a GPU that we do not use.
            Some(Origin::Ipc { .. }) => (way::IPC, Some(Arc::clone(destination?))),
        };
        ring.can_pull(way).then(|| Self { pid: ring.pid(), origin: origin.cloned(), destination })
    }

    pub(super) fn gpu(&self) -> Option<u32> {
        self.destination.as_ref().map(|accelerator| accelerator.gpu.index)
    }

    /// It may block.
    pub(super) fn open(self, local: &Local) -> Result<Arc<Memory>> {
        let (grants, imports) = (&local.grants, &local.imports);
        // SAFETY: `new` has seen that the lender is this very process. It names only bytes that it has
        // leased, and never seizes a loan that is in use.
        let anywhere = |accelerator| Ok(Arc::new(unsafe { Memory::anywhere(grants, accelerator) }));
        let key = match &self.origin {
            None => return anywhere(None),
            Some(Origin::Gpu { index }) => {
                return anywhere(Some(imports.accelerators.open(*index)?));
            }
            Some(origin) => (self.pid, origin.clone(), self.gpu()),
        };
        let place = {
            let mut opened = imports.opened.lock();
            opened
                .retain(|_, place| Arc::strong_count(place) > 1 || place.lock().strong_count() > 0);
            Arc::clone(opened.entry(key.clone()).or_default())
        };
        let mut place = place.lock();
        if let Some(known) = place.upgrade() {
            return Ok(known);
        }
        let memory = match (&key.1, self.destination) {
            (&Origin::File { descriptor, device, inode, len }, _) => {
                open_file(self.pid, descriptor, (device, inode))
                    .and_then(|file| Memory::map(grants, &file, len))
                    .map_err(|error| Error::io("cannot map the peer's memory", &error))?
            }
            (Origin::Ipc { handle }, Some(accelerator)) => Memory::held(
                grants,
                Arc::clone(&accelerator.device).import(handle)?,
                Some(accelerator),
            ),
            _ => unreachable!("`new` gives a GPU allocation its destination"),
        };
        let memory = Arc::new(memory);
        *place = Arc::downgrade(&memory);
        Ok(memory)
    }
}

/// The file is taken, never sent, so the kernel gives it only to a process that may read the lender anyway.
fn open_file(pid: i32, descriptor: i32, identity: (u64, u64)) -> io::Result<File> {
    // Our /proc may number processes differently, so nothing is opened before it is recognised.
    let path = format!("/proc/{pid}/fd/{descriptor}");
    let found = File::options().read(true).custom_flags(libc::O_PATH).open(path)?;
    let facts = found.metadata()?;
    if (facts.dev(), facts.ino()) != identity || !facts.is_file() {
        return Err(io::Error::other("/proc shows another file"));
    }
    File::open(format!("/proc/self/fd/{}", found.as_raw_fd()))
}
