//! How a poller goes to sleep without missing a completion.

pub(crate) trait Completions {
    /// Handles some of those that are there. False if there were none.
    fn poll(&mut self) -> bool;

    /// Whether to poll again, after a poll that `found` something or did not.
    async fn keep_spinning(&mut self, found: bool) -> bool;

    /// Makes the next completion end `sleep`. Those that are there already do not.
    fn arm(&mut self);

    async fn sleep(&mut self);
}

/// Spins while that pays, and then sleeps until it may pay again.
pub(crate) async fn spin_then_sleep(source: &mut impl Completions) {
    let mut found = true;
    while found {
        while source.keep_spinning(found).await {
            found = source.poll();
        }
        source.arm();
        // What came between the last poll and arming rings no bell.
        found = source.poll();
    }
    source.sleep().await;
}
