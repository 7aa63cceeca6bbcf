//! Moves the chunks of one selection: from its publisher and, if it shares, from other readers too.
//!
//! A reader that shares takes from the publisher only what that reserves for it, until every chunk has been
//! reserved for someone. All the rest it takes from other readers. Afterwards it asks the publisher for whatever
//! it still lacks, so a reader that lags or dies holds up no other.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::{FuturesOrdered, FuturesUnordered};
use rustix_futex_sync::Mutex;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::board::{Board, Claim};
use super::context::FetchContext;
use super::pace::Pace;
use super::source::OpenSource;
use super::target::FetchTarget;
use crate::weights::channel::{MessageChannel, Moving, finish, with_reply};
use crate::weights::limits;
use crate::weights::messages::{News, ReaderRequest};
use crate::weights::payload::Payload;
use crate::weights::scope::TaskScope;
use crate::weights::serve::Sharing;
use crate::{Error, ErrorKind, Region, Result};

/// In a swarm, each source has this many requests. More would delay the chunks that others are waiting for.
const SWARM_REQUESTS: usize = 2;
/// A sharer is dropped if a request takes this many times the usual, and at least `LEAST_PATIENCE`.
const LAG_FACTOR: u32 = 6;
const LEAST_PATIENCE: Duration = Duration::from_millis(500);
/// A sharer that has been dropped is not dialled again for this long.
const AVOIDED: Duration = Duration::from_secs(5);
/// If there are other sharers to try, one that has had nothing for us for this long gives way to them.
const IDLE: Duration = Duration::from_secs(1);
/// The pause before asking a sharer for news again, if its last news was of no use.
const NEWS_PAUSE: Duration = Duration::from_millis(20);

pub(super) struct Download<'a> {
    context: &'a FetchContext,
    /// The sharing is a child of the first, and the second has the jobs that put parts in place.
    scope: &'a TaskScope,
    jobs: TaskScope,
    target: Arc<FetchTarget>,
    board: Board,
    /// Whether this end moves every part in place, in long blocks.
    is_contiguous: bool,
    /// A moving average of how long requests for chunks take.
    usual: Mutex<Duration>,
    /// When the publisher last named a sharer that there was no room for.
    crowded_at: Mutex<Option<Instant>>,
}

impl<'a> Download<'a> {
    /// `has` says for each part whether it is in place already.
    pub(super) fn new(
        context: &'a FetchContext,
        scope: &'a TaskScope,
        target: Arc<FetchTarget>,
        has: &[bool],
    ) -> Self {
        let selection = &target.placed.selection;
        let has: Vec<bool> = (0..selection.chunks())
            .map(|chunk| !has[selection.parts_of(chunk)].contains(&false))
            .collect();
        context.advance(
            selection.bytes_of((0..selection.chunks()).filter(|&chunk| has[chunk as usize])),
        );
        let (is_contiguous, (usual, crowded_at)) =
            (target.placed.is_contiguous(), Default::default());
        Self {
            context,
            scope,
            jobs: scope.child(),
            target,
            board: Board::new(has),
            is_contiguous,
            usual,
            crowded_at,
        }
    }

    /// `address` is ours, as the publisher sees it.
    pub(super) async fn run(
        self,
        source: OpenSource,
        address: IpAddr,
        confirms: bool,
    ) -> Result<()> {
        let sharing = self.scope.child();
        let moved = async {
            if self.context.options.shares {
                self.share(&source, address, &sharing).await?;
                let (named, sharers) = mpsc::channel(limits::NEIGHBOURS);
                tokio::select! {
                    ended = self.take_from_publisher_in_swarm(&source.channel, named) => ended?,
                    () = self.take_from_sharers(sharers) => {}
                }
            } else {
                self.take_from_publisher(&source).await?;
            }
            if confirms { source.channel.ask(&ReaderRequest::Confirm).await } else { Ok(()) }
        };
        source.noting_failure(self.context, moved).await?;
        // A job for a sharer that was dropped may still be running.
        self.jobs.end().await;
        if self.context.options.shares {
            // The publisher names us to others for as long as this connection lasts, and we share as long.
            let own = sharing.clone();
            drop(sharing.spawn(async move {
                let _ = source.channel.next_request(false).await;
                drop(own.end());
                Ok(())
            }));
        }
        Ok(())
    }

