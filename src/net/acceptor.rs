//! A listening TCP socket that goes on answering when the process has no free descriptor.
//!
//! `accept` fails then, and the peer would wait in the kernel's queue until it timed out. So one descriptor is
//! kept spare, and given up for as long as it takes to turn that peer away.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::task::{Context, Poll, ready};

use rustix::event::{EventfdFlags, eventfd};
use rustix::net::SendFlags;
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use super::address::unmapped;
use super::fork;
use crate::limits;

const BACKLOG: u32 = 4096;

pub(crate) struct Acceptor {
    socket: TcpListener,
    spare: Option<OwnedFd>,
    /// What a peer is sent when there is no descriptor for it.
    refusal: &'static [u8],
    has_failed: bool,
}

/// Why `accept` gives no socket.
pub(crate) enum NotAccepted {
    Refused(SocketAddr, io::Error),
    Failed(io::Error),
}

fn spare() -> io::Result<OwnedFd> {
    Ok(eventfd(0, EventfdFlags::CLOEXEC)?)
}

impl Acceptor {
    pub(crate) fn bind(
        socket: TcpSocket,
        at: SocketAddr,
        refusal: &'static [u8],
    ) -> io::Result<Self> {
        // A restarted engine can then bind its port at once. That alone does not let two share a port.
        socket.set_reuseaddr(true)?;
        socket.bind(at)?;
        let (spare, socket) = (Some(spare()?), socket.listen(BACKLOG)?);
        Ok(Self { socket, spare, refusal, has_failed: false })
    }

    pub(crate) fn address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    /// It may be called again at once after an error.
    pub(crate) async fn accept(&mut self) -> Result<(TcpStream, SocketAddr), NotAccepted> {
        if self.has_failed {
            tokio::time::sleep(limits::ACCEPT_PAUSE).await;
        }
        let accepted = poll_fn(|cx| self.poll_or_refuse(cx)).await;
        self.has_failed = matches!(accepted, Err(NotAccepted::Failed(_)));
        accepted
    }

    fn poll_or_refuse(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(TcpStream, SocketAddr), NotAccepted>> {
        self.spare = self.spare.take().or_else(|| spare().ok());
        let error = match ready!(self.poll(cx)) {
            Ok(accepted) => return Poll::Ready(Ok(accepted)),
            Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                error
            }
            Err(error) => return Poll::Ready(Err(NotAccepted::Failed(error))),
        };
        self.spare = None;
        let refused = self.poll(cx).map(|accepted| match accepted {
            Ok((stream, from)) => {
                let _ = rustix::net::send(&stream, self.refusal, SendFlags::NOSIGNAL);
                Err(NotAccepted::Refused(from, error))
            }
            Err(error) => Err(NotAccepted::Failed(error)),
        });
        self.spare = spare().ok();
        refused
    }

    fn poll(&self, cx: &mut Context<'_>) -> Poll<io::Result<(TcpStream, SocketAddr)>> {
        fork::uninherited(|mark| {
            self.socket.poll_accept(cx).map_ok(|(stream, from)| {
                mark(&stream);
                (stream, unmapped(from))
            })
        })
    }
}

impl Drop for Acceptor {
    /// Closing would not free the port while a child that is about to `exec` still has the descriptor.
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Both);
    }
}
