//! Which `SendNotif` must fail.
//!
//! `XferStatus` says only that a transfer has ended, and callers then announce it. So the notification
//! that follows a failed transfer fails too, while those that follow other transfers go through.

use std::collections::BTreeMap;
use std::thread::{self, ThreadId};

use towline::{Error, Result};

/// One is enough to fail a notification, so more need not be kept for a caller that sends none.
const KEPT: usize = 1024;

/// A connection's failed transfers that the caller has not been told of, by id.
#[derive(Default)]
pub(crate) struct Failures(BTreeMap<u64, Failure>);

struct Failure {
    error: Error,
    /// The thread to which `XferStatus` said that it had ended.
    seen_by: Option<ThreadId>,
    told_another: bool,
}

impl Failures {
    pub(crate) fn happened(&mut self, id: u64, error: Error) {
        if self.0.len() < KEPT || self.0.values().all(|failure| failure.told_another) {
            self.0.insert(id, Failure { error, seen_by: None, told_another: false });
        }
    }

    pub(crate) fn seen(&mut self, id: u64, error: Error) {
        let seen_by = Some(thread::current().id());
        if self.0.len() < KEPT || !self.0.values().any(|failure| failure.seen_by == seen_by) {
            self.0.insert(id, Failure { error, seen_by, told_another: false });
        }
    }

    pub(crate) fn told(&mut self, id: u64) {
        self.0.remove(&id);
    }

    /// Tells of those that this thread has seen end.
    pub(crate) fn tell_own(&mut self) -> Result<()> {
        let this_thread = Some(thread::current().id());
        let own: Vec<_> =
            self.0.extract_if(.., |_, failure| failure.seen_by == this_thread).collect();
        own.first().map_or(Ok(()), |(id, failure)| Err(refusal(*id, &failure.error)))
    }

    /// Tells of any, once each. One that another thread has seen stays for that thread's notification.
    pub(crate) fn tell_any(&mut self) -> Result<()> {
        let untold = self.0.iter().find(|(_, failure)| !failure.told_another);
        let outcome = untold.map_or(Ok(()), |(&id, failure)| Err(refusal(id, &failure.error)));
        self.0.retain(|_, failure| {
            failure.told_another = true;
            failure.seen_by.is_some()
        });
        outcome
    }
}

fn refusal(id: u64, error: &Error) -> Error {
    Error::new(error.kind(), format!("not sent, because transfer {id} failed: {error}"))
}
