//! One simulated end of a connection: its `Protocol`, and what an actor and a lane would do around it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::config::Config;
use crate::error::ErrorKind;
use crate::id::EngineId;
use crate::memory::{CheckedRequest, GrantTarget, Grants, IssuedGrant, Memory, Plan, Scatter};
use crate::protocol::{
    CompletionGuard, ConnectionShared, Event, HeartbeatRole, Job, Protocol, SliceLimits, Work,
};
use crate::sync::Gate;
use crate::wire::{Access, ExtentTable, FrameKind, HEADER, Header};

pub(super) const LANES: usize = 3;

pub(super) struct End {
    pub(super) grants: Arc<Grants>,
    pub(super) memory: Arc<Memory>,
    pub(super) protocol: Protocol,
    shared: Arc<ConnectionShared>,
    events: flume::Receiver<Event>,
    next_job: u64,
}

impl End {
    pub(super) fn new(id: u128, len: u64) -> Self {
        let (grants, (tell, events)) = (Grants::new(EngineId(id)), flume::unbounded());
        let memory = Arc::new(Memory::allocate(&grants.allocator, len).expect("it is small"));
        // Finding the defaults reads /proc, which would take most of a run's time, so it is done once.
        static CONFIG: std::sync::LazyLock<Config> = std::sync::LazyLock::new(Config::default);
        let protocol = Protocol::new(Arc::clone(&grants), &CONFIG);
        let shared =
            ConnectionShared::new("peer".into(), tell, &crate::protocol::EngineMeter::new(&grants));
        Self { grants, memory, protocol, shared, events, next_job: 0 }
    }

    pub(super) fn link_up(&mut self, peer: EngineId, now: Instant) {
        let shape = SliceLimits {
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
            if peer < self.grants.engine() {
                HeartbeatRole::Leads(now)
            } else {
                HeartbeatRole::Follows
            },
            now,
        );
        self.protocol.link_ready(now);
    }

    pub(super) fn grant(&self, start: u64, len: u64) -> IssuedGrant {
        let target = GrantTarget::Range { memory: Arc::clone(&self.memory), start, len };
        self.grants
            .issue(target, Access::ReadWrite, Gate::new(), Vec::new())
            .expect("there are few")
    }

    pub(super) fn start(
        &mut self,
        work: Work,
        plan: Plan,
        notification: Option<Vec<u8>>,
        now: Instant,
    ) -> Arc<Job> {
        self.take_events(now);
        self.next_job += 1;
        let job = Arc::new(Job::new(
            self.next_job,
            work,
            plan,
            notification,
            Arc::clone(&self.shared),
            now,
        ));
        self.protocol.submit(CompletionGuard(Arc::clone(&job)), now);
        job
    }

    pub(super) fn take_events(&mut self, now: Instant) {
        self.events.try_iter().for_each(|event| self.protocol.handle_event(event, now));
    }

    /// Carries out a request frame, and gives the bytes that it read. A write's payload may be
    /// incomplete.
    pub(super) fn serve(&self, frame: &[u8]) -> Result<Vec<u8>, ErrorKind> {
        let header = Header::decode(frame.first_chunk().ok_or(ErrorKind::Protocol)?)
            .map_err(|error| error.kind())?;
        let (table, payload) =
            frame[HEADER..].split_at_checked(header.table_len()).ok_or(ErrorKind::Protocol)?;
        let access = match header.kind {
            FrameKind::Write => Access::Write,
            FrameKind::Read => Access::Read,
            _ => return Err(ErrorKind::Protocol),
        };
        let (mut scatter, mut read) = (Scatter::default(), Vec::new());
        CheckedRequest::check(
            &self.grants,
            ExtentTable::decode(&header, table).map_err(|error| error.kind())?,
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
