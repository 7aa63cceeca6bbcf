//! Lets further sockets join a link that we have accepted.
//!
//! The listener gives each link a random token. A socket that shows the token and proves the secret
//! goes into that link's queue. The link's transport takes it from there, and answers it.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix_futex_sync::Mutex;

use super::handshake;
use super::proof::Statement;
use crate::config::Secret;
use crate::error::{Error, Result};
use crate::id::EngineId;
use crate::wire::{Answer, Join};
use crate::{id, limits};

pub(crate) struct Joins {
    engine: EngineId,
    secret: Option<Secret>,
    queues: Mutex<HashMap<u128, flume::Sender<Joining>>>,
}

/// A link's token. Sockets can join for as long as this lives.
pub(crate) struct JoinToken {
    pub(crate) value: u128,
    joins: Arc<Joins>,
}

/// A socket that has proved itself, and waits for its answer.
pub(crate) struct Joining {
    pub(crate) lane: usize,
    pub(crate) generation: u32,
    pub(crate) socket: Arc<OwnedFd>,
    /// A file that the dialler has passed over a Unix socket.
    pub(crate) file: Option<File>,
    pub(crate) answer: Answer,
}

impl Joins {
    pub(crate) fn new(engine: EngineId, secret: Option<Secret>) -> Arc<Self> {
        Arc::new(Self { engine, secret, queues: Mutex::default() })
    }

    pub(crate) fn open(self: &Arc<Self>) -> Result<(JoinToken, flume::Receiver<Joining>)> {
        let (value, (sender, queue)) = (id::random()?, flume::bounded(2 * limits::LANES));
        self.queues.lock().insert(value, sender);
        Ok((JoinToken { value, joins: Arc::clone(self) }, queue))
    }

    /// Queues the socket that has answered `challenge` with `join`, or tells it why not.
    pub(crate) fn admit(
        &self,
        socket: OwnedFd,
        file: Option<File>,
        challenge: u128,
        join: Join,
    ) -> Result<()> {
        let [theirs, ours] = Statement::of_join(&join, self.engine, challenge);
        let secret = self.secret.as_ref();
        let socket = Arc::new(socket);
        let queued = theirs.check(secret, join.proof.as_ref()).and_then(|()| {
            let answer = Answer::Joined { proof: ours.prove(secret) };
            let (lane, generation) = (join.lane.into(), join.generation);
            let joining = Joining { lane, generation, socket: Arc::clone(&socket), file, answer };
            let queued =
                self.queues.lock().get(&join.token).and_then(|queue| queue.try_send(joining).ok());
            queued.ok_or_else(|| Error::connection_lost("the lane's link has ended"))
        });
        queued
            .inspect_err(|error| _ = handshake::write_now(&socket, false, &Answer::refusal(error)))
    }
}

impl Drop for JoinToken {
    fn drop(&mut self) {
        self.joins.queues.lock().remove(&self.value);
    }
}
