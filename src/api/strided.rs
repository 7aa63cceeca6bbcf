//! `Stride`, which lets a batch describe evenly spaced blocks without listing them.

use super::batch::Batch;
use super::region::Region;
use crate::limits;
use crate::wire::Descriptor;

/// One axis of evenly spaced blocks, for [`Batch::push_strided`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stride {
    /// The number of steps along this axis.
    pub count: u64,
    /// The bytes from one step to the next in the local region.
    pub local: u64,
    /// The bytes from one step to the next in the peer's grant.
    pub remote: u64,
}

impl Batch {
    /// Like [`push`](Self::push), with the block repeated along each of `axes`.
    ///
    /// ```
    /// # use towline::*;
    /// # fn fetch(peer: &Connection, shard: &Region, matrix: &Descriptor) -> Transfer {
    /// // The second quarter of the columns, from a matrix with 4,096 rows of 8 KiB.
    /// let mut batch = Batch::new();
    /// let rows = Stride { count: 4096, local: 2048, remote: 8192 };
    /// batch.push_strided(shard, 0, matrix, 2048, 2048, &[rows]);
    /// peer.read(batch)
    /// # }
    /// ```
    pub fn push_strided(
        &mut self,
        local: &Region,
        local_offset: u64,
        remote: &Descriptor,
        remote_offset: u64,
        len: u64,
        axes: &[Stride],
    ) {
        let blocks = axes.iter().fold(1, |blocks: u64, axis| blocks.saturating_mul(axis.count));
        if blocks.saturating_add(self.plan.pushed() as u64) > limits::BATCH_BLOCKS as u64 {
            return self.plan.too_large();
        }
        self.plan.expect(blocks as usize);
        // With the blocks bounded, at most 24 axes are left.
        let axes: Vec<_> = axes.iter().filter(|axis| axis.count > 1).collect();
        for mut block in 0..blocks {
            let (mut here, mut there) = (local_offset, remote_offset);
            for axis in axes.iter().rev() {
                let step = block % axis.count;
                // An offset that saturates is out of bounds, which `push` reports.
                here = here.saturating_add(step.saturating_mul(axis.local));
                there = there.saturating_add(step.saturating_mul(axis.remote));
                block /= axis.count;
            }
            self.push(local, here, remote, there, len);
        }
    }
}
