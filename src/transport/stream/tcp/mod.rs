//! The TCP transport. Each lane is a socket that dials the same listener as the control stream.
//!
//! The sender always copies. `vmsplice` would spare that, but the kernel never says when it lets go of a
//! page, so bytes that are written after a fence could still leave.

pub(crate) mod routes;
mod stream;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;

use self::routes::{AltAddress, TcpRoute};
use self::stream::TcpByteStream;
use super::byte_stream::ByteStream;
use super::establish;
use super::establish::LaneOffer;
use super::path::LaneDialler;
use crate::config::Config;
use crate::device::Devices;
use crate::error::Result;
use crate::memory::Grants;
use crate::net::handshake::cut_short;
use crate::net::{Interface, Joining, socket};
use crate::transport::{Backend, LinkInfo, ListenerInfo, PendingPath};
use crate::wire::codec;

/// Another route is on our own subnet, so it answers at once or is filtered.
const ROUTE_TIMEOUT: Duration = Duration::from_millis(300);

struct Tcp {
    offer: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
struct TcpReply {
    #[serde(flatten)]
    lanes: LaneOffer,
    addresses: Vec<AltAddress>,
}

pub(crate) fn probe(_: &Config) -> Result<()> {
    socket::any().map(drop)
}

pub(crate) fn open(config: &Config, _: &Arc<Grants>, _: &Arc<Devices>) -> Result<Arc<dyn Backend>> {
    probe(config)?;
    Ok(Arc::new(Tcp { offer: codec::encode_body(&LaneOffer::new(config)) }))
}

/// Without the list a link still works, on the control stream's addresses.
async fn interfaces() -> Vec<Interface> {
    tokio::task::spawn_blocking(Interface::list).await.ok().and_then(Result::ok).unwrap_or_default()
}

#[async_trait]
impl Backend for Tcp {
    fn offer(&self) -> Vec<u8> {
        self.offer.clone()
    }

    async fn accept(
        self: Arc<Self>,
        offer: &[u8],
        link: &LinkInfo,
        listener: &ListenerInfo,
    ) -> Result<(Vec<u8>, PendingPath)> {
        let (config, reached) = (&link.env.config, link.local.ip());
        let count = codec::decode_body::<LaneOffer>(offer)?.agree(config)?;
        let mut addresses = Vec::new();
        if listener.bound.is_unspecified() && !reached.is_loopback() && reached != link.remote.ip()
        {
            addresses = routes::alt_addresses(interfaces().await, config, listener.bound, reached);
        }
        let reply = codec::encode_body(&TcpReply { lanes: LaneOffer::new(config), addresses });
        let adopt = |joining: &Joining| TcpByteStream::open(Arc::clone(&joining.socket));
        Ok((reply, establish::accept(link, listener, count, adopt)))
    }

    async fn dial(self: Arc<Self>, reply: &[u8], link: &LinkInfo) -> Result<PendingPath> {
        let TcpReply { lanes, addresses } = codec::decode_body(reply)?;
        let config = &link.env.config;
        let ours = if addresses.is_empty() { Vec::new() } else { interfaces().await };
        let routes = routes::routes(ours, config, (link.local.ip(), link.remote), &addresses);
        Ok(establish::dial(
            link,
            lanes.agree(config)?,
            Arc::new(TcpDialler { link: link.clone(), routes }),
        ))
    }
}

struct TcpDialler {
    link: LinkInfo,
    routes: Vec<TcpRoute>,
}

impl TcpDialler {
    /// Gives a socket to the link's peer, and its challenge.
    async fn connect(&self, TcpRoute { to, from }: &TcpRoute) -> Result<(TcpStream, u128)> {
        let mut socket = socket::connect(&self.link.env.config, *to, from.as_ref()).await?;
        establish::expect_peer(&mut socket, &self.link, to)
            .await
            .map(|challenge| (socket, challenge))
    }

    /// Takes the lane's own route if that works. Otherwise it dials the address that the control stream used.
    async fn reach(&self, lane: u16, generation: u32) -> Result<(TcpStream, u128)> {
        let route = &self.routes[usize::from(lane.saturating_sub(1)) % self.routes.len()];
        // A route may pass a handshake and still lose long packets, so every other try avoids it.
        if route.from.is_some() && generation.is_multiple_of(2) {
            match tokio::time::timeout(ROUTE_TIMEOUT, self.connect(route)).await {
                Ok(Ok(reached)) => return Ok(reached),
                Ok(Err(error)) => tracing::debug!(to = %route.to, %error, "a route does not work"),
                Err(_) => tracing::debug!(to = %route.to, "a route does not answer"),
            }
        }
        self.connect(&TcpRoute { to: self.link.remote, from: None }).await
    }
}

#[async_trait]
impl LaneDialler for TcpDialler {
    async fn dial(&self, lane: u16, generation: u32) -> Result<Arc<dyn ByteStream>> {
        let (mut socket, challenge) = self.reach(lane, generation).await?;
        let theirs =
            establish::ask_to_join(&mut socket, &self.link, challenge, (lane, generation)).await?;
        establish::await_joined(&mut socket, &self.link, theirs).await?;
        TcpByteStream::open(Arc::new(socket.into_std().map_err(cut_short)?.into()))
    }
}
