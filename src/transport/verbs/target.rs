//! Hands the peer the keys to our memory, and gets them back.
//!
//! A hold is a lease in the peer's name. When its gate closes, the peer is asked to release it. If
//! it has not done so in time, its queue pairs are destroyed. It learns of new ones only after the
//! recall, so it never uses a recalled key on those.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};
use std::time::Instant;

use futures::channel::oneshot;
use futures::future::{Either, select};
use slab::Slab;

use super::chores::Chores;
use super::fabric::Fabric;
use super::ffi::Span;
use super::hosted::{Guest, Hosted};
use super::staging::{self, Staged};
use crate::descriptor::Access;
use crate::error::{Error, ErrorKind, Result};
use crate::id::GrantId;
use crate::limits;
use crate::memory::{Entry, Request};
use crate::protocol::Ledger;
use crate::sync::{Gate, Lease};
use crate::wire::fault::{self, Fault};
use crate::wire::frame::{HEADER, Header, Kind, Table};
use crate::wire::keys::KeyMap;
use crate::wire::rdma::{Endpoint, Terms, ToInitiator, ToTarget};

pub(super) enum News {
    Opened(u64, Result<(Guest, Endpoint, Span)>),
    Destroyed(u64),
    Staged(u64, Result<(KeyMap, Staged)>),
    Recalled(u64),
    /// The fence of a recalled hold is urgent, and has waited long enough.
    Overdue(u64),
}

pub(super) struct Target {
    /// Before all that holds leases, so that it is dropped first.
    hosted: Hosted,
    holds: HashMap<u64, Hold>,
    /// The bytes of each hold that is a loan.
    loans: HashMap<u64, u64>,
    /// In the order in which they fall due.
    recalled: VecDeque<(Instant, u64)>,
    /// Claims that end as soon as the peer's queue pairs are destroyed.
    ending: Rc<RefCell<Slab<Vec<Claim>>>>,
    chores: Chores<News>,
    pub(super) said: Vec<ToInitiator>,
    /// The peer has shown that it is taking our bytes.
    pub(super) has_served: bool,
    /// Where granted files are read.
    blocking: tokio::runtime::Handle,
    ledger: Arc<Ledger>,
    fabric: Arc<Fabric>,
}

enum Hold {
    Staging,
    Staged {
        _buffer: Staged,
    },
    /// Without a claim once the peer has been cut off.
    InPlace(Option<Claim>),
}

struct Claim {
    leases: Vec<Lease>,
    /// Keeps the memory registered, so that its keys are not given to other memory meanwhile.
    _entry: Arc<Entry>,
    /// Dropping it ends the wait on its gates.
    watching: oneshot::Sender<()>,
}

impl Claim {
    fn watch_again(&mut self) -> oneshot::Receiver<()> {
        let released;
        (self.watching, released) = oneshot::channel();
        released
    }
    /// For a peer that could not be cut off, and so keeps the use of the keys.
    fn break_gates(&self) {
        self.leases.iter().for_each(|lease| lease.gate().mark_broken());
    }
}

impl Target {
    pub(super) fn new(
        fabric: Arc<Fabric>,
        ledger: Arc<Ledger>,
        blocking: tokio::runtime::Handle,
    ) -> Self {
        let (hosted, holds, loans, recalled, ending, said, has_served) = Default::default();
        Self {
            hosted,
            holds,
            loans,
            recalled,
            ending,
            chores: Chores::new(&fabric.pools),
            said,
            has_served,
            blocking,
            ledger,
            fabric,
        }
    }

    pub(super) fn is_in_use(&self) -> bool {
        self.hosted.any_open()
    }

