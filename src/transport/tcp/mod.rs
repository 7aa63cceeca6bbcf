//! TCP: each shard is a lane, a socket of its own with a reader and a writer on one worker.
//!
//! **No lease waits for the peer.** The kernel is given registered memory only for calls that
//! cannot block. So a fence takes one copy's time whatever the peer does, and cuts nobody off.

mod buffer;
mod driver;
mod lane;
mod options;
mod reader;
mod socket;
mod writer;

use socket2::{Domain, Socket, Type};

pub(crate) use driver::Driver;
pub(crate) use lane::open as open_lane;
pub(crate) use options::socket;

use crate::error::{Error, Result};

fn any_socket() -> Result<Socket> {
    Socket::new(Domain::IPV4, Type::STREAM, None)
        .or_else(|_| Socket::new(Domain::IPV6, Type::STREAM, None))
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
