//! `Tensor`, a caller's description of typed values in a region.

use std::ops::Range;

use super::dtype::DType;
use super::extent::{Dims, IndexBox};
use super::layout::Layout;
use super::limits;
use crate::{Error, ErrorKind, Region, Result};

/// Typed values in a [`Region`]: a whole tensor, or one shard of it.
///
/// Making one never fails. A bad one fails the call that is given it, with an error that has its name.
#[derive(Clone, Debug)]
#[must_use]
pub struct Tensor {
    pub(super) region: Region,
    pub(super) dtype: DType,
    /// The shape of the whole tensor, and the part of it that is here.
    pub(super) whole: Dims,
    pub(super) held: IndexBox,
    /// Its indices count from the start of `held`.
    pub(super) layout: Layout,
}

impl Tensor {
    /// A contiguous tensor in C order, whose first value is at `offset`.
    pub fn new(region: &Region, offset: u64, dtype: DType, shape: &[u64]) -> Self {
        let held = IndexBox::whole(shape);
        let layout = Layout { origin: offset as i64, ..Layout::packed(&held, dtype.size()) };
        Self { region: region.clone(), dtype, whole: shape.into(), held, layout }
    }

    /// Sets the bytes from one value to the next along each axis. They may be negative.
    pub fn strides(mut self, strides: &[i64]) -> Self {
        self.layout.strides = strides.into();
        self
    }

    /// Says that this is the slice that begins at the index `start`, of a larger tensor of shape `whole`.
    pub fn shard(mut self, whole: &[u64], start: &[u64]) -> Self {
        (self.whole, self.held.start) = (whole.into(), start.into());
        self
    }

    /// The region that holds it.
    pub fn region(&self) -> &Region {
        &self.region
    }

    pub(super) fn check(&self, name: &str) -> Result<()> {
        let (Self { whole, held, layout, .. }, room) = (self, self.region.len());
        let (kind, why) = if whole.len() > limits::AXES {
            (ErrorKind::LimitExceeded, format!("it has more than {} axes", limits::AXES))
        } else if !held.fits(whole) {
            let IndexBox { start, shape } = held;
            let why = format!("a shard of shape {shape:?} at {start:?} does not fit in {whole:?}");
            (ErrorKind::OutOfBounds, why)
        } else if layout.strides.len() != whole.len() {
            (
                ErrorKind::InvalidInput,
                format!("it has {} axes and {} strides", whole.len(), layout.strides.len()),
            )
        } else if held.count() > limits::PIECES * limits::PIECE_BYTES {
            (ErrorKind::LimitExceeded, format!("its shape {:?} is too large", held.shape))
        } else if self.span().is_some_and(|span| span.start < 0 || span.end > room.into()) {
            (ErrorKind::OutOfBounds, format!("it does not fit in its region of {room} bytes"))
        } else {
            return Ok(());
        };
        Err(Error::new(kind, format!("tensor {name:?}: {why}")))
    }

    fn span(&self) -> Option<Range<i128>> {
        (self.held.count() > 0).then(|| self.layout.span(&IndexBox::whole(&self.held.shape)))
    }

    /// From its first byte to its last, in this process. It must have passed `check`.
    pub(super) fn addresses(&self) -> Range<u64> {
        let (span, base) = (self.span().unwrap_or_default(), self.region.as_ptr().addr() as u64);
        base + span.start as u64..base + span.end as u64
    }

    /// Whether it uses every byte from its first to its last.
    pub(super) fn is_dense(&self) -> bool {
        let addresses = self.addresses();
        addresses.end - addresses.start == self.held.count() * self.dtype.size()
            && !self.overlaps_itself()
    }

    /// Whether two of its indices may name one value, as in a broadcast view.
    pub(super) fn overlaps_itself(&self) -> bool {
        let mut reach = self.dtype.size();
        let overlaps = |axis: usize| {
            let (len, stride) = (self.held.shape[axis], self.layout.strides[axis].unsigned_abs());
            let inner = reach;
            reach += (len - 1) * stride;
            len > 1 && stride < inner
        };
        self.held.count() > 0 && self.layout.axes_in_memory_order().into_iter().rev().any(overlaps)
    }

    /// Whether the two are one tensor under two names.
    pub(super) fn is_tied_to(&self, other: &Self) -> bool {
        self.addresses() == other.addresses()
            && (self.dtype, &self.whole, &self.held) == (other.dtype, &other.whole, &other.held)
            && self.layout.strides == other.layout.strides
    }
}

/// For each tensor, the index of the first that it is tied to, which may be itself.
pub(super) fn find_ties(tensors: &[(String, Tensor)]) -> Vec<usize> {
    let mut first_at = foldhash::HashMap::default();
    let first = |(index, (_, tensor)): (usize, &(String, Tensor))| {
        let first: usize = *first_at.entry(tensor.addresses()).or_insert(index);
        if tensor.held.count() > 0 && tensor.is_tied_to(&tensors[first].1) { first } else { index }
    };
    tensors.iter().enumerate().map(first).collect()
}
