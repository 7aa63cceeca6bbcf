//! A link's data paths, best first. Every slice goes to the first, and one that a path declines goes to
//! the next. If the last declines it too, the first must move it after all. The connection actor owns this,
//! and calls it as it would call one `DataPath`.

use std::mem::take;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use futures::future::join_all;

use super::backend::OpenPath;
use super::path::{DataPath, Hints, InlinePath, PathContext, PathOutput};
use crate::config::Transport;
use crate::error::{Error, Result};
use crate::protocol::{Activity, ConnectionShared, PathChoice, Protocol, SliceLimits};
use crate::wire::Control;

pub(crate) struct Paths(Vec<(Transport, Box<dyn DataPath>)>);

impl Paths {
    /// `chosen` is not empty.
    pub(crate) fn open(
        chosen: Vec<(Transport, OpenPath)>,
        shared: &Arc<ConnectionShared>,
        worker: usize,
    ) -> Self {
        let (last, mut paths) = (chosen.len() - 1, Vec::<(_, Box<dyn DataPath>)>::new());
        for (index, (transport, open)) in chosen.into_iter().enumerate() {
            let goes_back = paths.first().is_some_and(|(_, first)| first.takes_slices_back());
            let (is_first, has_fallback) = (index == 0, index < last || goes_back);
            let context =
                PathContext { shared: Arc::clone(shared), worker, is_first, has_fallback };
            paths.push((transport, open(context)));
        }
        Self(paths)
    }

    pub(crate) fn limits(&self) -> SliceLimits {
        let limits = self.0.iter().rfold(None, |behind, (_, path)| Some(path.limits(behind)));
        limits.expect("a link has a path")
    }

    /// The transport that carries the bytes now.
    pub(crate) fn transport(&self) -> Transport {
        let in_use = self.0.iter().find(|(_, path)| path.is_in_use());
        in_use.or(self.0.last()).expect("a link has a path").0
    }

    /// How the bytes move now. `left_out` has the transports that the handshake did not choose.
    pub(crate) fn choice(&self, left_out: &[(Transport, String)]) -> PathChoice {
        let current = self.transport();
        let path = |wanted| self.0.iter().find(|(its, _)| *its == wanted).map(|(_, path)| path);
        let with_reason = |&better: &Transport| {
            let of_handshake = left_out.iter().find(|(its, _)| *its == better);
            let reason = of_handshake.map(|(_, why)| why.clone());
            (
                better,
                reason
                    .or_else(|| Some(path(better)?.why_unused()))
                    .unwrap_or_else(|| "the peer did not choose it".into()),
            )
        };
        let better = Transport::ALL.iter().take_while(|&&better| better != current);
        let encrypted = path(current).is_some_and(|path| path.encrypts());
        PathChoice { passed_over: better.map(with_reason).collect(), encrypted }
    }

    pub(crate) fn is_starting(&self) -> bool {
        self.0.iter().any(|(_, path)| path.is_starting())
    }

    pub(crate) fn receive(&mut self, transport: &str, message: &[u8], now: Instant) -> Result<()> {
        match self.0.iter_mut().find(|(its, _)| its.name() == transport) {
            Some((_, path)) => path.receive(message, now),
            None => Err(Error::protocol("a message of a transport that was not agreed")),
        }
    }

    pub(crate) fn report(&mut self, mut observe: impl FnMut(Activity)) {
        self.0.iter_mut().for_each(|(_, path)| path.report(&mut observe));
    }

    /// Starts the outbox's slices, and adds the paths' own messages to it.
    pub(crate) fn advance(&mut self, protocol: &mut Protocol, now: Instant) -> Result<()> {
        let (busy_shards, has_drained) = (protocol.busy_shards(), protocol.has_drained());
        let outbox = &mut protocol.out;
        let hints = Hints {
            stuck_shards: &take(&mut outbox.stuck_shards),
            silent_shards: &take(&mut outbox.silent_shards),
            has_abandoned: take(&mut outbox.has_abandoned),
            busy_shards,
            has_drained,
        };
        let mut out = PathOutput::default();
        for (transport, path) in &mut self.0 {
            for slice in outbox.slices.drain(..).chain(out.declined.drain(..)) {
                path.post(slice);
            }
            path.advance(&hints, &mut out, now)?;
            let wrap = |body| Control::Path { transport: transport.name().into(), body };
            outbox.control.extend(out.messages.drain(..).map(wrap));
        }
        out.declined.into_iter().for_each(|slice| self.0[0].1.post(slice));
        // A caller's thread may deal slices before the actor's next turn.
        protocol.reshape(self.limits(), now);
        Ok(())
    }

    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let ready = self.0.iter_mut().map(|(_, path)| path.poll(cx)).filter(Poll::is_ready);
        ready.last().unwrap_or(Poll::Pending)
    }

    pub(crate) fn wake_at(&self) -> Option<Instant> {
        self.0.iter().filter_map(|(_, path)| path.wake_at()).min()
    }

    /// Only the first path's counts, since a slice reaches the others only by being declined.
    pub(crate) fn inline(&self) -> Option<Arc<dyn InlinePath>> {
        self.0[0].1.inline()
    }

    pub(crate) async fn shutdown(self) {
        join_all(self.0.into_iter().map(|(_, path)| path.shutdown())).await;
    }
}
