//! A brief wait without sleeping. Waking a thread takes longer than a short transfer does.

use std::time::{Duration, Instant};

/// The most that one wait spins: a few round trips within a rack.
const LONGEST: Duration = Duration::from_micros(100);
/// After a wait longer than this, the next one sleeps at once. It is well above `LONGEST`, since
/// answers come much later while everybody sleeps.
const SPARSE: Duration = Duration::from_millis(1);
/// A core that comes back this late is wanted by others. A sleeper would have got it back sooner.
const CROWDED: Duration = Duration::from_micros(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A late turn is taken for chance if spinning had gone well for this many times as long.
const CALM: u32 = 32;

/// What one waiter has learnt about whether spinning pays.
#[derive(Clone, Copy, Default)]
pub(crate) struct Spin {
    is_dense: bool,
    paused_until: Option<Instant>,
    pause: Duration,
}

impl Spin {
    /// Whether a wait that `began` then should look again rather than sleep.
    pub(crate) fn goes_on(&self, began: Instant, now: Instant) -> bool {
        self.is_dense && now - began < LONGEST && self.paused_until.is_none_or(|end| end <= now)
    }

    /// Offers the core to others, one of whom may be who we wait for. Gives the time afterwards.
    pub(crate) fn turn(&mut self) -> Instant {
        let before = Instant::now();
        std::thread::yield_now();
        let now = Instant::now();
        self.took(now - before, now);
        now
    }

    fn took(&mut self, time: Duration, now: Instant) {
        if time < CROWDED {
            return;
        }
        let by_chance = self.paused_until.is_none_or(|resumed| now - resumed > CALM * time);
        self.pause = if by_chance { Duration::ZERO } else { 4 * self.pause.max(time) };
        self.pause = self.pause.min(LONGEST_PAUSE);
        self.paused_until = Some(now + self.pause);
    }

    pub(crate) fn waited(&mut self, time: Duration) {
        self.is_dense = time < SPARSE;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLISECOND: Duration = Duration::from_millis(1);

    #[test]
    fn it_spins_briefly_and_only_after_a_short_wait() {
        let (mut spin, now) = (Spin::default(), Instant::now());
        assert!(!spin.goes_on(now, now));
        spin.waited(SPARSE / 2);
        assert!(spin.goes_on(now, now + LONGEST / 2) && !spin.goes_on(now, now + LONGEST));
        spin.waited(SPARSE);
        assert!(!spin.goes_on(now, now));
    }

    #[test]
    fn a_crowded_core_pauses_it_for_longer_each_time_and_a_lone_delay_does_not() {
        let (mut spin, mut now) = (Spin::default(), Instant::now());
        let spins_at = |spin: &Spin, now| spin.goes_on(now, now);
        spin.waited(Duration::ZERO);
        spin.took(MILLISECOND, now);
        for pause in [4, 16, 64, 256, 1000, 1000].map(|count| count * MILLISECOND) {
            assert!(spins_at(&spin, now));
            spin.took(MILLISECOND, now);
            now += pause;
            assert!(!spins_at(&spin, now - MILLISECOND));
        }
        now += 2 * CALM * MILLISECOND;
        spin.took(MILLISECOND, now);
        assert!(spins_at(&spin, now));
    }
}
