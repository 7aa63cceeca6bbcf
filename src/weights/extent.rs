//! Boxes of indices, and how a tensor is cut into pieces.

use std::fmt;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::limits::PIECE_BYTES;

/// A number for each axis.
pub(super) type Dims<T = u64> = SmallVec<[T; 4]>;

/// A range of indices along each axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct IndexBox {
    pub(super) start: Dims,
    pub(super) shape: Dims,
}

impl IndexBox {
    pub(super) fn whole(shape: &[u64]) -> Self {
        Self { start: Dims::from_elem(0, shape.len()), shape: shape.into() }
    }

    pub(super) fn count(&self) -> u64 {
        self.shape.iter().fold(1, |count, &len| count.saturating_mul(len))
    }

    pub(super) fn end(&self, axis: usize) -> u64 {
        self.start[axis] + self.shape[axis]
    }

    /// Whether it lies within a tensor of this shape. The other methods need that to hold.
    pub(super) fn fits(&self, shape: &[u64]) -> bool {
        let fits =
            |axis: usize| crate::memory::fits(self.start[axis], self.shape[axis], shape[axis]);
        self.start.len() == shape.len()
            && self.shape.len() == shape.len()
            && (0..shape.len()).all(fits)
    }

    /// Its count is 0 if the two do not meet.
    pub(super) fn intersection(&self, other: &Self) -> Self {
        let along = |axis: usize| {
            let start = self.start[axis].max(other.start[axis]);
            (start, self.end(axis).min(other.end(axis)).saturating_sub(start))
        };
        let (start, shape) = (0..self.shape.len()).map(along).unzip();
        Self { start, shape }
    }

    /// Boxes that cover what is left once `inner`, which lies within this, is taken out.
    pub(super) fn without(mut self, inner: &Self) -> Vec<Self> {
        let mut left = Vec::new();
        for axis in 0..self.shape.len() {
            let sides = [(self.start[axis], inner.start[axis]), (inner.end(axis), self.end(axis))];
            for (start, end) in sides.into_iter().filter(|(start, end)| start < end) {
                let mut side = self.clone();
                (side.start[axis], side.shape[axis]) = (start, end - start);
                left.push(side);
            }
            (self.start[axis], self.shape[axis]) = (inner.start[axis], inner.shape[axis]);
        }
        left
    }
}

/// As a slice is written in Python.
impl fmt::Display for IndexBox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let along = |axis: usize| format!("{}:{}", self.start[axis], self.end(axis));
        write!(f, "[{}]", (0..self.shape.len()).map(along).collect::<Vec<_>>().join(", "))
    }
}

/// Cuts a tensor into *pieces*. Each is a box, and is also contiguous if the tensor is.
///
/// A piece has one index on each axis before `axis`, up to `rows` indices on that one, and all of the rest.
#[derive(Clone)]
pub(super) struct Pieces {
    /// It has at least one axis.
    pub(super) shape: Dims,
    axis: usize,
    rows: u64,
}

impl Pieces {
    pub(super) fn new(shape: Dims, item: u64) -> Self {
        let (mut axis, mut row_bytes) = (shape.len() - 1, item);
        while axis > 0 && row_bytes.saturating_mul(shape[axis]) <= PIECE_BYTES {
            (row_bytes, axis) = (row_bytes * shape[axis], axis - 1);
        }
        Self { rows: PIECE_BYTES / row_bytes.max(1), shape, axis }
    }

    /// The pieces along `axis`, for one index of the axes before it.
    fn in_line(&self) -> u64 {
        self.shape[self.axis].div_ceil(self.rows)
    }

    pub(super) fn count(&self) -> u64 {
        let lines = self.shape[..self.axis].iter();
        let count = lines.fold(self.in_line(), |count, &len| count.saturating_mul(len));
        if self.shape.contains(&0) { 0 } else { count }
    }

    pub(super) fn extent(&self, piece: u32) -> IndexBox {
        let (mut extent, piece) = (IndexBox::whole(&self.shape), u64::from(piece));
        let (mut line, first) = (piece / self.in_line(), piece % self.in_line() * self.rows);
        extent.start[self.axis] = first;
        extent.shape[self.axis] = self.rows.min(self.shape[self.axis] - first);
        for axis in (0..self.axis).rev() {
            (extent.start[axis], extent.shape[axis]) = (line % self.shape[axis], 1);
            line /= self.shape[axis];
        }
        extent
    }

    /// The pieces that meet `wanted`, in order. `wanted` must not be empty.
    pub(super) fn meeting(&self, wanted: &IndexBox) -> impl Iterator<Item = u32> {
        let lines: u64 = wanted.shape[..self.axis].iter().product();
        let along = wanted.start[self.axis] / self.rows..wanted.end(self.axis).div_ceil(self.rows);
        (0..lines).flat_map(move |mut nth| {
            let (mut first, mut step) = (0, self.in_line());
            for axis in (0..self.axis).rev() {
                first += (wanted.start[axis] + nth % wanted.shape[axis]) * step;
                (nth, step) = (nth / wanted.shape[axis], step * self.shape[axis]);
            }
            along.clone().map(move |piece| (first + piece) as u32)
        })
    }
}
