//! Turns sockets into a link: a control stream first, then its lanes.
//!
//! ```text
//! dialler                      listener
//!   Hello    ── control ──▶
//!            ◀── control ──    Welcome, or Refused
//!   Join     ── each lane ─▶
//!            ◀── control ──    Ready, sent by the new connection actor
//! ```

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::{Domain, Socket, Type};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use super::Context;
use crate::address::Address;
use crate::config::Transport;
use crate::error::{Error, ErrorKind, Result};
use crate::id::{self, EngineId};
use crate::limits;
use crate::wire::codec::{self, PREAMBLE};
use crate::wire::control::{Answer, Card, Greeting};
use crate::wire::fault::{Fault, printable};
use crate::wire::rdma::NicCard;

/// A link whose sockets belong to no runtime yet.
pub(super) struct Established {
    pub(super) peer: EngineId,
    pub(super) patience: Duration,
    pub(super) transport: Transport,
    pub(super) nics: Vec<NicCard>,
    pub(super) control: std::net::TcpStream,
    pub(super) lanes: Vec<std::net::TcpStream>,
}

impl Established {
    fn new(
        peer: &Card,
        transport: Transport,
        control: TcpStream,
        lanes: Vec<TcpStream>,
    ) -> Result<Self> {
        Ok(Self {
            peer: peer.engine,
            patience: Duration::from_millis(peer.patience_ms),
            transport,
            nics: peer.nics.clone(),
            control: control.into_std().map_err(cut_short)?,
            lanes: lanes
                .into_iter()
                .map(TcpStream::into_std)
                .collect::<io::Result<_>>()
                .map_err(cut_short)?,
        })
    }
}

fn cut_short(error: io::Error) -> Error {
    Error::io("the handshake was cut short", &error)
}

impl Context {
    fn card(&self) -> Card {
        Card {
            engine: self.grants.engine(),
            transports: self.transports.usable.iter().map(Transport::to_string).collect(),
            nics: self.transports.fabric.as_ref().map(|fabric| fabric.cards()).unwrap_or_default(),
            // One more, for short transfers.
            lanes: self.config.tcp_lanes as u16 + 1,
            patience_ms: self.config.peer_timeout.as_millis() as u64,
        }
    }

    /// The best transport and the number of lanes. Both sides work out the same from the two cards.
    fn agree(&self, peer: &Card) -> Result<(Transport, u16)> {
        if peer.lanes == 0 || peer.nics.len() > limits::NICS {
            return Err(Error::protocol("a card without lanes, or with too many NICs"));
        }
        let mut shared = self.transports.usable.clone();
        shared.retain(|ours| peer.transports.contains(&ours.to_string()));
        let transport = *shared.first().ok_or_else(|| {
            let (ours, theirs) =
                (self.card().transports.join(", "), printable(&peer.transports.join(", ")));
            let message = format!("no transport in common between {ours} and {theirs}");
            Error::new(ErrorKind::Unsupported, message)
        })?;
        Ok((
            transport,
            if shared.contains(&Transport::Tcp) { peer.lanes.min(self.card().lanes) } else { 0 },
        ))
    }

    pub(super) fn admit(&self) -> Result<OwnedSemaphorePermit> {
        self.connections.clone().try_acquire_owned().map_err(|_| {
            let limit = self.config.max_connections;
            let message = format!(
                "the engine is at its limit of {limit} connections (TOWLINE_MAX_CONNECTIONS)"
            );
            Error::new(ErrorKind::Refused, message)
        })
    }

    /// A socket with our options. Those that a listener accepts inherit them.
    pub(super) fn socket(&self, address: SocketAddr) -> io::Result<TcpSocket> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        socket.set_tcp_nodelay(true)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        if let Some(name) = &self.config.tcp_congestion {
            socket.set_tcp_congestion(name.as_bytes())?;
        }
        Ok(TcpSocket::from_std_stream(socket.into()))
    }

    pub(super) async fn in_time<T>(&self, handshake: impl Future<Output = Result<T>>) -> Result<T> {
        let limit = self.config.connect_timeout;
        let late = |_| {
            Error::new(ErrorKind::TimedOut, format!("timed out: no handshake within {limit:?}"))
        };
        tokio::time::timeout(limit, handshake).await.map_err(late)?
    }
}

async fn write_first(stream: &mut TcpStream, message: &impl Serialize) -> Result<()> {
    let mut bytes = PREAMBLE.to_vec();
    codec::encode(message, &mut bytes);
    stream.write_all(&bytes).await.map_err(cut_short)
}

async fn read_array<const N: usize>(stream: &mut TcpStream) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).await.map_err(cut_short)?;
    Ok(bytes)
}

/// Reads no further than the message, and allocates only for what has arrived.
async fn read<T: DeserializeOwned>(stream: &mut TcpStream) -> Result<T> {
    let (len, mut body) = (codec::body_len(read_array(stream).await?)?, Vec::new());
    if stream.take(len as u64).read_to_end(&mut body).await.map_err(cut_short)? < len {
        return Err(cut_short(io::ErrorKind::UnexpectedEof.into()));
    }
    codec::decode_body(&body)
}

