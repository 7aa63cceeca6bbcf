//! Deltas: the values of a box that differ from those of the version before.
//!
//! A delta is a list of changes. Each is the number of unchanged values before it, and then the new value.
//! That number is a byte, after as many bytes of 255 as it has multiples of 255.

use super::extent::IndexBox;

const MORE: u8 = u8::MAX;

struct DeltaWriter {
    bytes: Vec<u8>,
    next: usize,
}

impl DeltaWriter {
    fn push(&mut self, index: usize, value: &[u8]) {
        let gap = index - self.next;
        self.bytes.extend(std::iter::repeat_n(MORE, gap / usize::from(MORE)));
        self.bytes.push((gap % usize::from(MORE)) as u8);
        self.bytes.extend_from_slice(value);
        self.next = index + 1;
    }
}

/// Each change's index and value. It ends early at a change that is cut short.
fn changes(mut delta: &[u8], item: usize) -> impl Iterator<Item = (usize, &[u8])> {
    let mut next = 0;
    std::iter::from_fn(move || {
        let multiples = delta.iter().position(|&byte| byte != MORE)?;
        let index = next + multiples * usize::from(MORE) + usize::from(delta[multiples]);
        let value;
        (value, delta) = delta[multiples + 1..].split_at_checked(item)?;
        next = index + 1;
        Some((index, value))
    })
}

/// `None` if so much has changed that a delta would save less than half.
pub(super) fn encode(old: &[u8], new: &[u8], item: usize) -> Option<Box<[u8]>> {
    /// Most blocks of this length are unchanged, and each type's size divides it.
    const BLOCK: usize = 16;
    let mut delta = DeltaWriter { bytes: Vec::new(), next: 0 };
    let ((old_blocks, old_rest), (new_blocks, new_rest)) =
        (old.as_chunks::<BLOCK>(), new.as_chunks::<BLOCK>());
    let blocks = old_blocks.iter().zip(new_blocks).enumerate().filter(|(_, (old, new))| old != new);
    let blocks = blocks.map(|(block, (old, new))| (block, old.as_slice(), new.as_slice()));
    for (block, old_block, new_block) in blocks.chain([(new_blocks.len(), old_rest, new_rest)]) {
        let values = old_block.chunks_exact(item).zip(new_block.chunks_exact(item));
        for (index, (old, new)) in (block * BLOCK / item..).zip(values) {
            // For so few bytes, a loop is faster than a call to `memcmp`.
            if old.iter().zip(new).any(|(old, new)| old != new) {
                delta.push(index, new);
            }
        }
        if delta.bytes.len() > new.len() / 2 {
            return None;
        }
    }
    Some(delta.bytes.into())
}

/// The delta for `part`, from the one for the `piece` that holds it.
pub(super) fn narrow(delta: &[u8], item: usize, piece: &IndexBox, part: &IndexBox) -> Vec<u8> {
    let within_part = |mut index: u64| {
        let (mut place, mut step) = (0, 1);
        for axis in (0..piece.shape.len()).rev() {
            let along =
                (piece.start[axis] + index % piece.shape[axis]).checked_sub(part.start[axis]);
            place += step * along.filter(|&along| along < part.shape[axis])?;
            (index, step) = (index / piece.shape[axis], step * part.shape[axis]);
        }
        Some(place as usize)
    };
    let mut narrowed = DeltaWriter { bytes: Vec::new(), next: 0 };
    for (index, value) in changes(delta, item) {
        within_part(index as u64).inspect(|&index| narrowed.push(index, value));
    }
    narrowed.bytes
}

/// A wrong delta gives wrong values, and so the caller checks them afterwards.
pub(super) fn apply(delta: &[u8], item: usize, values: &mut [u8]) {
    for (index, value) in changes(delta, item) {
        let Some(place) = values.get_mut(index * item..(index + 1) * item) else { return };
        place.copy_from_slice(value);
    }
}
