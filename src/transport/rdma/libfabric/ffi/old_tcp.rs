//! Closing an endpoint of the `tcp` provider from before libfabric 1.18.
//!
//! If the answer to a READ has arrived in part, closing frees that request twice, and the process crashes.
//! The provider copes when the socket ends at such a point. So we end the socket first.

use std::os::fd::RawFd;

use super::info::FabricInfo;
use super::version;

pub(super) fn is_old_tcp(info: &FabricInfo) -> bool {
    info.provider().starts_with("tcp") && info.library.interface_version() < version(1, 18)
}

/// Nothing may poll the endpoint meanwhile.
pub(super) fn shut_down_socket_to(peer: &[u8]) {
    // libfabric does not reveal its socket, but no other socket leads to that endpoint of the peer.
    for entry in std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten() {
        let socket = entry.file_name().to_str().and_then(|name| name.parse().ok());
        if let Some(socket) = socket.filter(|&socket| leads_to(socket, peer)) {
            // SAFETY: it touches no memory, and the endpoint keeps its socket open until it is polled.
            unsafe { libc::shutdown(socket, libc::SHUT_RDWR) };
        }
    }
}

/// Whether `socket` is connected to `peer`, which is a `sockaddr`.
fn leads_to(socket: RawFd, peer: &[u8]) -> bool {
    let mut address = [0; size_of::<libc::sockaddr_in6>()];
    let mut len = address.len() as libc::socklen_t;
    // SAFETY: it writes at most `len` bytes, and `len`. A descriptor that is no socket gives an error.
    let found = unsafe { libc::getpeername(socket, address.as_mut_ptr().cast(), &raw mut len) };
    found == 0 && address.get(..len as usize) == Some(peer)
}
