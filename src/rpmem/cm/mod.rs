//! librdmacm, loaded at run time: the listener that rpmem's clients expect. Its calls block.

#![allow(unsafe_code)]

mod endpoint;

use std::ffi::{c_int, c_void};
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::time::Duration;

pub(crate) use endpoint::{CmEndpoint, ExposedMemory};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::SocketAddrAny;
use rustix::net::addr::SocketAddrArg;

use crate::config::Config;
use crate::error::{Error, Result};
use crate::transport::rdma::verbs::ffi::{RawObject, VerbsLibrary, check, destroyed, failed, sys};

const TCP_PORT_SPACE: c_int = 0x0106;
const CONNECT_REQUEST: c_int = 4;
const ESTABLISHED: c_int = 9;
const DEVICE_REMOVAL: c_int = 11;
const BACKLOG: c_int = 64;

/// This struct and the next two declare only the first fields of those in `rdma/rdma_cma.h`. That is
/// enough, because only the library allocates them.
#[repr(C)]
pub(crate) struct RawChannel {
    fd: c_int,
}

#[repr(C)]
pub(crate) struct RawId {
    verbs: *mut sys::ibv_context,
    _channel: *mut RawChannel,
    _context: *mut c_void,
    pair: *mut sys::ibv_qp,
    source: libc::sockaddr_storage,
    destination: libc::sockaddr_storage,
}

#[repr(C)]
pub(crate) struct RawEvent {
    id: *mut RawId,
    _listener: *mut RawId,
    kind: c_int,
    _status: c_int,
}

crate::library::functions! {
    CmFunctions
    required {
        pub fn rdma_create_event_channel() -> *mut RawChannel;
        pub fn rdma_destroy_event_channel(*mut RawChannel);
        pub fn rdma_get_cm_event(*mut RawChannel, *mut *mut RawEvent) -> c_int;
        pub fn rdma_ack_cm_event(*mut RawEvent) -> c_int;
        pub fn rdma_create_id(*mut RawChannel, *mut *mut RawId, *mut c_void, c_int) -> c_int;
        pub fn rdma_destroy_id(*mut RawId) -> c_int;
        pub fn rdma_migrate_id(*mut RawId, *mut RawChannel) -> c_int;
        pub fn rdma_bind_addr(*mut RawId, *const libc::sockaddr) -> c_int;
        pub fn rdma_listen(*mut RawId, c_int) -> c_int;
        pub fn rdma_accept(*mut RawId, *const c_void) -> c_int;
        pub fn rdma_reject(*mut RawId, *const c_void, u8) -> c_int;
        pub fn rdma_disconnect(*mut RawId) -> c_int;
        pub fn rdma_create_qp(*mut RawId, *mut sys::ibv_pd, *mut sys::ibv_qp_init_attr) -> c_int;
        pub fn rdma_destroy_qp(*mut RawId);
    }
    optional {}
}

struct CmChannel {
    handle: RawObject<RawChannel>,
    cm: Arc<CmFunctions>,
    verbs: Arc<VerbsLibrary>,
}

impl CmChannel {
    fn new(cm: &Arc<CmFunctions>, verbs: &Arc<VerbsLibrary>) -> io::Result<Arc<Self>> {
        // SAFETY: it takes nothing.
        let handle = RawObject::new(unsafe { (cm.rdma_create_event_channel)() })?;
        let channel = Self { handle, cm: Arc::clone(cm), verbs: Arc::clone(verbs) };
        rustix::io::ioctl_fionbio(channel.fd(), true)?;
        crate::net::fork::keep_from_children(channel.fd());
        Ok(Arc::new(channel))
    }

    fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel owns the descriptor until it is destroyed.
        unsafe { BorrowedFd::borrow_raw((*self.handle.as_ptr()).fd) }
    }

    /// Takes the next event, without waiting. It acknowledges the event at once, since destroying an id
    /// blocks until its events are acknowledged.
    fn next_event(&self) -> io::Result<(c_int, *mut RawId)> {
        let mut event = null_mut();
        // SAFETY: the first call writes only `event`, which lives until the second.
        unsafe {
            check((self.cm.rdma_get_cm_event)(self.handle.as_ptr(), &raw mut event))?;
            let found = ((*event).kind, (*event).id);
            (self.cm.rdma_ack_cm_event)(event);
            Ok(found)
        }
    }
}

impl Drop for CmChannel {
    fn drop(&mut self) {
        // SAFETY: its ids kept it alive, and are gone.
        unsafe { (self.cm.rdma_destroy_event_channel)(self.handle.as_ptr()) };
    }
}

struct CmId {
    handle: RawObject<RawId>,
    channel: Arc<CmChannel>,
}

