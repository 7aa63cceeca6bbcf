//! Makes a link's first lanes, during its handshake. Each lane's socket joins the link like this:
//!
//! ```text
//! dialler              listener
//!         ◀── Challenge ──
//!         ──── Join ─────▶     the link's token, the lane's number, and a proof
//!         ◀─── Joined ────     or Refused
//! ```

use std::sync::Arc;

use futures::StreamExt;
use serde::{Deserialize, Serialize};

use super::byte_stream::ByteStream;
use super::path::{LaneAcceptor, LaneDialler, LaneSource, Lanes};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::id;
use crate::net::handshake::AsyncSocket;
use crate::net::{Joining, Statement, handshake};
use crate::transport::{LinkInfo, ListenerInfo, PendingPath};
use crate::wire::{Answer, Challenge, Greeting, Join};

/// The part of an offer or a reply that every kind of stream has.
#[derive(Serialize, Deserialize)]
pub(super) struct LaneOffer {
    lanes: u16,
}

impl LaneOffer {
    pub(super) fn new(config: &Config) -> Self {
        // Lane 0 is an extra one, for short transfers.
        Self { lanes: config.tcp_lanes as u16 + 1 }
    }

    /// The number of lanes that both ends use.
    pub(super) fn agree(&self, config: &Config) -> Result<u16> {
        match self.lanes {
            0 => Err(Error::protocol("an offer without lanes")),
            lanes => Ok(lanes.min(Self::new(config).lanes)),
        }
    }
}

pub(super) fn dial(link: &LinkInfo, count: u16, dialler: Arc<dyn LaneDialler>) -> PendingPath {
    let env = Arc::clone(&link.env);
    Box::pin(async move {
        let streams =
            futures::future::try_join_all((0..count).map(|lane| dialler.dial(lane, 0))).await?;
        Ok(Lanes::opener(env, LaneSource::Dialled(dialler), streams))
    })
}

/// `adopt` makes a stream of each socket that joins.
pub(super) fn accept(
    link: &LinkInfo,
    listener: &ListenerInfo,
    count: u16,
    adopt: impl Fn(&Joining) -> Result<Arc<dyn ByteStream>> + Send + 'static,
) -> PendingPath {
    let env = Arc::clone(&link.env);
    let mut acceptor =
        LaneAcceptor { joins: listener.joins.clone().into_stream(), adopt: Box::new(adopt) };
    Box::pin(async move {
        let mut streams = vec![None; count.into()];
        while streams.iter().any(Option::is_none) {
            let joining = acceptor.joins.next().await.ok_or_else(Error::engine_stopped)?;
            let place = streams
                .get_mut(joining.lane)
                .filter(|place| place.is_none() && joining.generation == 0);
            *place.ok_or_else(|| Error::protocol("a lane that was not expected"))? =
                Some(acceptor.confirm(joining)?);
        }
        let streams = streams.into_iter().flatten().collect();
        Ok(Lanes::opener(env, LaneSource::Accepted(acceptor), streams))
    })
}

/// Reads the listener's challenge, and gives its nonce if the link's peer has sent it.
pub(super) async fn expect_peer(
    socket: &mut impl AsyncSocket,
    link: &LinkInfo,
    at: impl std::fmt::Display,
) -> Result<u128> {
    match handshake::read_challenge(socket).await? {
        Challenge { engine, nonce, .. } if engine == link.peer => Ok(nonce),
        _ => Err(Error::connection_lost(format!("another engine answers at {at}"))),
    }
}

/// Sends `Join`, and gives what the listener must prove in its answer.
pub(super) async fn ask_to_join(
    socket: &mut impl AsyncSocket,
    link: &LinkInfo,
    challenge: u128,
    (lane, generation): (u16, u32),
) -> Result<Statement> {
    let join = Join { token: link.token, lane, generation, nonce: id::random()?, proof: None };
    let [ours, theirs] = Statement::of_join(&join, link.peer, challenge);
    let proof = ours.prove(link.env.secret.as_ref());
    handshake::write(socket, true, &Greeting::Join(Join { proof, ..join })).await.map(|()| theirs)
}

pub(super) async fn await_joined(
    socket: &mut impl AsyncSocket,
    link: &LinkInfo,
    theirs: Statement,
) -> Result<()> {
    match handshake::read_answer(socket, false).await? {
        Answer::Joined { proof } => theirs.check(link.env.secret.as_ref(), proof.as_ref()),
        _ => Err(Error::protocol("Join was not answered by Joined")),
    }
}
