//! The half of a lane that reads frames, and puts their bytes in place.
//!
//! It checks each of the peer's requests against the grants. It takes its leases anew for each call that
//! writes memory, so a fence waits for one copy at most. If a gate has closed, it discards the rest of
//! the frame.

mod receiving;

use std::io;
use std::mem::take;
use std::sync::atomic::Ordering;
use std::time::Instant;

use futures::future::LocalBoxFuture;

use self::receiving::Call;
use super::{Half, Lane, broken};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{CheckedRequest, Memory};
use crate::protocol::Slice;
use crate::runtime::Spin;
use crate::runtime::wakers::HoldsLeases;
use crate::transport::stream::buffer::{LARGE, SMALL};
use crate::transport::stream::byte_stream::{Direction, ZeroCopy};
use crate::transport::stream::copier::PayloadOutcome;
use crate::wire::frame::{DECLINED, ON_ARRIVAL, PULLED};
use crate::wire::{Access, ExtentTable, FrameKind, HEADER, Header, fault, field};

pub(super) struct Reader<'a> {
    lane: &'a Lane,
    half: Half,
    /// When the frame under way first made us wait, or we last said that it is moving.
    waiting_since: Option<Instant>,
    /// The stream had nothing more at the last call.
    drained: bool,
    /// Only the lane of short transfers spins.
    spin: Option<Spin>,
    /// A wait between frames that has not ended yet.
    idle_wait: Option<LocalBoxFuture<'a, io::Result<()>>>,
}

impl<'a> Reader<'a> {
    pub(super) fn new(lane: &'a Lane, spins: bool) -> Self {
        let (half, spin) = (Half::default(), spins.then(Spin::default));
        Self { lane, half, waiting_since: None, drained: true, spin, idle_wait: None }
    }

    pub(super) async fn run(&mut self) -> Result<()> {
        loop {
            self.half.buffer.shrink();
            self.await_frame().await;
            let header = self.next_header().await?;
            match header.kind {
                FrameKind::Write => self.take_write(header).await?,
                FrameKind::Read => self.take_read(header)?,
                FrameKind::Data => self.take_data(header).await?,
                FrameKind::Done => self.take_done(header)?,
                FrameKind::Moving => {}
                FrameKind::Export | FrameKind::Forget | FrameKind::Forgotten => {
                    let (zero_copy, len) = (self.zero_copy()?, header.bytes as usize);
                    self.fill(len).await?;
                    let body = &self.half.buffer.filled()[..len];
                    zero_copy.receive(header, body, &self.lane.copier).await?;
                    self.half.buffer.consume(len);
                    self.lane.shared.wake_writer.notify_one();
                }
                FrameKind::PullOffer => {
                    return Err(Error::protocol("a pull offer that belongs to no frame"));
                }
            }
        }
    }

