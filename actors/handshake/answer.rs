//! The listener's side of a socket: who it is, whether it may come in, and which link it is for.

use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::{FailedSteps, authenticate, capabilities, establish, in_common};
use crate::actors::context::EngineContext;
use crate::actors::handle::{
    Backlog, ConnectionHandle, Decision, ListenerHandle, ListenerKind, PeerData, PendingRequest,
};
use crate::actors::messages::{Admitted, Established};
use crate::actors::registry::LinkRecord;
use crate::config::Transport;
use crate::error::{Error, ErrorKind, Result};
use crate::id;
use crate::net::handshake::{cut_short, read, refuse, write};
use crate::net::tls::TlsSocket;
use crate::net::{JoinSocket, JoinToken, unmapped};
use crate::transport::{LinkInfo, ListenerInfo, PendingPath};
use crate::wire::{
    Answer, Capabilities, Greeting, Hello, LinkRequest, Share, TransportOffer, check_lengths,
};

/// Gives `None` for a socket that joins a link, and for a peer that shares a link which we dialled.
pub(crate) async fn answer(
    context: &EngineContext,
    listener: &ListenerHandle,
    (stream, from): (TcpStream, SocketAddr),
    half_open: OwnedSemaphorePermit,
) -> Result<Option<Admitted>> {
    let (mut stream, dialler) = match authenticate::greeting(context, stream).await? {
        (stream, Greeting::Authenticate(dialler)) => (stream, dialler),
        (stream, Greeting::Join(join)) => {
            let (binding, (fd, records)) = (stream.binding, stream.into_lane()?);
            let socket = JoinSocket { fd, records: Some(Box::new(records)), file: None };
            return context.env.joins.admit(socket, &binding, &join).map(|()| None);
        }
    };
    let link = id::random()?;
    let _undecided = context.registry.announce(link);
    authenticate::admit(context, listener, &mut stream, (&dialler, link)).await?;
    let LinkRequest::Hello(mut hello) = read(&mut stream, false).await? else {
        return Err(Error::protocol("Authenticate was not followed by Hello"));
    };
    // An engine's id is only a claim. So no session of ours may come to use a ticket holder's link.
    if listener.kind != ListenerKind::Plain
        || dialler.credential.has_ticket()
        || hello.service.is_some()
    {
        hello.share = Share::Never;
    }
    let mut incoming = Incoming { context, listener, stream, from, link };
    match incoming.welcome(hello, half_open).await {
        Ok(Some(finish)) => Ok(Some(finish(incoming.stream.into_std()?))),
        Ok(None) => Ok(None),
        Err(error) => refuse(&mut incoming.stream, false, error).await,
    }
}

/// A control stream whose dialler has proved itself, and said `Hello`.
struct Incoming<'a> {
    context: &'a EngineContext,
    listener: &'a ListenerHandle,
    stream: TlsSocket,
    from: SocketAddr,
    link: u128,
}

