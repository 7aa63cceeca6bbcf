//! Several NICs, and networks that lose packets or fail.

use towline::*;

use crate::support::*;

crate::scenarios![
    two_percent_of_packets_may_be_lost on Verbs if lacks_wires,
    the_smaller_mtu_is_used on Verbs if lacks_wires,
    a_cut_rail_fails_over_and_comes_back on Verbs if lacks_wires,
    a_silent_rails_packets_cannot_land_late on Verbs if lacks_wires,
    tcp_takes_over_from_the_last_rail on Verbs if lacks_wires,
    without_tcp_a_dead_rail_is_named_and_comes_back on Verbs if lacks_wires,
    only_pairs_that_work_are_used on Verbs if lacks_wires,
    affinity_keeps_to_nics_of_one_name on Verbs if lacks_wires,
];

/// The product's own timeouts and retries, in place of the suite's patient ones.
fn as_shipped(config: &mut Config) {
    let shipped = Config::default();
    (config.rdma_rail_timeout, config.rdma_ack_timeout) =
        (shipped.rdma_rail_timeout, shipped.rdma_ack_timeout);
}

fn with_tcp(config: &mut Config) {
    as_shipped(config);
    config.transports = vec![Transport::Verbs, Transport::Tcp];
}

async fn over(path: Path, wires: &[usize], len: u64, change: fn(&mut Config)) -> Pair {
    let [near, far] = [false, true].map(|far| Wire::engine(path, wires, far, change));
    let pair = Pair::new(near, far, len, false).await;
    pair.warm_up().await;
    pair
}

fn rail(connection: &Connection, local: &str, remote: &str) -> Option<RailStats> {
    connection.stats().rails.into_iter().find(|rail| rail.local == local && rail.remote == remote)
}

/// Writes until the rail has carried more than it has now.
async fn until_used(pair: &Pair, local: &str, remote: &str) {
    let bytes = || rail(&pair.connection, local, remote).map_or(0, |rail| rail.bytes);
    let (before, part) = (bytes(), Batch::single(&pair.local, 0, &pair.descriptor, 0, 64 * KIB));
    while bytes() == before {
        futures::future::try_join_all((0..4).map(|_| pair.connection.write(part.clone())))
            .await
            .unwrap();
    }
}

async fn two_percent_of_packets_may_be_lost(path: Path) {
    let (len, wire) = (2 * MIB, Wire::new(0));
    let pair = over(path, &[0], len, |config| config.rdma_ack_timeout = 14).await;
    wire.lose(2);
    for (seed, block) in [(4, 4 * KIB), (6, 256 * KIB)] {
        let batch = backwards(&pair.local, &pair.descriptor, block);
        pair.local.copy_in(0, &noise(seed, len)).unwrap();
        pair.connection.write(batch.clone()).await.unwrap();
        assert_holds(&pair.remote, &noise(seed, len));
        pair.remote.copy_in(0, &noise(seed + 1, len)).unwrap();
        pair.connection.read(batch).await.unwrap();
        assert_holds(&pair.local, &noise(seed + 1, len));
    }
    assert!(wire.dropped() > 0);
}

/// The far interface drops what is longer than its own MTU.
async fn the_smaller_mtu_is_used(path: Path) {
    let wire = Wire::new(0);
    wire.set_far_mtu(1500);
    for far in [false, true] {
        let [a, b] = [far, !far].map(|far| Wire::engine(path, &[0], far, as_shipped));
        let pair = Pair::new(a, b, MIB, false).await;
        pair.connection.write(pair.all()).await.unwrap();
        pair.connection.read(pair.all()).await.unwrap();
        assert_holds(&pair.remote, &noise(1, MIB));
    }
}

async fn a_cut_rail_fails_over_and_comes_back(path: Path) {
    let (len, wire) = (16 * MIB, Wire::new(1));
    let pair = over(path, &[0, 1], len, |_| {}).await;
    for (seed, start) in [(4, Connection::write as fn(&_, _) -> _), (5, Connection::read)] {
        let (source, sink) =
            if seed == 4 { (&pair.local, &pair.remote) } else { (&pair.remote, &pair.local) };
        source.copy_in(0, &noise(seed, len)).unwrap();
        wire.allow(MIB);
        let transfer: Transfer =
            start(&pair.connection, backwards(&pair.local, &pair.descriptor, 32 * KIB));
        wire.holding().await;
        wire.cut();
        transfer.await.unwrap();
        assert_holds(sink, &noise(seed, len));
        assert_eq!(rail(&pair.connection, "rxe2", "rxe3").unwrap().queue_pairs, 0);

        wire.mend();
        until_used(&pair, "rxe2", "rxe3").await;
        let shares = || {
            [("rxe0", "rxe1"), ("rxe2", "rxe3")]
                .map(|(near, far)| rail(&pair.connection, near, far).unwrap().queue_pairs)
        };
        while shares() != [2, 2] {
            pair.connection
                .write(Batch::single(&pair.local, 0, &pair.descriptor, 0, 1))
                .await
                .unwrap();
        }
    }
}

