//! The listener's side of a socket: who it is, whether it may come in, and which link it is for.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use serde_bytes::ByteBuf;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::{capabilities, establish, in_common, none_in_common, unless_unusable};
use crate::actors::context::EngineContext;
use crate::actors::handle::{ConnectionHandle, Decision, ListenerHandle, PeerData, PendingRequest};
use crate::actors::messages::{Admitted, Established};
use crate::actors::registry::LinkRecord;
use crate::config::Transport;
use crate::error::{Error, ErrorKind, Result};
use crate::id;
use crate::net::handshake::{cut_short, read, refuse, write};
use crate::net::{JoinToken, Statement, unmapped};
use crate::transport::{LinkInfo, ListenerInfo, PendingPath};
use crate::wire::{
    Answer, Capabilities, Challenge, Choice, Greeting, Hello, Share, TransportOffer, check_lengths,
};

/// After this long, a socket that has not greeted gives way to one that waits for its place.
const GRACE: Duration = Duration::from_secs(1);

/// Gives `None` for a socket that joins a link, and for a peer that shares a link which we dialled.
pub(crate) async fn answer(
    context: &EngineContext,
    listener: &ListenerHandle,
    (mut stream, from): (TcpStream, SocketAddr),
    half_open: OwnedSemaphorePermit,
) -> Result<Option<Admitted>> {
    let (engine, nonce, screened) =
        (context.env.grants.engine(), id::random()?, listener.is_screened());
    let _undecided = context.registry.announce(nonce);
    write(&mut stream, true, &Answer::Challenge(Challenge { engine, nonce, screened })).await?;
    let crowded_out = async {
        tokio::time::sleep(GRACE).await;
        context.crowded.notified().await;
    };
    let greeting = tokio::select! {
        biased;
        greeting = read(&mut stream, true) => greeting?,
        () = crowded_out => return Err(Error::timed_out("it was silent while others waited")),
    };
    let hello = match greeting {
        Greeting::Hello(hello) => hello,
        Greeting::Join(join) => {
            let socket = stream.into_std().map_err(cut_short)?;
            return context.env.joins.admit(socket.into(), None, nonce, join).map(|()| None);
        }
    };
    let mut incoming = Incoming { context, listener, stream, from, challenge: nonce };
    match incoming.welcome(hello, half_open).await {
        Ok(Some(finish)) => Ok(Some(finish(incoming.stream.into_std().map_err(cut_short)?))),
        Ok(None) => Ok(None),
        Err(error) => refuse(&mut incoming.stream, error).await,
    }
}

/// A control stream whose dialler has said `Hello`.
struct Incoming<'a> {
    context: &'a EngineContext,
    listener: &'a ListenerHandle,
    stream: TcpStream,
    from: SocketAddr,
    challenge: u128,
}

