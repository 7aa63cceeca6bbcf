import array
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import SERVER, SIZE, noise

import towline


def test_a_whole_region_moves_each_way(pair):
    assert pair.peer.write(pair.local, pair.remote).wait() == SIZE
    assert (pair.there == noise(1)).all()
    pair.there[:] = noise(3)
    transfer = pair.peer.read(pair.local, pair.remote)
    assert transfer.wait() == transfer.wait() == SIZE
    assert transfer.done() and transfer.progress == (SIZE, SIZE)
    assert (pair.here == noise(3)).all()
    stats = pair.peer.stats()
    assert (stats.bytes_sent, stats.transfers, stats.errors) == (SIZE, 2, 0)
    assert pair.peer.peer_id == pair.far.id == pair.remote.engine_id


def test_a_connection_says_how_many_lanes_it_has(pair):
    with towline.Engine(transports="tcp", tcp_lanes=1, tcp_max_lanes=1) as narrow:
        assert narrow.connect(pair.listener.ticket).stats().lanes == 1


@pytest.mark.parametrize(
    "listed",
    [
        list,
        tuple,
        iter,
        lambda items: array.array("q", items),
        lambda items: [np.int64(item) for item in items],
        lambda items: np.repeat(items, 2)[::2],
        lambda items: np.array(items[::-1])[::-1],
        *(
            lambda items, dtype=dtype: np.array(items, dtype)
            for dtype in ("i8", "u8", "i4", "u4", "i2", ">i8", "O")
        ),
    ],
)
def test_blocks_come_in_any_list_of_integers(pair, listed):
    pair.peer.write(pair.local, pair.remote, listed([0, 300]), listed([500, 7]), np.int32(9)).wait()
    expected = noise(2)
    expected[500:509], expected[7:16] = pair.here[:9], pair.here[300:309]
    assert (pair.there == expected).all()


@pytest.mark.parametrize(
    ("blocks", "error", "words"),
    [
        (([0, 1], [0], 1), ValueError, "local_offsets has 2, remote_offsets has 1"),
        (([0, 1], 0, None), ValueError, "needs lengths"),
        ((-1, 0, 1), ValueError, "not -1"),
        ((np.array([0, -5]), 0, 1), ValueError, "not -5"),
        (([1 << 64], 0, 1), ValueError, str(1 << 64)),
        ((np.array([0.5]), 0, 1), TypeError, "an integer, not the float 0.5"),
        ((np.zeros((2, 2), int), 0, 1), TypeError, "one dimension"),
        (({0, 8}, 0, 1), TypeError, "in order"),
        ((np.array([True]), 0, 1), TypeError, "mask"),
        ((np.array(True), 0, 1), TypeError, "mask"),
        ((np.array(1, np.longdouble), 0, 1), TypeError, "integer"),
        (("12", 0, 1), TypeError, "str"),
        (([0, 1], 0, 1), ValueError, "one remote destination"),
        (([True, False], [0, 1], 1), TypeError, "mask"),
        (([0, SIZE], [0, 1], 1), towline.InvalidInputError, "block 1"),
        ((0, (1 << 64) - 1, 2), towline.InvalidInputError, "block 0"),
    ],
)
def test_bad_blocks_are_named_and_move_nothing(pair, blocks, error, words):
    with pytest.raises(error, match=words):
        pair.peer.write(pair.local, pair.remote, *blocks).wait()
    assert (pair.there == noise(2)).all()


def test_an_endless_list_ends(pair):
    with pytest.raises(ValueError, match="at most 16777216 blocks"):
        pair.peer.write(pair.local, pair.remote, itertools.repeat(0), 0, 1)


def test_a_batch_mixes_regions_and_can_be_used_again(pair):
    text = bytearray(b"abc")
    batch = towline.Batch().add(pair.near.register(text), pair.remote)
    batch.add(pair.local, pair.remote, [10, 20], [3, 4], 1)
    assert pair.peer.write_batch(batch).wait() == 5
    assert bytes(pair.there[:5]) == b"abc" + bytes(pair.here[[10, 20]])
    pair.there[:3] = list(b"xyz")
    pair.peer.read_batch(batch).wait()
    assert text == b"xyz"


