//! Compares the caller's tensors with the manifests, and decides which source gives which slice.

use std::cmp::Reverse;
use std::ops::Range;

use super::source::OpenSource;
use crate::weights::limits;
use crate::weights::manifest::Entry;
use crate::weights::selection::{Pick, Selection};
use crate::weights::shared::address_ranges;
use crate::weights::storage::{Medium, Storage};
use crate::weights::tensor::{Tensor, find_ties};
use crate::{Error, ErrorKind, Result};

/// The caller's tensors, checked.
pub(super) struct Destinations {
    tensors: Vec<(String, Tensor)>,
    pub(super) addresses: Vec<Range<u64>>,
    /// For each, the first that it is tied to.
    ties: Vec<usize>,
}

/// What one source is to give. Each list has an item for each pick.
#[derive(Default)]
pub(super) struct Assignment<'a> {
    picks: Vec<Pick>,
    entries: Vec<&'a Entry>,
    pub(super) storages: Vec<Storage>,
}

impl Assignment<'_> {
    pub(super) fn selection(&self) -> Result<Selection> {
        Selection::new(self.picks.clone(), limits::PIECES, |index, _| Some(self.entries[index]))
    }

    pub(super) fn names(&self) -> Vec<String> {
        self.entries.iter().map(|entry| entry.name.clone()).collect()
    }
}

pub(super) struct Matched<'a> {
    /// For each source.
    pub(super) to_fetch: Vec<Assignment<'a>>,
    /// For each source, the picks of tensors that are tied here but not there.
    pub(super) to_compare: Vec<Assignment<'a>>,
    /// The two of those that must have the same values, each as a source and the index of its pick.
    pub(super) pairs: Vec<[(usize, usize); 2]>,
}

fn refuse(kind: ErrorKind, name: &str, why: impl std::fmt::Display) -> Error {
    Error::new(kind, format!("tensor {name:?}: {why}"))
}

pub(super) fn tied_only_here(name: &str, first: &str) -> Error {
    refuse(
        ErrorKind::InvalidInput,
        name,
        format_args!(
            "it is the same tensor as {first:?} here, but differs from that at the source"
        ),
    )
}

impl Destinations {
    pub(super) fn new(tensors: Vec<(String, Tensor)>) -> Result<Self> {
        let mut names = foldhash::HashSet::default();
        for (name, tensor) in &tensors {
            tensor.check(name)?;
            if !names.insert(name) {
                return Err(refuse(ErrorKind::InvalidInput, name, "it is given twice"));
            } else if tensor.held.count() > 0 && !tensor.region.is_writable() {
                return Err(refuse(ErrorKind::AccessDenied, name, "it is read-only"));
            } else if tensor.overlaps_itself() {
                return Err(refuse(
                    ErrorKind::InvalidInput,
                    name,
                    "it cannot be written, since its values overlap",
                ));
            }
        }
        let ties = find_ties(&tensors);
        check_apart(
            tensors
                .iter()
                .zip(&ties)
                .enumerate()
                .filter(|(index, (_, first))| index == *first)
                .map(|(_, (it, _))| it),
        )?;
        Ok(Self {
            addresses: address_ranges(tensors.iter().map(|(_, tensor)| tensor)),
            tensors,
            ties,
        })
    }

