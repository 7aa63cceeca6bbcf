//! Makes TCP sockets with the configured options. Those that a listener accepts inherit them.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::{TcpSocket, TcpStream};

use crate::config::Config;
use crate::error::{Error, Result};

/// The libc crate lacks it.
const TCP_RTO_MAX_MS: c_int = 44;

fn open(family: AddressFamily) -> rustix::io::Result<OwnedFd> {
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    super::fork::uninherited(|mark| {
        rustix::net::socket_with(family, SocketType::STREAM, flags, None).inspect(|it| mark(it))
    })
}

/// A socket of whichever family works, for trials.
pub(crate) fn any() -> Result<OwnedFd> {
    let opened = open(AddressFamily::INET).or_else(|_| open(AddressFamily::INET6));
    opened.map_err(|error| Error::io("cannot open a socket", &error.into()))
}

pub(crate) fn check_congestion(name: &str) -> Result<()> {
    sockopt::set_tcp_congestion(any()?, name).map_err(|error| {
        Error::invalid(format!(
            "TOWLINE_TCP_CONGESTION is {name:?}, which the kernel refuses: {error}; it takes a name \
             from /proc/sys/net/ipv4/tcp_allowed_congestion_control"
        ))
    })
}

/// A socket for binding or connecting to `address`.
pub(crate) fn configured(config: &Config, address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = open(if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET })?;
    sockopt::set_tcp_nodelay(&socket, config.tcp_no_delay)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    if let Some(name) = &config.tcp_congestion {
        sockopt::set_tcp_congestion(&socket, name)?;
    }
    if let Some(bytes) = config.tcp_send_buffer {
        sockopt::set_socket_send_buffer_size(&socket, bytes as usize)?;
    }
    if let Some(bytes) = config.tcp_receive_buffer {
        sockopt::set_socket_recv_buffer_size(&socket, bytes as usize)?;
    }
    if config.tcp_keepalive_count > 0 {
        // rustix would round a part of a second up.
        let seconds = |time: Duration| Duration::from_secs(time.as_secs());
        sockopt::set_socket_keepalive(&socket, true)?;
        sockopt::set_tcp_keepidle(&socket, seconds(config.tcp_keepalive_idle))?;
        sockopt::set_tcp_keepintvl(&socket, seconds(config.tcp_keepalive_interval))?;
        sockopt::set_tcp_keepcnt(&socket, config.tcp_keepalive_count.into())?;
    }
    if let Some(timeout) = config.tcp_user_timeout {
        sockopt::set_tcp_user_timeout(&socket, timeout.as_millis() as u32)?;
    }
    if let Some(count) = config.tcp_syn_count {
        set_option(&socket, (libc::IPPROTO_TCP, libc::TCP_SYNCNT), count.into())?;
    }
    // TCP doubles its pause between retransmissions, so an outage of 7 s would stall it for 13. The kernel
    // gives up after 15 of them, which must take longer than the peer timeout. Before Linux 6.15 this fails.
    let longest_pause = (config.peer_timeout / 10).as_millis().clamp(1000, 120_000);
    let _ = set_option(&socket, (libc::IPPROTO_TCP, TCP_RTO_MAX_MS), longest_pause as c_int);
    Ok(TcpSocket::from_std_stream(socket.into()))
}

/// Connects to `to`. With `from`, it leaves by that interface and address, and not as routing decides.
pub(crate) async fn connect(
    config: &Config,
    to: SocketAddr,
    from: Option<&(String, IpAddr)>,
) -> Result<TcpStream> {
    let connecting = async {
        let socket = configured(config, to)?;
        if let Some((interface, address)) = from {
            // Interfaces on one subnet share a route. Before Linux 5.7 this needs a privilege.
            let _ = socket.bind_device(Some(interface.as_bytes()));
            socket.bind(SocketAddr::new(*address, 0))?;
        }
        let stream = socket.connect(to).await?;
        // Dialling a free port of this host can pick that same port, and so reach itself.
        if stream.local_addr().is_ok_and(|local| local == to) {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        Ok(stream)
    };
    connecting.await.map_err(|error| Error::io("cannot connect", &error))
}

/// Sets an integer option that rustix lacks.
pub(crate) fn set_option(
    socket: &OwnedFd,
    (level, name): (c_int, c_int),
    count: c_int,
) -> io::Result<()> {
    let (value, len) = ((&raw const count).cast(), size_of_val(&count) as libc::socklen_t);
    // SAFETY: the kernel reads `len` bytes at `value`, which is the integer that it expects.
    let code = unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value, len) };
    if code == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Registers a socket with this thread's epoll.
pub(crate) fn watch(socket: Arc<OwnedFd>, interest: Interest) -> io::Result<AsyncFd<Arc<OwnedFd>>> {
    // SAFETY: the `Arc` keeps the descriptor open, and nothing replaces it.
    Ok(unsafe { AsyncFd::register_with_interest(socket, interest) }?)
}
