//! How a lane joins its link, at the start or in place of one that was lost.

use std::io::Write;
use std::net::{SocketAddr, TcpStream as StdStream};
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpStream;

use super::dial::{connect, read_answer, read_challenge};
use super::{Context, cut_short, encoded, write};
use crate::error::{Error, ErrorKind, Result};
use crate::id::{self, EngineId};
use crate::stripes::Stripe;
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
}

impl Joiner {
    /// When it ends, the peer has stopped the lane's predecessor.
    pub(in crate::actors) async fn join(&self, lane: u16, generation: u32) -> Result<StdStream> {
        let (mut stream, challenge) = self.reach(lane, generation).await?;
        let join = Join { token: self.token, lane, generation, nonce: id::random()?, proof: None };
        let ([ours, theirs], secret) =
            (join.claims(self.peer, challenge), self.context.secret.as_ref());
        write(&mut stream, true, &Greeting::Join(Join { proof: ours.prove(secret), ..join }))
            .await?;
        let Answer::Joined { proof } = read_answer(&mut stream, false).await? else {
            return Err(Error::protocol("Join was not answered by Joined"));
        };
        theirs.check(secret, proof.as_ref())?;
        stream.into_std().map_err(cut_short)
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
    pub(super) stream: StdStream,
    pub(super) answer: Answer,
}

impl Joining {
    /// Call it only once the lane's predecessor has stopped.
    pub(in crate::actors) fn confirm(mut self) -> Result<StdStream> {
        // A new socket has room for this.
        self.stream.write_all(&encoded(false, &self.answer)).map_err(cut_short)?;
        Ok(self.stream)
    }
}
