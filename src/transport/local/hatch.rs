//! The Unix socket through which a link's lanes meet, and pass their rings.
//!
//! Its name is random and in no file system. So whoever reaches it is on this host, and nothing is
//! left behind by a kill.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use tokio::io::Interest;
use tokio::net::UnixStream;

use super::{Local, Ring};

fn spelt(name: u128) -> String {
    format!("towline-{name:032x}")
}

pub(crate) fn bind() -> io::Result<(u128, UnixListener)> {
    let name = crate::id::random().map_err(io::Error::other)?;
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(spelt(name))?)?;
    listener.set_nonblocking(true).map(|()| (name, listener))
}

pub(crate) async fn connect(name: u128) -> io::Result<UnixStream> {
    UnixStream::connect(format!("\0{}", spelt(name))).await
}

/// The dialler's side. Once the listener has answered, call `meet`.
pub(crate) async fn send_ring(stream: &UnixStream) -> io::Result<Ring> {
    let (ring, file) = Ring::create()?;
    let send = || {
        let (mut space, files) =
            ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [file.as_fd()]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        Ok(rustix::net::sendmsg(stream, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?)
    };
    stream.async_io(Interest::WRITABLE, send).await.map(|_| ring)
}

pub(crate) async fn receive_file(stream: &UnixStream) -> io::Result<File> {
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
    let file = stream.async_io(Interest::READABLE, receive).await?;
    file.map(File::from).ok_or_else(|| io::Error::other("no descriptor came, or none was free"))
}

/// Both ends must have mapped the ring.
pub(crate) fn meet(local: &Local, stream: &UnixStream, ring: &mut Ring) -> io::Result<()> {
    let peer = stream.peer_cred()?;
    let is_our_user = peer.uid() == rustix::process::geteuid().as_raw();
    ring.meet(peer.pid().unwrap_or(0), is_our_user, local.pulls);
    Ok(())
}
