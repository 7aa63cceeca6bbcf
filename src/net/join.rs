//! Lets further sockets join a link that we have accepted.
//!
//! The listener gives each link a random token, over its control stream. A socket that proves the token
//! goes into that link's queue. The link's transport takes it from there, and answers it.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::net::SendFlags;
use rustix_futex_sync::Mutex;

use super::handshake::{cut_short, encoded};
use super::proof::{Binding, Statement};
use super::tls::Records;
use crate::error::{Error, Result};
use crate::wire::{Answer, Join, Proof};
use crate::{id, limits};

/// Each link's token and queue, by the link's id.
#[derive(Default)]
pub(crate) struct Joins(Mutex<HashMap<u128, (u128, flume::Sender<Joining>)>>);

/// A link's token. Sockets can join for as long as this lives.
pub(crate) struct JoinToken {
    pub(crate) value: u128,
    link: u128,
    joins: Arc<Joins>,
}

/// A socket that has sent `Join`, and waits for its answer.
pub(crate) struct JoinSocket {
    pub(crate) fd: Arc<OwnedFd>,
    /// A TCP socket has these.
    pub(crate) records: Option<Box<Records>>,
    /// A file that the dialler has passed over a Unix socket.
    pub(crate) file: Option<File>,
}

/// Such a socket, once it has proved the token.
pub(crate) struct Joining {
    pub(crate) lane: usize,
    pub(crate) generation: u32,
    pub(crate) socket: JoinSocket,
    proof: Proof,
}

impl Joins {
    pub(crate) fn open(
        self: &Arc<Self>,
        link: u128,
    ) -> Result<(JoinToken, flume::Receiver<Joining>)> {
        let (value, (sender, queue)) = (id::random()?, flume::bounded(2 * limits::LANES));
        self.0.lock().insert(link, (value, sender));
        Ok((JoinToken { value, link, joins: Arc::clone(self) }, queue))
    }

    /// Queues the socket, or tells it why not.
    pub(crate) fn admit(
        &self,
        mut socket: JoinSocket,
        binding: &Binding,
        join: &Join,
    ) -> Result<()> {
        let ended = || Error::connection_lost("the lane's link has ended");
        let found = self.0.lock().get(&join.link).cloned();
        let Some((token, queue)) = found else { return socket.refuse(ended()) };
        let [theirs, ours] = Statement::of_join(binding, join.lane, join.generation);
        let token = token.to_be_bytes();
        if !theirs.is_proved(&token, &join.proof) {
            return socket.refuse(Error::unauthorized("a lane did not prove its link's token"));
        }
        let (lane, generation, proof) = (join.lane.into(), join.generation, ours.prove(&token));
        let queued = queue.try_send(Joining { lane, generation, socket, proof });
        queued.or_else(|unsent| unsent.into_inner().socket.refuse(ended()))
    }
}

impl JoinSocket {
    /// It need not wait, since the socket has nothing else to send.
    fn answer(&mut self, answer: &Answer) -> Result<()> {
        let mut bytes = encoded(true, answer);
        if let Some(records) = &mut self.records {
            records.sealer.seal(&std::mem::take(&mut bytes), &mut bytes);
        }
        let sent = rustix::net::send(&self.fd, &bytes, SendFlags::NOSIGNAL);
        sent.map(drop).map_err(|error| cut_short(error.into()))
    }

    /// Tells the dialler why it is refused, and gives the same error.
    pub(crate) fn refuse<T>(&mut self, error: Error) -> Result<T> {
        let _ = self.answer(&Answer::refusal(&error));
        Err(error)
    }
}

impl Joining {
    /// Sends `Joined`.
    pub(crate) fn confirm(mut self) -> Result<JoinSocket> {
        self.socket.answer(&Answer::Joined { proof: self.proof }).map(|()| self.socket)
    }
}

impl Drop for JoinToken {
    fn drop(&mut self) {
        self.joins.0.lock().remove(&self.link);
    }
}
