//! Two ends under delay, lost lanes and links, restarts, cancels and revocations, checked against
//! the promises after every step. `SEED=n` replays one run.
//!
//! Each end has slots that its peer may use, and a buffer for each transfer of its own. Every
//! transfer moves a byte value of its own, so a stray byte shows where it came from.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::end::{End, LANES};
use super::network::Network;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{IssuedGrant, Plan};
use crate::protocol::{Job, Work};
use crate::wire::Descriptor;

const SEEDS: u64 = 2000;
const STEPS: usize = 1500;
const SLOTS: usize = 3;
const LEN: u64 = 60;
/// What a caller puts in its buffer after an error.
const POISON: u8 = 255;

struct Slot {
    grant: IssuedGrant,
    /// What the peer last looked up, which may be stale.
    known: Descriptor,
    /// The value of all its bytes. `None` while a write is running, and after one has failed.
    holds: Option<u8>,
    busy: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Write,
    Read,
    Send,
    Receive,
}

struct SimulatedTransfer {
    side: usize,
    kind: Kind,
    job: Arc<Job>,
    value: u8,
    /// The peer's slot, while the grant that the transfer names is the slot's own.
    slot: Option<usize>,
    was_stale: bool,
    /// The value that a read must find, if that is known.
    source: Option<u8>,
    outcome: Option<Result<()>>,
}

struct World {
    ends: [End; 2],
    slots: [Vec<Slot>; 2],
    network: Option<Network>,
    transfers: Vec<SimulatedTransfer>,
    next_value: u8,
    random: Rng,
    now: Instant,
}

fn slot(end: &End, number: usize, value: u8, known: Option<Descriptor>) -> Slot {
    end.memory.copy_in(number as u64 * LEN, &[value; LEN as usize]).unwrap();
    let grant = end.grant(number as u64 * LEN, LEN);
    Slot {
        known: known.unwrap_or(grant.entry().descriptor),
        grant,
        holds: Some(value),
        busy: false,
    }
}

fn buffer(value: u8) -> u64 {
    (SLOTS as u64 + u64::from(value)) * LEN
}

fn uniform(bytes: Vec<u8>) -> Option<u8> {
    bytes.iter().all(|&byte| byte == bytes[0]).then(|| bytes[0])
}

impl World {
    fn new(seed: u64) -> Self {
        let ends = [1, 2].map(|id| End::new(id, buffer(POISON)));
        let slots = ends
            .each_ref()
            .map(|end| (0..SLOTS).map(|number| slot(end, number, 0, None)).collect());
        Self {
            ends,
            slots,
            network: None,
            transfers: Vec::new(),
            next_value: 1,
            random: Rng::with_seed(seed),
            now: Instant::now(),
        }
    }

    fn value(&mut self) -> Option<u8> {
        (self.next_value < POISON).then(|| {
            self.next_value += 1;
            self.next_value - 1
        })
    }

    fn start(&mut self, side: usize) {
        let kind = self
            .random
            .choice([Kind::Write, Kind::Write, Kind::Read, Kind::Send, Kind::Receive])
            .unwrap();
        let number = self.random.usize(..SLOTS);
        let one_sided = matches!(kind, Kind::Write | Kind::Read);
        if one_sided && self.slots[1 - side][number].busy {
            return;
        }
        let Some(value) = self.value() else { return };
        let (end, slot, mut plan) =
            (&mut self.ends[side], &mut self.slots[1 - side][number], Plan::default());
        if self.random.u8(..4) > 0 {
            slot.known = slot.grant.entry().descriptor;
        }
        end.memory.copy_in(buffer(value), &[value; LEN as usize]).unwrap();
        let cut = self.random.u64(..=LEN);
        for (at, len) in [(cut, LEN - cut), (0, cut)] {
            plan.push(&end.memory, buffer(value) + at, one_sided.then_some((&slot.known, at)), len);
        }
        let was_stale = one_sided && slot.known != slot.grant.entry().descriptor;
        let source = slot.holds;
        let uses_slot = one_sided && !was_stale;
        slot.busy |= uses_slot;
        slot.holds.take_if(|_| uses_slot && kind == Kind::Write);
        let work = match kind {
            Kind::Write => Work::Write,
            Kind::Read => Work::Read,
            Kind::Send => Work::Send,
            Kind::Receive => Work::Receive,
        };
        let job =
            end.start(work, plan, (one_sided && self.random.bool()).then(|| vec![value]), self.now);
        self.transfers.push(SimulatedTransfer {
            side,
            kind,
            job,
            value,
            slot: uses_slot.then_some(number),
            was_stale,
            source,
            outcome: None,
        });
    }

