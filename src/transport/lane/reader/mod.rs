//! The half of a lane that reads frames and lands their bytes.

mod pulling;
mod receiving;

use std::sync::atomic::Ordering;
use std::time::Instant;

use self::receiving::Call;
use super::buffer::{LARGE, SMALL};
use super::{Buffer, Direction, Lane, broken};
use crate::descriptor::Access;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Memory, Request, Scatter};
use crate::spin::Spin;
use crate::transport::local::Borrower;
use crate::wakers::Holding;
use crate::wire::frame::{DECLINED, HEADER, Header, Kind, LENT, ON_ARRIVAL, Table};
use crate::wire::{fault, field};

pub(super) struct Reader<'a> {
    lane: &'a Lane,
    buffer: Buffer,
    scatter: Scatter,
    /// When the frame under way first made us wait, or we last said that it is moving.
    waiting_since: Option<Instant>,
    drained: bool,
    /// On this host.
    borrower: Option<Borrower<'a>>,
    spin: Spin,
    turns: u64,
}

/// What became of a payload.
enum Landing {
    Whole,
    /// A gate of ours closed.
    Fenced,
    /// The peer took its loan back.
    Withdrawn,
    /// We could not pull its loan.
    Declined,
    /// The device, or the file behind the memory, could not take it.
    Failed(Error),
}

impl<'a> Reader<'a> {
    pub(super) fn new(lane: &'a Lane) -> Self {
        Self {
            lane,
            turns: 0,
            spin: Spin::default(),
            buffer: Buffer::default(),
            scatter: Scatter::default(),
            waiting_since: None,
            drained: true,
            borrower: lane.channel.local().map(|end| Borrower::new(end, &lane.blocking)),
        }
    }

    pub(super) async fn run(&mut self) -> Result<()> {
        loop {
            self.buffer.shrink(&self.lane.driver);
            self.await_frame().await;
            let header = self.next_header().await?;
            match header.kind {
                Kind::Write => self.take_write(header).await?,
                Kind::Read => self.take_read(header)?,
                Kind::Data => self.take_data(header).await?,
                Kind::Done => self.take_done(header)?,
                Kind::Moving => {}
                Kind::Origin => self.take_origin(header).await?,
                Kind::Forget => self.take_forget(header.tag).await?,
                Kind::Forgotten => self
                    .lane
                    .channel
                    .local()
                    .ok_or_else(pulling::not_local)?
                    .lender
                    .forgotten(header.tag),
                Kind::Loan => return Err(Error::protocol("a loan that belongs to no frame")),
            }
        }
    }

    /// Its table, if it has one, is then at the front of the buffer.
    async fn next_header(&mut self) -> Result<Header> {
        self.fill(HEADER).await?;
        self.waiting_since = None;
        let header = Header::decode(&field(self.buffer.filled(), 0))?;
        self.buffer.consume(HEADER);
        self.lane.channel.local().inspect(|end| end.lender.frame_arrived());
        if header.kind == Kind::Read && header.table_len() > SMALL {
            // No payload follows, but more long tables probably do.
            self.fill_up_to(header.table_len(), LARGE).await?;
        } else {
            self.fill(header.table_len()).await?;
        }
        Ok(header)
    }

    /// The writer checks the rest when its turn comes.
    fn take_read(&mut self, header: Header) -> Result<()> {
        let table = self.buffer.filled()[..header.table_len()].to_vec();
        self.buffer.consume(table.len());
        if self.lane.grants.has_all(Table::keys_of(&header, &table)) {
            return self.lane.owe(|owed| owed.reads.push_back((header, table)));
        }
        Table::decode(&header, &table)?;
        let refusal = Header::done(header.tag, fault::code_of(ErrorKind::Revoked));
        self.lane.owe(|owed| owed.done.push(refusal.with_flags(ON_ARRIVAL)))
    }

