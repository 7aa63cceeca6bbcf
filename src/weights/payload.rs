//! Lays chunks out as one message. Each end decides for itself which parts it moves in place, and which it
//! stages.

use std::sync::Arc;

use super::buffers::{Borrowed, Buffers};
use super::limits;
use super::selection::Selection;
use super::storage::Storage;
use crate::{Blocks, Error, Result};

/// A selection, and where one end has each pick.
pub(super) struct Placed {
    pub(super) selection: Selection,
    pub(super) storages: Vec<Storage>,
}

pub(super) struct Payload {
    pub(super) blocks: Blocks,
    pub(super) staging: Option<Borrowed>,
    /// The index of each part, and its offset in `staging` if it is staged.
    pub(super) parts: Vec<(usize, Option<u64>)>,
}

impl Placed {
    /// Whether no part is ever staged, and none is made of many short blocks.
    pub(super) fn is_contiguous(&self) -> bool {
        self.selection.picks().zip(&self.storages).all(|(pick, storage)| {
            let run = storage.layout.run_bytes(&pick.extent);
            storage.direct(&pick.extent).is_some()
                && run == pick.extent.count() * storage.layout.item
        })
    }

    pub(super) fn stages_any_of(&self, chunks: &[u32]) -> bool {
        let mut parts = chunks
            .iter()
            .flat_map(|&chunk| self.selection.parts_of(chunk))
            .map(|index| self.selection.part(index));
        parts.any(|part| self.storages[part.pick].direct(&part.extent).is_none())
    }

    pub(super) fn lay_out(&self, chunks: &[u32], buffers: &Arc<Buffers>) -> Result<Payload> {
        let indices = chunks.iter().flat_map(|&chunk| self.selection.parts_of(chunk));
        let parts: Vec<_> = indices.map(|index| (index, self.selection.part(index))).collect();
        let staged = parts
            .iter()
            .filter(|(_, part)| self.storages[part.pick].direct(&part.extent).is_none());
        let staging = match staged.map(|(_, part)| part.bytes).sum() {
            0 => None,
            len if len <= limits::STAGED_CHUNKS as u64 * limits::PIECE_BYTES => {
                Some(buffers.take(len)?)
            }
            _ => return Err(Error::protocol("a request for more than can be staged")),
        };
        let (mut blocks, mut places, mut next) = (Blocks::new(), Vec::new(), 0);
        for (index, part) in parts {
            let storage = &self.storages[part.pick];
            if let Some(region) = storage.direct(&part.extent) {
                storage.push_blocks(region, &part.extent, &mut blocks)?;
                places.push((index, None));
            } else if let Some(staging) = &staging {
                blocks.push(staging, next, part.bytes);
                places.push((index, Some(next)));
                next += part.bytes;
            }
        }
        Ok(Payload { blocks, staging, parts: places })
    }
}
