//! One listening socket. Its task runs on the accept actor's thread, and starts a handshake task for each
//! incoming socket. A handshake that succeeds hands its link to the accept actor.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use rustix::net::SendFlags;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::actors::context::EngineContext;
use crate::actors::handle::{ListenerHandle, ListenerKind};
use crate::actors::handshake::answer;
use crate::actors::messages::AcceptRequest;
use crate::config::{Config, Trust};
use crate::error::{Error, ErrorKind, Result};
use crate::net::handshake::in_time;
use crate::net::{Acceptor, Address, NotAccepted, Ticket, tls, unmapped};
use crate::runtime::task;
use crate::transport::Environment;
use crate::{id, limits};

fn listen_at(config: &Config, address: SocketAddr) -> io::Result<(Acceptor, SocketAddr)> {
    let socket = crate::net::socket::configured(config, address)?;
    let acceptor = Acceptor::bind(socket, address, &tls::NO_DESCRIPTOR)?;
    acceptor.address().map(|bound| (acceptor, bound))
}

fn is_taken<T>(result: &io::Result<T>) -> bool {
    result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
}

async fn bind(env: &Environment, address: &Address) -> Result<(Acceptor, SocketAddr)> {
    let (config, mut result) = (&env.config, Err(io::ErrorKind::AddrNotAvailable.into()));
    for candidate in address.resolve_for_listening(config, &env.blocking).await? {
        let range = config.port_range.clone().filter(|_| candidate.port() == 0);
        let mut ports: Vec<u16> = range.clone().map_or(vec![candidate.port()], Vec::from_iter);
        // Start at a random port, so that engines that start together do not all try the same one first.
        let first = id::random()? as usize % ports.len();
        ports.rotate_left(first);
        for port in ports {
            let mut at = candidate;
            at.set_port(port);
            result = listen_at(config, at);
            if !is_taken(&result) {
                break;
            }
        }
        if let Some(range) = range.filter(|_| is_taken(&result)) {
            let message = format!(
                "cannot listen on {address}: every port of TOWLINE_PORT_RANGE ({}-{}) is taken",
                range.start(),
                range.end()
            );
            return Err(Error::new(ErrorKind::AlreadyExists, message));
        } else if result.is_ok() || is_taken(&result) {
            break;
        }
    }
    result.map_err(|error| Error::io(format_args!("cannot listen on {address}"), &error))
}

pub(super) async fn run(
    context: Arc<EngineContext>,
    address: Address,
    kind: ListenerKind,
    stop: CancellationToken,
    reply: oneshot::Sender<Result<Arc<ListenerHandle>>>,
) {
    let stopped = CancellationToken::new();
    // The guard is declared before the socket, so that it fires only once the port is free.
    let _stopped = stopped.clone().drop_guard();
    let (config, key) = (&context.env.config, context.env.tls.key);
    let bound =
        bind(&context.env, &address).await.and_then(|bound| Ok((bound, Ticket::new_token()?)));
    let (socket, address, token) = match bound {
        Ok(((socket, address), token)) => (socket, address, token),
        Err(error) => return drop(reply.send(Err(error))),
    };
    if config.trust == Trust::Network
        && kind != ListenerKind::Restricted
        && !context.allow_list.is_set()
        && !unmapped(address).ip().is_loopback()
    {
        tracing::warn!(
            "listening on {address} with TOWLINE_TRUST=network: whoever can reach it may connect"
        );
    }
    let stops = [stop.clone(), stopped];
    let listening = ListenerHandle::new(address, config.clone(), (token, key), kind, stops);
    tracing::info!(%address, "listening");
    if reply.send(Ok(Arc::clone(&listening))).is_ok() {
        stop.run_until_cancelled(accept_all(context, socket, listening)).await;
    }
}

/// Only a refusal that a setting or an upgrade can cure is a warning. A port scan is not even a refusal.
fn report_failure(context: &EngineContext, from: SocketAddr, error: &Error) {
    use ErrorKind::*;
    if !matches!(error.kind(), Protocol | ConnectionLost | TimedOut | Closed) {
        context.meter.count_refusal(error.kind());
    }
    match error.kind() {
        Unauthorized | WrongVersion | Refused | Io => {
            context.refusals.warn(format_args!("refused {from}: {error}"))
        }
        _ => tracing::debug!(%from, %error, "handshake failed"),
    }
}

async fn accept_all(
    context: Arc<EngineContext>,
    mut socket: Acceptor,
    listening: Arc<ListenerHandle>,
) {
    loop {
        let (stream, from) = match socket.accept().await {
            Ok(accepted) => accepted,
            Err(NotAccepted::Refused(from, error)) => {
                let error = Error::io("cannot accept", &error).with_kind(ErrorKind::Refused);
                report_failure(&context, from, &error);
                continue;
            }
            Err(NotAccepted::Failed(error)) => {
                context.refusals.warn(format_args!("{}", Error::io("cannot accept", &error)));
                continue;
            }
        };
        if let Err(error) = context.allow_list.check_address(from.ip()) {
            report_failure(&context, from, &error);
            let _ = rustix::net::send(&stream, &tls::ACCESS_DENIED, SendFlags::NOSIGNAL);
            continue;
        }
        // The permit is taken after `accept`, so that an idle listener holds none. While there is none,
        // `crowded` ends the handshakes whose peers have stayed silent.
        let half_open = loop {
            let permit = Arc::clone(&context.handshakes).acquire_owned();
            match tokio::time::timeout(limits::ACCEPT_PAUSE, permit).await {
                Ok(Ok(permit)) => break permit,
                _ => context.crowded.notify_waiters(),
            }
        };
        let runtime = &context.env.runtime;
        let (context, listener) = (context.clone(), listening.clone());
        let handshake = async move {
            let answered = answer(&context, &listener, (stream, from), half_open);
            match in_time(&context.env.config, answered).await {
                Ok(Some(admitted)) => {
                    let adopt = AcceptRequest::Adopt { admitted: Box::new(admitted), from };
                    let _ = context.parent.send_async(adopt).await;
                }
                Ok(None) => {}
                Err(error) => report_failure(&context, from, &error),
            }
        };
        let handshake = listening.stop.clone().run_until_cancelled_owned(handshake);
        task::spawn(runtime, &format!("handshake {from}"), handshake);
    }
}
