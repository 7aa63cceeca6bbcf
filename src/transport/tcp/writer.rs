//! The half of a lane that writes frames: our requests, and our answers to the peer's.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::buffer::{Buffer, LARGE, is_staged};
use super::lane::{Lane, broken};
use super::socket::Direction;
use crate::descriptor::Access;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Memory, Request, Scatter};
use crate::protocol::Slice;
use crate::wire::fault;
use crate::wire::frame::{Header, Table};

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
            if let Ok(slice) = self.slices.try_recv() {
                idle = false;
                self.request(slice).await?;
            }
            if self.buffer.len() >= LARGE / 2 || (idle && self.buffer.len() > 0) {
                self.flush(false).await?;
            } else if idle {
                self.buffer.shrink(&self.lane.driver);
                let slice = tokio::select! {
                    biased;
                    Ok(slice) = self.slices.recv_async() => slice,
                    () = self.lane.owing.notified() => continue,
                    () = &mut stopped => return Ok(()),
                };
                self.request(slice).await?;
            }
        }
    }

    fn add_short_answers(&mut self) {
        let mut owed = self.lane.owed.borrow_mut();
        let moving = std::mem::take(&mut owed.sign_of_life).then_some(Header::MOVING);
        for header in owed.done.drain(..).chain(moving) {
            self.buffer.bytes.extend_from_slice(&header.encode());
        }
    }

    async fn request(&mut self, slice: Slice) -> Result<()> {
        if slice.job.remote_access() == Access::Write {
            slice.place(&mut self.scatter);
        }
        // If it was the transfer's own gate that closed, it has its error already.
        if slice.job.gate().is_closed() || !self.scatter.enter() {
            self.scatter.clear();
            slice.finish(Err(Memory::deregistered()));
            return Ok(());
        }
        slice.encode_request(self.lane.sent.borrow().next_tag(), &mut self.buffer.bytes);
        self.lane.sent.borrow_mut().insert(slice);
        self.add_payload().await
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
                let open = self.scatter.enter();
                if open {
                    self.buffer
                        .bytes
                        .extend_from_slice(&Header::data(header.tag, header.bytes).encode());
                    self.add_payload().await?;
                }
                self.scatter.clear();
                open.then_some(()).ok_or(ErrorKind::Revoked)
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

    /// Sends the leased scatter's bytes, or leaves the last of them in the buffer.
    async fn add_payload(&mut self) -> Result<()> {
        self.lane.ledger.bytes_sent.fetch_add(self.scatter.remaining() as u64, Ordering::Relaxed);
        let staged = is_staged(&self.scatter);
        while self.scatter.remaining() > 0 {
            if staged {
                let wanted = (self.buffer.len() + self.scatter.remaining()).min(LARGE);
                let len = self.buffer.make_room(wanted, &self.lane.driver);
                self.scatter.copy_out(&mut self.buffer.bytes, len);
            }
            if self.scatter.remaining() > 0 {
                self.flush(!staged).await?;
            }
        }
        self.scatter.clear();
        Ok(())
    }

    /// Sends the buffer, and the scatter too if `in_place`.
    async fn flush(&mut self, in_place: bool) -> Result<()> {
        let socket = &self.lane.socket;
        let unsent =
            |this: &Self| this.buffer.len() > 0 || (in_place && this.scatter.remaining() > 0);
        while unsent(self) {
            let mut nothing = Scatter::default();
            let scatter = if in_place { &mut self.scatter } else { &mut nothing };
            let moved = socket.send(&mut self.buffer, scatter).await.map_err(broken)?;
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
        let mut room = pin!(self.lane.socket.ready(Direction::Out));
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
