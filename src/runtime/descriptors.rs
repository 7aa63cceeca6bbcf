//! Keeps work that is optional from taking a process's last file descriptors.

use std::os::fd::AsRawFd;

use rustix::event::{EventfdFlags, eventfd};
use rustix::process::{Resource, getrlimit};

use crate::limits;

/// It is an estimate, which relies on a new descriptor getting the lowest free number.
pub(crate) fn has_spare_descriptors() -> bool {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let lowest_free = eventfd(0, EventfdFlags::CLOEXEC).map(|trial| trial.as_raw_fd() as u64);
    lowest_free.is_ok_and(|number| number + limits::SPARE_DESCRIPTORS <= limit)
}
