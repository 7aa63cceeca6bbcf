//! Cuts a list of blocks into slices, without copying the list.

/// One contiguous copy. `region` and `grant` index the tables of its transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Block {
    pub(crate) region: u32,
    pub(crate) grant: u32,
    pub(crate) local: u64,
    pub(crate) remote: u64,
    /// Never 0.
    pub(crate) len: u64,
}

/// A stretch of the blocks' bytes, laid end to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Cut {
    block: usize,
    /// No block from here on is part of it.
    end: usize,
    skip: u64,
    bytes: u64,
}

impl Cut {
    /// `bytes` bytes, from `skip` bytes into `block`. The blocks must hold that many.
    pub(crate) fn new(block: usize, skip: u64, bytes: u64) -> Self {
        Self { block, end: usize::MAX, skip, bytes }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Takes the longest front part that keeps to both limits.
    pub(crate) fn split_front(
        &mut self,
        blocks: &[Block],
        max_bytes: u64,
        max_blocks: usize,
    ) -> Cut {
        let mut front = Cut { bytes: 0, ..*self };
        let wanted = self.bytes.min(max_bytes);
        for block in blocks[self.block..].iter().take(max_blocks) {
            let (rest, room) = (block.len - self.skip, wanted - front.bytes);
            if rest > room {
                self.skip += room;
                front.bytes = wanted;
                break;
            }
            front.bytes += rest;
            (self.block, self.skip) = (self.block + 1, 0);
        }
        self.bytes -= front.bytes;
        front.end = self.block + usize::from(self.skip > 0);
        front
    }

    /// The blocks of this stretch, the first and the last trimmed to it.
    pub(crate) fn pieces(self, blocks: &[Block]) -> impl Iterator<Item = Block> {
        let (mut skip, mut left) = (self.skip, self.bytes);
        blocks[self.block..self.end.min(blocks.len())].iter().map_while(move |block| {
            let len = (block.len - skip).min(left);
            let piece =
                Block { local: block.local + skip, remote: block.remote + skip, len, ..*block };
            (skip, left) = (0, left - len);
            (len > 0).then_some(piece)
        })
    }
}
