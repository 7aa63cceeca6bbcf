//! Maps offsets in a range of bytes to what a NIC needs: an address and a key. The range is made of
//! *segments*, each of which is contiguous and has one key on each NIC.
//!
//! A region is one segment unless a device limits the size of registrations. Scattered blocks have
//! one each.

use serde::{Deserialize, Serialize};

use crate::config::Transport;
use crate::error::{Error, Result};
use crate::limits;
use crate::memory::Memory;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct KeyMap {
    nics: usize,
    /// For each segment: its end as an offset in the range, its address, and its row of `keys`.
    segments: Vec<(u64, u64, u32)>,
    /// Rows with a key for every NIC. Segments that follow each other in one region share a row.
    keys: Vec<u64>,
    /// Whether any key is longer than 32 bits, and so takes more room in a message.
    #[serde(skip)]
    has_long_keys: bool,
    pub(crate) reach: NicReach,
    /// The GPU that the memory is on. It matters only for writes, whose memory is all in one place.
    pub(crate) gpu: Option<u32>,
}

/// How well each NIC reaches some memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct NicReach {
    /// A bit for each NIC that is far from the memory.
    pub(crate) far: u32,
    /// A bit for each NIC that has refused to register it.
    pub(crate) barred: u32,
    pub(crate) is_on_gpu: bool,
}

const _: () = assert!(limits::NICS <= u32::BITS as usize);

impl NicReach {
    pub(crate) fn bars(self, nic: usize) -> bool {
        self.barred >> nic & 1 == 1
    }

    pub(crate) fn is_far(self, nic: usize) -> bool {
        self.far >> nic & 1 == 1
    }

    /// For both memories together. Distance costs a GPU far more than the host, so a GPU's decides.
    pub(crate) fn and(self, other: Self) -> Self {
        let is_on_gpu = self.is_on_gpu || other.is_on_gpu;
        let far = |reach: Self| if reach.is_on_gpu == is_on_gpu { reach.far } else { 0 };
        Self { far: far(self) | far(other), barred: self.barred | other.barred, is_on_gpu }
    }
}

/// The keys to a region: the local ones for our NICs, and the remote ones for a peer's.
pub(crate) struct RegionKeys {
    pub(crate) local: KeyMap,
    pub(crate) remote: KeyMap,
}

impl RegionKeys {
    /// The keys with which `transport` has registered `memory`. The error says why there are none.
    #[inline]
    pub(crate) fn of(memory: &Memory, transport: Transport) -> Result<&Self> {
        match memory.registration::<Result<Self>>(transport) {
            Some(keys) => keys.as_ref().map_err(Error::clone),
            None => Err(Error::unsupported("the memory is not registered for RDMA")),
        }
    }
}

/// An address in registered memory, and the key that gives access to it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Span {
    pub(crate) address: u64,
    pub(crate) key: u64,
}

/// The offsets from `start` to `end`, with their address and their key on one NIC.
#[derive(Clone, Copy, Default)]
pub(crate) struct Segment {
    pub(crate) start: u64,
    pub(crate) end: u64,
    pub(crate) address: u64,
    pub(crate) key: u64,
}

impl KeyMap {
    pub(crate) fn new(nics: usize) -> Self {
        Self { nics, ..Self::default() }
    }

    pub(crate) fn len(&self) -> u64 {
        self.segments.last().map_or(0, |&(end, ..)| end)
    }

    fn start_of(&self, segment: usize) -> u64 {
        segment.checked_sub(1).map_or(0, |before| self.segments[before].0)
    }

    /// Whether a map from a peer with `nics` NICs is consistent, so that searching it cannot panic.
    pub(crate) fn is_sound(&self, nics: usize) -> bool {
        self.nics == nics
            && self.segments.iter().all(|&(.., row)| (row as usize + 1) * nics <= self.keys.len())
            && (0..self.segments.len()).all(|at| self.start_of(at) < self.segments[at].0)
    }

    /// Appends `len` bytes at `address`, joining them to the last segment if it can. `len` must not be 0.
    pub(crate) fn push(&mut self, address: u64, len: u64, keys: &[u64]) {
        let (count, total) = (self.segments.len(), self.len());
        let last_len = total - self.start_of(count.saturating_sub(1));
        let has_row = count > 0 && self.keys.ends_with(keys);
        match self.segments.last_mut() {
            Some((end, last, _)) if has_row && *last + last_len == address => *end += len,
            Some(&mut (.., row)) if has_row => self.segments.push((total + len, address, row)),
            _ => {
                self.segments.push((total + len, address, (self.keys.len() / self.nics) as u32));
                self.keys.extend_from_slice(keys);
                self.has_long_keys |= keys.iter().any(|&key| key > u32::MAX.into());
            }
        }
    }

    /// Appends `len` bytes at `offset` in `other`, which must hold them. False once this map would no
    /// longer fit in a control message.
    pub(crate) fn extend(&mut self, other: &Self, mut offset: u64, len: u64) -> bool {
        let stop = offset + len;
        let mut at = other.segments.partition_point(|&(end, ..)| end <= offset);
        while offset < stop {
            let (end, address, row) = other.segments[at];
            let keys = &other.keys[row as usize * other.nics..][..other.nics];
            self.push(address + (offset - other.start_of(at)), end.min(stop) - offset, keys);
            (offset, at) = (end, at + 1);
        }
        (self.reach, self.gpu) = (self.reach.and(other.reach), other.gpu);
        // MessagePack takes at most 22 bytes for a segment, and 5 or 9 for a key.
        let key_bytes = if self.has_long_keys { 9 } else { 5 };
        self.segments.len() * 22 + self.keys.len() * key_bytes <= limits::CONTROL_BYTES - 1024
    }

    #[inline]
    pub(crate) fn segment(&self, offset: u64, nic: usize) -> Option<Segment> {
        let at = self.segments.partition_point(|&(end, ..)| end <= offset);
        let &(end, address, row) = self.segments.get(at)?;
        Some(Segment {
            start: self.start_of(at),
            end,
            address,
            key: self.keys[row as usize * self.nics + nic],
        })
    }
}

impl Segment {
    #[inline]
    pub(crate) fn holds(&self, offset: u64) -> bool {
        (self.start..self.end).contains(&offset)
    }

    /// The segment must hold `offset`. The sum may wrap, since a peer can send any address.
    #[inline]
    pub(crate) fn span_at(&self, offset: u64) -> Span {
        Span { address: self.address.wrapping_add(offset - self.start), key: self.key }
    }
}

#[test]
fn a_map_that_is_accepted_fits_in_a_control_message() {
    // Blocks of one region need little room, however many NICs there are.
    for (key, step, nics, least) in
        [(u32::MAX.into(), 1, 2, 2000), (u64::MAX, 1, 2, 1000), (9, 0, 32, 4096)]
    {
        let (mut source, mut map) = (KeyMap::new(nics), KeyMap::new(nics));
        for at in 0..1 << 13 {
            source.push(u64::MAX / 2 + 2 * at, 1 << 33, &vec![key - step * at; nics]);
        }
        let fitting = (0..).take_while(|at| map.extend(&source, at << 33, 1 << 33)).count();
        assert!(fitting > least, "{fitting}");
        assert!(crate::wire::codec::encode_body(&map).len() < limits::CONTROL_BYTES);
    }
}
