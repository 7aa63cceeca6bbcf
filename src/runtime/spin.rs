//! A brief wait without sleeping. Waking a thread takes longer than a short transfer does.

use std::time::{Duration, Instant};

/// What any wait may spin: a few round trips within a rack.
const BRIEF: Duration = Duration::from_micros(100);
/// After a wait longer than this, the next one sleeps at once. It is well above `BRIEF`, since
/// answers come much later while everybody sleeps.
const SPARSE: Duration = Duration::from_millis(1);
/// What each short wait saves up, to outlast a stall. A virtual machine's busy host wakes a sleeper
/// later than `BRIEF`, so two ends that have once slept would otherwise keep each other asleep.
const EARNED: Duration = Duration::from_micros(25);
const MOST_SAVED: Duration = Duration::from_millis(10);
/// A core that comes back this late is wanted by others. A sleeper would have got it back sooner.
const CROWDED: Duration = Duration::from_micros(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A late turn is taken for chance if spinning had gone well for this many times as long.
const CALM: u32 = 32;
/// A yield that returns this soon has found no other thread that wants the core.
const ALONE: Duration = Duration::from_micros(2);
/// While nobody wants the core, a wait yields only this often. A yield takes about as long as a ping's
/// way through shared memory, and an answer that comes meanwhile has to wait for it.
const YIELD_PERIOD: Duration = Duration::from_micros(5);
/// Counting context switches at every turn made a ping on one host 8% slower.
const TURNS_PER_COUNT: u8 = 16;

/// How often this thread has lost its core to another of this machine.
#[allow(unsafe_code)]
fn preemptions() -> Option<i64> {
    // SAFETY: all zeros is a valid `rusage`, and the call writes nothing else.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        (libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage) == 0).then_some(usage.ru_nivcsw)
    }
}

/// What one waiter has learnt about whether spinning pays.
#[derive(Clone, Copy, Default)]
pub(crate) struct Spin {
    is_dense: bool,
    saved: Duration,
    /// The time of the waits that have reached their limits since the last answer.
    unanswered: Duration,
    paused_until: Option<Instant>,
    pause: Duration,
    turns: u8,
    is_alone: bool,
    yielded_at: Option<Instant>,
    preemptions: Option<i64>,
}

impl Spin {
    /// Whether a wait that `began` then should look again rather than sleep.
    pub(crate) fn goes_on(&self, began: Instant, now: Instant) -> bool {
        let is_paused = self.paused_until.is_some_and(|end| now < end);
        self.is_dense && !is_paused && self.unanswered + (now - began) < BRIEF + self.reserve()
    }

    /// Savings are not spent in amounts too small to see a sleeper wake.
    fn reserve(&self) -> Duration {
        if self.saved < SPARSE { Duration::ZERO } else { self.saved }
    }

    /// Passes the time between two looks, and gives the time afterwards. It offers the core to others, one
    /// of whom may be who we wait for.
    pub(crate) fn turn(&mut self) -> Instant {
        if self.is_alone {
            std::hint::spin_loop();
            let now = Instant::now();
            if now - *self.yielded_at.get_or_insert(now) < YIELD_PERIOD {
                return now;
            }
        }
        if self.turns.is_multiple_of(TURNS_PER_COUNT) {
            self.preemptions = preemptions();
        }
        self.turns = self.turns.wrapping_add(1);
        let before = Instant::now();
        std::thread::yield_now();
        let now = Instant::now();
        (self.is_alone, self.yielded_at) = (now - before < ALONE, Some(now));
        // With no preemption, it was the host that held the core, and sleeping would not help.
        if now - before >= CROWDED && preemptions().is_none_or(|n| Some(n) != self.preemptions) {
            self.was_crowded_out(now - before, now);
        }
        now
    }

    fn was_crowded_out(&mut self, time: Duration, now: Instant) {
        let by_chance = self.paused_until.is_none_or(|resumed| now - resumed > CALM * time);
        self.pause = if by_chance { Duration::ZERO } else { 4 * self.pause.max(time) };
        self.pause = self.pause.min(LONGEST_PAUSE);
        self.paused_until = Some(now + self.pause);
    }

