//! How a reader gets bytes from its stream, and how it waits for them.

use std::io;
use std::pin::pin;
use std::time::{Duration, Instant};

use futures::future::{LocalBoxFuture, OptionFuture};

use super::Reader;
use crate::error::{Error, Result};
use crate::memory::Scatter;
use crate::runtime::Spin;
use crate::transport::stream::buffer::SMALL;
use crate::transport::stream::byte_stream::Direction;
use crate::transport::stream::lane::{Half, Lane, broken};

/// While one frame takes longer than this to arrive, its sender is told that it is moving.
const SIGN_OF_LIFE: Duration = Duration::from_millis(20);

/// How often a spinning lane lets its thread look for other I/O.
const RUNTIME_TURN: Duration = Duration::from_micros(12);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Call {
    /// Into the leased scatter, and then the buffer.
    InPlace,
    Buffered,
    /// The same, once the peer has sent something.
    Waiting,
}

impl Reader<'_> {
    /// On the lane of short transfers, waits until a frame begins. A caller may borrow the half meanwhile.
    pub(super) async fn await_frame(&mut self) {
        let Self { lane, half, spin: Some(spin), idle_wait, drained, .. } = self else { return };
        let mut is_open = true;
        while is_open && half.buffer.len() == 0 && (*drained || !lane.shared.stream.is_readable()) {
            is_open = lane.shared.reading.while_unlocked(half, idle(lane, spin, idle_wait)).await;
            *drained = false;
        }
    }

    /// Call it once the stream is shut down.
    pub(crate) async fn finish(self) {
        OptionFuture::from(self.idle_wait).await;
    }

    /// Fills the buffer to `len`, and little further. A payload that follows is better received in place.
    pub(super) async fn fill(&mut self, len: usize) -> Result<()> {
        self.fill_up_to(len, len.max(SMALL)).await
    }

    pub(super) async fn fill_up_to(&mut self, least: usize, most: usize) -> Result<()> {
        while self.half.buffer.len() < least {
            self.receive(if self.drained { Call::Waiting } else { Call::Buffered }, most).await?;
        }
        Ok(())
    }

    /// One call, which fills the buffer to at most `most`.
    pub(super) async fn receive(&mut self, call: Call, most: usize) -> Result<()> {
        let Lane { shared, attached, copier, .. } = self.lane;
        let Half { buffer, scatter, .. } = &mut self.half;
        // A socket that is shut down still gives what it had queued.
        if shared.stopped.is_cancelled() {
            return Err(Error::engine_stopped());
        }
        let (had, room) = (buffer.len(), buffer.make_room(most));
        let moved = match call {
            Call::InPlace => shared.stream.try_recv(scatter, buffer, room),
            Call::Buffered => shared.stream.try_recv(&mut Scatter::default(), buffer, room),
            Call::Waiting => attached.recv(buffer, room).await,
        };
        let moved = moved.map_err(broken)?;
        scatter.leave();
        self.drained = moved.drained;
        copier.share_thread(moved.bytes).await;
        if moved.bytes == 0 {
            return Ok(());
        }
        let now = Instant::now();
        *shared.heard_at.lock() = Some(now);
        // If a payload is making us wait, its sender must hear that it is moving. Only a payload is
        // received in place, or with a large `most`. But a header too must wait for all of its TLS record.
        if moved.drained
            && (call == Call::InPlace || most > SMALL || buffer.len() == had)
            && now - *self.waiting_since.get_or_insert(now) >= SIGN_OF_LIFE
        {
            self.waiting_since = Some(now);
            self.lane.owe(|owed| owed.sign_of_life = true)?;
        }
        Ok(())
    }
}

/// Waits until the stream is readable, or a caller has left bytes in the buffer. False if the stream has
/// failed, which the next receive shows again.
///
/// It spins first, while that pays. That also keeps the thread awake for the connection's actor.
async fn idle<'a>(
    lane: &'a Lane,
    spin: &mut Spin,
    wait: &mut Option<LocalBoxFuture<'a, io::Result<()>>>,
) -> bool {
    let (shared, driver, began) = (&lane.shared, &lane.copier.driver, Instant::now());
    let (mut now, mut next_turn) = (began, began + RUNTIME_TURN);
    let (mut has_bytes, mut is_open) = (false, true);
    let mut left_by_caller = pin!(shared.wake_reader.notified());
    // Our answers leave first.
    let mut must_yield = lane.owes_answers();
    // A caller that polls for its own answer needs the core more than we do.
    while !has_bytes && spin.goes_on(began, now) && !shared.reading.is_borrowed() {
        if must_yield {
            driver.yield_now().await;
            now = Instant::now();
            next_turn = now + RUNTIME_TURN;
        } else {
            now = spin.turn();
        }
        must_yield = driver.runnable.any() || now >= next_turn;
        has_bytes = left_by_caller.as_mut().enable()
            || (shared.stream.is_readable() && !shared.reading.is_borrowed());
    }
    while !has_bytes && is_open {
        tokio::select! {
            biased;
            () = &mut left_by_caller => has_bytes = true,
            // An operation in io_uring cannot be cancelled, so this wait is kept until it ends.
            result = wait.get_or_insert_with(|| lane.attached.ready(Direction::In)) => {
                (*wait, is_open, has_bytes) = (None, result.is_ok(), shared.stream.is_readable());
            }
        }
        now = Instant::now();
    }
    spin.waited(now - began);
    is_open
}
