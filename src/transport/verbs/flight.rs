//! A slice on its way through the transport, and the cursor that turns it into work requests.

use std::sync::Arc;

use super::ffi::{Chain, Span};
use crate::descriptor::Access;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Memory;
use crate::protocol::Slice;
use crate::sync::{Gate, Lease};
use crate::wire::fault;
use crate::wire::keys::{KeyMap, Segment};
use crate::wire::slicing::Cut;

/// A slice under which this many rails fail may itself be the cause.
const ATTEMPTS: u32 = 4;

/// The keys to a range of the peer's memory, good until the gate is quiet.
pub(super) struct Hold {
    pub(super) access: Access,
    pub(super) map: KeyMap,
    pub(super) gate: Arc<Gate>,
}

/// A hold on one slice's payload, given back when this is dropped.
pub(super) struct Loan(pub(super) Arc<Hold>);

impl Drop for Loan {
    fn drop(&mut self) {
        self.0.gate.close();
    }
}

/// A slice, with what it keeps from one attempt to the next.
pub(super) struct Parcel {
    pub(super) slice: Slice,
    pub(super) loan: Option<Loan>,
    /// How many rails have failed under it.
    failures: u32,
    /// Why it cannot go by RDMA.
    pub(super) barred: Option<Error>,
    /// On the link's gate, so that stopping can wait for the last answer.
    lease: Lease,
}

impl Parcel {
    pub(super) fn new(slice: Slice, lease: Lease) -> Self {
        Self { slice, loan: None, failures: 0, barred: None, lease }
    }

    pub(super) fn bar(self, reason: Error) -> Self {
        Self { barred: Some(reason), ..self }
    }

    pub(super) fn is_unwanted(&self) -> bool {
        self.slice.job.gate().is_closed()
    }

    pub(super) fn finish(self, result: Result<()>) {
        drop(self.loan);
        self.slice.finish(result);
        drop(self.lease);
    }

    /// If it was the transfer's own gate that closed, it has its error already.
    pub(super) fn give_up(self) {
        self.finish(Err(Memory::deregistered()));
    }
}

/// The holds of a slice, by the numbers that its transfer gives its grants.
pub(super) type HoldsByGrant = foldhash::HashMap<u32, Arc<Hold>>;

/// One attempt, with every lease that it needs.
pub(super) struct Flight {
    /// On the transfer and its regions.
    near_leases: Vec<Lease>,
    /// On the holds. Our queue pair's end is no fence for these, since packets may be on their way.
    far_leases: Vec<Lease>,
    holds: HoldsByGrant,
    rest: Cut,
    /// The NICs that are far from the memory, at our end and at the peer's.
    pub(super) far: (u16, u16),
    /// How many sweeps have found a lease recalled.
    recalled_for: u32,
    out_of_bounds: bool,
    pub(super) parcel: Parcel,
}

/// The bytes that a chain must end by reading: the last that it wrote to each of the peer's devices.
///
/// The peer's NIC acknowledges a WRITE before the bytes reach memory. A READ cannot pass them, but PCIe
/// orders it only behind the writes that take its own path.
#[derive(Default)]
pub(super) struct Flushes(Vec<(Option<u32>, Span)>);

impl Flushes {
    /// How many READs the chain needs if it also writes to `device`.
    fn count_with(&self, device: Option<u32>) -> usize {
        self.0.iter().filter(|(its, _)| *its != device).count() + 1
    }

    /// Ends a run of requests that wrote to `device`.
    fn note(&mut self, device: Option<u32>, chain: &mut Chain) {
        if let Some(last) = chain.last_remote_byte() {
            self.0.retain(|(its, _)| *its != device);
            self.0.push((device, last));
        }
        chain.end_request();
    }

    pub(super) fn drain(&mut self) -> impl Iterator<Item = Span> {
        self.0.drain(..).map(|(_, last)| last)
    }
}

/// How one queue pair cuts work into requests and chains.
pub(super) struct Rules {
    pub(super) local_nic: usize,
    pub(super) remote_nic: usize,
    /// Of one chain, with its flushes.
    pub(super) requests: usize,
    pub(super) chain_bytes: u64,
    /// A block is cut into pieces of this length, until at most `uncut_bytes` are left.
    pub(super) piece_bytes: u64,
    pub(super) uncut_bytes: u64,
}

impl Flight {
    /// `holds` is empty if the parcel has a loan. It gives the parcel back if a gate is closed.
    pub(super) fn new(
        parcel: Parcel,
        regions: &[Arc<Memory>],
        holds: HoldsByGrant,
    ) -> Result<Box<Self>, Box<Parcel>> {
        let far_holds = || holds.values().chain(parcel.loan.as_ref().map(|loan| &loan.0));
        let near = regions.iter().map(|memory| memory.gate()).chain([parcel.slice.job.gate()]);
        let (Some(near_leases), Some(far_leases)) =
            (near.map(Gate::enter).collect(), far_holds().map(|hold| hold.gate.enter()).collect())
        else {
            return Err(Box::new(parcel));
        };
        let far = (
            regions
                .iter()
                .flat_map(|memory| memory.keys())
                .fold(0, |far, keys| far | keys.local.far),
            far_holds().fold(0, |far, hold| far | hold.map.far),
        );
        let (rest, mut parcel) = (parcel.slice.cut, parcel);
        parcel.slice.was_posted = true;
        Ok(Box::new(Self {
            near_leases,
            far_leases,
            holds,
            rest,
            far,
            recalled_for: 0,
            out_of_bounds: false,
            parcel,
        }))
    }

