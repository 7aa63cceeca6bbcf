//! Decides which chunk to ask which source for. Each chunk is asked of one source at a time.

use rustix_futex_sync::Mutex;
use tokio::sync::{Notify, watch};

use crate::weights::holdings::Holdings;

/// Of this many chunks, drawn at random, we ask for the one that the fewest sharers have.
const DRAWS: usize = 8;

pub(super) struct Board {
    state: Mutex<BoardState>,
    pub(super) holdings: watch::Sender<Holdings>,
    /// A claim has ended.
    pub(super) changed: Notify,
}

struct BoardState {
    /// For each chunk: whether we have it or have asked for it, and how many sharers have announced it.
    is_taken: Vec<bool>,
    holders: Vec<u8>,
    /// Every chunk that is not taken, among some that are. The next in order is last.
    free: Vec<u32>,
}

/// Chunks that one source has been asked for. Dropping it frees those that have not come.
pub(super) struct Claim<'a> {
    board: &'a Board,
    pub(super) chunks: Vec<u32>,
}

impl BoardState {
    fn take_next(&mut self, list: &mut Vec<u32>) -> Option<u32> {
        std::iter::from_fn(|| list.pop())
            .find(|&chunk| !std::mem::replace(&mut self.is_taken[chunk as usize], true))
    }

    fn take_rare(&mut self, list: &mut Vec<u32>) -> Option<u32> {
        while !list.is_empty() {
            // One that is taken comes first, which weeds the list.
            let rank =
                |&at: &usize| (!self.is_taken[list[at] as usize], self.holders[list[at] as usize]);
            let chunk = list
                .swap_remove((0..DRAWS).map(|_| fastrand::usize(..list.len())).min_by_key(rank)?);
            if !std::mem::replace(&mut self.is_taken[chunk as usize], true) {
                return Some(chunk);
            }
        }
        None
    }
}

impl Board {
    pub(super) fn new(has: Vec<bool>) -> Self {
        let free = (0..has.len() as u32).rev().filter(|&chunk| !has[chunk as usize]).collect();
        let state = BoardState { is_taken: has.clone(), holders: vec![0; has.len()], free };
        Self {
            state: Mutex::new(state),
            holdings: watch::Sender::new(Holdings::new(has)),
            changed: Notify::new(),
        }
    }

    pub(super) fn is_complete(&self) -> bool {
        self.holdings.borrow().is_complete()
    }

    pub(super) fn announce(&self, chunks: &[u32]) {
        let holders = &mut self.state.lock().holders;
        chunks
            .iter()
            .for_each(|&chunk| holders[chunk as usize] = holders[chunk as usize].saturating_add(1));
    }

    fn claim(
        &self,
        most: usize,
        mut take: impl FnMut(&mut BoardState) -> Option<u32>,
    ) -> Claim<'_> {
        let mut state = self.state.lock();
        let mut chunks: Vec<u32> = std::iter::from_fn(|| take(&mut state)).take(most).collect();
        chunks.sort_unstable();
        Claim { board: self, chunks }
    }

    /// From what a source has offered or reserved.
    pub(super) fn claim_from(&self, offered: &mut Vec<u32>, most: usize) -> Claim<'_> {
        self.claim(most, |state| state.take_rare(offered))
    }

    /// From all that is free: in order, or else what the sharers lack.
    pub(super) fn claim_any(&self, most: usize, in_order: bool) -> Claim<'_> {
        self.claim(most, |state| {
            let mut free = std::mem::take(&mut state.free);
            let chunk =
                if in_order { state.take_next(&mut free) } else { state.take_rare(&mut free) };
            state.free = free;
            chunk
        })
    }
}

impl Claim<'_> {
    /// The chunks are in place.
    pub(super) fn fulfil(mut self) {
        self.board.holdings.send_modify(|holdings| holdings.add(&self.chunks));
        self.chunks.clear();
        if self.board.is_complete() {
            self.board.changed.notify_waiters();
        }
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        if !self.chunks.is_empty() {
            let mut state = self.board.state.lock();
            self.chunks.iter().for_each(|&chunk| state.is_taken[chunk as usize] = false);
            state.free.extend(&self.chunks);
            drop(state);
            self.board.changed.notify_waiters();
        }
    }
}
