//! Promise 11: what crosses TCP can be neither read nor changed.

use std::io::Write;

use towline::*;

use crate::support::*;

crate::scenarios![
    payloads_are_in_clear_only_if_both_ends_say_so on Tcp,
    a_changed_bit_on_a_lane_reaches_no_memory on Tcp,
    a_changed_bit_on_the_control_stream_ends_the_link on Tcp,
    a_record_that_arrives_slowly_counts_as_progress on Tcp,
    lanes_outlast_their_keys on Once,
    required_encryption_leaves_rdma_out on Verbs,
];

async fn payloads_are_in_clear_only_if_both_ends_say_so(path: Path) {
    use Encryption::{Off, On, Required};
    let default = Config::default().encryption;
    for ends in [[default, default], [Off, On], [Required, Off], [Off, Off]] {
        let [near, far] = ends.map(|level| path.engine_with(|config| config.encryption = level));
        let pair = path.proxied(near, far, 64 * KIB).await;
        pair.connection.write(pair.all().notify("a private notification")).await.unwrap();
        pair.connection.read(pair.all()).await.unwrap();
        let crossed = |direction: fn(usize) -> Flow, bytes: &[u8]| {
            let holds =
                |flow| pair.proxy().recording(flow).windows(bytes.len()).any(|it| it == bytes);
            (0..=LANES).map(direction).any(holds)
        };
        for direction in [Flow::Up, Flow::Down] {
            assert_eq!(crossed(direction, &noise(1, 32)), ends == [Off, Off], "{ends:?}");
            for private in ["a private notification", "capabilities", "Join", SECRET] {
                assert!(!crossed(direction, private.as_bytes()), "{private}");
            }
        }
    }
}

async fn a_changed_bit_on_a_lane_reaches_no_memory(path: Path) {
    let log = Log::capture(tracing::Level::WARN);
    // The bit is in a record's header, in a short frame, and deep in a long one.
    for (len, after) in [(KIB, 1), (KIB, 500), (4 * MIB, 100_000)] {
        for is_write in [true, false] {
            let pair = path.proxied_pair(len).await;
            let (from, to) =
                if is_write { (&pair.local, &pair.remote) } else { (&pair.remote, &pair.local) };
            let (old, new) = (contents(to), contents(from));
            // The replacements are held, so that the memory can be seen as the damage has left it.
            pair.proxy().hold((1 + LANES..100).map(Flow::Up));
            pair.proxy()
                .flip_a_bit(Flow::lanes(if is_write { Flow::Up } else { Flow::Down }), after);
            let start = if is_write { Connection::write } else { Connection::read };
            let transfer = start(&pair.connection, pair.all());
            until(|| pair.proxy().sockets() > 1 + LANES).await;
            assert_each_byte_from(to, &old, &new);
            pair.proxy().release();
            transfer.await.unwrap();
            assert_holds(to, &new);
        }
    }
    assert!(log.text().contains("bytes were changed on their way"));
}

async fn a_changed_bit_on_the_control_stream_ends_the_link(path: Path) {
    let pair = path.proxied_pair(KIB).await;
    pair.proxy().flip_a_bit([Flow::Up(0)], 10);
    fails(pair.connection.notify("changed").await, ErrorKind::ConnectionLost);
    let (_, error) = lost(&pair.target).await;
    assert!(error.to_string().contains("bytes were changed on their way"), "{error}");
}

async fn a_record_that_arrives_slowly_counts_as_progress(path: Path) {
    let pair = path.pair(KIB).await;
    let (mut mock, mut record) = (raw::Mock::connect(pair.listener.local_addr()), Vec::new());
    let request = raw::request(raw::WRITE, &raw::key(&pair.descriptor), 0, KIB as u32);
    let tls = mock.lane.tls.as_mut().unwrap();
    tls.writer().write_all(&[request, noise(3, KIB)].concat()).unwrap();
    tls.write_tls(&mut record).unwrap();
    let (mut socket, mut unsent) = (&mock.lane.tcp, record.as_slice());
    socket.set_read_timeout(Some(SHORT / 20)).unwrap();
    while socket.peek(&mut [0]).is_err() {
        assert!(unsent.len() > 1, "the target has not said that the frame is moving");
        socket.write_all(unsent.split_off(..1).unwrap()).unwrap();
    }
    assert_holds(&pair.remote, &noise(2, KIB));
    socket.write_all(unsent).and(socket.set_read_timeout(None)).unwrap();
    assert_eq!(mock.next_header(), (raw::DONE, 0, 7));
    assert_holds(&pair.remote, &noise(3, KIB));
}

/// A key lasts for 1 GiB.
async fn lanes_outlast_their_keys(path: Path) {
    let pair = path.pair(1).await;
    let engine = path.engine_with(|config| config.tcp_lanes = 1);
    let (source, sink) =
        (filled(&engine, &noise(3, 64 * MIB)), pair.target.alloc(64 * MIB).unwrap());
    let (grant, log) =
        (sink.grant(.., Access::Write).unwrap(), Log::capture(tracing::Level::DEBUG));
    let connection = engine.session(pair.listener.local_addr()).await.unwrap();
    for _ in 0..17 {
        connection.write(whole(&source, &grant.descriptor())).await.unwrap();
    }
    assert_holds(&sink, &noise(3, 64 * MIB));
    assert!(!log.text().contains("lane lost"));
}

async fn required_encryption_leaves_rdma_out(path: Path) {
    let engine = |level| {
        path.engine_with(|config| {
            (config.transports, config.encryption) = (vec![Transport::Verbs, Transport::Tcp], level)
        })
    };
    for (level, transport) in
        [(Encryption::On, Transport::Verbs), (Encryption::Required, Transport::Tcp)]
    {
        let pair = Pair::new(engine(Encryption::On), engine(level), MIB, false).await;
        pair.connection.write(pair.all()).await.unwrap();
        assert_eq!(pair.connection.stats().transport, Some(transport));
    }
}
