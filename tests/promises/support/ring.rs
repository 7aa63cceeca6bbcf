//! The lanes of the local transport, from `docs/protocol.md`, sharing no code with the engine.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use memmap2::MmapRaw;
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::net::*;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, DuplexStream, Interest};
use tokio::net::UnixStream;
use tokio::sync::watch;

pub const CAPACITY: u64 = 1 << 20;
const SIDE: u64 = 4096;
pub const FILE_BYTES: u64 = 2 * (SIDE + CAPACITY);
pub const WRITTEN: u64 = 0;
pub const TAKEN: u64 = 128;
pub const ADDRESS: u64 = 256;
pub const METHODS: u64 = 264;
pub const OFFERS: u64 = 512;

pub fn local_socket_path(name: &[u8]) -> String {
    format!("\0towline-{:032x}", u128::from_be_bytes(name.try_into().unwrap()))
}

pub fn memory_file(len: u64, seals: SealFlags) -> File {
    let file = File::from(
        rustix::fs::memfd_create("mock", MemfdFlags::ALLOW_SEALING | MemfdFlags::CLOEXEC).unwrap(),
    );
    file.set_len(len).unwrap();
    rustix::fs::fcntl_add_seals(&file, seals).unwrap();
    file
}

/// A socket's first message, with the preamble and its length.
pub async fn read_message(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; 12];
    stream.read_exact(&mut bytes).await?;
    let start = bytes.len();
    bytes.resize(start + u32::from_le_bytes(*bytes.last_chunk().unwrap()) as usize, 0);
    stream.read_exact(&mut bytes[start..]).await.map(|_| bytes)
}

pub fn send_file(stream: &UnixStream, file: &File) -> io::Result<()> {
    let (mut space, files) = ([MaybeUninit::uninit(); 64], [file.as_fd()]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    Ok(sendmsg(stream, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL).map(drop)?)
}

pub async fn receive_file(stream: &UnixStream) -> io::Result<File> {
    let receive = || {
        let mut space = [MaybeUninit::uninit(); 64];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(stream, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        match control.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(mut files)) => Ok(files.next().unwrap().into()),
            _ => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    };
    stream.async_io(Interest::READABLE, receive).await
}

pub struct Ring {
    map: MmapRaw,
    /// 0 for the dialler, and 1 for the listener.
    side: u64,
    socket: UnixStream,
    hung_up: watch::Sender<bool>,
}

impl Ring {
    /// Also gives its bytes as a stream. Both end when either is closed.
    pub fn start(socket: UnixStream, file: &File, side: u64) -> (Arc<Self>, DuplexStream) {
        let map = MmapRaw::map_raw(file).unwrap();
        let ring = Arc::new(Self { map, side, socket, hung_up: watch::Sender::new(false) });
        let ((outer, inner), own) = (tokio::io::duplex(64 << 10), Arc::clone(&ring));
        tokio::spawn(async move {
            let (from, to) = tokio::io::split(inner);
            tokio::join!(own.listen(), own.give(from), own.take(to));
        });
        (ring, outer)
    }

    fn word(&self, side: u64, offset: u64) -> &AtomicU64 {
        // SAFETY: it is an aligned word of the mapping, which everybody uses as an atomic.
        unsafe {
            AtomicU64::from_ptr(self.map.as_mut_ptr().add((side * SIDE + offset) as usize).cast())
        }
    }

    pub fn ours(&self, offset: u64) -> &AtomicU64 {
        self.word(self.side, offset)
    }

    pub fn theirs(&self, offset: u64) -> &AtomicU64 {
        self.word(1 - self.side, offset)
    }

    pub fn wake_peer(&self) {
        let _ = send(&self.socket, &[0], SendFlags::NOSIGNAL);
    }

    pub fn hang_up(&self) {
        let _ = shutdown(&self.socket, Shutdown::Both);
    }

    fn place(&self, side: u64, position: u64, most: u64) -> (*mut u8, usize) {
        let at = position % CAPACITY;
        (
            self.map.as_mut_ptr().wrapping_add((2 * SIDE + side * CAPACITY + at) as usize),
            most.min(CAPACITY - at) as usize,
        )
    }

    async fn listen(&self) {
        while self
            .socket
            .async_io(Interest::READABLE, || {
                Ok(recv(&self.socket, &mut [0; 64], RecvFlags::empty())?.0)
            })
            .await
            .unwrap_or(0)
            > 0
        {
            self.hung_up.send_replace(false);
        }
        self.hung_up.send_replace(true);
    }

    /// Waits until the peer's mark is not `stuck`. `None` once it has hung up.
    async fn moved(&self, mark: u64, stuck: u64) -> Option<u64> {
        let mut news = self.hung_up.subscribe();
        loop {
            let hung_up = *news.borrow_and_update();
            self.theirs(mark + 8).swap(1, SeqCst);
            match self.theirs(mark).load(SeqCst) {
                position if position != stuck => return Some(position),
                _ if hung_up => return None,
                _ => news.changed().await.unwrap(),
            }
        }
    }

    fn advance(&self, mark: u64, position: u64) {
        self.ours(mark).store(position, SeqCst);
        if self.ours(mark + 8).swap(0, SeqCst) != 0 {
            self.wake_peer();
        }
    }

    async fn give(&self, mut from: impl AsyncReadExt + Unpin) {
        let (mut written, mut chunk) = (0u64, vec![0; 64 << 10]);
        while let Some(taken) = self.moved(TAKEN, written.wrapping_sub(CAPACITY)).await {
            let room = self
                .place(self.side, written, CAPACITY.saturating_sub(written.wrapping_sub(taken)))
                .1
                .min(chunk.len());
            let Ok(len @ 1..) = from.read(&mut chunk[..room]).await else { break };
            // SAFETY: that much of the ring is free.
            unsafe { self.place(self.side, written, 0).0.copy_from(chunk.as_ptr(), len) };
            written += len as u64;
            self.advance(WRITTEN, written);
        }
        self.hang_up();
    }

    async fn take(&self, mut to: impl AsyncWriteExt + Unpin) {
        let mut taken = 0;
        while let Some(written) = self.moved(WRITTEN, taken).await {
            let chunk = {
                let (start, len) = self.place(1 - self.side, taken, written.wrapping_sub(taken));
                // SAFETY: the peer leaves these bytes alone until our mark passes them.
                unsafe { std::slice::from_raw_parts(start, len) }.to_vec()
            };
            taken += chunk.len() as u64;
            self.advance(TAKEN, taken);
            if to.write_all(&chunk).await.is_err() {
                break;
            }
        }
        let _ = to.shutdown().await;
    }
}
