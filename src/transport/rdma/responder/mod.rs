//! Our side as the target of the peer's transfers, which RDMA calls the responder. It hands the peer the keys
//! to our memory, and gets them back. Only the connection actor touches it.
//!
//! Each hold on keys has a `RemoteLease`. When that is recalled, the peer is asked to release the hold. If
//! it is overdue, all of the peer's endpoints are closed. The peer learns of new endpoints only after the
//! recall, so it never uses a recalled key on those.

mod endpoints;
mod maps;

use std::collections::{HashMap, HashSet};
use std::iter::once;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures::FutureExt;
use slab::Slab;
use tokio_util::sync::{CancellationToken, DropGuard};

use self::endpoints::TargetEndpoints;
use self::maps::{map_grant, map_slice, stage};
use super::keys::KeyMap;
use super::messages::{KeyReply, ToInitiator, ToTarget};
use super::provider::TargetEndpoint;
use super::{Rdma, not_closed};
use crate::error::{Error, ErrorKind, Result};
use crate::id::GrantId;
use crate::limits;
use crate::memory::{CheckedRequest, GrantEntry, PooledBuffer};
use crate::protocol::ConnectionShared;
use crate::runtime::{BlockingPool, TaskSet};
use crate::sync::Gate;
use crate::transport::RemoteLease;
use crate::wire::{Access, ExtentTable, Fault, FrameKind, HEADER, Header, fault};

pub(super) enum TargetEvent {
    Opened(u64, Result<(Box<dyn TargetEndpoint>, Vec<u8>)>),
    /// With whether the device has closed it.
    Closed(u64, bool),
    Staged(u64, Result<(KeyMap, Arc<PooledBuffer>)>),
    Recalled(u64),
    Overdue(u64),
    /// The peer cannot use this batch of `RdmaResponder::cut_off` any more.
    CutOff(usize),
}

pub(super) struct RdmaResponder {
    /// Before all that holds leases, so that it is dropped first.
    endpoints: TargetEndpoints,
    holds: HashMap<u64, Hold>,
    /// The bytes of each hold that is for one slice.
    slice_holds: HashMap<u64, u64>,
    /// The holds that are recalled and still have their leases.
    recalled: HashSet<u64>,
    /// Leases that end as soon as the peer's endpoints are closed.
    cut_off: Slab<Vec<RemoteLease>>,
    pub(super) tasks: TaskSet<TargetEvent>,
    pub(super) messages: Vec<ToInitiator>,
    /// The peer has shown that it is taking our bytes.
    pub(super) has_served: bool,
    /// Where granted files are read.
    blocking: BlockingPool,
    connection: Arc<ConnectionShared>,
    rdma: Arc<Rdma>,
}

enum Hold {
    /// Its bytes are being copied to a registered buffer.
    Staging,
    Staged {
        _buffer: Arc<PooledBuffer>,
    },
    /// It has no lease if it gave no keys, or once the peer has been cut off.
    InPlace {
        lease: Option<RemoteLease>,
        _watch: DropGuard,
    },
}

impl RdmaResponder {
    pub(super) fn new(
        rdma: Arc<Rdma>,
        connection: Arc<ConnectionShared>,
        blocking: BlockingPool,
    ) -> Self {
        let (holds, slice_holds, recalled, cut_off, messages, has_served) = Default::default();
        let (endpoints, tasks) = (TargetEndpoints::new(Arc::clone(&rdma)), TaskSet::new());
        Self {
            endpoints,
            holds,
            slice_holds,
            recalled,
            cut_off,
            tasks,
            messages,
            has_served,
            blocking,
            connection,
            rdma,
        }
    }

    pub(super) fn is_in_use(&self) -> bool {
        self.endpoints.any_open()
    }

