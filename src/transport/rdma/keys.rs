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
    /// For each segment: its end as an offset in the range, and its address.
    segments: Vec<(u64, u64)>,
    /// The keys of the first segment on every NIC, then those of the second, and so on.
    keys: Vec<u64>,
    /// Whether any key is longer than 32 bits, and so takes more room in a message.
    #[serde(skip)]
    has_long_keys: bool,
    /// A bit for each NIC that is far from the memory.
    pub(crate) far: u16,
    /// The GPU that the memory is on. It matters only for writes, whose memory is all in one place.
    pub(crate) gpu: Option<u32>,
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
        self.segments.last().map_or(0, |&(end, _)| end)
    }

    fn start_of(&self, segment: usize) -> u64 {
        segment.checked_sub(1).map_or(0, |before| self.segments[before].0)
    }

    /// Whether a map from a peer with `nics` NICs is consistent, so that searching it cannot panic.
    pub(crate) fn is_sound(&self, nics: usize) -> bool {
        self.nics == nics
            && self.keys.len() == self.segments.len() * nics
            && (0..self.segments.len()).all(|at| self.start_of(at) < self.segments[at].0)
    }

    /// Appends `len` bytes at `address`, joining them to the last segment if it can. `len` must not be 0.
    pub(crate) fn push(&mut self, address: u64, len: u64, keys: &[u64]) {
        let (count, total) = (self.segments.len(), self.len());
        let last_len = total - self.start_of(count.saturating_sub(1));
        match self.segments.last_mut() {
            Some((end, last)) if *last + last_len == address && self.keys.ends_with(keys) => {
                *end += len
            }
            _ => {
                self.segments.push((total + len, address));
                self.keys.extend_from_slice(keys);
                self.has_long_keys |= keys.iter().any(|&key| key > u32::MAX.into());
            }
        }
    }

    /// Appends `len` bytes at `offset` in `other`, which must hold them. False once this map would no
    /// longer fit in a control message.
    pub(crate) fn extend(&mut self, other: &Self, mut offset: u64, len: u64) -> bool {
        let stop = offset + len;
        let mut at = other.segments.partition_point(|&(end, _)| end <= offset);
        while offset < stop {
            let (end, address) = other.segments[at];
            let keys = &other.keys[at * other.nics..][..other.nics];
            self.push(address + (offset - other.start_of(at)), end.min(stop) - offset, keys);
            (offset, at) = (end, at + 1);
        }
        (self.far, self.gpu) = (self.far | other.far, other.gpu);
        // MessagePack takes at most 19 bytes for a segment, and 5 or 9 for a key.
        let key_bytes = if self.has_long_keys { 9 } else { 5 };
        self.segments.len() * 19 + self.keys.len() * key_bytes <= limits::CONTROL_BYTES - 1024
    }

    #[inline]
    pub(crate) fn segment(&self, offset: u64, nic: usize) -> Option<Segment> {
        let at = self.segments.partition_point(|&(end, _)| end <= offset);
        let &(end, address) = self.segments.get(at)?;
        Some(Segment {
            start: self.start_of(at),
            end,
            address,
            key: self.keys[at * self.nics + nic],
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
    for (key, least) in [(u32::MAX.into(), 2000), (u64::MAX, 1000)] {
        let (mut source, mut map) = (KeyMap::new(2), KeyMap::new(2));
        (0..1 << 16).for_each(|at| source.push(u64::MAX / 2 + 2 * at, 1 << 33, &[key; 2]));
        let fitting = (0..).take_while(|at| map.extend(&source, at << 33, 1 << 33)).count();
        assert!(fitting > least, "{fitting}");
        assert!(crate::wire::codec::encode_body(&map).len() < limits::CONTROL_BYTES);
    }
}
