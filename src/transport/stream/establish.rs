//! Makes a link's first lanes, during its handshake. Each lane's socket joins the link like this:
//!
//! ```text
//! dialler              listener
//!         ──── Join ─────▶     the link's id, the lane's number, and a proof of the link's token
//!         ◀─── Joined ────     a proof of the same; or Refused
//! ```

use std::sync::Arc;

use futures::StreamExt;
use serde::{Deserialize, Serialize};

use super::byte_stream::ByteStream;
use super::path::{LaneAcceptor, LaneDialler, LaneSource, Lanes};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::net::handshake::Channel;
use crate::net::{Binding, Joining, Statement, handshake};
use crate::transport::{LinkInfo, ListenerInfo, PendingPath};
use crate::wire::{Answer, Greeting, Join};

/// The part of an offer or a reply that every kind of stream has.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct LaneOffer {
    /// How many a link starts with.
    lanes: u16,
    /// How many a busy link may have, if that is more.
    #[serde(default)]
    most_lanes: u16,
}

impl LaneOffer {
    pub(super) fn new(config: &Config) -> Self {
        // Lane 0 is an extra one, for short transfers.
        Self { lanes: config.tcp_lanes as u16 + 1, most_lanes: config.tcp_max_lanes as u16 + 1 }
    }

    /// What both ends use.
    pub(super) fn agree(&self, config: &Config) -> Result<Self> {
        if self.lanes == 0 {
            return Err(Error::protocol("an offer without lanes"));
        }
        let ours = Self::new(config);
        let lanes = self.lanes.min(ours.lanes);
        Ok(Self { lanes, most_lanes: self.most_lanes.min(ours.most_lanes).max(lanes) })
    }
}

pub(super) fn dial(
    link: &LinkInfo,
    agreed: LaneOffer,
    dialler: Arc<dyn LaneDialler>,
) -> PendingPath {
    let env = Arc::clone(&link.env);
    Box::pin(async move {
        let streams =
            futures::future::try_join_all((0..agreed.lanes).map(|lane| dialler.dial(lane, 0)))
                .await?;
        Ok(Lanes::opener(env, LaneSource::Dialled(dialler), streams, agreed.most_lanes.into()))
    })
}

/// `adopt` answers each socket that joins, and makes a stream of it.
pub(super) fn accept(
    link: &LinkInfo,
    listener: &ListenerInfo,
    agreed: LaneOffer,
    adopt: impl Fn(Joining) -> Result<Arc<dyn ByteStream>> + Send + 'static,
) -> PendingPath {
    let env = Arc::clone(&link.env);
    let mut acceptor =
        LaneAcceptor { joins: listener.joins.clone().into_stream(), adopt: Box::new(adopt) };
    Box::pin(async move {
        let mut streams = vec![None; agreed.lanes.into()];
        while streams.iter().any(Option::is_none) {
            let joining = acceptor.joins.next().await.ok_or_else(Error::engine_stopped)?;
            let place = streams
                .get_mut(joining.lane)
                .filter(|place| place.is_none() && joining.generation == 0);
            *place.ok_or_else(|| Error::protocol("a lane that was not expected"))? =
                Some((acceptor.adopt)(joining)?);
        }
        let streams = streams.into_iter().flatten().collect();
        Ok(Lanes::opener(env, LaneSource::Accepted(acceptor), streams, agreed.most_lanes.into()))
    })
}

/// Sends `Join`, and gives what the listener must prove in its answer.
pub(super) async fn ask_to_join(
    channel: &mut impl Channel,
    link: &LinkInfo,
    binding: Binding,
    (lane, generation): (u16, u32),
) -> Result<Statement> {
    let [ours, theirs] = Statement::of_join(&binding, lane, generation);
    let join =
        Join { link: link.id, lane, generation, proof: ours.prove(&link.token.to_be_bytes()) };
    handshake::write(channel, true, &Greeting::Join(join)).await.map(|()| theirs)
}

pub(super) async fn await_joined(
    channel: &mut impl Channel,
    link: &LinkInfo,
    theirs: Statement,
) -> Result<()> {
    match handshake::read_answer(channel, true).await? {
        Answer::Joined { proof } if theirs.is_proved(&link.token.to_be_bytes(), &proof) => Ok(()),
        Answer::Joined { .. } => Err(Error::unauthorized("a lane's listener did not prove itself")),
        _ => Err(Error::protocol("Join was not answered by Joined")),
    }
}
