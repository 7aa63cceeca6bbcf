//! The initiator's keys to the peer's memory. Only the connection actor touches them.
//!
//! A grant's keys are requested on first use, and kept until the peer recalls them. For a message, a file
//! or thousands of scattered blocks, each slice requests keys of its own. Either kind of request has a
//! number, the *hold*, by which the keys are later recalled and released.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;

use super::{InitiatorEvent, InitiatorWork};
use crate::config::Transport;
use crate::error::{Error, ErrorKind, Result};
use crate::id::GrantId;
use crate::interner::Interner;
use crate::limits;
use crate::sync::Gate;
use crate::transport::rdma::attempt::{Attempt, KeysByGrant, PendingSlice, RemoteKeys, SliceKeys};
use crate::transport::rdma::keys::RegionKeys;
use crate::transport::rdma::messages::{KeyReply, ToTarget};
use crate::wire::fault;

#[derive(Default)]
pub(super) struct KeyCache {
    known: HashMap<GrantId, CachedKeys>,
    /// Grants that are being resolved, with the slices that wait for each.
    asking: HashMap<GrantId, Vec<PendingSlice>>,
    unasked: VecDeque<GrantId>,
    resolves: HashMap<u64, GrantId>,
    held: HashMap<u64, GrantId>,
    awaiting_keys: VecDeque<PendingSlice>,
    /// The holds for single slices, each with its slice's length.
    slice_keys: HashMap<u64, (u64, SliceKeysStage)>,
    slice_key_bytes: u64,
    /// Whether a slice's keys were released since the last tick. That counts as progress for the slices
    /// in `awaiting_keys`.
    has_released: bool,
    next_hold: u64,
}

enum CachedKeys {
    Direct(Arc<RemoteKeys>),
    PerSlice,
    Unregistered(Error),
}

enum SliceKeysStage {
    /// The request has been sent. The slice is `None` if it was given up meanwhile.
    Asked(Option<PendingSlice>),
    Granted(Arc<Gate>),
}

impl KeyCache {
    /// Makes an attempt of the slice, if its keys are known. Otherwise the slice waits here for them,
    /// goes back to `work` as refused, or fails.
    pub(super) fn attach_keys(
        &mut self,
        mut pending: PendingSlice,
        transport: Transport,
        work: &mut InitiatorWork,
    ) -> Option<Box<Attempt>> {
        let (job, cut) = (Arc::clone(&pending.slice.job), pending.slice.cut);
        let (mut regions, mut grants) = (Interner::default(), Interner::default());
        for group in cut.groups(job.plan.list()) {
            regions.index(group.region, || Arc::clone(job.plan.region(group.region)));
            grants.index(group.grant, || group.grant);
        }
        pending.refusal =
            regions.values().iter().find_map(|memory| RegionKeys::of(memory, transport).err());
        pending.slice_keys.take_if(|slice_keys| slice_keys.0.gate.is_closed());
        let (mut keys, mut missing, mut needs_slice_keys) =
            (KeysByGrant::default(), None, pending.slice.message.is_some());
        for &index in if needs_slice_keys { &[] } else { grants.values() } {
            let grant = job.plan.grant(index);
            match self.known.get(&grant) {
                Some(CachedKeys::Direct(remote)) if remote.access.allows(job.remote_access()) => {
                    _ = keys.insert(index, Arc::clone(remote))
                }
                Some(CachedKeys::PerSlice) => needs_slice_keys = true,
                Some(CachedKeys::Direct(_)) => {
                    pending.finish(Err(fault::refused(ErrorKind::AccessDenied)));
                    return None;
                }
                Some(CachedKeys::Unregistered(reason)) => pending.refusal = Some(reason.clone()),
                None => {
                    if let Entry::Vacant(place) = self.asking.entry(grant) {
                        place.insert(Vec::new());
                        self.unasked.push_back(grant);
                    }
                    missing = Some(grant);
                }
            }
        }
        if pending.refusal.is_some() {
            work.unrouted.push_back(pending);
        } else if let Some(grant) = missing {
            // Wait on the last grant that is missing. Answers come in order, so the others are usually
            // known by then.
            self.asking.entry(grant).or_default().push(pending);
        } else if needs_slice_keys && pending.slice_keys.is_none() {
            self.awaiting_keys.push_back(pending);
        } else {
            if needs_slice_keys {
                keys.clear();
            }
            // Only this thread closes the gate of remote keys, and these were open just now. So a failure
            // means that a local gate has closed.
            return Attempt::new(pending, transport, regions.values(), keys)
                .map_err(|pending| pending.give_up())
                .ok();
        }
        None
    }

    /// Sends as many of the waiting requests for keys as the limits allow.
    pub(super) fn ask(&mut self, work: &mut InitiatorWork) {
        while self.resolves.len() < limits::OPEN_RESOLVES
            && let Some(grant) = self.unasked.pop_front()
        {
            self.next_hold += 1;
            self.resolves.insert(self.next_hold, grant);
            work.messages.push(ToTarget::Resolve { hold: self.next_hold, grant });
        }
        while self.slice_keys.len() < limits::SLICE_KEYS
            && let Some(pending) = self.awaiting_keys.pop_front_if(|pending| {
                self.slice_key_bytes + pending.slice.cut.bytes() <= limits::SLICE_KEY_BYTES
            })
        {
            let (bytes, mut frame) = (pending.slice.cut.bytes(), Vec::new());
            pending.slice.encode_request(0, &mut frame);
            (self.next_hold, self.slice_key_bytes) =
                (self.next_hold + 1, self.slice_key_bytes + bytes);
            self.slice_keys.insert(self.next_hold, (bytes, SliceKeysStage::Asked(Some(pending))));
            work.messages.push(ToTarget::ResolveSlice { hold: self.next_hold, frame });
        }
    }

