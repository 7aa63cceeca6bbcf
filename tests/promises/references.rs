//! Promises 2 and 5 where TCP sends references to pages, and not copies of them.
#![allow(unsafe_code)]

use std::io::Write;

use towline::*;

use crate::support::raw::{self, Mock};
use crate::support::*;

crate::scenarios![
    data_by_reference_is_confirmed_after_its_receipt on Tcp,
    a_fence_resets_a_reader_that_sends_no_receipt on Tcp,
    a_receipt_for_bytes_that_have_not_left_ends_the_link on Tcp,
    a_read_succeeds_only_once_it_is_confirmed on Tcp,
    a_reset_for_one_transfer_spares_the_others on Tcp,
    refused_splicing_falls_back_to_copies on Tcp,
    a_peer_that_vanishes_raises_no_signal on Tcp,
];

const LEN: u64 = 4 * MIB;

/// A mock that has asked for all of "kv" by reference.
async fn asking(target: Engine, path: Path) -> (Pair, Mock, Connection) {
    let pair = Pair::new(path.engine(), target, LEN, false).await;
    pair.listener.accept().await.unwrap();
    let mut mock = Mock::connect(pair.listener.local_addr());
    let connection = pair.listener.accept().await.unwrap();
    let mut request = raw::request(raw::READ, &raw::key(&pair.descriptor), 0, LEN as u32);
    request[raw::FLAGS] = raw::BY_REFERENCE;
    mock.lane.write_all(&request).unwrap();
    (pair, mock, connection)
}

/// Gives the frame's flags.
fn take_data(mock: &mut Mock) -> u8 {
    let header = raw::read_bytes(&mut mock.lane, 64);
    assert_eq!(header[0], raw::DATA);
    assert!(raw::read_bytes(&mut mock.lane, LEN as usize) == noise(2, LEN));
    header[raw::FLAGS]
}

fn receipt() -> Vec<u8> {
    raw::header(raw::COPIED, 0, 0, 0, 7)
}

async fn data_by_reference_is_confirmed_after_its_receipt(path: Path) {
    let (pair, mut mock, _) = asking(path.engine(), path).await;
    assert_eq!(take_data(&mut mock), raw::BY_REFERENCE);
    mock.lane.write_all(&receipt()).unwrap();
    assert_eq!(mock.next_header(), (raw::DONE, 0, 7));
    pair.grant.revoke().await;
    assert!(mock.read(&raw::key(&pair.descriptor), 0, 1).is_err(), "and the lane still answers");

    let copying = path.engine_with(|config| config.tcp_zero_copy = false);
    let (_pair, mut mock, _) = asking(copying, path).await;
    assert_eq!(take_data(&mut mock), 0);
}

async fn a_fence_resets_a_reader_that_sends_no_receipt(path: Path) {
    for has_read in [true, false] {
        let target = path.engine_with(|config| config.tcp_send_buffer = Some(64 * KIB));
        let (pair, mut mock, connection) = asking(target, path).await;
        if has_read {
            take_data(&mut mock);
        }
        until(|| connection.stats().bytes_sent > 0).await;
        pair.grant.revoke().await;
        let _ = mock.lane.write_all(&receipt());
        let rest = raw::read_until_closed(&mut mock.lane).len() as u64;
        assert!(if has_read { rest == 0 } else { rest < LEN }, "{rest} bytes came after the fence");
    }
}

async fn a_receipt_for_bytes_that_have_not_left_ends_the_link(path: Path) {
    let (pair, mut mock, connection) = asking(path.engine(), path).await;
    until(|| connection.stats().bytes_sent > 0).await;
    mock.lane.write_all(&receipt()).unwrap();
    let (_, error) = lost(&pair.target).await;
    assert!(error.to_string().contains("have not arrived"), "{error}");
    pair.grant.revoke().await;
    assert!((raw::read_until_closed(&mut mock.lane).len() as u64) < LEN);
}

