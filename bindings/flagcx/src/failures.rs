//! Decides which `SendNotif` must fail, so that no notification announces a failed transfer.
//!
//! `XferStatus` says only that a transfer has ended, and callers then announce it to the peer. A
//! notification does not name its transfer. So none is sent while any failure on its connection is
//! unreported. A thread that has seen a failed transfer end also gets that error itself, even if another
//! thread has had it.

use std::collections::{BTreeMap, HashMap};
use std::thread::{self, ThreadId};

use towline::{Error, Result};

/// Bounds each map, for a caller that sends no notifications.
const KEPT: usize = 1 << 16;

type ById = BTreeMap<u64, Error>;

/// A connection's failed transfers. Each fails one notification.
#[derive(Default)]
pub(crate) struct Failures {
    /// The failures that no call has reported since they happened, or since `XferStatus` last showed
    /// them.
    unreported: ById,
    /// For each thread: the failures that `XferStatus` has shown it as ended, and that it has yet to be
    /// given.
    owed: HashMap<ThreadId, ById>,
    owed_in_all: usize,
}

impl Failures {
    pub(crate) fn happened(&mut self, id: u64, error: Error) {
        if self.unreported.len() < KEPT {
            self.unreported.insert(id, error);
        }
    }

    pub(crate) fn seen(&mut self, id: u64, error: Error) {
        // Mark it as unreported again. The notification that follows may come from any thread, even if an
        // earlier one was refused.
        self.happened(id, error.clone());
        if self.owed_in_all >= KEPT {
            // Drop the longest list, which most likely belongs to a thread that never notifies.
            let fullest =
                self.owed.iter().max_by_key(|(_, owed)| owed.len()).map(|(&thread, _)| thread);
            self.owed_in_all -=
                fullest.and_then(|thread| self.owed.remove(&thread)).map_or(0, |owed| owed.len());
        }
        let owed = self.owed.entry(thread::current().id()).or_default();
        self.owed_in_all += usize::from(owed.insert(id, error).is_none());
    }

    pub(crate) fn reported(&mut self, id: u64) {
        self.unreported.remove(&id);
        let this_thread = thread::current().id();
        let Some(owed) = self.owed.get_mut(&this_thread) else { return };
        self.owed_in_all -= usize::from(owed.remove(&id).is_some());
        if owed.is_empty() {
            self.owed.remove(&this_thread);
        }
    }

    /// Fails with one of the failures that this thread has seen end, if there is any.
    pub(crate) fn report_own(&mut self) -> Result<()> {
        let first = self.owed.get(&thread::current().id()).and_then(ById::first_key_value);
        let Some((id, error)) = first.map(|(&id, error)| (id, refusal(id, error))) else {
            return Ok(());
        };
        self.reported(id);
        Err(error)
    }

    /// Fails with any unreported failure. A thread that has seen that transfer end will still get the
    /// error too.
    pub(crate) fn report_any(&mut self) -> Result<()> {
        self.unreported.pop_first().map_or(Ok(()), |(id, error)| Err(refusal(id, &error)))
    }
}

fn refusal(id: u64, error: &Error) -> Error {
    Error::new(error.kind(), format!("not sent, because transfer {id} failed: {error}"))
}
