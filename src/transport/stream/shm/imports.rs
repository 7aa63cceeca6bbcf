//! The peers' exports that an engine has mapped.
//!
//! All of the engine's lanes share this table, from any thread. Each export is opened once, and stays
//! open for as long as a lane uses it.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::sync::{Arc, Weak};

use rustix_futex_sync::Mutex;

use super::export::Export;
use super::fallbacks::FallbackLog;
use super::method;
use super::ring::Ring;
use crate::device::{Devices, OpenDevice};
use crate::error::{Error, Result};
use crate::memory::{Allocator, Memory};

/// The exporting process, its export, and the GPU of ours on which that is opened.
type ImportKey = (i32, Export, Option<u32>);

pub(super) struct Imports {
    /// Each import has a lock of its own, so that one that is slow to open delays no other.
    opened: Mutex<HashMap<ImportKey, Arc<Mutex<Weak<Memory>>>>>,
    pub(super) allocator: Arc<Allocator>,
    pub(super) devices: Arc<Devices>,
    pub(super) fallbacks: Arc<FallbackLog>,
}

impl Imports {
    pub(super) fn new(allocator: &Arc<Allocator>, devices: &Arc<Devices>) -> Arc<Self> {
        Arc::new(Self {
            opened: Mutex::default(),
            allocator: Arc::clone(allocator),
            devices: Arc::clone(devices),
            fallbacks: Arc::new(FallbackLog::new()),
        })
    }
}

/// What is needed to open one export, on another thread.
pub(super) struct ImportRequest {
    pid: i32,
    /// `None` for plain addresses, from a peer in this very process.
    export: Option<Export>,
    destination: Option<Arc<OpenDevice>>,
}

impl ImportRequest {
    /// `None` if we may not pull from the peer in this way, or if the export cannot serve this
    /// destination.
    pub(super) fn new(
        ring: &Ring,
        export: Option<&Export>,
        destination: Option<&Arc<OpenDevice>>,
    ) -> Option<Self> {
        let (method, destination) = match export {
            None | Some(Export::Gpu { .. }) => (method::DIRECT, None),
            Some(Export::File { .. }) => (method::MAP, None),
            // An IPC handle is opened only for a destination on a GPU. Opening it for host memory would
            // create a context, and so take memory, on a GPU that we do not use.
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

    /// Maps the export, or gives the mapping that another lane has made. It may block.
    pub(super) fn open(self, imports: &Imports) -> Result<Arc<Memory>> {
        let allocator = &imports.allocator;
        // SAFETY: `new` has checked that the peer is in this very process. It offers only bytes that it
        // has leased, and never invalidates an offer that is in use.
        let anywhere = |device| Ok(Arc::new(unsafe { Memory::anywhere(allocator, device) }));
        let key = match &self.export {
            None => return anywhere(None),
            Some(Export::Gpu { index }) => return anywhere(Some(imports.devices.open(*index)?)),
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
                Memory::held(allocator, device.import(**handle)?, Some(device))
            }
            _ => unreachable!("`new` gives a GPU allocation its destination"),
        };
        let memory = Arc::new(memory);
        *place = Arc::downgrade(&memory);
        Ok(memory)
    }
}

/// Opens the peer's file through /proc. The descriptor is never sent to us, so the kernel gives the file
/// only to a process that may read the peer's memory anyway.
fn open_file(pid: i32, descriptor: i32, identity: (u64, u64)) -> io::Result<File> {
    // Our /proc may be of another pid namespace. So check the file's identity through `O_PATH` before
    // really opening it.
    let path = format!("/proc/{pid}/fd/{descriptor}");
    let found = File::options().read(true).custom_flags(libc::O_PATH).open(path)?;
    let facts = found.metadata()?;
    if (facts.dev(), facts.ino()) != identity || !facts.is_file() {
        return Err(io::Error::other("/proc shows another file"));
    }
    File::open(format!("/proc/self/fd/{}", found.as_raw_fd()))
}
