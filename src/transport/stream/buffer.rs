//! The buffer for a lane's headers, tables and small blocks, on their way in or out.
//!
//! A busy lane has a large buffer. An idle one gives that to its thread's spare list, for other lanes to
//! use.

use std::cell::RefCell;

use crate::wire::frame::ALIGNMENT;

/// The size of a busy lane's buffer, which holds any header and table. Half this size needs more system
/// calls, and twice this size does not stay in the cache.
pub(super) const LARGE: usize = 512 << 10;
/// The size of the buffer that an idle lane keeps.
pub(super) const SMALL: usize = 4 << 10;

const MOST_SPARE: usize = 8;

thread_local! {
    /// A thread's large buffers that no lane is using. They are likely to be in its cache.
    static SPARE: RefCell<Vec<Vec<u8>>> = RefCell::default();
}

/// `None` on a caller's thread that is exiting.
fn with_spares<T>(change: impl FnOnce(&mut Vec<Vec<u8>>) -> T) -> Option<T> {
    SPARE.try_with(|spare| change(&mut spare.borrow_mut())).ok()
}

#[derive(Default)]
pub(crate) struct Buffer {
    pub(crate) bytes: Vec<u8>,
    /// How many of `bytes` are used up.
    start: usize,
}

impl Buffer {
    pub(crate) fn filled(&self) -> &[u8] {
        &self.bytes[self.start..]
    }

    pub(super) fn filled_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[self.start..]
    }

    pub(super) fn len(&self) -> usize {
        self.bytes.len() - self.start
    }

    pub(crate) fn consume(&mut self, len: usize) {
        self.start += len;
        if self.len() == 0 {
            self.rewind();
        }
    }

    /// Moves the filled bytes to the first aligned address in the buffer.
    fn rewind(&mut self) {
        let (len, aligned) = (self.len(), self.bytes.as_ptr().addr().wrapping_neg() % ALIGNMENT);
        self.bytes.resize(self.bytes.len().max(aligned + len), 0);
        self.bytes.copy_within(self.start..self.start + len, aligned);
        self.bytes.truncate(aligned + len);
        self.start = aligned;
    }

    /// Makes room for `total` bytes, counting those that are there already. Gives how many more fit in
    /// that.
    pub(super) fn make_room(&mut self, total: usize) -> usize {
        if self.bytes.capacity() < total + ALIGNMENT {
            let spare = (total > SMALL).then(|| with_spares(Vec::pop).flatten());
            let mut larger = spare.flatten().unwrap_or_default();
            larger.reserve_exact(if total > SMALL { total.max(LARGE) } else { SMALL } + ALIGNMENT);
            larger.extend_from_slice(self.filled());
            (self.bytes, self.start) = (larger, 0);
            self.rewind();
        } else if self.start >= ALIGNMENT {
            self.rewind();
        }
        total.saturating_sub(self.len())
    }

    /// Hands a large buffer back if it is empty, so that idle peers cost little.
    pub(super) fn shrink(&mut self) {
        if self.len() == 0 && self.bytes.capacity() > 2 * SMALL {
            let mut bytes = std::mem::take(self).bytes;
            bytes.clear();
            with_spares(|spare| {
                if spare.len() < MOST_SPARE && (LARGE..=2 * LARGE).contains(&bytes.capacity()) {
                    spare.push(bytes);
                }
            });
        }
    }
}
