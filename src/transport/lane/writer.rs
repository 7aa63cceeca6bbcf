//! The half of a lane that writes frames: our requests, and our answers to the peer's.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::buffer::LARGE;
use super::{Buffer, Direction, Lane, Owed, broken};
use crate::descriptor::Access;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Memory, Request, Scatter};
use crate::protocol::Slice;
use crate::wakers::Holding;
use crate::wire::fault;
use crate::wire::frame::{self, DECLINED, Header, LENT, Table};

/// How a payload leaves.
enum Way {
    Copied,
    /// The frame of its loan.
    Lent(Vec<u8>),
}

impl Way {
    fn flags(&self) -> u8 {
        match self {
            Self::Copied => 0,
            Self::Lent(_) => LENT,
        }
    }
}

pub(super) struct Writer<'a> {
    lane: &'a Lane,
    slices: flume::Receiver<Slice>,
    buffer: Buffer,
    /// The rest of the payload under way, leased.
    scatter: Scatter,
}

impl<'a> Writer<'a> {
    pub(super) fn new(lane: &'a Lane, slices: flume::Receiver<Slice>) -> Self {
        Self { lane, slices, buffer: Buffer::default(), scatter: Scatter::default() }
    }

    /// Small frames gather in the buffer until there is nothing more to add, and leave together.
    pub(super) async fn run(&mut self) -> Result<()> {
        let mut stopped = pin!(self.lane.status.stopped.cancelled());
        loop {
            self.add_short_answers();
            let read = self.lane.owed.borrow_mut().reads.pop_front();
            let mut idle = read.is_none();
            if let Some((header, table)) = read {
                self.answer_read(header, table).await?;
            }
            // Taken only now, or a lane that broke meanwhile would lose it.
            let again = self.lane.owed.borrow_mut().again.pop_front();
            if let Some(slice) = again.or_else(|| self.slices.try_recv().ok()) {
                idle = false;
                self.request(slice).await?;
            }
            if self.buffer.len() >= LARGE / 2 || (idle && self.buffer.len() > 0) {
                self.flush(false).await?;
            } else if idle {
                self.buffer.shrink(&self.lane.driver);
                self.lane.rest(Direction::Out);
                let slice = tokio::select! {
                    biased;
                    () = self.lane.owing.notified() => None,
                    Ok(slice) = self.slices.recv_async() => Some(slice),
                    () = &mut stopped => return Ok(()),
                };
                self.lane.resume(Direction::Out, Some(&mut self.buffer));
                if let Some(slice) = slice {
                    self.request(slice).await?;
                }
            }
        }
    }

    fn add_short_answers(&mut self) {
        let mut owed = self.lane.owed.borrow_mut();
        let moving = std::mem::take(&mut owed.sign_of_life).then_some(Header::MOVING);
        let Owed { done, receipts, .. } = &mut *owed;
        for header in done.drain(..).chain(receipts.drain(..)).chain(moving) {
            self.buffer.bytes.extend_from_slice(&header.encode());
        }
        if let Some(end) = self.lane.channel.local() {
            end.lender.add_forgets(&mut self.buffer.bytes);
        }
    }

    async fn request(&mut self, slice: Slice) -> Result<()> {
        let _holding = Holding::new();
        // If it was the transfer's own gate that closed, it has its error already.
        if let Some((mut from, mut to)) = slice.near_copy() {
            let open = from.enter() && to.enter();
            slice.finish(if open {
                self.lane.copy(from, to).await
            } else {
                Err(Memory::deregistered())
            });
            self.lane.share_thread(0).await;
            return Ok(());
        }
        let writes = slice.job.remote_access() == Access::Write;
        if writes {
            slice.place(&mut self.scatter);
            self.lane.promote(&self.scatter).await;
        }
        let open = !slice.job.gate().is_closed() && self.scatter.enter();
        let prepared =
            if open { self.prepare(slice.declined).await } else { Err(Memory::deregistered()) };
        let way = match prepared {
            Ok(way) => way,
            Err(error) => {
                self.scatter.clear();
                slice.finish(Err(error));
                return Ok(());
            }
        };
        let (start, tag) = (self.buffer.bytes.len(), self.lane.sent.borrow().next_tag());
        slice.encode_request(tag, &mut self.buffer.bytes);
        let flags = if !writes && slice.declined { DECLINED } else { way.flags() };
        frame::set_flags(&mut self.buffer.bytes[start..], flags);
        self.lane.sent.borrow_mut().insert(slice);
        self.add_payload(way).await
    }

    /// Chooses the leased scatter's way, and lends it or stages it. This comes before the
    /// frame begins, so that a failure is an ordinary one.
    async fn prepare(&mut self, declined: bool) -> Result<Way> {
        let len = self.scatter.remaining();
        let lender = self.lane.channel.local().filter(|_| !declined);
        let loan = lender.and_then(|end| end.lend(&mut self.scatter, &mut self.buffer.bytes));
        if self.scatter.needs_staging() {
            self.scatter = self.lane.stage(std::mem::take(&mut self.scatter)).await?;
        }
        // Declined bytes were counted when they were lent.
        self.lane
            .ledger
            .bytes_sent
            .fetch_add(if declined { 0 } else { len as u64 }, Ordering::Relaxed);
        Ok(loan.map_or(Way::Copied, Way::Lent))
    }

