//! Registered memory, the grants on it, and the only ways in which the engine touches it.

mod backing;
mod copy;
pub(crate) mod device;
mod file;
mod grants;
mod pages;
mod places;
mod plan;
mod request;
mod rights;
mod scatter;

pub(crate) use backing::{Keys, Memory, Pins};
pub(crate) use copy::racy_copy;
pub(crate) use file::GrantedFile;
pub(crate) use grants::{Entry, Grants, Issued, Target};
pub(crate) use pages::{HUGE_PAGE, Pages, sealed_file};
pub(crate) use plan::Plan;
pub(crate) use request::Request;
pub(crate) use scatter::Scatter;

/// Whether `len` bytes at `offset` lie within `size` bytes.
#[inline]
pub(crate) fn fits(offset: u64, len: u64, size: u64) -> bool {
    offset <= size && len <= size - offset
}
