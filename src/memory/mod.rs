//! Registered memory, the grants on it, and the only ways in which the engine touches it.
//!
//! | Type | What it is | Who uses it |
//! |---|---|---|
//! | `Memory` | the bytes behind a region, and their gate | everyone, under a lease on that gate |
//! | `Plan` | the checked blocks of one of our transfers | the caller builds it; afterwards it is only read |
//! | `Grants` | what peers may reach | callers change it; transports check requests against it |
//! | `Scatter` | the blocks of one slice, with their leases | one thread at a time, for one copy |

mod allocator;
mod backing;
mod copy;
mod faults;
mod grants;
mod pages;
mod places;
mod plan;
mod rights;
mod scatter;
mod staging;
#[cfg(test)]
mod tests;

use std::ops::{Bound, Range, RangeBounds};

pub(crate) use self::allocator::Allocator;
pub(crate) use self::backing::{Memory, Pins};
pub(crate) use self::copy::racy_copy;
pub(crate) use self::grants::{
    CheckedRequest, FollowedFile, GrantEntry, GrantTarget, GrantedFile, Grants, IssuedGrant,
    length_of,
};
pub(crate) use self::pages::{HUGE_PAGE, Pages, sealed_file};
pub(crate) use self::plan::Plan;
pub(crate) use self::rights::Mappings;
pub(crate) use self::scatter::Scatter;
pub(crate) use self::staging::{BufferPool, PooledBuffer, Staging};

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
