//! The work requests of one post, in storage that is made once for each queue pair.

use std::ptr::null_mut;

use super::sys;
use crate::transport::rdma::keys::Span;

pub(crate) struct Chain {
    requests: Box<[sys::ibv_send_wr]>,
    /// The scatter-gather entries of all requests, in the order of the requests.
    entries: Box<[sys::ibv_sge]>,
    len: usize,
    entries_used: usize,
    /// The last request, while another block could join it.
    open: Option<OpenRequest>,
    depths: Depths,
}

#[derive(Clone, Copy)]
struct OpenRequest {
    remote_end: u64,
    remote_key: u64,
    bytes: u64,
}

// SAFETY: its pointers are into its own storage, and only `seal` makes them.
unsafe impl Send for Chain {}

impl Chain {
    /// An empty chain with room for `depths.requests` requests.
    pub(crate) fn new(depths: Depths) -> Self {
        Self {
            requests: vec![sys::ibv_send_wr::default(); depths.requests].into(),
            entries: vec![sys::ibv_sge::default(); depths.requests * depths.entries].into(),
            len: 0,
            entries_used: 0,
            open: None,
            depths,
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Keeps the next block out of the last request.
    pub(crate) fn end_request(&mut self) {
        self.open = None;
    }

    /// The last remote byte of the last request, unless `end_request` has been called since.
    pub(crate) fn last_remote_byte(&self) -> Option<Span> {
        self.open
            .map(|open| Span { address: open.remote_end.wrapping_sub(1), key: open.remote_key })
    }

    /// Joins a block to the last request, if the block follows that request's bytes at the peer and the
    /// request then has at most `most` bytes. False if it needs a request of its own.
    #[inline]
    pub(crate) fn join(&mut self, local: Span, remote: Span, len: u32, most: u64) -> bool {
        let Some(open) = self.open.as_mut().filter(|open| {
            (open.remote_end, open.remote_key) == (remote.address, remote.key)
                && open.bytes + u64::from(len) <= most
        }) else {
            return false;
        };
        let request = &mut self.requests[self.len - 1];
        let last = &mut self.entries[self.entries_used - 1];
        if (last.addr + u64::from(last.length), last.lkey) == (local.address, local.key as u32) {
            last.length += len;
        } else if (request.num_sge as usize) < self.depths.entries {
            request.num_sge += 1;
            self.entries[self.entries_used] =
                sys::ibv_sge { addr: local.address, length: len, lkey: local.key as u32 };
            self.entries_used += 1;
        } else {
            return false;
        }
        (open.remote_end, open.bytes) =
            (remote.address.wrapping_add(len.into()), open.bytes + u64::from(len));
        if open.bytes > self.depths.inline_bytes as u64 {
            request.send_flags = 0;
        }
        true
    }

    /// Starts a request. There must be room for it.
    #[inline]
    pub(crate) fn push(&mut self, writes: bool, local: Span, remote: Span, len: u32) {
        let request = &mut self.requests[self.len];
        request.opcode = if writes { sys::IBV_WR_RDMA_WRITE } else { sys::IBV_WR_RDMA_READ };
        let inline = writes && len as usize <= self.depths.inline_bytes;
        (request.num_sge, request.send_flags) = (1, if inline { sys::IBV_SEND_INLINE } else { 0 });
        request.wr.rdma.remote_addr = remote.address;
        request.wr.rdma.rkey = remote.key as u32;
        self.entries[self.entries_used] =
            sys::ibv_sge { addr: local.address, length: len, lkey: local.key as u32 };
        (self.len, self.entries_used) = (self.len + 1, self.entries_used + 1);
        let remote_end = remote.address.wrapping_add(len.into());
        self.open = Some(OpenRequest { remote_end, remote_key: remote.key, bytes: len.into() });
    }

    /// Keeps the last request from being sent inline. The processor copies an inline request's bytes,
    /// which it must not do if they are on a GPU or may fault.
    pub(crate) fn forbid_inline(&mut self) {
        self.requests[self.len - 1].send_flags = 0;
    }

    /// Links the requests and gives the first, valid until the next `push`. The chain is then empty.
    pub(super) fn seal(&mut self, id: u64) -> Option<*mut sys::ibv_send_wr> {
        let len = std::mem::take(&mut self.len);
        (self.entries_used, self.open) = (0, None);
        let (first, mut entry) = (self.requests.as_mut_ptr(), self.entries.as_mut_ptr());
        for index in 0..len {
            // SAFETY: `push` has indexed this far, and no other reference to the request is live.
            let request = unsafe { &mut *first.add(index) };
            // A request that fails is reported even if it is not signalled, so each has the id.
            (request.wr_id, request.sg_list, request.next) =
                (id, entry, first.wrapping_add(index + 1));
            entry = entry.wrapping_add(request.num_sge as usize);
            if index + 1 == len {
                (request.next, request.send_flags) =
                    (null_mut(), request.send_flags | sys::IBV_SEND_SIGNALED);
            }
        }
        (len > 0).then_some(first)
    }
}

/// The capacities of a send queue: its requests, and each request's entries and inline bytes.
#[derive(Clone, Copy)]
pub(crate) struct Depths {
    pub(crate) requests: usize,
    pub(crate) entries: usize,
    pub(crate) inline_bytes: usize,
}
