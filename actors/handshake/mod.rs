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

fn capabilities(context: &EngineContext, transports: Vec<TransportOffer>) -> Capabilities {
    let env = &context.env;
    Capabilities {
        engine: env.grants.engine(),
        peer_timeout_ms: env.config.peer_timeout.as_millis() as u64,
        transports,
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

/// Leaves a transport out of the link if its step has failed, and adds the reason to `reasons`. Only a
/// broken protocol ends the handshake.
fn unless_unusable<T>(step: Result<T>, reasons: &mut String) -> Result<Option<T>> {
    match step {
        Err(error) if error.kind() != ErrorKind::Protocol => {
            *reasons += &format!(": {error}");
            Ok(None)
        }
        step => step.map(Some),
    }
}

fn none_in_common(context: &EngineContext, peer: &Capabilities, reasons: &str) -> Error {
    let ours: Vec<_> = context.transports.iter().map(|(transport, _)| transport.name()).collect();
    let theirs: Vec<_> = peer.transports.iter().map(|offer| offer.name.as_str()).collect();
    let (ours, theirs) = (ours.join(", "), printable(&theirs.join(", ")));
    Error::unsupported(format!("no transport in common between {ours} and {theirs}{reasons}"))
}

async fn establish(paths: Vec<(Transport, PendingPath)>) -> Result<Vec<(Transport, OpenPath)>> {
    let each =
        paths.into_iter().map(|(transport, path)| async move { Ok((transport, path.await?)) });
    futures::future::try_join_all(each).await
}
