//! The listener's side of a socket: who it is, whether it may come in, and which link it is for.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};

use super::{
    Context, Duplex, Established, Introduction, Joining, Renewal, cut_short, encoded, hatch,
    interfaces, read, write,
};
use crate::actors::registry::Record;
use crate::actors::{Handle, Listening};
use crate::address::unmapped;
use crate::connect::check_lengths;
use crate::error::{Error, ErrorKind, Result};
use crate::id::{self, EngineId};
use crate::transport::lane::Stream;
use crate::wire::fault::Fault;
use crate::wire::handshake::{Answer, Doorway, Greeting, Hello, Share, Trial};
use crate::{Transport, limits, stripes};

/// After this long, a socket that has not greeted gives way to one that waits for its place.
const GRACE: Duration = Duration::from_secs(1);

/// A peer that waits for the listening program's decision.
pub(crate) struct Applicant {
    pub(crate) from: SocketAddr,
    pub(crate) peer: EngineId,
    pub(crate) tag: String,
    pub(crate) data: Vec<u8>,
    pub(crate) verdict: oneshot::Sender<Verdict>,
}

pub(crate) enum Verdict {
    Accept { data: Vec<u8>, reply: oneshot::Sender<Arc<Handle>> },
    Reject(String),
}

pub(in crate::actors) struct Admitted {
    pub(in crate::actors) link: Established,
    pub(in crate::actors) permit: OwnedSemaphorePermit,
    /// Who waits for the connection, if the listening program accepted it.
    pub(in crate::actors) reply: Option<oneshot::Sender<Arc<Handle>>>,
}

/// For a socket that gets no handshake at all. It has room for this, and has sent nothing.
pub(in crate::actors) fn turn_away(stream: TcpStream, error: &Error) {
    let refusal = encoded(true, &Answer::Refused { fault: Fault::new(error) });
    let _ =
        stream.into_std().and_then(|mut stream| std::io::Write::write_all(&mut stream, &refusal));
}

/// Gives `None` for a lane, and for a peer that shares a link which we dialled.
pub(in crate::actors) async fn answer(
    context: &Arc<Context>,
    listener: &Listening,
    (mut stream, from): (TcpStream, SocketAddr),
    half_open: OwnedSemaphorePermit,
) -> Result<Option<Admitted>> {
    let challenge = id::random()?;
    let _undecided = context.registry.announce(challenge);
    let (engine, screened) = (context.grants.engine(), listener.screen().is_some());
    write(&mut stream, true, &Answer::Challenge { engine, nonce: challenge, screened }).await?;
    let crowded_out = async {
        tokio::time::sleep(GRACE).await;
        context.crowded.notified().await;
    };
    let greeting = tokio::select! {
        biased;
        greeting = read(&mut stream, true) => greeting?,
        () = crowded_out => return Err(Error::new(ErrorKind::TimedOut, "it was silent while others waited")),
    };
    let hello = match greeting {
        Greeting::Hello(hello) => hello,
        Greeting::Join(join) => {
            match Joining::admit(context, challenge, join) {
                Ok(hand_over) => hand_over(Stream {
                    socket: stream.into_std().map_err(cut_short)?.into(),
                    ring: None,
                }),
                Err(error) => refuse(&mut stream, error).await?,
            }
            return Ok(None);
        }
    };
    let mut caller = Caller { context, listener, stream, from, challenge };
    match caller.welcome(hello, half_open).await {
        Ok(Some(finish)) => Ok(Some(finish(caller.stream.into_std().map_err(cut_short)?))),
        Ok(None) => Ok(None),
        Err(error) => refuse(&mut caller.stream, error).await,
    }
}

pub(super) async fn refuse<T>(stream: &mut impl Duplex, error: Error) -> Result<T> {
    write(stream, false, &Answer::Refused { fault: Fault::new(&error) }).await?;
    Err(error)
}

struct Caller<'a> {
    context: &'a Arc<Context>,
    listener: &'a Listening,
    stream: TcpStream,
    from: SocketAddr,
    challenge: u128,
}

