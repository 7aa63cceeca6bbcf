//! The TCP transport. Each lane is a socket that dials the same listener as the control stream.
//!
//! A lane joins inside TLS, and stays in it unless both ends have turned encryption off.
//!
//! The sender always copies. `vmsplice` would spare that, but the kernel never says when it lets go of a
//! page, so bytes that are written after a fence could still leave.

mod encrypted;
pub(crate) mod routes;
mod stream;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use self::encrypted::EncryptedStream;
use self::routes::{AltAddress, TcpRoute};
use self::stream::TcpByteStream;
use super::byte_stream::ByteStream;
use super::establish;
use super::establish::LaneOffer;
use super::path::LaneDialler;
use crate::config::{Config, Encryption};
use crate::device::Devices;
use crate::error::{Error, Result};
use crate::memory::Grants;
use crate::net::tls::{Records, TlsSocket};
use crate::net::{Interface, JoinSocket, Joining, socket};
use crate::transport::{Backend, LinkInfo, ListenerInfo, PendingPath};
use crate::wire::codec;

/// Another route is on our own subnet, so it answers at once or is filtered.
const ROUTE_TIMEOUT: Duration = Duration::from_millis(300);
/// A replacement whose first packets are lost starts again after this long, where TCP would pause ever longer.
const REDIAL: Duration = Duration::from_secs(1);
/// After this many other engines have answered in a row, each further try waits for `SEARCH_PAUSE`.
const QUICK_TRIES: usize = 256;
const SEARCH_PAUSE: Duration = Duration::from_millis(5);

struct Tcp;

#[derive(Serialize, Deserialize)]
struct TcpOffer {
    #[serde(flatten)]
    lanes: LaneOffer,
    /// This end would send payloads in clear.
    clear: bool,
}

impl TcpOffer {
    fn new(config: &Config) -> Self {
        Self { lanes: LaneOffer::new(config), clear: config.encryption == Encryption::Off }
    }

    /// The lanes, and whether they are encrypted.
    fn agree(&self, config: &Config) -> Result<(LaneOffer, bool)> {
        let (lanes, encrypted) =
            (self.lanes.agree(config)?, !(self.clear && Self::new(config).clear));
        tracing::debug!(?lanes, encrypted, "agreed on TCP");
        Ok((lanes, encrypted))
    }
}

#[derive(Serialize, Deserialize)]
struct TcpReply {
    #[serde(flatten)]
    offer: TcpOffer,
    addresses: Vec<AltAddress>,
}

/// Without `records`, the lane leaves TLS behind.
fn lane(
    socket: Arc<OwnedFd>,
    records: Option<Records>,
    link: &LinkInfo,
) -> Result<Arc<dyn ByteStream>> {
    let socket = TcpByteStream::open(socket)?;
    Ok(match records {
        Some(records) => Arc::new(EncryptedStream::new(socket, records, link)),
        None => socket,
    })
}

pub(crate) fn probe(_: &Config) -> Result<()> {
    socket::any().map(drop)
}

pub(crate) fn open(config: &Config, _: &Arc<Grants>, _: &Arc<Devices>) -> Result<Arc<dyn Backend>> {
    probe(config)?;
    Ok(Arc::new(Tcp))
}

/// Without the list a link still works, on the control stream's addresses.
async fn interfaces(link: &LinkInfo) -> Vec<Interface> {
    link.env.blocking.run(Interface::list).await.flatten().unwrap_or_default()
}

#[async_trait]
impl Backend for Tcp {
    fn offer(&self, config: &Config) -> Vec<u8> {
        codec::encode_body(&TcpOffer::new(config))
    }

