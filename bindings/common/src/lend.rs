//! Registers memory that a caller names by its address.

#![allow(unsafe_code)]

use towline::{Access, Engine, ErrorKind, Region, Result};

use crate::invalid;

/// Where the memory to be registered may be.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Place {
    Anywhere,
    /// It is host memory, so no GPU driver is asked about it.
    Host,
}

pub(crate) fn check_range(address: u64, len: u64) -> Result<()> {
    let is_sound = address.checked_add(len).is_some() && (address > 0 || len == 0);
    is_sound
        .then_some(())
        .ok_or_else(|| invalid(format!("cannot register {len} bytes at {address:#x}")))
}

/// Also gives the rights that the mapping allows.
///
/// # Safety
///
/// The memory must stay mapped, with the rights that it has now, until the region is deregistered. No
/// Rust reference may point into it.
pub unsafe fn lend_range(
    engine: &Engine,
    address: u64,
    len: u64,
    place: Place,
) -> Result<(Region, Access)> {
    check_range(address, len)?;
    let (start, len) = (std::ptr::with_exposed_provenance_mut(address as usize), len as usize);
    // SAFETY: the caller's promise is the same.
    unsafe {
        let writable = match place {
            Place::Anywhere => engine.lend(start, len, ()),
            Place::Host => engine.lend_host(start, len, ()),
        };
        match writable {
            Err(error) if error.kind() == ErrorKind::AccessDenied => {
                Ok((engine.lend_host_read_only(start, len, ())?, Access::Read))
            }
            writable => Ok((writable?, Access::ReadWrite)),
        }
    }
}
