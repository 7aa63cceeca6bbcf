"""What a service needs: screening, peer events, statistics, shutting down and timeouts."""

import asyncio
import inspect
import socket
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import SERVER, SIZE, noise

import towline


def test_a_screened_listener_decides_by_private_data(pair):
    listener = pair.far.listen("127.0.0.1", screened=True)
    with ThreadPoolExecutor() as threads:
        dial = threads.submit(pair.near.connect, listener.address, tag="a", private_data="model 7")
        request = listener.next_request()
        assert (request.tag, request.private_data) == ("a", b"model 7")
        assert request.peer_id == pair.near.id
        assert request.accept("welcome").tag == "a"
        assert dial.result().private_data == b"welcome"
        with pytest.raises(towline.Error):
            request.accept()

        dial = threads.submit(pair.near.connect, listener.address)
        listener.next_request().reject("wrong model")
        with pytest.raises(towline.PeerError, match="wrong model"):
            dial.result()
    with pytest.raises(towline.InvalidInputError):
        pair.listener.next_request()


def test_peer_events_tell_a_goodbye_from_a_failure(spawn):
    with towline.Engine() as engine:
        events, polite, killed = engine.peer_events(), spawn(SERVER), spawn(SERVER)
        for server, end in (polite, polite.succeeds), (killed, killed.end):
            peer = engine.connect(server.hear())
            assert engine.connections()[-1] is peer
            connected = events.get()
            assert (connected.kind, connected.peer_id) == ("connected", peer.peer_id)
            end()
            lost = asyncio.run(events.get_async())
            assert (lost.kind, lost.goodbye) == ("lost", server is polite)
            assert isinstance(lost.error, towline.PeerError)
            assert engine.notifications().get().goodbye == lost.goodbye
    assert list(events) == []


def test_one_grant_covers_scattered_blocks(pair):
    pages = [noise(3, 4096), noise(4, 4096)]
    regions, table = [pair.far.register(page) for page in pages], towline.BlockTable()
    for region in regions:
        table.add(region, np.arange(4) * 1024, 1024)
    with pair.far.grant_blocks("write", table, [6, 1], name="request") as grant:
        assert pair.peer.lookup("request").nbytes == 2048
        pair.peer.write(pair.local, grant.descriptor, 0, 0, 2048).wait()
    assert (pages[1][2048:3072] == pair.here[:1024]).all()
    assert (pages[0][1024:2048] == pair.here[1024:2048]).all()
    with pytest.raises(towline.AccessError):
        pair.peer.write(pair.local, grant.descriptor, 0, 0, 1).wait()

    remote = regions[0].grant_blocks("read", [4000, 0], [96, 4]).descriptor
    pair.peer.read(pair.local, remote, 0, 0, 100).wait()
    assert (pair.here[:100] == np.concatenate([pages[0][4000:], pages[0][:4]])).all()
    with pytest.raises(towline.InvalidInputError, match="no index 8"):
        pair.far.grant_blocks("read", table, [8])


def test_statistics_cover_the_engine(pair):
    pair.peer.write(pair.local, pair.remote).wait()
    with pytest.raises(towline.InvalidInputError) as refused:
        pair.peer.write(pair.local, pair.remote, 0, 1, SIZE).wait()
    stats = pair.near.stats()
    assert (stats.bytes_sent, stats.transfers, stats.in_flight) == (SIZE, 1, 0)
    assert stats.errors == {refused.value.kind: 1}
    assert stats.connections == {pair.peer.stats().transport: 1}
    assert (stats.regions, stats.host_bytes, stats.latency_buckets[float("inf")]) == (1, SIZE, 1)
    assert 0 < stats.latency_p50 <= stats.latency_max


def test_any_binding_serves_metrics(spawn):
    source = """
    import sys
    from towline.mooncake import TransferEngine
    engine = TransferEngine()
    print(engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""), flush=True)
    sys.stdin.read()
    """
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        reserved.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*reserved.getsockname())
        server = spawn(source, TOWLINE_METRICS=address)
        assert server.hear() == "0"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{address}/metrics") as reply:
            assert f'towline_process_id{{engine="0"}} {server.pid}\n' in reply.read().decode()


def test_a_shutdown_lets_transfers_finish(pair):
    writes = [pair.peer.write(pair.local, pair.remote) for _ in range(20)]
    pair.near.shutdown()
    assert [write.wait() for write in writes] == [SIZE] * 20
    assert pair.far.notifications().get().goodbye
    with pytest.raises(towline.ClosedError):
        pair.peer.probe()


CLASSES = [
    it
    for module in (towline, towline.weights)
    for name in module.__all__
    if inspect.isclass(it := getattr(module, name))
]


@pytest.mark.parametrize("owner", CLASSES, ids=lambda owner: owner.__name__)
def test_every_call_that_waits_takes_a_timeout(owner):
    for name in [name for name in dir(owner) if name.endswith("_async") and name[0] != "_"]:
        for twin in name, name.removesuffix("_async"):
            assert "timeout" in inspect.signature(getattr(owner, twin)).parameters, twin


def test_waits_for_a_frozen_peer_time_out(spawn):
    server = spawn(SERVER)
    with towline.Engine(timeout=1000, peer_timeout=1000, connect_timeout=1000) as engine:
        peer, local = engine.connect(server.hear()), engine.alloc(SIZE)
        remote = peer.lookup("kv")
        server.freeze()
        calls = [
            (peer, "probe"),
            (peer, "lookup", "kv"),
            (peer, "published"),
            (peer, "arrival", "never"),
            (engine, "pools", peer.peer_address),
            (engine.peer_events(), "get"),
            (engine.listen("127.0.0.1"), "accept"),
        ]
        for owner, name, *arguments in calls:
            with pytest.raises(towline.TimedOutError):
                getattr(owner, name)(*arguments, timeout=0.01)
            with pytest.raises(towline.TimedOutError):
                asyncio.run(getattr(owner, f"{name}_async")(*arguments, timeout=0.01))
        with pytest.raises(towline.TimedOutError):
            asyncio.run(peer.read(local, remote).wait_async(0.01))
        write = peer.write(local, remote)
        with pytest.raises(towline.TimedOutError):
            engine.shutdown(timeout=0.01)
        assert write.done()
