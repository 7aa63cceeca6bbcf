//! Promise 8, for the control messages of verbs.

use std::io::Write;
use std::net::SocketAddr;
use std::time::Duration;

use rmpv::Value;
use towline::*;

use crate::support::raw::{self, expect, map, message};
use crate::support::tls::Socket;
use crate::support::*;

crate::scenarios![
    keys_are_given_only_under_a_grant_and_recalled on Verbs,
    a_loan_exposes_only_its_message on Verbs,
    a_broken_peer_is_cut_off_alone on Verbs,
];

fn connect(address: SocketAddr) -> Socket {
    let gid = map([("value", [1u8; 16][..].into()), ("kind", "RoceV2".into())]);
    let nics = Value::Array(vec![map([
        ("name", "mock".into()),
        ("network", "RoCE".into()),
        ("gid", gid),
    ])]);
    let (mut control, _) = raw::greet(address, "verbs", &nics);
    expect(&mut control, "Ready");
    control
}

fn path_message(to: &str, name: &str, fields: Value) -> Vec<u8> {
    let body = raw::encode(&map([(to, map([(name, fields)]))]));
    message("Path", [("transport", "verbs".into()), ("body", body.into())])
}

fn next_answer(control: &mut Socket) -> Value {
    raw::body_of(&expect(control, "Path"))["ToInitiator"].clone()
}

fn to_target<const N: usize>(name: &str, fields: [(&str, Value); N]) -> Vec<u8> {
    path_message("ToTarget", name, map(fields))
}

fn resolve(hold: u64, key: &[u8]) -> Vec<u8> {
    let grant: Vec<u8> = key.iter().rev().copied().collect();
    to_target("Resolve", [("hold", hold.into()), ("grant", grant.into())])
}

fn borrow(hold: u64, frame: Vec<u8>) -> Vec<u8> {
    to_target("ResolveSlice", [("hold", hold.into()), ("frame", frame.into())])
}

fn ask(control: &mut Socket, question: Vec<u8>) -> Value {
    control.write_all(&question).unwrap();
    next_answer(control)
}

fn only_segment(answer: &Value) -> [u64; 2] {
    let [segment] =
        answer["Keys"]["reply"]["Direct"]["map"]["segments"].as_array().unwrap().as_slice()
    else {
        panic!()
    };
    [0, 1].map(|at| segment[at].as_u64().unwrap())
}

/// The mock has no queue pair, so the fence need not wait for it.
async fn keys_are_given_only_under_a_grant_and_recalled(path: Path) {
    let engine = path.engine_with(|config| config.rdma_drain_timeout = Duration::from_secs(3600));
    let region = engine.alloc(KIB).unwrap();
    let grant = region.grant(100..300, Access::Read).unwrap();
    let mut mock = connect(engine.listen("127.0.0.1:0").await.unwrap().local_addr());
    let key = raw::key(&grant.descriptor());
    assert_eq!(ask(&mut mock, resolve(1, &[0; 16]))["Denied"]["fault"]["code"], 1.into());
    assert_eq!(
        only_segment(&ask(&mut mock, resolve(2, &key))),
        [200, region.as_ptr() as u64 + 100]
    );
    grant.revoke().await.unwrap();
    assert_eq!(next_answer(&mut mock)["Recall"]["hold"], 2.into());
    assert_eq!(ask(&mut mock, resolve(3, &key))["Denied"]["fault"]["code"], 1.into());
}

async fn a_loan_exposes_only_its_message(path: Path) {
    let engine = path.engine();
    let (region, listener) =
        (engine.alloc(KIB).unwrap(), engine.listen("127.0.0.1:0").await.unwrap());
    let mut mock = connect(listener.local_addr());
    let _send = listener.accept().await.unwrap().send(Blocks::single(&region, 7, 7));
    let key: Vec<u8> =
        expect(&mut mock, "Offer")["grant"].as_slice().unwrap().iter().rev().copied().collect();
    let read = |len| raw::request(raw::READ, &key, 0, len);
    assert_eq!(ask(&mut mock, borrow(1, read(8)))["Denied"]["fault"]["code"], 2.into());
    let write = borrow(3, raw::request(raw::WRITE, &key, 0, 7));
    assert_eq!(ask(&mut mock, write)["Denied"]["fault"]["code"], 3.into());
    assert_eq!(only_segment(&ask(&mut mock, borrow(2, read(7)))), [7, region.as_ptr() as u64 + 7]);
}

async fn a_broken_peer_is_cut_off_alone(path: Path) {
    let pair = path.pair(4 * MIB).await;
    let key = raw::key(&pair.descriptor);
    let open = |pair: u64, nic: u8| {
        to_target("Open", [("pair", pair.into()), ("nic", nic.into()), ("from", vec![0u8].into())])
    };
    let slice_holds = |count, len| {
        (0..count).flat_map(|hold| borrow(hold, raw::request(raw::READ, &key, 0, len))).collect()
    };
    let keys = map([("hold", 1.into()), ("reply", map([("PerSlice", map([]))]))]);
    let cases: [Vec<u8>; 10] = [
        open(1, 99),
        open(1, 0).repeat(2),
        resolve(1, &key).repeat(2),
        to_target("Release", [("hold", 5.into())]),
        borrow(1, vec![2; 10]),
        borrow(1, raw::request(raw::READ, &key, 0, 8)[..100].to_vec()),
        borrow(1, [&[raw::DONE][..], &[0; 63]].concat()),
        slice_holds(65, 1),
        slice_holds(9, 4 << 20),
        path_message("ToInitiator", "Keys", keys),
    ];
    for (index, bytes) in cases.into_iter().enumerate() {
        let mut mock = connect(pair.listener.local_addr());
        mock.write_all(&bytes).unwrap();
        raw::read_until_closed(&mut mock);
        let (_, error) = lost(&pair.target).await;
        assert_eq!(error.kind(), ErrorKind::Protocol, "case {index}: {error}");
    }
    pair.connection.read(pair.all()).await.unwrap();
    assert_holds(&pair.local, &noise(2, 4 * MIB));
}
