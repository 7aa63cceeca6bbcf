//! The shortcut: a caller sends a short transfer down an idle lane 0 itself. If it then blocks, it
//! takes the answer too, and no other thread of its process wakes.
//!
//! It knows only the plain case. Anything else, from a refusal to a slow peer, makes the transfer an
//! ordinary one: its ticket goes to the actor, and its slice to the lane. So credit, timeouts and
//! recovery exist once.
//!
//! | Who | May, under the lock |
//! |---|---|
//! | A caller | send, while the actor's terms hold and both halves of the lane rest; look for the answer, while the flight is here |
//! | A half of the lane | rest, between frames; resume, which takes the flight over |
//! | The actor | change the terms; take the ticket, and leave the rest of the flight |
//!
//! Nothing blocks under the lock, and no caller's waker runs under it. A caller that finds it taken
//! goes the ordinary way.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix_futex_sync::Mutex;
use tokio::sync::Notify;

use super::buffer::SMALL;
use super::channel::{BUFFERED_PAYLOAD, Port};
use super::{Buffer, Direction};
use crate::memory::Scatter;
use crate::protocol::{Event, Job, JobId, Slice, Terms, Ticket, Work};
use crate::wakers;
use crate::wire::frame::{HEADER, Header};

/// While the shortcut is in use, the actor takes over whatever is in flight this often.
pub(crate) const SHORTCUT_PATROL: Duration = Duration::from_millis(10);
const MOST_BLOCKS: usize = 256;

#[derive(Default)]
pub(crate) struct Shortcut {
    state: Mutex<State>,
    /// A caller is looking for its answer, so the lane is not woken by it. Changed under the lock.
    is_hushed: AtomicBool,
}

#[derive(Default)]
struct State {
    terms: Option<Terms>,
    lane: Option<Entrance>,
    flight: Option<Flight>,
    patrol: Patrol,
    /// The rest of a frame that the channel had no room for. The writer sends it first.
    unsent: Buffer,
    answer: Vec<u8>,
    scatter: Scatter,
}

struct Entrance {
    port: Port,
    wake_writer: Arc<Notify>,
    /// For each half, by its direction.
    is_resting: [bool; 2],
    /// The tag under which the lane will file its next slice. `None` while it awaits an answer.
    tag: Option<u64>,
}

struct Flight {
    slice: Slice,
    tag: u64,
    /// Until the actor has it.
    ticket: Option<Ticket>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Patrol {
    #[default]
    Off,
    Last,
    GoesOn,
}

impl Flight {
    /// This comes before any other event about the job's slice.
    fn hand_ticket_over(&mut self) {
        if let Some(ticket) = self.ticket.take() {
            self.slice.job.ledger.tell(Event::Departed(ticket));
        }
    }
}

fn is_short(job: &Job) -> bool {
    matches!(job.work, Work::Write | Work::Read)
        && job.notice.is_none()
        && (1..=BUFFERED_PAYLOAD as u64).contains(&job.plan.bytes())
        && job.plan.pushed() <= MOST_BLOCKS
        && job.plan.is_at_hand()
}

/// The caller's side.
impl Shortcut {
    /// Gives the ticket back if the job must go the ordinary way.
    pub(crate) fn start(&self, ticket: Ticket) -> Result<(), Ticket> {
        if is_short(&ticket) { wakers::postponed(|| self.send(ticket)) } else { Err(ticket) }
    }

    fn send(&self, ticket: Ticket) -> Result<(), Ticket> {
        let Some(mut state) = self.state.try_lock() else { return Err(ticket) };
        let State {
            terms: Some(terms),
            lane: Some(Entrance { port, wake_writer, is_resting: [true, true], tag: Some(tag) }),
            flight: flight @ None,
            patrol,
            unsent,
            scatter,
            ..
        } = &mut *state
        else {
            return Err(ticket);
        };
        if unsent.len() > 0 || !terms.admit(&ticket) {
            return Err(ticket);
        }
        let slice = Slice::whole(Arc::clone(&ticket));
        if matches!(ticket.work, Work::Write) {
            slice.place(scatter);
        }
        if !scatter.enter() {
            scatter.clear();
            return Err(ticket);
        }
        let payload = scatter.remaining();
        slice.encode_request(*tag, &mut unsent.bytes);
        scatter.copy_out(&mut unsent.bytes, payload);
        scatter.clear();
        // If the channel has broken, the writer will find that out again.
        if port.send(unsent, scatter).is_err() || unsent.len() > 0 {
            wake_writer.notify_one();
        }
        ticket.ledger.bytes_sent.fetch_add(payload as u64, Ordering::Relaxed);
        *patrol = match patrol {
            Patrol::Off => {
                ticket.ledger.tell(Event::ShortcutTaken);
                Patrol::Last
            }
            _ => Patrol::GoesOn,
        };
        tracing::trace!(id = ticket.id, "took the shortcut");
        *flight = Some(Flight { slice, tag: *tag, ticket: Some(ticket) });
        Ok(())
    }

    pub(crate) fn collector(self: &Arc<Self>, job: JobId) -> Collector {
        Collector { shortcut: Arc::clone(self), job, has_hushed: false }
    }