impl Caller<'_> {
    /// The result needs only the control stream.
    async fn welcome(
        &mut self,
        hello: Hello,
        half_open: OwnedSemaphorePermit,
    ) -> Result<Option<impl FnOnce(std::net::TcpStream) -> Admitted + use<>>> {
        let (context, secret) = (self.context, self.context.secret.as_ref());
        let [theirs, ours] = hello.claims(context.grants.engine(), self.challenge);
        theirs.check(secret, hello.proof.as_ref())?;
        check_lengths(&hello.tag, &hello.data)?;
        context.allow_list.check(self.from.ip(), &hello.tag)?;
        let card = context.card();
        card.agree(&hello.card, true)?;

        let (peer, token) = (hello.card.engine, id::random()?);
        let (sender, mut joins) = mpsc::channel(2 * limits::LANES);
        let share = if self.listener.screen().is_some() { Share::Never } else { hello.share };
        let record = Record::accepted(self.challenge, peer, share, hello.session, (token, sender));
        let (registration, existing) = context.registry.register(record);
        // The peer has given up on its earlier link, whose bytes may still be on their way. Nor may
        // that link count against the limits that this one must pass.
        registration.supersede(hello.after, existing).await;
        let proof = ours.prove(secret);
        if let Some(link) = existing {
            drop((registration, half_open));
            write(&mut self.stream, false, &Answer::Shared { link, proof }).await?;
            // The listening program finds the peer's session where it would have found a new one.
            context
                .registry
                .await_connection(peer, link, false)
                .await
                .inspect(|shared| self.listener.add(shared));
            return Ok(None);
        }
        let (_pass, permit) =
            (context.allow_list.admit(self.from.ip(), &hello.tag)?, context.admit()?);
        // The connection limit bounds this handshake now, and its lanes need the room.
        drop(half_open);
        let (data, reply) = self.screen(&hello).await?;

        let doorways = self.doorways().await;
        let opened =
            card.shares(&hello.card, Transport::Local).then(|| hatch::open(context, self.from));
        let (hatch, keeper) = opened.flatten().unzip();
        let welcome = Answer::Welcome { card: card.clone(), token, proof, data, doorways, hatch };
        write(&mut self.stream, false, &welcome).await?;
        let same_host = hatch.is_some()
            && read::<Trial>(&mut self.stream, false).await? == Trial::Tried { reached: true };
        let ((transport, count), _hatch) =
            (card.agree(&hello.card, same_host)?, keeper.filter(|_| same_host));
        let mut lanes: Vec<Option<Stream>> = (0..count).map(|_| None).collect();
        for _ in 0..count {
            let joining =
                self.unless_gone(joins.recv()).await?.ok_or_else(Error::engine_stopped)?;
            let place = lanes
                .get_mut(joining.lane)
                .filter(|place| place.is_none() && joining.generation == 0);
            *place.ok_or_else(|| Error::protocol("a lane that was not expected"))? =
                Some(joining.confirm()?);
        }
        let (lanes, renewal) =
            (lanes.into_iter().flatten().collect(), Renewal::Accepted { joins, _pass, _hatch });
        let (card, introduction) = (hello.card, Introduction { tag: hello.tag, data: hello.data });
        Ok(Some(move |control| {
            let link = Established {
                card,
                transport,
                control,
                lanes,
                renewal,
                introduction,
                registration,
            };
            Admitted { link, permit, reply }
        }))
    }

    /// The dialler says nothing more until `Ready`, so whatever comes means that it has gone.
    async fn unless_gone<T>(&mut self, future: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            result = future => Ok(result),
            _ = self.stream.read_u8() => Err(Error::protocol("the dialler did not wait for Ready")),
        }
    }

    /// Our private data, and who accepted.
    async fn screen(
        &mut self,
        hello: &Hello,
    ) -> Result<(Vec<u8>, Option<oneshot::Sender<Arc<Handle>>>)> {
        let Some(applicants) = self.listener.screen() else { return Ok(Default::default()) };
        let (verdict, decided) = oneshot::channel();
        let applicant = Applicant {
            from: self.from,
            peer: hello.card.engine,
            tag: hello.tag.clone(),
            data: hello.data.clone(),
            verdict,
        };
        let asked = async {
            let _ = applicants.send(applicant).await;
            decided.await
        };
        let reason = match self.unless_gone(asked).await? {
            Ok(Verdict::Accept { data, reply }) => return Ok((data, Some(reply))),
            Ok(Verdict::Reject(reason)) => reason,
            Err(_) => "no reason was given".into(),
        };
        Err(Error::new(ErrorKind::Rejected, reason))
    }

    async fn doorways(&self) -> Vec<Doorway> {
        let bound = self.listener.address.ip();
        match self.stream.local_addr().map(|reached| unmapped(reached).ip()) {
            Ok(reached)
                if bound.is_unspecified()
                    && !reached.is_loopback()
                    && reached != self.from.ip() =>
            {
                stripes::doorways(interfaces().await, &self.context.config, bound, reached)
            }
            _ => Vec::new(),
        }
    }
}
