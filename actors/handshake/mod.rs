//! Turns a TCP connection into a link. That connection becomes the link's control stream.
//!
//! ```text
//! dialler                  listener
//!        ◀────── TLS ──────▶
//!        ── Authenticate ──▶          a proof of the dialler's credential
//!        ◀─ Authenticated ──          a proof of the listener's, or Refused
//!        ────── Hello ─────▶          the tag, the private data, and an offer for each transport
//!        ◀──── Welcome ─────          a reply for each; or Shared, or Refused
//!        ───── Chosen ─────▶          the link's data paths
//!            each chosen transport makes its own sockets
//!        ◀───── Ready ──────          from the new connection actor
//! ```
//!
//! `authenticate` has the first three steps. Both sides run on the accept thread. `transport::Backend` has each transport's steps.

mod answer;
mod authenticate;
mod dial;

use std::sync::Arc;

pub(super) use self::answer::answer;
pub(super) use self::dial::{Dialled, dial};
use super::context::EngineContext;
use crate::config::Transport;
use crate::error::{Error, ErrorKind, Result};
use crate::transport::{Backend, OpenPath, PendingPath};
use crate::wire::{Capabilities, TransportOffer, printable};

fn capabilities(
    context: &EngineContext,
    transports: Vec<TransportOffer>,
    failed: &FailedSteps,
) -> Capabilities {
    let (env, lacks) = (&context.env, context.transports.lacking.iter().chain(&failed.0));
    Capabilities {
        engine: env.grants.engine(),
        peer_timeout_ms: env.config.peer_timeout.as_millis() as u64,
        transports,
        lacks: lacks.map(|(transport, why)| (transport.name().into(), why.clone())).collect(),
    }
}

/// Each of our transports that the peer names too, best first, with what the peer says of it.
fn in_common<'a>(
    context: &'a EngineContext,
    peer: &'a Capabilities,
) -> impl Iterator<Item = (Transport, Arc<dyn Backend>, &'a [u8])> {
    context.transports.iter().filter_map(|(transport, backend)| {
        let offer = peer.transports.iter().find(|offer| offer.name == transport.name())?;
        Some((transport, Arc::clone(backend), offer.body.as_slice()))
    })
}

/// The transports whose step in this handshake has failed, each with the reason.
#[derive(Default)]
struct FailedSteps(Vec<(Transport, String)>);

impl FailedSteps {
    /// Leaves the transport out of the link if its step has failed. Only a broken protocol ends the handshake.
    fn unless_unusable<T>(&mut self, transport: Transport, step: Result<T>) -> Result<Option<T>> {
        match step {
            Err(error) if error.kind() != ErrorKind::Protocol => {
                self.0.push((transport, error.to_string()));
                Ok(None)
            }
            step => step.map(Some),
        }
    }

    /// Why each transport is left out of the link, as far as either end has said.
    fn left_out(&self, context: &EngineContext, peer: &Capabilities) -> Vec<(Transport, String)> {
        let with_reasons = |&transport: &Transport| {
            let of = |list: &[(Transport, String)]| {
                Some(list.iter().find(|it| it.0 == transport)?.1.clone())
            };
            let theirs = peer.lacks.iter().find(|(name, _)| name == transport.name());
            let reason = match (of(&context.transports.lacking), theirs.map(|it| printable(&it.1)))
            {
                (Some(ours), Some(theirs)) if printable(&ours) == theirs => {
                    format!("at both ends, {ours}")
                }
                (Some(ours), Some(theirs)) => format!("here, {ours}; at the peer, {theirs}"),
                (Some(ours), None) => format!("here, {ours}"),
                (None, Some(theirs)) => format!("at the peer, {theirs}"),
                (None, None) => of(&self.0)?,
            };
            Some((transport, reason))
        };
        Transport::ALL.iter().filter_map(with_reasons).collect()
    }

    fn none_in_common(&self, context: &EngineContext, peer: &Capabilities) -> Error {
        let ours: Vec<_> =
            context.transports.iter().map(|(transport, _)| transport.name()).collect();
        let theirs: Vec<_> = peer.transports.iter().map(|offer| offer.name.as_str()).collect();
        let (ours, theirs) = (ours.join(", "), printable(&theirs.join(", ")));
        let reasons: String = self.0.iter().flat_map(|(_, why)| [": ", why]).collect();
        Error::unsupported(format!("no transport in common between {ours} and {theirs}{reasons}"))
    }
}

async fn establish(paths: Vec<(Transport, PendingPath)>) -> Result<Vec<(Transport, OpenPath)>> {
    let each =
        paths.into_iter().map(|(transport, path)| async move { Ok((transport, path.await?)) });
    futures::future::try_join_all(each).await
}
