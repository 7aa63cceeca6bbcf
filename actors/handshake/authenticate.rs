//! The start of a control stream, at both ends: TLS, and then the proofs. Nothing of the user's is sent
//! here.

use std::net::SocketAddr;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::actors::context::EngineContext;
use crate::actors::handle::{ListenerHandle, ListenerKind};
use crate::error::{Error, ErrorKind, Result};
use crate::id::EngineId;
use crate::net::handshake::{cut_short, read, read_answer, refuse, write};
use crate::net::tls::{KeyHash, TlsSocket};
use crate::net::{Destination, Ticket, socket};
use crate::wire::codec::{PREAMBLE, VERSION};
use crate::wire::{Answer, Authenticate, CredentialKind, Greeting};

/// How long one of a peer's addresses has to itself, before the next is tried beside it (RFC 8305).
const HEAD_START: Duration = Duration::from_millis(250);
/// After this long, a socket that has not greeted gives way to one that waits for its place.
const GRACE: Duration = Duration::from_secs(1);

/// A control stream whose listener has proved itself.
pub(super) struct ProvedListener {
    pub(super) control: TlsSocket,
    pub(super) address: SocketAddr,
    pub(super) key: KeyHash,
    pub(super) engine: EngineId,
    pub(super) link: u128,
    pub(super) screened: bool,
}

/// The dialler's side.
pub(super) async fn reach(context: &EngineContext, to: &Destination) -> Result<ProvedListener> {
    let (mut control, key, address) = connect_to_any(context, to).await?;
    let of_ticket = to
        .ticket()
        .map(|ticket| context.credentials.with_ticket(&ticket.token, &context.env.config));
    let credentials = of_ticket.as_ref().unwrap_or(&context.credentials);
    let (offer, check) = credentials.offer(&control.binding);
    write(&mut control, true, &Greeting::Authenticate(offer)).await?;
    let proved = read_answer(&mut control, true).await.and_then(|answer| match answer {
        Answer::Authenticated { proof, engine, link, screened } => check
            .finish(proof)
            .map(|()| ProvedListener { control, address, key, engine, link, screened }),
        _ => Err(Error::protocol("Authenticate was not answered by Authenticated")),
    });
    proved.map_err(|error| credentials.explain(error))
}

/// The first address to answer wins, so that a silent one cannot use up the time.
async fn connect_to_any(
    context: &EngineContext,
    to: &Destination,
) -> Result<(TlsSocket, KeyHash, SocketAddr)> {
    let mut candidates =
        to.resolve(&context.env.config, &context.env.blocking).await?.into_iter().peekable();
    let (mut attempts, mut errors) = (FuturesUnordered::new(), Vec::new());
    loop {
        attempts.extend(candidates.next().map(|address| connect(context, address, to.ticket())));
        tokio::select! {
            biased;
            attempt = attempts.next() => match attempt {
                Some(Ok(reached)) => return Ok(reached),
                Some(Err(error)) => errors.push(error),
                None => break,
            },
            () = tokio::time::sleep(HEAD_START), if candidates.peek().is_some() => {}
        }
    }
    // An answer says more than a closed port, and that says more than the lack of a route.
    let rank = |error: &Error| match error.kind() {
        ErrorKind::Unreachable | ErrorKind::TimedOut | ErrorKind::Io => 2,
        ErrorKind::Refused => 1,
        _ => 0,
    };
    Err(errors.into_iter().min_by_key(rank).expect("there was at least one address"))
}

async fn connect(
    context: &EngineContext,
    address: SocketAddr,
    ticket: Option<&Ticket>,
) -> Result<(TlsSocket, KeyHash, SocketAddr)> {
    let env = &context.env;
    let (mut socket, key) =
        env.tls.connect(socket::connect(&env.config, address, None).await?).await?;
    if ticket.is_some_and(|ticket| ticket.key != key) {
        // This proves nothing, and lets that engine log why we leave.
        let nothing = Authenticate { credential: CredentialKind::Ticket, proofs: Vec::new() };
        let _ = write(&mut socket, true, &Greeting::Authenticate(nothing)).await;
        return Err(Error::unauthorized(format_args!(
            "another engine answers at {address}, and a ticket dies with its listener; get a new \
             one, or set TOWLINE_SECRET at both ends"
        )));
    }
    Ok((socket, key, address))
}

/// The listener's side, as far as the dialler's first message.
pub(super) async fn greeting(
    context: &EngineContext,
    mut stream: TcpStream,
) -> Result<(TlsSocket, Greeting)> {
    let greeted = async {
        tell_version_if_silent(&mut stream, GRACE.min(context.env.config.connect_timeout / 2))
            .await?;
        let mut socket = context.env.tls.accept(stream).await?;
        match read(&mut socket, true).await {
            Err(error) if error.kind() == ErrorKind::WrongVersion => {
                refuse(&mut socket, true, error).await
            }
            greeting => Ok((socket, greeting?)),
        }
    };
    let crowded_out = async {
        tokio::time::sleep(GRACE).await;
        context.crowded.notified().await;
    };
    tokio::select! {
        biased;
        greeted = greeted => greeted,
        () = crowded_out => Err(Error::timed_out("it was silent while others waited")),
    }
}

/// A dialler of version 1 waits for the listener to speak. The preamble makes it name both versions and
/// leave, whereas one of ours that is merely slow skips it.
async fn tell_version_if_silent(stream: &mut TcpStream, patience: Duration) -> Result<()> {
    if tokio::time::timeout(patience, stream.peek(&mut [0])).await.is_ok() {
        return Ok(());
    }
    stream.write_all(&PREAMBLE).await.map_err(cut_short)?;
    if stream.peek(&mut [0]).await.map_err(cut_short)? > 0 {
        return Ok(());
    }
    let message =
        format!("it said nothing, as protocol version 1 does, and this engine speaks {VERSION}");
    Err(Error::new(ErrorKind::WrongVersion, message))
}

/// Checks the dialler's proof, and answers with ours or with a refusal.
pub(super) async fn admit(
    context: &EngineContext,
    listener: &ListenerHandle,
    control: &mut TlsSocket,
    (dialler, link): (&Authenticate, u128),
) -> Result<()> {
    let with_ticket = || context.credentials.with_ticket(&listener.token, &context.env.config);
    let needs_ticket = dialler.credential.has_ticket() || listener.kind == ListenerKind::Restricted;
    let of_ticket = needs_ticket.then(with_ticket);
    let credentials = of_ticket.as_ref().unwrap_or(&context.credentials);
    match credentials.admit(&control.binding, dialler) {
        Ok(proof) => {
            let (engine, screened) = (context.env.grants.engine(), listener.is_screened());
            write(control, true, &Answer::Authenticated { proof, engine, link, screened }).await
        }
        Err(error) => {
            refuse(control, true, error).await.map_err(|error| credentials.explain(error))
        }
    }
}
