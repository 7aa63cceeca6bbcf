"""The NIXL plugin, inside real NIXL."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from nixl_agents import Agent, Far, start_nixl
from support import SIZE, noise

import towline

errors = pytest.importorskip("nixl_cu12._bindings", reason="needs NIXL: scripts/test-python")
HERE = str(Path(__file__).parent)
SECRET = "the secret of the NIXL tests"


@pytest.fixture(scope="module", autouse=True)
def plugin(tmp_path_factory):
    start_nixl(under=tmp_path_factory.mktemp("plugins"))


@pytest.fixture(params=["local", "tcp"])
def transport(request, monkeypatch):
    monkeypatch.setenv("TOWLINE_TRANSPORTS", request.param)


@pytest.fixture
def agents(transport):
    near, far = Agent("near", 1), Agent("far", 2)
    near.meet(far)
    return near, far


@pytest.mark.parametrize("op", ["WRITE", "READ"])
def test_scattered_blocks_move_and_then_notify(agents, op):
    near, far = agents
    source, sink = (near, far) if op == "WRITE" else (far, near)
    expected = sink.memory.copy()
    expected.reshape(-1, 512)[:, :100] = source.memory.reshape(-1, 512)[:, :100]
    handle = near.prepare(op, far, [(at, 100) for at in range(0, SIZE, 512)], b"done")
    near.nixl.transfer(handle)
    assert far.hear() == [("near", b"done")]
    assert np.array_equal(sink.memory, expected)
    near.finish(handle)
    telemetry = near.nixl.get_xfer_telemetry(handle)
    assert (telemetry.totalBytes, telemetry.descCount) == (100 * SIZE // 512, SIZE // 512)


def test_prepared_lists_are_used_by_index_and_posted_again(agents):
    near, far = agents
    pages = [(at, 4096) for at in range(0, SIZE, 4096)]
    local = near.nixl.prep_xfer_dlist("NIXL_INIT_AGENT", near.blocks(near.address, pages))
    remote = near.nixl.prep_xfer_dlist("far", near.blocks(far.address, pages))
    handle = near.nixl.make_prepped_xfer("WRITE", local, [1, 2, 9], remote, [7, 8, 0], b"first")
    for value, message, heard in (1, b"", b"first"), (2, b"second", b"second"), (3, b"", b"second"):
        near.memory[:] = value
        near.run(handle, message)
        assert (far.memory.reshape(-1, 4096)[[7, 8, 0]] == value).all()
        assert far.hear() == [("near", heard)]


def test_an_agent_reaches_itself_even_where_blocks_overlap(monkeypatch):
    monkeypatch.delenv("TOWLINE_TRANSPORTS")
    agent = Agent("alone", 1)
    agent.run(agent.prepare("WRITE", agent, [(0, SIZE - 7)], b"moved", shift=7))
    assert np.array_equal(agent.memory[7:], noise(1)[:-7])
    agent.nixl.send_notif("alone", b"sent")
    assert agent.hear(2) == [("alone", b"moved"), ("alone", b"sent")]


def test_registrations_may_overlap_repeat_and_be_empty(transport):
    near, far = Agent("near", 1), Agent("far", 2)
    again, _, _ = far.register(0, SIZE), far.register(100, 200), far.register(SIZE, 0)
    near.meet(far)
    far.nixl.deregister_memory(again)
    near.run(near.prepare("WRITE", far, [(0, 0), (150, 10), (0, SIZE), (SIZE, 0)]))
    assert np.array_equal(far.memory, noise(1))


@pytest.mark.parametrize("size", [0, 1, 65_520, 65_521, 5 << 20])
def test_notifications_of_any_length_arrive_whole(agents, size):
    near, far = agents
    message = noise(3, size).tobytes()
    near.nixl.send_notif("far", message)
    assert far.hear() == [("near", message)]
    handle = near.prepare("WRITE", far, message=message or b"x")
    near.nixl.transfer(handle)
    assert far.hear() == [("near", message or b"x")] and np.array_equal(far.memory, noise(1))
    near.finish(handle)


def test_a_last_notification_outlives_its_sender(transport):
    far = Agent("far", 2)
    for removes in False, True:
        near = Agent("near", 1)
        near.meet(far)
        near.nixl.send_notif("far", b"goodbye")
        if removes:
            near.nixl.remove_remote_agent("far")
        del near
        assert far.hear() == [("near", b"goodbye")]


def test_deregistering_is_a_fence_and_no_successor_is_written(agents):
    near, far = agents
    handle = near.prepare("WRITE", far, message=b"never")
    far.nixl.deregister_memory(far.registered)
    far.register(0, SIZE)
    with pytest.raises(errors.nixlNotFoundError):
        near.run(handle)
    near.nixl.send_notif("far", b"later")
    assert far.hear() == [("near", b"later")] and np.array_equal(far.memory, noise(2))
    near.nixl.remove_remote_agent("far")
    near.meet(far)
    near.run(near.prepare("WRITE", far))


def test_a_range_that_one_list_names_twice_is_fenced_with_that_list(transport):
    near, far = Agent("near", 1), Agent("far", 2)
    far.nixl.deregister_memory(far.registered)
    twice = far.nixl.register_memory([(far.address, SIZE, 0, "")] * 2, "DRAM")
    near.meet(far)
    far.nixl.deregister_memory(twice)
    with pytest.raises(errors.nixlNotFoundError):
        near.run(near.prepare("WRITE", far))
    assert np.array_equal(far.memory, noise(2))


def test_a_peer_that_has_never_asked_for_notifications_holds_up_no_transfer(agents):
    near, far = agents
    handle = near.prepare("READ", far, [(0, 8)])
    messages = [b"%60000d" % number for number in range(200)]
    for message in messages:
        near.run(handle, message)
    assert far.hear(len(messages)) == [("near", message) for message in messages]


def test_a_peer_that_never_asks_keeps_only_the_newest_notifications():
    near, far = Agent("near", 1), Agent("far", 2)
    near.meet(far)
    handle = near.prepare("READ", far, [(0, 8)])
    for number in range(7):
        near.run(handle, bytes([number]) * (60 << 20))
    heard = [message[0] for _, message in far.hear()]
    # The last one may have been on its way still.
    assert heard[0] in (2, 3) and heard[:4] == list(range(heard[0], heard[0] + 4))


@pytest.mark.parametrize("op", ["WRITE", "READ"])
def test_removing_an_agent_stops_its_transfers(spawn, transport, op):
    size = 64 << 20
    near, far = Agent("near", 1, size=size), Far(spawn, size)
    near.meet(far)
    far.process.freeze()
    handle = near.prepare(op, far, [(0, size)])
    near.nixl.transfer(handle)
    near.nixl.remove_remote_agent("far")
    near.memory[:] = 0
    near.meet(far)
    sink = Agent("sink", 3, size=size)
    near.nixl.register_memory([(sink.address, size, 0, "")], "DRAM")
    blocks = near.blocks(sink.address, [(0, size)]), near.blocks(far.address, [(0, size)])
    later = near.nixl.initialize_xfer("WRITE", *blocks, "far")
    near.nixl.transfer(later)
    far.process.thaw()
    near.finish(later)
    sink.memory[:] = 0
    near.run(near.nixl.initialize_xfer("READ", *blocks, "far"))
    assert np.array_equal(sink.memory, noise(3, size)) and not near.memory.any()


def test_lists_that_outlive_their_memory_give_an_error(agents):
    near, far = agents
    local = near.nixl.prep_xfer_dlist("NIXL_INIT_AGENT", near.blocks(near.address, [(0, 8)]))
    remote = near.nixl.prep_xfer_dlist("far", near.blocks(far.address, [(0, 8)]))
    handle = near.nixl.make_prepped_xfer("READ", local, [0], remote, [0])
    near.nixl.deregister_memory(near.registered)
    with pytest.raises(errors.nixlNotFoundError):
        near.run(handle)
    with pytest.raises(errors.nixlNotFoundError):
        near.nixl.make_prepped_xfer("READ", local, [0], remote, [0])
    with pytest.raises(errors.nixlBackendError):
        near.nixl.register_memory([(4096, 4096, 0, "")], "DRAM")
    assert np.array_equal(near.memory, noise(1))


@pytest.mark.parametrize("op", ["WRITE", "READ"])
def test_releasing_a_handle_is_a_fence(spawn, transport, op):
    size = 64 << 20
    near, far = Agent("near", 1, size=size), Far(spawn, size)
    near.meet(far)
    far.process.freeze()
    handle = near.prepare(op, far, [(0, size)])
    assert near.nixl.transfer(handle) == near.nixl.check_xfer_state(handle) == "PROC"
    with pytest.raises(errors.nixlRepostActiveError):
        near.nixl.transfer(handle)
    handle.release()
    near.memory[:] = 0
    far.process.thaw()
    # This follows the first transfer on every socket, and brings no zeros.
    sink = Agent("sink", 3, size=size)
    near.nixl.register_memory([(sink.address, size, 0, "")], "DRAM")
    blocks = near.blocks(sink.address, [(0, size)]), near.blocks(far.address, [(0, size)])
    near.run(near.nixl.initialize_xfer("READ", *blocks, "far"))
    assert far.ask("zeros") == "0" and not near.memory.any()


def test_a_dead_peer_is_reported_and_its_successor_is_left_alone(spawn, transport):
    near, far = Agent("near", 1), Far(spawn)
    near.meet(far)
    handle = near.prepare("WRITE", far)
    far.process.end()
    with pytest.raises(errors.nixlRemoteDisconnectError):
        near.run(handle)
    # NIXL 1.4 has removed the agent by itself.
    with contextlib.suppress(errors.nixlNotFoundError):
        near.nixl.remove_remote_agent("far")
    with pytest.raises(errors.nixlBackendError):
        near.meet(far)
    successor = Far(spawn)
    near.meet(successor)
    # Most releases of NIXL refuse the old handle themselves. One that posts it removes the agent.
    with pytest.raises((errors.nixlNotFoundError, errors.nixlRemoteDisconnectError)):
        near.run(handle)
    near.meet(successor)
    near.run(near.prepare("READ", successor, message=b"hello"))
    assert np.array_equal(near.memory, noise(2))
    assert successor.ask("hear") == "[('near', b'hello')]"


def test_a_frozen_peer_can_be_added_and_is_used_once_it_wakes(spawn, transport, monkeypatch):
    monkeypatch.setenv("TOWLINE_CONNECT_TIMEOUT", "100s")
    monkeypatch.setenv("TOWLINE_TIMEOUT", "100s")
    near, far = Agent("near", 1), Far(spawn)
    far.process.freeze()
    near.meet(far)
    handle = near.prepare("READ", far)
    near.nixl.transfer(handle)
    far.process.thaw()
    near.finish(handle)
    assert np.array_equal(near.memory, noise(2))


def test_metadata_is_enough_unless_a_secret_is_set(spawn, monkeypatch, tmp_path):
    near, far = Agent("near", 1), Far(spawn, XDG_CONFIG_HOME=str(tmp_path))
    near.meet(far)
    guarded = Far(spawn, TOWLINE_SECRET=SECRET)
    with pytest.raises(errors.nixlBackendError):
        Agent("without", 1).meet(guarded)
    monkeypatch.setenv("TOWLINE_SECRET", SECRET)
    near = Agent("with", 1)
    near.meet(guarded)
    near.run(near.prepare("READ", guarded))
    # The secret is no use without the metadata.
    ticket = re.search(rb"towlineticket[a-z2-7]+", guarded.metadata())[0].decode()
    with (
        towline.Engine(ticket_needs_secret=True) as engine,
        pytest.raises(towline.Error, match="only peers that have its metadata"),
    ):
        engine.connect(ticket)


def test_a_forked_child_can_drop_an_agent(spawn):
    program = """
        import os, nixl_agents
        near, far = nixl_agents.Agent("near", 1), nixl_agents.Agent("far", 2)
        near.meet(far)
        handle = near.prepare("WRITE", far)
        if (child := os.fork()) == 0:
            del handle, near, far
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        near.run(handle)
        print("done")
    """
    assert spawn(program, PYTHONPATH=HERE, NIXL_TELEMETRY_ENABLE="n").succeeds().endswith("done")


def folder(*arguments, **environment):
    command = [sys.executable, "-m", "towline.nixl", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@pytest.mark.parametrize("name", ["TOWLINE", "ucx"])
def test_the_folder_keeps_nixls_own_plugins_unless_one_is_replaced(spawn, tmp_path, name):
    printed = {folder("--as", name, XDG_CACHE_HOME=str(tmp_path)).stdout for _ in range(2)}
    program = """
        import nixl_agents
        near, far = nixl_agents.Agent("near", 1, "UCX"), nixl_agents.Agent("far", 2, "UCX")
        near.meet(far)
        near.run(near.prepare("WRITE", far))
        assert (near.memory == far.memory).all() and "POSIX" in near.nixl.get_plugin_list()
        print(b"towlineticket" in near.metadata())
    """
    [path] = printed
    assert path.startswith(str(tmp_path))
    process = spawn(program, PYTHONPATH=HERE, NIXL_PLUGIN_DIR=path.strip())
    output, said = process.communicate()
    assert output.split()[-1:] == [str(name == "ucx")], said


def test_a_backend_that_nixl_lacks_cannot_be_replaced(tmp_path):
    refused = folder("--as", "UXC", XDG_CACHE_HOME=str(tmp_path))
    assert refused.returncode == 1 and not refused.stdout
    assert "no backend 'UXC'" in refused.stderr and "UCX" in refused.stderr


def test_a_release_that_was_not_checked_is_refused(spawn, tmp_path):
    site = Path(errors.__file__).parents[1]
    shutil.copytree(site / "nixl_cu12", tmp_path / "nixl_cu12")
    shutil.copytree(site / ".nixl_cu12.mesonpy.libs", tmp_path / ".nixl_cu12.mesonpy.libs")
    (tmp_path / "nixl_cu12.libs").symlink_to(site / "nixl_cu12.libs")
    (tmp_path / "nixl_cu12-9.9.9.dist-info").mkdir()
    refused = folder(PYTHONPATH=str(tmp_path))
    assert refused.returncode == 1 and not refused.stdout and "NIXL 9.9.9" in refused.stderr
    # NIXL may also be upgraded after the folder was made.
    program = "import nixl_agents; nixl_agents.Agent('a', 1)"
    process = spawn(program, PYTHONPATH=f"{tmp_path}:{HERE}")
    assert "this is NIXL 9.9.9" in process.communicate()[1] and process.returncode == 1
