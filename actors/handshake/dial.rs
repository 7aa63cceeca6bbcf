//! The dialler's side of a control stream. It tries again after errors that may pass, within the connect
//! timeout.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::authenticate::{self, ProvedListener};
use super::{FailedSteps, capabilities, establish, in_common};
use crate::actors::context::EngineContext;
use crate::actors::handle::{ConnectionHandle, Dial, PeerData};
use crate::actors::messages::Established;
use crate::actors::registry::LinkRecord;
use crate::config::Transport;
use crate::error::{Error, Result};
use crate::id;
use crate::id::EngineId;
use crate::net::handshake::{cut_short, in_time, read_answer, write};
use crate::net::unmapped;
use crate::transport::{LinkInfo, PendingPath};
use crate::wire::{Answer, Capabilities, Hello, LinkRequest, Share, TransportOffer, check_lengths};

const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const REASON_WAIT: Duration = Duration::from_millis(50);

pub(crate) enum Dialled {
    Link(Box<Established>),
    /// The peer has dialled us, and that connection now serves both.
    Shared(Arc<ConnectionHandle>),
}

enum DialAnswer {
    Link(Box<Established>),
    /// The peer says that we should share its link with this id.
    Shared(EngineId, u128),
}

/// `after` is the connection's last link. A first dial that `shares` may end without one of its own.
pub(crate) async fn dial(
    context: &EngineContext,
    dial: &Arc<Dial>,
    mut after: Option<u128>,
    mut shares: bool,
) -> Result<Dialled> {
    let config = &context.env.config;
    let (give_up, mut retries, mut pause) =
        (Instant::now() + config.connect_timeout, config.connect_retries, FIRST_PAUSE);
    let attempts = async {
        loop {
            match attempt(context, dial, after, shares).await {
                Ok(DialAnswer::Link(link)) => return Ok(Dialled::Link(link)),
                Ok(DialAnswer::Shared(peer, link)) => {
                    match context.registry.await_connection(peer, link, true).await {
                        Some(handle) if handle.adopt_dial(dial) => {
                            return Ok(Dialled::Shared(handle));
                        }
                        // A new link would cut short the one that is draining.
                        Some(ending) => ending.closer().exited().await,
                        // It has ended here, though the peer has not heard so.
                        None => after = Some(link),
                    }
                    shares = false;
                }
                Err(error)
                    if error.is_retryable()
                        && retries > 0
                        && Instant::now() + 2 * pause < give_up =>
                {
                    tracing::debug!(%error, "dialling again");
                    // Peers that lost a server together should not return together.
                    let jitter = 1.0 + f64::from(id::random()? as u8) / 512.0;
                    tokio::time::sleep(pause.mul_f64(jitter)).await;
                    (retries, pause) = (retries - 1, LONGEST_PAUSE.min(2 * pause));
                }
                Err(error) => return Err(error),
            }
        }
    };
    in_time(config, attempts).await
}

async fn attempt(
    context: &EngineContext,
    dial: &Dial,
    after: Option<u128>,
    shares: bool,
) -> Result<DialAnswer> {
    let ProvedListener {
        mut control,
        address: remote,
        key: listener_key,
        engine: peer,
        link: id,
        screened,
    } = authenticate::reach(context, &dial.address).await?;
    let env = Arc::clone(&context.env);
    // A link that waits for a decision must not keep the peer's own dial waiting.
    let shares = shares && !screened;
    let (entry, existing) = context.registry.register(LinkRecord::dialled(id, peer, shares));
    let offers = context.transports.iter();
    let offers = offers.map(|(transport, backend)| TransportOffer {
        name: transport.name().into(),
        body: backend.offer(&env.config),
    });
    let mut failed = FailedSteps::default();
    let hello = Hello {
        capabilities: capabilities(context, offers.collect(), &failed),
        service: dial.service.clone(),
        session: dial.session,
        after,
        share: existing.map_or(if shares { Share::Any } else { Share::Never }, Share::Link),
        tag: dial.tag.clone(),
        data: dial.data.clone(),
    };
    write(&mut control, false, &LinkRequest::Hello(hello)).await?;
    let (capabilities, token, data) = match read_answer(&mut control, false).await? {
        Answer::Welcome { capabilities, token, data } if capabilities.engine == peer => {
            check_lengths("", &data).map_err(Error::protocol)?;
            (capabilities, token, data)
        }
        Answer::Shared { link } if shares => return Ok(DialAnswer::Shared(peer, link)),
        _ => return Err(Error::protocol("Hello was not answered by Welcome")),
    };
    let local = unmapped(control.io.local_addr().map_err(cut_short)?);
    let link = LinkInfo { env, id, token, listener_key, local, remote };
    let paths = choose_paths(context, &capabilities, &link, &mut failed).await?;
    let left_out = failed.left_out(context, &capabilities);
    let transports = paths.iter().map(|(transport, _)| transport.name().into()).collect();
    write(&mut control, false, &LinkRequest::Chosen { transports }).await?;
    // A listener that refuses or dies meanwhile must not be waited for. Its reason says more than the failure
    // of our sockets does, and may arrive a little later.
    let paths = async {
        let established = establish(paths).await;
        if established.is_err() {
            tokio::time::sleep(REASON_WAIT).await;
        }
        established
    };
    let (answer, paths) = tokio::try_join!(biased; read_answer(&mut control, false), paths)?;
    let Answer::Ready {} = answer else {
        return Err(Error::protocol("Welcome was not followed by Ready"));
    };
    let control = control.into_std()?;
    let peer_timeout = Duration::from_millis(capabilities.peer_timeout_ms);
    let peer_data = PeerData { tag: dial.tag.clone(), data };
    let link = Established {
        peer,
        peer_timeout,
        peer_data,
        control,
        paths,
        left_out,
        admission: None,
        entry,
    };
    Ok(DialAnswer::Link(Box::new(link)))
}

/// The transports that can reach the peer, best first, as far as slices would get to them.
async fn choose_paths(
    context: &EngineContext,
    peer: &Capabilities,
    link: &LinkInfo,
    failed: &mut FailedSteps,
) -> Result<Vec<(Transport, PendingPath)>> {
    let (mut paths, mut earlier) = (Vec::new(), Vec::new());
    for (transport, backend, reply) in in_common(context, peer) {
        let coverage = backend.coverage();
        if coverage.is_reached_behind(&earlier)
            && let Some(path) =
                failed.unless_unusable(transport, backend.dial(reply, link).await)?
        {
            paths.push((transport, path));
            earlier.push(coverage);
        }
    }
    if paths.is_empty() { Err(failed.none_in_common(context, peer)) } else { Ok(paths) }
}
