//! One prepared transfer, which may be posted again once it has ended.

use std::time::{Duration, Instant};

use towline::{Batch, Connection, ErrorKind, Result, Transfer};

/// A caller that asks again within this time is doing nothing else.
const SPINNING: Duration = Duration::from_micros(50);
/// The longest that such a caller is kept in one call.
const LONGEST_WAIT: Duration = Duration::from_millis(1);

pub(crate) struct Request {
    connection: Connection,
    writes: bool,
    batch: Batch,
    /// Those that have not succeeded yet: the first parts of a long notification, and then the batch.
    running: Vec<Transfer>,
    /// When the caller last left a call, and since when it has been asking without a pause.
    asked: Option<(Instant, Instant)>,
}

impl Request {
    pub(crate) fn new(connection: Connection, writes: bool, batch: Batch) -> Self {
        Self { connection, writes, batch, running: Vec::new(), asked: None }
    }

    pub(crate) fn post(&mut self, mut notification: Vec<Vec<u8>>) {
        let batch = notification.pop().into_iter().fold(self.batch.clone(), Batch::notify);
        let start = if self.writes { Connection::write } else { Connection::read };
        self.running = notification.iter().map(|part| self.connection.notify(part)).collect();
        self.running.push(start(&self.connection, batch));
        self.asked = Some((Instant::now(), Instant::now()));
    }

    /// Whether it has succeeded. After an error the memory is quiet.
    ///
    /// NIXL has no call that waits, so its callers spin. That would take a core from the engine's threads.
    /// So a caller that spins waits here a little, and one that looks in now and then does not.
    pub(crate) fn check(&mut self) -> Result<bool> {
        let now = Instant::now();
        let spinning =
            self.asked.filter(|&(left, _)| now - left < SPINNING).map(|(_, since)| since);
        while let Some(transfer) = self.running.last_mut() {
            let wait =
                |since: Instant| transfer.wait_for((now - since).clamp(SPINNING, LONGEST_WAIT));
            match spinning.and_then(wait).or_else(|| transfer.result()) {
                Some(Ok(_)) => drop(self.running.pop()),
                Some(Err(error)) => return self.stop().and(Err(error)),
                None => break,
            }
        }
        self.asked = Some((Instant::now(), spinning.unwrap_or(now)));
        Ok(self.running.is_empty())
    }

    /// A fence: afterwards nothing touches the local blocks, and their later contents never leave.
    pub(crate) fn stop(&mut self) -> Result<()> {
        self.running.iter().for_each(Transfer::cancel);
        let mut errors = self.running.drain(..).filter_map(|transfer| transfer.wait().err());
        errors.find(|error| error.kind() == ErrorKind::FenceFailed).map_or(Ok(()), Err)
    }
}
