//! The checks, in the first process. Each fails with the promise that was broken.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use towline::{Access, Batch, Connection, Descriptor, Engine, ErrorKind, Notification, Region};

use super::memory::{self, LEN};
use super::peer::{FLOOD, VERIFY};
use crate::cli::child::Child;

/// They take each way through a GPU's kernel, and its driver's own copies.
const BLOCK_LENGTHS: [u64; 5] = [8 << 10, 1024, 1001, 5004, 2 << 20];

pub struct Checks {
    pub engine: Engine,
    pub region: Region,
    pub peer: Connection,
    pub remote: Descriptor,
}

impl Checks {
    /// Says how the bytes went.
    pub async fn run(self, child: Child) -> Result<String> {
        for (seed, block) in (0..).zip(BLOCK_LENGTHS) {
            self.read(seed, block)
                .await
                .with_context(|| format!("reading blocks of {block} bytes"))?;
            self.write(seed + 1, block)
                .await
                .with_context(|| format!("writing blocks of {block} bytes"))?;
        }
        let way = self.way();
        self.cancel().await.context("cancelling a read")?;
        self.revoke(&child).await.context("revoking a grant of a frozen peer")?;
        self.lose(child).await.context("losing the peer")?;
        Ok(way)
    }

    fn way(&self) -> String {
        let stats = self.peer.stats();
        let used = stats.rails.iter().filter(|rail| rail.bytes > 0);
        let rails: Vec<_> = used.map(|rail| format!("{} to {}", rail.local, rail.remote)).collect();
        match (self.region.gpu(), stats.bytes_pulled > 0) {
            _ if !rails.is_empty() => format!("by {}", rails.join(", ")),
            (Some(_), true) => "by IPC".into(),
            (Some(_), false) => "staged through the host".into(),
            (None, true) => "in one copy".into(),
            (None, false) if stats.encrypted => "encrypted".into(),
            (None, false) => "in two copies".into(),
        }
    }

    /// The whole region, last block first, so that none merge.
    fn all(&self, block: u64) -> Batch {
        let mut batch = Batch::new();
        for at in (0..LEN.div_ceil(block)).rev().map(|index| index * block) {
            batch.push(&self.region, at, &self.remote, at, block.min(LEN - at));
        }
        batch
    }

    async fn answer(&self) -> Result<String> {
        match self.engine.notifications().recv().await {
            Some(Notification::Arrived { payload, .. }) => Ok(String::from_utf8(payload)?),
            other => bail!("the second process has not answered: {other:?}"),
        }
    }

    async fn read(&self, seed: u8, block: u64) -> Result<()> {
        memory::fill(&self.region, !seed)?;
        self.peer.read(self.all(block)).await?;
        memory::verify(&self.region, seed)
    }

    /// The peer looks as soon as it is notified, which must be after the bytes.
    async fn write(&self, seed: u8, block: u64) -> Result<()> {
        memory::fill(&self.region, seed)?;
        self.peer.write(self.all(block).notify([VERIFY, seed])).await?;
        let wrong = self.answer().await?;
        ensure!(wrong.is_empty(), "when the notification came, {wrong}");
        Ok(())
    }

    async fn cancel(&self) -> Result<()> {
        let mut batch = Batch::new();
        (0..4096).for_each(|_| batch.push(&self.region, 0, &self.remote, 0, LEN));
        let read = self.peer.read(batch);
        until(|| read.progress().done > 0 || read.result().is_some()).await;
        read.cancel();
        ends_with(read.await, ErrorKind::Cancelled)?;
        memory::fill(&self.region, 100)?;
        // What was still on its way has arrived by the end of this.
        self.peer.read(Batch::single(&self.engine.alloc(LEN)?, 0, &self.remote, 0, LEN)).await?;
        memory::verify(&self.region, 100).context("bytes have landed after the error")
    }

    async fn revoke(&self, child: &Child) -> Result<()> {
        let (grant, before) =
            (self.region.grant(.., Access::Write)?, self.peer.stats().bytes_received);
        self.peer.notify([&[FLOOD], &grant.descriptor().to_bytes()[..]].concat()).await?;
        until(|| self.peer.stats().bytes_received > before + LEN).await;
        child.freeze()?;
        grant.revoke().await?;
        memory::fill(&self.region, 101)?;
        child.thaw()?;
        let error = self.answer().await?;
        ensure!(error == "Revoked", "the peer's write has ended with {error}");
        memory::verify(&self.region, 101).context("bytes have landed after the fence")
    }

    async fn lose(&self, child: Child) -> Result<()> {
        child.freeze()?;
        let unanswered = self.peer.notify([]).timeout(Duration::from_millis(100));
        ends_with(unanswered.await, ErrorKind::TimedOut)?;
        let unanswered = self.peer.notify([]);
        drop(child);
        ends_with(unanswered.await, ErrorKind::ConnectionLost)
    }
}

fn ends_with(result: towline::Result<u64>, kind: ErrorKind) -> Result<()> {
    match result {
        Err(error) if error.kind() == kind => Ok(()),
        other => bail!("it should have ended with {kind:?}, and not with {other:?}"),
    }
}

async fn until(is_reached: impl Fn() -> bool) {
    while !is_reached() {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}
