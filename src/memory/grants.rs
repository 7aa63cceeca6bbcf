//! The engine's table of grants, and the published part of it that peers may search.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::RwLock;

use super::places::SpareLists;
use super::{GrantedFile, Memory, Plan};
use crate::descriptor::{Access, Descriptor, Published};
use crate::error::{Error, ErrorKind, Result};
use crate::id::{self, EngineId, GrantId};
use crate::limits;
use crate::sync::Gate;
use crate::wire::control::{Page, Query};
use crate::wire::fault::{self, Fault};

/// What a row of a page takes on the wire beside its name, rounded up.
const ROW_BYTES: usize = 96;

pub(crate) enum Target {
    Range {
        memory: Arc<Memory>,
        start: u64,
        len: u64,
    },
    /// The blocks of a message that is being sent, laid end to end.
    Message {
        plan: Arc<Plan>,
        served: Arc<AtomicU64>,
    },
    File(GrantedFile),
}

pub(crate) struct Entry {
    pub(crate) descriptor: Descriptor,
    pub(crate) gate: Arc<Gate>,
    pub(crate) target: Target,
}

impl Entry {
    /// The memory and the start, if it grants a range of a region.
    pub(crate) fn range(&self) -> Option<(&Arc<Memory>, u64)> {
        let Target::Range { memory, start, .. } = &self.target else { return None };
        Some((memory, *start))
    }

    fn region_key(&self) -> Option<(usize, GrantId)> {
        self.range().map(|(memory, _)| (Arc::as_ptr(memory).addr(), self.descriptor.grant))
    }
}

pub(crate) struct Grants {
    engine: EngineId,
    table: RwLock<Table>,
    /// Here because a batch knows its engine only through its regions.
    pub(super) spare_lists: Arc<SpareLists>,
}

#[derive(Default)]
struct Table {
    /// Each grant, with its position in `rows` if it is published.
    entries: HashMap<GrantId, (Arc<Entry>, Option<u64>)>,
    by_region: BTreeSet<(usize, GrantId)>,
    rows: BTreeMap<u64, Published>,
    next_row: u64,
    withdrawn_rows: u64,
    by_name: HashMap<String, u64>,
    /// Size class, address and position. Within a class lengths differ at most twofold, so a
    /// search looks back only that far, however grants nest.
    by_address: BTreeSet<(u32, u64, u64)>,
}

fn address_key(descriptor: &Descriptor, row: u64) -> (u32, u64, u64) {
    (descriptor.len.max(1).ilog2(), descriptor.address, row)
}

impl Grants {
    pub(crate) fn new(engine: EngineId) -> Arc<Self> {
        Arc::new(Self { engine, table: RwLock::default(), spare_lists: Arc::default() })
    }

    pub(crate) fn engine(&self) -> EngineId {
        self.engine
    }

    /// Makes a grant that can be used until `gate` closes.
    pub(crate) fn issue(
        self: &Arc<Self>,
        target: Target,
        access: Access,
        gate: Arc<Gate>,
    ) -> Result<Issued> {
        let (address, len) = match &target {
            Target::Range { memory, start, len } => (memory.base() as u64 + start, *len),
            Target::Message { plan, .. } => (0, plan.bytes()),
            Target::File(file) => (0, file.len()),
        };
        let grant = GrantId(id::random()?);
        let descriptor = Descriptor { engine: self.engine, grant, access, address, len };
        let entry = Arc::new(Entry { descriptor, gate, target });

        let mut table = self.table.write();
        if table.entries.len() >= limits::GRANTS {
            let message = format!("an engine holds at most {} grants at once", limits::GRANTS);
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        // Deregistering closes the gate before it takes this lock, so no grant slips past it.
        if entry.range().is_some_and(|(memory, _)| memory.gate().is_closed()) {
            return Err(Memory::deregistered());
        }
        table.by_region.extend(entry.region_key());
        table.entries.insert(grant, (Arc::clone(&entry), None));
        Ok(Issued { grants: Arc::clone(self), entry })
    }

    pub(crate) fn get(&self, grants: impl Iterator<Item = GrantId>) -> Option<Vec<Arc<Entry>>> {
        let table = self.table.read();
        grants.map(|grant| table.entries.get(&grant).map(|(entry, _)| Arc::clone(entry))).collect()
    }

    /// Closes `memory` to everyone, and forgets its grants.
    pub(crate) fn deregister(&self, memory: &Arc<Memory>) {
        memory.gate().close();
        let region = Arc::as_ptr(memory).addr();
        let mut table = self.table.write();
        let range = (region, GrantId(0))..=(region, GrantId(u128::MAX));
        let grants: Vec<GrantId> = table.by_region.range(range).map(|&(_, grant)| grant).collect();
        grants.into_iter().for_each(|grant| table.remove(grant));
    }

    pub(crate) fn answer(&self, query: &Query) -> Page {
        let table = self.table.read();
        // Counting from the random id makes it differ from a predecessor's too.
        let revision = (self.engine.0 as u64).wrapping_add(table.withdrawn_rows);
        let found = match *query {
            Query::Name { ref name } => table.by_name.get(name).map(|row| &table.rows[row]),
            Query::Address { address, len, access } => table.find_address(address, len, access),
            Query::Probe {} => None,
            Query::List { from } => return Page { revision, ..table.page(from) },
        };
        let entry = found.map(|row| Arc::clone(&table.entries[&row.descriptor.grant].0));
        let rows = found.into_iter().cloned().collect();
        drop(table);
        // Nobody reads an empty file, so only its lookup can tell that it has grown.
        let changed = match entry.as_ref().map(|entry| &entry.target) {
            Some(Target::File(file)) if file.len() == 0 => file.check_unchanged().err(),
            _ => None,
        };
        let fault = changed.map(|kind| Fault::new(&fault::refused(kind)));
        Page { rows, next: None, fault, revision }
    }
}

impl Table {
    fn remove(&mut self, grant: GrantId) {
        let Some((entry, row)) = self.entries.remove(&grant) else { return };
        if let Some(key) = entry.region_key() {
            self.by_region.remove(&key);
        }
        let Some(row) = row else { return };
        self.withdrawn_rows += 1;
        self.by_address.remove(&address_key(&entry.descriptor, row));
        if let Some(Published { name: Some(name), .. }) = self.rows.remove(&row) {
            self.by_name.remove(&name);
        }
    }

    /// Prefers the larger of nested grants, which serves more of the asker's later blocks.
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

/// A grant's place in the table, given up when this is dropped.
pub(crate) struct Issued {
    grants: Arc<Grants>,
    /// Also keeps the table from dropping a lender, which is the caller's code, under its lock.
    entry: Arc<Entry>,
}

impl Issued {
    pub(crate) fn entry(&self) -> &Entry {
        &self.entry
    }

    pub(crate) fn publish(&self, name: Option<&str>) -> Result<()> {
        let descriptor = self.entry.descriptor;
        let table = &mut *self.grants.table.write();
        if let Some(name) = name.filter(|&name| table.by_name.contains_key(name)) {
            let message = format!("a grant named {name:?} is already published");
            return Err(Error::new(ErrorKind::AlreadyExists, message));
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

    pub(crate) fn withdraw(&self) {
        self.grants.table.write().remove(self.entry.descriptor.grant);
    }
}

impl Drop for Issued {
    fn drop(&mut self) {
        self.withdraw();
    }
}
