//! The frames that a lane carries. Each has a fixed header, and may have a table and a payload.
//!
//! The table lists *extents*, which say where the payload's bytes lie. Each names its grant by a *key*,
//! an index into the list of grant ids at the table's end.

use super::field;
use crate::error::{Error, Result};
use crate::id::GrantId;
use crate::interner::Interner;
use crate::limits;

/// Headers and tables are padded to this, so that aligned blocks stay aligned in socket buffers.
/// On AMD Zen 3 the kernel's copy ran up to seven times slower when misaligned.
pub(crate) const ALIGNMENT: usize = 64;
pub(crate) const HEADER: usize = ALIGNMENT;
const EXTENT: usize = 14;
const KEY: usize = 16;
const FLAGS: usize = 12;
const LONGEST_EXPORT: u32 = 1024;

/// The flag of a `Write` or `Data` whose payload is a `PullOffer`.
pub(crate) const PULLED: u8 = 1;
/// The flag of a `Done` that declines a pull offer or an `OR_BY_NIC`, and of a `Read` that is repeated after
/// declining an offer.
pub(crate) const DECLINED: u8 = 2;
/// The flag of a `Done` whose request was refused as soon as its table had been read.
pub(crate) const ON_ARRIVAL: u8 = 4;
/// The flag of a `Read` that should be declined if its bytes are on a device and cannot be offered.
pub(crate) const OR_BY_NIC: u8 = 8;

/// Sets the flags of a frame that is encoded already.
pub(crate) fn set_flags(frame: &mut [u8], flags: u8) {
    frame[FLAGS] = flags;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FrameKind {
    /// A request with a table and a payload. Answered by `Done`.
    Write = 1,
    /// A request with only a table. Answered by `Data`, or by `Done` with a refusal.
    Read = 2,
    /// The payload that answers a `Read`.
    Data = 3,
    Done = 4,
    /// Tells the peer that one of its frames is still arriving, so that it does not time out.
    Moving = 5,
    /// Replaces a payload between processes on one host. Its table says where to pull the bytes from.
    PullOffer = 6,
    /// Its payload describes a region, which later pull offers name by this frame's tag.
    Export = 7,
    /// The exported region with this tag has gone, so the peer must unmap it.
    Forget = 8,
    /// Answers `Forget`, once the region is unmapped.
    Forgotten = 9,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub(crate) kind: FrameKind,
    /// 0, or the code of a refusal.
    pub(crate) status: u8,
    pub(crate) flags: u8,
    keys: u16,
    extents: u32,
    /// The total length of the extents, or the length of the payload.
    pub(crate) bytes: u32,
    /// Chosen by the initiator, and repeated in the answer.
    pub(crate) tag: u64,
}

impl Header {
    pub(crate) const MOVING: Self = Self {
        kind: FrameKind::Moving,
        status: 0,
        flags: 0,
        keys: 0,
        extents: 0,
        bytes: 0,
        tag: 0,
    };

    pub(crate) fn done(tag: u64, status: u8) -> Self {
        Self { kind: FrameKind::Done, status, tag, ..Self::MOVING }
    }

    pub(crate) fn data(tag: u64, bytes: u32) -> Self {
        Self { kind: FrameKind::Data, bytes, tag, ..Self::MOVING }
    }

    pub(crate) fn export(number: u64, bytes: u32) -> Self {
        Self { kind: FrameKind::Export, bytes, tag: number, ..Self::MOVING }
    }

    pub(crate) fn forget(number: u64) -> Self {
        Self { kind: FrameKind::Forget, tag: number, ..Self::MOVING }
    }

    pub(crate) fn forgotten(number: u64) -> Self {
        Self { kind: FrameKind::Forgotten, tag: number, ..Self::MOVING }
    }

    pub(crate) fn with_flags(self, flags: u8) -> Self {
        Self { flags, ..self }
    }

    pub(crate) fn table_len(&self) -> usize {
        (self.extents as usize * EXTENT + usize::from(self.keys) * KEY).next_multiple_of(ALIGNMENT)
    }

    pub(crate) fn encode(&self) -> [u8; HEADER] {
        let mut bytes = [0; HEADER];
        bytes[0] = self.kind as u8;
        bytes[1] = self.status;
        bytes[2..4].copy_from_slice(&self.keys.to_le_bytes());
        bytes[4..8].copy_from_slice(&self.extents.to_le_bytes());
        bytes[8..12].copy_from_slice(&self.bytes.to_le_bytes());
        bytes[FLAGS] = self.flags;
        bytes[16..24].copy_from_slice(&self.tag.to_le_bytes());
        bytes
    }

    /// Checks every length against its limit, before anything is allocated for it.
    pub(crate) fn decode(bytes: &[u8; HEADER]) -> Result<Self> {
        let kind = match bytes[0] {
            1 => FrameKind::Write,
            2 => FrameKind::Read,
            3 => FrameKind::Data,
            4 => FrameKind::Done,
            5 => FrameKind::Moving,
            6 => FrameKind::PullOffer,
            7 => FrameKind::Export,
            8 => FrameKind::Forget,
            9 => FrameKind::Forgotten,
            other => return Err(Error::protocol(format_args!("unknown frame kind {other}"))),
        };
        let header = Self {
            kind,
            status: bytes[1],
            flags: bytes[FLAGS],
            keys: u16::from_le_bytes(field(bytes, 2)),
            extents: u32::from_le_bytes(field(bytes, 4)),
            bytes: u32::from_le_bytes(field(bytes, 8)),
            tag: u64::from_le_bytes(field(bytes, 16)),
        };
        let (keys, extents) = (usize::from(header.keys), header.extents as usize);
        let sized = (1..=limits::SLICE_BYTES).contains(&(header.bytes as usize));
        let valid = match kind {
            FrameKind::Write | FrameKind::Read | FrameKind::PullOffer => {
                sized && extents <= limits::SLICE_BLOCKS && (1..=extents).contains(&keys)
            }
            FrameKind::Data => sized && header.table_len() == 0,
            FrameKind::Export => header.bytes <= LONGEST_EXPORT && header.table_len() == 0,
            FrameKind::Done | FrameKind::Moving | FrameKind::Forget | FrameKind::Forgotten => {
                header.bytes == 0 && header.table_len() == 0
            }
        };
        if !valid || (header.status != 0 && kind != FrameKind::Done) {
            return Err(Error::protocol(format_args!("an impossible frame: {header:?}")));
        }
        Ok(header)
    }
}

/// `len` bytes at `offset` in the grant that the table lists at `key`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub(crate) key: u16,
    pub(crate) offset: u64,
    pub(crate) len: u32,
}

