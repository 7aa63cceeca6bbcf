//! The statistics of a whole engine.

use towline::*;

use crate::support::*;

crate::scenarios![totals_outlive_their_connections, a_stranger_counts_as_a_refusal on Once];

async fn totals_outlive_their_connections(path: Path) {
    let pair = path.pair(MIB).await;
    let second =
        pair.initiator.connect(pair.listener.local_addr(), ConnectOptions::new()).await.unwrap();
    pair.connection.write(pair.all()).await.unwrap();
    second.write(pair.all()).await.unwrap();
    second.read(pair.all()).await.unwrap();
    let beyond = Batch::single(&pair.local, 0, &pair.descriptor, 1, MIB);
    fails(second.read(beyond).await, ErrorKind::OutOfBounds);
    let waiting = pair.connection.recv(Blocks::single(&pair.local, 0, 1));

    let now = pair.initiator.stats();
    assert_eq!((now.in_flight, now.connections), (1, [(path.transport, 2)].into()));
    assert_eq!((now.regions, now.host_bytes, now.gpu_bytes, now.grants), (1, MIB, 0, 0));
    assert_eq!(pair.target.stats().grants, 1);
    waiting.cancel();
    fails(waiting.await, ErrorKind::Cancelled);
    second.close().await;
    pair.connection.close().await;
    drop(second);
    pair.local.deregister().await.unwrap();

    let after = pair.initiator.stats();
    assert_eq!((after.bytes_sent, after.bytes_received), (2 * MIB, MIB));
    assert_eq!((after.transfers, after.in_flight, after.regions, after.host_bytes), (3, 0, 0, 0));
    assert_eq!(after.errors, [(ErrorKind::OutOfBounds, 1), (ErrorKind::Cancelled, 1)].into());
    assert!(after.connections.is_empty());
    let histogram = after.latency_histogram;
    assert!(histogram.buckets.is_sorted_by_key(|bucket| bucket.1) && !histogram.sum.is_zero());
    assert_eq!((histogram.count, histogram.buckets.last().unwrap().1), (3, 3));
    // The target's processor does not see what RDMA moves.
    if !path.is_rdma() {
        let counted = || (pair.target.stats().bytes_received, pair.target.stats().bytes_sent);
        until(|| counted() == (2 * MIB, MIB)).await;
    }
}

async fn a_stranger_counts_as_a_refusal(path: Path) {
    let pair = path.pair(KIB).await;
    drop(std::net::TcpStream::connect(pair.listener.local_addr()).unwrap());
    let stranger =
        path.engine_with(|config| config.secret = Some(Secret::new("another secret of theirs")));
    fails(stranger.session(pair.listener.local_addr()).await, ErrorKind::Unauthorized);
    until(|| pair.target.stats().refusals == [(ErrorKind::Unauthorized, 1)].into()).await;
}
