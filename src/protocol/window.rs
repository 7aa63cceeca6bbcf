//! Sizes a shard's credit by the speed at which its slices are answered.
//!
//! Whatever is in flight delays what comes after it, and cannot be cancelled. So a shard gets what the link
//! moves in two round trips and `QUEUE_TIME`. That keeps a fast link full, and a slow one quick to answer.

use std::time::{Duration, Instant};

const QUEUE_TIME: Duration = Duration::from_millis(50);
const LEAST: u64 = 128 << 10;
/// For each socket or queue pair, before anything has been measured.
const FIRST: u64 = 512 << 10;

/// When a slice was dealt, and how many bytes its shard then had in flight, with its own.
#[derive(Clone, Copy)]
pub(crate) struct Dealt {
    pub(super) at: Instant,
    pub(super) in_flight: u64,
}

pub(super) struct Window {
    pub(super) bytes: u64,
    /// The time that a slice takes when no queue of ours is in its way.
    round_trip: Duration,
}

impl Window {
    /// The shard's slices spread over `width` sockets or queue pairs.
    pub(super) fn new(width: usize) -> Self {
        Self { bytes: FIRST * width.max(1) as u64, round_trip: Duration::MAX }
    }

    /// Learns from a slice of `len` bytes that has succeeded. The window grows no further than `most`.
    pub(super) fn answered(&mut self, dealt: Dealt, len: u64, most: u64, now: Instant) {
        let took = now - dealt.at;
        // What is left of the delay at the least window is not of our making. Yielding to it would starve us
        // beside other traffic, or after the route has become longer.
        let is_least = self.bytes == LEAST && dealt.in_flight <= 2 * LEAST;
        self.round_trip = if is_least { took } else { self.round_trip.min(took) };
        let aim = 2 * self.round_trip + QUEUE_TIME;
        let fitting = || (dealt.in_flight as f64 * aim.div_duration_f64(took)) as u64;
        if took > aim {
            self.bytes = fitting().clamp(self.bytes / 2, self.bytes).max(LEAST);
        } else if 2 * dealt.in_flight >= self.bytes && self.bytes < most {
            // It at most doubles in each round, because a shaper lets the first bytes through at any speed.
            self.bytes = fitting().clamp(self.bytes, self.bytes + len);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    const MOST: u64 = 16 << 20;

    /// Keeps a link busy with 2,000 slices. Gives the share of its speed that the last half used, and their
    /// longest wait beyond the round trip.
    fn run(window: &mut Window, bytes_a_second: f64, round_trip_ms: u64) -> (f64, Duration) {
        let (mut now, round_trip) = (Instant::now(), Duration::from_millis(round_trip_ms));
        let (mut free_at, mut in_flight, mut queue) = (now, 0, VecDeque::new());
        let (mut began, mut moved, mut longest) = (now, 0, Duration::ZERO);
        for answer in 0..2000 {
            while in_flight < window.bytes.min(MOST) {
                let len = window.bytes.min(MOST) / 4;
                free_at = free_at.max(now) + Duration::from_secs_f64(len as f64 / bytes_a_second);
                in_flight += len;
                queue.push_back((Dealt { at: now, in_flight }, len, free_at + round_trip));
            }
            let (dealt, len, answered_at) = queue.pop_front().unwrap();
            (now, in_flight, moved) = (answered_at, in_flight - len, moved + len);
            window.answered(dealt, len, MOST, now);
            longest = longest.max(now - dealt.at - round_trip);
            if answer == 1000 {
                (began, moved, longest) = (now, 0, Duration::ZERO);
            }
        }
        (moved as f64 / (now - began).as_secs_f64() / bytes_a_second, longest)
    }

    #[test]
    fn every_link_is_kept_full_with_a_short_queue_whatever_came_before() {
        let links = [(12.5e6, 0), (10e9, 0), (100e6, 100), (1.25e6, 20), (1e9, 1)];
        for (before, (speed, round_trip)) in
            links.iter().flat_map(|it| links.map(|next| (it, next)))
        {
            let mut window = Window::new(1);
            run(&mut window, before.0, before.1);
            let (share, wait) = run(&mut window, speed, round_trip);
            let is_good = share > 0.9 && wait < Duration::from_millis(400);
            assert!(is_good, "{before:?}, then {speed} and {round_trip}: {share}, {wait:?}");
        }
    }
}
