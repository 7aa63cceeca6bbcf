//! FlagCX's IPC info, with the ids of the region's grant in the bytes that it leaves unused.

use towline::{Descriptor, Error, ErrorKind, IpcHandle, Result};
use towline_bindings::invalid;

const DEVICE_MEMORY: u32 = 1;

/// Its fields are in native byte order, and the caller's buffer may have any alignment.
#[derive(Clone, Copy)]
#[repr(C, packed)]
pub(crate) struct IpcInfo {
    handle: [u8; 64],
    /// The address of the allocation.
    base: u64,
    offset: u64,
    size: u64,
    flags: u32,
    handle_len: u32,
    ids: [u8; 32],
}

const _: () = assert!(size_of::<IpcInfo>() == 128);

/// The engine's id and the grant's id, as a descriptor has them.
fn ids(grant: &Descriptor) -> [u8; 32] {
    let bytes = grant.to_bytes();
    std::array::from_fn(|index| bytes[4 + index])
}

impl IpcInfo {
    pub(crate) const NONE: Self =
        Self { handle: [0; _], base: 0, offset: 0, size: 0, flags: 0, handle_len: 0, ids: [0; _] };

    pub(crate) fn new(handle: IpcHandle, grant: &Descriptor) -> Self {
        Self {
            handle: handle.bytes,
            base: handle.base,
            offset: grant.address() - handle.base,
            size: grant.len(),
            flags: DEVICE_MEMORY,
            handle_len: handle.bytes.len() as u32,
            ids: ids(grant),
        }
    }

    pub(crate) fn narrow(&mut self, address: u64, region: u64, size: u64) -> Result<()> {
        let offset =
            address.checked_sub(region).and_then(|distance| { self.offset }.checked_add(distance));
        self.offset = offset
            .ok_or_else(|| invalid(format!("{address:#x} is not in the region at {region:#x}")))?;
        self.size = size;
        Ok(())
    }

    pub(crate) fn names_memory(&self) -> bool {
        self.flags & DEVICE_MEMORY != 0
    }

    /// The peer's address of a block of `len` bytes.
    pub(crate) fn address(&self, len: u64) -> Result<u64> {
        let Self { base, offset, size, .. } = *self;
        base.checked_add(offset).filter(|_| len <= size).ok_or_else(|| {
            Error::new(
                ErrorKind::OutOfBounds,
                format!("{len} bytes do not fit IPC info of {size} bytes"),
            )
        })
    }

    pub(crate) fn is_of(&self, grant: &Descriptor) -> bool {
        self.ids == ids(grant)
    }
}
