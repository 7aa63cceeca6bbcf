//! Logs the first time that an engine falls from each direct way to a slower one.

use std::fmt::Display;
use std::sync::Once;

pub(super) struct FallbackLog {
    export: Once,
    import: Once,
    host: Once,
}

impl FallbackLog {
    pub(super) fn new() -> Self {
        Self { export: Once::new(), import: Once::new(), host: Once::new() }
    }

    pub(super) fn no_export(&self, reason: impl Display) {
        self.export.call_once(|| {
            tracing::warn!(%reason, "a peer on this host cannot open some of our GPU memory, which moves by RDMA or is staged")
        });
    }

    pub(super) fn no_import(&self, reason: impl Display) {
        self.import.call_once(|| {
            tracing::warn!(%reason, "some GPU memory of a peer on this host cannot be opened, and moves by RDMA or is staged")
        });
    }

    /// That is usual in containers, and costs little.
    pub(super) fn no_host_pull(&self, reason: impl Display) {
        self.host.call_once(|| {
            tracing::info!(%reason, "some memory of a peer on this host is copied twice, through a ring")
        });
    }
}
