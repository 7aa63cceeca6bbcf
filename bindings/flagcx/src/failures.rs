//! Which `SendNotif` must fail.
//!
//! `XferStatus` says only that a transfer has ended, and callers then announce it. A notification does
//! not name its transfer. So none goes out while any failure on its connection is untold, and a thread
//! that has seen a failed transfer end is told of that one even if another thread has been.

use std::collections::{BTreeMap, HashMap};
use std::thread::{self, ThreadId};

use towline::{Error, Result};

/// Bounds each map, for a caller that sends no notifications.
const KEPT: usize = 1 << 16;

type ById = BTreeMap<u64, Error>;

/// A connection's failed transfers. Each fails one notification.
#[derive(Default)]
pub(crate) struct Failures {
    /// Those that no call has reported since they happened, or since `XferStatus` last showed them.
    untold: ById,
    /// Those that `XferStatus` has shown to a thread as ended, and that it has not been told of.
    owed: HashMap<ThreadId, ById>,
    owed_in_all: usize,
}

impl Failures {
    pub(crate) fn happened(&mut self, id: u64, error: Error) {
        if self.untold.len() < KEPT {
            self.untold.insert(id, error);
        }
    }

    pub(crate) fn seen(&mut self, id: u64, error: Error) {
        // The notification that follows may come from any thread, even if an earlier one was refused.
        self.happened(id, error.clone());
        if self.owed_in_all >= KEPT {
            // The fullest is most likely that of a thread that never notifies.
            let fullest =
                self.owed.iter().max_by_key(|(_, owed)| owed.len()).map(|(&thread, _)| thread);
            self.owed_in_all -=
                fullest.and_then(|thread| self.owed.remove(&thread)).map_or(0, |owed| owed.len());
        }
        let owed = self.owed.entry(thread::current().id()).or_default();
        self.owed_in_all += usize::from(owed.insert(id, error).is_none());
    }

    pub(crate) fn told(&mut self, id: u64) {
        self.untold.remove(&id);
        let this_thread = thread::current().id();
        let Some(owed) = self.owed.get_mut(&this_thread) else { return };
        self.owed_in_all -= usize::from(owed.remove(&id).is_some());
        if owed.is_empty() {
            self.owed.remove(&this_thread);
        }
    }

    /// Tells of one that this thread has seen end.
    pub(crate) fn tell_own(&mut self) -> Result<()> {
        let first = self.owed.get(&thread::current().id()).and_then(ById::first_key_value);
        let Some((id, error)) = first.map(|(&id, error)| (id, refusal(id, error))) else {
            return Ok(());
        };
        self.told(id);
        Err(error)
    }

    /// Tells of any one. If another thread has seen it, that is still told too.
    pub(crate) fn tell_any(&mut self) -> Result<()> {
        self.untold.pop_first().map_or(Ok(()), |(id, error)| Err(refusal(id, &error)))
    }
}

fn refusal(id: u64, error: &Error) -> Error {
    Error::new(error.kind(), format!("not sent, because transfer {id} failed: {error}"))
}
