//! An endpoint with one peer, and with a completion queue of its own.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::domain::FabricDomain;
use super::sys::*;
use super::{FabricObject, keeping_signal_handlers, old_tcp};
use crate::error::{Error, ErrorKind, Result};
use crate::transport::rdma::keys::Span;

/// No provider's address is longer. A peer's is padded to this, so that none can read past its end.
const ADDRESS_BYTES: usize = 512;
/// Once its socket is shut down, a provider only has to read what the kernel already holds.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct RmaRequest {
    pub(crate) writes: bool,
    /// Its key is the registration's descriptor.
    pub(crate) local: Span,
    pub(crate) remote: Span,
    pub(crate) len: u64,
    /// Its number, which is below the endpoint's depth.
    pub(crate) slot: usize,
}

pub(crate) enum WaitState {
    /// Unless requests of ours are running, it needs no polling before its descriptor is readable.
    Armed,
    /// There is something to do now.
    HasWork,
    /// The provider has no descriptor.
    MustBePolled,
}

pub(crate) struct FabricEndpoint {
    endpoint: ManuallyDrop<FabricObject<fid_ep>>,
    uses: ManuallyDrop<EndpointParts>,
    peer: u64,
    /// The peer's address, if the provider is one that `old_tcp` describes.
    old_tcp_peer: Option<Vec<u8>>,
    /// The requests that were posted and have not ended.
    running: usize,
    wait_fd: Option<RawFd>,
}

/// What the provider uses for as long as the endpoint is open.
struct EndpointParts {
    queue: FabricObject<fid_cq>,
    peers: FabricObject<fid_av>,
    /// One for each slot. Only the provider touches them.
    contexts: Vec<fi_context2>,
    domain: Arc<FabricDomain>,
}