    async fn accept(
        self: Arc<Self>,
        offer: &[u8],
        link: &LinkInfo,
        listener: &ListenerInfo,
    ) -> Result<(Vec<u8>, PendingPath)> {
        let (config, reached) = (&link.env.config, link.local.ip());
        let (agreed, encrypts) = codec::decode_body::<TcpOffer>(offer)?.agree(config)?;
        let mut addresses = Vec::new();
        if listener.bound.is_unspecified() && !reached.is_loopback() && reached != link.remote.ip()
        {
            addresses =
                routes::alt_addresses(interfaces(link).await, config, listener.bound, reached);
        }
        let (reply, own) = (TcpReply { offer: TcpOffer::new(config), addresses }, link.clone());
        let adopt = move |joining: Joining| {
            let JoinSocket { fd, records, .. } = joining.confirm()?;
            lane(fd, records.filter(|_| encrypts).map(|records| *records), &own)
        };
        Ok((codec::encode_body(&reply), establish::accept(link, listener, agreed, adopt)))
    }

    async fn dial(self: Arc<Self>, reply: &[u8], link: &LinkInfo) -> Result<PendingPath> {
        let TcpReply { offer, addresses } = codec::decode_body(reply)?;
        let config = &link.env.config;
        let ours = if addresses.is_empty() { Vec::new() } else { interfaces(link).await };
        let routes = routes::routes(ours, config, (link.local.ip(), link.remote), &addresses);
        let (agreed, encrypts) = offer.agree(config)?;
        Ok(establish::dial(
            link,
            agreed,
            Arc::new(TcpDialler { link: link.clone(), routes, encrypts }),
        ))
    }
}

struct TcpDialler {
    link: LinkInfo,
    routes: Vec<TcpRoute>,
    encrypts: bool,
}

impl TcpDialler {
    /// Gives a socket to the link's peer, or `None` if another engine answers.
    async fn connect(&self, route: &TcpRoute, generation: u32) -> Result<Option<TlsSocket>> {
        let env = &self.link.env;
        let patience = if generation == 0 { env.config.connect_timeout } else { REDIAL };
        let connecting = socket::connect(&env.config, route.to, route.from.as_ref());
        let connected = tokio::time::timeout(patience, connecting).await;
        let socket = connected.map_err(|_| Error::timed_out("cannot connect: no answer"))??;
        let (socket, key) = env.tls.connect(socket).await?;
        if key != self.link.listener_key {
            tracing::debug!("another engine answers at {}", route.to);
            return Ok(None);
        }
        Ok(Some(socket))
    }

    /// Takes the lane's own route if that works. Otherwise it dials the address that the control stream used.
    async fn reach(&self, lane: u16, generation: u32) -> Result<TlsSocket> {
        let route = &self.routes[usize::from(lane.saturating_sub(1)) % self.routes.len()];
        // A route may pass a handshake and still lose long packets, so every other try avoids it.
        if route.from.is_some() && generation.is_multiple_of(2) {
            match tokio::time::timeout(ROUTE_TIMEOUT, self.connect(route, 0)).await {
                Ok(Ok(Some(reached))) => return Ok(reached),
                Ok(Ok(None)) => {}
                Ok(Err(error)) => tracing::debug!(to = %route.to, %error, "a route does not work"),
                Err(_) => tracing::debug!(to = %route.to, "a route does not answer"),
            }
        }
        // A load balancer gives each socket to any of its engines, so dial until it picks ours. The caller's
        // timeout ends the search, as does the end of the control stream.
        let (route, mut tries) = (TcpRoute { to: self.link.remote, from: None }, 0);
        loop {
            if let Some(reached) = self.connect(&route, generation).await? {
                return Ok(reached);
            }
            tries += 1;
            if tries >= QUICK_TRIES {
                tokio::time::sleep(SEARCH_PAUSE).await;
            }
        }
    }
}

#[async_trait]
impl LaneDialler for TcpDialler {
    async fn try_route(&self) -> Result<()> {
        self.reach(0, 1).await.map(drop)
    }

    async fn dial(&self, lane: u16, generation: u32) -> Result<Arc<dyn ByteStream>> {
        let (mut socket, link) = (self.reach(lane, generation).await?, &self.link);
        let binding = socket.binding;
        let theirs = establish::ask_to_join(&mut socket, link, binding, (lane, generation)).await?;
        establish::await_joined(&mut socket, link, theirs).await?;
        let (socket, records) = socket.into_lane()?;
        self::lane(socket, self.encrypts.then_some(records), link)
    }
}
