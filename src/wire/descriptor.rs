//! `Descriptor`, the 64 bytes that name a grant to a peer, and the rights that a grant can give.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::error::{Error, ErrorKind, Result};
use crate::id::{EngineId, GrantId};

const MAGIC: &[u8; 2] = b"TL";
const VERSION: u8 = 1;

/// What a peer may do under a grant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Access {
    /// The peer may read.
    Read,
    /// The peer may write.
    Write,
    /// The peer may do both.
    ReadWrite,
}

impl Access {
    /// Whether this includes all of `wanted`.
    pub fn allows(self, wanted: Access) -> bool {
        self == Access::ReadWrite || self == wanted
    }
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Access::Read => "read",
            Access::Write => "write",
            Access::ReadWrite => "read-write",
        })
    }
}

/// Names a peer's granted memory. Offsets in a [`Batch`](crate::Batch) count from its start.
///
/// Get one from [`Connection::lookup`](crate::Connection::lookup), or have the peer send the 64
/// bytes of [`Grant::descriptor`](crate::Grant::descriptor) by any means; serde sees it as those
/// bytes. Whoever holds it, and can connect, may use the grant until it is revoked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Descriptor {
    pub(crate) engine: EngineId,
    pub(crate) grant: GrantId,
    pub(crate) access: Access,
    pub(crate) address: u64,
    pub(crate) len: u64,
    /// The grant is ordered behind a GPU event, so a peer must send `Await` before it uses the grant.
    pub(crate) follows_event: bool,
    /// The granted bytes are not one range of memory, though they are in memory.
    pub(crate) is_scattered: bool,
}

impl Descriptor {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const SIZE: usize = 64;

    /// The engine that made the grant.
    pub fn engine(&self) -> EngineId {
        self.engine
    }

    /// What the grant allows.
    pub fn access(&self) -> Access {
        self.access
    }

    /// The virtual address of the first granted byte in the peer's process; 0 for a file or for scattered blocks.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The number of bytes granted.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether no bytes are granted.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The offset of the peer's virtual `address`, if the grant holds all `len` bytes from there.
    pub fn offset_of(&self, address: u64, len: u64) -> Option<u64> {
        let offset = address.checked_sub(self.address)?;
        (offset.checked_add(len)? <= self.len).then_some(offset)
    }

    /// Encodes it for sending. The encoding is the same on every machine.
    pub fn to_bytes(&self) -> [u8; Self::SIZE] {
        let mut bytes = [0; Self::SIZE];
        bytes[..2].copy_from_slice(MAGIC);
        bytes[2] = VERSION;
        bytes[3] = match self.access {
            Access::Read => 1,
            Access::Write => 2,
            Access::ReadWrite => 3,
        };
        bytes[4..20].copy_from_slice(&self.engine.0.to_le_bytes());
        bytes[20..36].copy_from_slice(&self.grant.0.to_le_bytes());
        bytes[36..44].copy_from_slice(&self.address.to_le_bytes());
        bytes[44..52].copy_from_slice(&self.len.to_le_bytes());
        bytes[52] = self.follows_event.into();
        bytes[53] = self.is_scattered.into();
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        use crate::wire::field;
        if bytes.len() != Self::SIZE {
            return Err(Error::invalid(format!("a descriptor is 64 bytes, not {}", bytes.len())));
        }
        if &bytes[..2] != MAGIC {
            return Err(Error::invalid("these bytes are not a Towline descriptor"));
        }
        if bytes[2] != VERSION {
            let message = format!("the descriptor has version {}, not {VERSION}", bytes[2]);
            return Err(Error::new(ErrorKind::WrongVersion, message));
        }
        let access = match bytes[3] {
            1 => Access::Read,
            2 => Access::Write,
            3 => Access::ReadWrite,
            other => {
                return Err(Error::invalid(format!("the descriptor has unknown rights {other}")));
            }
        };
        Ok(Self {
            engine: EngineId(u128::from_le_bytes(field(bytes, 4))),
            grant: GrantId(u128::from_le_bytes(field(bytes, 20))),
            access,
            address: u64::from_le_bytes(field(bytes, 36)),
            len: u64::from_le_bytes(field(bytes, 44)),
            follows_event: bytes[52] != 0,
            is_scattered: bytes[53] != 0,
        })
    }
}

impl Serialize for Descriptor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.to_bytes())
    }
}

impl<'de> Deserialize<'de> for Descriptor {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = serde_bytes::ByteBuf::deserialize(deserializer)?;
        Self::from_bytes(&bytes).map_err(serde::de::Error::custom)
    }
}

/// One row of a peer's table of published grants.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Published {
    /// The name exactly as the peer gave it, so escape it before printing it or using it in a path.
    pub name: Option<String>,
    /// The grant.
    pub descriptor: Descriptor,
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: Descriptor = Descriptor {
        follows_event: false,
        is_scattered: false,
        engine: EngineId(0x0102),
        grant: GrantId(0x0304),
        access: Access::Write,
        address: 0x1000,
        len: 5 << 30,
    };

    #[test]
    fn version_1_layout_is_fixed() {
        let mut bytes = [0; 64];
        bytes[..6].copy_from_slice(b"TL\x01\x02\x02\x01");
        bytes[20..22].copy_from_slice(&[4, 3]);
        bytes[37] = 0x10;
        bytes[47..49].copy_from_slice(&[0x40, 1]);
        assert_eq!(SAMPLE.to_bytes(), bytes);
        assert_eq!(Descriptor::from_bytes(&bytes).unwrap(), SAMPLE);
    }

    #[test]
    fn damaged_bytes_are_refused() {
        assert!(Descriptor::from_bytes(&[0; 63]).unwrap_err().to_string().contains("63"));
        for at in 0..4 {
            let mut bytes = SAMPLE.to_bytes();
            bytes[at] = 0xee;
            assert!(Descriptor::from_bytes(&bytes).is_err());
        }
    }

    #[test]
    fn survives_json() {
        let json = serde_json::to_string(&SAMPLE).unwrap();
        assert_eq!(serde_json::from_str::<Descriptor>(&json).unwrap(), SAMPLE);
    }

    #[test]
    fn offsets_do_not_wrap() {
        assert_eq!(SAMPLE.offset_of(0x1001, (5 << 30) - 1), Some(1));
        assert_eq!(SAMPLE.offset_of(0x1001, 5 << 30), None);
        assert_eq!(SAMPLE.offset_of(0xfff, 1), None);
        assert_eq!(SAMPLE.offset_of(0x1001, u64::MAX), None);
    }
}