impl FabricEndpoint {
    /// It can have `depth` requests running. It is slow.
    pub(crate) fn open(domain: &Arc<FabricDomain>, depth: usize) -> Result<Self> {
        let (library, parent, doing) =
            (&domain.info.library, domain.domain.as_ptr(), "cannot make an endpoint");
        // SAFETY: the domain is open. Each call writes only its new object, or `fd`.
        unsafe {
            let calls = &*(*parent).ops;
            let mut table =
                fi_av_attr { r#type: FI_AV_TABLE, count: 1, _rx_ctx_bits: 0, _rest: [0; _] };
            let peers =
                library.make(doing, |to| (calls.av_open)(parent, &mut table, to, null_mut()))?;
            let queue_with = |wait_obj| {
                // With 0 the provider sizes it for its whole send and receive queues.
                let mut wanted = fi_cq_attr {
                    size: 0,
                    format: FI_CQ_FORMAT_CONTEXT,
                    wait_obj,
                    _flags: 0,
                    _rest: [0; _],
                };
                library.make(doing, |to| (calls.cq_open)(parent, &mut wanted, to, null_mut()))
            };
            // From 2.0 on, that layer nests its descriptors so deeply that Linux lets us watch only ten.
            let nests = library.major_version() >= 2 && domain.info.provider().ends_with("ofi_rxm");
            let wait = if nests { FI_WAIT_NONE } else { FI_WAIT_FD };
            let (queue, mut fd) = (queue_with(wait).or_else(|_| queue_with(FI_WAIT_NONE))?, -1);
            let has_fd =
                (queue.calls().control)(queue.fid(), FI_GETWAIT, (&raw mut fd).cast()) == 0;
            let info = domain.info.as_ptr();
            let endpoint = keeping_signal_handlers(|| {
                library.make(doing, |to| (calls.endpoint)(parent, info, to, null_mut()))
            })?;
            let (fid, calls) = (endpoint.fid(), endpoint.calls());
            library.check(doing, (calls.bind)(fid, peers.fid(), 0))?;
            library.check(doing, (calls.bind)(fid, queue.fid(), FI_SEND | FI_RECV))?;
            let enable = || (calls.control)(fid, FI_ENABLE, null_mut());
            library.check(doing, keeping_signal_handlers(enable))?;
            let (contexts, wait_fd) = (vec![[0; _]; depth], (has_fd && fd >= 0).then_some(fd));
            let uses = EndpointParts { queue, peers, contexts, domain: Arc::clone(domain) };
            let (endpoint, uses) = (ManuallyDrop::new(endpoint), ManuallyDrop::new(uses));
            Ok(Self { endpoint, uses, peer: 0, old_tcp_peer: None, running: 0, wait_fd })
        }
    }

    pub(crate) fn depth(&self) -> usize {
        self.uses.contexts.len()
    }

    pub(crate) fn address(&self) -> Result<Vec<u8>> {
        let (mut address, mut len) = (vec![0; ADDRESS_BYTES], ADDRESS_BYTES - 1);
        // SAFETY: it writes at most `len` bytes, and `len`.
        let code = unsafe {
            let name = (*(*self.endpoint.as_ptr()).cm).getname;
            name(self.endpoint.fid(), address.as_mut_ptr().cast(), &raw mut len)
        };
        self.uses.domain.info.library.check("cannot get an endpoint's address", code)?;
        address.truncate(len);
        Ok(address)
    }

    /// EFA needs this at the target too. It is slow.
    pub(crate) fn set_peer(&mut self, address: &[u8]) -> Result<()> {
        if address.starts_with(format!("fi_shm://{}:", std::process::id()).as_bytes()) {
            // Both ends would share one mapping, which goes when either closes.
            return Err(Error::unsupported(
                "libfabric's shm provider cannot serve a peer in this process",
            ));
        }
        self.old_tcp_peer = old_tcp::is_old_tcp(&self.uses.domain.info).then(|| address.into());
        let mut padded = address[..address.len().min(ADDRESS_BYTES - 1)].to_vec();
        padded.resize(ADDRESS_BYTES, 0);
        let (table, to) = (self.uses.peers.as_ptr(), &raw mut self.peer);
        // SAFETY: it reads one address, and writes only `peer`.
        let added = unsafe {
            ((*(*table).ops).insert)(table, padded.as_ptr().cast(), 1, to, 0, null_mut())
        };
        let refused = || Error::new(ErrorKind::Unreachable, "libfabric refuses the peer's address");
        (added == 1).then_some(()).ok_or_else(refused)
    }

    /// False if the provider has no room for it now. With `more`, another request follows at once.
    ///
    /// # Safety
    ///
    /// The peer must be set, and no running request may have its slot. Its local bytes must stay registered
    /// and valid until it completes, or until this endpoint is closed.
    #[inline]
    pub(crate) unsafe fn post(&mut self, request: &RmaRequest, more: bool) -> Result<bool> {
        let RmaRequest { writes, local, remote, len, slot } = *request;
        assert!(slot < self.uses.contexts.len());
        let pointer = |address: u64| with_exposed_provenance_mut::<c_void>(address as usize);
        let ours = libc::iovec { iov_base: pointer(local.address), iov_len: len as usize };
        let theirs = fi_rma_iov { addr: remote.address, len: len as usize, key: remote.key };
        let mut descriptor = pointer(local.key);
        let message = fi_msg_rma {
            msg_iov: &ours,
            desc: &mut descriptor,
            iov_count: 1,
            addr: self.peer,
            rma_iov: &theirs,
            rma_iov_count: 1,
            context: self.uses.contexts.as_mut_ptr().wrapping_add(slot).cast(),
            data: 0,
        };
        let flags = FI_COMPLETION | FI_DELIVERY_COMPLETE | if more { FI_MORE } else { 0 };
        // SAFETY: the caller vouches for the bytes and the slot. The message is needed only during the call.
        let code = unsafe {
            let calls = &*(*self.endpoint.as_ptr()).rma;
            (if writes { calls.writemsg } else { calls.readmsg })(
                self.endpoint.as_ptr(),
                &message,
                flags,
            )
        };
        if code as i32 == -FI_EAGAIN {
            return Ok(false);
        }
        self.uses.domain.info.library.check("cannot post", code as i32)?;
        self.running += 1;
        Ok(true)
    }

    /// Lets the provider work, and gives the slots of some requests that have succeeded. An error is that of
    /// one request.
    pub(crate) fn completions<'a>(&mut self, room: &'a mut [usize]) -> Result<&'a [usize]> {
        let (queue, library) = (self.uses.queue.as_ptr(), &self.uses.domain.info.library);
        let mut failure =
            fi_cq_err_entry { _operation: [0; _], err: 0, prov_errno: 0, _later: [0; _] };
        // SAFETY: in this format an entry is one pointer, and it writes at most `room.len()` of them.
        match unsafe { ((*(*queue).ops).read)(queue, room.as_mut_ptr().cast(), room.len()) } as i32
        {
            count @ 0.. => {
                let (done, first) =
                    (&mut room[..count as usize], self.uses.contexts.as_ptr().addr());
                done.iter_mut()
                    .for_each(|it| *it = it.wrapping_sub(first) / size_of::<fi_context2>());
                self.running = self.running.saturating_sub(done.len());
                Ok(done)
            }
            code if code == -FI_EAGAIN => Ok(&[]),
            // SAFETY: it writes only `failure`.
            code if code == -FI_EAVAIL
                && unsafe { ((*(*queue).ops).readerr)(queue, &mut failure, 0) } > 0 =>
            {
                self.running = self.running.saturating_sub(1);
                let (cause, own) =
                    (library.explain(failure.err.saturating_abs()), failure.prov_errno);
                Err(Error::connection_lost(format!("{cause} (the provider's error {own})")))
            }
            code => library.check("cannot read completions", code).map(|()| &[][..]),
        }
    }

    pub(crate) fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the queue owns the descriptor until it is closed.
        self.wait_fd.map(|fd| unsafe { BorrowedFd::borrow_raw(fd) })
    }

    pub(crate) fn arm(&mut self) -> WaitState {
        if self.wait_fd.is_none() {
            // An EFA device serves the peer by itself.
            return if self.uses.domain.info.is_efa() {
                WaitState::Armed
            } else {
                WaitState::MustBePolled
            };
        }
        let fabric = self.uses.domain.fabric.as_ptr();
        // SAFETY: the queue is of this fabric.
        match unsafe { ((*(*fabric).ops).trywait)(fabric, &mut self.uses.queue.fid(), 1) } {
            0 => WaitState::Armed,
            code if code == -FI_EAGAIN => WaitState::HasWork,
            _ => WaitState::MustBePolled,
        }
    }

    /// Slow. If it gives true, the provider touches no memory for this endpoint any more.
    pub(crate) fn close(self) -> bool {
        // SAFETY: it is neither used nor dropped afterwards.
        unsafe { ManuallyDrop::new(self).take_apart() }
    }

    /// False if closing could still crash.
    fn prepare_to_close(&mut self) -> bool {
        let Some(peer) = self.old_tcp_peer.as_ref().filter(|_| self.running > 0) else {
            return true;
        };
        old_tcp::shut_down_socket_to(peer);
        let deadline = Instant::now() + DRAIN_TIMEOUT;
        while self.running > 0 && Instant::now() < deadline {
            let _ = self.completions(&mut [0; 64]);
        }
        self.running == 0
    }

    /// An endpoint that the provider refuses to close keeps its parts for ever.
    ///
    /// # Safety
    ///
    /// This must be the last use of `self`.
    unsafe fn take_apart(&mut self) -> bool {
        if !self.prepare_to_close() {
            return false;
        }
        // SAFETY: the caller vouches that neither field is used again.
        unsafe {
            let is_closed = ManuallyDrop::take(&mut self.endpoint).close();
            if is_closed {
                ManuallyDrop::drop(&mut self.uses);
            }
            is_closed
        }
    }
}

impl Drop for FabricEndpoint {
    fn drop(&mut self) {
        // SAFETY: nothing follows a drop.
        unsafe { self.take_apart() };
    }
}
