//! What the targets of `fuzz/` do with their input, and the valid inputs that they start from.

mod admission;

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::end::End;
use crate::error::Error;
use crate::id::{EngineId, GrantId};
use crate::memory::{IssuedGrant, Plan};
use crate::protocol::Work;
use crate::transport::rdma::keys::KeyMap;
use crate::transport::rdma::messages::{KeyReply, RdmaMessage, ToInitiator, ToTarget};
use crate::wire::{
    Access, Control, Descriptor, Fault, FrameKind, Page, Published, Query, codec, frame,
};

/// Each target's name, what it runs, and its first inputs.
pub type Target = (&'static str, fn(&[u8]), fn() -> Vec<Vec<u8>>);

/// Every target.
pub const TARGETS: [Target; 7] = [
    ("tls", admission::tls, admission::tls_seeds),
    ("records", admission::records, admission::record_seeds),
    ("handshake", admission::handshake, admission::handshake_seeds),
    ("tickets", admission::tickets, admission::ticket_seeds),
    ("control", control, control_seeds),
    ("frames", frames, frame_seeds),
    ("descriptors", descriptors, || vec![descriptor().to_bytes().into()]),
];

const LEN: u64 = 3000;
const PEER: EngineId = EngineId(2);

fn descriptor() -> Descriptor {
    Descriptor {
        follows_event: false,
        is_scattered: false,
        engine: PEER,
        grant: GrantId(3),
        access: Access::ReadWrite,
        address: 4096,
        len: 100,
    }
}

fn encoded(message: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    codec::encode(message, &mut bytes);
    bytes
}

#[track_caller]
fn assert_printable(error: &Error) {
    assert!(!error.to_string().contains(char::is_control), "{error}");
}

/// Feeds the input, as a peer's control messages, to an end that has a job of every kind under way.
fn control(mut input: &[u8]) {
    let (mut end, mut now) = (End::new(1, LEN), Instant::now());
    let grant = end.grant(0, LEN);
    grant.publish(Some("kv"), None).expect("the name is free");
    end.link_up(PEER, now);
    let works = [
        Work::Query(Query::Probe {}, Arc::default()),
        Work::Notify,
        Work::Send,
        Work::Receive,
        Work::Write,
        Work::Flush,
    ];
    let jobs = works.map(|work| {
        let mut plan = Plan::default();
        match work {
            Work::Send | Work::Receive => plan.push(&end.memory, 0, None, 100),
            Work::Write => plan.push(&end.memory, 0, Some((&descriptor(), 0)), 100),
            _ => {}
        }
        let notification = matches!(work, Work::Notify | Work::Write).then(Vec::new);
        end.start(work, plan, notification, now)
    });
    let mut step = || {
        now += Duration::from_millis(300);
        end.protocol.refill_credit(0);
        end.protocol.advance(now)?;
        let out = std::mem::take(&mut end.protocol.out);
        out.control
            .iter()
            .for_each(|message| assert!(encoded(message).len() <= crate::limits::CONTROL_BYTES));
        out.deliveries.iter().flat_map(|delivery| &delivery.failure).for_each(assert_printable);
        out.slices.into_iter().for_each(|slice| slice.finish(Ok(()), now));
        end.take_events(now);
        let message = codec::decode(&mut input)?.ok_or_else(Error::engine_stopped)?;
        let Control::Path { body, .. } = message else { return end.protocol.receive(message, now) };
        match codec::decode_body(&body)? {
            RdmaMessage::ToInitiator(ToInitiator::Keys {
                reply: KeyReply::Direct { map, .. },
                ..
            }) if map.is_sound(2) => {
                let probes = [0, 1, map.len() / 2, map.len().wrapping_sub(1)]
                    .into_iter()
                    .filter(|&offset| offset < map.len());
                probes.for_each(|offset| {
                    assert!(map.segment(offset, 1).is_some_and(|segment| segment.holds(offset)))
                });
            }
            RdmaMessage::ToTarget(ToTarget::ResolveSlice { frame, .. }) => drop(end.serve(&frame)),
            _ => {}
        }
        Ok(())
    };
    let error = std::iter::repeat_with(&mut step).find_map(Result::err).expect("the input ends");
    assert_printable(&error);
    end.protocol.link_down(&error, false, now);
    // The flush ends on the second turn, once the others have.
    for _ in 0..2 {
        let _ = end.protocol.advance(now);
        end.protocol.out = Default::default();
    }
    assert!(jobs.iter().all(|job| job.gate().is_quiet()));
}

fn control_seeds() -> Vec<Vec<u8>> {
    let (fault, mut map) = (Fault::new(&Error::invalid("no")), KeyMap::new(2));
    [(4096, 10), (8192, 20)].into_iter().for_each(|(address, len)| map.push(address, len, &[1, 2]));
    let rows = vec![Published { name: Some("kv".into()), descriptor: descriptor() }];
    let queries = [
        Query::Name { name: "kv".into() },
        Query::Address { address: 1, len: 2, access: Access::Read },
        Query::List { from: 0 },
    ];
    let rdma =
        |message| Control::Path { transport: "verbs".into(), body: codec::encode_body(&message) };
    let messages = [
        Control::Heartbeat { echo: true },
        Control::Credit { bytes: 1 << 20 },
        Control::Reply {
            id: 1,
            page: Page { rows, next: Some(1), fault: None, revision: 7, checksum: Some(9) },
        },
        Control::Await { grant: GrantId(1) },
        Control::Ready { grant: GrantId(1) },
        Control::Noted { id: 2 },
        Control::Notify { id: 1, payload: vec![1], failure: Some(fault.clone()) },
        Control::Offer { id: 1, grant: GrantId(1), bytes: 50 },
        Control::Withdraw { id: 1 },
        Control::Taken { id: 3, failure: None },
        rdma(RdmaMessage::ToInitiator(ToInitiator::Keys {
            hold: 1,
            reply: KeyReply::Direct { access: Access::Read, map },
        })),
        rdma(RdmaMessage::ToTarget(ToTarget::ResolveSlice {
            hold: 1,
            frame: frame_seeds().remove(0),
        })),
        Control::Leaving {},
        Control::Drained {},
        Control::Close { fault },
    ];
    let mut seeds: Vec<Vec<u8>> = queries
        .map(|query| Control::Query { id: 1, query })
        .iter()
        .chain(&messages)
        .map(encoded)
        .collect();
    seeds.push(seeds.concat());
    seeds
}

/// Serves the input as a request frame, and checks that no byte outside the grants is touched. Grant ids
/// are random, so 16 bytes of 0x11 or of 0x22 in the input stand for the first or the second grant.
fn frames(input: &[u8]) {
    let end = End::new(1, LEN);
    let (grants, mut frame): ([IssuedGrant; 2], _) =
        ([end.grant(1000, 500), end.grant(1400, 600)], input.to_vec());
    for (grant, stand_in) in grants.iter().zip([[0x11; 16], [0x22; 16]]) {
        while let Some(at) = frame.windows(16).position(|key| key == stand_in) {
            frame[at..at + 16].copy_from_slice(&grant.entry().descriptor.grant.0.to_le_bytes());
        }
    }
    [0, 2000]
        .into_iter()
        .for_each(|outside| end.memory.copy_in(outside, &[7; 1000]).expect("it is in bounds"));
    assert!(!end.serve(&frame).unwrap_or_default().contains(&7));
    assert!(end.contents(0, 1000) == [7; 1000] && end.contents(2000, 1000) == [7; 1000]);
}

fn frame_seeds() -> Vec<Vec<u8>> {
    let request = |kind| {
        let groups = [0x11, 0x22]
            .map(|byte| (GrantId(u128::from_le_bytes([byte; 16])), [(0, 9), (491, 9)].into_iter()));
        let mut frame = Vec::new();
        frame::encode_request(kind, 1, groups.into_iter(), &mut frame);
        frame
    };
    vec![request(FrameKind::Read), [request(FrameKind::Write), vec![1; 36]].concat()]
}

fn descriptors(input: &[u8]) {
    let Ok(descriptor) = Descriptor::from_bytes(input).inspect_err(assert_printable) else {
        return;
    };
    assert_eq!(Descriptor::from_bytes(&descriptor.to_bytes()).ok(), Some(descriptor));
    // The last bytes of the input choose the block to write.
    let offset = u64::from_le_bytes(crate::wire::field(input, 52));
    let len = u64::from(input[60]) + 1;
    assert!(descriptor.offset_of(offset, len).is_none_or(|at| at + len <= descriptor.len));
    let (mut end, mut plan, now) = (End::new(1, LEN), Plan::default(), Instant::now());
    plan.push(&end.memory, 0, Some((&descriptor, offset)), len);
    end.link_up(PEER, now);
    let job = end.start(Work::Write, plan, None, now);
    let fits = offset.checked_add(len).is_some_and(|stop| stop <= descriptor.len);
    assert_eq!(
        job.outcome().is_none(),
        fits && descriptor.engine == PEER && descriptor.access.allows(Access::Write)
    );
    let _ = end.protocol.advance(now);
    end.protocol.out.slices.iter().for_each(|slice| slice.encode_request(0, &mut Vec::new()));
}

/// Keeps the targets working, and fuzzes a little at every test run.
#[test]
fn damaged_seeds_do_no_harm() {
    let mut random = fastrand::Rng::with_seed(1);
    for (_, run, seeds) in TARGETS {
        for seed in seeds() {
            run(&seed);
            for _ in 0..300 {
                let mut input = seed.clone();
                (0..random.usize(1..4))
                    .for_each(|_| input[random.usize(..seed.len())] = random.u8(..));
                run(&input);
            }
        }
    }
}
