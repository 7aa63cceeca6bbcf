//! `Connection`, a handle to one connection actor. Every transfer and query starts here, as a job for it.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::batch::{Batch, Blocks};
use super::grant::check_name;
use super::transfer::Transfer;
use crate::actors::{ConnectionHandle, ConnectionState};
use crate::config::Transport;
use crate::error::{Error, ErrorKind, Result};
use crate::id::EngineId;
use crate::limits;
use crate::memory::Plan;
use crate::protocol::{Stats, Work};
use crate::runtime::wakers;
use crate::wire::{Access, Descriptor, Page, Published, Query};

/// A cheap, cloneable handle to one peer. Either end can start transfers.
///
/// One from [`Engine::session`](crate::Engine::session) reconnects when it is next used. An accepted
/// one ends when the peer is lost, and the peer comes back as a new connection. Dropping handles
/// closes nothing.
///
/// Transfers start at the call, from any thread, and run side by side in no particular order. To
/// order two, await the first or [`flush`](Self::flush).
#[derive(Clone)]
pub struct Connection(pub(super) Arc<ConnectionHandle>);

impl Connection {
    pub(crate) fn new(handle: Arc<ConnectionHandle>) -> Self {
        Self(handle)
    }

    fn start(&self, work: Work, plan: Plan, notification: Option<Vec<u8>>) -> Transfer {
        let (job, inline) = self.0.start(work, plan, notification);
        Transfer::new(job, inline, Arc::clone(&self.0))
    }

    pub(crate) fn connected(&self) -> Transfer {
        self.start(Work::Connect, Plan::default(), None)
    }

    /// Copies each local block to its place in the peer's memory.
    pub fn write(&self, batch: Batch) -> Transfer {
        self.start(Work::Write, batch.plan, batch.notification)
    }

    /// Fills each local block from its place in the peer's memory.
    pub fn read(&self, batch: Batch) -> Transfer {
        self.start(Work::Read, batch.plan, batch.notification)
    }

    /// Sends a message. It succeeds once the bytes are in the blocks of the peer's
    /// [`recv`](Self::recv), and times out if the peer posts none.
    pub fn send(&self, message: Blocks) -> Transfer {
        self.start(Work::Send, message.plan, None)
    }

    /// Receives a message straight into `buffer`, and gives its length. Messages fill receives in
    /// the order in which each were started.
    ///
    /// It waits for a message without a timeout, unless the transfer is given one. Cancelling it
    /// loses no message; if one had begun to arrive, its send fails. A message that does not fit
    /// fails at both ends with [`MessageTooLarge`](ErrorKind::MessageTooLarge).
    pub fn recv(&self, buffer: Blocks) -> Transfer {
        self.start(Work::Receive, buffer.plan, None)
    }

    /// Sends a notification of up to 64 KiB on its own, after those sent this way before it.
    ///
    /// It succeeds once the peer has it, which may be an instant before its stream does. It does not
    /// wait for unfinished transfers: for that, attach it with [`Batch::notify`].
    pub fn notify(&self, payload: impl AsRef<[u8]>) -> Transfer {
        self.start(Work::Notify, Plan::default(), Some(payload.as_ref().to_vec()))
    }

    /// Ends when every write, read, send and notification started so far has ended.
    ///
    /// It fails if a [detached](Transfer::detach) transfer has failed since the last flush. The
    /// others report only through their own handles, so `Ok` here says nothing of them.
    pub fn flush(&self) -> Transfer {
        self.start(Work::Flush, Plan::default(), None)
    }

    /// Asks the peer for the grant that it publishes as `name` right now.
    ///
    /// Cancel-safe.
    pub async fn lookup(&self, name: &str) -> Result<Descriptor> {
        check_name(name)?;
        self.find(Query::Name { name: name.to_owned() }, || format!("no grant is named {name:?}"))
            .await
    }