    /// An error ends the link.
    pub(super) fn receive(&mut self, message: ToTarget) -> Result<()> {
        match message {
            ToTarget::Open { pair, nic, from } => {
                self.endpoints.open(pair, nic.into(), from, &self.tasks)?
            }
            ToTarget::Close { pair } => self.endpoints.close(pair, &self.tasks),
            ToTarget::Resolve { hold, .. } | ToTarget::ResolveSlice { hold, .. }
                if self.holds.contains_key(&hold) =>
            {
                return Err(Error::protocol("a hold's number was used twice"));
            }
            ToTarget::Resolve { hold, grant } => {
                let reply = self.resolve(hold, grant);
                self.answer(hold, reply);
            }
            ToTarget::ResolveSlice { hold, frame } => self.resolve_slice(hold, frame)?,
            ToTarget::Release { hold } => {
                if matches!(self.holds.remove(&hold), None | Some(Hold::Staging)) {
                    return Err(Error::protocol("a release of nothing that is held"));
                }
                self.recalled.remove(&hold);
                self.has_served |= self.slice_holds.remove(&hold).is_some();
            }
            ToTarget::Moved { written, read } => {
                self.connection.meter.bytes_received.fetch_add(written, Ordering::Relaxed);
                self.connection.meter.bytes_sent.fetch_add(read, Ordering::Relaxed);
                self.has_served = true;
            }
        }
        Ok(())
    }

    fn answer(&mut self, hold: u64, reply: Result<KeyReply>) {
        self.messages.push(match reply {
            Ok(reply) => ToInitiator::Keys { hold, reply },
            Err(error) => {
                tracing::debug!(%error, "refused a key");
                self.holds.remove(&hold);
                self.slice_holds.remove(&hold);
                ToInitiator::Denied { hold, fault: Fault::new(&error) }
            }
        });
    }

    fn resolve(&mut self, hold: u64, grant: GrantId) -> Result<KeyReply> {
        if self.holds.len() - self.slice_holds.len() >= limits::HELD_GRANTS {
            let message =
                format!("one peer may use at most {} live grants by RDMA", limits::HELD_GRANTS);
            return Err(Error::over_limit(message));
        }
        let entry = self.rdma.grants.get(once(grant)).and_then(|mut entries| entries.pop());
        let entry = entry.ok_or_else(|| fault::refused(ErrorKind::Revoked))?;
        entry.check_ready().map_err(fault::refused)?;
        let (gates, access) = (entry.gates().cloned().collect(), entry.descriptor.access);
        let reply = match map_grant(&self.rdma, &entry) {
            Ok(Some(map)) => KeyReply::Direct { access, map },
            Ok(None) => KeyReply::PerSlice {},
            Err(reason) => KeyReply::Unregistered { fault: Fault::new(&reason) },
        };
        self.hold_in_place(hold, vec![entry], gates, reply)
    }

    /// `entries` keep the memory registered, so that its keys are not given to other memory meanwhile.
    fn hold_in_place(
        &mut self,
        hold: u64,
        entries: Vec<Arc<GrantEntry>>,
        gates: Vec<Arc<Gate>>,
        reply: KeyReply,
    ) -> Result<KeyReply> {
        let lease =
            RemoteLease::take(gates, entries).ok_or_else(|| fault::refused(ErrorKind::Revoked))?;
        let recalled = lease.recalled();
        // Without keys there is nothing to wait for, and the recall only clears the peer's cache.
        let lease = matches!(reply, KeyReply::Direct { .. }).then_some(lease);
        let usual = self.rdma.config.rdma_drain_timeout;
        let overdue = lease.as_ref().map(|lease| lease.overdue(usual, limits::URGENT_DRAIN));
        let (events, released) = (self.tasks.sender(), CancellationToken::new());
        let watch = async move {
            recalled.await;
            events.send(TargetEvent::Recalled(hold));
            if let Some(overdue) = overdue {
                overdue.await;
                // As this future's result it could overtake the recall.
                events.send(TargetEvent::Overdue(hold));
            }
        };
        self.tasks.push(released.clone().run_until_cancelled_owned(watch).map(|_| None));
        self.holds.insert(hold, Hold::InPlace { lease, _watch: released.drop_guard() });
        Ok(reply)
    }

