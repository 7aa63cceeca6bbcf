//! A client's requests. Each posts its own receive, and messages keep their order, so a call needs no
//! task to find its reply.

use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::messages::{self, MESSAGE_BYTES, Reply, Request};
use crate::{Blocks, Connection, Engine, Region, Result, Transfer};

const SPARE_BUFFERS: usize = 16;

pub(super) struct Calls {
    engine: Engine,
    pub(super) connection: Connection,
    last_id: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    spare: Vec<Region>,
    /// Cancelling either transfer would give every later call the wrong reply.
    abandoned: Vec<Exchange>,
}

struct Exchange {
    send: Transfer,
    receive: Transfer,
    buffer: Region,
}

/// Abandons its exchange if it is dropped.
struct Awaited<'a>(&'a Calls, Option<Exchange>);

impl Drop for Awaited<'_> {
    fn drop(&mut self) {
        self.0.state.lock().abandoned.extend(self.1.take());
    }
}

impl State {
    fn recycle(&mut self, buffer: Region) {
        if self.spare.len() < SPARE_BUFFERS {
            self.spare.push(buffer);
        }
    }
}

impl Calls {
    pub(super) fn new(engine: &Engine, connection: Connection) -> Self {
        Self {
            engine: engine.clone(),
            connection,
            last_id: AtomicU64::new(0),
            state: Mutex::default(),
        }
    }

    pub(super) fn new_id(&self) -> u64 {
        self.last_id.fetch_add(1, Ordering::Relaxed) + 1
    }

    fn start(&self, request: &Request) -> Result<Awaited<'_>> {
        let mut state = self.state.lock();
        let ended = state
            .abandoned
            .iter()
            .take_while(|old| old.receive.result().and(old.send.result()).is_some())
            .count();
        state
            .abandoned
            .drain(..ended)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|old| state.recycle(old.buffer));
        let buffer = state.spare.pop().map_or_else(|| self.engine.alloc(2 * MESSAGE_BYTES), Ok)?;
        let len = messages::put(&buffer, request)?;
        let receive = self.connection.recv(Blocks::single(&buffer, MESSAGE_BYTES, MESSAGE_BYTES));
        // A disk may take any time. Heartbeats find a server that has gone.
        let send =
            self.connection.send(Blocks::single(&buffer, 0, len)).timeout(std::time::Duration::MAX);
        drop(state);
        Ok(Awaited(self, Some(Exchange { send, receive, buffer })))
    }

    /// For a handle that is dropped.
    pub(super) fn tell(&self, request: &Request) {
        let _ = self.start(request);
    }

    /// Cancel-safe, though the request may be carried out.
    pub(super) async fn ask(&self, request: Request) -> Result<Reply> {
        let mut awaited = self.start(&request)?;
        let Exchange { send, receive, buffer } = awaited.1.as_mut().expect("it was just made");
        let reply = futures::try_join!(send, receive)
            .and_then(|(_, len)| messages::take::<Reply>(buffer, len));
        // The server has let go of all that was ours, or its replies are out of step.
        let reply = reply.inspect_err(|_| drop(self.connection.close()))?;
        awaited.1.take().into_iter().for_each(|ended| self.state.lock().recycle(ended.buffer));
        match reply.fault {
            Some(fault) => {
                Err(fault.into_error("pools").with_peer(&self.connection.peer_address().into()))
            }
            None => Ok(reply),
        }
    }
}

impl Drop for Calls {
    fn drop(&mut self) {
        drop(self.connection.close());
    }
}