def test_notifications_tell_of_success_failure_and_loss(pair):
    news = pair.far.notifications()
    with pytest.raises(TimeoutError):
        news.get(timeout=0)
    pair.peer.write(pair.local, pair.remote, notify="réq 1")
    arrived = news.get()
    assert isinstance(arrived, towline.Arrived) and (pair.there == noise(1)).all()
    assert (arrived.payload.decode(), arrived.peer_id) == ("réq 1", pair.near.id)
    arrived.connection.notify(b"\0thanks").wait()
    thanks = pair.near.notifications().get()
    assert thanks.payload == b"\0thanks" and thanks.connection is pair.peer

    pair.grant.revoke()
    with pytest.raises(towline.AccessError) as raised:
        pair.peer.write(pair.local, pair.remote, notify=b"2").wait()
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.kind, error.peer, error.retryable) == ("revoked", pair.listener.address, False)
    failed = news.get()
    assert isinstance(failed, towline.Failed)
    assert (failed.payload, failed.error.kind) == (b"2", "revoked")

    pair.near.close()
    assert isinstance(next(news), towline.PeerLost)
    pair.far.close()
    assert list(news) == []


def test_messages(pair):
    back, inbox = pair.listener.accept(), pair.far.alloc(8)
    back.recv(inbox)
    sent = pair.peer.send(pair.local, [5, 1], [2, 3])
    assert back.recv(inbox).wait() == sent.wait() == 5, "the dropped receive took the message"
    assert inbox.copy_out(0, 5) == bytes(pair.here[[5, 6, 1, 2, 3]])
    pair.peer.send(pair.local, 0, 9)
    with pytest.raises(towline.Error, match="9 bytes"):
        back.recv(inbox).wait()


def test_dropped_transfers_go_on_and_flush_reports_them(pair):
    for offset in range(0, SIZE, 128):
        pair.peer.write(pair.local, pair.remote, offset, offset, 128)
    pair.peer.flush()
    assert (pair.there == noise(1)).all()
    pair.peer.write(pair.local, pair.remote, SIZE, 0, 1)
    with pytest.raises(towline.Error, match="block 0"):
        pair.peer.flush()
    with pytest.raises(towline.Error):
        pair.peer.write(pair.local, pair.remote, SIZE, 0, 1).wait()
    held = pair.peer.write(pair.local, pair.remote, SIZE, 0, 1)
    assert held.done(timeout=60)
    with pytest.raises(towline.Error, match="block 0"):
        pair.near.connect(pair.listener.address).flush()
    del held
    pair.peer.flush()


def test_grants_are_found_and_descriptors_travel(pair):
    region = pair.far.alloc("4k")
    with region.grant("read", 100, 50, by_address=True) as grant:
        found = pair.peer.lookup_address(region.address + 110, 5, "read")
        assert (found.address, found.nbytes, found.access) == (region.address + 100, 50, "read")
        assert pair.peer.published() == [("kv", pair.remote), (None, grant.descriptor)]
        assert towline.Descriptor(bytes(found)) == pickle.loads(pickle.dumps(found)) == found
    with pytest.raises(towline.AccessError, match="revoked"):
        pair.peer.read(pair.local, found, lengths=1).wait()
    with pytest.raises(LookupError, match="nope"):
        pair.peer.lookup("nope")
    with pytest.raises(ValueError, match="64 bytes"):
        towline.Descriptor(b"short")
    with pytest.raises(ValueError, match="read_write"):
        region.grant("execute")


def test_threads_share_a_connection_and_a_transfer(pair):
    part = SIZE // 64
    receive = pair.listener.accept().recv(pair.far.alloc(1))

    def write(index):
        return pair.peer.write(pair.local, pair.remote, index * part, index * part, part).wait()

    with ThreadPoolExecutor(12) as pool:
        waiters = [pool.submit(receive.wait) for _ in range(3)]
        assert sum(pool.map(write, range(64))) == SIZE
        pair.peer.send(pair.local, 0, 1).wait()
        assert [waiter.result() for waiter in waiters] == [1, 1, 1]
    assert (pair.there == noise(1)).all()


