//! The dialler's side of a control stream. It tries again after errors that may pass, within the connect
//! timeout.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::Instant;

use super::{capabilities, establish, in_common, none_in_common, unless_unusable};
use crate::actors::context::EngineContext;
use crate::actors::handle::{ConnectionHandle, Dial, PeerData};
use crate::actors::messages::Established;
use crate::actors::registry::LinkRecord;
use crate::config::{Config, Transport};
use crate::error::{Error, ErrorKind, Result};
use crate::id;
use crate::id::EngineId;
use crate::net::handshake::{cut_short, in_time, read_answer, read_challenge, write};
use crate::net::{Address, Statement, socket, unmapped};
use crate::transport::{LinkInfo, PendingPath};
use crate::wire::{
    Answer, Capabilities, Challenge, Choice, Greeting, Hello, Share, TransportOffer, check_lengths,
};

const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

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
    let (env, secret) = (Arc::clone(&context.env), context.env.secret.as_ref());
    let (mut control, remote) = connect_to_any(&env.config, &dial.address).await?;
    let Challenge { engine: peer, nonce: id, screened } = read_challenge(&mut control).await?;
    // A link that waits for a decision must not keep the peer's own dial waiting.
    let shares = shares && !screened;
    let (entry, existing) = context.registry.register(LinkRecord::dialled(id, peer, shares));
    let offers = context.transports.iter();
    let offers = offers.map(|(transport, backend)| TransportOffer {
        name: transport.name().into(),
        body: backend.offer(),
    });
    let hello = Hello {
        capabilities: capabilities(context, offers.collect()),
        nonce: id::random()?,
        proof: None,
        session: dial.session,
        after,
        share: existing.map_or(if shares { Share::Any } else { Share::Never }, Share::Link),
        tag: dial.tag.clone(),
        data: dial.data.clone(),
    };
    let [ours, theirs] = Statement::of_hello(&hello, peer, id);
    write(&mut control, true, &Greeting::Hello(Hello { proof: ours.prove(secret), ..hello }))
        .await?;
    let (capabilities, token, data) = match read_answer(&mut control, false).await? {
        Answer::Welcome { capabilities, token, proof, data } if capabilities.engine == peer => {
            theirs.check(secret, proof.as_ref())?;
            check_lengths("", &data).map_err(Error::protocol)?;
            (capabilities, token, data)
        }
        Answer::Shared { link, proof } if shares => {
            return theirs.check(secret, proof.as_ref()).map(|()| DialAnswer::Shared(peer, link));
        }
        _ => return Err(Error::protocol("Hello was not answered by Welcome")),
    };
    let local = unmapped(control.local_addr().map_err(cut_short)?);
    let paths =
        choose_paths(context, &capabilities, &LinkInfo { env, peer, token, local, remote }).await?;
    let transports = paths.iter().map(|(transport, _)| transport.name().into()).collect();
    write(&mut control, false, &Choice::Chosen { transports }).await?;
    let paths = establish(paths).await?;
    let Answer::Ready {} = read_answer(&mut control, false).await? else {
        return Err(Error::protocol("Welcome was not followed by Ready"));
    };
    let control = control.into_std().map_err(cut_short)?;
    let peer_timeout = Duration::from_millis(capabilities.peer_timeout_ms);
    let peer_data = PeerData { tag: dial.tag.clone(), data };
    let link =
        Established { peer, peer_timeout, peer_data, control, paths, admission: None, entry };
    Ok(DialAnswer::Link(Box::new(link)))
}

/// The transports that can reach the peer, best first, down to the first that never declines a slice.
async fn choose_paths(
    context: &EngineContext,
    peer: &Capabilities,
    link: &LinkInfo,
) -> Result<Vec<(Transport, PendingPath)>> {
    let (mut paths, mut reasons) = (Vec::new(), String::new());
    for (transport, backend, reply) in in_common(context, peer) {
        let may_decline = backend.may_decline();
        let Some(path) = unless_unusable(backend.dial(reply, link).await, &mut reasons)? else {
            continue;
        };
        paths.push((transport, path));
        if !may_decline {
            break;
        }
    }
    if paths.is_empty() { Err(none_in_common(context, peer, &reasons)) } else { Ok(paths) }
}

/// Tries a name's addresses in turn, so that a silent one cannot use up all the time.
async fn connect_to_any(config: &Config, address: &Address) -> Result<(TcpStream, SocketAddr)> {
    let candidates = address.resolve(config).await?;
    let share = config.connect_timeout / candidates.len() as u32;
    let mut error = Error::timed_out(format!("timed out: no answer within {share:?}"));
    for to in candidates {
        match tokio::time::timeout(share, socket::connect(config, to, None)).await {
            Ok(Ok(stream)) => return Ok((stream, to)),
            // A refusal says more than the lack of a route for the other address family.
            Ok(Err(failure)) if error.kind() != ErrorKind::Refused => error = failure,
            Ok(Err(_)) | Err(_) => {}
        }
    }
    Err(error)
}
