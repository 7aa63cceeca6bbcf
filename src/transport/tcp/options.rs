//! Makes sockets with the configured options. Those that a listener accepts inherit them.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;

use socket2::{Domain, Socket, TcpKeepalive, Type};
use tokio::net::TcpSocket;

use crate::config::Config;

pub(crate) fn socket(config: &Config, address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_tcp_nodelay(config.tcp_no_delay)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    if let Some(name) = &config.tcp_congestion {
        socket.set_tcp_congestion(name.as_bytes())?;
    }
    config.tcp_send_buffer.map_or(Ok(()), |bytes| socket.set_send_buffer_size(bytes as usize))?;
    config
        .tcp_receive_buffer
        .map_or(Ok(()), |bytes| socket.set_recv_buffer_size(bytes as usize))?;
    if config.tcp_keepalive_count > 0 {
        let keepalive = TcpKeepalive::new()
            .with_time(config.tcp_keepalive_idle)
            .with_interval(config.tcp_keepalive_interval);
        socket.set_tcp_keepalive(&keepalive.with_retries(config.tcp_keepalive_count.into()))?;
    }
    if config.tcp_user_timeout.is_some() {
        socket.set_tcp_user_timeout(config.tcp_user_timeout)?;
    }
    if let Some(count) = config.tcp_syn_count {
        set(&socket, (libc::IPPROTO_TCP, libc::TCP_SYNCNT), count.into())?;
    }
    Ok(TcpSocket::from_std_stream(socket.into()))
}

/// Before Linux 4.18, lowering the mark did not wake those who wait for the socket.
pub(super) fn has_low_water() -> bool {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let numbers = release.split(|letter: char| !letter.is_ascii_digit());
    numbers.map(|number| number.parse().unwrap_or(0)).ge([4, 18])
}

/// The socket counts as readable only from this many bytes.
pub(super) fn set_low_water(socket: &Socket, bytes: c_int) -> io::Result<()> {
    set(socket, (libc::SOL_SOCKET, libc::SO_RCVLOWAT), bytes)
}

/// For the options that socket2 lacks.
fn set(socket: &Socket, (level, name): (c_int, c_int), count: c_int) -> io::Result<()> {
    let (value, len) = ((&raw const count).cast(), size_of_val(&count) as libc::socklen_t);
    // SAFETY: the kernel reads `len` bytes at `value`, which is the integer that it expects.
    let code = unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value, len) };
    if code == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
