//! The engine's table of grants, and the published part of it that peers may search.
//!
//! One lock guards the table. Callers' threads change it, and I/O threads read it to check requests. An
//! entry in the table is not yet the right to touch memory: that takes a lease on the entry's gate.

mod file;
mod followed;
mod queries;
mod request;

use std::collections::{BTreeMap, BTreeSet, HashMap, hash_map};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};

use rustix_futex_sync::RwLock;

pub(crate) use self::file::{GrantedFile, length_of};
pub(crate) use self::followed::FollowedFile;
pub(crate) use self::request::CheckedRequest;
use super::allocator::Allocator;
use super::backing::Memory;
use super::plan::Plan;
use crate::device::EventStatus;
use crate::error::{Error, ErrorKind, Result};
use crate::id::{self, EngineId, GrantId};
use crate::limits;
use crate::sync::Gate;
use crate::wire::{Access, Descriptor, Page, Published, Query};

/// An upper bound on the encoded size of a published row, without its name.
const ROW_BYTES: usize = 96;

pub(crate) enum GrantTarget {
    Range {
        memory: Arc<Memory>,
        start: u64,
        len: u64,
    },
    /// Blocks, laid end to end.
    Blocks {
        plan: Arc<Plan>,
        /// If they are a message that is being sent, this counts the bytes that are read.
        served: Option<Arc<AtomicU64>>,
    },
    File(GrantedFile),
}

pub(crate) struct GrantEntry {
    pub(crate) descriptor: Descriptor,
    pub(crate) gate: Arc<Gate>,
    pub(crate) target: GrantTarget,
    /// The GPU events that must end before the grant is used.
    events: Vec<Arc<EventStatus>>,
}

impl GrantEntry {
    /// Fails unless the grant's GPU events have been reached. A peer that follows the protocol waits for
    /// `Ready` first, and so it is refused only if the stream has failed.
    pub(crate) fn check_ready(&self) -> Result<(), ErrorKind> {
        let is_reached = |event: &Arc<EventStatus>| matches!(event.is_reached(), Ok(true));
        self.events.iter().all(is_reached).then_some(()).ok_or(ErrorKind::Io)
    }

    /// The memory and the starting offset, if this grants a range of a region.
    pub(crate) fn range(&self) -> Option<(&Arc<Memory>, u64)> {
        let GrantTarget::Range { memory, start, .. } = &self.target else { return None };
        Some((memory, *start))
    }

    /// The regions that it reaches into.
    pub(crate) fn regions(&self) -> &[Arc<Memory>] {
        match &self.target {
            GrantTarget::Range { memory, .. } => std::slice::from_ref(memory),
            GrantTarget::Blocks { plan, .. } => plan.regions(),
            GrantTarget::File(_) => &[],
        }
    }

    /// The gates under which its bytes are touched.
    pub(crate) fn gates(&self) -> impl Iterator<Item = &Arc<Gate>> {
        self.regions().iter().map(|memory| memory.gate()).chain([&self.gate])
    }

    pub(crate) fn is_message(&self) -> bool {
        matches!(self.target, GrantTarget::Blocks { served: Some(_), .. })
    }

    /// A message is not listed by region, since its transfer fails by itself when a region is deregistered.
    fn listed_regions(&self) -> &[Arc<Memory>] {
        if self.is_message() { &[] } else { self.regions() }
    }

    fn region_keys(&self) -> impl Iterator<Item = (usize, GrantId)> {
        self.listed_regions()
            .iter()
            .map(|memory| (Arc::as_ptr(memory).addr(), self.descriptor.grant))
    }
}

pub(crate) struct Grants {
    pub(crate) allocator: Arc<Allocator>,
    table: RwLock<GrantTable>,
}

#[derive(Default)]
struct GrantTable {
    /// Each grant, with its position in `rows` if it is published.
    entries: HashMap<GrantId, (Arc<GrantEntry>, Option<u64>)>,
    by_region: BTreeSet<(usize, GrantId)>,
    rows: BTreeMap<u64, Published>,
    next_row: u64,
    withdrawn_rows: u64,
    by_name: HashMap<String, u64>,
    /// The names that follow a path.
    followed: HashMap<String, Weak<FollowedFile>>,
    /// The published ranges, by size class, address and row. Within a class lengths differ at most
    /// twofold, so a search by address looks back only that far, however the grants nest.
    by_address: BTreeSet<(u32, u64, u64)>,
}

fn address_key(descriptor: &Descriptor, row: u64) -> (u32, u64, u64) {
    (descriptor.len.max(1).ilog2(), descriptor.address, row)
}

