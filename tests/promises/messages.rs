//! Two-sided messages.

use std::io::Write;

use futures::future::try_join_all;
use towline::*;

use crate::support::raw::{self, Mock};
use crate::support::*;

crate::scenarios![
    the_ends_may_cut_a_message_differently,
    messages_fill_receives_in_order,
    a_message_too_large_names_both_sizes,
    cancelling_either_end_loses_no_other_message,
    withdrawn_sends_keep_no_other_alive,
    an_offer_exposes_only_its_blocks on Tcp,
    a_posted_receive_ends_with_its_connection,
];

async fn the_ends_may_cut_a_message_differently(path: Path) {
    let (pair, len) = (path.pair(4 * MIB).await, 4 * MIB as usize);
    let back = pair.listener.accept().await.unwrap();
    let (source, second) = (noise(1, 4 * MIB), filled(&pair.initiator, b"from another region"));
    let (mut message, mut expected) = (Blocks::single(&second, 5, 7), b"another".to_vec());
    for at in (0..3000).rev().map(|index| index * 1000) {
        message.push(&pair.local, at as u64, 999);
        expected.extend(&source[at..at + 999]);
    }
    let mut buffer = Blocks::single(&pair.remote, 2 * MIB, 2 * MIB);
    buffer.push(&pair.remote, 0, 0);
    buffer.push(&pair.remote, 1, MIB);
    let (sent, received) = tokio::join!(pair.connection.send(message), back.recv(buffer));
    assert_eq!((sent.unwrap(), received.unwrap()), (expected.len() as u64, expected.len() as u64));

    let (mut after, (head, tail)) = (noise(2, 4 * MIB), expected.split_at(len / 2));
    after[len / 2..].copy_from_slice(head);
    after[1..=tail.len()].copy_from_slice(tail);
    assert_holds(&pair.remote, &after);
}

/// More than can be on offer at once, some of them empty.
async fn messages_fill_receives_in_order(path: Path) {
    let (count, slot) = (3000, 64);
    let pair = path.pair(count * slot).await;
    let back = pair.listener.accept().await.unwrap();
    let send =
        |index: u64| pair.connection.send(Blocks::single(&pair.local, index * slot, index % slot));
    let sends: Vec<Transfer> = (0..count).map(send).collect();
    let receives =
        (0..count).map(|index| back.recv(Blocks::single(&pair.remote, index * slot, slot)));
    let lengths = try_join_all(receives).await.unwrap();
    assert_eq!(lengths, try_join_all(sends).await.unwrap());
    let (source, mut expected) = (noise(1, count * slot), noise(2, count * slot));
    for (index, len) in (0..count).zip(lengths) {
        assert_eq!(len, index % slot);
        let range = (index * slot) as usize..(index * slot + len) as usize;
        expected[range.clone()].copy_from_slice(&source[range]);
    }
    assert_holds(&pair.remote, &expected);
}

async fn a_message_too_large_names_both_sizes(path: Path) {
    let pair = path.pair(KIB).await;
    let back = pair.listener.accept().await.unwrap();
    let exchange = |len| {
        [
            pair.connection.send(Blocks::single(&pair.local, 0, len)),
            back.recv(Blocks::single(&pair.remote, 0, 777)),
        ]
    };
    for end in exchange(778) {
        let said = fails(end.await, ErrorKind::MessageTooLarge).to_string();
        assert!(said.contains("778") && said.contains("777"), "{said}");
    }
    assert_holds(&pair.remote, &noise(2, KIB));
    assert_eq!(try_join_all(exchange(777)).await.unwrap(), [777, 777]);
}

async fn cancelling_either_end_loses_no_other_message(path: Path) {
    let pair = path.pair(KIB).await;
    let back = pair.listener.accept().await.unwrap();
    let (send, recv) = (
        |len| pair.connection.send(Blocks::single(&pair.local, 0, len)),
        || back.recv(Blocks::single(&pair.remote, 0, KIB)),
    );
    fails(recv().timeout(SHORT).await, ErrorKind::TimedOut);
    drop(recv());
    let (unwanted, wanted) = (send(1).timeout(SHORT), send(2));
    fails(unwanted.await, ErrorKind::TimedOut);
    // This follows the withdrawal down the control stream.
    pair.connection.lookup("kv").await.unwrap();
    assert_eq!(try_join_all([recv(), wanted]).await.unwrap(), [2, 2]);
}

async fn withdrawn_sends_keep_no_other_alive(path: Path) {
    let pair = path.pair(KIB).await;
    let unreceived = pair.connection.send(Blocks::new()).timeout(SHORT);
    while unreceived.result().is_none() {
        let _withdrawn = pair.connection.send(Blocks::new());
        pair.connection.lookup("kv").await.unwrap();
    }
    fails(unreceived.await, ErrorKind::TimedOut);
}

async fn an_offer_exposes_only_its_blocks(path: Path) {
    let engine = path.engine();
    let (region, listener) =
        (filled(&engine, b"secret|message|secret"), engine.listen("127.0.0.1:0").await.unwrap());
    let mut mock = Mock::connect(listener.local_addr());
    let send = listener.accept().await.unwrap().send(Blocks::single(&region, 7, 7));
    let offer = raw::expect(&mut mock.control, "Offer");
    let key: Vec<u8> = offer["grant"].as_slice().unwrap().iter().rev().copied().collect();
    assert_eq!(mock.read(&key, 0, 8), Err(2));
    assert_eq!(mock.write(&key, 0, b"x"), 3);
    assert_eq!(mock.read(&key, 0, 7).unwrap(), b"message");
    let taken = raw::message("Taken", [("id", offer["id"].clone()), ("failure", rmpv::Value::Nil)]);
    mock.control.write_all(&taken).unwrap();
    assert_eq!(send.await.unwrap(), 7);
    assert_eq!(mock.read(&key, 0, 7), Err(1));
}

async fn a_posted_receive_ends_with_its_connection(path: Path) {
    let pair =
        Pair::new(path.engine(), path.engine_with(|config| config.timeout = SHORT / 4), KIB, false)
            .await;
    let back = pair.listener.accept().await.unwrap();
    let mut receive = back.recv(Blocks::single(&pair.remote, 0, KIB));
    assert_pending(&mut receive);
    pair.connection.close().await;
    fails(receive.await, ErrorKind::ConnectionLost);
    fails(back.notify("too late").await, ErrorKind::ConnectionLost);
}
