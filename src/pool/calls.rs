//! A pool client's requests and their replies. Any thread may make a call.
//!
//! Each call posts its own receive and its send under one lock. Messages keep their order, so every reply
//! lands in the right call's receive, and no task is needed to match them.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rustix_futex_sync::Mutex;
use tokio::sync::Semaphore;

use super::messages::{self, MESSAGE_BYTES, PoolReply, PoolRequest};
use crate::{Blocks, Connection, Engine, Error, Region, Result, Transfer, limits};

const SPARE_BUFFERS: usize = 16;

pub(super) struct Calls {
    engine: Engine,
    pub(super) connection: Connection,
    last_id: AtomicU64,
    room: Semaphore,
    state: Mutex<CallState>,
}

#[derive(Default)]
struct CallState {
    /// The serial number of the last reply that is due.
    serial: u64,
    spare: Vec<Region>,
    /// A buffer shared by the requests whose replies nobody reads, and how much of it they have used.
    scratch: Option<(Region, u64)>,
    /// The exchanges of dropped calls. They must run to their ends, since cancelling either transfer
    /// would give every later call the wrong reply.
    abandoned: VecDeque<Exchange>,
}

struct Exchange {
    send: Transfer,
    receive: Transfer,
    serial: u64,
}

/// An exchange that a call waits for. Dropping it moves the exchange to `abandoned`.
struct Awaited<'a>(&'a Calls, Option<Exchange>);

impl Awaited<'_> {
    /// Waits for the reply. Gives its length, and the serial number that it must have.
    async fn end(mut self) -> Result<(u64, u64)> {
        let Exchange { send, receive, serial } = self.1.as_mut().expect("only ending takes it");
        let ended = futures::try_join!(send, receive).map(|(_, len)| (len, *serial));
        self.1 = None;
        ended
    }
}

impl Drop for Awaited<'_> {
    fn drop(&mut self) {
        self.0.state.lock().abandoned.extend(self.1.take());
    }
}

impl Calls {
    pub(super) fn new(engine: &Engine, connection: Connection) -> Self {
        let (last_id, state) = Default::default();
        Self {
            engine: engine.clone(),
            connection,
            last_id,
            room: Semaphore::new(limits::POOL_CALLS),
            state,
        }
    }

    pub(super) fn new_id(&self) -> u64 {
        self.last_id.fetch_add(1, Ordering::Relaxed) + 1
    }

    fn new_buffer(&self) -> Result<Region> {
        self.engine.alloc(2 * MESSAGE_BYTES)
    }

    fn receive(&self, buffer: &Region) -> Transfer {
        self.connection.recv(Blocks::single(buffer, MESSAGE_BYTES, MESSAGE_BYTES))
    }

    /// Waits for the server's first message, which shows that a pool server is serving this very
    /// connection.
    pub(super) async fn await_greeting(&self) -> Result<()> {
        self.receive(&self.new_buffer()?).timeout(self.engine.config().timeout).await.map(drop)
    }

    /// Posts the receive, and sends the request from `at` in `buffer`. Also gives the request's length.
    fn start(
        &self,
        state: &mut CallState,
        buffer: &Region,
        at: u64,
        request: &PoolRequest,
    ) -> Result<(Exchange, u64)> {
        let (len, receive) = (messages::put(buffer, at, request)?, self.receive(buffer));
        // The send has no timeout, since the server's disk may take any time. Heartbeats find a server
        // that has gone.
        let send = self.connection.send(Blocks::single(buffer, at, len)).timeout(Duration::MAX);
        state.serial += 1;
        Ok((Exchange { send, receive, serial: state.serial }, len))
    }

    /// Sends a short request without waiting for its reply, as dropping a handle must.
    pub(super) fn tell(&self, request: &PoolRequest) {
        let state = &mut *self.state.lock();
        while state
            .abandoned
            .pop_front_if(|old| old.receive.result().and(old.send.result()).is_some())
            .is_some()
        {}
        let scratch = state.scratch.take().filter(|(_, used)| *used < MESSAGE_BYTES / 2);
        let told: Result<()> =
            scratch.map_or_else(|| Ok((self.new_buffer()?, 0)), Ok).and_then(|(buffer, used)| {
                let (exchange, len) = self.start(state, &buffer, used, request)?;
                state.abandoned.push_back(exchange);
                state.scratch = Some((buffer, used + len));
                Ok(())
            });
        // If the request cannot be sent, close the connection. That frees the pool or the map too.
        let _ = told.inspect_err(|_| drop(self.connection.close()));
    }

    /// Sends a request, and waits for its reply. Cancel-safe, though the request may still be carried
    /// out.
    pub(super) async fn ask(&self, request: PoolRequest) -> Result<PoolReply> {
        let _place = self.room.acquire().await;
        let excess = || {
            let abandoned = &mut self.state.lock().abandoned;
            (abandoned.len() > limits::POOL_CALLS).then(|| Awaited(self, abandoned.pop_front()))
        };
        while let Some(oldest) = excess() {
            let _ = oldest.end().await;
        }
        let spare = self.state.lock().spare.pop();
        let buffer = spare.map_or_else(|| self.new_buffer(), Ok)?;
        let (exchange, _) = self.start(&mut self.state.lock(), &buffer, 0, &request)?;
        let reply = Awaited(self, Some(exchange)).end().await.and_then(|(len, serial)| {
            // A wrong serial number means that the connection has dialled again, and the server has
            // started a new session.
            let lost = || {
                Error::connection_lost("the connection was lost, and its pools and maps with it")
            };
            Some(messages::take::<PoolReply>(&buffer, len)?)
                .filter(|reply| reply.serial == serial)
                .ok_or_else(lost)
        });
        let peer = self.connection.peer_address().into();
        let reply = reply
            .inspect_err(|_| drop(self.connection.close()))
            .map_err(|error| error.with_peer(&peer))?;
        let spare = &mut self.state.lock().spare;
        spare.extend((spare.len() < SPARE_BUFFERS).then_some(buffer));
        match reply.fault {
            Some(fault) => Err(fault.into_error("the server says").with_peer(&peer)),
            None => Ok(reply),
        }
    }
}

impl Drop for Calls {
    fn drop(&mut self) {
        drop(self.connection.close());
    }
}
