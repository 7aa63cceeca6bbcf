//! Learns from the kernel that a peer runs as our user, on this host.
//!
//! Two ends that lack a key use this in its place. The dialler listens at a Unix socket whose name comes
//! from the TLS socket's binding, and the listener visits it. Each checks the other's user. A relay has
//! two bindings, so the visit could reach only a socket of the relay's own.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::proof::{Binding, Statement};

/// Other users can see the socket's name and visit it too. They can then only make the handshake fail.
const VISITS: i32 = 16;
const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);

/// The dialler's end.
pub(super) struct UserSocket(OwnedFd);

fn open(binding: &Binding) -> io::Result<(OwnedFd, SocketAddrUnix)> {
    let hash = Statement::new("towline user", binding, &[]).prove(&[]);
    let name = format!("towline-user-{}", data_encoding::HEXLOWER.encode(&hash[..16]));
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?;
    Ok((socket, SocketAddrUnix::new_abstract_name(name.as_bytes())?))
}

impl UserSocket {
    pub(super) fn bind(binding: &Binding) -> io::Result<Self> {
        let (socket, name) = open(binding)?;
        rustix::net::bind(&socket, &name)?;
        rustix::net::listen(&socket, VISITS)?;
        Ok(Self(socket))
    }

    /// Whether a process of our user has visited. The kernel keeps a visit queued after the visitor has left.
    pub(super) fn was_visited(&self) -> bool {
        (0..=VISITS).map_while(|_| rustix::net::accept_with(&self.0, FLAGS).ok()).any(is_our_user)
    }
}

/// The listener's end. True if the dialler's socket is here, and belongs to our user.
pub(super) fn visit(binding: &Binding) -> bool {
    open(binding).is_ok_and(|(socket, name)| {
        rustix::net::connect(&socket, &name).is_ok() && is_our_user(socket)
    })
}

fn is_our_user(socket: OwnedFd) -> bool {
    peer_of(socket).is_ok_and(|(_, is_ours)| is_ours)
}

/// A Unix socket's peer: its process, which is 0 in another PID namespace, and whether it runs as our user.
pub(crate) fn peer_of(socket: impl AsFd) -> io::Result<(i32, bool)> {
    // rustix has no way to give a process number of 0.
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (to, mut len) = ((&raw mut peer).cast(), size_of::<libc::ucred>() as libc::socklen_t);
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: the kernel writes at most `len` bytes, of the struct that it expects.
    match unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, to, &raw mut len) } {
        0 => Ok((peer.pid, is_us(peer.uid))),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Whether this user number means our own user. In a user namespace, every user that has no number there
/// shows as the overflow user. So that number counts only where all users have one.
pub(super) fn is_us(user: u32) -> bool {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let overflow = || read("/proc/sys/kernel/overflowuid").trim().parse().unwrap_or(65_534);
    let all_have_one =
        || read("/proc/self/uid_map").split_whitespace().eq(["0", "0", "4294967295"]);
    user == rustix::process::geteuid().as_raw() && (user != overflow() || all_have_one())
}
