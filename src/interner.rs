//! Numbers the distinct values in a sequence, such as the regions of a batch's blocks.
//!
//! A key mostly repeats the one before it, so that case needs no hashing.

use std::hash::Hash;

#[derive(Clone)]
pub(crate) struct Interner<K, V> {
    values: Vec<V>,
    last: Option<(K, u32)>,
    /// The index of each key before `last`. It is not allocated while there is only one value.
    earlier: foldhash::HashMap<K, u32>,
}

impl<K, V> Default for Interner<K, V> {
    fn default() -> Self {
        Self { values: Vec::new(), last: None, earlier: foldhash::HashMap::default() }
    }
}

impl<K: Copy + Eq + Hash, V> Interner<K, V> {
    #[inline]
    pub(crate) fn index(&mut self, key: K, make: impl FnOnce() -> V) -> u32 {
        match self.last {
            Some((last, index)) if last == key => index,
            _ => self.switch_to(key, make),
        }
    }

    #[inline(never)]
    fn switch_to(&mut self, key: K, make: impl FnOnce() -> V) -> u32 {
        self.earlier.extend(self.last);
        let index = self.earlier.get(&key).copied().unwrap_or_else(|| {
            self.values.push(make());
            self.values.len() as u32 - 1
        });
        self.last = Some((key, index));
        index
    }

    pub(crate) fn values(&self) -> &[V] {
        &self.values
    }

    pub(crate) fn clear(&mut self) {
        self.values.clear();
        self.last = None;
        self.earlier.clear();
    }
}