    fn revoke(&mut self, side: usize, number: usize) {
        let Some(value) = self.value() else { return };
        let old = &self.slots[side][number];
        old.grant.entry().gate.close();
        assert!(old.grant.entry().gate.is_quiet());
        self.slots[side][number] = slot(&self.ends[side], number, value, Some(old.known));
        for transfer in self.transfers.iter_mut().filter(|transfer| transfer.side != side) {
            transfer.slot.take_if(|slot| *slot == number);
        }
    }

    fn lose_link(&mut self, error: &Error) {
        for end in &mut self.ends {
            end.take_events(self.now);
            end.protocol.link_down(error, true, self.now);
            let _ = end.protocol.advance(self.now);
            end.protocol.out = Default::default();
        }
        self.network = None;
        self.check();
    }

    fn restart(&mut self, side: usize) {
        self.lose_link(&Error::connection_lost("a restart"));
        // Side 2 stands for a dead engine. Its transfers are kept, since its messages may have arrived.
        self.transfers
            .iter_mut()
            .filter(|transfer| transfer.side == side)
            .for_each(|transfer| transfer.side = 2);
        self.ends[side] = End::new(self.random.u128(..), buffer(POISON));
        self.slots[side] = (self.slots[side].iter().enumerate())
            .map(|(number, old)| slot(&self.ends[side], number, 0, Some(old.known)))
            .collect();
    }

    /// What both actors do after anything has happened. An error ends the link.
    fn turn(&mut self) -> Result<()> {
        let network = self.network.get_or_insert_with(|| {
            let ids = self.ends.each_ref().map(|end| end.grants.engine());
            (0..2).for_each(|side| self.ends[side].link_up(ids[1 - side], self.now));
            Network::default()
        });
        for (side, end) in self.ends.iter_mut().enumerate() {
            end.take_events(self.now);
            end.protocol.refill_credit(0);
            end.protocol.advance(self.now)?;
            network.take(side, end);
            end.protocol.out.ended.clear();
        }
        for side in 0..2 {
            self.ends[side].protocol.out.silent_shards.clear();
            for lane in std::mem::take(&mut self.ends[side].protocol.out.stuck_shards) {
                network.replace_lane(lane, &self.ends);
            }
            for delivery in self.ends[side].protocol.out.deliveries.drain(..).collect::<Vec<_>>() {
                let sent = self
                    .transfers
                    .iter()
                    .find(|transfer| [transfer.value] == *delivery.payload)
                    .unwrap();
                assert_eq!(
                    sent.job.outcome().map(|outcome| outcome.is_ok()),
                    Some(delivery.failure.is_none()),
                    "promise 4"
                );
                if let (Some(slot), Kind::Write, None) = (sent.slot, sent.kind, delivery.failure) {
                    assert_eq!(
                        uniform(self.ends[side].contents(slot as u64 * LEN, LEN)),
                        Some(sent.value),
                        "promise 4"
                    );
                }
            }
        }
        Ok(())
    }

    fn carry(&mut self, side: usize, way: usize) -> Result<()> {
        let (Some(network), to) = (&mut self.network, &mut self.ends[1 - side]) else {
            return Ok(());
        };
        match way.checked_sub(1) {
            None => network.deliver_control(side, to, self.now)?,
            Some(lane) if lane < LANES => network.send_slice(side, lane, self.now),
            Some(lane) => network.deliver_frame(side, lane - LANES, to, self.now),
        }
        Ok(())
    }

    /// Takes one random step. `slow` names a side and one of its queues, which mostly holds its messages
    /// back.
    fn step(&mut self, slow: (usize, usize)) -> Result<()> {
        let (side, way) = (self.random.usize(..2), self.random.usize(..=2 * LANES));
        match self.random.u16(..1000) {
            0 => self.restart(side),
            1 => return Err(Error::connection_lost("a cut")),
            2..6 => self.now += Duration::from_millis(self.random.u64(..4000)),
            6..12 => self
                .network
                .iter_mut()
                .for_each(|network| network.replace_lane(way % LANES, &self.ends)),
            12..18 => self.revoke(side, way % SLOTS),
            18..34 => self
                .random
                .choice(
                    self.transfers.iter().filter(|one| one.outcome.is_none()).collect::<Vec<_>>(),
                )
                .into_iter()
                .for_each(|one| one.job.cancel()),
            34..110 => self.start(side),
            _ if (side, way) == slow && self.random.u8(..16) > 0 => {}
            _ => self.carry(side, way)?,
        }
        self.turn()
    }