impl Grants {
    pub(crate) fn new(engine: EngineId) -> Arc<Self> {
        Arc::new(Self { allocator: Allocator::new(engine), table: RwLock::default() })
    }

    pub(crate) fn engine(&self) -> EngineId {
        self.allocator.engine
    }

    /// Makes a grant that can be used from the end of `events` until `gate` closes.
    pub(crate) fn issue(
        self: &Arc<Self>,
        target: GrantTarget,
        access: Access,
        gate: Arc<Gate>,
        events: Vec<Arc<EventStatus>>,
    ) -> Result<IssuedGrant> {
        let (address, len) = match &target {
            GrantTarget::Range { memory, start, len } => (memory.base() as u64 + start, *len),
            GrantTarget::Blocks { plan, .. } => (0, plan.bytes()),
            GrantTarget::File(file) => (0, file.len()),
        };
        let grant = GrantId(id::random()?);
        let descriptor = Descriptor {
            engine: self.engine(),
            grant,
            access,
            address,
            len,
            follows_event: !events.is_empty(),
            is_scattered: matches!(target, GrantTarget::Blocks { .. }),
        };
        let entry = Arc::new(GrantEntry { descriptor, gate, target, events });

        let mut table = self.table.write();
        if table.entries.len() >= limits::GRANTS {
            let message = format!("an engine holds at most {} grants at once", limits::GRANTS);
            return Err(Error::over_limit(message));
        }
        // `deregister` closes the gate before it takes this lock. So either we see the closed gate, or it
        // sees this grant.
        if entry.listed_regions().iter().any(|memory| memory.gate().is_closed()) {
            return Err(Memory::deregistered());
        }
        table.by_region.extend(entry.region_keys());
        table.entries.insert(grant, (Arc::clone(&entry), None));
        Ok(IssuedGrant { grants: Arc::clone(self), entry })
    }

    pub(crate) fn get(
        &self,
        grants: impl Iterator<Item = GrantId>,
    ) -> Option<Vec<Arc<GrantEntry>>> {
        let table = self.table.read();
        grants.map(|grant| table.entries.get(&grant).map(|(entry, _)| Arc::clone(entry))).collect()
    }

    pub(crate) fn has_all(&self, mut grants: impl Iterator<Item = GrantId>) -> bool {
        let table = self.table.read();
        grants.all(|grant| table.entries.contains_key(&grant))
    }

    pub(crate) fn count(&self) -> usize {
        self.table.read().entries.len()
    }

    /// Ends once the grant's GPU events have ended, or the grant is revoked or unknown.
    pub(crate) fn await_event(&self, grant: GrantId) -> impl Future<Output = ()> + use<> {
        let table = self.table.read();
        let entry = table.entries.get(&grant).map(|(entry, _)| entry);
        let waits = entry.map(|entry| (entry.events.clone(), Gate::first_closed(entry.gates())));
        async move {
            let Some((events, revoked)) = waits else { return };
            let ended = futures::future::join_all(events.iter().map(|event| event.ended()));
            futures::future::select(ended, revoked).await;
        }
    }

    pub(super) fn follow(&self, file: &Arc<FollowedFile>) -> Result<()> {
        match self.table.write().followed.entry(file.name.clone()) {
            hash_map::Entry::Occupied(_) => Err(name_taken(&file.name)),
            hash_map::Entry::Vacant(place) => Ok(_ = place.insert(Arc::downgrade(file))),
        }
    }

    pub(super) fn unfollow(&self, name: &str) {
        self.table.write().followed.remove(name);
    }

    /// Closes `memory` to everyone, and forgets its grants. Gives the gates of those that reach into other
    /// regions too, which the caller must fence.
    pub(crate) fn deregister(&self, memory: &Arc<Memory>) -> Vec<Arc<Gate>> {
        memory.close();
        let region = Arc::as_ptr(memory).addr();
        let (mut table, mut wider) = (self.table.write(), memory.wider_gates.lock());
        let range = (region, GrantId(0))..=(region, GrantId(u128::MAX));
        let grants: Vec<GrantId> = table.by_region.range(range).map(|&(_, grant)| grant).collect();
        for grant in grants {
            let (entry, _) = &table.entries[&grant];
            wider.extend((entry.regions().len() > 1).then(|| Arc::clone(&entry.gate)));
            table.remove(grant);
        }
        wider.clone()
    }
}

fn name_taken(name: &str) -> Error {
    Error::new(ErrorKind::AlreadyExists, format!("a grant named {name:?} is already published"))
}

