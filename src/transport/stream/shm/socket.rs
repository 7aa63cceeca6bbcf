//! The Unix socket at which a link's lanes join, and pass their rings.
//!
//! Its name is random, new for each link, and in no file system. So a process that is killed leaves
//! nothing behind.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::sync::Arc;

use futures::StreamExt;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio_util::task::AbortOnDropHandle;

use crate::error::{Error, ErrorKind, Result};
use crate::limits;
use crate::net::handshake::cut_short;
use crate::net::{self, Binding, JoinSocket, fork, handshake};
use crate::runtime::task;
use crate::transport::{Environment, LinkInfo};
use crate::wire::Greeting;

fn spelt(name: u128) -> String {
    format!("towline-{name:032x}")
}

pub(crate) fn bind() -> io::Result<(u128, UnixListener)> {
    let name = crate::id::random().map_err(io::Error::other)?;
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(spelt(name))?)?;
    fork::keep_from_children(&listener);
    listener.set_nonblocking(true).map(|()| (name, listener))
}

pub(super) struct LocalListener {
    pub(super) name: u128,
    /// It listens until this is dropped.
    pub(super) task: AbortOnDropHandle<()>,
    /// Why a socket could not be accepted.
    pub(super) failures: flume::Receiver<Error>,
}

pub(super) fn listen(link: &LinkInfo) -> io::Result<LocalListener> {
    let ((name, listener), env) = (bind()?, Arc::clone(&link.env));
    let (listener, (report, failures)) =
        (tokio::net::UnixListener::from_std(listener)?, flume::bounded(1));
    let accept_all = async move {
        let answer_one = |accepted: io::Result<(UnixStream, _)>| async {
            match accepted {
                // The dialler's trial ends as an error too.
                Ok((socket, _)) => {
                    fork::keep_from_children(&socket);
                    drop(handshake::in_time(&env.config, answer(&env, socket)).await)
                }
                Err(error) => {
                    let error = Error::io("cannot accept a lane", &error);
                    let _ = report.try_send(error.with_kind(ErrorKind::Refused));
                    tokio::time::sleep(limits::ACCEPT_PAUSE).await
                }
            }
        };
        let sockets = futures::stream::poll_fn(|cx| listener.poll_accept(cx).map(Some));
        sockets.for_each_concurrent(2 * limits::LANES, answer_one).await
    };
    let task = task::spawn(&link.env.runtime, &format!("local socket {}", link.remote), accept_all);
    Ok(LocalListener { name, task: AbortOnDropHandle::new(task), failures })
}

/// Nobody can sit between the two ends while the link lasts, as `check_is_peers` has shown. And no proof
/// can be used twice, since each generation of a lane joins once.
pub(super) const BINDING: Binding = Binding([0; 32]);

async fn answer(env: &Environment, mut socket: UnixStream) -> Result<()> {
    let Greeting::Join(join) = handshake::read(&mut socket, true).await? else {
        return handshake::refuse(&mut socket, true, Error::protocol("only lanes join here")).await;
    };
    // The dialler sends its ring without waiting, and must not find the socket closed.
    let file = receive_file(&socket).await.map_err(cut_short)?;
    let fd = Arc::new(socket.into_std().map_err(cut_short)?.into());
    env.joins.admit(JoinSocket { fd, records: None, file }, &BINDING, &join)
}

pub(super) async fn connect(name: u128) -> Result<UnixStream> {
    let connected = UnixStream::connect(format!("\0{}", spelt(name))).await;
    let connected = connected.inspect(|socket| fork::keep_from_children(socket));
    connected.map_err(|error| Error::io("cannot connect", &error))
}

/// Names this run of the kernel and this network namespace, in which a socket's name has only one owner.
pub(super) fn namespace() -> Option<String> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let network = std::fs::read_link("/proc/thread-self/ns/net").ok()?;
    Some(format!("{} {}", boot.trim(), network.display()))
}

/// Reaching the name is not enough. Another user could read it on the peer's host, take it on ours, and
/// relay the lanes. Our own user could read our memory anyway.
pub(super) async fn check_is_peers(name: u128, peers_namespace: Option<String>) -> Result<()> {
    let (_, is_our_user) = net::peer_of(connect(name).await?).map_err(cut_short)?;
    let is_peers = is_our_user || (peers_namespace.is_some() && peers_namespace == namespace());
    is_peers.then_some(()).ok_or_else(|| Error::unsupported("another user has taken its name here"))
}

pub(super) async fn send_file(stream: &UnixStream, file: File) -> io::Result<()> {
    let send = || {
        let (mut space, files) =
            ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [file.as_fd()]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        Ok(rustix::net::sendmsg(stream, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?)
    };
    stream.async_io(Interest::WRITABLE, send).await.map(drop)
}

async fn receive_file(stream: &UnixStream) -> io::Result<Option<File>> {
    let receive = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        rustix::net::recvmsg(
            stream,
            &mut [IoSliceMut::new(&mut [0])],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )?;
        Ok(control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        }))
    };
    Ok(stream.async_io(Interest::READABLE, receive).await?.map(File::from))
}
