//! How many chunks to ask one source of a swarm for at a time.
//!
//! A chunk can be passed on only once its whole request has ended. So requests are as short as they can be while
//! they still keep the link busy.

use std::time::Duration;

use crate::weights::limits;

/// A request is worth about this much time, beyond its round trips.
const AIM: Duration = Duration::from_millis(10);

pub(super) struct Pace {
    pub(super) chunks: usize,
    /// The shortest that a request has taken, which stands for its round trips.
    fastest: Duration,
}

impl Pace {
    pub(super) fn new() -> Self {
        Self { chunks: 1, fastest: Duration::MAX }
    }

    pub(super) fn observe(&mut self, took: Duration) {
        self.fastest = self.fastest.min(took);
    }

    pub(super) fn adapt(&mut self, took: Duration) {
        let aim = self.fastest.checked_add(AIM);
        self.observe(took);
        match aim {
            Some(aim) if took < aim + self.fastest / 2 => {
                self.chunks = limits::STAGED_CHUNKS.min(self.chunks + 1)
            }
            Some(aim) if took > 3 * aim => self.chunks = self.chunks.div_ceil(2),
            _ => {}
        }
    }
}