def test_an_address_may_be_a_pair(pair):
    port = pair.far.listen(("127.0.0.1", 0)).port
    assert pair.near.connect(("127.0.0.1", port)).peer_id == pair.far.id
    with pytest.raises(ValueError, match=r"\[::1\]:65536"):
        pair.near.connect(("::1", 65536))


def test_a_frozen_peer_times_out_and_leaves_the_buffer_quiet(pair, spawn):
    server = spawn(SERVER)
    peer = pair.near.connect(server.hear())
    remote = peer.lookup("kv")
    server.freeze()
    with pytest.raises(TimeoutError, match=peer.peer_address) as raised:
        peer.read(pair.local, remote).wait(timeout=0.05)
    assert raised.value.peer == peer.peer_address
    with pytest.raises(towline.TimedOutError, match="nothing moved"):
        peer.read(pair.local, remote, timeout=0.05).wait()
    for timeout, error in (-1, TimeoutError), ("soon", ValueError), (10**400, OverflowError):
        late = peer.read(pair.local, remote)
        with pytest.raises(error):
            late.wait(timeout)
        assert late.done()
    cancelled = peer.read(pair.local, remote)
    assert not cancelled.done(timeout=0.01)
    cancelled.cancel()
    with pytest.raises(towline.CancelledError):
        cancelled.wait()
    server.thaw()
    peer.read(pair.near.alloc(SIZE), remote).wait()
    assert (pair.here == noise(1)).all()
    server.end()
    with pytest.raises(ConnectionError) as raised:
        peer.probe()
    assert raised.value.retryable


def test_an_engine_that_listens_need_not_be_kept(spawn):
    program = """
        import gc, towline
        address = towline.Engine().listen("127.0.0.1").address
        gc.collect()
        print(towline.Engine().connect(address).published())
    """
    assert spawn(program).succeeds() == "[]"


def test_a_ticket_works_in_place_of_an_address(pair):
    with towline.Engine(secret="another cluster's secret", encryption="required") as guest:
        with pytest.raises(towline.PeerError, match="TOWLINE_SECRET"):
            guest.connect(pair.listener.address)
        ticket = pair.listener.ticket
        peer = guest.connect(f" {ticket}\n")
        assert peer.peer_address == pair.listener.address
        assert len(peer.published()) == len(pair.peer.published()) > 0
        with pytest.raises(ValueError, match="cut short") as raised:
            guest.connect(ticket[:-1])
        assert ticket[15:39] not in f"{raised.value!r} {peer!r} {pair.listener!r}"


def test_settings_and_endings_are_explained(pair):
    with pytest.raises(ValueError, match="TOWLINE_TCP_LANES"):
        towline.Engine(tcp_lanes=99)
    for secret in "", b"\xff":
        with pytest.raises(ValueError, match="secret"):
            towline.Engine(secret=secret)
    with pytest.raises(ValueError, match="not a setting; did you mean tcp_lanes"):
        towline.Engine(lanes=1)
    with pytest.raises(ValueError, match="timeout"):
        pair.peer.notify(b"", timeout="3s")
    with pytest.raises(TypeError, match="register"):
        pair.peer.write(pair.here, pair.remote)
    with towline.Engine() as engine, pytest.raises(TypeError, match=r"an array .* not list"):
        engine.register([1, 2])
    with (
        towline.Engine(
            secret="open sesame, please", tcp_no_delay=True, allow=["127.0.0.1"]
        ) as guarded,
        pytest.raises(towline.PeerError, match="secret"),
    ):
        pair.near.connect(guarded.listen("127.0.0.1").address)
    with pytest.raises(towline.ClosedError):
        guarded.alloc(1)
    pair.listener.stop()
    pair.peer.disconnect()
    with pytest.raises(towline.ClosedError):
        pair.peer.notify(b"").wait()
