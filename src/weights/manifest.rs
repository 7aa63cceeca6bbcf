//! The manifest: what one version holds.
//!
//! An entry's values are cut up, hashed and sent in the order in which its publisher stores them. So a
//! transposed tensor is still read in long runs. Indices in that order, counted from the start of the
//! publisher's shard, are called *stored* indices.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::dtype::DType;
use super::extent::{Dims, IndexBox, Pieces};
use super::layout::Layout;
use super::limits;
use super::tensor::Tensor;
use crate::{Error, Result};

/// What a name stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Contents {
    /// Tensors.
    Tensors,
    /// One file.
    File,
    /// The files under a folder.
    Folder,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Manifest {
    /// It is 0 for what is at a path.
    pub(super) version: u64,
    /// Tells apart two versions that have one number. It is random for tensors, and a hash for what is at a path.
    pub(super) identity: u128,
    pub(super) contents: Contents,
    pub(super) entries: Vec<Entry>,
    pub(super) has_checksums: bool,
    pub(super) has_deltas: bool,
    pub(super) is_path: bool,
    /// Whether the publisher stages its entries to send them.
    pub(super) is_staged: bool,
    /// The number of a folder's files and links that are not served.
    pub(super) left_out: u64,
    pub(super) metadata: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum EntryKind {
    Plain,
    Executable,
    Folder,
}

/// A tensor, or a file as a tensor of bytes.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Entry {
    pub(super) name: String,
    /// The index of the first entry that has these values, in the publisher's whole manifest.
    pub(super) id: u32,
    pub(super) kind: EntryKind,
    pub(super) dtype: DType,
    pub(super) whole: Dims,
    /// The shard that this publisher has.
    pub(super) held: IndexBox,
    /// The axes in the order in which they are stored, the fastest last.
    pub(super) order: Dims<usize>,
    /// A hash of its checksums, if they are known. Sources that claim the same values are compared by it.
    pub(super) digest: Option<u64>,
}

impl Entry {
    /// A whole tensor in C order.
    pub(super) fn contiguous(name: String, dtype: DType, shape: &[u64]) -> Self {
        let (held, order) = (IndexBox::whole(shape), (0..shape.len()).collect());
        Self {
            name,
            id: 0,
            kind: EntryKind::Plain,
            dtype,
            whole: shape.into(),
            held,
            order,
            digest: None,
        }
    }

    pub(super) fn of_tensor(name: String, id: usize, tensor: &Tensor) -> Self {
        let (whole, held, order) =
            (tensor.whole.clone(), tensor.held.clone(), tensor.layout.axes_in_memory_order());
        Self {
            name,
            id: id as u32,
            kind: EntryKind::Plain,
            dtype: tensor.dtype,
            whole,
            held,
            order,
            digest: None,
        }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.held.count().saturating_mul(self.dtype.size())
    }

    /// A scalar gets one axis, with the number `for_scalar`.
    fn in_order<T>(&self, along: impl Fn(usize) -> T, for_scalar: T) -> Dims<T> {
        let scalar = self.order.is_empty().then_some(for_scalar);
        self.order.iter().map(|&axis| along(axis)).chain(scalar).collect()
    }

    pub(super) fn pieces(&self) -> Pieces {
        Pieces::new(self.in_order(|axis| self.held.shape[axis], 1), self.dtype.size())
    }

    /// A part of `held`, in stored indices.
    pub(super) fn stored(&self, extent: &IndexBox) -> IndexBox {
        let start = self.in_order(|axis| extent.start[axis] - self.held.start[axis], 0);
        IndexBox { start, shape: self.in_order(|axis| extent.shape[axis], 1) }
    }

    /// Where this entry's values lie in `tensor`, by their stored indices.
    pub(super) fn layout_in(&self, tensor: &Tensor) -> Layout {
        let starts = self.held.start.iter().zip(&tensor.held.start);
        let shift: Dims = starts.map(|(ours, theirs)| ours.wrapping_sub(*theirs)).collect();
        let strides = self.in_order(|axis| tensor.layout.strides[axis], 0);
        Layout { origin: tensor.layout.offset(&shift), strides, item: self.dtype.size() }
    }

    fn is_sound(&self) -> bool {
        let axes = self.whole.len();
        axes <= limits::AXES
            && self.held.fits(&self.whole)
            && self.order.len() == axes
            && (0..axes).all(|axis| self.order.contains(&axis))
    }
}

/// Checks a publisher's own entries, or a peer's. Afterwards no arithmetic on them can overflow.
pub(super) fn check_entries(entries: &[Entry]) -> Result<()> {
    if entries.len() > limits::ENTRIES {
        return Err(Error::over_limit(format!(
            "a version has at most {} entries",
            limits::ENTRIES
        )));
    }
    let (mut names, mut pieces) = (foldhash::HashSet::default(), 0u64);
    names.reserve(entries.len());
    for entry @ Entry { name, .. } in entries {
        if name.len() > limits::ENTRY_NAME_BYTES {
            let message = format!(
                "a name has at most {} bytes, not {}",
                limits::ENTRY_NAME_BYTES,
                name.len()
            );
            return Err(Error::over_limit(message));
        } else if !names.insert(name) {
            return Err(Error::invalid(format!("two entries are named {name:?}")));
        } else if !entry.is_sound() {
            return Err(Error::invalid(format!(
                "the entry {name:?} has a shape that makes no sense"
            )));
        }
        pieces = pieces.saturating_add(entry.pieces().count());
    }
    if pieces > limits::PIECES {
        let message = format!("a version has at most {} pieces of up to 256 KiB", limits::PIECES);
        return Err(Error::over_limit(message));
    }
    Ok(())
}
