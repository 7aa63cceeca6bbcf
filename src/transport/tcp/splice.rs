//! Gives a socket references to pages, in place of copies of their bytes.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::pipe::{self, PipeFlags, SpliceFlags};
use socket2::Socket;

use crate::memory::Scatter;

/// An unprivileged user's pipes get 64 MiB in all, and past that every new one is tiny.
const PIPE_BYTES: usize = 256 << 10;

/// The pages on their way from a scatter to a socket.
pub(in crate::transport) struct Pipe {
    outlet: OwnedFd,
    inlet: OwnedFd,
    held: usize,
}

impl Pipe {
    /// It must stay on this thread, which must be one of the engine's.
    pub(in crate::transport) fn new() -> io::Result<Self> {
        let (outlet, inlet) = pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        pipe::fcntl_setpipe_size(&inlet, PIPE_BYTES)?;
        block_sigpipe();
        Ok(Self { outlet, inlet, held: 0 })
    }

    pub(in crate::transport) fn is_empty(&self) -> bool {
        self.held == 0
    }

    /// Takes the next pages of the leased scatter. Whoever reads them later sees what they hold then.
    pub(in crate::transport) fn fill(&mut self, scatter: &mut Scatter) -> io::Result<()> {
        let spans = scatter.source();
        let count = spans.len().min(PIPE_BYTES / 4096);
        // SAFETY: on a pipe's inlet it only reads the spans. It counts its references to their pages,
        // so those outlive any mapping.
        let taken = unsafe {
            libc::vmsplice(self.inlet.as_raw_fd(), spans.as_ptr(), count, libc::SPLICE_F_NONBLOCK)
        };
        let taken = usize::try_from(taken).map_err(|_| io::Error::last_os_error())?;
        scatter.advance(taken);
        self.held += taken;
        Ok(())
    }

    /// Passes on what the socket has room for. With `more`, a short last segment waits for the next call.
    pub(super) fn empty_into(&mut self, socket: &Socket, more: bool) -> io::Result<usize> {
        let flags =
            SpliceFlags::NONBLOCK | if more { SpliceFlags::MORE } else { SpliceFlags::empty() };
        // A signal interrupts it even though it cannot block.
        let sent = rustix::io::retry_on_intr(|| {
            pipe::splice(&self.outlet, None, socket, None, self.held, flags)
        })?;
        self.held -= sent;
        Ok(sent)
    }

    /// Copies what it holds to the end of `out`.
    pub(in crate::transport) fn copy_out(mut self, out: &mut Vec<u8>) -> io::Result<()> {
        let start = out.len();
        out.resize(start + std::mem::take(&mut self.held), 0);
        io::Read::read_exact(&mut std::fs::File::from(self.outlet), &mut out[start..])
    }
}

/// `splice` has no `MSG_NOSIGNAL`. The signal goes to the calling thread alone, and stays pending there.
fn block_sigpipe() {
    // SAFETY: all zeros is a valid set, and the calls touch only it and this thread's mask.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&raw mut set);
        libc::sigaddset(&raw mut set, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const set, std::ptr::null_mut());
    }
}

/// The bytes in the socket's send queue, which the peer's kernel has not acknowledged.
pub(super) fn unacknowledged(socket: &Socket) -> io::Result<u64> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one integer.
    let code = unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    if code == 0 { Ok(bytes.max(0) as u64) } else { Err(io::Error::last_os_error()) }
}
