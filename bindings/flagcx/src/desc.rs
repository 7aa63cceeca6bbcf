//! FlagCX's descriptor, with a Towline descriptor in the fields that it leaves to the transport.

use towline::{Descriptor, Error, ErrorKind, Result};
use towline_bindings::invalid;

/// How many bytes of a Towline descriptor are kept. The rest are zeros.
const GRANT_BYTES: usize = 52;

/// `FlagcxP2pRdmaDesc`. It serialises to the bytes that it has in memory.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Desc {
    pub(crate) address: u64,
    /// Only the caller reads this, since a region may be longer than 32 bits can say.
    pub(crate) size: u32,
    grant: [u8; GRANT_BYTES],
}

const _: () = assert!(size_of::<Desc>() == 64);

impl Desc {
    pub(crate) fn new(grant: &Descriptor, address: u64, len: u64) -> Result<Self> {
        offset_in(grant, address, len)?;
        let bytes = grant.to_bytes();
        Ok(Self {
            address,
            size: len.try_into().unwrap_or(u32::MAX),
            grant: std::array::from_fn(|index| bytes[index]),
        })
    }

    pub(crate) fn grant(&self) -> Result<Descriptor> {
        let mut bytes = [0; Descriptor::SIZE];
        bytes[..GRANT_BYTES].copy_from_slice(&self.grant);
        Descriptor::from_bytes(&bytes).map_err(|error| {
            invalid(format!(
                "{error}; all 64 bytes must come from Towline's PrepareDesc or MakeDesc"
            ))
        })
    }
}

pub(crate) fn offset_in(region: &Descriptor, address: u64, len: u64) -> Result<u64> {
    region.offset_of(address, len).ok_or_else(|| {
        let (start, size) = (region.address(), region.len());
        let message = format!(
            "{len} bytes at {address:#x} are not in the region of {size} bytes at {start:#x}"
        );
        Error::new(ErrorKind::OutOfBounds, message)
    })
}