    /// Takes the peer's answer to a request for keys. The peer has `nics` NICs. An error ends the link.
    pub(super) fn answered(
        &mut self,
        hold: u64,
        reply: Result<KeyReply>,
        nics: usize,
        work: &mut InitiatorWork,
    ) -> Result<()> {
        let known = match reply {
            Ok(KeyReply::Direct { map, .. }) if !map.is_sound(nics) => {
                return Err(Error::protocol("a malformed map of keys"));
            }
            Ok(KeyReply::Direct { access, map }) => {
                Ok(CachedKeys::Direct(Arc::new(RemoteKeys { access, map, gate: Gate::new() })))
            }
            Ok(KeyReply::PerSlice {}) => Ok(CachedKeys::PerSlice),
            Ok(KeyReply::Unregistered { fault }) => Ok(CachedKeys::Unregistered(
                fault.into_error("the peer's memory is not registered for RDMA"),
            )),
            Err(error) => Err(error),
        };
        let Some(grant) = self.resolves.remove(&hold) else {
            return self.slice_resolved(hold, known, work);
        };
        let waiting = self.asking.remove(&grant).unwrap_or_default();
        match known {
            Ok(known) => {
                self.known.insert(grant, known);
                self.held.insert(hold, grant);
                work.unrouted.extend(waiting);
            }
            Err(error) if error.kind() == ErrorKind::LimitExceeded => {
                work.unrouted
                    .extend(waiting.into_iter().map(|pending| pending.refused(error.clone())));
            }
            Err(error) => {
                for pending in waiting {
                    let refusal = pending.slice.refused_on_arrival(error.clone());
                    pending.finish(Err(refusal));
                }
            }
        }
        Ok(())
    }

    fn slice_resolved(
        &mut self,
        id: u64,
        known: Result<CachedKeys>,
        work: &mut InitiatorWork,
    ) -> Result<()> {
        let Some((bytes, SliceKeysStage::Asked(pending))) = self.slice_keys.remove(&id) else {
            return Err(Error::protocol("keys that nobody asked for"));
        };
        match known {
            Ok(CachedKeys::Direct(remote)) => {
                self.slice_keys
                    .insert(id, (bytes, SliceKeysStage::Granted(Arc::clone(&remote.gate))));
                release_when_quiet(id, &remote.gate, work);
                let slice_keys = Some(SliceKeys(remote));
                work.unrouted.extend(pending.map(|mut pending| {
                    pending.slice_keys = slice_keys;
                    pending
                }));
            }
            Ok(_) => return Err(Error::protocol("a slice was resolved without keys")),
            Err(error) => {
                self.slice_key_bytes -= bytes;
                match pending {
                    Some(pending) if error.kind() == ErrorKind::Unsupported => {
                        work.unrouted.push_back(pending.refused(error));
                    }
                    Some(pending) => pending.finish(Err(error)),
                    None => {}
                }
            }
        }
        Ok(())
    }

    /// Stops using a hold's keys, and releases them once no attempt has them. True if some still do. An
    /// unknown hold has been released already.
    pub(super) fn recall(&mut self, id: u64, work: &mut InitiatorWork) -> bool {
        let known = self.held.remove(&id).and_then(|grant| self.known.remove(&grant));
        let gate = match (self.slice_keys.get(&id), known) {
            (Some((_, SliceKeysStage::Granted(gate))), _) => Arc::clone(gate),
            (_, Some(CachedKeys::Direct(remote))) => {
                release_when_quiet(id, &remote.gate, work);
                Arc::clone(&remote.gate)
            }
            (_, Some(_)) => {
                work.messages.push(ToTarget::Release { hold: id });
                return false;
            }
            (_, None) => return false,
        };
        gate.close();
        !gate.is_quiet()
    }

    pub(super) fn release(&mut self, hold: u64, work: &mut InitiatorWork) {
        if let Some((bytes, _)) = self.slice_keys.remove(&hold) {
            (self.slice_key_bytes, self.has_released) = (self.slice_key_bytes - bytes, true);
        }
        work.messages.push(ToTarget::Release { hold });
    }

    /// Gives up the waiting slices of transfers that have ended, since the peer may never send their
    /// keys.
    pub(super) fn tick(&mut self, now: Instant) {
        if std::mem::take(&mut self.has_released) {
            self.awaiting_keys.iter().for_each(|pending| pending.slice.job.note_progress(now));
        }
        for waiting in self.asking.values_mut() {
            waiting.extract_if(.., |pending| pending.is_unwanted()).for_each(PendingSlice::give_up);
        }
        for _ in 0..self.awaiting_keys.len() {
            match self.awaiting_keys.pop_front() {
                Some(pending) if pending.is_unwanted() => pending.give_up(),
                pending => self.awaiting_keys.extend(pending),
            }
        }
        for (_, stage) in self.slice_keys.values_mut() {
            if let SliceKeysStage::Asked(pending) = stage
                && let Some(unwanted) = pending.take_if(|pending| pending.is_unwanted())
            {
                unwanted.give_up();
            }
        }
    }
}

fn release_when_quiet(id: u64, gate: &Arc<Gate>, work: &InitiatorWork) {
    let mut watch = gate.watch();
    work.tasks.push(std::future::poll_fn(move |cx| {
        watch.poll_quiet(cx).map(|()| Some(InitiatorEvent::Drained(id)))
    }));
}
