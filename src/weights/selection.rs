//! What one reader wants of one publisher, cut up in a way on which both agree.
//!
//! - A *pick* is a box of one entry.
//! - A *part* is what a pick has of one piece. Each has a checksum.
//! - A *chunk* is some parts in a row, no larger together than a piece. Readers ask for chunks, by number.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::extent::{IndexBox, Pieces};
use super::limits;
use super::manifest::Entry;
use crate::{Error, Result};

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Pick {
    pub(super) id: u32,
    /// In stored indices.
    pub(super) extent: IndexBox,
}

pub(super) struct PiecePart {
    /// The index of its pick.
    pub(super) pick: usize,
    pub(super) id: usize,
    pub(super) piece: u32,
    pub(super) extent: IndexBox,
    pub(super) bytes: u64,
    /// Whether it is less than its piece.
    pub(super) is_cut: bool,
}

#[derive(Clone)]
pub(super) struct Selection {
    /// Each with its entry's pieces, and the size of its values.
    picks: Vec<(Pick, Pieces, u64)>,
    /// The pick and the piece of each part.
    parts: Vec<(u32, u32)>,
    /// Where each chunk ends in `parts`, and its bytes.
    chunks: Vec<(u32, u32)>,
}

impl Selection {
    /// `entry_of` is given each pick's index and the pick.
    pub(super) fn new<'a>(
        picks: Vec<Pick>,
        most_parts: u64,
        entry_of: impl Fn(usize, &Pick) -> Option<&'a Entry>,
    ) -> Result<Self> {
        let mut selection = Self { picks: Vec::new(), parts: Vec::new(), chunks: Vec::new() };
        for (index, pick) in picks.into_iter().enumerate() {
            let found = entry_of(index, &pick).map(|entry| (entry.pieces(), entry.dtype.size()));
            let is_within = |(pieces, _): &(Pieces, u64)| {
                pick.extent.fits(&pieces.shape) && pick.extent.count() > 0
            };
            let (pieces, item) = found
                .filter(is_within)
                .ok_or_else(|| Error::protocol("a slice outside its entry"))?;
            for piece in pieces.meeting(&pick.extent) {
                let bytes = pieces.extent(piece).intersection(&pick.extent).count() * item;
                if selection.parts.len() as u64 == most_parts {
                    return Err(Error::over_limit(format!(
                        "this fetch may have at most {most_parts} parts"
                    )));
                }
                selection.add_part((index as u32, piece), bytes as u32);
            }
            selection.picks.push((pick, pieces, item));
        }
        Ok(selection)
    }

    fn add_part(&mut self, part: (u32, u32), bytes: u32) {
        let has_room = self.chunks.last().is_some_and(|(_, held)| {
            u64::from(held + bytes) <= limits::PIECE_BYTES
                && self.parts_of(self.chunks() - 1).len() < limits::CHUNK_PARTS
        });
        let held = if has_room { self.chunks.pop().map_or(0, |(_, held)| held) } else { 0 };
        self.parts.push(part);
        self.chunks.push((self.parts.len() as u32, held + bytes));
    }

    pub(super) fn picks(&self) -> impl Iterator<Item = &Pick> {
        self.picks.iter().map(|(pick, ..)| pick)
    }

    pub(super) fn parts(&self) -> usize {
        self.parts.len()
    }

    pub(super) fn part(&self, index: usize) -> PiecePart {
        let (pick, piece) = self.parts[index];
        let (Pick { id, extent }, pieces, item) = &self.picks[pick as usize];
        let whole = pieces.extent(piece);
        let extent = whole.intersection(extent);
        let (bytes, is_cut) = (extent.count() * item, extent != whole);
        PiecePart { pick: pick as usize, id: *id as usize, piece, extent, bytes, is_cut }
    }

    pub(super) fn parts_of_pick(&self, pick: usize) -> Range<usize> {
        let before = |pick| self.parts.partition_point(|&(its, _)| (its as usize) < pick);
        before(pick)..before(pick + 1)
    }

    pub(super) fn chunks(&self) -> u32 {
        self.chunks.len() as u32
    }

    pub(super) fn parts_of(&self, chunk: u32) -> Range<usize> {
        let end_of = |chunk: u32| self.chunks[chunk as usize].0 as usize;
        chunk.checked_sub(1).map_or(0, end_of)..end_of(chunk)
    }

    pub(super) fn bytes_of(&self, chunks: impl IntoIterator<Item = u32>) -> u64 {
        chunks.into_iter().map(|chunk| u64::from(self.chunks[chunk as usize].1)).sum()
    }
}