/// Appends a request's header and table to `out`, merging adjacent ranges. Each of `groups` is a grant
/// with offsets and lengths. Together they must keep to the limits of one slice.
pub(crate) fn encode_request(
    kind: FrameKind,
    tag: u64,
    groups: impl Iterator<Item = (GrantId, impl ExactSizeIterator<Item = (u64, u64)>)>,
    out: &mut Vec<u8>,
) {
    let start = out.len();
    let mut keys = Interner::default();
    let (mut extents, mut bytes) = (0, 0);
    // The key and the end of the last extent, and its length so far.
    let (mut last, mut merged) = (None, 0);
    for (grant, ranges) in groups {
        let key = keys.index(grant, || grant) as u16;
        // The loop runs for every block, so it writes into room made beforehand.
        out.resize(start + HEADER + (extents + ranges.len()) * EXTENT, 0);
        let table = out[start + HEADER..].as_chunks_mut::<EXTENT>().0;
        for (offset, len) in ranges {
            if last != Some((key, offset)) {
                table[extents][..8].copy_from_slice(&offset.to_le_bytes());
                table[extents][12..].copy_from_slice(&key.to_le_bytes());
                (extents, merged) = (extents + 1, 0);
            }
            (last, merged, bytes) =
                (Some((key, offset + len)), merged + len as u32, bytes + len as u32);
            table[extents - 1][8..12].copy_from_slice(&merged.to_le_bytes());
        }
    }
    out.truncate(start + HEADER + extents * EXTENT);
    out.extend(keys.values().iter().flat_map(|grant| grant.0.to_le_bytes()));
    let header = Header {
        kind,
        status: 0,
        flags: 0,
        keys: keys.values().len() as u16,
        extents: extents as u32,
        bytes,
        tag,
    };
    out.resize(start + HEADER + header.table_len(), 0);
    out[start..start + HEADER].copy_from_slice(&header.encode());
}

/// A request's table, known to agree with its header. Grants and bounds are not yet checked.
#[derive(Clone, Copy)]
pub(crate) struct ExtentTable<'a> {
    extents: &'a [[u8; EXTENT]],
    keys: &'a [[u8; KEY]],
    bytes: u32,
}

impl<'a> ExtentTable<'a> {
    /// `bytes` must hold at least `header.table_len()` bytes.
    pub(crate) fn decode(header: &Header, bytes: &'a [u8]) -> Result<Self> {
        let (extents, keys) =
            bytes[..header.table_len()].split_at(header.extents as usize * EXTENT);
        let table = Self {
            extents: extents.as_chunks().0,
            keys: &keys.as_chunks().0[..header.keys.into()],
            bytes: header.bytes,
        };
        let (mut sum, mut valid) = (0, true);
        for extent in table.extents() {
            sum += u64::from(extent.len);
            valid &= extent.key < header.keys && extent.len > 0;
        }
        if !valid || sum != u64::from(header.bytes) {
            return Err(Error::protocol("a frame's table disagrees with its header"));
        }
        Ok(table)
    }

    /// The grants that a table names, without a walk over its extents. `bytes` is as for `decode`.
    pub(crate) fn keys_of(
        header: &Header,
        bytes: &'a [u8],
    ) -> impl Iterator<Item = GrantId> + use<'a> {
        let keys = bytes[header.extents as usize * EXTENT..].as_chunks().0;
        Self { extents: &[], keys: &keys[..header.keys.into()], bytes: 0 }.keys()
    }

    pub(crate) fn bytes(&self) -> u32 {
        self.bytes
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = GrantId> + use<'a> {
        self.keys.iter().map(|bytes| GrantId(u128::from_le_bytes(*bytes)))
    }

    pub(crate) fn extents(&self) -> impl ExactSizeIterator<Item = Extent> + use<'a> {
        self.extents.iter().map(|bytes| Extent {
            offset: u64::from_le_bytes(field(bytes, 0)),
            len: u32::from_le_bytes(field(bytes, 8)),
            key: u16::from_le_bytes(field(bytes, 12)),
        })
    }
}