    async fn take_write(&mut self, header: Header) -> Result<()> {
        let table = Table::decode(&header, self.buffer.filled())?;
        let checked = Request::check(&self.lane.grants, table, Access::Write);
        let checked = checked.map(|request| request.place(&mut self.scatter));
        self.buffer.consume(header.table_len());
        let landing = self.take_payload(header).await?;
        let refuse = |kind| Header::done(header.tag, fault::code_of(kind));
        let done = match checked.map(|()| landing) {
            Ok(Landing::Whole) => Header::done(header.tag, 0),
            Ok(Landing::Fenced) => refuse(ErrorKind::Revoked),
            Ok(Landing::Withdrawn) => refuse(ErrorKind::Deregistered),
            Ok(Landing::Declined) => refuse(ErrorKind::Unsupported).with_flags(DECLINED),
            Ok(Landing::Failed(error)) => {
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

    async fn take_data(&mut self, header: Header) -> Result<()> {
        let slice = self.lane.sent.borrow_mut().take(header.tag)?;
        if slice.job.remote_access() != Access::Read || slice.cut.bytes() != u64::from(header.bytes)
        {
            return Err(Error::protocol("data that does not match its request"));
        }
        slice.place(&mut self.scatter);
        let result = match self.take_payload(header).await {
            Ok(Landing::Whole) => Ok(()),
            // If it was the transfer's own gate that closed, it has its error already.
            Ok(Landing::Fenced) => Err(Memory::deregistered()),
            Ok(Landing::Withdrawn) => Err(fault::refused(ErrorKind::Revoked)),
            Ok(Landing::Failed(error)) => Err(error),
            // The repeated request is the frame that the lender waits for.
            Ok(Landing::Declined) => return self.go_again(slice),
            Err(error) => {
                // It goes again on the lane's successor.
                self.lane.sent.borrow_mut().insert(slice);
                return Err(error);
            }
        };
        slice.finish(result);
        // The lender lets go of its memory when it next hears from us.
        if header.flags & LENT != 0 {
            self.lane.owe(|owed| owed.sign_of_life = true)
        } else {
            Ok(())
        }
    }

    fn take_done(&mut self, header: Header) -> Result<()> {
        let slice = self.lane.sent.borrow_mut().take(header.tag)?;
        match (header.status, slice.job.remote_access()) {
            _ if header.flags & DECLINED != 0 => self.go_again(slice)?,
            (0, Access::Write) => slice.finish(Ok(())),
            (0, _) => return Err(Error::protocol("a read was answered without its data")),
            (code, _) if header.flags & ON_ARRIVAL != 0 => {
                let refusal = slice.refused_on_arrival(fault::refusal(code));
                slice.finish(Err(refusal))
            }
            (code, _) => slice.finish(Err(fault::refusal(code))),
        }
        Ok(())
    }

    /// Moves a frame's payload to where `scatter` says. If that is nowhere, it is passed over.
    async fn take_payload(&mut self, header: Header) -> Result<Landing> {
        self.lane.promote(&self.scatter).await;
        let (len, _holding) = (header.bytes as usize, Holding::new());
        let landing = if header.flags & LENT != 0 {
            self.pull(len).await
        } else if self.scatter.needs_staging() {
            self.land_staged(len).await
        } else {
            self.land(len).await
        };
        self.scatter.clear();
        if let Ok(Landing::Whole) = landing {
            self.lane.ledger.bytes_received.fetch_add(len as u64, Ordering::Relaxed);
        }
        landing
    }

    /// If a gate closes, the rest is discarded.
    async fn land(&mut self, len: usize) -> Result<Landing> {
        let (placed, buffers) =
            (self.scatter.remaining(), self.lane.channel.buffers(&self.scatter));
        while self.scatter.remaining() > 0 {
            if buffers {
                self.fill_up_to(1, LARGE).await?;
            } else if self.buffer.len() == 0 && self.drained {
                self.lane.channel.ready(Direction::In).await.map_err(broken)?;
                self.drained = false;
            }
            if !self.scatter.enter() {
                break;
            }
            let buffered = self.buffer.len().min(self.scatter.remaining());
            if buffered > 0 {
                self.scatter.copy_in(&self.buffer.filled()[..buffered]);
                self.buffer.consume(buffered);
            } else {
                self.receive(Call::InPlace, SMALL).await?;
            }
            self.scatter.leave();
        }
        let unplaced = len - placed + self.scatter.remaining();
        self.scatter.clear();
        self.discard(unplaced).await?;
        Ok(if unplaced == 0 { Landing::Whole } else { Landing::Fenced })
    }

    /// The destination is leased only once the whole payload is here.
    async fn land_staged(&mut self, len: usize) -> Result<Landing> {
        let destination = std::mem::take(&mut self.scatter);
        let buffer = match self.lane.staging(&destination).await {
            Ok(buffer) => buffer,
            Err(error) => return self.discard(len).await.map(|()| Landing::Failed(error)),
        };
        self.scatter = Scatter::of_buffer(&buffer, len);
        self.land(len).await?;
        Ok(self.fill_from(Scatter::of_buffer(&buffer, len), destination).await)
    }

    async fn fill_from(&self, source: Scatter, mut destination: Scatter) -> Landing {
        if !destination.enter() {
            return Landing::Fenced;
        }
        self.lane.copy(source, destination).await.map_or_else(Landing::Failed, |()| Landing::Whole)
    }

    async fn discard(&mut self, mut len: usize) -> Result<()> {
        while len > 0 {
            self.fill_up_to(1, LARGE).await?;
            let part = self.buffer.len().min(len);
            self.buffer.consume(part);
            len -= part;
        }
        Ok(())
    }
}
