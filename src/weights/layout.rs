//! Where a tensor's values lie, and the contiguous runs of bytes that a box of them makes.

use std::ops::Range;

use super::extent::{Dims, IndexBox};
use crate::Result;

/// The value at an index lies at `origin` plus each coordinate times its stride, in bytes.
///
/// The sums wrap. Index 0 may lie far outside a shard, and yet every index within it comes out right.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Layout {
    pub(super) origin: i64,
    pub(super) strides: Dims<i64>,
    pub(super) item: u64,
}

impl Layout {
    /// The values of `extent` from offset 0 with no gaps, and with the last of `axes` changing fastest.
    pub(super) fn packed_along(extent: &IndexBox, item: u64, axes: &[usize]) -> Self {
        let (mut strides, mut stride) = (Dims::from_elem(0, axes.len()), item as i64);
        for &axis in axes.iter().rev() {
            strides[axis] = stride;
            stride = stride.wrapping_mul(extent.shape[axis] as i64);
        }
        let layout = Self { origin: 0, strides, item };
        Self { origin: layout.offset(&extent.start).wrapping_neg(), ..layout }
    }

    /// In C order, which is how values travel and are hashed.
    pub(super) fn packed(extent: &IndexBox, item: u64) -> Self {
        Self::packed_along(extent, item, &(0..extent.shape.len()).collect::<Dims<usize>>())
    }

    pub(super) fn offset(&self, index: &[u64]) -> i64 {
        let steps = index.iter().zip(&self.strides);
        steps.fold(self.origin, |at, (&steps, stride)| {
            at.wrapping_add(stride.wrapping_mul(steps as i64))
        })
    }

    /// The axes from the longest stride to the shortest.
    pub(super) fn axes_in_memory_order(&self) -> Dims<usize> {
        let mut axes: Dims<usize> = (0..self.strides.len()).collect();
        axes.sort_by_key(|&axis| std::cmp::Reverse(self.strides[axis].unsigned_abs()));
        axes
    }

    /// From the first byte of `extent` to its last. It must not be empty.
    pub(super) fn span(&self, extent: &IndexBox) -> Range<i128> {
        let first = i128::from(self.offset(&extent.start));
        let mut span = first..first + i128::from(self.item);
        for (&len, &stride) in extent.shape.iter().zip(&self.strides) {
            let reach = i128::from(len - 1) * i128::from(stride);
            span = span.start + reach.min(0)..span.end + reach.max(0);
        }
        span
    }

    /// The length of each run that `extent` makes here when it is walked in C order.
    pub(super) fn run_bytes(&self, extent: &IndexBox) -> u64 {
        let mut run = self.item;
        for (&len, &stride) in extent.shape.iter().zip(&self.strides).rev() {
            if len != 1 && stride != run as i64 {
                break;
            }
            run *= len;
        }
        run
    }
}

/// Calls `visit` for each run of `extent` that is contiguous in both layouts, with its two offsets and its
/// length. The last of `axes` changes fastest.
pub(super) fn for_each_run(
    extent: &IndexBox,
    axes: &[usize],
    layouts: [&Layout; 2],
    mut visit: impl FnMut([usize; 2], usize) -> Result<()>,
) -> Result<()> {
    let along = |&axis: &usize| (extent.shape[axis], layouts.map(|layout| layout.strides[axis]));
    let mut axes: Dims<_> = axes.iter().map(along).filter(|&(len, _)| len != 1).collect();
    let mut run = layouts[0].item;
    while let Some(&(len, strides)) = axes.last()
        && strides == [run as i64; 2]
    {
        run *= len;
        axes.pop();
    }
    let (count, step) = axes.pop().unwrap_or((1, [0; 2]));
    let first = layouts.map(|layout| layout.offset(&extent.start));
    let moved =
        |at: [i64; 2], by: [i64; 2], times: u64| [0, 1].map(|it| at[it] + by[it] * times as i64);
    for mut line in 0..axes.iter().map(|(len, _)| len).product() {
        let mut at = first;
        for &(len, strides) in axes.iter().rev() {
            (at, line) = (moved(at, strides, line % len), line / len);
        }
        (0..count)
            .try_for_each(|nth| visit(moved(at, step, nth).map(|at| at as usize), run as usize))?;
    }
    Ok(())
}

/// Copies the values of `extent` from one buffer to another.
pub(super) fn rearrange(
    extent: &IndexBox,
    from: (&[u8], &Layout),
    to: (&mut [u8], &Layout),
) -> Result<()> {
    for_each_run(extent, &to.1.axes_in_memory_order(), [from.1, to.1], |[here, there], len| {
        to.0[there..][..len].copy_from_slice(&from.0[here..][..len]);
        Ok(())
    })
}
