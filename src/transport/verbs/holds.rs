//! The initiator's keys to the peer's memory.
//!
//! A grant is resolved on first use and held until the peer recalls it. What is not one range of
//! memory, such as a message or a file, is borrowed slice by slice.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;

use super::flight::{Flight, Hold, HoldsByGrant, Loan, Parcel};
use super::initiator::{Desk, News};
use crate::descriptor::Access;
use crate::error::{Error, ErrorKind, Result};
use crate::id::GrantId;
use crate::interner::Interner;
use crate::limits;
use crate::sync::Gate;
use crate::wire::fault;
use crate::wire::rdma::{Terms, ToTarget};

#[derive(Default)]
pub(super) struct Holds {
    known: HashMap<GrantId, Known>,
    /// Grants that are being resolved, with the slices that wait for each.
    asking: HashMap<GrantId, Vec<Parcel>>,
    unasked: VecDeque<GrantId>,
    resolves: HashMap<u64, GrantId>,
    held: HashMap<u64, GrantId>,
    borrowers: VecDeque<Parcel>,
    /// Each with its bytes.
    loans: HashMap<u64, (u64, LoanStage)>,
    loan_bytes: u64,
    /// A loan has ended since the last tick.
    loans_moved: bool,
    next_hold: u64,
}

enum Known {
    Direct(Arc<Hold>),
    Borrowed,
    Unregistered(Error),
}

enum LoanStage {
    /// Without a slice if that was given up meanwhile.
    Asked(Option<Parcel>),
    Lent(Arc<Gate>),
}

impl Holds {
    /// Gives the slice ready to post. Otherwise it waits here, goes back to `desk`, or fails.
    pub(super) fn equip(&mut self, mut parcel: Parcel, desk: &mut Desk) -> Option<Box<Flight>> {
        let (job, cut) = (Arc::clone(&parcel.slice.job), parcel.slice.cut);
        let (mut regions, mut grants) = (Interner::default(), Interner::default());
        for group in cut.groups(job.plan.list()) {
            regions.index(group.region, || Arc::clone(job.plan.region(group.region)));
            grants.index(group.grant, || group.grant);
        }
        parcel.barred = regions.values().iter().find_map(|memory| memory.keys().err());
        parcel.loan.take_if(|loan| loan.0.gate.is_closed());
        let (mut holds, mut missing, mut borrows) =
            (HoldsByGrant::default(), None, parcel.slice.message.is_some());
        for &index in if borrows { &[] } else { grants.values() } {
            let grant = job.plan.grant(index);
            match self.known.get(&grant) {
                Some(Known::Direct(hold)) if hold.access.allows(job.remote_access()) => {
                    _ = holds.insert(index, Arc::clone(hold))
                }
                Some(Known::Borrowed) if job.remote_access() == Access::Read => borrows = true,
                Some(Known::Direct(_) | Known::Borrowed) => {
                    parcel.finish(Err(fault::refused(ErrorKind::AccessDenied)));
                    return None;
                }
                Some(Known::Unregistered(reason)) => parcel.barred = Some(reason.clone()),
                None => {
                    if let Entry::Vacant(place) = self.asking.entry(grant) {
                        place.insert(Vec::new());
                        self.unasked.push_back(grant);
                    }
                    missing = Some(grant);
                }
            }
        }
        if parcel.barred.is_some() {
            desk.unrouted.push_back(parcel);
        } else if let Some(grant) = missing {
            // Answers come in order, so the others are usually known by then.
            self.asking.entry(grant).or_default().push(parcel);
        } else if borrows && parcel.loan.is_none() {
            self.borrowers.push_back(parcel);
        } else {
            if borrows {
                holds.clear();
            }
            // Only this thread closes a hold's gate, so it was one of ours.
            return Flight::new(parcel, regions.values(), holds)
                .map_err(|parcel| parcel.give_up())
                .ok();
        }
        None
    }

    /// Sends the requests that there is room for.
    pub(super) fn ask(&mut self, desk: &mut Desk) {
        while self.resolves.len() < limits::OPEN_RESOLVES
            && let Some(grant) = self.unasked.pop_front()
        {
            self.next_hold += 1;
            self.resolves.insert(self.next_hold, grant);
            desk.say(ToTarget::Resolve { hold: self.next_hold, grant });
        }
        while self.loans.len() < limits::LOANS
            && let Some(parcel) = self.borrowers.pop_front_if(|parcel| {
                self.loan_bytes + parcel.slice.cut.bytes() <= limits::LOAN_BYTES
            })
        {
            let (bytes, mut frame) = (parcel.slice.cut.bytes(), Vec::new());
            parcel.slice.encode_request(0, &mut frame);
            (self.next_hold, self.loan_bytes) = (self.next_hold + 1, self.loan_bytes + bytes);
            self.loans.insert(self.next_hold, (bytes, LoanStage::Asked(Some(parcel))));
            desk.say(ToTarget::Borrow { hold: self.next_hold, frame });
        }
    }