async fn a_silent_rails_packets_cannot_land_late(path: Path) {
    let (len, wire) = (4 * MIB, Wire::new(1));
    // The device would retry for 8.6 s, so it is the engine that notices.
    let pair =
        over(path, &[0, 1], len, |config| config.rdma_rail_timeout = patience() * 2 / 3).await;
    until_used(&pair, "rxe2", "rxe3").await;
    let failures = || rail(&pair.connection, "rxe2", "rxe3").unwrap().failures;
    let before = failures();
    wire.hold();
    let write = pair.connection.write(pair.all());
    wire.holding().await;
    write.await.unwrap();
    assert_holds(&pair.remote, &noise(1, len));
    assert!(failures() > before);
    pair.remote.copy_in(0, &noise(3, len)).unwrap();
    wire.release();
    pair.connection.read(pair.all()).await.unwrap();
    assert_holds(&pair.remote, &noise(3, len));
}

async fn tcp_takes_over_from_the_last_rail(path: Path) {
    let (len, wire) = (8 * MIB, Wire::new(0));
    let pair = over(path, &[0], len, with_tcp).await;
    let back = pair.listener.accept().await.unwrap();
    let (message, buffer) =
        (filled(&pair.target, &noise(7, MIB)), pair.initiator.alloc(MIB).unwrap());
    wire.allow(300 * KIB);
    let transfers = [
        pair.connection.write(pair.all().notify("done")),
        back.send(Blocks::single(&message, 0, MIB)),
        pair.connection.recv(Blocks::single(&buffer, 0, MIB)),
    ];
    futures::future::try_join_all(transfers).await.unwrap();
    assert_eq!(arrived(&pair.target).await, b"done");
    assert_holds(&pair.remote, &noise(1, len));
    assert_holds(&buffer, &noise(7, MIB));
    assert_eq!(pair.connection.stats().transport, Some(Transport::Tcp));
    wire.release();
    until_used(&pair, "rxe0", "rxe1").await;
}

async fn without_tcp_a_dead_rail_is_named_and_comes_back(path: Path) {
    let wire = Wire::new(0);
    let pair = over(path, &[0], MIB, |config| config.rdma_rail_timeout = patience() / 3).await;
    wire.cut();
    let error = fails(pair.connection.write(pair.all()).await, ErrorKind::Unreachable);
    assert!(error.is_retryable() && error.to_string().contains("rxe0 to rxe1"), "{error}");
    wire.mend();
    while let Err(error) = pair.connection.write(pair.all()).await {
        assert_eq!(error.kind(), ErrorKind::Unreachable);
    }
    assert_holds(&pair.remote, &noise(1, MIB));
}

async fn only_pairs_that_work_are_used(path: Path) {
    let pair = async |near: &[usize], far: &[usize], change: fn(&mut Config)| {
        Pair::new(
            Wire::engine(path, near, false, change),
            Wire::engine(path, far, true, change),
            MIB,
            false,
        )
        .await
    };
    let partly = pair(&[0, 1], &[1], as_shipped).await;
    partly.warm_up().await;
    partly.connection.write(partly.all()).await.unwrap();
    assert_holds(&partly.remote, &noise(1, MIB));
    let [dead, live] =
        ["rxe0", "rxe2"].map(|local| rail(&partly.connection, local, "rxe3").unwrap());
    assert_eq!((dead.bytes, dead.queue_pairs, live.bytes), (0, 0, MIB + 1));

    let apart = pair(&[0], &[1], with_tcp).await;
    apart.connection.write(apart.all()).await.unwrap();
    assert_holds(&apart.remote, &noise(1, MIB));
    assert!(apart.connection.stats().rails.iter().all(|rail| rail.bytes == 0));
    let only_verbs = Wire::engine(path, &[0], false, as_shipped);
    let error =
        fails(only_verbs.session(apart.listener.local_addr()).await, ErrorKind::Unreachable);
    assert!(error.to_string().contains("no RDMA path works: rxe0 to rxe3"), "{error}");
}

async fn affinity_keeps_to_nics_of_one_name(path: Path) {
    for (affinity, remotes) in [(false, &["rxe0", "rxe1"][..]), (true, &["rxe0"])] {
        let near = Wire::engine(path, &[0], false, |config| config.rdma_device_affinity = affinity);
        let far =
            path.engine_with(|config| config.rdma_devices = vec!["rxe0".into(), "rxe1".into()]);
        let pair = Pair::new(near, far, 1, false).await;
        pair.warm_up().await;
        assert_eq!(
            pair.connection.stats().rails.iter().map(|rail| &rail.remote).collect::<Vec<_>>(),
            remotes
        );
    }
}