    /// Asks the peer for a published grant that allows `access` to the `len` bytes at its virtual
    /// `address`. [`Descriptor::offset_of`] then turns addresses into offsets.
    ///
    /// Cancel-safe.
    pub async fn lookup_address(
        &self,
        address: u64,
        len: u64,
        access: Access,
    ) -> Result<Descriptor> {
        let missing =
            || format!("no published grant gives {access} access to {len} bytes at {address:#x}");
        self.find(Query::Address { address, len, access }, missing).await
    }

    /// Asks the peer for all that it publishes, oldest first.
    ///
    /// Cancel-safe.
    pub async fn published(&self) -> Result<Vec<Published>> {
        let (mut rows, mut next) = (Vec::<Published>::new(), Some(0));
        while let Some(from) = next {
            let page = self.ask(Query::List { from }).await?;
            if let Some(fault) = page.fault {
                return Err(self.error(fault.into_error("the peer gives no listing")));
            }
            // After a restart the query is sent again, to a new engine with a different table.
            let answered_by =
                page.rows.first().map(|row| row.descriptor.engine).or_else(|| self.peer_id());
            if rows.last().is_some_and(|row| Some(row.descriptor.engine) != answered_by) {
                return Err(
                    self.error(Error::connection_lost("the peer restarted during the listing"))
                );
            }
            let overlong = page
                .rows
                .iter()
                .flat_map(|row| &row.name)
                .any(|name| name.len() > limits::NAME_BYTES);
            if overlong
                || rows.len() > limits::GRANTS
                || (page.rows.is_empty() && page.next.is_some())
            {
                return Err(self.error(Error::protocol("a listing beyond the limits")));
            }
            rows.extend(page.rows);
            next = page.next;
        }
        Ok(rows)
    }

    /// Asks the peer for a number that changes whenever it revokes a published grant, or restarts.
    ///
    /// While it stays the same, whatever was looked up after it was first seen still holds.
    ///
    /// Cancel-safe.
    pub async fn revision(&self) -> Result<u64> {
        self.ask(Query::Probe {}).await.map(|page| page.revision)
    }

    /// Has the peer read `len` granted bytes at `offset` now, and gives their 128-bit XXH3 hash. `len` is
    /// from 1 byte to 4 MiB.
    ///
    /// If every part still has the same hash after the last one was read, the parts are of one version,
    /// unless a change was undone in between.
    ///
    /// Cancel-safe.
    pub async fn checksum(&self, remote: &Descriptor, offset: u64, len: u64) -> Result<u128> {
        let page = self.ask(Query::Checksum { grant: remote.grant, offset, len }).await?;
        let refusal = || match page.fault {
            Some(fault) => fault.into_error("the peer cannot read the bytes"),
            None => Error::protocol("a reply without its checksum"),
        };
        page.checksum.ok_or_else(|| self.error(refusal()))
    }

    async fn find(&self, query: Query, missing: impl FnOnce() -> String) -> Result<Descriptor> {
        let page = self.ask(query).await?;
        if let Some(fault) = page.fault {
            return Err(self.error(fault.into_error("the grant cannot be used")));
        }
        let found = page.rows.first().map(|row| row.descriptor);
        found.ok_or_else(|| self.error(Error::new(ErrorKind::NotFound, missing())))
    }

    async fn ask(&self, query: Query) -> Result<Page> {
        let reply = Arc::new(OnceLock::new());
        self.start(Work::Query(query, Arc::clone(&reply)), Plan::default(), None).await?;
        Ok(reply.get().cloned().unwrap_or_default())
    }

    fn error(&self, error: Error) -> Error {
        error.with_peer(&self.0.shared.peer)
    }

    /// The engine at the other end, while connected.
    pub fn peer_id(&self) -> Option<EngineId> {
        self.0.peer_id()
    }

    /// Whether it is connected, and a test has shown that the peer is on this host. That test is made
    /// only if both ends allow [`Transport::Local`].
    pub fn is_local(&self) -> bool {
        self.0
            .shared
            .meter
            .counters
            .lock()
            .link
            .is_some_and(|(_, transport)| transport == Transport::Local)
    }

