"""What only our `TransferEngine` does: the differences of `docs/mooncake.md`, and the switch."""

import json
import subprocess
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest
from mooncake_host import POOL, PROGRAM, Host
from support import noise

import towline.mooncake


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


def test_blocks_cross_adjacent_registrations_and_may_be_empty():
    memory, engines = (
        [noise(1, 300), noise(2, 300)],
        [towline.mooncake.TransferEngine() for _ in "ab"],
    )
    here, there = (array.ctypes.data for array in memory)
    for engine, base, seam in zip(engines, (here, there), (100, 150), strict=True):
        assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
        starts, lengths = [base, base + seam, 0, base + 290], [seam, 280 - seam, 0, 10]
        assert engine.batch_register_memory(starts, lengths) == 0
    near, name = engines[0], f"127.0.0.1:{engines[1].get_rpc_port()}"
    assert near.batch_transfer_sync_write(name, [here + 50, 0], [there + 60, 0], [200, 0]) == 0
    assert (memory[1][60:260] == memory[0][50:250]).all()
    assert near.transfer_sync_read(name, here, there, 280) == 0
    assert (memory[0][:280] == memory[1][:280]).all()
    assert near.transfer_sync_write(name, here, there + 200, 100) == -1
    assert near.transfer_sync_write(name, here + 200, there, 100) == -1
    assert (memory[1][280:] == noise(2, 300)[280:]).all()
    assert near.batch_unregister_memory([here, 0]) == 0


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


def test_one_command_switches_an_environment_and_never_falls_back(tmp_path):
    venv.create(tmp_path)
    site = Path(sysconfig.get_path("purelib", vars={"base": tmp_path}))
    (site / "towline").symlink_to(Path(towline.__file__).parent)
    (site / "mooncake").mkdir()
    for name in "engine", "tent":
        (site / f"mooncake/{name}.py").touch()

    def python(*arguments):
        ran = subprocess.run([tmp_path / "bin/python", *arguments], capture_output=True, text=True)
        return ran.returncode, ran.stdout + ran.stderr

    def engine():
        return python("-c", "import mooncake.engine as found; print(found.__name__)")[1]

    for action, code, found in [
        ("status", 1, "mooncake.engine"),
        ("enable", 0, "towline.mooncake"),
        ("disable", 0, "mooncake.engine"),
        ("enable", 0, "towline.mooncake"),
        ("status", 0, "towline.mooncake"),
    ]:
        assert python("-m", "towline.mooncake", action)[0] == code and engine().strip() == found
    assert python("-c", "import sys; assert 'towline' not in sys.modules") == (0, "")
    assert "has no TENT" in python("-c", "import mooncake.tent")[1]
    (site / "towline").unlink()
    assert "ImportError: this environment is switched to Towline" in engine()


def started(memory, **how):
    engine = towline.mooncake.TransferEngine()
    assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
    assert engine.register_memory(memory.ctypes.data, memory.nbytes, **how) == 0
    return engine, f"127.0.0.1:{engine.get_rpc_port()}"


def test_pages_and_arrays_move_what_mooncake_moves():
    ours, theirs = noise(1), np.zeros(POOL, np.uint8)
    (engine, _), (_peer, name) = started(ours), started(theirs)
    here, there = ours.ctypes.data, theirs.ctypes.data
    fields = np.array([[here + 4, 40, there, 24, 8], [here, 1, there + 50_000, 2, 1]], np.uint64)
    pages = np.array([1, 100]), np.array([10, 1000])
    assert engine.batch_transfer_sync_write_pages(name, *pages, fields, 1) == 0
    expected = np.zeros(POOL, np.uint8)
    for source, sink, size in (44, 240, 8), (4004, 24_000, 8), (1, 50_020, 1), (100, 52_000, 1):
        expected[sink : sink + size] = ours[source : source + size]
    assert np.array_equal(theirs, expected)
    ours[:] = 0
    assert engine.batch_transfer_sync_read_pages(name, *pages, fields) == 0
    assert np.count_nonzero(ours) == 18 and np.array_equal(ours[44:52], noise(1)[44:52])
    for bad in [[0], [0, 1], fields], [[-1], [0], fields], [[1 << 62], [0], fields], [*pages, [1]]:
        with pytest.raises(ValueError):
            engine.batch_transfer_sync_write_pages(name, *bad)
    arrays = [np.array([number], np.uint64) for number in (here, there, POOL)]
    assert engine.batch_transfer_sync_write_arrays(name, *arrays) == 0
    assert np.array_equal(theirs, ours)
    theirs[:] = 7
    batch = engine.batch_transfer_async_read_arrays(name, *arrays)
    assert engine.get_batch_transfer_status([batch]) == 0 and (ours == 7).all()


def test_memory_that_is_not_remote_accessible_serves_only_its_own_engine():
    ours, theirs = noise(1), noise(2)
    (engine, own), (peer, name) = started(ours, remote_accessible=False), started(theirs)
    assert peer.transfer_sync_write(own, theirs.ctypes.data, ours.ctypes.data, POOL) == -1
    assert engine.transfer_sync_write(name, ours.ctypes.data, theirs.ctypes.data, POOL) == 0
    assert np.array_equal(theirs, noise(1))


def test_the_topology_has_mooncakes_form_and_the_engine_cannot_be_shared(monkeypatch):
    monkeypatch.setenv("TOWLINE_RDMA_LIBRARY", "libabsent.so")
    engine = towline.mooncake.TransferEngine()
    assert json.loads(engine.get_local_topology())["cpu:0"] == [[], []]
    with pytest.raises(NotImplementedError, match="SGLANG_HICACHE_MOONCAKE_REUSE_TE=0"):
        engine.get_engine()


def test_mooncakes_variables_are_honoured_or_named(host):
    fabric = {"MC_IB_TC": "106", "MC_IB_SL": "3", "MC_GID_INDEX": "-1", "NCCL_IB_GID_INDEX": "5"}
    a = host(**fabric, MC_MTU="1024", TOWLINE_RDMA_MTU="512", MC_SLICE_SIZE="1", MC_SID="2")
    settings = dict(a.ask("module._mooncake_settings.of_devices('')"))
    names = "traffic_class", "service_level", "gid_index", "mtu"
    assert [settings.get(f"rdma_{name}") for name in names] == ["106", "3", "5", None]
    ports = {a.start().get_rpc_port() for _ in range(5)}
    assert len(ports) > 1 and all(15_000 <= port <= 17_000 for port in ports)
    assert a.log().splitlines() == ["'MC_SLICE_SIZE' has no effect on Towline"]
    assert (
        21_000
        <= host(MC_MIN_RPC_PORT="21000", MC_MAX_PRC_PORT="21009").start().get_rpc_port()
        < 21_010
    )
    assert host(MC_MIN_RPC_PORT="20000").start().get_rpc_port() >= 20_000
    assert host(MC_MAX_RPC_PORT="9000").start().get_rpc_port() <= 9_000
    a = host(MC_IB_SL="99")
    assert a.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == -1 and "MC_IB_SL" in a.log()


@pytest.mark.parametrize("protocol", ["rdma", "efa", "tcp"])
def test_rdma_that_is_asked_for_and_not_used_is_explained(host, protocol):
    a = host(TOWLINE_TRANSPORTS="", TOWLINE_RDMA_LIBRARY="libabsent.so")
    assert a.initialize("127.0.0.1", "P2PHANDSHAKE", protocol, "") == 0
    log = a.log()
    assert ("asks for RDMA" in log and "libabsent.so" in log) == (protocol != "tcp")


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
