//! The dialler's side of a control stream.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::Instant;

use super::{
    Context, Duplex, Established, Introduction, Joiner, Renewal, cut_short, hatch, interfaces,
    read, write,
};
use crate::actors::Handle;
use crate::actors::registry::Record;
use crate::address::{Address, unmapped};
use crate::connect::check_lengths;
use crate::error::{Error, ErrorKind, Result};
use crate::id::{self, EngineId};
use crate::stripes::{self, Stripe};
use crate::transport::tcp;
use crate::wire::handshake::{Answer, Greeting, Hello, Share, Trial};

const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// What a connection needs in order to dial, again and again.
pub(crate) struct Dial {
    pub(crate) address: Address,
    pub(crate) session: u64,
    pub(crate) tag: String,
    pub(crate) data: Vec<u8>,
}

pub(in crate::actors) enum Dialled {
    Link(Box<Established>),
    /// The peer has dialled us, and that connection now serves both.
    Shared(Arc<Handle>),
}

/// `after` is the connection's last link. A first dial that `shares` may end without one of its own.
pub(in crate::actors) async fn dial(
    context: &Arc<Context>,
    dial: &Arc<Dial>,
    mut after: Option<u128>,
    mut shares: bool,
) -> Result<Dialled> {
    let give_up = Instant::now() + context.config.connect_timeout;
    let (mut retries, mut pause) = (context.config.connect_retries, FIRST_PAUSE);
    context
        .in_time(async {
            loop {
                match attempt(context, dial, after, shares).await {
                    Ok(Attempt::Link(link)) => return Ok(Dialled::Link(link)),
                    Ok(Attempt::Shared(peer, link)) => {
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
                        tokio::time::sleep(
                            pause.mul_f64(1.0 + f64::from(id::random()? as u8) / 512.0),
                        )
                        .await;
                        (retries, pause) = (retries - 1, LONGEST_PAUSE.min(2 * pause));
                    }
                    Err(error) => return Err(error),
                }
            }
        })
        .await
}

enum Attempt {
    Link(Box<Established>),
    Shared(EngineId, u128),
}

async fn attempt(
    context: &Arc<Context>,
    dial: &Dial,
    after: Option<u128>,
    shares: bool,
) -> Result<Attempt> {
    let (mut control, reached) = connect_to_any(context, &dial.address).await?;
    let (peer, link, screened) = read_challenge(&mut control).await?;
    // A link that waits for a decision must not keep the peer's own dial waiting.
    let shares = shares && !screened;
    let record = Record::dialled(link, peer, shares);
    let (registration, existing) = context.registry.register(record);
    let hello = Hello {
        card: context.card(),
        nonce: id::random()?,
        proof: None,
        session: dial.session,
        after,
        share: existing.map_or(if shares { Share::Any } else { Share::Never }, Share::Link),
        tag: dial.tag.clone(),
        data: dial.data.clone(),
    };
    let [ours, theirs] = hello.claims(peer, link);
    let hello = Hello { proof: ours.prove(context.secret.as_ref()), ..hello };
    write(&mut control, true, &Greeting::Hello(hello)).await?;

    let (card, token, data, doorways, offered) = match read_answer(&mut control, false).await? {
        Answer::Welcome { card, token, proof, data, doorways, hatch } if card.engine == peer => {
            theirs.check(context.secret.as_ref(), proof.as_ref())?;
            check_lengths("", &data).map_err(Error::protocol)?;
            (card, token, data, doorways, hatch)
        }
        Answer::Shared { link, proof } if shares => {
            return theirs
                .check(context.secret.as_ref(), proof.as_ref())
                .map(|()| Attempt::Shared(peer, link));
        }
        _ => return Err(Error::protocol("Hello was not answered by Welcome")),
    };
    let mut hatch = None;
    if let Some(name) = offered {
        hatch = hatch::try_out(context, name, peer).await.then_some(name);
        write(&mut control, false, &Trial::Tried { reached: hatch.is_some() }).await?;
    }
    let (transport, count) = context.card().agree(&card, hatch.is_some())?;
    let hatch = hatch.filter(|_| transport == crate::Transport::Local);
    let ends = (unmapped(control.local_addr().map_err(cut_short)?).ip(), reached);
    let all = if doorways.is_empty() { Vec::new() } else { interfaces().await };
    let stripes = stripes::stripes(all, &context.config, ends, &doorways);
    let joiner = Arc::new(Joiner {
        context: Arc::clone(context),
        peer,
        token,
        control: reached,
        stripes,
        hatch,
    });
    let lanes = futures::future::try_join_all((0..count).map(|lane| joiner.join(lane, 0))).await?;
    let Answer::Ready {} = read_answer(&mut control, false).await? else {
        return Err(Error::protocol("Welcome was not followed by Ready"));
    };
    Ok(Attempt::Link(Box::new(Established {
        card,
        transport,
        control: control.into_std().map_err(cut_short)?,
        lanes,
        renewal: Renewal::Dialled(joiner),
        introduction: Introduction { tag: dial.tag.clone(), data },
        registration,
    })))
}

pub(super) async fn read_answer(stream: &mut impl Duplex, first: bool) -> Result<Answer> {
    match read(stream, first).await? {
        Answer::Refused { fault } => Err(fault.into_error("the peer refused the connection")),
        answer => Ok(answer),
    }
}

/// The listener's engine, and its nonce, and whether it screens.
pub(super) async fn read_challenge(stream: &mut impl Duplex) -> Result<(EngineId, u128, bool)> {
    match read_answer(stream, true).await? {
        Answer::Challenge { engine, nonce, screened } => Ok((engine, nonce, screened)),
        _ => Err(Error::protocol("the listener began without a Challenge")),
    }
}

pub(super) async fn connect(context: &Context, Stripe { to, from }: &Stripe) -> Result<TcpStream> {
    let connecting = async {
        let socket = tcp::socket(&context.config, *to)?;
        if let Some((interface, address)) = from {
            // Interfaces on one subnet share a route. Before Linux 5.7 this needs a privilege.
            let _ = socket.bind_device(Some(interface.as_bytes()));
            socket.bind(SocketAddr::new(*address, 0))?;
        }
        socket.connect(*to).await
    };
    let stream = connecting.await.map_err(|error| Error::io("cannot connect", &error))?;
    // Dialling a free port of this host can pick that same port, and so reach itself.
    if stream.local_addr().is_ok_and(|local| local == *to) {
        return Err(Error::io("cannot connect", &io::ErrorKind::ConnectionRefused.into()));
    }
    Ok(stream)
}

/// Tries a name's addresses in turn, so that a silent one cannot use up all the time.
async fn connect_to_any(context: &Context, address: &Address) -> Result<(TcpStream, SocketAddr)> {
    let candidates = address.resolve(&context.config).await?;
    let share = context.config.connect_timeout / candidates.len() as u32;
    let mut error =
        Error::new(ErrorKind::TimedOut, format!("timed out: no answer within {share:?}"));
    for to in candidates {
        match tokio::time::timeout(share, connect(context, &Stripe { to, from: None })).await {
            Ok(Ok(stream)) => return Ok((stream, to)),
            // A refusal says more than the lack of a route for the other address family.
            Ok(Err(failure)) if error.kind() != ErrorKind::Refused => error = failure,
            Ok(Err(_)) | Err(_) => {}
        }
    }
    Err(error)
}
