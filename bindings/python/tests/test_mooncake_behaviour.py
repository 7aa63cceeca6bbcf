"""One suite for Mooncake's class and for ours.

Mooncake listens on every interface, so it runs only in a network namespace that has just loopback.
"""

import importlib.util
import socket

import pytest
from mooncake_host import POOL, PROGRAM, Host

HALF = POOL // 2


@pytest.fixture(params=["towline.mooncake", "mooncake.engine"])
def host(request, spawn):
    if request.param == "mooncake.engine":
        if importlib.util.find_spec("mooncake") is None:
            pytest.skip("needs mooncake-transfer-engine-non-cuda")
        if [name for _, name in socket.if_nameindex()] != ["lo"]:
            pytest.skip("needs a network namespace of its own: use scripts/test-python")
    return lambda **variables: Host(
        spawn(PROGRAM, request.param, MC_LOG_LEVEL="ERROR", **variables)
    )


@pytest.fixture
def ends(host):
    return host().start(), host().start()


def test_registration_codes(host):
    a = host().start()
    free = a.base + HALF
    assert [a.register_memory(a.base + offset, 10) for offset in (0, 5, HALF - 1)] == [-7, -7, -7]
    assert a.register_memory(free, 0) == -1
    assert [a.unregister_memory(address) for address in (free, a.base + 1)] == [-3, -3]
    assert a.batch_register_memory([free, a.base], [10, 10]) == -7
    assert a.batch_register_memory([free, free + 5], [10, 10]) == -7
    assert a.batch_register_memory([], []) == 0
    assert a.batch_register_memory(buffer_addresses=[free, free + 10], capacities=[10, 10]) == 0
    assert a.batch_unregister_memory([free, free + 10]) == 0
    assert a.batch_unregister_memory([free]) == -3
    assert a.unregister_memory(a.base) == 0
    assert a.register_memory(buffer_addr=a.base, capacity=POOL, location="cpu:0") == 0


def test_synchronous_transfers(ends):
    a, b = ends
    a.fill(0, b"abcdef")
    assert a.transfer_sync_write(b.name, a.base, b.base + 10, 3) == 0
    assert (
        a.batch_transfer_sync_write(
            b.name, [a.base + 5, a.base + 3], [b.base + 13, b.base + 14], [1, 2]
        )
        == 0
    )
    assert b.holds(9, 8) == b"\0abcfde\0"
    assert a.transfer_sync_read(b.name, a.base + 100, b.base + 13, 3) == 0
    assert (
        a.batch_transfer_sync_read(
            target_hostname=b.name,
            buffers=(a.base + 103,),
            peer_buffer_addresses=[b.base + 10],
            lengths=[2],
            transport_hint="",
        )
        == 0
    )
    assert a.holds(100, 6) == b"fdeab\0"
    assert a.transfer_sync_write(a.name, a.base, a.base + 200, 2) == 0 and a.holds(200, 2) == b"ab"
    assert a.transfer_sync_write(b.name, a.base, b.base, 0) == 0
    assert a.batch_transfer_sync_write(b.name, [], [], []) == 0
    assert a.batch_transfer_sync_write(b.name, [a.base], [], [1]) == -1


def test_the_peers_registrations_count_as_they_are_now(ends):
    a, b = ends
    a.fill(0, b"xy")
    assert a.get_first_buffer_address(b.name) == b.base
    assert a.transfer_sync_write(b.name, a.base, b.base + HALF, 1) == -1
    assert b.register_memory(b.base + HALF, HALF) == 0
    assert a.transfer_sync_write(b.name, a.base, b.base + HALF, 1) == 0
    for length in 2, HALF:
        assert b.unregister_memory(b.base + HALF) == b.register_memory(b.base + HALF, HALF) == 0
        assert a.transfer_sync_write(b.name, a.base, b.base + HALF, length) == 0
    assert b.unregister_memory(b.base + HALF) == 0
    assert a.transfer_sync_write(b.name, a.base + 1, b.base + HALF, 1) == -1
    assert b.holds(HALF - 1, 3) == b"\0xy"


def test_asynchronous_transfers(ends):
    a, b = ends
    a.fill(0, b"abc")
    b.fill(50, b"z")
    ids = [
        a.batch_transfer_async_write(b.name, [a.base, a.base + 1], [b.base + 1, b.base], [1, 1]),
        a.batch_transfer_async_read(b.name, [a.base + 50], [b.base + 50], [1]),
    ]
    assert all(ids) and a.get_batch_transfer_status(ids) == a.get_batch_transfer_status([]) == 0
    batch = a.transfer_submit_write(b.name, a.base + 2, b.base + 2, 1)
    while (status := a.transfer_check_status(batch)) == 0:
        pass
    assert (status, b.holds(0, 3), a.holds(50, 1)) == (1, b"bac", b"z")
    outside = a.batch_transfer_async_write(b.name, [a.base], [b.base + HALF], [1])
    assert outside and a.get_batch_transfer_status([outside]) == -1
    assert a.batch_transfer_async_write(b.name, [a.base], [], [1]) == 0


def test_notifications_follow_their_data(ends):
    a, b = ends
    a.fill(0, b"kv")
    assert b.get_notifies() == []
    for call in (
        f"transfer_sync({b.name!r}, base, {b.base}, 2, module.TransferOpcode.Write",
        f"batch_transfer_sync({b.name!r}, [base], [{b.base}], [2], module.Read",
    ):
        assert a.ask(f"engine.{call}, module.TransferNotify('näme', b'msg'))") == 0
        while not (got := b.ask("[(n.name, n.msg) for n in engine.get_notifies()]")):
            pass
        assert (got, b.holds(0, 2)) == ([("näme", "msg")], b"kv")


def test_managed_buffers(ends):
    a, b = ends
    here, there = a.allocate_managed_buffer(100), b.allocate_managed_buffer(100)
    assert (
        a.write_bytes_to_buffer(here, b"a\0cX", 3) == a.write_bytes_to_buffer(here + 3, "é", 2) == 0
    )
    assert a.transfer_sync_write(b.name, here, there, 5) == 0
    assert b.read_bytes_from_buffer(there, 5) == "a\0cé".encode()
    assert a.free_managed_buffer(here, 100) == 0


def test_a_peer_that_is_gone(ends):
    a, b = ends
    assert a.send_probe(b.name) == 0
    b.log()
    assert a.send_probe(b.name) == -102
    assert a.transfer_sync_write(b.name, a.base, b.base, 1) == -1
    assert a.batch_transfer_async_write(b.name, [a.base], [b.base], [1]) == 0
    assert a.transfer_submit_write(b.name, a.base, b.base, 1) == 0
    assert a.get_first_buffer_address(b.name) == 0


def test_the_names_that_callers_use(host):
    names = "int(module.Read), int(module.TransferEngine.TransferOpcode.Write), module.SUPPORT_MUSA"
    assert host().ask(names) == (0, 1, False)
