//! RDMA verbs: one-sided READ and WRITE over reliable-connected queue pairs.
//!
//! ```text
//! Fabric       an engine's devices, their completion queues, and the registration of memory
//! Link         one connection's part, run by its actor
//!  ├─ Initiator    routes our slices: to a queue pair, or back to the TCP lanes
//!  │   ├─ Holds       the keys of the peer's grants
//!  │   └─ Pairs       opens, probes and closes our queue pairs, each a Pipe
//!  └─ Target       hosts the peer's queue pairs, and hands out and recalls keys
//! ```
//!
//! **A lease lasts while a device may touch the memory**, and so it can wait for the peer. When its
//! gate closes, the requests get a short time to drain, or only a moment if the gate is urgent. After
//! that their queue pair is destroyed, which needs nothing from the peer, and the slices of bystanders
//! go again. If the device refuses to destroy it, the gates are marked as broken and the link ends.

mod chores;
mod completions;
mod fabric;
mod ffi;
mod flight;
mod gid;
mod holds;
mod hosted;
mod initiator;
mod link;
mod nearness;
mod pairs;
mod pinning;
mod pipe;
mod pools;
mod rails;
mod staging;
mod survey;
mod target;

use std::io;

pub(crate) use completions::{Station, Sweeper};
pub(crate) use fabric::{Device, Fabric};
pub(crate) use ffi::{Readiness, cm};
pub(crate) use link::Link;
pub(crate) use survey::{Port, probe, survey};

use crate::error::{Error, ErrorKind};

/// Ends a link. Transfers whose memory the device can still reach report `FenceFailed` instead.
fn undestroyed() -> Error {
    Error::new(ErrorKind::ConnectionLost, "an RDMA queue pair could not be destroyed")
}

/// The error of a verbs call. Queues and registrations both count as locked memory.
fn failed(doing: impl std::fmt::Display, error: &io::Error) -> Error {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Memlock).current;
    match (error.raw_os_error(), limit) {
        (Some(libc::ENOMEM | libc::EPERM), Some(limit)) => {
            let message =
                format!("{doing}: {error}; the memlock limit (ulimit -l) is {limit} bytes");
            Error::new(ErrorKind::LimitExceeded, message)
        }
        _ => Error::new(ErrorKind::Io, format!("{doing}: {error}")),
    }
}
