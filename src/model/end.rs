//! One end of a connection: its protocol, and what an actor and a lane would do around it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::config::Config;
use crate::descriptor::Access;
use crate::error::ErrorKind;
use crate::id::EngineId;
use crate::memory::{Grants, Issued, Memory, Plan, Request, Scatter, Target};
use crate::protocol::{Event, Job, Ledger, Protocol, Rhythm, Shape, Ticket, Work};
use crate::sync::Gate;
use crate::wire::frame::{HEADER, Header, Kind, Table};

pub(super) const LANES: usize = 3;

pub(super) struct End {
    pub(super) grants: Arc<Grants>,
    pub(super) memory: Arc<Memory>,
    pub(super) protocol: Protocol,
    ledger: Arc<Ledger>,
    events: flume::Receiver<Event>,
    next_job: u64,
}

impl End {
    pub(super) fn new(id: u128, len: u64) -> Self {
        let (grants, (tell, events)) = (Grants::new(EngineId(id)), flume::unbounded());
        let memory = Arc::new(Memory::allocate(&grants, len).expect("it is small"));
        // Finding the defaults reads /proc, which would take most of the time.
        static CONFIG: std::sync::LazyLock<Config> = std::sync::LazyLock::new(Config::default);
        let protocol = Protocol::new(Arc::clone(&grants), &CONFIG);
        Self {
            grants,
            memory,
            protocol,
            ledger: Ledger::new("peer".into(), tell),
            events,
            next_job: 0,
        }
    }

    pub(super) fn link_up(&mut self, peer: EngineId, now: Instant) {
        let shape = Shape {
            shards: LANES,
            width: LANES - 1,
            slice_bytes: 16,
            window: 32,
            within_process: false,
        };
        self.protocol.link_up(
            peer,
            shape,
            Duration::from_secs(20),
            if peer < self.grants.engine() { Rhythm::Leads(now) } else { Rhythm::Follows },
            now,
        );
        self.protocol.link_ready(now);
    }

    pub(super) fn grant(&self, start: u64, len: u64) -> Issued {
        let target = Target::Range { memory: Arc::clone(&self.memory), start, len };
        self.grants.issue(target, Access::ReadWrite, Gate::new(), None).expect("there are few")
    }

    pub(super) fn start(
        &mut self,
        work: Work,
        plan: Plan,
        notice: Option<Vec<u8>>,
        now: Instant,
    ) -> Arc<Job> {
        self.take_events(now);
        self.next_job += 1;
        let job = Arc::new(Job::new(self.next_job, work, plan, notice, Arc::clone(&self.ledger)));
        self.protocol.submit(Ticket(Arc::clone(&job)), now);
        job
    }

    pub(super) fn take_events(&mut self, now: Instant) {
        for event in self.events.try_iter() {
            match event {
                Event::Answered { job, shard, bytes, result } => {
                    self.protocol.slice_answered(job, shard, bytes, result, now)
                }
                Event::Cancelled(job) => self.protocol.cancelled(job),
                Event::GpuEventEnded(job) => self.protocol.event_ended(job, now),
                Event::Departed(ticket) => self.protocol.departed(ticket, now),
                Event::ShardLost { .. } | Event::ShortcutTaken | Event::Nudge => {}
            }
        }
    }

    /// Carries out a request, and gives what it read. A write's payload may be cut short.
    pub(super) fn serve(&self, frame: &[u8]) -> Result<Vec<u8>, ErrorKind> {
        let header = Header::decode(frame.first_chunk().ok_or(ErrorKind::Protocol)?)
            .map_err(|error| error.kind())?;
        let (table, payload) =
            frame[HEADER..].split_at_checked(header.table_len()).ok_or(ErrorKind::Protocol)?;
        let access = match header.kind {
            Kind::Write => Access::Write,
            Kind::Read => Access::Read,
            _ => return Err(ErrorKind::Protocol),
        };
        let (mut scatter, mut read) = (Scatter::default(), Vec::new());
        Request::check(
            &self.grants,
            Table::decode(&header, table).map_err(|error| error.kind())?,
            access,
        )?
        .place(&mut scatter);
        scatter.enter().then_some(()).ok_or(ErrorKind::Revoked)?;
        match access {
            Access::Write => scatter.copy_in(&payload[..payload.len().min(header.bytes as usize)]),
            _ => scatter.copy_out(&mut read, header.bytes as usize),
        }
        Ok(read)
    }

    pub(super) fn contents(&self, offset: u64, len: u64) -> Vec<u8> {
        let mut bytes = vec![0; len as usize];
        self.memory.copy_out(offset, &mut bytes).expect("it is in bounds");
        bytes
    }
}
