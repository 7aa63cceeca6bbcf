"""What only our `TransferEngine` does: the differences of `docs/mooncake.md`, and the switch."""

import pytest
from mooncake_host import POOL, PROGRAM, Host


@pytest.fixture
def host(spawn):
    return lambda **variables: Host(spawn(PROGRAM, "towline.mooncake", **variables))


def test_bad_input_gets_a_code_and_a_cause(host):
    a, b = host(), host().start()
    assert a.get_rpc_port() == a.register_memory(a.base, 1) == -1
    assert a.initialize("127.0.0.1", "etcd://127.0.0.1:2379", "tcp", "") == -1
    a.start()
    assert a.register_memory(0, 10) == a.register_memory(4096, 10) == -1
    assert a.transfer_sync_write(b.name, a.base + POOL // 2, b.base, 1) == -1
    assert a.transfer_sync_write(b.name, a.base, b.base, -1) == -1
    assert a.transfer_sync_write("no port", a.base, b.base, 1) == -1
    assert a.transfer_check_status(12345) == a.get_batch_transfer_status([0]) == -1
    assert a.write_bytes_to_buffer(4096, b"x", 1) == a.write_bytes_to_buffer(a.base, b"x", 2) == -1
    assert a.read_bytes_from_buffer(4096, 1) == b""
    assert a.free_managed_buffer(a.base, 1) == -1 and a.allocate_managed_buffer(1 << 60) == 0
    assert a.unregister_memory(a.allocate_managed_buffer(1)) == -3
    log = a.log()
    for cause in "not initialized", "P2PHANDSHAKE", "not mapped", "no local region", "batch 12345":
        assert cause in log


def test_a_failed_transfer_delivers_no_notification(host):
    a, b = host().start(), host().start()
    write = (
        f"engine.transfer_sync({b.name!r}, base, {b.base}, 1, 1, module.TransferNotify('', '%s'))"
    )
    assert a.ask(write % "first") == b.unregister_memory(b.base) == 0
    assert a.ask(write % "refused") == -1
    assert b.register_memory(b.base, 1) == a.ask(write % "last") == 0
    got = []
    while "last" not in got:
        got += b.ask("[n.msg for n in engine.get_notifies()]")
    assert got == ["first", "last"]


def test_a_restarted_peer_works_at_the_first_try(host):
    a, b = host().start(), host().start()
    a.fill(0, b"k")
    assert a.transfer_sync_write(b.name, a.base, b.base, 1) == 0
    b.log()
    successor = host(MC_LEGACY_RPC_PORT_BINDING="1")
    assert successor.initialize(b.name, "P2PHANDSHAKE", "tcp", "") == 0
    assert successor.register_memory(successor.base, 1) == 0
    assert a.transfer_sync_write(b.name, a.base, successor.base, 1) == 0
    assert successor.holds(0, 1) == b"k"


def test_a_frozen_peer_is_blamed_for_not_answering(host):
    a, b = host(MC_TRANSFER_TIMEOUT="5").start(), host().start()
    many = [a.base] * 8, [b.base] * 8, [POOL // 2] * 8
    assert a.batch_transfer_sync_write(b.name, *many) == 0
    b.process.freeze()
    assert a.batch_transfer_sync_write(b.name, *many) == -1
    assert "no answer for 5s" in a.log()


def test_mc_transfer_timeout_ends_a_transfer(host):
    # Towline's own timeouts are out of reach, so only this one can end it.
    a = host(MC_TRANSFER_TIMEOUT="1", TOWLINE_TIMEOUT="1h", TOWLINE_PEER_TIMEOUT="1h").start()
    b = host().start()
    assert a.transfer_sync_read(b.name, a.base, b.base, 1) == 0
    b.process.freeze()
    batch = a.batch_transfer_async_read(b.name, [a.base], [b.base], [1])
    assert a.transfer_check_status(batch) == 0
    assert a.transfer_sync_read(b.name, a.base, b.base, 1) == -1
    assert (a.get_batch_transfer_status([batch]), a.transfer_check_status(batch)) == (-1, -2)


@pytest.mark.parametrize(
    ("protocol", "variables", "tries_rdma", "code"),
    [
        ("rdma", {}, True, 0),
        ("TCP", {}, False, 0),
        ("rdma", {"MC_FORCE_TCP": "1"}, False, 0),
        ("tcp", {"MC_FORCE_TCP": "1", "TOWLINE_TRANSPORTS": "verbs"}, True, -1),
        ("tcp", {"MC_TRANSFER_TIMEOUT": "soon"}, False, -1),
    ],
)
def test_the_protocol_is_a_preference(host, protocol, variables, tries_rdma, code):
    without_rdma = {"TOWLINE_TRANSPORTS": "", "TOWLINE_RDMA_LIBRARY": "libabsent.so"}
    a = host(**{**without_rdma, "TOWLINE_LOG": "debug", **variables})
    assert a.initialize("127.0.0.1:1", "P2PHANDSHAKE", protocol, "mlx5_0,mlx5_1") == code
    assert ("libabsent.so" in a.log()) == tries_rdma


@pytest.mark.parametrize("hides_mooncake", [False, True])
def test_install_takes_over_the_import(spawn, hides_mooncake):
    program = f"""
        import importlib.util, sys, towline.mooncake
        towline.mooncake.install(), towline.mooncake.install()
        assert "mooncake" not in sys.modules
        if {hides_mooncake}:
            sys.path = [folder for folder in sys.path if "site-packages" not in folder]
        import mooncake.engine
        from mooncake.engine import TransferEngine
        from mooncake import engine
        assert engine is mooncake.engine and importlib.util.find_spec("mooncake")
        print(TransferEngine.__module__)
    """
    assert spawn(program).succeeds() == "towline.mooncake"


def test_localhost_is_not_every_interface(host):
    a = host()
    assert a.initialize("localhost:1234", "P2PHANDSHAKE", "tcp", "") == 0
    assert a.send_probe(f"localhost:{a.get_rpc_port()}") == 0
    assert a.send_probe(f"127.0.0.2:{a.get_rpc_port()}") == -102


def test_a_target_exits_cleanly_while_it_is_written(host):
    a, b = host().start(), host().start()
    blocks = f"[base] * 99999, [{b.base} + n % 999 * 512 for n in range(99999)], [256] * 99999"
    a.fill(0, b"k")
    a.ask(f"[engine.batch_transfer_async_write({b.name!r}, {blocks}) for _ in range(20)]")
    while b.holds(0, 1) != b"k":
        pass
    assert b.process.succeeds() == a.process.succeeds() == ""