    /// An error ends the link.
    pub(super) fn receive(&mut self, message: ToTarget) -> Result<()> {
        match message {
            ToTarget::Open { pair, nic, from } => {
                self.hosted.open(pair, nic.into(), from, &self.fabric, &self.chores)?
            }
            ToTarget::Close { pair } => self.hosted.close(pair, &self.chores),
            ToTarget::Resolve { hold, .. } | ToTarget::Borrow { hold, .. }
                if self.holds.contains_key(&hold) =>
            {
                return Err(Error::protocol("a hold's number was used twice"));
            }
            ToTarget::Resolve { hold, grant } => {
                let terms = self.resolve(hold, grant);
                self.answer(hold, terms);
            }
            ToTarget::Borrow { hold, frame } => self.borrow(hold, frame)?,
            ToTarget::Release { hold } => {
                if matches!(self.holds.remove(&hold), None | Some(Hold::Staging)) {
                    return Err(Error::protocol("a release of nothing that is held"));
                }
                self.has_served |= self.loans.remove(&hold).is_some();
            }
            ToTarget::Moved { written, read } => {
                self.ledger.bytes_received.fetch_add(written, Ordering::Relaxed);
                self.ledger.bytes_sent.fetch_add(read, Ordering::Relaxed);
                self.has_served = true;
            }
        }
        Ok(())
    }

    fn answer(&mut self, hold: u64, terms: Result<Terms>) {
        self.said.push(match terms {
            Ok(terms) => ToInitiator::Keys { hold, terms },
            Err(error) => {
                tracing::debug!(%error, "refused a key");
                self.holds.remove(&hold);
                self.loans.remove(&hold);
                ToInitiator::Denied { hold, fault: Fault::new(&error) }
            }
        });
    }

    fn resolve(&mut self, hold: u64, grant: GrantId) -> Result<Terms> {
        if self.holds.len() - self.loans.len() >= limits::HELD_GRANTS {
            let message =
                format!("one peer may use at most {} live grants by RDMA", limits::HELD_GRANTS);
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        let entry =
            self.fabric.grants.get([grant].into_iter()).and_then(|mut entries| entries.pop());
        let entry = entry.ok_or_else(|| fault::refused(ErrorKind::Revoked))?;
        entry.check_ready().map_err(fault::refused)?;
        let mut gates = vec![Arc::clone(&entry.gate)];
        gates.extend(entry.range().map(|(memory, _)| Arc::clone(memory.gate())));
        let terms = match entry.range().map(|(memory, start)| (memory.keys(), start)) {
            None => Terms::Borrowed {},
            Some((Err(reason), _)) => Terms::Unregistered { fault: Fault::new(&reason) },
            Some((Ok(keys), start)) => {
                let mut map = KeyMap::new(self.fabric.nics.len());
                map.extend(&keys.remote, start, entry.descriptor.len);
                Terms::Direct { access: entry.descriptor.access, map }
            }
        };
        self.claim(hold, entry, &gates, matches!(terms, Terms::Direct { .. })).map(|()| terms)
    }

    /// Without keys there is nothing to wait for, and the recall only clears the peer's cache.
    fn claim(
        &mut self,
        hold: u64,
        _entry: Arc<Entry>,
        gates: &[Arc<Gate>],
        has_keys: bool,
    ) -> Result<()> {
        let leases: Option<Vec<Lease>> = gates.iter().map(Gate::enter).collect();
        let mut leases = leases.ok_or_else(|| fault::refused(ErrorKind::Revoked))?;
        leases.retain(|_| has_keys);
        let (watching, released) = oneshot::channel();
        let first = select(released, Gate::first_closed(gates.iter()));
        self.chores.wait(async move {
            matches!(first.await, Either::Right(_)).then_some(News::Recalled(hold))
        });
        self.holds.insert(hold, Hold::InPlace(Some(Claim { leases, _entry, watching })));
        Ok(())
    }

    fn borrow(&mut self, hold: u64, mut frame: Vec<u8>) -> Result<()> {
        let malformed = || Error::protocol("a loan that is malformed, or above its limits");
        let header = Header::decode(frame.first_chunk().ok_or_else(malformed)?)?;
        let table = frame.split_off(HEADER);
        self.loans.insert(hold, header.bytes.into());
        if header.kind != Kind::Read
            || table.len() != header.table_len()
            || self.loans.len() > limits::LOANS
            || self.loans.values().sum::<u64>() > limits::LOAN_BYTES
        {
            return Err(malformed());
        }
        self.has_served = true;
        let checked =
            Request::check(&self.fabric.grants, Table::decode(&header, &table)?, Access::Read);
        match checked.map(|request| request.map_message(KeyMap::new(self.fabric.nics.len()))) {
            Err(refusal) => self.answer(hold, Err(fault::refused(refusal))),
            Ok(Some((map, entry, gates))) => {
                let claimed = self.claim(hold, entry, &gates, true);
                self.answer(hold, claimed.map(|()| Terms::Direct { access: Access::Read, map }));
            }
            Ok(None) => {
                self.holds.insert(hold, Hold::Staging);
                let fabric = Arc::clone(&self.fabric);
                self.chores.run_on(&self.blocking, move || {
                    News::Staged(hold, staging::stage(fabric, &header, &table))
                });
            }
        }
        Ok(())
    }

    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.chores.poll(cx)
    }