impl Incoming<'_> {
    /// The result lacks only the control stream, which must stay with the caller in case of a refusal.
    async fn welcome(
        &mut self,
        hello: Hello,
        half_open: OwnedSemaphorePermit,
    ) -> Result<Option<impl FnOnce(TlsSocket<std::net::TcpStream>) -> Admitted + use<>>> {
        let (context, peer) = (self.context, hello.capabilities.engine);
        check_lengths(&hello.tag, &hello.data)?;
        context.allow_list.check(self.from.ip(), &hello.tag)?;
        let mut failed = FailedSteps::default();
        if in_common(context, &hello.capabilities).next().is_none() {
            return Err(failed.none_in_common(context, &hello.capabilities));
        }
        let backlog = self.backlog_for(&hello)?;
        let is_private = hello.service.is_some() || self.listener.kind == ListenerKind::Restricted;
        let record = LinkRecord::accepted(self.link, peer, hello.share, hello.session);
        let (entry, existing) = context.registry.register(record);
        // The peer has given up on its earlier link, whose bytes may still be on their way. Nor may
        // that link count against the limits that this one must pass.
        entry.supersede(hello.after, existing).await;

        if let Some(link) = existing {
            drop((entry, half_open));
            write(&mut self.stream, false, &Answer::Shared { link }).await?;
            // The listening program finds the peer's session where it would have found a new one.
            let shared = context.registry.await_connection(peer, link, false).await;
            shared.inspect(|shared| self.listener.backlog.add(shared));
            return Ok(None);
        }
        let allowed = context.allow_list.admit(self.from.ip(), &hello.tag)?;
        let permit = context.admit()?;
        // The connection limit bounds this handshake now, and its further sockets need the room.
        drop(half_open);
        let (data, reply) = self.screen(&hello).await?;
        let (token, paths) = self.agree_on_paths(&hello.capabilities, data, &mut failed).await?;
        let left_out = failed.left_out(context, &hello.capabilities);
        let paths = self.unless_gone(establish(paths)).await??;
        let peer_timeout = Duration::from_millis(hello.capabilities.peer_timeout_ms);
        let peer_data = PeerData { tag: hello.tag, data: hello.data };
        let admission = Some((allowed, token));
        Ok(Some(move |control| {
            let link = Established {
                peer,
                peer_timeout,
                peer_data,
                control,
                paths,
                left_out,
                admission,
                entry,
            };
            Admitted { backlog, is_private, link, permit, reply }
        }))
    }

    fn backlog_for(&self, hello: &Hello) -> Result<Weak<Backlog>> {
        match (self.listener.kind, &hello.service) {
            (ListenerKind::Restricted, _) | (ListenerKind::Plain, None) => {
                Ok(Arc::downgrade(&self.listener.backlog))
            }
            (_, Some(service)) => self.context.services.find(service),
            (ListenerKind::Screened, None) => Ok(Weak::new()),
        }
    }

    /// Sends `Welcome`, and gives the paths that the dialler then chooses.
    async fn agree_on_paths(
        &mut self,
        peer: &Capabilities,
        data: Vec<u8>,
        failed: &mut FailedSteps,
    ) -> Result<(JoinToken, Vec<(Transport, PendingPath)>)> {
        let context = self.context;
        let local = unmapped(self.stream.io.local_addr().map_err(cut_short)?);
        let (token, joins) = context.env.joins.open(self.link)?;
        let (env, remote) = (Arc::clone(&context.env), self.from);
        let (id, listener_key) = (self.link, env.tls.key);
        let link = LinkInfo { env, id, token: token.value, listener_key, local, remote };
        let listener = ListenerInfo { bound: self.listener.address.ip(), joins };
        let (mut replies, mut paths) = (Vec::new(), Vec::new());
        for (transport, backend, offer) in in_common(context, peer) {
            let coverage = backend.coverage();
            if let Some((body, path)) =
                failed.unless_unusable(transport, backend.accept(offer, &link, &listener).await)?
            {
                replies.push(TransportOffer { name: transport.name().into(), body });
                paths.push((transport, path, coverage));
            }
        }
        if !paths.is_empty() {
            let capabilities = capabilities(context, replies, failed);
            let welcome = Answer::Welcome { capabilities, token: token.value, data };
            write(&mut self.stream, false, &welcome).await?;
            let LinkRequest::Chosen { transports } = read(&mut self.stream, false).await? else {
                return Err(Error::protocol("Welcome was not answered by Chosen"));
            };
            paths.retain(|(transport, ..)| transports.iter().any(|name| name == transport.name()));
        }
        let mut earlier = Vec::new();
        let reached = paths.into_iter().filter_map(|(transport, path, coverage)| {
            coverage.is_reached_behind(&earlier).then(|| earlier.push(coverage))?;
            Some((transport, path))
        });
        let paths: Vec<_> = reached.collect();
        if paths.is_empty() {
            Err(failed.none_in_common(context, peer))
        } else {
            Ok((token, paths))
        }
    }

    /// The dialler is silent while it waits for us, so whatever comes means that it has gone.
    async fn unless_gone<T>(&mut self, future: impl Future<Output = T>) -> Result<T> {
        let mut byte = [0];
        tokio::select! {
            biased;
            result = future => Ok(result),
            _ = self.stream.io.peek(&mut byte) => Err(Error::protocol("the dialler did not wait for Ready")),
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
