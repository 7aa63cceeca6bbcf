//! One accepted connection: a queue pair that takes commands and answers them, one at a time.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{null, null_mut};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::super::{Handle, Library, check, destroyed, sys};
use super::{ESTABLISHED, Id, wait};
use crate::error::{Error, ErrorKind, Result};
use crate::id::EngineId;
use crate::memory::{Grants, Memory};
use crate::rpmem::COMMAND_BYTES;
use crate::transport::verbs::failed;

const RECEIVE: u64 = 0;
const SEND: u64 = 1;
const SEND_DEPTH: u32 = 8;

type Destroy<T> = unsafe fn(&sys::Functions, *mut T) -> libc::c_int;

/// An object of libibverbs. Its owner drops it after what was made from it.
struct Owned<T> {
    handle: Handle<T>,
    destroy: Destroy<T>,
    verbs: Arc<Library>,
}

impl<T> Owned<T> {
    fn new(verbs: &Arc<Library>, made: *mut T, destroy: Destroy<T>) -> io::Result<Self> {
        Ok(Self { handle: Handle::new(made)?, destroy, verbs: Arc::clone(verbs) })
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: `destroy` undoes the call that made it, and nothing is left that uses it.
        destroyed("object", unsafe { (self.destroy)(&self.verbs, self.handle.as_ptr()) });
    }
}

/// The client's own protection domain, so that no other client's queue pair takes its keys. The id
/// keeps the device open.
struct Domain {
    handle: Owned<sys::ibv_pd>,
    id: Id,
}

/// Registered memory. Dropping it is a fence.
pub(crate) struct Exposed {
    region: Owned<sys::ibv_mr>,
    memory: Arc<Memory>,
    _domain: Rc<Domain>,
}

impl Exposed {
    /// Ordering is not relaxed, since a command must not pass the WRITE before it.
    fn new(domain: &Rc<Domain>, memory: Arc<Memory>, remote: u32) -> io::Result<Self> {
        let (verbs, rights) = (&domain.handle.verbs, sys::IBV_ACCESS_LOCAL_WRITE | remote);
        // SAFETY: the memory outlives the registration, and is never behind a reference.
        let made = unsafe {
            verbs.ibv_reg_mr(
                domain.handle.handle.as_ptr(),
                memory.base().cast(),
                memory.len() as usize,
                rights as _,
            )
        };
        Ok(Self {
            region: Owned::new(verbs, made, sys::Functions::ibv_dereg_mr)?,
            memory,
            _domain: Rc::clone(domain),
        })
    }

    fn keys(&self) -> sys::ibv_mr {
        // SAFETY: the registration lives.
        unsafe { *self.region.handle.as_ptr() }
    }

    pub(crate) fn key(&self) -> u32 {
        self.keys().rkey
    }

    pub(crate) fn memory(&self) -> &Memory {
        &self.memory
    }
}

/// Its fields are dropped in this order, after the queue pair.
pub(crate) struct Endpoint {
    queue: Owned<sys::ibv_cq>,
    bell: Owned<sys::ibv_comp_channel>,
    /// A command, and then a response.
    mailbox: Exposed,
    domain: Rc<Domain>,
    /// Sends that have not completed.
    sending: u32,
    is_established: bool,
}

fn lost(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::ConnectionLost, format!("the connection broke: {why}"))
}

impl Endpoint {
    pub(super) fn accept(id: Id) -> io::Result<Self> {
        let (cm, raw) = (Arc::clone(&id.channel.cm), id.handle.as_ptr());
        let (verbs, depth) = (&cm.verbs, SEND_DEPTH as i32 + 1);
        let mailbox = Memory::allocate(&Grants::new(EngineId(0)), 2 * COMMAND_BYTES as u64)
            .map_err(io::Error::other)?;
        // SAFETY: a request's id has an open device. Each call is given what the earlier ones made.
        unsafe {
            let context = (*raw).verbs;
            let handle =
                Owned::new(verbs, verbs.ibv_alloc_pd(context), sys::Functions::ibv_dealloc_pd)?;
            let domain = Rc::new(Domain { handle, id });
            let bell = Owned::new(
                verbs,
                verbs.ibv_create_comp_channel(context),
                sys::Functions::ibv_destroy_comp_channel,
            )?;
            let queue = verbs.ibv_create_cq(context, depth, null_mut(), bell.handle.as_ptr(), 0);
            let queue = Owned::new(verbs, queue, sys::Functions::ibv_destroy_cq)?;
            let mailbox = Exposed::new(&domain, Arc::new(mailbox), 0)?;
            let mut wanted = sys::ibv_qp_init_attr {
                send_cq: queue.handle.as_ptr(),
                recv_cq: queue.handle.as_ptr(),
                qp_type: sys::IBV_QPT_RC,
                sq_sig_all: 1,
                cap: sys::ibv_qp_cap {
                    max_send_wr: SEND_DEPTH,
                    max_recv_wr: 1,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data: 0,
                },
                ..Default::default()
            };
            check((cm.rdma_create_qp)(raw, domain.handle.handle.as_ptr(), &raw mut wanted))?;
            let endpoint = Self { queue, bell, mailbox, domain, sending: 0, is_established: false };
            endpoint.post_receive()?;
            // Without terms of our own it takes the client's, as far as the device can.
            check((cm.rdma_accept)(raw, null())).map(|()| endpoint)
        }
    }