    fn check(&mut self) {
        let sends: Vec<(usize, u8)> = self
            .transfers
            .iter()
            .filter(|one| one.kind == Kind::Send)
            .map(|one| (one.side, one.value))
            .collect();
        for transfer in self
            .transfers
            .iter_mut()
            .filter(|one| one.side < 2 && one.outcome.is_none() && one.job.gate().is_quiet())
        {
            let (end, outcome) = (&self.ends[transfer.side], transfer.job.outcome().unwrap());
            let found = uniform(end.contents(buffer(transfer.value), LEN));
            let mut slot =
                transfer.slot.take().map(|number| &mut self.slots[1 - transfer.side][number]);
            assert!(outcome.is_err() || !transfer.was_stale, "promises 5 and 7");
            match (transfer.kind, outcome.is_ok()) {
                (_, false) => {
                    end.memory.copy_in(buffer(transfer.value), &[POISON; LEN as usize]).unwrap()
                }
                (Kind::Write, true) => {
                    slot.iter_mut().for_each(|slot| slot.holds = Some(transfer.value))
                }
                (Kind::Read, true) => assert!(
                    transfer.source.is_none() || found == transfer.source,
                    "promises 1 and 5"
                ),
                (Kind::Receive, true) => assert!(
                    sends
                        .iter()
                        .any(|&(side, value)| side != transfer.side && found == Some(value)),
                    "promise 1"
                ),
                (Kind::Send, true) => {}
            }
            slot.iter_mut().for_each(|slot| slot.busy = false);
            transfer.outcome = Some(outcome);
        }
        for (end, slots) in self.ends.iter().zip(&self.slots) {
            for (bytes, slot) in end.contents(0, buffer(0)).chunks(LEN as usize).zip(slots) {
                let is_right =
                    |&byte: &u8| slot.holds.map_or(byte != POISON, |value| byte == value);
                assert!(
                    bytes.iter().all(is_right),
                    "promises 1, 2 and 5: {bytes:?} is not {:?}",
                    slot.holds
                );
            }
        }
    }

    /// One end disconnects, and the network delivers everything that is left.
    fn finish(&mut self) {
        self.ends[0].protocol.leave();
        let error = (0..1000).find_map(|_| {
            let ways = (0..2).flat_map(|side| (0..=2 * LANES).map(move |way| (side, way)));
            let carried = ways
                .into_iter()
                .try_for_each(|(side, way)| self.turn().and_then(|()| self.carry(side, way)));
            self.check();
            if self.network.as_ref().is_some_and(Network::is_idle) {
                self.now += Duration::from_millis(500);
            }
            carried.err()
        });
        let error = error.expect("promise 3: the disconnect never ends");
        assert_ne!(error.kind(), ErrorKind::Protocol, "{error}");
        if self.ends.iter().any(|end| end.protocol.has_parted()) {
            let is_over = |one: &SimulatedTransfer| {
                one.side == 2 || one.kind == Kind::Receive || one.job.outcome().is_some()
            };
            assert!(self.transfers.iter().all(is_over), "the disconnect did not drain");
        }
        self.lose_link(&error);
        for transfer in self.transfers.iter().filter(|one| one.side < 2) {
            if transfer.outcome.as_ref().expect("promise 3").is_err() {
                assert_eq!(
                    uniform(self.ends[transfer.side].contents(buffer(transfer.value), LEN)),
                    Some(POISON),
                    "promise 2"
                );
            }
        }
    }
}

/// Gives how many transfers succeeded, and how many failed.
fn run(seed: u64) -> [usize; 2] {
    let mut world = World::new(seed);
    let slow = (world.random.usize(..2), world.random.usize(..=2 * LANES));
    for _ in 0..STEPS {
        if let Err(error) = world.step(slow) {
            assert_ne!(error.kind(), ErrorKind::Protocol, "{error}");
            world.lose_link(&error);
        }
        world.check();
    }
    world.finish();
    [true, false].map(|ok| {
        world
            .transfers
            .iter()
            .flat_map(|one| &one.outcome)
            .filter(|outcome| outcome.is_ok() == ok)
            .count()
    })
}

#[test]
fn the_promises_hold_on_a_hostile_network() {
    let seeds = std::env::var("SEED")
        .map_or(0..SEEDS, |seed| seed.parse().map(|seed| seed..seed + 1).unwrap());
    let mut totals = [0; 2];
    for seed in seeds {
        let Ok(counts) = std::panic::catch_unwind(|| run(seed)) else {
            panic!("replay it with SEED={seed}")
        };
        totals = [totals[0] + counts[0], totals[1] + counts[1]];
    }
    println!("{} transfers succeeded and {} failed", totals[0], totals[1]);
    assert!(totals[0] > 0 && totals[1] > 0);
}
