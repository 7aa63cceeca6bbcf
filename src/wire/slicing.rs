//! Cuts a list of blocks into slices, without copying the list or even reading it.
//!
//! Callers mostly push many blocks of one length, region and grant in a row. Keeping such a run once
//! halves the list, and lets a slice be cut by arithmetic.

/// Where a block lies at each end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub(crate) local: u64,
    pub(crate) remote: u64,
}

/// Consecutive blocks that differ only in their places.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Run {
    /// `region` and `grant` are indices into the transfer's lists of regions and grants.
    pub(crate) region: u32,
    pub(crate) grant: u32,
    /// The length of each block, which is never 0.
    pub(crate) len: u64,
    /// The index of the run's first block. A run is never empty, and ends where the next one begins.
    pub(crate) first: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct BlockList<'a> {
    pub(crate) runs: &'a [Run],
    pub(crate) places: &'a [Place],
}

impl BlockList<'_> {
    fn end_of(&self, run: usize) -> usize {
        self.runs.get(run + 1).map_or(self.places.len(), |next| next.first)
    }

    /// The `bytes` bytes that start `skip` bytes into `block`. The list must hold that many.
    pub(crate) fn cut(&self, block: usize, skip: u64, bytes: u64) -> Cut {
        let run = self.runs.partition_point(|run| run.first <= block) - 1;
        Cut { run, block, skip, bytes }
    }
}

/// Blocks of one run, each cut down to `len` bytes from `skip`.
#[derive(Clone, Copy)]
pub(crate) struct Group<'a> {
    pub(crate) region: u32,
    pub(crate) grant: u32,
    places: &'a [Place],
    skip: u64,
    len: u64,
}

impl Group<'_> {
    /// The offset and length of each block at this end.
    pub(crate) fn local(self) -> impl ExactSizeIterator<Item = (u64, u64)> {
        self.places.iter().map(move |place| (place.local + self.skip, self.len))
    }

    /// The offset and length of each block at the peer.
    pub(crate) fn remote(self) -> impl ExactSizeIterator<Item = (u64, u64)> {
        self.places.iter().map(move |place| (place.remote + self.skip, self.len))
    }
}

/// A range of the bytes that the blocks would form if they were laid end to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Cut {
    run: usize,
    block: usize,
    skip: u64,
    bytes: u64,
}

impl Cut {
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Splits off the longest prefix that has at most `max_bytes` bytes and `max_blocks` blocks.
    pub(crate) fn split_front(
        &mut self,
        list: BlockList<'_>,
        max_bytes: u64,
        max_blocks: usize,
    ) -> Cut {
        let mut front = *self;
        let (mut room, block_limit) = (max_bytes, self.block + max_blocks);
        while room > 0 && self.bytes > 0 && self.block < block_limit {
            let group = self.take_group(list, room, block_limit);
            room -= group.len * group.places.len() as u64;
        }
        front.bytes = max_bytes - room;
        front
    }

    /// Drops that many bytes from the front.
    pub(crate) fn skip(&mut self, list: BlockList<'_>, bytes: u64) {
        self.split_front(list, bytes, list.places.len());
    }

    pub(crate) fn groups(mut self, list: BlockList<'_>) -> impl Iterator<Item = Group<'_>> {
        std::iter::from_fn(move || {
            (self.bytes > 0).then(|| self.take_group(list, u64::MAX, usize::MAX))
        })
    }

    /// Takes whole blocks of the current run if it can, and else a part of one.
    fn take_group<'a>(
        &mut self,
        list: BlockList<'a>,
        max_bytes: u64,
        block_limit: usize,
    ) -> Group<'a> {
        let (Run { region, grant, len: whole, .. }, run_end) =
            (list.runs[self.run], list.end_of(self.run));
        let (skip, wanted) = (self.skip, self.bytes.min(max_bytes));
        let len = (whole - skip).min(wanted);
        let count = if len == whole {
            (run_end.min(block_limit) - self.block).min((wanted / whole) as usize)
        } else {
            1
        };
        let places = &list.places[self.block..][..count];
        self.bytes -= len * count as u64;
        if skip + len == whole {
            (self.block, self.skip) = (self.block + count, 0);
            self.run += usize::from(self.block == run_end);
        } else {
            self.skip += len;
        }
        Group { region, grant, places, skip, len }
    }
}
