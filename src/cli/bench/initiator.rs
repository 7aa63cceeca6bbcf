//! The end of a benchmark that starts and times the transfers.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use towline::{
    Batch, Connection, Descriptor, Engine, ErrorKind, Notification, Notifications, Region,
    Transport,
};

use super::target::{MARKER, Reply, Request};
use super::workload::{Layout, Memory, Op, Shape};

/// How long the target may take to fill or verify its blocks.
const REPLY_TIMEOUT: Duration = Duration::from_secs(120);
/// Bounds the memory of a long run of short transfers.
const MAX_SAMPLES: usize = 1 << 24;

pub struct Initiator {
    peer: Connection,
    replies: Notifications,
    pool: Region,
    remote: Descriptor,
}

impl Initiator {
    pub async fn connect(engine: &Engine, address: &str, memory: Memory) -> Result<Self> {
        let peer = engine.session(address).await?;
        match peer.lookup(MARKER).await {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                bail!(
                    "{} is not running `towline bench --listen` of this version",
                    peer.peer_address()
                )
            }
            found => found?,
        };
        let (replies, pool) = (engine.notifications(), memory.pool(engine)?);
        let remote = ask(&peer, &replies, Request::Pool { memory }).await?;
        Ok(Self { peer, replies, pool, remote })
    }

    pub fn transport(&self) -> Result<Transport> {
        self.peer.stats().transport.context("the target has gone")
    }

    async fn ask(&self, request: Request) -> Result<()> {
        ask(&self.peer, &self.replies, request).await.map(drop)
    }

    /// The time of each transfer, from building its batch to its bytes being in place, shortest first.
    pub async fn measure(&self, shape: Shape, op: Op, duration: Duration) -> Result<Vec<Duration>> {
        let layout = || Layout { shape, seed: fastrand::u64(..) };
        let (here, there) = (layout(), layout());
        // Verify a single transfer first, since repeats would hide a transfer that skips a block.
        self.verified_round(op, here, there, Duration::ZERO).await?;
        let mut samples = self.verified_round(op, here, there, duration).await?;
        samples.sort_unstable();
        Ok(samples)
    }

    async fn verified_round(
        &self,
        op: Op,
        here: Layout,
        there: Layout,
        duration: Duration,
    ) -> Result<Vec<Duration>> {
        let seed = fastrand::u64(..);
        match op {
            Op::Write => here.fill(&self.pool, seed)?,
            Op::Read => self.ask(Request::Fill { layout: there, seed }).await?,
        }
        let places = here.places().into_iter().zip(there.places()).collect::<Vec<_>>();
        let len = here.shape.len;

        let (began, mut samples) = (Instant::now(), Vec::new());
        while samples.is_empty() || (began.elapsed() < duration && samples.len() < MAX_SAMPLES) {
            let start = Instant::now();
            let mut batch = Batch::with_capacity(places.len());
            for &(local, far) in &places {
                batch.push(&self.pool, local, &self.remote, far, len);
            }
            match op {
                Op::Write => self.peer.write(batch).await?,
                Op::Read => self.peer.read(batch).await?,
            };
            samples.push(start.elapsed());
        }

        match op {
            Op::Write => self.ask(Request::Verify { layout: there, seed }).await?,
            Op::Read => here.verify(&self.pool, seed)?,
        }
        Ok(samples)
    }
}

async fn ask(peer: &Connection, replies: &Notifications, request: Request) -> Result<Descriptor> {
    peer.notify(rmp_serde::to_vec_named(&request)?).await?;
    match tokio::time::timeout(REPLY_TIMEOUT, replies.recv()).await {
        Ok(Some(Notification::Arrived { payload, .. })) => {
            rmp_serde::from_slice::<Reply>(&payload)?
                .map_err(|why| anyhow!("the target says: {why}"))
        }
        Ok(Some(Notification::PeerLost { error, .. })) => Err(error.into()),
        _ => bail!("the target did not answer"),
    }
}