    /// The address that was dialled, or that the peer came from. For a ticket it is the ticket's first.
    pub fn peer_address(&self) -> &str {
        &self.0.shared.peer
    }

    /// The tag that the dialler gave, exactly, so escape it before printing it.
    pub fn tag(&self) -> String {
        self.0.peer_data.lock().tag.clone()
    }

    /// What the other end attached when the connection was last made.
    pub fn private_data(&self) -> Vec<u8> {
        self.0.peer_data.lock().data.clone()
    }

    /// Its present state.
    pub fn state(&self) -> ConnectionState {
        *self.0.state.borrow()
    }

    /// Waits until the state is `wanted`, or [`Closed`](ConnectionState::Closed), and gives it. It
    /// dials nothing, and may miss a state that passes quickly.
    ///
    /// Cancel-safe.
    pub async fn wait_for_state(
        &self,
        mut wanted: impl FnMut(ConnectionState) -> bool,
    ) -> ConnectionState {
        let mut states = self.0.state.subscribe();
        loop {
            let state = *states.borrow_and_update();
            if state == ConnectionState::Closed
                || wanted(state)
                || wakers::guarded(states.changed()).await.is_err()
            {
                return state;
            }
        }
    }

    /// Checks that the peer's process answers, dialling if it must, and gives the time that took.
    ///
    /// Cancel-safe.
    pub async fn probe(&self) -> Result<Duration> {
        let began = Instant::now();
        self.ask(Query::Probe {}).await.map(|_| began.elapsed())
    }

    /// Asks the peer for memory on which to measure the link: a grant to read, and one to write.
    ///
    /// Every engine makes them when it is first asked, and keeps nothing of its own there. Each has 4 MiB.
    ///
    /// Cancel-safe.
    pub async fn scratch_grants(&self) -> Result<(Descriptor, Descriptor)> {
        let page = self.ask(Query::Scratch {}).await?;
        match (page.fault, page.rows.as_slice()) {
            (Some(fault), _) => {
                Err(self.error(fault.into_error("the peer gives no scratch memory")))
            }
            (None, [source, sink]) => Ok((source.descriptor, sink.descriptor)),
            _ => Err(self.error(Error::protocol("a reply without its two grants"))),
        }
    }

    /// What has happened on this connection so far.
    pub fn stats(&self) -> Stats {
        self.0.shared.meter.snapshot()
    }

    /// Ends the connection for good, for all clones, once all that either end has started has ended.
    ///
    /// It begins at the call. From then on neither end can start anything but a receive. It fails
    /// if the peer is lost first, or nothing moves for `TOWLINE_PEER_TIMEOUT`; the connection has
    /// ended then too. The transfers report through their own handles.
    ///
    /// Cancel-safe: call it again to wait again.
    pub fn disconnect(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        wakers::guarded(self.0.disconnect())
    }

    /// [Disconnects](Self::disconnect) all of them at once, each with its own result.
    pub fn disconnect_all(
        connections: &[Connection],
    ) -> impl Future<Output = Vec<Result<()>>> + Send + use<> {
        futures::future::join_all(connections.iter().map(Connection::disconnect))
    }

    /// Ends the connection at once and for good, for all clones, and takes it out of the session cache.
    ///
    /// Unfinished transfers fail with [`Cancelled`](ErrorKind::Cancelled), and later ones with
    /// [`Closed`](ErrorKind::Closed). It begins at the call. When the future ends, no byte can
    /// land through it.
    ///
    /// Cancel-safe: call it again to wait again.
    pub fn close(&self) -> impl Future<Output = ()> + Send + use<> {
        let closer = self.0.closer();
        closer.close(Error::new(ErrorKind::Cancelled, "the connection was closed"));
        wakers::guarded(closer.exited())
    }
}

/// Two handles are equal if they refer to the same connection.
impl PartialEq for Connection {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Connection {}

impl Hash for Connection {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("address", &self.peer_address())
            .field("id", &self.peer_id())
            .finish()
    }
}
