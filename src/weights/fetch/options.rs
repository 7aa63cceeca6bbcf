//! What a caller gives to a fetch, and what it gets back.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::Progress;
use crate::weights::scope::EndOnDrop;
use crate::weights::serve::Uploads;
use crate::weights::shared::Handles;

/// Which version to fetch, and how. By default it is the newest that is published now.
#[derive(Clone, Default)]
#[must_use]
pub struct FetchOptions {
    pub(super) versions: Option<(u64, u64)>,
    pub(super) identities: Option<Vec<u128>>,
    pub(super) waits: bool,
    pub(super) shares: bool,
    pub(super) takes_subset: bool,
    pub(super) timeout: Option<Duration>,
    pub(super) outage: Duration,
    pub(super) progress: Option<Arc<dyn Fn(Progress) + Send + Sync>>,
}

impl FetchOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes exactly this version.
    pub fn version(self, version: u64) -> Self {
        Self { versions: Some((version, version)), ..self }
    }

    /// Takes exactly what was described, so that several fetches of subsets make one whole. A number alone would
    /// not ensure that: a trainer that restarts may use it again, and a folder has none.
    pub fn described(self, description: &super::Description) -> Self {
        Self {
            identities: Some(description.identities.clone()),
            ..self.version(description.version)
        }
    }

    /// [Waits](Self::wait) for a version above this one, and takes the newest.
    pub fn newer_than(self, version: u64) -> Self {
        Self { versions: Some((version.saturating_add(1), u64::MAX)), waits: true, ..self }
    }

    /// Waits until the sources listen and have published the version, where it would otherwise fail.
    pub fn wait(self) -> Self {
        Self { waits: true, ..self }
    }

    /// Fetches from other readers that share the same slices, and passes on what it has to them.
    ///
    /// It listens on a port of its own for that. It goes on sharing until the [`Fetched`] is dropped, a later
    /// fetch writes the same memory, or the version is withdrawn.
    pub fn share(self) -> Self {
        Self { shares: true, ..self }
    }

    /// Lets the version have tensors that the destination lacks.
    pub fn subset(self) -> Self {
        Self { takes_subset: true, ..self }
    }

    /// Fails with [`TimedOut`](crate::ErrorKind::TimedOut) if the whole call takes longer than this.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Once a source has answered, keeps trying through an outage of up to this long.
    pub fn retry_for(self, outage: Duration) -> Self {
        Self { outage, ..self }
    }

    /// Calls `report` on one of the engine's threads as bytes come to be in place. It must not block.
    pub fn progress(self, report: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { progress: Some(Arc::new(report)), ..self }
    }
}

impl fmt::Debug for FetchOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FetchOptions")
            .field("versions", &self.versions)
            .field("shares", &self.shares)
            .finish_non_exhaustive()
    }
}

/// What a fetch has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct FetchReport {
    /// The version that is now in place.
    pub version: u64,
    /// The size of what was asked for.
    pub len: u64,
    /// The bytes of values and deltas that came from publishers.
    pub from_publishers: u64,
    /// The bytes that came from other readers.
    pub from_sharers: u64,
    /// For a folder, how many of its files and links the publisher does not serve.
    pub left_out: u64,
}

/// A fetch that has succeeded. If it shares, it does so until this is dropped.
pub struct Fetched {
    pub(super) report: FetchReport,
    pub(super) uploads: Uploads,
    pub(super) scope: EndOnDrop,
    pub(super) _handles: Arc<Handles>,
}

impl Fetched {
    /// The version that is now in place.
    pub fn version(&self) -> u64 {
        self.report.version
    }

    /// What moved, and from where.
    pub fn report(&self) -> FetchReport {
        self.report
    }

    /// Whether other readers can still fetch from it.
    pub fn is_sharing(&self) -> bool {
        !self.scope.0.is_idle()
    }

    /// Waits until no other reader is connected, or none has asked for anything for `idle`.
    ///
    /// Cancel-safe.
    pub async fn until_unneeded(&self, idle: Duration) {
        let mut readers = self.uploads.subscribe();
        let waiting = self.scope.0.spawn(async move {
            while *readers.borrow_and_update() > 0
                && matches!(tokio::time::timeout(idle, readers.changed()).await, Ok(Ok(())))
            {
            }
            Ok(())
        });
        let _ = waiting.await;
    }

    /// Stops sharing. It begins at the call, and when the future ends no later contents can leave.
    pub fn stop_sharing(&self) -> impl Future<Output = ()> + Send + use<> {
        self.scope.0.end()
    }
}

impl fmt::Debug for Fetched {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Fetched").field(&self.report).finish()
    }
}