    pub(super) fn bytes(&self) -> u64 {
        self.parcel.slice.cut.bytes()
    }

    pub(super) fn writes(&self) -> bool {
        self.parcel.slice.job.remote_access() == Access::Write
    }

    /// Counts the calls since somebody has wanted a lease back.
    pub(super) fn note_recall(&mut self, counts: bool) -> u32 {
        if self.near_leases.iter().chain(&self.far_leases).any(Lease::is_recalled) {
            self.recalled_for = (self.recalled_for + u32::from(counts)).max(1);
        }
        self.recalled_for
    }

    /// For a queue pair that could not be destroyed.
    pub(super) fn break_gates(&self) {
        self.near_leases.iter().for_each(|lease| lease.gate().mark_broken());
    }

    /// Call it once the queue pair is destroyed.
    pub(super) fn leave_local_memory(&mut self) {
        self.near_leases.clear();
    }

    /// Call it once both ends of its queue pair are destroyed, because of `fault` if there was one.
    pub(super) fn strand(self, fault: Option<&Error>) -> Parcel {
        let mut parcel = self.parcel;
        parcel.failures += u32::from(fault.is_some());
        parcel.barred = fault.filter(|_| parcel.failures >= ATTEMPTS).map(|fault| {
            Error::new(
                ErrorKind::ConnectionLost,
                format!("RDMA failed {ATTEMPTS} times, last from {}", fault.message()),
            )
        });
        parcel
    }

    /// Call it once nothing of it can be running. No outcome means that it was stopped half-way.
    pub(super) fn end(self) -> (Parcel, Option<Result<()>>) {
        let refused = || Err(fault::refused(ErrorKind::OutOfBounds));
        (
            self.parcel,
            if self.rest.bytes() == 0 { Some(Ok(())) } else { self.out_of_bounds.then(refused) },
        )
    }

    /// Adds requests until the chain is full, and counts their `bytes`. True if there is no more to post.
    pub(super) fn add_to(
        &mut self,
        chain: &mut Chain,
        flushes: &mut Flushes,
        rules: &Rules,
        bytes: &mut u64,
    ) -> bool {
        if self.recalled_for > 0 || self.parcel.is_unwanted() {
            return true;
        }
        chain.end_request();
        let (plan, writes, budget) =
            (&self.parcel.slice.job.plan, self.writes(), rules.chain_bytes - *bytes);
        let (loan, position) = (self.parcel.loan.as_ref(), self.bytes() - self.rest.bytes());
        let (mut room, mut most_requests) = (budget, rules.requests - flushes.0.len());
        // The peer's device that the latest requests write to.
        let mut written = None;
        // Looking a segment up costs more than a block does, so the last ones are kept.
        let (mut tables, mut near, mut far) = (None, Segment::default(), Segment::default());
        'chain: for group in self.rest.groups(plan.list()) {
            if tables.replace((group.region, group.grant)) != Some((group.region, group.grant)) {
                (near, far) = Default::default();
            }
            let may_inline = plan.region(group.region).is_plain();
            for ((mut here, mut left), (there, _)) in group.local().zip(group.remote()) {
                let mut there = if loan.is_some() { position + (budget - room) } else { there };
                while left > 0 {
                    if !near.holds(here) {
                        let keys = plan.region(group.region).keys().ok();
                        near = keys
                            .and_then(|keys| keys.local.segment(here, rules.local_nic))
                            .expect("the block lies in a registered region");
                    }
                    if !far.holds(there) {
                        let hold = loan.map_or_else(|| &self.holds[&group.grant], |loan| &loan.0);
                        let Some(segment) = hold.map.segment(there, rules.remote_nic) else {
                            self.out_of_bounds = true;
                            break 'chain;
                        };
                        far = segment;
                        if writes && written != Some(hold.map.gpu) {
                            written
                                .replace(hold.map.gpu)
                                .inspect(|&last| flushes.note(last, chain));
                            most_requests =
                                rules.requests.saturating_sub(flushes.count_with(hold.map.gpu));
                        }
                    }
                    let piece = if left <= rules.uncut_bytes { left } else { rules.piece_bytes };
                    let len = piece.min(near.end - here).min(far.end - there).min(room);
                    let local = Span { address: near.address_of(here), key: near.key };
                    let remote = Span { address: far.address_of(there), key: far.key };
                    if len == 0 {
                        break 'chain;
                    } else if !chain.join(local, remote, len as u32, rules.piece_bytes) {
                        if chain.len() >= most_requests {
                            break 'chain;
                        }
                        chain.push(writes, local, remote, len as u32);
                    }
                    if !may_inline {
                        chain.forbid_inline();
                    }
                    (here, there, left, room) = (here + len, there + len, left - len, room - len);
                }
            }
        }
        *bytes += budget - room;
        self.rest.skip(plan.list(), budget - room);
        written.inspect(|&last| flushes.note(last, chain));
        self.rest.bytes() == 0 || self.out_of_bounds
    }
}
