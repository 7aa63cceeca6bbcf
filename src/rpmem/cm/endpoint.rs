//! One accepted connection: a queue pair that takes commands and answers them, one at a time.

use std::io;
use std::os::fd::AsFd;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::time::Duration;

use super::{CmId, ESTABLISHED, wait};
use crate::error::{Error, Result};
use crate::id::EngineId;
use crate::memory::{Allocator, Memory};
use crate::rpmem::COMMAND_BYTES;
use crate::transport::rdma::verbs::ffi::{
    Completion, CompletionChannel, CompletionQueue, Depths, DeviceContext, MemoryRegion, check,
    failed, sys,
};

const RECEIVE: u64 = 0;
const SEND: u64 = 1;
const SEND_DEPTH: u32 = 8;

/// Memory that is registered with the device. Dropping it ends the device's access.
pub(crate) struct ExposedMemory {
    region: MemoryRegion,
    memory: Arc<Memory>,
}

impl ExposedMemory {
    /// Registers `memory` without relaxed ordering, since a command must not overtake the WRITE before
    /// it.
    fn new(context: &Arc<DeviceContext>, memory: Arc<Memory>, remote: u32) -> io::Result<Self> {
        let access = sys::IBV_ACCESS_LOCAL_WRITE | remote;
        // SAFETY: the memory outlives the registration, and is never behind a reference.
        let region =
            unsafe { context.register(memory.base(), memory.len() as usize, None, access) }?;
        Ok(Self { region, memory })
    }

    pub(crate) fn key(&self) -> u32 {
        self.region.remote_key
    }

    pub(crate) fn memory(&self) -> &Memory {
        &self.memory
    }
}

/// One client's connection. Dropping it destroys the queue pair before any of the fields.
pub(crate) struct CmEndpoint {
    queue: Arc<CompletionQueue>,
    completions: Arc<CompletionChannel>,
    /// The first half receives a command, and the second holds the response.
    mailbox: ExposedMemory,
    /// Each client has its own protection domain, so that its keys work on no other client's queue pair.
    context: Arc<DeviceContext>,
    id: Arc<CmId>,
    /// The number of sends that have not completed.
    sending: u32,
    is_established: bool,
}

fn lost(why: impl std::fmt::Display) -> Error {
    Error::connection_lost(format!("the connection broke: {why}"))
}

impl CmEndpoint {
    pub(super) fn accept(id: CmId) -> io::Result<Self> {
        let (cm, raw, id) = (Arc::clone(&id.channel.cm), id.handle.as_ptr(), Arc::new(id));
        // SAFETY: a request's id has a device, which stays open while the id lives.
        let context = unsafe {
            DeviceContext::adopt(Arc::clone(&id.channel.verbs), (*raw).verbs, id.clone())
        }?;
        let completions = CompletionChannel::new(&context)?;
        let queue =
            CompletionQueue::new(&context, SEND_DEPTH as usize + 1, Some(&completions), 0, 0)?;
        let mailbox = Memory::allocate(&Allocator::new(EngineId(0)), 2 * COMMAND_BYTES as u64);
        let mailbox =
            ExposedMemory::new(&context, Arc::new(mailbox.map_err(io::Error::other)?), 0)?;
        let depths = Depths { requests: SEND_DEPTH as usize, entries: 1, inline_bytes: 0 };
        let mut wanted = sys::ibv_qp_init_attr { sq_sig_all: 1, ..depths.attributes(&queue) };
        // SAFETY: the id, the domain and the queue are alive, and it writes only `wanted`.
        check(unsafe { (cm.rdma_create_qp)(raw, context.domain(), &raw mut wanted) })?;
        let endpoint =
            Self { queue, completions, mailbox, context, id, sending: 0, is_established: false };
        endpoint.post_receive()?;
        // SAFETY: the id is alive. Without parameters it takes the client's, as far as the device can.
        check(unsafe { (cm.rdma_accept)(raw, null()) }).map(|()| endpoint)
    }

    /// Lets the client read and write `memory`.
    pub(crate) fn expose(&self, memory: Arc<Memory>) -> Result<ExposedMemory> {
        let len = memory.len();
        let rights = sys::IBV_ACCESS_REMOTE_READ | sys::IBV_ACCESS_REMOTE_WRITE;
        ExposedMemory::new(&self.context, memory, rights)
            .map_err(|error| failed(format_args!("cannot register {len} bytes"), &error))
    }

    fn pair(&self) -> *mut sys::ibv_qp {
        // SAFETY: the id lives.
        unsafe { (*self.id.handle.as_ptr()).pair }
    }