async fn read_answer(control: &mut TcpStream) -> Result<Answer> {
    match read(control).await? {
        Answer::Refused { fault } => Err(fault.into_error("the peer refused the connection")),
        answer => Ok(answer),
    }
}

async fn connect(context: &Context, address: SocketAddr) -> Result<TcpStream> {
    let connecting = async { context.socket(address)?.connect(address).await };
    let stream = connecting.await.map_err(|error| Error::io("cannot connect", &error))?;
    // Dialling a free port of this host can pick that same port, and so reach itself.
    if stream.local_addr().is_ok_and(|local| local == address) {
        return Err(Error::io("cannot connect", &io::ErrorKind::ConnectionRefused.into()));
    }
    Ok(stream)
}

/// Tries a name's addresses in turn, so that a silent one cannot use up all the time.
async fn connect_to_any(context: &Context, address: &Address) -> Result<(TcpStream, SocketAddr)> {
    let candidates = address.resolve().await?;
    let share = context.config.connect_timeout / candidates.len() as u32;
    let mut error =
        Error::new(ErrorKind::TimedOut, format!("timed out: no answer within {share:?}"));
    for candidate in candidates {
        match tokio::time::timeout(share, connect(context, candidate)).await {
            Ok(Ok(stream)) => return Ok((stream, candidate)),
            // A refusal says more than the lack of a route for the other address family.
            Ok(Err(failure)) if error.kind() != ErrorKind::Refused => error = failure,
            Ok(Err(_)) | Err(_) => {}
        }
    }
    Err(error)
}

pub(super) async fn dial(
    context: &Context,
    address: &Address,
    session: u64,
) -> Result<Established> {
    let (mut control, reached) = connect_to_any(context, address).await?;
    write_first(&mut control, &Greeting::Hello { card: context.card(), session }).await?;
    codec::check_preamble(read_array(&mut control).await?)?;
    let Answer::Welcome { card, token } = read_answer(&mut control).await? else {
        return Err(Error::protocol("Ready came before Welcome"));
    };
    let (transport, lanes) = context.agree(&card)?;
    let join = |lane| async move {
        let mut stream = connect(context, reached).await?;
        write_first(&mut stream, &Greeting::Join { token, lane }).await.map(|()| stream)
    };
    let lanes = futures::future::try_join_all((0..lanes).map(join)).await?;
    match read_answer(&mut control).await? {
        Answer::Ready {} => Established::new(&card, transport, control, lanes),
        _ => Err(Error::protocol("a second Welcome")),
    }
}

/// The handshakes of one listener that are waiting for their lanes, by token.
#[derive(Default)]
pub(super) struct Joins(Mutex<HashMap<u128, mpsc::Sender<(u16, TcpStream)>>>);

struct Expecting<'a>(&'a Joins, u128);

impl Drop for Expecting<'_> {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1);
    }
}

pub(super) struct Admitted {
    pub(super) link: Established,
    pub(super) session: u64,
    pub(super) permit: OwnedSemaphorePermit,
}

/// Answers an incoming socket. It gives `None` for a lane, which goes to its link's handshake.
pub(super) async fn answer(
    context: &Context,
    joins: &Joins,
    mut stream: TcpStream,
    half_open: OwnedSemaphorePermit,
) -> Result<Option<Admitted>> {
    if let Err(error) = codec::check_preamble(read_array(&mut stream).await?) {
        if error.kind() == ErrorKind::WrongVersion {
            let _ = stream.write_all(&PREAMBLE).await;
        }
        return Err(error);
    }
    let (card, session) = match read(&mut stream).await? {
        Greeting::Hello { card, session } => (card, session),
        Greeting::Join { token, lane } => {
            let joined = joins
                .0
                .lock()
                .get(&token)
                .is_some_and(|link| link.try_send((lane, stream)).is_ok());
            return joined.then_some(None).ok_or_else(|| Error::protocol("a lane of no link"));
        }
    };
    let ((transport, count), permit) =
        match context.agree(&card).and_then(|terms| Ok((terms, context.admit()?))) {
            Ok(accepted) => accepted,
            Err(error) => {
                write_first(&mut stream, &Answer::Refused { fault: Fault::new(&error) }).await?;
                return Err(error);
            }
        };
    // The connection limit bounds this handshake now, and its lanes need the room.
    drop(half_open);

    let token = id::random()?;
    let (sender, mut joined) = mpsc::channel(count.max(1).into());
    joins.0.lock().insert(token, sender);
    let _expecting = Expecting(joins, token);
    write_first(&mut stream, &Answer::Welcome { card: context.card(), token }).await?;
    let mut lanes: Vec<Option<TcpStream>> = (0..count).map(|_| None).collect();
    for _ in 0..count {
        let (lane, socket) = tokio::select! {
            Some(join) = joined.recv() => join,
            _ = stream.read_u8() => return Err(Error::protocol("the dialler did not wait for Ready")),
        };
        let place = lanes.get_mut(usize::from(lane)).filter(|place| place.is_none());
        *place.ok_or_else(|| Error::protocol("a lane that was not expected"))? = Some(socket);
    }
    let link = Established::new(&card, transport, stream, lanes.into_iter().flatten().collect())?;
    Ok(Some(Admitted { link, session, permit }))
}
