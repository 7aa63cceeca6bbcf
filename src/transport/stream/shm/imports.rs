//! What an engine has mapped of its peers' memory. Each is opened once, for as long as a lane has it.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::sync::{Arc, Weak};

use rustix_futex_sync::Mutex;

use super::export::Export;
use super::method;
use super::ring::Ring;
use crate::device::{Devices, OpenDevice};
use crate::error::{Error, Result};
use crate::memory::{Allocator, Memory};

/// The lender's process, the origin, and the GPU of ours on which it is opened.
type ImportKey = (i32, Export, Option<u32>);

pub(super) struct Imports {
    /// Each has a lock of its own, so that a slow one delays no other.
    opened: Mutex<HashMap<ImportKey, Arc<Mutex<Weak<Memory>>>>>,
    pub(super) allocator: Arc<Allocator>,
    devices: Arc<Devices>,
}

impl Imports {
    pub(super) fn new(allocator: &Arc<Allocator>, devices: &Arc<Devices>) -> Arc<Self> {
        Arc::new(Self {
            opened: Mutex::default(),
            allocator: Arc::clone(allocator),
            devices: Arc::clone(devices),
        })
    }
}

/// What is needed to open one origin, on another thread.
pub(super) struct ImportRequest {
    pid: i32,
    /// `None` for the addresses of this process.
    export: Option<Export>,
    destination: Option<Arc<OpenDevice>>,
}

impl ImportRequest {
    /// `None` if the peer may not lend in this way, or it cannot serve this destination.
    pub(super) fn new(
        ring: &Ring,
        export: Option<&Export>,
        destination: Option<&Arc<OpenDevice>>,
    ) -> Option<Self> {
        let (method, destination) = match export {
            None | Some(Export::Gpu { .. }) => (method::DIRECT, None),
            Some(Export::File { .. }) => (method::MAP, None),
            // For host memory it would take a context, and so memory, on a GPU that we do not use.
            Some(Export::Ipc { .. }) => (method::IPC, Some(Arc::clone(destination?))),
        };
        ring.can_pull(method).then(|| Self {
            pid: ring.pid(),
            export: export.cloned(),
            destination,
        })
    }

    pub(super) fn gpu(&self) -> Option<u32> {
        self.destination.as_ref().map(|device| device.gpu.index)
    }

    /// It may block.
    pub(super) fn open(self, imports: &Imports) -> Result<Arc<Memory>> {
        let allocator = &imports.allocator;
        // SAFETY: `new` has seen that the lender is this very process. It names only bytes that it has
        // leased, and never seizes a loan that is in use.
        let anywhere = |device| Ok(Arc::new(unsafe { Memory::anywhere(allocator, device) }));
        let key = match &self.export {
            None => return anywhere(None),
            Some(Export::Gpu { index }) => {
                return anywhere(Some(imports.devices.open(*index)?));
            }
            Some(export) => (self.pid, export.clone(), self.gpu()),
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
            (&Export::File { descriptor, device, inode, len }, _) => {
                open_file(self.pid, descriptor, (device, inode))
                    .and_then(|file| Memory::map(allocator, &file, len))
                    .map_err(|error| Error::io("cannot map the peer's memory", &error))?
            }
            (Export::Ipc { handle }, Some(device)) => {
                Memory::held(allocator, Arc::clone(&device.driver).import(handle)?, Some(device))
            }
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
