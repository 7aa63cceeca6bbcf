//! NIXL's notifications, which may be longer than Towline's. Each travels as one or more parts.
//!
//! A part begins with its message's number and whole length, 8 little-endian bytes each. One connection's
//! notifications arrive in the order in which they became ready, so the last part is the last to arrive.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::future::poll_fn;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Poll, ready};

use futures::StreamExt;
use rustix_futex_sync::Mutex;
use towline::{Connection, ConnectionState, Error, ErrorKind, Notification, Notifications, Result};

const HEADER: usize = 16;
const PART_BYTES: usize = (64 << 10) - HEADER;
const MESSAGE_BYTES: usize = 64 << 20;
/// The parts that one connection may have brought of messages that are not whole yet.
const UNFINISHED_BYTES: usize = 4 * MESSAGE_BYTES;
/// The messages that are kept for a program that has never asked for any.
const UNASKED_BYTES: usize = 4 * MESSAGE_BYTES;
/// About what keeping a message costs beyond its length.
const MESSAGE_OVERHEAD: usize = 64;
/// The parts that one call takes, so that it ends however fast they come.
const PARTS_A_CALL: usize = 1 << 16;

type Message = (Connection, Vec<u8>);
/// One connection's unfinished messages by their numbers, and the length of all their parts.
type Unfinished = (BTreeMap<u64, Vec<u8>>, usize);

struct State {
    stream: Notifications,
    unfinished: HashMap<Connection, Unfinished>,
    /// What came before the program first asked, and its cost. It is `None` from then on.
    unasked: Option<(VecDeque<Message>, usize)>,
    has_dropped: bool,
}

pub(crate) struct Inbox {
    state: Mutex<State>,
    next_number: AtomicU64,
}

fn split_header(part: &[u8]) -> Option<(u64, usize, &[u8])> {
    let (number, rest) = part.split_first_chunk()?;
    let (len, rest) = rest.split_first_chunk()?;
    Some((u64::from_le_bytes(*number), usize::from_le_bytes(*len), rest))
}

impl State {
    /// The message that this part makes whole. That of a failed transfer is dropped.
    fn assemble(&mut self, notification: Notification) -> Option<Message> {
        let (connection, payload, has_failed) = match notification {
            Notification::Arrived { connection, payload, .. } => (connection, payload, false),
            Notification::Failed { connection, payload, .. } => (connection, payload, true),
            _ => return None,
        };
        let (number, len, part) = split_header(&payload)?;
        if part.len() == len {
            return (!has_failed).then(|| (connection, part.into()));
        }
        let (messages, held) = self.unfinished.entry(connection.clone()).or_default();
        let mut message = messages.remove(&number).unwrap_or_default();
        *held -= message.len();
        message.extend_from_slice(part);
        if has_failed || message.len() == len {
            return (!has_failed).then_some((connection, message));
        }
        if part.len() != PART_BYTES {
            tracing::error!(peer = connection.peer_address(), "a long notification is lost");
            return None;
        }
        *held += message.len();
        messages.insert(number, message);
        // The oldest are those whose sender gave up on them.
        while *held > UNFINISHED_BYTES {
            *held -= messages.pop_first()?.1.len();
        }
        None
    }

    fn keep(&mut self, notification: Notification) -> Option<()> {
        let (connection, message) = self.assemble(notification)?;
        let (messages, cost) = self.unasked.as_mut()?;
        *cost += message.len() + MESSAGE_OVERHEAD;
        messages.push_back((connection, message));
        while *cost > UNASKED_BYTES {
            *cost -= messages.pop_front()?.1.len() + MESSAGE_OVERHEAD;
            if !std::mem::replace(&mut self.has_dropped, true) {
                tracing::warn!("this agent has never asked for notifications, so the oldest go");
            }
        }
        Some(())
    }
}

impl Inbox {
    pub(crate) fn new(stream: Notifications) -> Self {
        let (unfinished, unasked) = (HashMap::new(), Some(Default::default()));
        let state = Mutex::new(State { stream, unfinished, unasked, has_dropped: false });
        Self { state, next_number: AtomicU64::new(0) }
    }

    /// The parts in which to send a message. There is at least one.
    pub(crate) fn parts_of(&self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        let (number, len) = (self.next_number.fetch_add(1, Ordering::Relaxed), message.len());
        if len > MESSAGE_BYTES {
            let why =
                format!("a notification of {len} bytes is above the limit of {MESSAGE_BYTES}");
            return Err(Error::new(ErrorKind::LimitExceeded, why));
        }
        let parts = message.chunks(PART_BYTES).chain(message.is_empty().then_some(message));
        Ok(parts.map(|part| [&number.to_le_bytes(), &len.to_le_bytes(), part].concat()).collect())
    }

    /// Empties the engine's queue until the program first asks. Ray attaches a notification to every
    /// transfer and reads none, so its transfers would otherwise stop once that queue was full.
    pub(crate) async fn keep_until_asked(&self) {
        let keep_one = |cx: &mut std::task::Context<'_>| {
            let mut state = self.state.lock();
            if state.unasked.is_none() {
                return Poll::Ready(false);
            }
            let next = ready!(state.stream.poll_next_unpin(cx));
            Poll::Ready(next.map(|notification| state.keep(notification)).is_some())
        };
        while poll_fn(keep_one).await {}
    }

    /// Gives `deliver` each whole message.
    pub(crate) fn take(&self, mut deliver: impl FnMut(&Connection, &[u8])) {
        let mut state = self.state.lock();
        for (connection, message) in state.unasked.take().unwrap_or_default().0 {
            deliver(&connection, &message);
        }
        // A connection that has closed may still have parts in the queue, but no more will join them.
        let is_closed = |it: &&Connection| it.state() == ConnectionState::Closed;
        let closed: Vec<_> = state.unfinished.keys().filter(is_closed).cloned().collect();
        for _ in 0..PARTS_A_CALL {
            let Some(notification) = state.stream.try_recv() else {
                return closed.iter().for_each(|it| drop(state.unfinished.remove(it)));
            };
            if let Some((connection, message)) = state.assemble(notification) {
                deliver(&connection, &message);
            }
        }
    }
}
