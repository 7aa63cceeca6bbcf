//! Lanes that join through a Unix socket, which is also the trial of whether two engines share a host.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use tokio::net::{UnixListener, UnixStream};
use tokio_util::task::AbortOnDropHandle;

use super::answer::refuse;
use super::dial::read_challenge;
use super::{Context, Joining, cut_short, read, write};
use crate::actors::task;
use crate::error::{Error, ErrorKind, Result};
use crate::id::{self, EngineId};
use crate::limits;
use crate::transport::lane::Stream;
use crate::transport::local::{Ring, hatch};
use crate::wire::handshake::{Answer, Greeting};

/// After a failed accept, such as for want of descriptors.
const PAUSE: Duration = Duration::from_millis(50);

/// Listens, for one link, until the handle is dropped.
pub(super) fn open(
    context: &Arc<Context>,
    from: SocketAddr,
) -> Option<(u128, AbortOnDropHandle<()>)> {
    let bound =
        hatch::bind().and_then(|(name, listener)| Ok((name, UnixListener::from_std(listener)?)));
    let (name, listener) = bound.inspect_err(|error| tracing::debug!(%error, "no hatch")).ok()?;
    let keeping = keep(Arc::clone(context), listener);
    Some((
        name,
        AbortOnDropHandle::new(task::spawn(
            &context.accept_runtime,
            &format!("hatch {from}"),
            keeping,
        )),
    ))
}

async fn keep(context: Arc<Context>, listener: UnixListener) {
    let knocks = futures::stream::poll_fn(|cx| listener.poll_accept(cx).map(Some));
    let answered = |knock: io::Result<(UnixStream, _)>| async {
        match knock {
            // The trial ends as an error too.
            Ok((stream, _)) => drop(context.in_time(answer(&context, stream)).await),
            Err(_) => tokio::time::sleep(PAUSE).await,
        }
    };
    knocks.for_each_concurrent(2 * limits::LANES, answered).await
}

async fn answer(context: &Context, mut stream: UnixStream) -> Result<()> {
    let (engine, nonce) = (context.grants.engine(), id::random()?);
    write(&mut stream, true, &Answer::Challenge { engine, nonce, screened: false }).await?;
    let Greeting::Join(join) = read(&mut stream, true).await? else {
        return refuse(&mut stream, Error::protocol("only lanes join here")).await;
    };
    // The dialler sends its ring without waiting, and must not find the socket closed.
    let file = hatch::receive_file(&stream).await;
    let ring = || file.and_then(|file| Ring::accept(&file)).map_err(no_ring);
    match Joining::admit(context, nonce, join).and_then(|hand_over| Ok((hand_over, ring()?))) {
        Ok((hand_over, ring)) => lane_of(context, stream, ring).map(hand_over),
        Err(error) => refuse(&mut stream, error).await,
    }
}

/// Whether `peer` is what answers at this name.
pub(super) async fn try_out(context: &Context, name: u128, peer: EngineId) -> bool {
    context.transports.local.is_some()
        && knock(name, peer)
            .await
            .inspect_err(|error| tracing::debug!(%error, "not on this host"))
            .is_ok()
}

/// Also gives the challenge.
pub(super) async fn knock(name: u128, peer: EngineId) -> Result<(UnixStream, u128)> {
    let mut stream =
        hatch::connect(name).await.map_err(|error| Error::io("cannot connect", &error))?;
    match read_challenge(&mut stream).await? {
        (engine, challenge, _) if engine == peer => Ok((stream, challenge)),
        _ => Err(Error::new(ErrorKind::ConnectionLost, "another engine answers at the hatch")),
    }
}

pub(super) fn no_ring(error: io::Error) -> Error {
    Error::io("cannot share memory with the peer", &error)
}

pub(super) fn lane_of(context: &Context, stream: UnixStream, mut ring: Ring) -> Result<Stream> {
    let local = context.transports.local.clone().expect("only an engine that has it uses a hatch");
    hatch::meet(&local, &stream, &mut ring).map_err(cut_short)?;
    Ok(Stream { socket: stream.into_std().map_err(cut_short)?.into(), ring: Some((ring, local)) })
}
