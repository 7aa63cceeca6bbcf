//! The chunks that a reader has in place. Its download adds to them, and its sharer announces them.

pub(super) struct Holdings {
    has: Vec<bool>,
    /// In the order in which they came.
    pub(super) log: Vec<u32>,
}

impl Holdings {
    pub(super) fn new(has: Vec<bool>) -> Self {
        Self { log: (0..has.len() as u32).filter(|&chunk| has[chunk as usize]).collect(), has }
    }

    pub(super) fn has(&self, chunk: u32) -> bool {
        self.has.get(chunk as usize) == Some(&true)
    }

    pub(super) fn add(&mut self, chunks: &[u32]) {
        chunks.iter().for_each(|&chunk| self.has[chunk as usize] = true);
        self.log.extend(chunks);
    }

    pub(super) fn is_complete(&self) -> bool {
        self.log.len() == self.has.len()
    }
}
