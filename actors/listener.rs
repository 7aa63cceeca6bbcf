//! One listening socket: accepts, and starts a handshake for each socket that comes.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustix_futex_sync::Mutex;
use tokio::net::TcpListener;
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::CancellationToken;

use super::accept::Request;
use super::{Applicant, Context, Handle, handshake, task};
use crate::address::{Address, unmapped};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::transport::tcp;
use crate::{id, limits};

const BACKLOG: u32 = 4096;
/// Out of descriptors, `accept` fails at once and stays ready, so retrying at once would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub(crate) struct Listening {
    pub(crate) address: SocketAddr,
    pub(crate) config: Config,
    stop: CancellationToken,
    stopped: CancellationToken,
    /// Live connections that `accept` has not yet given out, oldest first.
    unclaimed: Mutex<BTreeMap<u64, Weak<Handle>>>,
    arrived: Notify,
    /// If the listening program decides who comes in.
    applicants: Option<(async_channel::Sender<Applicant>, async_channel::Receiver<Applicant>)>,
}

fn stopped() -> Error {
    Error::new(ErrorKind::Closed, "the listener has stopped")
}

impl Listening {
    pub(super) fn add(&self, connection: &Arc<Handle>) {
        let mut unclaimed = self.unclaimed.lock();
        // Nobody tells us of the end of one that we dialled and the peer shares.
        if unclaimed.len().is_power_of_two() {
            unclaimed.retain(|_, connection| connection.strong_count() > 0);
        }
        unclaimed.insert(connection.serial, Arc::downgrade(connection));
        drop(unclaimed);
        self.arrived.notify_waiters();
    }

    pub(crate) fn screen(&self) -> Option<&async_channel::Sender<Applicant>> {
        self.applicants.as_ref().map(|(sender, _)| sender)
    }

    pub(crate) async fn next_applicant(&self) -> Result<Applicant> {
        let unscreened = || Error::invalid("only a listener from `listen_screened` has requests");
        let (_, applicants) = self.applicants.as_ref().ok_or_else(unscreened)?;
        while let Some(Ok(applicant)) = self.stop.run_until_cancelled(applicants.recv()).await {
            if !applicant.verdict.is_closed() {
                return Ok(applicant);
            }
        }
        Err(stopped())
    }

    pub(super) fn remove(&self, serial: u64) {
        self.unclaimed.lock().remove(&serial);
    }

    pub(crate) async fn accept(&self) -> Result<Arc<Handle>> {
        if self.applicants.is_some() {
            return Err(Error::invalid(
                "a screened listener gives its connections through `next_request`",
            ));
        }
        loop {
            let arrived = self.arrived.notified();
            let mut oldest_first = std::iter::from_fn(|| self.unclaimed.lock().pop_first());
            if let Some(connection) = oldest_first.find_map(|(_, connection)| connection.upgrade())
            {
                return Ok(connection);
            }
            if self.stop.run_until_cancelled(arrived).await.is_none() {
                return Err(stopped());
            }
        }
    }

    pub(crate) fn stop(&self) -> impl Future<Output = ()> + use<> {
        self.stop.cancel();
        self.stopped.clone().cancelled_owned()
    }
}

fn listen_at(config: &Config, address: SocketAddr) -> io::Result<(TcpListener, SocketAddr)> {
    let socket = tcp::socket(config, address)?;
    // Lets a restarted engine have its port at once. It does not let two engines share one.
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
        // Engines that start together then do not all try the same port first.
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

/// Closing alone would leave the port open for as long as any forked child lives.
struct ShutDownOnDrop(TcpListener);

impl Drop for ShutDownOnDrop {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.0, rustix::net::Shutdown::Both);
    }
}

pub(super) async fn run(
    context: Arc<Context>,
    address: Address,
    screened: bool,
    stop: CancellationToken,
    reply: oneshot::Sender<Result<Arc<Listening>>>,
) {
    let stopped = CancellationToken::new();
    // Declared before the socket, so that it fires only once the port is free.
    let _stopped = stopped.clone().drop_guard();
    let (socket, address) = match bind(&context.config, &address).await {
        Ok((socket, address)) => (ShutDownOnDrop(socket), address),
        Err(error) => return drop(reply.send(Err(error))),
    };
    let is_open = context.secret.is_none()
        && !context.allow_list.is_set()
        && !unmapped(address).ip().is_loopback();
    if is_open && !context.has_warned.swap(true, Ordering::Relaxed) {
        tracing::warn!(
            "listening on {address} with neither TOWLINE_SECRET nor TOWLINE_ALLOW: whoever can reach it may connect"
        );
    }
    let ((unclaimed, arrived), config) = (Default::default(), context.config.clone());
    let applicants = screened.then(|| async_channel::bounded(limits::APPLICANTS));
    let listening = Arc::new(Listening {
        address,
        config,
        stop: stop.clone(),
        stopped,
        unclaimed,
        arrived,
        applicants,
    });
    tracing::info!(%address, "listening");
    if reply.send(Ok(Arc::clone(&listening))).is_ok() {
        stop.run_until_cancelled(accept_all(context, &socket.0, listening)).await;
    }
}

async fn accept_all(context: Arc<Context>, socket: &TcpListener, listening: Arc<Listening>) {
    let mut warned = false;
    loop {
        let (stream, from) = match socket.accept().await {
            Ok((stream, from)) => (stream, unmapped(from)),
            Err(error) => {
                if !std::mem::replace(&mut warned, true) {
                    tracing::warn!(%error, "cannot accept; further failures are not logged");
                }
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            }
        };
        // Anyone who can reach the port can cause a failure here, so it must not fill the log.
        if let Err(error) = context.allow_list.check_address(from.ip()) {
            tracing::debug!(%error, "turned away");
            handshake::turn_away(stream, &error);
            continue;
        }
        // Taken only now, so that an idle listener holds none.
        let half_open = loop {
            match tokio::time::timeout(
                ACCEPT_PAUSE,
                Arc::clone(&context.handshakes).acquire_owned(),
            )
            .await
            {
                Ok(Ok(permit)) => break permit,
                _ => context.crowded.notify_waiters(),
            }
        };
        let runtime = &context.accept_runtime;
        let (context, listener) = (context.clone(), listening.clone());
        let handshake = async move {
            match context
                .in_time(handshake::answer(&context, &listener, (stream, from), half_open))
                .await
            {
                Ok(Some(admitted)) => drop(
                    context
                        .parent
                        .send_async(Request::Adopt { admitted: Box::new(admitted), from, listener })
                        .await,
                ),
                Ok(None) => {}
                Err(error) => tracing::debug!(%error, "handshake failed"),
            }
        };
        task::spawn(
            runtime,
            &format!("handshake {from}"),
            listening.stop.clone().run_until_cancelled_owned(handshake),
        );
    }
}
