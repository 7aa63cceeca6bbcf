//! A ring as a lane's byte stream.
//!
//! The lane's Unix socket carries no frames. It is a doorbell: a byte on it wakes the other end, and its
//! closing shows that the peer has gone.

use std::cell::Cell;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use rustix::net::{RecvFlags, SendFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::imports::Imports;
use super::offers::Offers;
use super::puller::Puller;
use super::ring::{CAPACITY, Ring};
use crate::error::{Error, Result};
use crate::limits;
use crate::memory::Scatter;
use crate::net::socket;
use crate::runtime::Driver;
use crate::transport::stream::buffer::Buffer;
use crate::transport::stream::byte_stream::{
    AttachedStream, ByteStream, Direction, Moved, ZeroCopy,
};
use crate::transport::stream::copier::{Copier, PayloadOutcome};
use crate::wire::{ExtentTable, FrameKind, Header};

/// The most that one call moves, so that the peer starts on a part while we copy the next. A quarter
/// of the ring was about a tenth slower, since two ends that share a core then take turns more often.
const STRIDE: usize = CAPACITY / 2;

/// An answer can be ready before the peer's caller has begun to poll for it. Waking the peer's lane then
/// takes a core from one of us, and made a ping a third slower. So a peer that polls gets this long.
const POLL_GRACE: Duration = Duration::from_micros(3);

pub(super) struct ShmStream {
    pub(super) ring: Arc<Ring>,
    pub(super) doorbell: Arc<OwnedFd>,
    pub(super) imports: Arc<Imports>,
    /// Whether our last write needed no wake-up. It is only a hint.
    pub(super) peer_polls: AtomicBool,
}

fn impossible() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "an impossible position in the shared ring")
}

impl ShmStream {
    fn wake_peer_if(&self, is_waiting: bool) {
        if is_waiting {
            // A full socket will wake it anyway, and a closed one shows in `listen`.
            let _ = rustix::net::send(&self.doorbell, &[0], SendFlags::NOSIGNAL);
        }
    }
}

impl ByteStream for ShmStream {
    fn try_send(&self, buffer: &mut Buffer, scatter: &mut Scatter) -> io::Result<Moved> {
        // A device may have been opened since the ring was made.
        self.ring.set_importer_id(self.imports.devices.importer_id.get());
        let room = self.ring.writable_up_to(STRIDE).ok_or_else(impossible)?;
        let (bytes, is_waiting) = self.ring.write(room, |window| {
            let len = window.put(buffer.filled());
            buffer.consume(len);
            window.put_scatter(scatter);
        });
        let is_polling =
            || self.peer_polls.load(Ordering::Relaxed) && self.ring.is_read_within(POLL_GRACE);
        let must_wake = is_waiting && !is_polling();
        self.peer_polls.store(!must_wake, Ordering::Relaxed);
        self.wake_peer_if(must_wake);
        Ok(Moved { bytes, drained: room == 0 })
    }

    fn try_recv(
        &self,
        scatter: &mut Scatter,
        buffer: &mut Buffer,
        room: usize,
    ) -> io::Result<Moved> {
        let there = self.ring.readable().ok_or_else(impossible)?;
        let (bytes, is_waiting) = self.ring.read(there.min(STRIDE), |window| {
            window.take_scatter(scatter);
            window.take(&mut buffer.bytes, room);
        });
        self.wake_peer_if(is_waiting);
        Ok(Moved { bytes, drained: !self.is_readable() })
    }

    /// An impossible position counts as readable, so that the receive finds it.
    fn is_readable(&self) -> bool {
        self.ring.readable() != Some(0)
    }

    fn set_wakeups(&self, on: bool) {
        if on { self.ring.incoming().unmute() } else { self.ring.incoming().mute() }
    }

    fn least_direct_block(&self) -> usize {
        0
    }

    fn is_within_process(&self) -> bool {
        self.ring.is_within_process()
    }

    fn shutdown(&self) {
        let _ = rustix::net::shutdown(&self.doorbell, rustix::net::Shutdown::Both);
    }

