//! The half of a lane that writes frames: our requests, and our answers to the peer's.
//!
//! Whatever can fail about a payload is done before its frame begins, because a frame that has begun
//! must be finished with true bytes.

use std::mem::take;
use std::ops::ControlFlow;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use super::{Half, Lane, broken};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{CheckedRequest, Memory, Scatter};
use crate::protocol::Slice;
use crate::runtime::wakers::HoldsLeases;
use crate::transport::stream::buffer::LARGE;
use crate::transport::stream::byte_stream::Direction;
use crate::transport::stream::copier::Copier;
use crate::wire::frame::{DECLINED, OR_BY_NIC, PULLED};
use crate::wire::{Access, ExtentTable, Header, fault};

pub(super) struct Writer<'a> {
    lane: &'a Lane,
    slices: flume::Receiver<Slice>,
    /// Its scatter is leased for as long as it has bytes.
    half: Half,
}

/// The frame of a pull offer, which stands in for a payload.
type OfferFrame = Option<Vec<u8>>;

enum Prepared {
    /// The frame can begin. Unless there is an offer, its payload is in the writer's scatter.
    Frame(OfferFrame),
    /// The payload is on a device and cannot be offered, so a NIC should move it.
    ForNics,
}

fn flags_of(offer: &OfferFrame) -> u8 {
    if offer.is_some() { PULLED } else { 0 }
}

impl<'a> Writer<'a> {
    pub(super) fn new(lane: &'a Lane, slices: flume::Receiver<Slice>) -> Self {
        Self { lane, slices, half: Half::default() }
    }

