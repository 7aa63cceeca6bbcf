//! A lane's byte stream in TLS records, over the plain one.
//!
//! ```text
//! send:     blocks ─ gather ─▶ seal in place ─▶ socket
//! receive:  socket ─▶ open in place ─ scatter ─▶ blocks
//! ```
//!
//! Both happen in a private buffer. So no byte reaches registered memory before its tag is checked, and
//! memory that changes meanwhile cannot disturb the cipher. An idle stream holds no buffer.

use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use rustix_futex_sync::Mutex;

use super::stream::TcpByteStream;
use crate::memory::Scatter;
use crate::net::tls::{Opener, RECORD_BYTES, RECORD_DATA, Records, Sealer, whole_record};
use crate::runtime::Driver;
use crate::transport::LinkInfo;
use crate::transport::stream::buffer::Buffer;
use crate::transport::stream::byte_stream::{AttachedStream, ByteStream, Direction, Moved};

/// How much is sealed before it is sent, and received before it is opened. It stays in the cache.
const BATCH: usize = 256 << 10;

/// Each lock is taken only by whoever holds that half of the lane, so nobody waits for one.
pub(super) struct EncryptedStream {
    socket: Arc<TcpByteStream>,
    sending: Mutex<Sending>,
    receiving: Mutex<Receiving>,
    /// Whether a receive would give data or an error without the socket. Any thread may ask.
    has_received: AtomicBool,
    link: LinkInfo,
}

struct Sending {
    sealer: Sealer,
    sealed: Buffer,
}

struct Receiving {
    opener: Opener,
    records: Buffer,
    /// If the first record is open: its length, and where in it the data is that nobody has taken.
    open: Option<(usize, Range<usize>)>,
}

impl EncryptedStream {
    pub(super) fn new(socket: Arc<TcpByteStream>, records: Records, link: &LinkInfo) -> Self {
        let Records { sealer, opener } = records;
        Self {
            socket,
            sending: Mutex::new(Sending { sealer, sealed: Buffer::default() }),
            receiving: Mutex::new(Receiving { opener, records: Buffer::default(), open: None }),
            has_received: AtomicBool::new(false),
            link: link.clone(),
        }
    }
}

impl Sending {
    fn seal(&mut self, buffer: &mut Buffer, scatter: &mut Scatter) {
        self.sealed.make_room(BATCH);
        while buffer.len() + scatter.remaining() > 0 && self.sealed.len() + RECORD_BYTES <= BATCH {
            self.sealer.seal_with(&mut self.sealed.bytes, |record| {
                let buffered = buffer.len().min(RECORD_DATA);
                record.extend_from_slice(&buffer.filled()[..buffered]);
                buffer.consume(buffered);
                scatter.copy_out(record, scatter.remaining().min(RECORD_DATA - buffered));
            });
        }
    }
}

impl Receiving {
    fn has_received(&self) -> bool {
        self.open.is_some() || !matches!(whole_record(self.records.filled()), Ok(None))
    }

    /// Opens whole records into the scatter, and then up to `room` bytes into the buffer. Gives how many.
    fn open_into(
        &mut self,
        scatter: &mut Scatter,
        buffer: &mut Buffer,
        mut room: usize,
    ) -> io::Result<usize> {
        let wanted = scatter.remaining() + room;
        while scatter.remaining() + room > 0 {
            if self.open.is_none()
                && let Some(len) = whole_record(self.records.filled())?
            {
                self.open = Some((len, self.opener.open(&mut self.records.filled_mut()[..len])?));
            }
            let Some((len, unread)) = &mut self.open else { break };
            let data = &self.records.filled()[unread.clone()];
            let (placed, rest) = data.split_at(data.len().min(scatter.remaining()));
            if !placed.is_empty() {
                scatter.copy_in(placed);
            }
            let buffered = rest.len().min(room);
            buffer.bytes.extend_from_slice(&rest[..buffered]);
            (room, unread.start) = (room - buffered, unread.start + placed.len() + buffered);
            if unread.start == unread.end {
                self.records.consume(*len);
                self.open = None;
            }
        }
        Ok(wanted - scatter.remaining() - room)
    }
}

impl ByteStream for EncryptedStream {
    fn try_send(&self, buffer: &mut Buffer, scatter: &mut Scatter) -> io::Result<Moved> {
        let sending = &mut *self.sending.lock();
        if sending.sealed.len() == 0 {
            sending.seal(buffer, scatter);
        }
        let moved = self.socket.try_send(&mut sending.sealed, &mut Scatter::default());
        sending.sealed.shrink();
        moved
    }

    fn has_unsent(&self) -> bool {
        self.sending.lock().sealed.len() > 0
    }

    fn try_recv(
        &self,
        scatter: &mut Scatter,
        buffer: &mut Buffer,
        room: usize,
    ) -> io::Result<Moved> {
        let receiving = &mut *self.receiving.lock();
        let mut arrived = Moved { bytes: 0, drained: false };
        if !receiving.has_received() {
            let room = receiving.records.make_room(BATCH);
            arrived =
                self.socket.try_recv(&mut Scatter::default(), &mut receiving.records, room)?;
        }
        let opened = receiving.open_into(scatter, buffer, room);
        receiving.records.shrink();
        let has_received = receiving.has_received();
        self.has_received.store(has_received, Ordering::Relaxed);
        let opened = opened.inspect_err(|error| {
            let LinkInfo { env, remote, .. } = &self.link;
            env.warnings.warn(format_args!("dropping a socket of peer {remote}: {error}"));
        })?;
        // Part of a record is progress too, or a slow link would look dead.
        Ok(Moved { bytes: opened.max(arrived.bytes), drained: arrived.drained && !has_received })
    }

    fn is_readable(&self) -> bool {
        self.has_received.load(Ordering::Relaxed) || self.socket.is_readable()
    }

    fn set_wakeups(&self, on: bool) {
        self.socket.set_wakeups(on);
    }

    /// Every block is copied once anyway.
    fn least_direct_block(&self) -> usize {
        0
    }

    fn encrypts(&self) -> bool {
        true
    }

    fn shutdown(&self) {
        self.socket.shutdown();
    }

    fn attach(self: Arc<Self>, driver: &Rc<Driver>) -> io::Result<Box<dyn AttachedStream>> {
        let socket = Arc::clone(&self.socket).attach(driver)?;
        Ok(Box::new(AttachedEncrypted { stream: self, socket }))
    }
}

struct AttachedEncrypted {
    stream: Arc<EncryptedStream>,
    socket: Box<dyn AttachedStream>,
}

#[async_trait(?Send)]
impl AttachedStream for AttachedEncrypted {
    async fn ready(&self, direction: Direction) -> io::Result<()> {
        if direction == Direction::In && self.stream.has_received.load(Ordering::Relaxed) {
            return Ok(());
        }
        self.socket.ready(direction).await
    }

    async fn recv(&self, buffer: &mut Buffer, room: usize) -> io::Result<Moved> {
        self.ready(Direction::In).await?;
        self.stream.try_recv(&mut Scatter::default(), buffer, room)
    }
}