    /// Lets the client read and write `memory`.
    pub(crate) fn expose(&self, memory: Arc<Memory>) -> Result<Exposed> {
        let (len, rights) =
            (memory.len(), sys::IBV_ACCESS_REMOTE_READ | sys::IBV_ACCESS_REMOTE_WRITE);
        Exposed::new(&self.domain, memory, rights)
            .map_err(|error| failed(format_args!("cannot register {len} bytes"), &error))
    }

    fn pair(&self) -> *mut sys::ibv_qp {
        // SAFETY: the id lives.
        unsafe { (*self.domain.id.handle.as_ptr()).pair }
    }

    fn operations(&self) -> &sys::ibv_context_ops {
        // SAFETY: the device is open, and its table never changes.
        unsafe { &(*(*self.domain.id.handle.as_ptr()).verbs).ops }
    }

    fn half_of_mailbox(&self, half: u64) -> sys::ibv_sge {
        let addr = self.mailbox.memory.base() as u64 + half * COMMAND_BYTES as u64;
        sys::ibv_sge { addr, length: COMMAND_BYTES as u32, lkey: self.mailbox.keys().lkey }
    }

    fn post_receive(&self) -> io::Result<()> {
        let (mut place, mut bad) = (self.half_of_mailbox(RECEIVE), null_mut());
        let mut request = sys::ibv_recv_wr {
            wr_id: RECEIVE,
            next: null_mut(),
            sg_list: &raw mut place,
            num_sge: 1,
        };
        let post = self.operations().post_recv.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the mailbox outlives the queue pair, and the request is only read.
        check(unsafe { post(self.pair(), &raw mut request, &raw mut bad) })
    }

    /// Sends the response, or without one an empty WRITE, which only a live client's device answers.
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
        let post = self.operations().post_send.ok_or_else(|| lost("the device cannot send"))?;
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
        let (Some(arm), Some(poll)) = (self.operations().req_notify_cq, self.operations().poll_cq)
        else {
            return Err(lost("the device cannot be polled"));
        };
        let (queue, mut completion) = (self.queue.handle.as_ptr(), sys::ibv_wc::default());
        // SAFETY: the queue lives, and one completion is asked for. It is armed first, so that
        // whatever this poll misses rings the bell.
        match unsafe { check(arm(queue, 0)).map(|()| poll(queue, 1, &raw mut completion)) }
            .map_err(lost)?
        {
            0 => Ok(None),
            1 => Ok(Some(completion)),
            _ => Err(lost("polling failed")),
        }
    }

    /// The next command. `None` once the client has disconnected, or `stop` is readable or has closed.
    /// A client that is silent for `patience` is looked for.
    pub(crate) fn receive(
        &mut self,
        stop: impl AsFd,
        patience: Duration,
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
            // The last response must have left before its place is used again.
            let is_ready = command.is_some() && self.sending == 0;
            let channel = &self.domain.id.channel;
            // SAFETY: the bell owns the descriptor until it is destroyed.
            let bell = unsafe { BorrowedFd::borrow_raw((*self.bell.handle.as_ptr()).fd) };
            match wait(
                [stop.as_fd(), channel.fd(), bell],
                Some(if is_ready { Duration::ZERO } else { patience }),
            ) {
                [true, ..] => return Ok(None),
                [_, true, _] => match channel.next_event() {
                    Ok((ESTABLISHED, _)) => self.is_established = true,
                    _ => return Ok(None),
                },
                _ if is_ready => return Ok(command),
                [_, _, true] => self.silence_bell()?,
                _ if self.sending > 0 || !self.is_established => {
                    return Err(lost(format_args!("the client has not answered for {patience:?}")));
                }
                _ => self.post_send(false)?,
            }
        }
    }

    fn silence_bell(&self) -> Result<()> {
        let (verbs, mut queue, mut tag) = (&self.bell.verbs, null_mut(), null_mut());
        // SAFETY: the bell is readable, so the first call does not wait. It writes only the two pointers.
        unsafe {
            check(verbs.ibv_get_cq_event(self.bell.handle.as_ptr(), &raw mut queue, &raw mut tag))
                .map_err(lost)?;
            verbs.ibv_ack_cq_events(queue, 1);
        }
        Ok(())
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let Id { handle, channel } = &self.domain.id;
        // SAFETY: the id lives, and has the queue pair that `accept` made.
        unsafe {
            (channel.cm.rdma_disconnect)(handle.as_ptr());
            (channel.cm.rdma_destroy_qp)(handle.as_ptr());
        }
    }
}
