//! A set of address ranges, which may overlap, in which to find those that hold or overlap a block.

use std::collections::BTreeMap;

pub(crate) struct Ranges<T> {
    /// By size class, and then by start and length. Within a class lengths differ at most twofold,
    /// so a search looks back only that far, however the ranges nest.
    classes: BTreeMap<u32, BTreeMap<(u64, u64), T>>,
}

impl<T> Default for Ranges<T> {
    fn default() -> Self {
        Self { classes: BTreeMap::new() }
    }
}

fn class_of(len: u64) -> u32 {
    len.max(1).ilog2()
}

impl<T> Ranges<T> {
    pub(crate) fn insert(&mut self, start: u64, len: u64, value: T) {
        self.classes.entry(class_of(len)).or_default().insert((start, len), value);
    }

    pub(crate) fn remove(&mut self, start: u64, len: u64) -> Option<T> {
        let class = self.classes.get_mut(&class_of(len))?;
        let removed = class.remove(&(start, len));
        if class.is_empty() {
            self.classes.remove(&class_of(len));
        }
        removed
    }

    /// The ranges that start at or before `last_start`, and end at or after `first_end`. Large ones come
    /// first.
    fn reaching(&self, last_start: u64, first_end: u64) -> impl Iterator<Item = (&(u64, u64), &T)> {
        self.classes.iter().rev().flat_map(move |(&class, ranges)| {
            let longest = u64::MAX >> (63 - class);
            let before = ranges.range(..=(last_start, u64::MAX)).rev();
            before
                .take_while(move |((start, _), _)| start.saturating_add(longest) >= first_end)
                .filter(move |((start, len), _)| start.saturating_add(*len) >= first_end)
        })
    }

    pub(crate) fn holding(&self, address: u64, len: u64) -> impl Iterator<Item = &T> {
        let holding = address.checked_add(len).map(|end| self.reaching(address, end));
        holding.into_iter().flatten().map(|(_, value)| value)
    }

    /// Cuts a block where it passes from one range into the next, and gives each piece's range, offset there and
    /// length. The error is the first address that no range holds.
    pub(crate) fn pieces(
        &self,
        mut address: u64,
        mut len: u64,
    ) -> Result<Vec<(&T, u64, u64)>, u64> {
        let mut pieces = Vec::new();
        while len > 0 {
            let holding = self.reaching(address, address.checked_add(1).ok_or(address)?);
            let farthest = holding.max_by_key(|((start, size), _)| start.saturating_add(*size));
            let (&(start, size), value) = farthest.ok_or(address)?;
            let part = len.min(start.saturating_add(size) - address);
            pieces.push((value, address - start, part));
            (address, len) = (address + part, len - part);
        }
        Ok(pieces)
    }

    /// The ranges that share a byte with the block. `len` must not be 0.
    pub(crate) fn overlapping(&self, address: u64, len: u64) -> impl Iterator<Item = &T> {
        self.reaching(address.saturating_add(len - 1), address.saturating_add(1))
            .map(|(_, value)| value)
    }

    pub(crate) fn starting_at(&self, start: u64) -> Option<&T> {
        let mut found =
            self.classes.values().flat_map(|class| class.range((start, 0)..=(start, u64::MAX)));
        found.next().map(|(_, value)| value)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn searches_agree_with_a_plain_list() {
        let mut random = fastrand::Rng::with_seed(1);
        for base in [0, u64::MAX - 600] {
            let (mut ranges, mut plain) = (Ranges::default(), BTreeSet::new());
            for _ in 0..3000 {
                let scale = 2 << random.u32(..8);
                let (start, len) = (base + random.u64(..300), random.u64(1..scale));
                let those = |wanted: &dyn Fn(u64, u64) -> bool| -> BTreeSet<_> {
                    plain.iter().filter(|&&(from, size)| wanted(from, from + size)).collect()
                };
                assert_eq!(
                    ranges.holding(start, len).collect::<BTreeSet<_>>(),
                    those(&|from, to| from <= start && start + len <= to)
                );
                assert_eq!(
                    ranges.overlapping(start, len).collect::<BTreeSet<_>>(),
                    those(&|from, to| from < start + len && start < to)
                );
                assert_eq!(
                    ranges.starting_at(start).is_some(),
                    !those(&|from, _| from == start).is_empty()
                );
                let gap = (start..start + len)
                    .find(|&at| those(&|from, to| (from..to).contains(&at)).is_empty());
                let lengths = ranges
                    .pieces(start, len)
                    .map(|all| all.iter().map(|piece| piece.2).sum::<u64>());
                assert_eq!(lengths, gap.map_or(Ok(len), Err));
                ranges.insert(start, len, (start, len));
                plain.insert((start, len));
                if plain.len() > 40 {
                    let gone = *random.choice(&plain).unwrap();
                    assert_eq!(ranges.remove(gone.0, gone.1), plain.take(&gone));
                }
            }
            assert!(ranges.holding(u64::MAX, 2).next().is_none());
        }
    }
}
