//! The half of a lane that reads frames and lands their bytes.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::buffer::{Buffer, LARGE, SMALL, is_staged};
use super::lane::{Lane, broken};
use super::socket::Direction;
use crate::descriptor::Access;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Memory, Request, Scatter};
use crate::wire::frame::{HEADER, Header, Kind, Table};
use crate::wire::{fault, field};

/// While one frame takes longer than this to arrive, its sender is told that it is moving.
const SIGN_OF_LIFE: Duration = Duration::from_millis(20);

pub(super) struct Reader<'a> {
    lane: &'a Lane,
    buffer: Buffer,
    scatter: Scatter,
    /// When the frame under way first made us wait, or we last said that it is moving.
    waiting_since: Option<Instant>,
    drained: bool,
}

impl<'a> Reader<'a> {
    pub(super) fn new(lane: &'a Lane) -> Self {
        Self {
            lane,
            buffer: Buffer::default(),
            scatter: Scatter::default(),
            waiting_since: None,
            drained: true,
        }
    }

    pub(super) async fn run(&mut self) -> Result<()> {
        loop {
            self.buffer.shrink(&self.lane.driver);
            self.fill(HEADER).await?;
            self.waiting_since = None;
            let header = Header::decode(&field(self.buffer.filled(), 0))?;
            self.buffer.consume(HEADER);
            if header.kind == Kind::Read && header.table_len() > SMALL {
                // No payload follows, but more long tables probably do.
                self.fill_up_to(header.table_len(), LARGE).await?;
            } else {
                self.fill(header.table_len()).await?;
            }
            match header.kind {
                Kind::Write => self.take_write(header).await?,
                Kind::Read => {
                    let table = self.buffer.filled()[..header.table_len()].to_vec();
                    self.buffer.consume(table.len());
                    self.lane.owe(|owed| owed.reads.push_back((header, table)))?;
                }
                Kind::Data => self.take_data(header).await?,
                Kind::Done => self.take_done(header)?,
                Kind::Moving => {}
            }
        }
    }

    async fn take_write(&mut self, header: Header) -> Result<()> {
        let table = Table::decode(&header, self.buffer.filled())?;
        let checked = Request::check(&self.lane.grants, table, Access::Write);
        let checked = checked.map(|request| request.place(&mut self.scatter));
        self.buffer.consume(header.table_len());
        let result = match checked {
            Ok(()) => self.land().await?.then_some(()).ok_or(ErrorKind::Revoked),
            Err(refusal) => {
                tracing::debug!(?refusal, "refused a write");
                self.discard(header.bytes as usize).await?;
                Err(refusal)
            }
        };
        let done = Header::done(header.tag, result.err().map_or(0, fault::code_of));
        self.lane.owe(|owed| owed.done.push(done))
    }

    async fn take_data(&mut self, header: Header) -> Result<()> {
        let slice = self.lane.sent.borrow_mut().take(header.tag)?;
        if slice.job.remote_access() != Access::Read || slice.cut.bytes() != u64::from(header.bytes)
        {
            return Err(Error::protocol("data that does not match its request"));
        }
        slice.place(&mut self.scatter);
        // If it was the transfer's own gate that closed, it has its error already.
        let landed = self.land().await;
        match landed {
            Ok(whole) => slice.finish(whole.then_some(()).ok_or_else(Memory::deregistered)),
            // It goes again on the lane's successor.
            Err(_) => self.lane.sent.borrow_mut().insert(slice),
        }
        landed.map(drop)
    }

    fn take_done(&mut self, header: Header) -> Result<()> {
        let slice = self.lane.sent.borrow_mut().take(header.tag)?;
        match (header.status, slice.job.remote_access()) {
            (0, Access::Write) => slice.finish(Ok(())),
            (0, _) => return Err(Error::protocol("a read was answered without its data")),
            (code, _) => slice.finish(Err(fault::refusal(code))),
        }
        Ok(())
    }

    /// Moves a payload to where `scatter` says. False if a gate closed, and the rest was discarded.
    async fn land(&mut self) -> Result<bool> {
        let (total, staged) = (self.scatter.remaining(), is_staged(&self.scatter));
        while self.scatter.remaining() > 0 {
            if staged {
                self.fill_up_to(1, LARGE).await?;
            } else if self.buffer.len() == 0 && self.drained {
                self.lane.socket.ready(Direction::In).await.map_err(broken)?;
            }
            if !self.scatter.enter() {
                break;
            }
            let buffered = self.buffer.len().min(self.scatter.remaining());
            if buffered > 0 {
                self.scatter.copy_in(&self.buffer.filled()[..buffered]);
                self.buffer.consume(buffered);
            } else {
                self.receive(true, SMALL).await?;
            }
            self.scatter.leave();
        }
        let unplaced = self.scatter.remaining();
        self.scatter.clear();
        self.lane.ledger.bytes_received.fetch_add((total - unplaced) as u64, Ordering::Relaxed);
        self.discard(unplaced).await?;
        Ok(unplaced == 0)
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

    /// Reads little further than `len`, since a payload that follows may be bound straight for its place.
    async fn fill(&mut self, len: usize) -> Result<()> {
        self.fill_up_to(len, len.max(SMALL)).await
    }

    async fn fill_up_to(&mut self, least: usize, most: usize) -> Result<()> {
        while self.buffer.len() < least {
            self.receive(false, most).await?;
            if self.buffer.len() < least && self.drained {
                self.lane.socket.ready(Direction::In).await.map_err(broken)?;
            }
        }
        Ok(())
    }

    /// One call: into the leased scatter if `in_place`, then into the buffer until it holds `most`.
    async fn receive(&mut self, in_place: bool, most: usize) -> Result<()> {
        let Lane { socket, driver, status, .. } = self.lane;
        // A socket that is shut down still gives what it had queued.
        if status.stopped.is_cancelled() {
            return Err(Error::engine_stopped());
        }
        let room = self.buffer.make_room(most, driver);
        let mut nowhere = Scatter::default();
        let scatter = if in_place { &mut self.scatter } else { &mut nowhere };
        let moved = socket.receive(scatter, &mut self.buffer, room).await.map_err(broken)?;
        self.scatter.leave();
        self.drained = moved.drained;
        self.lane.share_thread(moved.bytes).await;
        if moved.bytes == 0 {
            return Ok(());
        }
        status.bytes_in.fetch_add(moved.bytes as u64, Ordering::Relaxed);
        // `most` is small only between frames, or in place.
        if moved.drained && (in_place || most > SMALL) {
            let now = Instant::now();
            if now - *self.waiting_since.get_or_insert(now) >= SIGN_OF_LIFE {
                self.waiting_since = Some(now);
                self.lane.owe(|owed| owed.sign_of_life = true)?;
            }
        }
        Ok(())
    }
}