impl GrantTable {
    fn search(&self, query: &Query, engine: EngineId) -> Page {
        // The count starts at the random engine id, so that a restart changes the revision too.
        let revision = (engine.0 as u64).wrapping_add(self.withdrawn_rows);
        let found = match *query {
            Query::Name { ref name } => self.by_name.get(name).map(|row| &self.rows[row]),
            Query::Address { address, len, access } => self.find_address(address, len, access),
            Query::Probe {} | Query::Scratch {} | Query::Checksum { .. } => None,
            Query::List { from } => return Page { revision, ..self.page(from) },
        };
        Page { rows: found.into_iter().cloned().collect(), revision, ..Page::default() }
    }

    fn empty_file(&self, name: &str) -> Option<&Arc<GrantEntry>> {
        let (entry, _) = &self.entries[&self.rows[self.by_name.get(name)?].descriptor.grant];
        matches!(&entry.target, GrantTarget::File(file) if file.len() == 0).then_some(entry)
    }

    fn remove(&mut self, grant: GrantId) {
        self.unpublish(grant);
        if let Some((entry, _)) = self.entries.remove(&grant) {
            entry.region_keys().for_each(|key| _ = self.by_region.remove(&key));
        }
    }

    fn unpublish(&mut self, grant: GrantId) {
        let Some((entry, place)) = self.entries.get_mut(&grant) else { return };
        let Some(row) = place.take() else { return };
        self.withdrawn_rows += 1;
        self.by_address.remove(&address_key(&entry.descriptor, row));
        if let Some(Published { name: Some(name), .. }) = self.rows.remove(&row) {
            self.by_name.remove(&name);
        }
    }

    /// Finds a published grant that holds the range. Of nested grants it prefers the larger, which will
    /// serve more of the peer's later blocks.
    fn find_address(&self, address: u64, len: u64, access: Access) -> Option<&Published> {
        (len.max(1).ilog2()..u64::BITS - 1).rev().find_map(|class| {
            let lowest = address.saturating_sub(2 << class);
            let near = self.by_address.range((class, lowest, 0)..=(class, address, u64::MAX));
            near.rev().map(|(_, _, row)| &self.rows[row]).find(
                |Published { descriptor, .. }| {
                    descriptor.access.allows(access) && descriptor.offset_of(address, len).is_some()
                },
            )
        })
    }

    fn page(&self, from: u64) -> Page {
        let (mut page, mut bytes) = (Page::default(), 0);
        for (&row, published) in self.rows.range(from..) {
            if bytes > limits::CONTROL_BYTES / 2 {
                page.next = Some(row);
                break;
            }
            bytes += ROW_BYTES + published.name.as_ref().map_or(0, String::len);
            page.rows.push(published.clone());
        }
        page
    }
}

/// Keeps a grant in the table until it is dropped.
pub(crate) struct IssuedGrant {
    grants: Arc<Grants>,
    /// This reference also keeps the table from dropping the last one under its lock. That could drop the
    /// owner of lent memory, which runs the program's code.
    entry: Arc<GrantEntry>,
}

impl IssuedGrant {
    pub(crate) fn entry(&self) -> &GrantEntry {
        &self.entry
    }

    /// Publishes the grant, and unpublishes `replacing` in the same step, so that no lookup finds
    /// neither.
    pub(crate) fn publish(&self, name: Option<&str>, replacing: Option<&Self>) -> Result<()> {
        let descriptor = self.entry.descriptor;
        let table = &mut *self.grants.table.write();
        replacing.inspect(|older| table.unpublish(older.entry.descriptor.grant));
        if let Some(name) = name.filter(|&name| table.by_name.contains_key(name)) {
            return Err(name_taken(name));
        }
        let row = table.next_row;
        match table.entries.get_mut(&descriptor.grant) {
            None => return Err(Error::new(ErrorKind::Revoked, "cannot publish a revoked grant")),
            Some((_, Some(_))) => return Err(Error::invalid("the grant is already published")),
            Some((_, place)) => *place = Some(row),
        }
        table.next_row += 1;
        table.rows.insert(row, Published { name: name.map(str::to_owned), descriptor });
        table.by_name.extend(name.map(|name| (name.to_owned(), row)));
        if self.entry.range().is_some() {
            table.by_address.insert(address_key(&descriptor, row));
        }
        Ok(())
    }

    /// Hides the grant from lookups. Peers that have its descriptor can go on using it.
    pub(super) fn unpublish(&self) {
        self.grants.table.write().unpublish(self.entry.descriptor.grant);
    }

    pub(crate) fn withdraw(&self) {
        self.grants.table.write().remove(self.entry.descriptor.grant);
    }
}

impl Drop for IssuedGrant {
    fn drop(&mut self) {
        self.withdraw();
    }
}