    async fn share(&self, source: &OpenSource, address: IpAddr, scope: &TaskScope) -> Result<()> {
        let sharing = Sharing {
            placed: Arc::clone(&self.target.placed),
            holdings: self.board.holdings.subscribe(),
            uploads: self.context.uploads.clone(),
            scope: scope.clone(),
        };
        let request = sharing.start(&self.context.buffers, address).await;
        source
            .channel
            .ask(
                &request
                    .map_err(|error| Error::new(ErrorKind::Io, format!("cannot share: {error}")))?,
            )
            .await
    }

    /// Asks for the claimed chunks, and puts them in place. Gives the reply, and how long the chunks took.
    async fn get(
        &self,
        channel: &MessageChannel,
        claim: Claim<'_>,
        reserve: u32,
        is_publisher: bool,
    ) -> Result<(News, Duration)> {
        let placed = &self.target.placed;
        let bytes = placed.selection.bytes_of(claim.chunks.iter().copied());
        let _room = self
            .context
            .staging
            .acquire_many(if self.is_contiguous { 0 } else { bytes as u32 })
            .await;
        let Payload { blocks, staging, parts } = placed.lay_out(&claim.chunks, &channel.buffers)?;
        self.context.tally.lock().has_written |= bytes > 0;
        // Messages fill receives in order, so nothing may be awaited between these three.
        let (began, reply) = (Instant::now(), channel.start_receiving()?);
        let mut values = (bytes > 0)
            .then(|| Moving { transfer: channel.connection.recv(blocks), buffer: staging });
        let request =
            channel.start_sending(&ReaderRequest::Get { chunks: claim.chunks.clone(), reserve })?;
        let news: News = with_reply(finish(request), channel.await_reply(reply, false)).await?;
        if news.chunks.iter().any(|&chunk| chunk >= placed.selection.chunks()) {
            return Err(Error::protocol("news of a chunk that does not exist"));
        }
        let Some(Moving { transfer, buffer }) = &mut values else {
            return Ok((news, began.elapsed()));
        };
        if transfer.await? != bytes {
            return Err(Error::protocol("chunks of the wrong length"));
        }
        let (took, staging, target) = (began.elapsed(), buffer.take(), Arc::clone(&self.target));
        {
            let (report, mut usual) = (&mut self.context.tally.lock().report, self.usual.lock());
            *if is_publisher { &mut report.from_publishers } else { &mut report.from_sharers } +=
                bytes;
            *usual = if usual.is_zero() { took } else { (*usual * 7 + took) / 8 };
        }
        if staging.is_some() || target.checksums.is_some() {
            let accept = self.jobs.map(parts.len(), move |nth, scratch| {
                let (index, at) = parts[nth];
                target.accept(index, Option::<&Region>::zip(staging.as_deref(), at), scratch)
            });
            accept.await?;
        }
        claim.fulfil();
        self.context.advance(bytes);
        Ok((news, took))
    }

    async fn take_from_publisher(&self, source: &OpenSource) -> Result<()> {
        let is_whole = (0..self.target.placed.selection.parts())
            .all(|part| !self.target.placed.selection.part(part).is_cut);
        let is_direct = self.is_contiguous && is_whole && !source.manifest.is_staged;
        let most = if is_direct { limits::DIRECT_CHUNKS } else { limits::STAGED_CHUNKS };
        let claims = std::iter::repeat_with(|| self.board.claim_any(most, true))
            .take_while(|claim| !claim.chunks.is_empty());
        let mut claims = claims.map(|claim| self.get(&source.channel, claim, 0, true));
        let mut running: FuturesUnordered<_> =
            claims.by_ref().take(limits::OPEN_REQUESTS).collect();
        while let Some(ended) = running.next().await {
            ended?;
            running.extend(claims.next());
        }
        Ok(())
    }