    fn zero_copy(&self) -> Result<&'a dyn ZeroCopy> {
        let missing = || Error::protocol("a frame about pulling, on a stream that cannot pull");
        self.lane.attached.zero_copy().ok_or_else(missing)
    }

    /// Its table, if it has one, is then at the front of the buffer.
    async fn next_header(&mut self) -> Result<Header> {
        self.waiting_since = None;
        self.fill(HEADER).await?;
        let header = Header::decode(&field(self.half.buffer.filled(), 0))?;
        self.half.buffer.consume(HEADER);
        self.lane.attached.zero_copy().inspect(|zero_copy| zero_copy.frame_arrived());
        if header.kind == FrameKind::Read && header.table_len() > SMALL {
            // No payload follows, but more long tables probably do.
            self.fill_up_to(header.table_len(), LARGE).await?;
        } else {
            self.fill(header.table_len()).await?;
        }
        Ok(header)
    }

    /// It checks only that the grants exist. The writer checks the rest when it answers.
    fn take_read(&mut self, header: Header) -> Result<()> {
        let table = self.half.buffer.filled()[..header.table_len()].to_vec();
        self.half.buffer.consume(table.len());
        if self.lane.copier.env.grants.has_all(ExtentTable::keys_of(&header, &table)) {
            return self.lane.owe(|owed| owed.reads.push_back((header, table)));
        }
        ExtentTable::decode(&header, &table)?;
        let refusal = Header::done(header.tag, fault::code_of(ErrorKind::Revoked));
        self.lane.owe(|owed| owed.done.push(refusal.with_flags(ON_ARRIVAL)))
    }

    async fn take_write(&mut self, header: Header) -> Result<()> {
        let table = ExtentTable::decode(&header, self.half.buffer.filled())?;
        let checked = CheckedRequest::check(&self.lane.copier.env.grants, table, Access::Write);
        let checked = checked.map(|request| request.place(&mut self.half.scatter));
        self.half.buffer.consume(header.table_len());
        let outcome = self.take_payload(header).await?;
        let refuse = |kind| Header::done(header.tag, fault::code_of(kind));
        let done = match checked.map(|()| outcome) {
            Ok(PayloadOutcome::InPlace) => Header::done(header.tag, 0),
            Ok(PayloadOutcome::Fenced) => refuse(ErrorKind::Revoked),
            Ok(PayloadOutcome::Withdrawn) => refuse(ErrorKind::Deregistered),
            Ok(PayloadOutcome::Declined) => refuse(ErrorKind::Unsupported).with_flags(DECLINED),
            Ok(PayloadOutcome::Failed(error)) => {
                tracing::warn!(%error, "cannot write granted memory");
                refuse(ErrorKind::Io)
            }
            Err(refusal) => {
                tracing::debug!(?refusal, "refused a write");
                refuse(refusal).with_flags(ON_ARRIVAL)
            }
        };
        self.lane.owe(|owed| owed.done.push(done))
    }

    fn take_sent(&self, tag: u64) -> Result<Slice> {
        let slice = self.lane.shared.sent.lock().remove(&tag);
        slice.ok_or_else(|| Error::protocol("an answer to no request"))
    }

    async fn take_data(&mut self, header: Header) -> Result<()> {
        let slice = self.take_sent(header.tag)?;
        if slice.job.remote_access() != Access::Read || slice.cut.bytes() != u64::from(header.bytes)
        {
            return Err(Error::protocol("data that does not match its request"));
        }
        slice.place(&mut self.half.scatter);
        let result = match self.take_payload(header).await {
            Ok(PayloadOutcome::InPlace) => Ok(()),
            // If it was the transfer's own gate that closed, it has its error already.
            Ok(PayloadOutcome::Fenced) => Err(Memory::deregistered()),
            Ok(PayloadOutcome::Withdrawn) => Err(fault::refused(ErrorKind::Revoked)),
            Ok(PayloadOutcome::Failed(error)) => Err(error),
            // The repeated request is the frame that tells the peer that its offer has ended.
            Ok(PayloadOutcome::Declined) => return self.send_again(slice),
            Err(error) => {
                // It goes again on the lane's replacement.
                self.lane.shared.sent.lock().insert(header.tag, slice);
                return Err(error);
            }
        };
        slice.finish(result, Instant::now());
        if header.flags & PULLED != 0 {
            // The peer lets go of its memory when it next hears from us.
            self.lane.owe(|owed| owed.sign_of_life = true)?;
        }
        Ok(())
    }

    fn take_done(&mut self, header: Header) -> Result<()> {
        let slice = self.take_sent(header.tag)?;
        let result = match (header.status, slice.job.remote_access()) {
            (_, Access::Read) if header.flags & DECLINED != 0 && self.lane.prefers_nics(&slice) => {
                self.lane.leave_to_nics(slice);
                return Ok(());
            }
            _ if header.flags & DECLINED != 0 => return self.send_again(slice),
            (0, Access::Write) => Ok(()),
            (0, _) => return Err(Error::protocol("a read was answered without its data")),
            (code, _) if header.flags & ON_ARRIVAL != 0 => {
                Err(slice.refused_on_arrival(fault::refusal(code)))
            }
            (code, _) => Err(fault::refusal(code)),
        };
        slice.finish(result, Instant::now());
        Ok(())
    }

    /// Sends a slice whose offer was declined once more, now with its bytes.
    fn send_again(&self, mut slice: Slice) -> Result<()> {
        self.zero_copy()?;
        if std::mem::replace(&mut slice.declined, true) {
            return Err(Error::protocol("a slice was declined twice"));
        }
        self.lane.shared.connection.meter.declined_pulls.fetch_add(1, Ordering::Relaxed);
        // The slice still has its credit, so the queue has room for it.
        let _ = self.lane.again.try_send(slice);
        Ok(())
    }

    /// Moves a frame's payload to where the scatter says. If that is nowhere, it is passed over.
    async fn take_payload(&mut self, header: Header) -> Result<PayloadOutcome> {
        self.lane.copier.prepare(&self.half.scatter).await;
        let (len, _holds) = (header.bytes as usize, HoldsLeases::new());
        let outcome = if header.flags & PULLED != 0 {
            self.pull(len).await
        } else if self.half.scatter.needs_staging() {
            self.receive_staged(len).await
        } else {
            self.receive_payload(len).await
        };
        self.half.scatter.clear();
        if let Ok(PayloadOutcome::InPlace) = outcome {
            let connection = &self.lane.shared.connection;
            connection.meter.bytes_received.fetch_add(len as u64, Ordering::Relaxed);
            if header.flags & PULLED != 0 {
                connection.meter.bytes_pulled.fetch_add(len as u64, Ordering::Relaxed);
            }
        }
        outcome
    }

    /// Takes the offer that stands for a payload of `len` bytes.
    async fn pull(&mut self, len: usize) -> Result<PayloadOutcome> {
        let (zero_copy, offer) = (self.zero_copy()?, self.next_header().await?);
        if offer.kind != FrameKind::PullOffer || offer.bytes as usize != len {
            return Err(Error::protocol("a pull offer that does not match its frame"));
        }
        let table = ExtentTable::decode(&offer, self.half.buffer.filled())?;
        let outcome =
            zero_copy.pull(offer.tag, table, take(&mut self.half.scatter), &self.lane.copier).await;
        self.half.buffer.consume(offer.table_len());
        outcome
    }

    async fn receive_payload(&mut self, len: usize) -> Result<PayloadOutcome> {
        let placed = self.half.scatter.remaining();
        let buffers = self.lane.buffers(&self.half.scatter);
        while self.half.scatter.remaining() > 0 {
            if buffers {
                self.fill_up_to(1, LARGE).await?;
            } else if self.half.buffer.len() == 0 && self.drained {
                self.lane.attached.ready(Direction::In).await.map_err(broken)?;
                self.drained = false;
            }
            let Half { buffer, scatter, .. } = &mut self.half;
            if !scatter.enter() {
                break;
            }
            let buffered = buffer.len().min(scatter.remaining());
            if buffered > 0 {
                scatter.copy_in(&buffer.filled()[..buffered]);
                buffer.consume(buffered);
            } else {
                self.receive(Call::InPlace, SMALL).await?;
            }
            self.half.scatter.leave();
        }
        let unplaced = len - placed + self.half.scatter.remaining();
        self.half.scatter.clear();
        self.discard(unplaced).await?;
        Ok(if unplaced == 0 { PayloadOutcome::InPlace } else { PayloadOutcome::Fenced })
    }

    /// The destination is leased only once the whole payload is here.
    async fn receive_staged(&mut self, len: usize) -> Result<PayloadOutcome> {
        let destination = take(&mut self.half.scatter);
        let buffer = match self.lane.copier.staging(&destination).await {
            Ok(buffer) => buffer,
            Err(error) => return self.discard(len).await.map(|()| PayloadOutcome::Failed(error)),
        };
        self.half.scatter = buffer.scatter(len);
        self.receive_payload(len).await?;
        Ok(self.lane.copier.fill(buffer.scatter(len), destination).await)
    }

    async fn discard(&mut self, mut len: usize) -> Result<()> {
        while len > 0 {
            self.fill_up_to(1, LARGE).await?;
            let part = self.half.buffer.len().min(len);
            self.half.buffer.consume(part);
            len -= part;
        }
        Ok(())
    }
}
