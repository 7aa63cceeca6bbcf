//! Registered memory, the grants on it, and the only ways in which the engine touches it.

mod backing;
mod copy;
pub(crate) mod device;
mod disk;
mod faults;
mod file;
mod followed;
mod grants;
mod pages;
mod places;
mod plan;
mod releaser;
mod request;
mod rights;
mod scatter;

use std::ops::{Bound, Range, RangeBounds};

pub(crate) use backing::{Keys, Memory, Pins};
pub(crate) use copy::racy_copy;
pub(crate) use file::{GrantedFile, length_of};
pub(crate) use followed::Followed;
pub(crate) use grants::{Entry, Grants, Issued, Target};
pub(crate) use pages::{HUGE_PAGE, Pages, sealed_file};
pub(crate) use plan::Plan;
use releaser::Releaser;
pub(crate) use request::Request;
pub(crate) use scatter::Scatter;

/// Whether `len` bytes at `offset` lie within `size` bytes.
#[inline]
pub(crate) fn fits(offset: u64, len: u64, size: u64) -> bool {
    offset <= size && len <= size - offset
}

/// A caller's range of `size` bytes. It is an error if it does not fit.
pub(crate) fn bounded(range: impl RangeBounds<u64>, size: u64) -> Result<Range<u64>, Range<u64>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => size,
    };
    if start <= end && end <= size { Ok(start..end) } else { Err(start..end) }
}