    /// The peer, which has `nics` NICs, has answered. An error ends the link.
    pub(super) fn answered(
        &mut self,
        hold: u64,
        terms: Result<Terms>,
        nics: usize,
        desk: &mut Desk,
    ) -> Result<()> {
        let known = match terms {
            Ok(Terms::Direct { map, .. }) if !map.is_sound(nics) => {
                return Err(Error::protocol("a malformed map of keys"));
            }
            Ok(Terms::Direct { access, map }) => {
                Ok(Known::Direct(Arc::new(Hold { access, map, gate: Gate::new() })))
            }
            Ok(Terms::Borrowed {}) => Ok(Known::Borrowed),
            Ok(Terms::Unregistered { fault }) => Ok(Known::Unregistered(
                fault.into_error("the peer's memory is not registered for RDMA"),
            )),
            Err(error) => Err(error),
        };
        let Some(grant) = self.resolves.remove(&hold) else { return self.lent(hold, known, desk) };
        let waiting = self.asking.remove(&grant).unwrap_or_default();
        match known {
            Ok(known) => {
                self.known.insert(grant, known);
                self.held.insert(hold, grant);
                desk.unrouted.extend(waiting);
            }
            Err(error) if error.kind() == ErrorKind::LimitExceeded => {
                desk.unrouted.extend(waiting.into_iter().map(|parcel| parcel.bar(error.clone())));
            }
            Err(error) => {
                for parcel in waiting {
                    let refusal = parcel.slice.refused_on_arrival(error.clone());
                    parcel.finish(Err(refusal));
                }
            }
        }
        Ok(())
    }

    fn lent(&mut self, id: u64, known: Result<Known>, desk: &mut Desk) -> Result<()> {
        let Some((bytes, LoanStage::Asked(parcel))) = self.loans.remove(&id) else {
            return Err(Error::protocol("keys that nobody asked for"));
        };
        match known {
            Ok(Known::Direct(hold)) => {
                self.loans.insert(id, (bytes, LoanStage::Lent(Arc::clone(&hold.gate))));
                release_when_quiet(id, &hold.gate, desk);
                let loan = Some(Loan(hold));
                desk.unrouted.extend(parcel.map(|mut parcel| {
                    parcel.loan = loan;
                    parcel
                }));
            }
            Ok(_) => return Err(Error::protocol("a loan without keys")),
            Err(error) => {
                self.loan_bytes -= bytes;
                match parcel {
                    Some(parcel) if error.kind() == ErrorKind::Unsupported => {
                        desk.unrouted.push_back(parcel.bar(error));
                    }
                    Some(parcel) => parcel.finish(Err(error)),
                    None => {}
                }
            }
        }
        Ok(())
    }

    /// True if slices are using the hold. One that is unknown has been released already.
    pub(super) fn recall(&mut self, id: u64, desk: &mut Desk) -> bool {
        let gate = match (
            self.loans.get(&id),
            self.held.remove(&id).and_then(|grant| self.known.remove(&grant)),
        ) {
            (Some((_, LoanStage::Lent(gate))), _) => Arc::clone(gate),
            (_, Some(Known::Direct(hold))) => {
                release_when_quiet(id, &hold.gate, desk);
                Arc::clone(&hold.gate)
            }
            (_, Some(_)) => {
                desk.say(ToTarget::Release { hold: id });
                return false;
            }
            (_, None) => return false,
        };
        gate.close();
        !gate.is_quiet()
    }

    pub(super) fn release(&mut self, hold: u64, desk: &mut Desk) {
        if let Some((bytes, _)) = self.loans.remove(&hold) {
            (self.loan_bytes, self.loans_moved) = (self.loan_bytes - bytes, true);
        }
        desk.say(ToTarget::Release { hold });
    }

    /// Answers the waiting slices of transfers that have ended, since the peer may never do so.
    pub(super) fn tick(&mut self, now: Instant) {
        if std::mem::take(&mut self.loans_moved) {
            self.borrowers.iter().for_each(|parcel| parcel.slice.job.vouch(now));
        }
        for waiting in self.asking.values_mut() {
            waiting.extract_if(.., |parcel| parcel.is_unwanted()).for_each(Parcel::give_up);
        }
        for _ in 0..self.borrowers.len() {
            match self.borrowers.pop_front() {
                Some(parcel) if parcel.is_unwanted() => parcel.give_up(),
                parcel => self.borrowers.extend(parcel),
            }
        }
        for (_, stage) in self.loans.values_mut() {
            if let LoanStage::Asked(parcel) = stage {
                parcel.take_if(|parcel| parcel.is_unwanted()).into_iter().for_each(Parcel::give_up);
            }
        }
    }
}

fn release_when_quiet(id: u64, gate: &Arc<Gate>, desk: &Desk) {
    let mut watch = gate.watch();
    desk.chores.wait(std::future::poll_fn(move |cx| {
        watch.poll_quiet(cx).map(|()| Some(News::Drained(id)))
    }));
}
