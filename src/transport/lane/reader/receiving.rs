//! How a reader gets bytes from its channel, and how it waits for them.

use std::time::{Duration, Instant};

use super::Reader;
use crate::error::{Error, Result};
use crate::memory::Scatter;
use crate::transport::lane::buffer::SMALL;
use crate::transport::lane::{Direction, Lane, broken};

/// While one frame takes longer than this to arrive, its sender is told that it is moving.
const SIGN_OF_LIFE: Duration = Duration::from_millis(20);

/// How often a spinning lane lets its thread look for other I/O.
const TURNS_PER_GLANCE: u64 = 16;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Call {
    /// Into the leased scatter, and then the buffer.
    InPlace,
    Buffered,
    /// The same, once the peer has sent something.
    Waiting,
}

impl Reader<'_> {
    /// On the lane of short transfers, waits until a frame begins. It spins while that pays, which also
    /// keeps the thread awake for the connection's actor.
    pub(super) async fn await_frame(&mut self) {
        let Lane { opening: Some(opening), channel, driver, .. } = self.lane else { return };
        if self.buffer.len() > 0 || (!self.drained && channel.has_news()) {
            return;
        }
        self.drained = true;
        self.lane.rest(Direction::In);
        let (spin, began) = (&mut self.spin, Instant::now());
        let mut now = began;
        // Our answers leave first. Other tasks wait for a turn, in which a caller may add to their work.
        let mut must_glance = self.lane.owed.borrow().has_requests();
        // A caller that looks for its own answer needs the core more.
        while self.drained && spin.goes_on(began, now) && !opening.is_hushed() {
            if must_glance {
                driver.glance().await;
                now = Instant::now();
            } else {
                now = spin.turn();
            }
            self.turns += 1;
            must_glance = driver.runnable.any() || self.turns.is_multiple_of(TURNS_PER_GLANCE);
            self.drained = !channel.has_news();
        }
        while self.drained {
            // What woke us may have been a caller's. An error shows again in the receive.
            self.drained = channel.ready(Direction::In).await.is_ok() && !channel.has_news();
            now = Instant::now();
        }
        spin.waited(now - began);
        self.lane.resume(Direction::In, None);
    }

    /// Reads little further than `len`, since a payload that follows may be bound straight for its place.
    pub(super) async fn fill(&mut self, len: usize) -> Result<()> {
        self.fill_up_to(len, len.max(SMALL)).await
    }

    pub(super) async fn fill_up_to(&mut self, least: usize, most: usize) -> Result<()> {
        while self.buffer.len() < least {
            self.receive(if self.drained { Call::Waiting } else { Call::Buffered }, most).await?;
        }
        Ok(())
    }

    /// One call, which fills the buffer to at most `most`.
    pub(super) async fn receive(&mut self, call: Call, most: usize) -> Result<()> {
        let Lane { channel, driver, status, .. } = self.lane;
        // A socket that is shut down still gives what it had queued.
        if status.stopped.is_cancelled() {
            return Err(Error::engine_stopped());
        }
        let room = self.buffer.make_room(most, driver);
        let moved = match call {
            Call::InPlace => channel.receive(&mut self.scatter, &mut self.buffer, room),
            Call::Buffered => channel.receive(&mut Scatter::default(), &mut self.buffer, room),
            Call::Waiting => channel.wait_and_receive(&mut self.buffer, room).await,
        };
        let moved = moved.map_err(broken)?;
        self.scatter.leave();
        self.drained = moved.drained;
        self.lane.share_thread(moved.bytes).await;
        if moved.bytes == 0 {
            return Ok(());
        }
        let now = Instant::now();
        *status.heard_at.lock() = Some(now);
        // `most` is small only between frames, or in place.
        if moved.drained
            && (call == Call::InPlace || most > SMALL)
            && now - *self.waiting_since.get_or_insert(now) >= SIGN_OF_LIFE
        {
            self.waiting_since = Some(now);
            self.lane.owe(|owed| owed.sign_of_life = true)?;
        }
        Ok(())
    }
}
