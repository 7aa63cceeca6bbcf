//! What all parts of one fetch share, and the loop that tries again.

use std::sync::Arc;
use std::time::Duration;

use rustix_futex_sync::Mutex;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::options::{FetchOptions, FetchReport};
use crate::weights::buffers::Buffers;
use crate::weights::limits;
use crate::weights::messages::WantedVersion;
use crate::weights::scope::TaskScope;
use crate::weights::serve::Uploads;
use crate::{Error, ErrorKind, Progress, Result};

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

pub(super) struct FetchContext {
    pub(super) buffers: Arc<Buffers>,
    pub(super) addresses: Vec<String>,
    pub(super) wanted: WantedVersion,
    pub(super) options: FetchOptions,
    pub(super) uploads: Uploads,
    /// A permit for each byte.
    pub(super) staging: Semaphore,
    pub(super) tally: Mutex<Tally>,
}

#[derive(Default)]
pub(super) struct Tally {
    pub(super) report: FetchReport,
    /// The bytes that are known to be in place in this attempt.
    pub(super) done: u64,
    /// Some attempt has reached a source, and some attempt has begun to write.
    pub(super) was_answered: bool,
    pub(super) has_written: bool,
    /// In this attempt: the sources had different versions, and one failed after it had answered.
    pub(super) versions_differ: bool,
    pub(super) has_lost_source: bool,
    /// The addresses that have failed so. They are used only for what no other has.
    pub(super) failed: Vec<String>,
}

impl FetchContext {
    pub(super) fn new(
        buffers: &Arc<Buffers>,
        addresses: Vec<String>,
        name: &str,
        as_tensors: bool,
        options: FetchOptions,
    ) -> Result<Self> {
        if !(1..=limits::SOURCES).contains(&addresses.len()) {
            return Err(Error::invalid(format!(
                "a fetch takes 1 to {} sources, not {}",
                limits::SOURCES,
                addresses.len()
            )));
        }
        let versions = options.versions.unwrap_or((0, u64::MAX));
        Ok(Self {
            buffers: Arc::clone(buffers),
            addresses,
            wanted: WantedVersion {
                name: name.into(),
                as_tensors,
                versions,
                waits: options.waits,
                entries: None,
            },
            options,
            uploads: Uploads::new(0),
            staging: Semaphore::new(limits::STAGED_BYTES as usize),
            tally: Mutex::default(),
        })
    }

    /// Counts bytes that are now in place.
    pub(super) fn advance(&self, bytes: u64) {
        let mut tally = self.tally.lock();
        tally.done += bytes;
        let progress = Progress { done: tally.done, total: tally.report.len };
        drop(tally);
        self.options.progress.iter().for_each(|report| report(progress));
    }

    /// Runs attempts until one succeeds. Each has a scope of its own, which is ended if it fails. So nothing
    /// that it began can write after the next has begun.
    pub(super) async fn retry<T, F>(
        &self,
        scope: &TaskScope,
        attempt: impl Fn(TaskScope) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let (mut most_done, mut advanced_at, mut pause) = (0, None, FIRST_PAUSE);
        // An attempt that loses a source gets another try at once for each source, since another may have the same.
        let mut spare_tries = self.addresses.len();
        let mut last_error = None;
        let attempts = async {
            loop {
                let own = scope.child();
                let error = match attempt(own.clone()).await {
                    Ok(result) => return Ok(result),
                    Err(error) => error,
                };
                own.end().await;
                let (is_spare, patience) = {
                    let mut tally = self.tally.lock();
                    if tally.done > most_done {
                        (most_done, advanced_at) = (tally.done, None);
                    }
                    let verdict = (
                        tally.has_lost_source && spare_tries > 0 && blames_source(&error),
                        self.patience(&tally, &error),
                    );
                    (tally.done, tally.has_lost_source, tally.versions_differ) = (0, false, false);
                    verdict
                };
                if is_spare {
                    spare_tries -= 1;
                } else if advanced_at.get_or_insert_with(Instant::now).elapsed() < patience {
                    tokio::time::sleep(pause).await;
                    pause = LONGEST_PAUSE.min(2 * pause);
                } else {
                    return Err(error);
                }
                tracing::debug!(%error, "fetching again");
                last_error = Some(error);
            }
        };
        let Some(timeout) = self.options.timeout else { return attempts.await };
        let ended = tokio::time::timeout(timeout, attempts).await;
        ended.unwrap_or_else(|_| {
            let tally = self.tally.lock();
            let doing = match last_error {
                Some(error) if !tally.was_answered => format!("; the last try gave: {error}"),
                None if !tally.was_answered && self.options.waits => {
                    "; that version has not been published".into()
                }
                _ => String::new(),
            };
            Err(Error::timed_out(format!(
                "timed out after {timeout:?}, fetching {:?}{doing}",
                self.wanted.name
            )))
        })
    }

    /// How long after the last progress an error like this one is still worth another attempt.
    fn patience(&self, tally: &Tally, error: &Error) -> Duration {
        let may_pass = error.is_retryable() || error.kind() == ErrorKind::NotFound;
        if may_pass && self.options.waits && !tally.has_written {
            Duration::MAX
        } else if may_pass && tally.versions_differ {
            self.buffers.engine.config().timeout
        } else if error.is_retryable() && tally.was_answered {
            self.options.outage
        } else {
            Duration::ZERO
        }
    }
}

/// A version that is withdrawn cancels its transfers, and a folder that has changed gets new checksums.
fn blames_source(error: &Error) -> bool {
    error.is_retryable()
        || matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::ChecksumMismatch)
}
