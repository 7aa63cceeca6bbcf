//! NIXL's notifications, which may be longer than Towline's. Each travels as one or more parts.
//!
//! A part begins with its message's number and whole length, 8 little-endian bytes each. One connection's
//! notifications arrive in the order in which they became ready, so the last part is the last to arrive.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix_futex_sync::Mutex;
use towline::{Connection, EngineId, Error, ErrorKind, Notification, Notifications, Result};

const HEADER: usize = 16;
const PART_BYTES: usize = (64 << 10) - HEADER;
const MESSAGE_BYTES: usize = 64 << 20;
/// The parts that one peer may have sent of messages that are not whole yet.
const UNFINISHED_BYTES: usize = 4 * MESSAGE_BYTES;
/// The parts that one call takes, so that it ends however fast they come.
const PARTS_A_CALL: usize = 1 << 16;

pub(crate) struct Inbox {
    stream: Notifications,
    /// Each peer's unfinished messages by their numbers, and the length of all their parts.
    unfinished: Mutex<HashMap<EngineId, (HashMap<u64, Vec<u8>>, usize)>>,
    next_number: AtomicU64,
}

fn split_header(part: &[u8]) -> Option<(u64, usize, &[u8])> {
    let (number, rest) = part.split_first_chunk()?;
    let (len, rest) = rest.split_first_chunk()?;
    Some((u64::from_le_bytes(*number), usize::from_le_bytes(*len), rest))
}

impl Inbox {
    pub(crate) fn new(stream: Notifications) -> Self {
        Self { stream, unfinished: Mutex::default(), next_number: AtomicU64::new(0) }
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

    /// Gives `deliver` each whole message. That of a failed transfer is dropped.
    pub(crate) fn take(&self, mut deliver: impl FnMut(&Connection, &[u8])) {
        let mut unfinished = self.unfinished.lock();
        for notification in std::iter::from_fn(|| self.stream.try_recv()).take(PARTS_A_CALL) {
            let (peer, connection, payload) = match notification {
                Notification::Arrived { peer, connection, payload, .. } => {
                    (peer, Some(connection), payload)
                }
                Notification::Failed { peer, payload, .. } => (peer, None, payload),
                Notification::PeerLost { peer, .. } => {
                    unfinished.remove(&peer);
                    continue;
                }
                _ => continue,
            };
            let Some((number, len, part)) = split_header(&payload) else { continue };
            let (messages, held) = unfinished.entry(peer).or_default();
            let mut message = messages.remove(&number).unwrap_or_default();
            *held -= message.len();
            message.extend_from_slice(part);
            match connection {
                Some(connection) if message.len() == len => deliver(&connection, &message),
                Some(_)
                    if part.len() == PART_BYTES && *held + message.len() <= UNFINISHED_BYTES =>
                {
                    *held += message.len();
                    messages.insert(number, message);
                }
                Some(_) => tracing::error!(%peer, "a long notification is lost"),
                None => {}
            }
        }
    }
}