    /// A wait in many short steps is one long wait. Spinning in each step would only get it crowded out.
    pub(crate) fn timed_out(&mut self, time: Duration) {
        self.yielded_at = None;
        self.unanswered += time;
    }

    pub(crate) fn waited(&mut self, time: Duration) {
        self.yielded_at = None;
        let time = time + std::mem::take(&mut self.unanswered);
        let reserve = self.reserve();
        if self.is_dense {
            self.saved -= time.saturating_sub(BRIEF).min(reserve);
        }
        self.is_dense = time < SPARSE.max(reserve);
        if self.is_dense {
            self.saved = (self.saved + EARNED).min(MOST_SAVED);
        }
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
        assert!(spin.goes_on(now, now + BRIEF / 2) && !spin.goes_on(now, now + BRIEF));
        spin.waited(SPARSE);
        assert!(!spin.goes_on(now, now));
    }

    #[test]
    fn a_long_wait_in_short_steps_spins_only_at_its_start() {
        let (mut spin, now) = (Spin::default(), Instant::now());
        spin.waited(Duration::ZERO);
        spin.timed_out(BRIEF / 2);
        assert!(spin.goes_on(now, now) && !spin.goes_on(now, now + BRIEF / 2));
        (0..20).for_each(|_| spin.timed_out(BRIEF / 2));
        assert!(!spin.goes_on(now, now));
        spin.waited(BRIEF / 2);
        assert!(!spin.goes_on(now, now));
        spin.waited(BRIEF / 2);
        assert!(spin.goes_on(now, now + BRIEF / 2));
    }

    #[test]
    fn a_run_of_short_waits_outlasts_a_stall_and_silence_ends_it() {
        let (mut spin, now) = (Spin::default(), Instant::now());
        (0..10_000).for_each(|_| spin.waited(BRIEF / 10));
        assert!(spin.goes_on(now, now + MOST_SAVED));
        assert!(!spin.goes_on(now, now + MOST_SAVED + BRIEF));
        spin.waited(MOST_SAVED / 2);
        assert!(spin.goes_on(now, now + MOST_SAVED / 2));
        spin.waited(MOST_SAVED);
        assert!(!spin.goes_on(now, now));
        spin.waited(BRIEF / 10);
        assert!(spin.goes_on(now, now) && !spin.goes_on(now, now + BRIEF));
    }

    #[test]
    fn no_traffic_makes_it_spin_more_than_its_short_waits_allow() {
        let (mut random, now) = (fastrand::Rng::with_seed(1), Instant::now());
        let (mut spin, mut allowed, mut spun) = (Spin::default(), Duration::ZERO, Duration::ZERO);
        let step = Duration::from_micros(25);
        for _ in 0..100 {
            let longest = 1 << random.u32(..10);
            for _ in 0..random.u32(..500) {
                let steps = random.u32(..=longest);
                let looks = (0..steps).take_while(|&at| spin.goes_on(now, now + at * step)).count();
                spun += looks as u32 * step;
                assert!(spun <= allowed);
                spin.waited(steps * step);
                if spin.is_dense {
                    allowed += BRIEF + EARNED;
                }
            }
            // Only savings carry over, so a quiet start cannot hide a later excess.
            allowed = allowed.min(spun + BRIEF + spin.saved);
        }
    }

    #[test]
    fn a_crowded_core_pauses_it_for_longer_each_time_and_a_lone_delay_does_not() {
        let (mut spin, mut now) = (Spin::default(), Instant::now());
        let spins_at = |spin: &Spin, now| spin.goes_on(now, now);
        spin.waited(Duration::ZERO);
        spin.was_crowded_out(MILLISECOND, now);
        for pause in [4, 16, 64, 256, 1000, 1000].map(|count| count * MILLISECOND) {
            assert!(spins_at(&spin, now));
            spin.was_crowded_out(MILLISECOND, now);
            now += pause;
            assert!(!spins_at(&spin, now - MILLISECOND));
        }
        now += 2 * CALM * MILLISECOND;
        spin.was_crowded_out(MILLISECOND, now);
        assert!(spins_at(&spin, now));
    }
}