    async fn take_from_publisher_in_swarm(
        &self,
        channel: &MessageChannel,
        named: mpsc::Sender<String>,
    ) -> Result<()> {
        let (mut running, mut pace) = (FuturesUnordered::new(), Pace::new());
        // The chunks that it has reserved for us, how many more we have asked for, and whether it has more.
        let (mut reserved, mut asked, mut has_more) = (Vec::new(), 0, true);
        loop {
            let changed = self.board.changed.notified();
            let is_complete = self.board.is_complete();
            // A request that is under way must end first, or its reply would be taken for a later one's.
            if is_complete && running.is_empty() {
                return Ok(());
            }
            while !is_complete && running.len() < SWARM_REQUESTS {
                let mut claim = self.board.claim_from(&mut reserved, pace.chunks);
                if claim.chunks.is_empty() && !has_more {
                    claim = self.board.claim_any(pace.chunks, false);
                }
                let reserve = if has_more {
                    (SWARM_REQUESTS * pace.chunks).saturating_sub(reserved.len() + asked)
                } else {
                    0
                };
                if claim.chunks.is_empty() && reserve == 0 {
                    break;
                }
                asked += reserve;
                running.push(async move {
                    (reserve, self.get(channel, claim, reserve as u32, true).await)
                });
            }
            tokio::select! {
                Some((reserve, ended)) = running.next() => {
                    let (news, took) = ended?;
                    pace.adapt(took);
                    (asked, has_more) = (asked - reserve, has_more && news.chunks.len() >= reserve);
                    reserved.extend(news.chunks.into_iter().take(reserve));
                    news.sharers.into_iter().for_each(|sharer| _ = named.try_send(sharer));
                }
                () = changed => {}
            }
        }
    }

    /// Keeps up to `NEIGHBOURS` sharers busy. It never ends by itself.
    async fn take_from_sharers(&self, mut named: mpsc::Receiver<String>) {
        // Each has the time when it was dropped, if it was.
        let (mut running, mut known) =
            (FuturesUnordered::new(), HashMap::<String, Option<Instant>>::new());
        loop {
            tokio::select! {
                Some(address) = named.recv() => {
                    known.retain(|_, dropped_at| dropped_at.is_none_or(|at| at.elapsed() < AVOIDED));
                    if known.contains_key(&address) {
                    } else if running.len() == limits::NEIGHBOURS {
                        *self.crowded_at.lock() = Some(Instant::now());
                    } else {
                        known.insert(address.clone(), None);
                        running.push(async move { (self.take_from_sharer(&address).await, address) });
                    }
                }
                Some((ended, address)) = running.next() => {
                    let _ = ended.inspect_err(|error| tracing::debug!(%error, "a sharer is dropped"));
                    known.insert(address, Some(Instant::now()));
                }
                else => std::future::pending().await,
            }
        }
    }

    async fn take_from_sharer(&self, address: &str) -> Result<()> {
        // Without a ticket we would prove our own secret to whatever address the publisher gives.
        address.split('@').next().unwrap_or_default().parse::<crate::Ticket>()?;
        let channel = MessageChannel::connect(&self.context.buffers, address).await?;
        let (mut running, mut pace, mut offered) = (FuturesOrdered::new(), Pace::new(), Vec::new());
        // When each running request began, unless it only waits for news.
        let (mut began, mut useful_at, mut has_asked) = (VecDeque::new(), Instant::now(), false);
        loop {
            while running.len() < SWARM_REQUESTS {
                let claim = self.board.claim_from(&mut offered, pace.chunks);
                let is_for_news = claim.chunks.is_empty();
                if is_for_news && !running.is_empty() {
                    break;
                } else if !is_for_news {
                    useful_at = Instant::now();
                } else if useful_at.elapsed() > IDLE
                    && self.crowded_at.lock().is_some_and(|at| at.elapsed() < IDLE)
                {
                    return Ok(());
                } else if std::mem::replace(&mut has_asked, true) {
                    tokio::time::sleep(NEWS_PAUSE).await;
                }
                began.push_back((!is_for_news).then(Instant::now));
                running.push_back(self.get(&channel, claim, 0, false));
            }
            let patience = LEAST_PATIENCE.max(*self.usual.lock() * LAG_FACTOR);
            let due = began.front().copied().flatten().map(|began| began + patience);
            let Ok(ended) =
                tokio::time::timeout_at(due.unwrap_or(Instant::now() + IDLE), running.next()).await
            else {
                // The usual time may have grown meanwhile.
                if due.is_some() && *self.usual.lock() * LAG_FACTOR <= patience {
                    return Err(channel.blame(Error::timed_out("it lags")));
                }
                continue;
            };
            let Some((news, took)) = ended.transpose()? else { continue };
            if began.pop_front().flatten().is_some() {
                pace.adapt(took);
                has_asked = false;
            } else {
                pace.observe(took);
            }
            self.board.announce(&news.chunks);
            offered.extend(news.chunks);
        }
    }
}
