//! A transfer's blocks, in storage that its engine recycles.
//!
//! malloc returns lists of megabytes to the kernel. Faulting each new one in again cost more than
//! filling it, and it comes before the transfer can start.

use std::ops::Deref;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::limits;
use crate::wire::slicing::Block;

/// Shorter lists are left to malloc.
const RECYCLED_BLOCKS: usize = 2048;

#[derive(Default)]
pub(super) struct SpareLists(Mutex<Vec<Vec<Block>>>);

#[derive(Clone, Default)]
pub(super) struct BlockList {
    blocks: Vec<Block>,
    expected: usize,
    home: Option<Arc<SpareLists>>,
}

impl BlockList {
    pub(super) fn expecting(blocks: usize) -> Self {
        Self { blocks: Vec::new(), expected: blocks, home: None }
    }

    #[inline]
    pub(super) fn push(&mut self, block: Block, spare: &Arc<SpareLists>) {
        if self.blocks.len() == self.blocks.capacity() {
            self.grow(spare);
        }
        self.blocks.push(block);
    }

    #[cold]
    fn grow(&mut self, spare: &Arc<SpareLists>) {
        let wanted = self.expected.max(2 * self.blocks.len()).max(1);
        if wanted >= RECYCLED_BLOCKS && self.home.is_none() {
            self.home = Some(Arc::clone(spare));
            let recycled = spare.0.lock().pop();
            if let Some(mut recycled) = recycled {
                recycled.extend_from_slice(&self.blocks);
                self.blocks = recycled;
            }
        }
        self.blocks.reserve_exact(wanted - self.blocks.len());
    }
}

impl Deref for BlockList {
    type Target = [Block];

    fn deref(&self) -> &[Block] {
        &self.blocks
    }
}

impl Drop for BlockList {
    fn drop(&mut self) {
        let Some(home) = &self.home else { return };
        let mut spare = home.0.lock();
        let kept: usize = spare.iter().chain([&self.blocks]).map(Vec::capacity).sum();
        if kept * size_of::<Block>() <= limits::SPARE_LIST_BYTES {
            self.blocks.clear();
            spare.push(std::mem::take(&mut self.blocks));
        }
    }
}
