//! The pool server, and its thread, which has a task for each client. That thread only waits: all file
//! operations run on its blocking threads.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix_futex_sync::Mutex;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::folder::{Folder, OpenedFile};
use super::messages::{self, MARKER, MESSAGE_BYTES, PoolReply};
use super::session::{Session, Step, Store};
use crate::runtime::{BlockingPool, DetachedRuntime, Threads};
use crate::{Access, Blocks, Connection, Engine, Error, Grant, Listener, Region, Result, limits};

/// Offers the files and block devices of a folder as [pools](crate::Pools).
///
/// Dropping it disconnects its clients, and waits for the disk to finish what it has begun.
#[must_use = "dropping it stops the server"]
pub struct PoolServer {
    _marker: Grant,
    _threads: Threads,
}

impl PoolServer {
    /// Serves the clients that connect at `listener`, which must be of `engine`. Whoever is let in there
    /// can read, write, create and replace every pool.
    ///
    /// It takes all that [`Listener::accept`] would give. An engine can have one server.
    pub fn start(engine: &Engine, listener: &Listener, folder: impl AsRef<Path>) -> Result<Self> {
        if listener.is_screened() {
            return Err(Error::invalid("pools cannot be served at a screened listener"));
        }
        let disk = BlockingPool::start("towline-disk", limits::BLOCKING_THREADS)?;
        let store = Store {
            disk: disk.clone(),
            engine: engine.clone(),
            folder: Folder::open(folder.as_ref())?,
            mapped: Mutex::default(),
        };
        let _marker = engine.alloc(0)?.grant(.., Access::Read)?.publish(MARKER)?;
        let runtime = DetachedRuntime::start(|runtime| runtime)?;
        let mut threads = Threads::default();
        let serving = serve(Arc::new(store), listener.clone(), threads.stop.clone());
        threads.spawn("towline-pools".into(), move || {
            runtime.block_on(serving);
            drop(runtime);
            disk.wait_until_idle();
        })?;
        Ok(Self { _marker, _threads: threads })
    }
}

impl fmt::Debug for PoolServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("PoolServer")
    }
}

async fn serve(store: Arc<Store>, listener: Listener, stop: CancellationToken) {
    let mut clients = JoinSet::new();
    while let Some(Ok(connection)) = stop.run_until_cancelled(listener.accept()).await {
        while clients.try_join_next().is_some() {}
        if connection.private_data() == MARKER.as_bytes() {
            clients.spawn(serve_client(Arc::clone(&store), connection, stop.clone()));
        }
    }
    while clients.join_next().await.is_some() {}
}

async fn serve_client(store: Arc<Store>, connection: Connection, stop: CancellationToken) {
    let (engine, disk) = (store.engine.clone(), store.disk.clone());
    let session = Arc::new(Mutex::new(Session::new(store, connection.peer_address())));
    let serving = async {
        let buffer = disk.run(move || engine.alloc(2 * MESSAGE_BYTES)).await??;
        answer(&connection, &buffer, &session, &disk).await
    };
    if let Some(Err(error)) = stop.run_until_cancelled(serving).await {
        tracing::debug!(%error, "a client of the pools has gone");
    }
    connection.close().await;
    let _ = disk.run(move || drop(session)).await;
}

async fn answer(
    connection: &Connection,
    buffer: &Region,
    session: &Arc<Mutex<Session>>,
    disk: &BlockingPool,
) -> Result<()> {
    let (owed, mut replies) = mpsc::channel(limits::PIPELINED_REQUESTS);
    let listening = async {
        loop {
            let len = connection.recv(Blocks::single(buffer, MESSAGE_BYTES, MESSAGE_BYTES)).await?;
            let (request, session) = (messages::take(buffer, len), Arc::clone(session));
            let step = disk.run(move || session.lock().carry_out(request?)).await.flatten();
            let disk = disk.clone();
            let reply = tokio::spawn(async move {
                match step? {
                    Step::Done(reply) => Ok(reply),
                    Step::Sync(pool, ticket) => {
                        sync(&disk, pool, ticket).await.map(|()| PoolReply::default())
                    }
                }
            });
            owed.send(reply).await.map_err(|_| Error::engine_stopped())?;
        }
    };
    let answering = async {
        let mut reply = PoolReply::default();
        loop {
            let len = messages::put(buffer, 0, &reply)?;
            connection.send(Blocks::single(buffer, 0, len)).timeout(Duration::MAX).await?;
            let next = replies.recv().await.ok_or_else(Error::engine_stopped)?.await;
            reply = PoolReply {
                serial: reply.serial + 1,
                ..next.unwrap_or_else(|_| Err(Error::engine_stopped())).into()
            };
        }
    };
    tokio::select! {
        ended = listening => ended,
        ended = answering => ended,
    }
}

async fn sync(disk: &BlockingPool, pool: Arc<OpenedFile>, ticket: u64) -> Result<()> {
    let turn = Arc::clone(&pool.backing().turn).lock_owned().await;
    // The pool is dropped on the blocking thread too, since closing it may block.
    disk.run(move || (pool.backing().sync(ticket), turn).0).await?
}