    fn resolve_slice(&mut self, hold: u64, mut frame: Vec<u8>) -> Result<()> {
        let malformed = || {
            Error::protocol("a request for a slice's keys that is malformed, or above its limits")
        };
        let header = Header::decode(frame.first_chunk().ok_or_else(malformed)?)?;
        let table = frame.split_off(HEADER);
        self.slice_holds.insert(hold, header.bytes.into());
        let access = match header.kind {
            FrameKind::Read => Access::Read,
            FrameKind::Write => Access::Write,
            _ => return Err(malformed()),
        };
        if table.len() != header.table_len()
            || self.slice_holds.len() > limits::SLICE_KEYS
            || self.slice_holds.values().sum::<u64>() > limits::SLICE_KEY_BYTES
        {
            return Err(malformed());
        }
        self.has_served = true;
        let extents = ExtentTable::decode(&header, &table)?;
        let checked = CheckedRequest::check(&self.rdma.grants, extents, access);
        let mapped = |request: CheckedRequest<'_>| {
            map_slice(&self.rdma, &request, access).map(|found| (found, request.entries().to_vec()))
        };
        match checked.map(mapped) {
            Err(refusal) => self.answer(hold, Err(fault::refused(refusal))),
            Ok(Some(((map, gates), entries))) => {
                let reply =
                    self.hold_in_place(hold, entries, gates, KeyReply::Direct { access, map });
                self.answer(hold, reply);
            }
            // This kind of error makes the initiator decline the slice.
            Ok(None) if access == Access::Write => {
                let why = "RDMA cannot write these blocks: they are too small, on several devices or not registered";
                self.answer(hold, Err(Error::unsupported(why)));
            }
            Ok(None) => {
                self.holds.insert(hold, Hold::Staging);
                let rdma = Arc::clone(&self.rdma);
                self.tasks.spawn_blocking(&self.blocking, move || {
                    TargetEvent::Staged(hold, stage(&rdma, &header, &table))
                });
            }
        }
        Ok(())
    }

    /// An error ends the link.
    pub(super) fn advance(&mut self) -> Result<()> {
        let mut is_overdue = false;
        for event in self.tasks.take() {
            match event {
                TargetEvent::Opened(id, opened) => {
                    self.messages.extend(self.endpoints.opened(id, opened, &self.tasks))
                }
                TargetEvent::Closed(id, true) => self.messages.push(self.endpoints.closed(id)),
                // The endpoint stays listed, so that `stop` finds it too.
                TargetEvent::Closed(_, false) => return Err(not_closed()),
                TargetEvent::Staged(hold, staged) => {
                    let reply = staged.map(|(map, _buffer)| {
                        self.holds.insert(hold, Hold::Staged { _buffer });
                        KeyReply::Direct { access: Access::Read, map }
                    });
                    self.answer(hold, reply);
                }
                TargetEvent::Recalled(hold) => {
                    let Some(Hold::InPlace { lease, .. }) = self.holds.get(&hold) else { continue };
                    self.recalled.extend(lease.as_ref().map(|_| hold));
                    self.messages.push(ToInitiator::Recall { hold });
                }
                TargetEvent::Overdue(hold) => is_overdue |= self.recalled.contains(&hold),
                TargetEvent::CutOff(batch) => drop(self.cut_off.remove(batch)),
            }
        }
        // A peer with no endpoint has nothing to drain.
        if is_overdue || !(self.recalled.is_empty() || self.endpoints.any_open()) {
            self.cut_peer_off();
        }
        Ok(())
    }

    fn cut_peer_off(&mut self) {
        if self.endpoints.any_open() {
            tracing::warn!(
                "the peer has not released a revoked grant in time, so its queue pairs are closed"
            );
        }
        let leases = self.recalled.drain().filter_map(|hold| match self.holds.get_mut(&hold)? {
            Hold::InPlace { lease, .. } => lease.take(),
            _ => None,
        });
        let batch = self.cut_off.insert(leases.collect());
        let fenced = self.endpoints.close_all(&self.tasks);
        // After a failure the link ends, and `stop` deals with the leases.
        self.tasks
            .push(fenced.map(move |is_fenced| is_fenced.then_some(TargetEvent::CutOff(batch))));
    }

    /// When the future ends, no byte of the peer's can land, except behind a gate that is broken.
    pub(super) async fn stop(mut self) {
        if !self.endpoints.close_all(&self.tasks).await {
            self.cut_off.iter().flat_map(|(_, leases)| leases).for_each(RemoteLease::mark_broken);
            for hold in self.holds.values() {
                if let Hold::InPlace { lease: Some(lease), .. } = hold {
                    lease.mark_broken();
                }
            }
            // The peer may also still reach the provider's own pages, and the staging buffers.
            std::mem::forget(Arc::clone(&self.rdma));
        }
    }
}