async fn a_read_succeeds_only_once_it_is_confirmed(path: Path) {
    let pair = path.pair(KIB).await;
    pair.listener.accept().await.unwrap();
    let mut mock = Mock::connect(pair.listener.local_addr());
    let connection = pair.listener.accept().await.unwrap();
    let mut descriptor = pair.descriptor.to_bytes();
    descriptor[4..20].copy_from_slice(&raw::MOCK_ID);
    for status in [0, 1] {
        let mut read =
            connection.read(whole(&pair.remote, &Descriptor::from_bytes(&descriptor).unwrap()));
        let (_, _, tag) = mock.next_header();
        raw::read_bytes(&mut mock.lane, 64);
        let mut data = [raw::header(raw::DATA, 0, 0, KIB as u32, tag), noise(3, KIB)].concat();
        data[raw::FLAGS] = raw::BY_REFERENCE;
        mock.lane.write_all(&data).unwrap();
        assert_eq!(mock.next_header(), (raw::COPIED, 0, tag));
        assert_pending(&mut read);
        let mut done = raw::header(raw::DONE, 0, 0, 0, tag);
        done[1] = status;
        mock.lane.write_all(&done).unwrap();
        let expected = if status == 0 { Ok(KIB) } else { Err(ErrorKind::Revoked) };
        assert_eq!(read.await.map_err(|error| error.kind()), expected);
    }
}

async fn a_reset_for_one_transfer_spares_the_others(path: Path) {
    let (peer, engine) =
        (Peer::start(path, 2 * LEN), path.engine_with(|config| config.tcp_lanes = 1));
    let connection = engine.session(&peer.address).await.unwrap();
    let remote = connection.lookup("kv").await.unwrap();
    let [doomed, spared] = [1, 3].map(|seed| filled(&engine, &noise(seed, LEN)));
    peer.freeze();
    let first = connection.write(whole(&doomed, &remote));
    path.stuck(&connection).await;
    let second = connection.write(Batch::single(&spared, 0, &remote, LEN, LEN));
    first.cancel();
    fails(first.await, ErrorKind::Cancelled);
    doomed.copy_in(0, &noise(4, LEN)).unwrap();
    peer.thaw();
    second.await.unwrap();
    connection.read(Batch::single(&doomed, 0, &remote, LEN, LEN)).await.unwrap();
    assert_holds(&doomed, &noise(3, LEN));
    connection.read(whole(&doomed, &remote)).await.unwrap();
    assert_each_byte_from(&doomed, &noise(2, 2 * LEN), &noise(1, LEN));
}

async fn refused_splicing_falls_back_to_copies(path: Path) {
    // Each is an earlier step than the last, so every one is reached.
    for call in [libc::SYS_splice, libc::SYS_vmsplice, libc::SYS_pipe2] {
        let pair = path.pair(4 * LEN).await;
        seccompiler::apply_filter_all_threads(&refusing(call, libc::EPERM)).unwrap();
        pair.connection.write(backwards(&pair.local, &pair.descriptor, 64 * KIB)).await.unwrap();
        assert_holds(&pair.remote, &noise(1, 4 * LEN));
        pair.remote.copy_in(0, &noise(3, 4 * LEN)).unwrap();
        pair.connection.read(pair.all()).await.unwrap();
        assert_holds(&pair.local, &noise(3, 4 * LEN));
    }
}

/// A C program has not ignored SIGPIPE, as Rust's runtime has.
async fn a_peer_that_vanishes_raises_no_signal(path: Path) {
    // SAFETY: the default action runs no code of ours.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    let target = path.engine_with(|config| config.tcp_send_buffer = Some(64 * KIB));
    let (pair, mock, connection) = asking(target, path).await;
    until(|| connection.stats().bytes_sent > 0).await;
    drop(mock);
    lost(&pair.target).await;
    pair.connection.read(pair.all()).await.unwrap();
    assert_holds(&pair.local, &noise(2, LEN));
}
