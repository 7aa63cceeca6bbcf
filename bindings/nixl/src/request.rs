//! One prepared transfer, which may be posted again once it has ended.

use std::sync::Arc;
use std::time::{Duration, Instant};

use towline::{Batch, Connection, Result};

use crate::peers::{Peer, Running};

/// A caller that asks again within this time is doing nothing else.
const SPINNING: Duration = Duration::from_micros(50);
/// The longest that such a caller is kept in one call, if that holds up no other thread.
const LONGEST_WAIT: Duration = Duration::from_millis(1);

pub(crate) struct Request {
    peer: Arc<Peer>,
    batch: Batch,
    /// The first parts of a long notification, and then the batch.
    running: Arc<Running>,
    /// When the caller last left a call, and since when it has been asking without a pause.
    asked: Option<(Instant, Instant)>,
}

impl Request {
    pub(crate) fn new(peer: Arc<Peer>, writes: bool, batch: Batch) -> Self {
        Self { running: peer.add_request(writes), peer, batch, asked: None }
    }

    pub(crate) fn post(&mut self, mut notification: Vec<Vec<u8>>) {
        let batch = notification.pop().into_iter().fold(self.batch.clone(), Batch::notify);
        let start = if self.running.writes { Connection::write } else { Connection::read };
        let (connection, mut transfers) = (&self.peer.connection, self.running.transfers.lock());
        transfers.clear();
        transfers.extend(notification.iter().map(|part| connection.notify(part)));
        transfers.push(start(connection, batch));
        let now = Instant::now();
        self.asked = Some((now, now));
    }

    /// Whether it has succeeded. After an error the memory is quiet.
    ///
    /// NIXL has no call that waits, so its callers spin. That would take a core from the engine's threads.
    /// So a caller that spins waits here a little, and one that looks in now and then does not.
    pub(crate) fn check(&mut self, holds_up_others: bool) -> Result<bool> {
        let now = Instant::now();
        let spinning =
            self.asked.filter(|&(left, _)| now - left < SPINNING).map(|(_, since)| since);
        let longest = if holds_up_others { SPINNING } else { LONGEST_WAIT };
        let mut transfers = self.running.transfers.lock();
        while let Some(transfer) = transfers.last_mut() {
            let wait = |since: Instant| transfer.wait_for((now - since).clamp(SPINNING, longest));
            match spinning.and_then(wait).or_else(|| transfer.result()) {
                Some(Ok(_)) => drop(transfers.pop()),
                Some(Err(error)) => {
                    drop(transfers);
                    return self.stop().and(Err(error));
                }
                None => break,
            }
        }
        self.asked = (!transfers.is_empty()).then(|| (Instant::now(), spinning.unwrap_or(now)));
        Ok(transfers.is_empty())
    }

    pub(crate) fn stop(&self) -> Result<()> {
        self.peer.stop(&self.running)
    }
}
