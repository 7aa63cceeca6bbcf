//! How a poller goes to sleep without missing a completion: it arms the queue, polls once more, and only
//! then sleeps.

pub(crate) trait Completions {
    /// Handles some of the completions that are ready. False if there were none.
    fn poll(&mut self) -> bool;

    /// Whether to poll again, after a poll that `found` something or did not.
    async fn keep_spinning(&mut self, found: bool) -> bool;

    /// Makes the next completion end `sleep`. Completions that are there already do not end it.
    fn arm(&mut self);

    async fn sleep(&mut self);
}

/// Polls for as long as `keep_spinning` says so, and then sleeps until the next completion.
pub(crate) async fn spin_then_sleep(source: &mut impl Completions) {
    let mut found = true;
    while found {
        while source.keep_spinning(found).await {
            found = source.poll();
        }
        source.arm();
        // A completion that came between the last poll and arming raises no event, so poll again.
        found = source.poll();
    }
    source.sleep().await;
}
