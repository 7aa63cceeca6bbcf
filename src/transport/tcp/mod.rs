//! TCP: the socket under a lane.
//!
//! The kernel is given registered memory only for calls that copy and cannot block, so no lease waits
//! for the peer. `vmsplice` would spare the sender's copy, but the kernel never says when it lets go of
//! a page, so bytes that are written after a fence could still leave.

mod options;
mod socket;
mod waits;

use socket2::{Domain, Type};

pub(crate) use options::socket;
pub(super) use socket::Socket;
pub(super) use waits::{Waits, try_ring, watch};

use crate::error::{Error, Result};

fn any_socket() -> Result<socket2::Socket> {
    socket2::Socket::new(Domain::IPV4, Type::STREAM, None)
        .or_else(|_| socket2::Socket::new(Domain::IPV6, Type::STREAM, None))
        .map_err(|error| Error::io("cannot open a socket", &error))
}

pub(crate) fn probe() -> Result<()> {
    any_socket().map(drop)
}

pub(crate) fn probe_congestion(name: &str) -> Result<()> {
    any_socket()?.set_tcp_congestion(name.as_bytes()).map_err(|error| {
        Error::invalid(format!(
            "TOWLINE_TCP_CONGESTION is {name:?}, which the kernel refuses: {error}; it takes a name \
             from /proc/sys/net/ipv4/tcp_allowed_congestion_control"
        ))
    })
}