    async fn answer_read(&mut self, header: Header, table: Vec<u8>) -> Result<()> {
        let answered = match Request::check(
            &self.lane.grants,
            Table::decode(&header, &table)?,
            Access::Read,
        ) {
            Ok(request) if request.reads_a_file() => self.add_from_disk(header, table).await?,
            Ok(request) => {
                request.place(&mut self.scatter);
                self.add_from_memory(header).await?
            }
            Err(refusal) => Err(refusal),
        };
        if let Err(refusal) = answered {
            tracing::debug!(?refusal, "refused a read");
            self.buffer
                .bytes
                .extend_from_slice(&Header::done(header.tag, fault::code_of(refusal)).encode());
        }
        Ok(())
    }

    async fn add_from_memory(&mut self, header: Header) -> Result<Result<(), ErrorKind>> {
        self.lane.promote(&self.scatter).await;
        let _holding = Holding::new();
        if !self.scatter.enter() {
            self.scatter.clear();
            return Ok(Err(ErrorKind::Revoked));
        }
        let way = match self.prepare(header.flags & DECLINED != 0).await {
            Ok(way) => way,
            Err(error) => {
                tracing::warn!(%error, "cannot read granted memory");
                return Ok(Err(ErrorKind::Io));
            }
        };
        let data = Header::data(header.tag, header.bytes).with_flags(way.flags());
        self.buffer.bytes.extend_from_slice(&data.encode());
        self.add_payload(way).await.map(Ok)
    }

    /// The whole payload is read before its header leaves, so a failure is an ordinary refusal.
    async fn add_from_disk(
        &mut self,
        header: Header,
        table: Vec<u8>,
    ) -> Result<Result<(), ErrorKind>> {
        self.flush(false).await?;
        let (grants, mut frame) = (Arc::clone(&self.lane.grants), std::mem::take(&mut self.buffer));
        let reading = self.lane.blocking.spawn_blocking(move || {
            let table = Table::decode(&header, &table).map_err(|error| error.kind())?;
            frame.bytes.extend_from_slice(&Header::data(header.tag, header.bytes).encode());
            Request::check(&grants, table, Access::Read)?
                .read_blocking(&mut frame.bytes)
                .map(|()| frame)
        });
        let Some(Ok(read)) = self.lane.status.stopped.run_until_cancelled(reading).await else {
            return Err(Error::engine_stopped());
        };
        Ok(read.map(|frame| {
            self.buffer = frame;
            self.lane.ledger.bytes_sent.fetch_add(header.bytes.into(), Ordering::Relaxed);
        }))
    }

    /// Sends the loan, or else the leased scatter's bytes. The last of those may stay in the buffer.
    async fn add_payload(&mut self, way: Way) -> Result<()> {
        if let Way::Lent(loan) = way {
            self.buffer.bytes.extend_from_slice(&loan);
            return self.flush(false).await;
        }
        let sent = self.add_scatter().await;
        // A lane that has broken lets go at once, and not only when its reader has stopped too.
        self.scatter.clear();
        sent
    }

    async fn add_scatter(&mut self) -> Result<()> {
        let buffered = self.lane.channel.buffers(&self.scatter);
        while self.scatter.remaining() > 0 {
            if buffered {
                let wanted = (self.buffer.len() + self.scatter.remaining()).min(LARGE);
                let len = self.buffer.make_room(wanted, &self.lane.driver);
                self.scatter.copy_out(&mut self.buffer.bytes, len);
            }
            if self.scatter.remaining() > 0 {
                self.flush(!buffered).await?;
            }
        }
        Ok(())
    }

    /// Sends the buffer, and the scatter too if `in_place`.
    async fn flush(&mut self, in_place: bool) -> Result<()> {
        let channel = &self.lane.channel;
        let unsent =
            |this: &Self| this.buffer.len() > 0 || (in_place && this.scatter.remaining() > 0);
        while unsent(self) {
            let mut nothing = Scatter::default();
            let scatter = if in_place { &mut self.scatter } else { &mut nothing };
            let moved = channel.send(&mut self.buffer, scatter).map_err(broken)?;
            self.lane.share_thread(moved.bytes).await;
            if moved.drained {
                self.wait_for_room().await?;
            }
        }
        Ok(())
    }

    /// A frame that has begun must be finished, and the peer may never read on. So when the leases
    /// are wanted back, the rest of the payload is copied out, and the memory is free at once.
    async fn wait_for_room(&mut self) -> Result<()> {
        let mut room = pin!(self.lane.channel.ready(Direction::Out));
        tokio::select! {
            biased;
            () = self.scatter.recalled() => {}
            result = &mut room => return result.map_err(broken),
        }
        let rest = self.scatter.remaining();
        self.scatter.copy_out(&mut self.buffer.bytes, rest);
        self.scatter.clear();
        room.await.map_err(broken)
    }
}
