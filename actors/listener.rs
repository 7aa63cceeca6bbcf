//! One listening socket: accepts, and starts a handshake for each socket that comes.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::CancellationToken;

use super::accept::Request;
use super::handshake::{self, Joins};
use super::{Context, Handle, task};
use crate::address::{Address, unmapped};
use crate::error::{Error, ErrorKind, Result};

const BACKLOG: u32 = 4096;
/// Out of descriptors, `accept` fails at once and stays ready, so retrying at once would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub(crate) struct Listening {
    pub(crate) address: SocketAddr,
    stop: CancellationToken,
    stopped: CancellationToken,
    /// Live connections that `accept` has not yet given out, oldest first.
    unclaimed: Mutex<BTreeMap<u64, Arc<Handle>>>,
    arrived: Notify,
}

impl Listening {
    pub(super) fn add(&self, serial: u64, connection: Arc<Handle>) {
        self.unclaimed.lock().insert(serial, connection);
        self.arrived.notify_waiters();
    }

    pub(super) fn remove(&self, serial: u64) {
        self.unclaimed.lock().remove(&serial);
    }

    pub(crate) async fn accept(&self) -> Result<Arc<Handle>> {
        loop {
            let arrived = self.arrived.notified();
            if let Some((_, connection)) = self.unclaimed.lock().pop_first() {
                return Ok(connection);
            }
            if self.stop.run_until_cancelled(arrived).await.is_none() {
                return Err(Error::new(ErrorKind::Closed, "the listener has stopped"));
            }
        }
    }

    pub(crate) fn stop(&self) -> impl Future<Output = ()> + use<> {
        self.stop.cancel();
        self.stopped.clone().cancelled_owned()
    }
}

async fn bind(context: &Context, address: &Address) -> Result<(TcpListener, SocketAddr)> {
    let mut result = Err(std::io::ErrorKind::AddrNotAvailable.into());
    for candidate in address.resolve().await? {
        result = context.socket(candidate).and_then(|socket| {
            // Lets a restarted engine have its port at once. It does not let two engines share one.
            socket.set_reuseaddr(true)?;
            socket.bind(candidate)?;
            let listener = socket.listen(BACKLOG)?;
            listener.local_addr().map(|bound| (listener, bound))
        });
        if !result.as_ref().is_err_and(|error| error.kind() != std::io::ErrorKind::AddrInUse) {
            break;
        }
    }
    result.map_err(|error| Error::io(format_args!("cannot listen on {address}"), &error))
}

pub(super) async fn run(
    context: Arc<Context>,
    address: Address,
    parent: flume::Sender<Request>,
    stop: CancellationToken,
    reply: oneshot::Sender<Result<Arc<Listening>>>,
) {
    let stopped = CancellationToken::new();
    // Declared before the socket, so that it fires only once the port is free.
    let _stopped = stopped.clone().drop_guard();
    let (socket, address) = match bind(&context, &address).await {
        Ok(bound) => bound,
        Err(error) => return drop(reply.send(Err(error))),
    };
    let (unclaimed, arrived) = Default::default();
    let listening =
        Arc::new(Listening { address, stop: stop.clone(), stopped, unclaimed, arrived });
    if reply.send(Ok(Arc::clone(&listening))).is_ok() {
        tracing::info!(%address, "listening");
        stop.run_until_cancelled(accept_all(context, &socket, listening, parent)).await;
    }
}

async fn accept_all(
    context: Arc<Context>,
    socket: &TcpListener,
    listening: Arc<Listening>,
    parent: flume::Sender<Request>,
) {
    let (joins, mut warned) = (Arc::new(Joins::default()), false);
    while let Ok(half_open) = Arc::clone(&context.handshakes).acquire_owned().await {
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
        let runtime = &context.accept_runtime;
        let (context, joins, listener, parent) =
            (context.clone(), joins.clone(), listening.clone(), parent.clone());
        let handshake = async move {
            match context.in_time(handshake::answer(&context, &joins, stream, half_open)).await {
                Ok(Some(admitted)) => {
                    drop(parent.send_async(Request::Adopt { admitted, from, listener }).await)
                }
                Ok(None) => {}
                // Anyone who can reach the port can cause this, so it must not fill the log.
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