impl Incoming<'_> {
    /// The result lacks only the control stream, which must stay with the caller in case of a refusal.
    async fn welcome(
        &mut self,
        hello: Hello,
        half_open: OwnedSemaphorePermit,
    ) -> Result<Option<impl FnOnce(std::net::TcpStream) -> Admitted + use<>>> {
        let (context, env, peer) = (self.context, &self.context.env, hello.capabilities.engine);
        let [theirs, ours] = Statement::of_hello(&hello, env.grants.engine(), self.challenge);
        theirs.check(env.secret.as_ref(), hello.proof.as_ref())?;
        check_lengths(&hello.tag, &hello.data)?;
        context.allow_list.check(self.from.ip(), &hello.tag)?;
        if in_common(context, &hello.capabilities).next().is_none() {
            return Err(none_in_common(context, &hello.capabilities, ""));
        }
        let share = if self.listener.is_screened() { Share::Never } else { hello.share };
        let record = LinkRecord::accepted(self.challenge, peer, share, hello.session);
        let (entry, existing) = context.registry.register(record);
        // The peer has given up on its earlier link, whose bytes may still be on their way. Nor may
        // that link count against the limits that this one must pass.
        entry.supersede(hello.after, existing).await;
        let proof = ours.prove(env.secret.as_ref());
        if let Some(link) = existing {
            drop((entry, half_open));
            write(&mut self.stream, false, &Answer::Shared { link, proof }).await?;
            // The listening program finds the peer's session where it would have found a new one.
            let shared = context.registry.await_connection(peer, link, false).await;
            shared.inspect(|shared| self.listener.add(shared));
            return Ok(None);
        }
        let allowed = context.allow_list.admit(self.from.ip(), &hello.tag)?;
        let permit = context.admit()?;
        // The connection limit bounds this handshake now, and its further sockets need the room.
        drop(half_open);
        let (data, reply) = self.screen(&hello).await?;
        let (token, paths) = self.agree_on_paths(&hello.capabilities, proof, data).await?;
        let paths = self.unless_gone(establish(paths)).await??;
        let peer_timeout = Duration::from_millis(hello.capabilities.peer_timeout_ms);
        let peer_data = PeerData { tag: hello.tag, data: hello.data };
        let admission = Some((allowed, token));
        Ok(Some(move |control| {
            let link =
                Established { peer, peer_timeout, peer_data, control, paths, admission, entry };
            Admitted { link, permit, reply }
        }))
    }

    /// Sends `Welcome`, and gives the paths that the dialler then chooses.
    async fn agree_on_paths(
        &mut self,
        peer: &Capabilities,
        proof: Option<ByteBuf>,
        data: Vec<u8>,
    ) -> Result<(JoinToken, Vec<(Transport, PendingPath)>)> {
        let context = self.context;
        let local = unmapped(self.stream.local_addr().map_err(cut_short)?);
        let (token, joins) = context.env.joins.open()?;
        let (env, remote) = (Arc::clone(&context.env), self.from);
        let link = LinkInfo { env, peer: peer.engine, token: token.value, local, remote };
        let listener = ListenerInfo { bound: self.listener.address.ip(), joins };
        let (mut replies, mut paths, mut reasons) = (Vec::new(), Vec::new(), String::new());
        let mut complete = Vec::new();
        for (transport, backend, offer) in in_common(context, peer) {
            complete.extend((!backend.may_decline()).then_some(transport));
            if let Some((body, path)) =
                unless_unusable(backend.accept(offer, &link, &listener).await, &mut reasons)?
            {
                replies.push(TransportOffer { name: transport.name().into(), body });
                paths.push((transport, path));
            }
        }
        if !paths.is_empty() {
            let capabilities = capabilities(context, replies);
            let welcome = Answer::Welcome { capabilities, token: token.value, proof, data };
            write(&mut self.stream, false, &welcome).await?;
            let Choice::Chosen { transports } = read(&mut self.stream, false).await?;
            paths.retain(|(transport, _)| transports.iter().any(|name| name == transport.name()));
        }
        // No slice would reach a path behind one that never declines.
        if let Some(last) = paths.iter().position(|(transport, _)| complete.contains(transport)) {
            paths.truncate(last + 1);
        }
        if paths.is_empty() {
            Err(none_in_common(context, peer, &reasons))
        } else {
            Ok((token, paths))
        }
    }

    /// The dialler is silent while it waits for us, so whatever comes means that it has gone.
    async fn unless_gone<T>(&mut self, future: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            result = future => Ok(result),
            _ = self.stream.read_u8() => Err(Error::protocol("the dialler did not wait for Ready")),
        }
    }

    /// Asks the listening program, if it screens. Gives its private data, and where it awaits the connection.
    async fn screen(
        &mut self,
        hello: &Hello,
    ) -> Result<(Vec<u8>, Option<oneshot::Sender<Arc<ConnectionHandle>>>)> {
        let listener = self.listener;
        if !listener.is_screened() {
            return Ok(Default::default());
        }
        let ((decision, decided), tag, data) =
            (oneshot::channel(), hello.tag.clone(), hello.data.clone());
        let (from, peer) = (self.from, hello.capabilities.engine);
        let request = PendingRequest { from, peer, tag, data, decision };
        let asked = async {
            listener.ask(request).await;
            decided.await
        };
        let reason = match self.unless_gone(asked).await? {
            Ok(Decision::Accept { data, reply }) => return Ok((data, Some(reply))),
            Ok(Decision::Reject(reason)) => reason,
            Err(_) => "no reason was given".into(),
        };
        Err(Error::new(ErrorKind::Rejected, reason))
    }
}