    fn attach(self: Arc<Self>, driver: &Rc<Driver>) -> io::Result<Box<dyn AttachedStream>> {
        Ok(Box::new(AttachedRing {
            doorbell: socket::watch(Arc::clone(&self.doorbell), Interest::READABLE)?,
            driver: Rc::clone(driver),
            rung: Notify::new(),
            hung_up: Cell::new(false),
            offers: Offers::new(&self.ring, &self.imports.fallbacks),
            puller: Puller::new(&self.ring, &self.imports),
            stream: self,
        }))
    }
}

struct AttachedRing {
    stream: Arc<ShmStream>,
    driver: Rc<Driver>,
    doorbell: AsyncFd<Arc<OwnedFd>>,
    rung: Notify,
    hung_up: Cell<bool>,
    offers: Offers,
    puller: Puller,
}

impl AttachedRing {
    /// Runs until the socket closes, at either end.
    async fn listen(&self) {
        let mut bytes = [0; 64];
        while let Ok(mut ready) = self.doorbell.readable().await {
            match rustix::net::recv(self.doorbell.get_ref(), &mut bytes, RecvFlags::empty()) {
                Ok((0, _)) => break,
                // An honest peer rings twice at most before we look.
                Ok((len, _)) if len == bytes.len() => self.driver.submit_and_yield().await,
                Ok(_) if ready.ready().is_read_closed() => {}
                Ok(_) | Err(rustix::io::Errno::AGAIN) => ready.clear_ready(),
                Err(_) => break,
            }
            self.rung.notify_waiters();
        }
        self.hung_up.set(true);
        self.rung.notify_waiters();
    }

    /// If it is false, the doorbell will tell when to ask again.
    fn is_ready_or_asks(&self, direction: Direction) -> bool {
        let ring = &self.stream.ring;
        match direction {
            Direction::In => {
                self.stream.is_readable() || (ring.incoming().ask() && self.stream.is_readable())
            }
            Direction::Out => {
                ring.ask_for_room();
                ring.writable() != Some(0)
            }
        }
    }
}

#[async_trait(?Send)]
impl AttachedStream for AttachedRing {
    async fn ready(&self, direction: Direction) -> io::Result<()> {
        loop {
            let rung = self.rung.notified();
            if self.is_ready_or_asks(direction) {
                return Ok(());
            } else if self.hung_up.get() {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "closed by the peer"));
            }
            rung.await;
        }
    }

    async fn recv(&self, buffer: &mut Buffer, room: usize) -> io::Result<Moved> {
        self.ready(Direction::In).await?;
        self.stream.try_recv(&mut Scatter::default(), buffer, room)
    }

    async fn run(&self, stopped: &CancellationToken, wake_writer: &Notify) {
        _ = tokio::join!(self.listen(), self.offers.run(stopped, wake_writer))
    }

    fn zero_copy(&self) -> Option<&dyn ZeroCopy> {
        Some(self)
    }
}

#[async_trait(?Send)]
impl ZeroCopy for AttachedRing {
    fn offer(&self, bytes: &mut Scatter, out: &mut Vec<u8>) -> Option<Vec<u8>> {
        self.offers.offer(bytes, out)
    }

    async fn pull(
        &self,
        tag: u64,
        table: ExtentTable<'_>,
        destination: Scatter,
        copier: &Copier,
    ) -> Result<PayloadOutcome> {
        self.puller.pull(tag, table, destination, copier).await
    }

    fn add_frames(&self, out: &mut Vec<u8>) {
        out.extend(self.offers.unsent.borrow_mut().drain(..).flat_map(|header| header.encode()));
    }

    async fn receive(&self, header: Header, body: &[u8], copier: &Copier) -> Result<()> {
        match header.kind {
            FrameKind::Export => self.puller.learn(header.tag, body)?,
            FrameKind::Forget => {
                self.puller.forget(header.tag, copier).await;
                self.offers.unsent.borrow_mut().push(Header::forgotten(header.tag));
            }
            _ => self.offers.forgotten(header.tag),
        }
        // Each end has at most that many exports for the other to forget.
        if self.offers.unsent.borrow().len() > 2 * limits::EXPORTS {
            return Err(Error::protocol("more requests than the lane has credit for"));
        }
        Ok(())
    }

    fn frame_arrived(&self) {
        self.offers.heard.notify_waiters();
    }
}
