//! One listening socket. Its task runs on the accept actor's thread, and starts a handshake task for each
//! incoming socket. A handshake that succeeds hands its link to the accept actor.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use rustix::net::SendFlags;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::actors::context::EngineContext;
use crate::actors::handle::{ListenerHandle, ListenerKind};
use crate::actors::handshake::answer;
use crate::actors::messages::AcceptRequest;
use crate::config::{Config, Trust};
use crate::error::{Error, ErrorKind, Result};
use crate::net::handshake::in_time;
use crate::net::{Address, Ticket, tls, unmapped};
use crate::runtime::task;
use crate::{id, limits};

const BACKLOG: u32 = 4096;
fn listen_at(config: &Config, address: SocketAddr) -> io::Result<(TcpListener, SocketAddr)> {
    let socket = crate::net::socket::configured(config, address)?;
    // A restarted engine can then bind its port at once. Two engines still cannot share a port.
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    let listener = socket.listen(BACKLOG)?;
    listener.local_addr().map(|bound| (listener, bound))
}

fn is_taken<T>(result: &io::Result<T>) -> bool {
    result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
}

async fn bind(config: &Config, address: &Address) -> Result<(TcpListener, SocketAddr)> {
    let mut result = Err(io::ErrorKind::AddrNotAvailable.into());
    for candidate in address.resolve(config).await? {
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

/// Shuts the socket down when it is dropped. Closing it would not free the port while a forked child
/// still has the descriptor.
struct ShutDownOnDrop(TcpListener);

impl Drop for ShutDownOnDrop {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.0, rustix::net::Shutdown::Both);
    }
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
    let bound = bind(config, &address).await.and_then(|bound| Ok((bound, Ticket::new_token()?)));
    let (socket, address, token) = match bound {
        Ok(((socket, address), token)) => (ShutDownOnDrop(socket), address, token),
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
        stop.run_until_cancelled(accept_all(context, &socket.0, listening)).await;
    }
}

/// Only a refusal that a setting or an upgrade can cure is a warning. A port scan is not.
fn report_failure(context: &EngineContext, from: SocketAddr, error: &Error) {
    match error.kind() {
        ErrorKind::Unauthorized | ErrorKind::WrongVersion => {
            context.refusals.warn(format_args!("refused {from}: {error}"))
        }
        _ => tracing::debug!(%from, %error, "handshake failed"),
    }
}

async fn accept_all(
    context: Arc<EngineContext>,
    socket: &TcpListener,
    listening: Arc<ListenerHandle>,
) {
    let mut warned = false;
    loop {
        let (stream, from) = match socket.accept().await {
            Ok((stream, from)) => (stream, unmapped(from)),
            Err(error) => {
                if !std::mem::replace(&mut warned, true) {
                    tracing::warn!(%error, "cannot accept; further failures are not logged");
                }
                tokio::time::sleep(limits::ACCEPT_PAUSE).await;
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
