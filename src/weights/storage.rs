//! Reads and writes boxes of an entry, wherever its values are: in a region or in a file.

use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::extent::{Dims, IndexBox};
use super::layout::{Layout, for_each_run, rearrange};
use super::limits;
use super::stored_file::StoredFile;
use crate::{Blocks, Region, Result};

#[derive(Clone)]
pub(super) enum Medium {
    Memory(Region),
    File(Arc<StoredFile>),
}

#[derive(Clone)]
pub(super) struct Storage {
    pub(super) medium: Medium,
    /// By stored indices.
    pub(super) layout: Layout,
}

/// One thread's buffers, which it uses for part after part.
#[derive(Default)]
pub(super) struct Scratch {
    /// A box's values in C order.
    pub(super) values: Vec<u8>,
    pub(super) spare: Vec<u8>,
}

impl Medium {
    fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        match self {
            Self::Memory(region) => region.copy_out(offset as u64, out),
            Self::File(file) => file.read(|file| file.read_exact_at(out, offset as u64)),
        }
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        match self {
            Self::Memory(region) => region.copy_in(offset as u64, bytes),
            Self::File(file) => file.write(|file| file.write_all_at(bytes, offset as u64)),
        }
    }
}

impl Storage {
    /// A contiguous entry at `offset` in a file.
    pub(super) fn in_file(file: Arc<StoredFile>, offset: u64, shape: &[u64], item: u64) -> Self {
        let layout =
            Layout { origin: offset as i64, ..Layout::packed(&IndexBox::whole(shape), item) };
        Self { medium: Medium::File(file), layout }
    }

    fn bytes(&self, extent: &IndexBox) -> u64 {
        extent.count() * self.layout.item
    }

    fn is_one_run(&self, extent: &IndexBox) -> bool {
        self.layout.run_bytes(extent) == self.bytes(extent)
    }

    /// The region, if a transfer should move the box in place. Otherwise it is staged.
    pub(super) fn direct(&self, extent: &IndexBox) -> Option<&Region> {
        let Medium::Memory(region) = &self.medium else { return None };
        (self.layout.run_bytes(extent) >= limits::LEAST_DIRECT_BYTES.min(self.bytes(extent)))
            .then_some(region)
    }

    /// Appends the box's runs in `region`, in C order.
    pub(super) fn push_blocks(
        &self,
        region: &Region,
        extent: &IndexBox,
        blocks: &mut Blocks,
    ) -> Result<()> {
        let axes: Dims<usize> = (0..extent.shape.len()).collect();
        for_each_run(extent, &axes, [&self.layout; 2], |[offset, _], len| {
            blocks.push(region, offset as u64, len as u64);
            Ok(())
        })
    }

    /// Puts the box's values in `scratch.values`. It blocks.
    pub(super) fn read(
        &self,
        extent: &IndexBox,
        Scratch { values, spare }: &mut Scratch,
    ) -> Result<()> {
        let (span, item) = (self.layout.span(extent), self.layout.item);
        values.resize(self.bytes(extent) as usize, 0);
        if self.is_one_run(extent) {
            return self.medium.read(span.start as usize, values);
        }
        // One copy that includes the gaps is cheaper than many short ones, above all from a GPU or a file.
        let copied = if span.end - span.start <= (4 * limits::PIECE_BYTES).into() {
            spare.resize((span.end - span.start) as usize, 0);
            self.medium.read(span.start as usize, spare)?;
            Layout {
                origin: self.layout.origin.wrapping_sub(span.start as i64),
                ..self.layout.clone()
            }
        } else {
            let axes = self.layout.axes_in_memory_order();
            let packed = Layout::packed_along(extent, item, &axes);
            spare.resize(values.len(), 0);
            for_each_run(extent, &axes, [&self.layout, &packed], |[from, to], len| {
                self.medium.read(from, &mut spare[to..][..len])
            })?;
            packed
        };
        rearrange(extent, (spare, &copied), (values, &Layout::packed(extent, item)))
    }

    /// Puts the box's values at an offset in a region. It blocks.
    pub(super) fn stage(
        &self,
        extent: &IndexBox,
        (region, at): (&Region, u64),
        scratch: &mut Scratch,
    ) -> Result<()> {
        match &self.medium {
            Medium::File(file) if self.is_one_run(extent) => {
                let position = self.layout.offset(&extent.start) as u64;
                file.read(|file| {
                    region
                        .copy_from_file(at, self.bytes(extent), file, position)
                        .map_err(std::io::Error::other)
                })
            }
            _ => self.read(extent, scratch).and_then(|()| region.copy_in(at, &scratch.values)),
        }
    }

    /// Fills the box from `scratch.values`. It blocks.
    pub(super) fn write(
        &self,
        extent: &IndexBox,
        Scratch { values, spare }: &mut Scratch,
    ) -> Result<()> {
        if self.is_one_run(extent) {
            return self.medium.write(self.layout.offset(&extent.start) as usize, values);
        }
        let (axes, item) = (self.layout.axes_in_memory_order(), self.layout.item);
        let packed = Layout::packed_along(extent, item, &axes);
        spare.resize(values.len(), 0);
        rearrange(extent, (values, &Layout::packed(extent, item)), (spare, &packed))?;
        for_each_run(extent, &axes, [&packed, &self.layout], |[from, to], len| {
            self.medium.write(to, &spare[from..][..len])
        })
    }
}
