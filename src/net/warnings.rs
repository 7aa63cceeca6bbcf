//! Logs what others can cause at will, such as refusals, at a bounded rate.

use std::fmt;
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;

use crate::limits;

const PERIOD: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Warnings(Mutex<WarningCount>);

#[derive(Default)]
struct WarningCount {
    since: Option<Instant>,
    logged: usize,
    left_out: u64,
}

impl WarningCount {
    /// If a warning may be logged now, gives how many were left out before it.
    fn take(&mut self, now: Instant) -> Option<u64> {
        if self.since.is_none_or(|since| now - since >= PERIOD) {
            (self.since, self.logged) = (Some(now), 0);
        }
        if self.logged == limits::WARNINGS_A_MINUTE {
            self.left_out += 1;
            return None;
        }
        self.logged += 1;
        Some(std::mem::take(&mut self.left_out))
    }
}

impl Warnings {
    pub(crate) fn warn(&self, what: fmt::Arguments<'_>) {
        let left_out = self.0.lock().take(Instant::now());
        match left_out {
            Some(0) => tracing::warn!("{what}"),
            Some(count) => tracing::warn!("{what} ({count} earlier warnings were left out)"),
            None => tracing::debug!("{what}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_minute_says_how_many_were_left_out() {
        let (mut count, now) = (WarningCount::default(), Instant::now());
        assert_eq!((0..25).filter_map(|_| count.take(now)).count(), 10);
        assert_eq!([0, 1].map(|_| count.take(now + PERIOD)), [Some(15), Some(0)]);
    }
}