    /// Ends the flight if its answer is at the front of the channel. True if that may yet happen.
    fn collect(&self, state: &mut State) -> bool {
        let State {
            lane: Some(lane),
            flight: Some(Flight { slice, tag, .. }),
            answer,
            scatter,
            ..
        } = state
        else {
            return false;
        };
        let (expected, payload) = match slice.job.work {
            Work::Write => (Header::done(*tag, 0), 0),
            _ => (Header::data(*tag, slice.cut.bytes() as u32), slice.cut.bytes() as usize),
        };
        if lane.port.peek(answer, HEADER + payload).is_err()
            || answer.first_chunk().is_some_and(|header| *header != expected.encode())
        {
            return false;
        } else if answer.len() < HEADER + payload {
            return true;
        }
        if payload > 0 {
            slice.place(scatter);
        }
        let is_taken = scatter.enter() && lane.port.skip(answer).is_ok();
        if is_taken {
            scatter.copy_in(&answer[HEADER..]);
            slice.job.ledger.bytes_received.fetch_add(payload as u64, Ordering::Relaxed);
        }
        scatter.clear();
        if let Some(mut flight) = state.flight.take_if(|_| is_taken) {
            flight.slice.count_down();
            // A cancel may have come first, and the actor must hear of every failure.
            if flight.ticket.as_ref().is_none_or(|job| !matches!(job.outcome(), Some(Ok(())))) {
                flight.hand_ticket_over();
                flight.slice.report(Ok(()));
            }
        }
        false
    }

    fn is_hushed(&self) -> bool {
        self.is_hushed.load(Ordering::Relaxed)
    }

    fn hush(&self, state: &State, hushed: bool) {
        if self.is_hushed() != hushed {
            self.is_hushed.store(hushed, Ordering::Relaxed);
            state.lane.iter().for_each(|lane| lane.port.hush(hushed));
        }
    }
}

/// Looks for one transfer's answer. Once it is dropped, the lane does.
pub(crate) struct Collector {
    shortcut: Arc<Shortcut>,
    job: JobId,
    has_hushed: bool,
}

impl Collector {
    fn is_in_flight(&self, state: &State) -> bool {
        state.flight.as_ref().is_some_and(|flight| flight.slice.job.id == self.job)
    }

    /// True if another look may bring the answer.
    pub(crate) fn look(&mut self) -> bool {
        wakers::postponed(|| self.look_under_lock())
    }

    fn look_under_lock(&mut self) -> bool {
        let Some(mut state) = self.shortcut.state.try_lock() else { return true };
        self.has_hushed = self.is_in_flight(&state) && {
            self.shortcut.hush(&state, true);
            let goes_on = self.shortcut.collect(&mut state);
            self.shortcut.hush(&state, goes_on);
            goes_on
        };
        self.has_hushed
    }
}

impl Drop for Collector {
    fn drop(&mut self) {
        if let Some(state) = self.has_hushed.then(|| self.shortcut.state.lock())
            && self.is_in_flight(&state)
        {
            self.shortcut.hush(&state, false);
        }
    }
}

/// The actor's side.
impl Shortcut {
    /// Afterwards the actor's events tell of every job that has taken the shortcut and not succeeded.
    pub(crate) fn declare(&self) {
        self.state.lock().flight.iter_mut().for_each(Flight::hand_ticket_over);
    }

    /// Also does what `declare` does.
    pub(crate) fn set_terms(&self, terms: Option<Terms>) {
        self.state.lock().terms = terms;
        self.declare();
    }

    /// Puts a transfer that nobody attends to under its timeouts. True if another patrol must follow.
    pub(crate) fn patrol(&self) -> bool {
        let mut state = self.state.lock();
        state.flight.iter_mut().for_each(Flight::hand_ticket_over);
        // Its caller may have lost its core.
        self.hush(&state, false);
        let goes_on = state.patrol == Patrol::GoesOn;
        state.patrol = if goes_on { Patrol::Last } else { Patrol::Off };
        if !goes_on {
            state.answer = Vec::new();
            if state.unsent.len() == 0 && state.unsent.bytes.capacity() > SMALL {
                state.unsent = Buffer::default();
            }
        }
        goes_on
    }
}

/// The lane's side. Dropping it shuts callers out.
pub(super) struct Opening(Arc<Shortcut>);

impl Opening {
    pub(super) fn new(shortcut: Arc<Shortcut>, port: Port, wake_writer: Arc<Notify>) -> Self {
        let entrance = Entrance { port, wake_writer, is_resting: [false; 2], tag: None };
        shortcut.state.lock().lane = Some(entrance);
        Self(shortcut)
    }

    pub(super) fn is_hushed(&self) -> bool {
        self.0.is_hushed()
    }

    /// The half has no part of a frame, and will not touch the channel before it resumes.
    pub(super) fn rest(&self, half: Direction, tag: Option<u64>) {
        if let Some(lane) = &mut self.0.state.lock().lane {
            (lane.is_resting[half as usize], lane.tag) = (true, tag);
        }
    }

    /// Gives the slice that a caller has sent, to be filed under the tag of the last `rest`. The writer
    /// gives its empty buffer for the rest of that frame.
    pub(super) fn resume(&self, half: Direction, buffer: Option<&mut Buffer>) -> Option<Slice> {
        let mut state = self.0.state.lock();
        state.lane.iter_mut().for_each(|lane| lane.is_resting[half as usize] = false);
        self.0.hush(&state, false);
        if let Some(buffer) = buffer.filter(|_| state.unsent.len() > 0) {
            *buffer = std::mem::take(&mut state.unsent);
        }
        let mut flight = state.flight.take()?;
        flight.hand_ticket_over();
        Some(flight.slice)
    }
}

impl Drop for Opening {
    fn drop(&mut self) {
        // Only after a panic is a flight left, since the reader resumes before it ends.
        self.resume(Direction::In, None);
        let mut state = self.0.state.lock();
        (state.lane, state.unsent) = Default::default();
    }
}