    /// Small frames gather in the buffer until there is nothing more to add, and leave together.
    pub(super) async fn run(&mut self) -> Result<()> {
        let shared = &self.lane.shared;
        let mut stopped = pin!(shared.stopped.cancelled());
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
            if self.half.buffer.len() >= LARGE / 2 || (idle && shared.has_unsent(&self.half.buffer))
            {
                self.flush(false).await?;
            } else if idle {
                self.half.buffer.shrink();
                let sleep = async {
                    tokio::select! {
                        biased;
                        () = shared.wake_writer.notified() => ControlFlow::Continue(None),
                        Ok(slice) = self.slices.recv_async() => ControlFlow::Continue(Some(slice)),
                        () = &mut stopped => ControlFlow::Break(()),
                    }
                };
                match shared.writing.while_unlocked(&mut self.half, sleep).await {
                    ControlFlow::Continue(Some(slice)) => self.request(slice).await?,
                    ControlFlow::Continue(None) => {}
                    ControlFlow::Break(()) => return Ok(()),
                }
            }
        }
    }

    fn add_short_answers(&mut self) {
        let (mut owed, out) = (self.lane.owed.borrow_mut(), &mut self.half.buffer.bytes);
        let moving = take(&mut owed.sign_of_life).then_some(Header::MOVING);
        out.extend(owed.done.drain(..).chain(moving).flat_map(|header| header.encode()));
        if let Some(zero_copy) = self.lane.attached.zero_copy() {
            zero_copy.add_frames(out);
        }
    }

    async fn request(&mut self, slice: Slice) -> Result<()> {
        let _holds = HoldsLeases::new();
        match self.prepare_request(&slice).await {
            Ok(Some(Prepared::ForNics)) => {
                self.lane.leave_to_nics(slice);
                Ok(())
            }
            Ok(Some(Prepared::Frame(offer))) => {
                let mut flags = flags_of(&offer);
                if slice.job.remote_access() == Access::Read {
                    flags |= if slice.declined { DECLINED } else { 0 };
                    flags |= if self.lane.prefers_nics(&slice) { OR_BY_NIC } else { 0 };
                }
                self.lane.shared.add_request(&mut self.half, slice, flags);
                self.add_payload(offer).await
            }
            ended => {
                self.half.scatter.clear();
                slice.finish(ended.map(drop), Instant::now());
                self.lane.copier.share_thread(0).await;
                Ok(())
            }
        }
    }

    /// Gives `None` for a slice that needed no peer, and is done.
    async fn prepare_request(&mut self, slice: &Slice) -> Result<Option<Prepared>> {
        let copier = &self.lane.copier;
        if let Some(phase) = &slice.phase {
            phase.provide_buffer(|| {
                Memory::allocate(&copier.env.grants.allocator, slice.job.plan.bytes())
            })?;
        }
        // If it is the transfer's own gate that has closed, it has its error already.
        if let Some((mut from, mut to)) = slice.local_copy() {
            (from.enter() && to.enter()).then_some(()).ok_or_else(Memory::deregistered)?;
            return copier.copy(from, to).await.map(|()| None);
        }
        if slice.job.remote_access() == Access::Write {
            slice.place(&mut self.half.scatter);
            copier.prepare(&self.half.scatter).await;
        }
        if slice.job.gate().is_closed() || !self.half.scatter.enter() {
            return Err(Memory::deregistered());
        }
        self.prepare_payload(slice.declined, self.lane.prefers_nics(slice)).await.map(Some)
    }

    /// Offers the leased scatter to the peer, or else stages it if the stream cannot reach it.
    async fn prepare_payload(&mut self, was_declined: bool, or_by_nic: bool) -> Result<Prepared> {
        let (Half { buffer, scatter, .. }, lane) = (&mut self.half, self.lane);
        let len = scatter.remaining();
        let zero_copy = lane.attached.zero_copy().filter(|_| !was_declined);
        let offer = zero_copy.and_then(|zero_copy| zero_copy.offer(scatter, &mut buffer.bytes));
        if or_by_nic && scatter.device().is_some() {
            scatter.clear();
            return Ok(Prepared::ForNics);
        } else if scatter.needs_staging() {
            *scatter = lane.copier.stage(take(scatter)).await?;
        }
        // Declined bytes were counted when they were offered.
        if !was_declined {
            lane.shared.connection.meter.bytes_sent.fetch_add(len as u64, Ordering::Relaxed);
        }
        Ok(Prepared::Frame(offer))
    }

    async fn answer_read(&mut self, header: Header, table: Vec<u8>) -> Result<()> {
        let extents = ExtentTable::decode(&header, &table)?;
        let answered =
            match CheckedRequest::check(&self.lane.copier.env.grants, extents, Access::Read) {
                Ok(request) if request.reads_a_file() => self.add_from_disk(header, table).await?,
                Ok(request) => {
                    request.place(&mut self.half.scatter);
                    self.add_from_memory(header).await?
                }
                Err(refusal) => Err(refusal),
            };
        if let Err(refusal) = answered {
            tracing::debug!(?refusal, "refused a read");
            let done = Header::done(header.tag, fault::code_of(refusal));
            self.half.buffer.bytes.extend_from_slice(&done.encode());
        }
        Ok(())
    }

    /// The outer error ends the lane, and the inner one refuses the request.
    async fn add_from_memory(&mut self, header: Header) -> Result<Result<(), ErrorKind>> {
        self.lane.copier.prepare(&self.half.scatter).await;
        let _holds = HoldsLeases::new();
        if !self.half.scatter.enter() {
            self.half.scatter.clear();
            return Ok(Err(ErrorKind::Revoked));
        }
        let has = |flag| header.flags & flag != 0;
        let offer = match self.prepare_payload(has(DECLINED), has(OR_BY_NIC)).await {
            Ok(Prepared::Frame(offer)) => offer,
            Ok(Prepared::ForNics) => {
                let done = Header::done(header.tag, fault::code_of(ErrorKind::Unsupported));
                self.half.buffer.bytes.extend_from_slice(&done.with_flags(DECLINED).encode());
                return Ok(Ok(()));
            }
            Err(error) => {
                tracing::warn!(%error, "cannot read granted memory");
                return Ok(Err(ErrorKind::Io));
            }
        };
        let data = Header::data(header.tag, header.bytes).with_flags(flags_of(&offer));
        self.half.buffer.bytes.extend_from_slice(&data.encode());
        self.add_payload(offer).await.map(Ok)
    }

    /// Like `add_from_memory`. The whole payload is read before its header leaves.
    async fn add_from_disk(
        &mut self,
        header: Header,
        table: Vec<u8>,
    ) -> Result<Result<(), ErrorKind>> {
        self.flush(false).await?;
        let Lane { shared, copier: Copier { env, .. }, .. } = self.lane;
        let (grants, mut frame) = (Arc::clone(&env.grants), take(&mut self.half.buffer));
        let reading = env.blocking.run(move || {
            let table = ExtentTable::decode(&header, &table).map_err(|error| error.kind())?;
            frame.bytes.extend_from_slice(&Header::data(header.tag, header.bytes).encode());
            CheckedRequest::check(&grants, table, Access::Read)?
                .read_blocking(&mut frame.bytes)
                .map(|()| frame)
        });
        let Some(Ok(read)) = shared.stopped.run_until_cancelled(reading).await else {
            return Err(Error::engine_stopped());
        };
        Ok(read.map(|frame| {
            self.half.buffer = frame;
            shared.connection.meter.bytes_sent.fetch_add(header.bytes.into(), Ordering::Relaxed);
        }))
    }

    /// Sends the offer, or else the leased scatter's bytes. The last of those may stay in the buffer.
    async fn add_payload(&mut self, offer: OfferFrame) -> Result<()> {
        if let Some(offer) = offer {
            self.half.buffer.bytes.extend_from_slice(&offer);
            return self.flush(false).await;
        }
        let sent = self.add_scatter().await;
        // A lane that has broken lets go at once, and not only when its reader has stopped too.
        self.half.scatter.clear();
        sent
    }

    async fn add_scatter(&mut self) -> Result<()> {
        let buffered = self.lane.buffers(&self.half.scatter);
        while let Half { buffer, scatter, .. } = &mut self.half
            && scatter.remaining() > 0
        {
            if buffered {
                let len = buffer.make_room((buffer.len() + scatter.remaining()).min(LARGE));
                scatter.copy_out(&mut buffer.bytes, len);
            }
            if scatter.remaining() > 0 {
                self.flush(!buffered).await?;
            }
        }
        Ok(())
    }

    /// Sends the buffer, and the scatter too if `in_place`.
    async fn flush(&mut self, in_place: bool) -> Result<()> {
        while let Half { buffer, scatter, .. } = &mut self.half
            && (self.lane.shared.has_unsent(buffer) || (in_place && scatter.remaining() > 0))
        {
            let scatter = if in_place { scatter } else { &mut Scatter::default() };
            let moved = self.lane.shared.stream.try_send(buffer, scatter).map_err(broken)?;
            self.lane.copier.share_thread(moved.bytes).await;
            if moved.drained {
                self.wait_for_room().await?;
            }
        }
        Ok(())
    }

    /// The peer may never read on. So when the leases are wanted back, the rest of the payload is copied
    /// to the buffer, and the memory is free at once.
    async fn wait_for_room(&mut self) -> Result<()> {
        let Half { buffer, scatter, .. } = &mut self.half;
        let mut room = self.lane.attached.ready(Direction::Out);
        tokio::select! {
            biased;
            () = scatter.recalled() => {}
            result = &mut room => return result.map_err(broken),
        }
        scatter.copy_out(&mut buffer.bytes, scatter.remaining());
        scatter.clear();
        room.await.map_err(broken)
    }
}
