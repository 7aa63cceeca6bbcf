//! The list of a transfer's block offsets, in storage that its engine recycles.
//!
//! malloc returns lists of megabytes to the kernel. Faulting each new list in again cost more than
//! filling it, and delays the start of the transfer. So large lists go back to `SpareLists`, which all
//! threads share.

use std::ops::Deref;
use std::sync::Arc;

use rustix_futex_sync::Mutex;

use crate::limits;
use crate::wire::Place;

/// Shorter lists are left to malloc.
const RECYCLED_BLOCKS: usize = 2048;

#[derive(Default)]
pub(super) struct SpareLists(Mutex<Vec<Vec<Place>>>);

#[derive(Clone, Default)]
pub(super) struct Places {
    places: Vec<Place>,
    expected: usize,
    home: Option<Arc<SpareLists>>,
}

impl Places {
    pub(super) fn expect(&mut self, blocks: usize) {
        self.expected = self.expected.max(blocks);
    }

    #[inline]
    pub(super) fn push(&mut self, place: Place, spare: &Arc<SpareLists>) {
        if self.places.len() == self.places.capacity() {
            self.grow(spare);
        }
        self.places.push(place);
    }

    #[cold]
    fn grow(&mut self, spare: &Arc<SpareLists>) {
        let wanted = self.expected.max(2 * self.places.len()).max(1);
        if wanted >= RECYCLED_BLOCKS && self.home.is_none() {
            self.home = Some(Arc::clone(spare));
            let recycled = spare.0.lock().pop();
            if let Some(mut recycled) = recycled {
                recycled.extend_from_slice(&self.places);
                self.places = recycled;
            }
        }
        self.places.reserve_exact(wanted - self.places.len());
    }
}

impl Deref for Places {
    type Target = [Place];

    fn deref(&self) -> &[Place] {
        &self.places
    }
}

impl Drop for Places {
    fn drop(&mut self) {
        // A clone inherits `home` but not the capacity, so it may be too small to keep.
        let worth_keeping = self.places.capacity() >= RECYCLED_BLOCKS;
        let Some(home) = self.home.as_ref().filter(|_| worth_keeping) else { return };
        let mut spare = home.0.lock();
        let kept: usize = spare.iter().chain([&self.places]).map(Vec::capacity).sum();
        if kept * size_of::<Place>() <= limits::SPARE_LIST_BYTES {
            self.places.clear();
            spare.push(std::mem::take(&mut self.places));
        }
    }
}
