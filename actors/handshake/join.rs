//! How a lane joins its link, at the start or in place of one that was lost.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpStream;

use super::dial::{connect, read_answer, read_challenge};
use super::{Context, Duplex, cut_short, encoded, hatch, write};
use crate::error::{Error, ErrorKind, Result};
use crate::id::{self, EngineId};
use crate::secret::Claim;
use crate::stripes::Stripe;
use crate::transport::lane::Stream;
use crate::transport::local;
use crate::wire::handshake::{Answer, Greeting, Join};

/// A stripe is on our own subnet, so it answers at once or is filtered.
const STRIPE_PATIENCE: Duration = Duration::from_millis(300);

/// The dialler's side.
pub(in crate::actors) struct Joiner {
    pub(super) context: Arc<Context>,
    pub(super) peer: EngineId,
    pub(super) token: u128,
    pub(super) control: SocketAddr,
    pub(super) stripes: Vec<Stripe>,
    /// If the peer is on this host.
    pub(super) hatch: Option<u128>,
}

impl Joiner {
    /// When it ends, the peer has stopped the lane's predecessor.
    pub(in crate::actors) async fn join(&self, lane: u16, generation: u32) -> Result<Stream> {
        let Some(name) = self.hatch else {
            let (mut stream, challenge) = self.reach(lane, generation).await?;
            let claim = self.ask(&mut stream, challenge, lane, generation).await?;
            self.await_answer(&mut stream, claim).await?;
            return Ok(Stream { socket: stream.into_std().map_err(cut_short)?.into(), ring: None });
        };
        let (mut stream, challenge) = hatch::knock(name, self.peer).await?;
        let claim = self.ask(&mut stream, challenge, lane, generation).await?;
        let ring = local::hatch::send_ring(&stream).await.map_err(hatch::no_ring)?;
        self.await_answer(&mut stream, claim).await?;
        hatch::lane_of(&self.context, stream, ring)
    }

    /// Gives what the listener must prove.
    async fn ask(
        &self,
        stream: &mut impl Duplex,
        challenge: u128,
        lane: u16,
        generation: u32,
    ) -> Result<Claim> {
        let join = Join { token: self.token, lane, generation, nonce: id::random()?, proof: None };
        let [ours, theirs] = join.claims(self.peer, challenge);
        let proof = ours.prove(self.context.secret.as_ref());
        write(stream, true, &Greeting::Join(Join { proof, ..join })).await.map(|()| theirs)
    }

    async fn await_answer(&self, stream: &mut impl Duplex, claim: Claim) -> Result<()> {
        let Answer::Joined { proof } = read_answer(stream, false).await? else {
            return Err(Error::protocol("Join was not answered by Joined"));
        };
        claim.check(self.context.secret.as_ref(), proof.as_ref())
    }

    /// Takes the lane's own stripe if that works, and else the control stream's way.
    async fn reach(&self, lane: u16, generation: u32) -> Result<(TcpStream, u128)> {
        let stripe = &self.stripes[usize::from(lane.saturating_sub(1)) % self.stripes.len()];
        // A stripe may pass a handshake and still lose long packets, so every other try avoids it.
        if stripe.from.is_some() && generation.is_multiple_of(2) {
            match tokio::time::timeout(STRIPE_PATIENCE, self.knock(stripe)).await {
                Ok(Ok(reached)) => return Ok(reached),
                Ok(Err(error)) => {
                    tracing::debug!(to = %stripe.to, %error, "a stripe does not work")
                }
                Err(_) => tracing::debug!(to = %stripe.to, "a stripe does not answer"),
            }
        }
        self.knock(&Stripe { to: self.control, from: None }).await
    }

    async fn knock(&self, stripe: &Stripe) -> Result<(TcpStream, u128)> {
        let mut stream = connect(&self.context, stripe).await?;
        match read_challenge(&mut stream).await? {
            (engine, challenge, _) if engine == self.peer => Ok((stream, challenge)),
            _ => Err(Error::new(
                ErrorKind::ConnectionLost,
                format!("another engine answers at {}", stripe.to),
            )),
        }
    }
}

/// The listener's side: a socket that has proved itself, and is not yet answered.
pub(in crate::actors) struct Joining {
    pub(in crate::actors) lane: usize,
    pub(in crate::actors) generation: u32,
    stream: Stream,
    answer: Answer,
}

impl Joining {
    /// Checks the proof, and gives what hands the lane to its link.
    pub(super) fn admit(
        context: &Context,
        challenge: u128,
        join: Join,
    ) -> Result<impl FnOnce(Stream) + use<>> {
        let ([theirs, ours], secret) =
            (join.claims(context.grants.engine(), challenge), context.secret.as_ref());
        theirs.check(secret, join.proof.as_ref())?;
        let room =
            context.registry.joins(join.token).and_then(|joins| joins.try_reserve_owned().ok());
        let room =
            room.ok_or_else(|| Error::new(ErrorKind::ConnectionLost, "the lane's link has ended"))?;
        let (lane, generation) = (join.lane.into(), join.generation);
        let answer = Answer::Joined { proof: ours.prove(secret) };
        Ok(move |stream| drop(room.send(Self { lane, generation, stream, answer })))
    }

    /// Call it only once the lane's predecessor has stopped.
    pub(in crate::actors) fn confirm(self) -> Result<Stream> {
        // A new socket has room for this.
        let answer = encoded(false, &self.answer);
        self.stream.socket.send_with_flags(&answer, libc::MSG_NOSIGNAL).map_err(cut_short)?;
        Ok(self.stream)
    }
}
