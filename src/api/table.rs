//! `BlockTable`, which lets a batch name its blocks by index.

use std::fmt;
use std::sync::Arc;

use super::batch::{Batch, Blocks};
use super::region::Region;
use crate::error::{Error, ErrorKind, Result};
use crate::interner::Interner;
use crate::limits;
use crate::wire::Descriptor;

/// Numbered blocks, listed once so that [`Batch::push_indexed`] can name them again and again.
///
/// A `BlockTable<Region>` lists local blocks, and a `BlockTable<Descriptor>` a peer's. Either may span
/// many regions or grants, such as one for each layer of a KV cache.
///
/// ```
/// # use towline::*;
/// # fn send(peer: &Connection, layers: &[(Region, Descriptor)]) -> Result<Transfer> {
/// let (mut here, mut there) = (BlockTable::<Region>::new(), BlockTable::<Descriptor>::new());
/// for (region, grant) in layers {
///     for block in 0..1024 {
///         here.push(region, block * 4096, 4096)?;
///         there.push(grant, block * 4096, 4096)?;
///     }
/// }
/// // For each request:
/// let mut batch = Batch::new();
/// batch.push_indexed(&here, &there, [(7, 0), (1031, 1024)]);
/// # Ok(
/// peer.write(batch)
/// # ) }
/// ```
#[derive(Clone)]
pub struct BlockTable<Owner> {
    owners: Interner<u128, Owner>,
    rows: Vec<Row>,
}

#[derive(Clone, Copy)]
struct Row {
    offset: u64,
    len: u64,
    owner: u32,
}

impl<Owner> Default for BlockTable<Owner> {
    fn default() -> Self {
        Self { owners: Interner::default(), rows: Vec::new() }
    }
}

impl<Owner: Clone> BlockTable<Owner> {
    /// An empty table.
    pub fn new() -> Self {
        Self::default()
    }

    /// The number of blocks, which is the index that the next one gets.
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    /// Whether it has no block.
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    fn add(
        &mut self,
        (key, owner, size): (u128, &Owner, u64),
        offset: u64,
        len: u64,
    ) -> Result<()> {
        if self.len() == limits::TABLE_BLOCKS {
            let message = format!("a table holds at most {} blocks", limits::TABLE_BLOCKS);
            return Err(Error::over_limit(message));
        } else if !crate::memory::fits(offset, len, size) {
            let message =
                format!("block {}: {len} bytes at {offset} do not fit in {size}", self.len());
            return Err(Error::new(ErrorKind::OutOfBounds, message));
        }
        self.rows.push(Row { offset, len, owner: self.owners.index(key, || owner.clone()) });
        Ok(())
    }

    fn owner(&self, row: &Row) -> &Owner {
        &self.owners.values()[row.owner as usize]
    }
}

impl BlockTable<Region> {
    /// Appends `len` bytes at `offset`. After an error the table is as it was.
    pub fn push(&mut self, region: &Region, offset: u64, len: u64) -> Result<()> {
        self.add((Arc::as_ptr(&region.memory).addr() as u128, region, region.len()), offset, len)
    }
}

impl BlockTable<Descriptor> {
    /// Appends `len` bytes at `offset`. After an error the table is as it was.
    pub fn push(&mut self, grant: &Descriptor, offset: u64, len: u64) -> Result<()> {
        self.add((grant.grant.0, grant, grant.len), offset, len)
    }
}

impl Batch {
    /// Adds a block for each pair of a local index and a remote one. Their two blocks must be equally
    /// long.
    pub fn push_indexed(
        &mut self,
        local: &BlockTable<Region>,
        remote: &BlockTable<Descriptor>,
        pairs: impl IntoIterator<Item = (usize, usize)>,
    ) {
        let pairs = pairs.into_iter();
        self.plan.expect(pairs.size_hint().0);
        for (ours, theirs) in pairs {
            match (local.rows.get(ours), remote.rows.get(theirs)) {
                (Some(here), Some(there)) if here.len == there.len => self.push(
                    local.owner(here),
                    here.offset,
                    remote.owner(there),
                    there.offset,
                    here.len,
                ),
                (Some(here), Some(there)) => self.plan.refuse(
                    ErrorKind::InvalidInput,
                    format_args!(
                        "local block {ours} has {} bytes, and remote block {theirs} has {}",
                        here.len, there.len
                    ),
                ),
                (None, _) => self.plan.refuse(
                    ErrorKind::OutOfBounds,
                    format_args!("the local table of {} blocks has no index {ours}", local.len()),
                ),
                (_, None) => self.plan.refuse(
                    ErrorKind::OutOfBounds,
                    format_args!(
                        "the remote table of {} blocks has no index {theirs}",
                        remote.len()
                    ),
                ),
            }
        }
    }
}

impl Blocks {
    /// Appends the table's blocks that have these indices.
    pub fn push_indexed(
        &mut self,
        table: &BlockTable<Region>,
        indices: impl IntoIterator<Item = usize>,
    ) {
        for index in indices {
            match table.rows.get(index) {
                Some(row) => self.push(table.owner(row), row.offset, row.len),
                None => self.plan.refuse(
                    ErrorKind::OutOfBounds,
                    format_args!("the table of {} blocks has no index {index}", table.len()),
                ),
            }
        }
    }
}

impl<Owner> fmt::Debug for BlockTable<Owner> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BlockTable").field("blocks", &self.rows.len()).finish()
    }
}