    /// The first `preferred` sources share the work. The others give only what those lack.
    pub(super) fn match_with<'a>(
        &self,
        sources: &'a [OpenSource],
        preferred: usize,
        takes_subset: bool,
    ) -> Result<Matched<'a>> {
        let mut offers =
            foldhash::HashMap::<&str, smallvec::SmallVec<[(usize, &Entry); 1]>>::default();
        for (index, source) in sources.iter().enumerate() {
            source
                .manifest
                .entries
                .iter()
                .for_each(|entry| offers.entry(&entry.name).or_default().push((index, entry)));
        }
        let empty = || sources.iter().map(|_| Assignment::default()).collect();
        let mut matched = Matched { to_fetch: empty(), to_compare: empty(), pairs: Vec::new() };
        // Of tied tensors, the first that a source has is fetched. A checkpoint often has only one of them.
        let mut fetched = vec![None; self.tensors.len()];
        for (index, (name, _)) in self.tensors.iter().enumerate().rev() {
            if offers.contains_key(name.as_str()) {
                fetched[self.ties[index]] = Some(index);
            }
        }
        let mut used = 0;
        for (index, (name, tensor)) in self.tensors.iter().enumerate() {
            let missing = || refuse(ErrorKind::NotFound, name, "the source has no such tensor");
            let first = fetched[self.ties[index]].ok_or_else(missing)?;
            let Some(mut offered) = offers.get(name.as_str()).cloned() else { continue };
            used += 1;
            offered.iter().try_for_each(|(_, entry)| check_type(entry, tensor))?;
            check_agreement(&offered)?;
            // Sources that have the same slices take turns.
            let turns = offered.iter().filter(|(source, _)| *source < preferred).count();
            offered[..turns].rotate_left(first % turns.max(1));
            for (source, entry, pick) in cover(name, tensor, &offered)? {
                let assign = |assignment: &mut Assignment<'a>, entry: &'a Entry, pick| {
                    assignment.picks.push(pick);
                    assignment.entries.push(entry);
                    assignment.storages.push(Storage {
                        medium: Medium::Memory(tensor.region.clone()),
                        layout: entry.layout_in(tensor),
                    });
                    assignment.picks.len() - 1
                };
                if first == index {
                    assign(&mut matched.to_fetch[source], entry, pick);
                    continue;
                }
                // Another stage of a pipeline may be the one that has the first name.
                let first_name = self.tensors[first].0.as_str();
                let twins = offers[first_name]
                    .iter()
                    .filter(|(_, twin)| (&twin.held, &twin.order) == (&entry.held, &entry.order));
                let &(other, twin) = twins
                    .min_by_key(|(its, _)| *its != source)
                    .ok_or_else(|| tied_only_here(name, first_name))?;
                if (other, twin.id) != (source, entry.id) {
                    let theirs = assign(
                        &mut matched.to_compare[other],
                        twin,
                        Pick { id: twin.id, ..pick.clone() },
                    );
                    matched.pairs.push([
                        (other, theirs),
                        (source, assign(&mut matched.to_compare[source], entry, pick)),
                    ]);
                }
            }
        }
        if !takes_subset && offers.len() > used {
            self.tensors.iter().for_each(|(name, _)| _ = offers.remove(name.as_str()));
            let why = "the source has it, but the destination does not; to allow that, use strict=False, or `subset` in Rust";
            return Err(refuse(ErrorKind::InvalidInput, offers.keys().min().unwrap_or(&""), why));
        }
        Ok(matched)
    }
}

/// Tensors with gaps may interleave without overlapping. So of those, only the first and the last byte count.
fn check_apart<'a>(tensors: impl Iterator<Item = &'a (String, Tensor)>) -> Result<()> {
    let mut ranges = Vec::new();
    for (name, tensor) in tensors.filter(|(_, tensor)| tensor.held.count() > 0) {
        let Range { start, end } = tensor.addresses();
        match tensor.is_dense() {
            true => ranges.push((start, end, name)),
            false => ranges.extend([(start, start + 1, name), (end - 1, end, name)]),
        }
    }
    ranges.sort_unstable_by_key(|&(start, end, _)| (start, Reverse(end)));
    match ranges.windows(2).find(|pair| pair[1].0 < pair[0].1) {
        Some([(.., first), (.., second)]) => {
            Err(refuse(ErrorKind::InvalidInput, second, format_args!("it overlaps {first:?}")))
        }
        _ => Ok(()),
    }
}

/// Sources that hold the same shard must have the same values, or taking from both would give a mixture.
fn check_agreement(offered: &[(usize, &Entry)]) -> Result<()> {
    let mut digests = foldhash::HashMap::default();
    for (_, entry) in
        offered.iter().filter(|(_, entry)| offered.len() > 1 && entry.digest.is_some())
    {
        if *digests.entry((&entry.held, &entry.order)).or_insert(entry.digest) != entry.digest {
            return Err(refuse(
                ErrorKind::InvalidInput,
                &entry.name,
                "two sources have different values for it in one version",
            ));
        }
    }
    Ok(())
}

fn check_type(entry: &Entry, tensor: &Tensor) -> Result<()> {
    let why = if entry.dtype != tensor.dtype {
        format!("its type is {} at the source, but {} here", entry.dtype, tensor.dtype)
    } else if entry.whole != tensor.whole {
        format!("its shape is {:?} at the source, but {:?} here", entry.whole, tensor.whole)
    } else {
        return Ok(());
    };
    Err(refuse(ErrorKind::InvalidInput, &entry.name, why))
}

/// Picks that together are the tensor's shard. Each source gives what those before it have not.
fn cover<'a>(
    name: &str,
    tensor: &Tensor,
    offered: &[(usize, &'a Entry)],
) -> Result<Vec<(usize, &'a Entry, Pick)>> {
    let (mut picks, mut lacking) =
        (Vec::new(), Vec::from_iter((tensor.held.count() > 0).then(|| tensor.held.clone())));
    for &(source, entry) in offered {
        for wanted in std::mem::take(&mut lacking) {
            let found = wanted.intersection(&entry.held);
            if found.count() == 0 {
                lacking.push(wanted);
            } else {
                picks.push((source, entry, Pick { id: entry.id, extent: entry.stored(&found) }));
                lacking.extend(wanted.without(&found));
            }
        }
    }
    lacking.first().map_or(Ok(picks), |lacking| {
        Err(refuse(ErrorKind::NotFound, name, format_args!("no source has its slice {lacking}")))
    })
}
