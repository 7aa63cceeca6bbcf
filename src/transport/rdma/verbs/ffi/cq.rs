//! Completion queues, and the channel that wakes their poller.

use std::ffi::CStr;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;

use super::{DeviceContext, RawObject, check, destroyed, sys};

pub(crate) struct CompletionChannel {
    handle: RawObject<sys::ibv_comp_channel>,
    context: Arc<DeviceContext>,
}

impl CompletionChannel {
    pub(crate) fn new(context: &Arc<DeviceContext>) -> io::Result<Arc<Self>> {
        // SAFETY: the context is open.
        let handle = RawObject::new(unsafe {
            (context.library().ibv_create_comp_channel)(context.as_ptr())
        })?;
        Ok(Arc::new(Self { handle, context: Arc::clone(context) }))
    }

    /// The descriptor that is readable when `next_event` has an event.
    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel owns the descriptor until it is destroyed.
        unsafe { BorrowedFd::borrow_raw((*self.handle.as_ptr()).fd) }
    }

    /// Gives the tag of a queue that has raised an event, and so is no longer armed. Once the descriptor
    /// is watched, it never waits.
    pub(crate) fn next_event(&self) -> io::Result<usize> {
        let (library, mut queue, mut tag) = (self.context.library(), null_mut(), null_mut());
        // SAFETY: the first call writes only the two pointers. Destroying a queue waits for its
        // events to be acknowledged, so `queue` lives until the second.
        unsafe {
            check((library.ibv_get_cq_event)(self.handle.as_ptr(), &raw mut queue, &raw mut tag))?;
            (library.ibv_ack_cq_events)(queue, 1);
        }
        Ok(tag.addr())
    }
}

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        // SAFETY: its queues kept it alive, and are gone.
        let code =
            unsafe { (self.context.library().ibv_destroy_comp_channel)(self.handle.as_ptr()) };
        destroyed("completion channel", code);
    }
}

#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub(crate) struct Completion(pub(crate) sys::ibv_wc);

impl Completion {
    pub(crate) fn id(&self) -> u64 {
        self.0.wr_id
    }

    pub(crate) fn succeeded(&self) -> bool {
        self.0.status == sys::IBV_WC_SUCCESS
    }
}

pub(crate) struct CompletionQueue {
    handle: RawObject<sys::ibv_cq>,
    _channel: Option<Arc<CompletionChannel>>,
    context: Arc<DeviceContext>,
}

impl CompletionQueue {
    /// Makes a queue for `depth` completions, whose events go to `channel` with `tag`. `spread` picks one
    /// of the device's interrupts.
    pub(crate) fn new(
        context: &Arc<DeviceContext>,
        depth: usize,
        channel: Option<&Arc<CompletionChannel>>,
        tag: usize,
        spread: usize,
    ) -> io::Result<Arc<Self>> {
        let raw_channel = channel.map_or(null_mut(), |channel| channel.handle.as_ptr());
        let tag = std::ptr::without_provenance_mut(tag);
        let vector = spread % context.completion_vectors();
        // SAFETY: the context and the channel are alive, and the tag is only handed back.
        let handle = RawObject::new(unsafe {
            (context.library().ibv_create_cq)(
                context.as_ptr(),
                depth as _,
                tag,
                raw_channel,
                vector as _,
            )
        })?;
        Ok(Arc::new(Self { handle, _channel: channel.cloned(), context: Arc::clone(context) }))
    }

    pub(super) fn as_ptr(&self) -> *mut sys::ibv_cq {
        self.handle.as_ptr()
    }

    pub(super) fn context(&self) -> &DeviceContext {
        &self.context
    }

    /// Takes the completions that are ready, as many as fit in `room`.
    pub(crate) fn poll<'a>(&self, room: &'a mut [Completion]) -> io::Result<&'a [Completion]> {
        let poll = self.context.operations().poll_cq.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: it writes at most `room.len()` completions, and `Completion` is transparent.
        let count = unsafe { poll(self.as_ptr(), room.len() as _, room.as_mut_ptr().cast()) };
        let count = usize::try_from(count).map_err(|_| io::Error::other("polling failed"))?;
        Ok(&room[..count])
    }

    /// Makes the next completion raise an event on the channel. Those already in the queue raise none.
    pub(crate) fn arm(&self) -> io::Result<()> {
        let arm = self.context.operations().req_notify_cq.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the queue is alive.
        check(unsafe { arm(self.as_ptr(), 0) })
    }

    pub(crate) fn explain(&self, completion: &Completion) -> String {
        // SAFETY: it gives a static string for every number.
        let status = unsafe {
            CStr::from_ptr((self.context.library().ibv_wc_status_str)(completion.0.status))
        };
        format!("{} (vendor code {:#x})", status.to_string_lossy(), completion.0.vendor_err)
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs kept it alive, and are gone.
        destroyed("completion queue", unsafe {
            (self.context.library().ibv_destroy_cq)(self.as_ptr())
        });
    }
}