    fn half_of_mailbox(&self, half: u64) -> sys::ibv_sge {
        let addr = self.mailbox.memory.base() as u64 + half * COMMAND_BYTES as u64;
        sys::ibv_sge { addr, length: COMMAND_BYTES as u32, lkey: self.mailbox.region.local_key }
    }

    fn post_receive(&self) -> io::Result<()> {
        let (mut place, mut bad) = (self.half_of_mailbox(RECEIVE), null_mut());
        let mut request = sys::ibv_recv_wr {
            wr_id: RECEIVE,
            next: null_mut(),
            sg_list: &raw mut place,
            num_sge: 1,
        };
        let post = self.context.operations().post_recv.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the mailbox outlives the queue pair, and the request is only read.
        check(unsafe { post(self.pair(), &raw mut request, &raw mut bad) })
    }

    /// Sends the response. Without one it sends an empty WRITE, which completes only if the client's
    /// device is still there.
    fn post_send(&mut self, has_response: bool) -> Result<()> {
        let (mut place, mut bad) = (self.half_of_mailbox(SEND), null_mut());
        let opcode = if has_response { sys::IBV_WR_SEND } else { sys::IBV_WR_RDMA_WRITE };
        let mut request = sys::ibv_send_wr {
            wr_id: SEND,
            sg_list: &raw mut place,
            num_sge: has_response.into(),
            opcode,
            ..Default::default()
        };
        let post =
            self.context.operations().post_send.ok_or_else(|| lost("the device cannot send"))?;
        self.sending += 1;
        // SAFETY: as in `post_receive`.
        check(unsafe { post(self.pair(), &raw mut request, &raw mut bad) }).map_err(lost)
    }

    /// Answers the last command, and makes room for the next.
    pub(crate) fn send(&mut self, response: &[u8; COMMAND_BYTES]) -> Result<()> {
        self.mailbox.memory.copy_in(COMMAND_BYTES as u64, response)?;
        self.post_receive().map_err(lost)?;
        self.post_send(true)
    }

    fn next_completion(&self) -> Result<Option<sys::ibv_wc>> {
        // Arm first, so that any completion that this poll misses makes the channel readable.
        self.queue.arm().map_err(lost)?;
        Ok(self
            .queue
            .poll(&mut [Completion::default()])
            .map_err(lost)?
            .first()
            .map(|completion| completion.0))
    }

    /// The next command. `None` once the client has disconnected, or `stop` is readable or has closed. A
    /// client that is silent for `timeout` is probed with an empty WRITE.
    pub(crate) fn receive(
        &mut self,
        stop: impl AsFd,
        timeout: Duration,
    ) -> Result<Option<[u8; COMMAND_BYTES]>> {
        let mut command = None;
        loop {
            while let Some(completion) = self.next_completion()? {
                match (completion.status, completion.wr_id) {
                    (sys::IBV_WC_WR_FLUSH_ERR, _) => return Ok(None),
                    (sys::IBV_WC_SUCCESS, SEND) => self.sending -= 1,
                    (sys::IBV_WC_SUCCESS, _) if completion.byte_len as usize == COMMAND_BYTES => {
                        self.mailbox.memory.copy_out(0, command.insert([0; COMMAND_BYTES]))?
                    }
                    (sys::IBV_WC_SUCCESS | sys::IBV_WC_LOC_LEN_ERR, _) => {
                        return Err(Error::protocol("a command that is not 48 bytes"));
                    }
                    (status, _) => {
                        return Err(lost(format_args!("a request ended with status {status}")));
                    }
                }
            }
            // The last response must have been sent before its half of the mailbox is used again.
            let is_ready = command.is_some() && self.sending == 0;
            let channel = &self.id.channel;

            match wait(
                [stop.as_fd(), channel.fd(), self.completions.fd()],
                Some(if is_ready { Duration::ZERO } else { timeout }),
            ) {
                [true, ..] => return Ok(None),
                [_, true, _] => match channel.next_event() {
                    Ok((ESTABLISHED, _)) => self.is_established = true,
                    _ => return Ok(None),
                },
                _ if is_ready => return Ok(command),
                [_, _, true] => _ = self.completions.next_event().map_err(lost)?,
                _ if self.sending > 0 || !self.is_established => {
                    return Err(lost(format_args!("the client has not answered for {timeout:?}")));
                }
                _ => self.post_send(false)?,
            }
        }
    }
}

impl Drop for CmEndpoint {
    fn drop(&mut self) {
        let CmId { handle, channel } = &*self.id;
        // SAFETY: the id lives, and has the queue pair that `accept` made.
        unsafe {
            (channel.cm.rdma_disconnect)(handle.as_ptr());
            (channel.cm.rdma_destroy_qp)(handle.as_ptr());
        }
    }
}