    pub(super) fn wake_at(&self) -> Option<Instant> {
        self.recalled.front().map(|&(due, _)| due)
    }

    /// An error ends the link.
    pub(super) fn advance(&mut self, now: Instant) -> Result<()> {
        let mut is_overdue = false;
        for news in self.chores.take() {
            match news {
                News::Opened(id, opened) => {
                    self.said.extend(self.hosted.opened(id, opened, &self.chores))
                }
                News::Destroyed(id) => self.said.push(self.hosted.destroyed(id)?),
                News::Staged(hold, staged) => {
                    let terms = staged.map(|(map, _buffer)| {
                        self.holds.insert(hold, Hold::Staged { _buffer });
                        Terms::Direct { access: Access::Read, map }
                    });
                    self.answer(hold, terms);
                }
                News::Recalled(hold) if self.holds.contains_key(&hold) => {
                    self.said.push(ToInitiator::Recall { hold });
                    if has_leases(&self.holds, hold) {
                        self.recalled
                            .push_back((now + self.fabric.config.rdma_drain_timeout, hold));
                        self.watch_for_urgency(hold);
                    }
                }
                News::Recalled(_) => {}
                News::Overdue(hold) => is_overdue |= has_leases(&self.holds, hold),
            }
        }
        while self.recalled.pop_front_if(|(_, hold)| !has_leases(&self.holds, *hold)).is_some() {}
        // A peer that is cut off already has nothing to drain.
        if self.wake_at().is_some_and(|due| is_overdue || due <= now || !self.hosted.any_open()) {
            self.cut_off();
        }
        Ok(())
    }

    fn watch_for_urgency(&mut self, hold: u64) {
        let Some(Hold::InPlace(Some(claim))) = self.holds.get_mut(&hold) else { return };
        let (urgent, released) =
            (Gate::first_urgent(claim.leases.iter().map(Lease::gate)), claim.watch_again());
        self.chores.wait(async move {
            let overdue = pin!(async {
                urgent.await;
                tokio::time::sleep(limits::URGENT_DRAIN).await;
            });
            matches!(select(released, overdue).await, Either::Right(_))
                .then_some(News::Overdue(hold))
        });
    }

    fn cut_off(&mut self) {
        if self.hosted.any_open() {
            tracing::warn!(
                "the peer has not released a revoked grant in time, so its queue pairs are closed"
            );
        }
        let claims =
            self.recalled.drain(..).filter_map(|(_, hold)| match self.holds.get_mut(&hold)? {
                Hold::InPlace(claim) => claim.take(),
                _ => None,
            });
        let place = self.ending.borrow_mut().insert(claims.collect());
        let (ending, fenced) = (Rc::clone(&self.ending), self.hosted.cut_off(&self.chores));
        self.chores.wait(async move {
            // After a failure the link ends, and `stop` deals with them.
            let _claims = fenced.await.then(|| ending.borrow_mut().remove(place));
            None
        });
    }

    /// When the future ends, no byte of the peer's can land, except behind a gate that is broken.
    pub(super) fn stop(mut self) -> impl Future<Output = ()> + use<> {
        let fenced = self.hosted.cut_off(&self.chores);
        async move {
            if !fenced.await {
                self.ending
                    .borrow()
                    .iter()
                    .flat_map(|(_, claims)| claims)
                    .for_each(Claim::break_gates);
                for hold in self.holds.values() {
                    if let Hold::InPlace(Some(claim)) = hold {
                        claim.break_gates();
                    }
                }
                // The peer may also still write to the fabric's probe page.
                std::mem::forget(Arc::clone(&self.fabric));
            }
            drop(self);
        }
    }
}

fn has_leases(holds: &HashMap<u64, Hold>, hold: u64) -> bool {
    matches!(holds.get(&hold), Some(Hold::InPlace(Some(claim))) if !claim.leases.is_empty())
}
