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
    /// These two index the tables of the transfer.
    pub(crate) region: u32,
    pub(crate) grant: u32,
    /// Of each block. Never 0.
    pub(crate) len: u64,
    /// Its first block. It has at least one, and ends where the next run begins.
    pub(crate) first: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct List<'a> {
    pub(crate) runs: &'a [Run],
    pub(crate) places: &'a [Place],
}

impl List<'_> {
    fn end_of(&self, run: usize) -> usize {
        self.runs.get(run + 1).map_or(self.places.len(), |next| next.first)
    }

    /// `bytes` bytes, from `skip` bytes into `block`. The list must hold that many.
    pub(crate) fn cut(&self, block: usize, skip: u64, bytes: u64) -> Cut {
        let run = self.runs.partition_point(|run| run.first <= block) - 1;
        Cut { run, block, end: self.places.len(), skip, bytes }
    }
}

/// One contiguous copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Piece {
    pub(crate) region: u32,
    pub(crate) grant: u32,
    pub(crate) local: u64,
    pub(crate) remote: u64,
    pub(crate) len: u64,
}

/// A stretch of the blocks' bytes, laid end to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Cut {
    run: usize,
    block: usize,
    /// No block from here on is part of it.
    end: usize,
    skip: u64,
    bytes: u64,
}

impl Cut {
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Takes the longest front part that keeps to both limits.
    pub(crate) fn split_front(&mut self, list: List<'_>, max_bytes: u64, max_blocks: usize) -> Cut {
        let mut front = Cut { bytes: 0, ..*self };
        let (wanted, block_limit) = (self.bytes.min(max_bytes), self.block + max_blocks);
        while front.bytes < wanted && self.block < block_limit {
            let (len, run_end) = (list.runs[self.run].len, list.end_of(self.run));
            let blocks = (run_end.min(block_limit) - self.block) as u64;
            let taken = (blocks * len - self.skip).min(wanted - front.bytes);
            front.bytes += taken;
            self.block += ((self.skip + taken) / len) as usize;
            self.skip = (self.skip + taken) % len;
            self.run += usize::from(self.block == run_end);
        }
        self.bytes -= front.bytes;
        front.end = self.block + usize::from(self.skip > 0);
        front
    }

    /// The blocks of this stretch, the first and the last trimmed to it.
    #[inline]
    pub(crate) fn pieces(self, list: List<'_>) -> impl Iterator<Item = Piece> {
        let Cut { mut run, block, end, mut skip, bytes: mut left } = self;
        let (mut current, mut run_end) = (list.runs[run], list.end_of(run));
        (block..end).zip(&list.places[block..end]).map_while(move |(block, place)| {
            if block == run_end {
                run += 1;
                (current, run_end) = (list.runs[run], list.end_of(run));
            }
            let (region, grant, len) =
                (current.region, current.grant, (current.len - skip).min(left));
            let piece = Piece {
                region,
                grant,
                local: place.local + skip,
                remote: place.remote + skip,
                len,
            };
            (skip, left) = (0, left - len);
            (len > 0).then_some(piece)
        })
    }
}