impl CmId {
    fn address(&self, end: fn(&RawId) -> libc::sockaddr_storage) -> SocketAddr {
        // SAFETY: the id lives, only our own calls change it, and its addresses are whole.
        let address = unsafe {
            let storage = end(&*self.handle.as_ptr());
            SocketAddrAny::read((&raw const storage).cast(), size_of_val(&storage) as _)
        };
        // An address that is not IP becomes 0.0.0.0, which no client has.
        SocketAddr::try_from(address).unwrap_or(([0; 4], 0).into())
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        // SAFETY: its queue pair is gone, and every event is acknowledged.
        destroyed("connection", unsafe { (self.channel.cm.rdma_destroy_id)(self.handle.as_ptr()) });
    }
}

/// Waits until one of `fds` is readable or has closed, and says which are.
fn wait<const N: usize>(fds: [BorrowedFd; N], limit: Option<Duration>) -> [bool; N] {
    let mut fds = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
    while rustix::event::poll(&mut fds, limit.as_ref()) == Err(rustix::io::Errno::INTR) {}
    fds.map(|fd| !fd.revents().is_empty())
}

pub(crate) struct CmListener(CmId);

/// A client that has asked to connect. Dropping the request rejects the client.
pub(crate) struct CmRequest(Option<CmId>);

impl CmListener {
    pub(crate) fn bind(config: &Config, address: SocketAddr) -> Result<Self> {
        let missing = |why: String| Error::unsupported(format!("rpmem needs RDMA, and {why}"));
        // The handles must come from the very libibverbs that librdmacm links to, so open that by its
        // usual name.
        let verbs = VerbsLibrary::open(&config.rdma_library)
            .and_then(|_| VerbsLibrary::open("libibverbs.so.1".as_ref()))
            .map_err(|why| missing(format!("libibverbs cannot be loaded: {why}")))?;
        // SAFETY: librdmacm is safe to load, and the functions are declared as its header has them.
        let cm = unsafe { CmFunctions::load("librdmacm.so.1".as_ref(), 0) }
            .map_err(|why| missing(format!("librdmacm cannot be loaded: {why}")))?;
        let channel = CmChannel::new(&Arc::new(cm), &verbs)
            .map_err(|why| missing(format!("rdma_cm finds no device: {why}")))?;
        let listen = || {
            let (cm, mut raw) = (Arc::clone(&channel.cm), null_mut());
            // SAFETY: the first call writes only `raw`, and the second reads a whole address.
            unsafe {
                check((cm.rdma_create_id)(
                    channel.handle.as_ptr(),
                    &raw mut raw,
                    null_mut(),
                    TCP_PORT_SPACE,
                ))?;
                let id = CmId { handle: RawObject::new(raw)?, channel };
                check((cm.rdma_bind_addr)(raw, address.as_any().as_ptr().cast()))?;
                check((cm.rdma_listen)(raw, BACKLOG)).map(|()| Self(id))
            }
        };
        listen().map_err(|error| {
            let hint = if error.raw_os_error() == Some(libc::ENODEV) {
                ", which is no RDMA device's"
            } else {
                ""
            };
            Error::io(format_args!("cannot listen for rpmem at {address}{hint}"), &error)
        })
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.0.address(|id| id.source)
    }

    /// Waits for the next request. `None` once `stop` is readable or has closed.
    pub(crate) fn next(&self, stop: impl AsFd) -> Option<CmRequest> {
        let channel = &self.0.channel;
        while !wait([stop.as_fd(), channel.fd()], None)[0] {
            let Ok((kind, raw)) = channel.next_event() else { continue };
            if kind == DEVICE_REMOVAL {
                tracing::error!(
                    "the RDMA device has gone, so no rpmem client can connect any more"
                );
                return None;
            } else if kind != CONNECT_REQUEST {
                tracing::debug!(kind, "rdma_cm event");
                continue;
            }
            let mut request = CmRequest(
                RawObject::new(raw)
                    .ok()
                    .map(|handle| CmId { handle, channel: Arc::clone(channel) }),
            );
            match request.move_to_own_channel() {
                Ok(()) => return Some(request),
                Err(error) => tracing::warn!(%error, "cannot take an rpmem client"),
            }
        }
        None
    }
}

impl CmRequest {
    /// Moves the id to a channel of its own, so that its events reach its client's thread.
    fn move_to_own_channel(&mut self) -> io::Result<()> {
        let id = self.0.as_mut().ok_or(io::ErrorKind::InvalidData)?;
        let own = CmChannel::new(&id.channel.cm, &id.channel.verbs)?;
        // SAFETY: both live, and no event of the id is unacknowledged.
        check(unsafe { (own.cm.rdma_migrate_id)(id.handle.as_ptr(), own.handle.as_ptr()) })?;
        id.channel = own;
        Ok(())
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.0.as_ref().expect("only accepting takes it").address(|id| id.destination)
    }

    pub(crate) fn accept(mut self) -> Result<CmEndpoint> {
        CmEndpoint::accept(self.0.take().expect("only accepting takes it"))
            .map_err(|error| failed("cannot accept it", &error))
    }
}

impl Drop for CmRequest {
    fn drop(&mut self) {
        if let Some(CmId { handle, channel }) = &self.0 {
            // SAFETY: the id lives, and there is no private data.
            unsafe { (channel.cm.rdma_reject)(handle.as_ptr(), null(), 0) };
        }
    }
}
