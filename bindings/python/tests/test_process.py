"""Signals, exits and forks, each in an interpreter of its own."""

import signal
import subprocess
import sysconfig
from pathlib import Path

import pytest
from support import SERVER

import towline

CONNECTED = """
    import asyncio, mmap, os, sys, threading, towline
    engine = towline.Engine(timeout=100, peer_timeout=100)
    peer = engine.connect(sys.argv[1])
    local, remote = engine.register(bytearray(1 << 20)), peer.lookup("kv")
"""


@pytest.mark.parametrize("wait", ["began.set(), transfer.wait()", "asyncio.run(awaited())"])
def test_ctrl_c_cancels_a_wait_that_holds_no_gil(spawn, wait):
    client = spawn(
        CONNECTED
        + f"""
    transfer = peer.recv(local)
    began = threading.Event()
    threading.Thread(target=lambda: began.wait() and print("waiting", flush=True)).start()
    # From here on, that thread runs only if this one gives up the GIL.
    sys.setswitchinterval(1000)
    async def awaited():
        began.set()
        await transfer
    try:
        {wait}
    except KeyboardInterrupt:
        print("interrupted", transfer.done())
    """,
        spawn(SERVER).hear(),
    )
    assert client.hear() == "waiting"
    client.send_signal(signal.SIGINT)
    assert client.succeeds() == "interrupted True"


@pytest.mark.parametrize("frozen", [False, True])
def test_the_interpreter_exits_with_transfers_in_flight(spawn, frozen):
    server = spawn(SERVER)
    client = spawn(
        CONNECTED
        + """
    print(flush=True), input()
    def keep_going(step):
        try:
            while True:
                step()
        except towline.Error:
            pass
    async def read():
        await peer.read(local, remote)
    for step in (
        lambda: peer.write(local, remote).wait(),
        lambda: asyncio.run(read()),
        engine.notifications().get,
        lambda: engine.register(mmap.mmap(-1, 4096)),
        lambda: towline.Batch().add(local, remote, (n for n in range(99999)), 0, 1),
    ):
        threading.Thread(target=keep_going, args=[step], daemon=True).start()
    kept = [peer.read(engine.register(bytearray(1 << 20)), remote) for _ in range(50)]
    for _ in range(50):
        peer.read(engine.register(bytearray(1 << 20)), remote)
    """,
        server.hear(),
    )
    client.hear()
    if frozen:
        server.freeze()
    client.tell()
    assert client.succeeds() == ""


def test_a_forked_child_is_told_and_spoils_nothing(spawn):
    client = spawn(
        CONNECTED
        + """
    import warnings
    warnings.simplefilter("ignore", DeprecationWarning)
    receive = peer.recv(local)
    if os.fork() == 0:
        try:
            peer.probe()
        except towline.ClosedError as error:
            print("forked" in str(error), towline.Engine().connect(sys.argv[1]).probe() > 0)
        sys.exit()
    assert os.wait()[1] == 0
    print(peer.write(local, remote).wait(), receive.done())
    """,
        spawn(SERVER).hear(),
    )
    assert client.succeeds().split() == ["True", "True", str(1 << 20), "False"]


def test_a_worker_that_outlives_its_parent_keeps_neither_port_nor_peers(spawn):
    source = """
    import os, sys, towline
    engine = towline.Engine()
    listener = engine.listen("127.0.0.1")
    print(listener.address, flush=True)
    listener.accept()
    if os.fork() == 0:
        print("working", flush=True)
    sys.stdin.read()
    """
    server = spawn(source)
    with towline.Engine(peer_timeout=1000) as engine:
        address = server.hear()
        engine.connect(address)
        assert server.hear() == "working"
        server.kill()
        server.wait()
        assert not engine.notifications().get().goodbye
        engine.listen(address)
    server.communicate()


def test_the_package_has_the_command():
    command = [Path(sysconfig.get_path("scripts")) / "towline", "bench", "--workload", "ping"]
    said = subprocess.run([*command, "--seconds", "0"], capture_output=True, text=True, check=True)
    assert "Every byte verified" in said.stdout
    refused = subprocess.run([*command, "--nonesuch"], capture_output=True, text=True)
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)


def test_a_forked_child_does_not_keep_the_port(spawn):
    source = """
    import os, towline, warnings
    warnings.simplefilter("ignore", DeprecationWarning)
    engine, (ended, running) = towline.Engine(), os.pipe()
    address = engine.listen("127.0.0.1").address
    if os.fork() == 0:
        os.close(running), os.read(ended, 1), os._exit(0)
    engine.close()
    print(towline.Engine().listen(address).address == address)
    """
    assert spawn(source).succeeds() == "True"


def test_a_forked_childs_writes_stay_its_own(spawn):
    source = """
    import os, towline, warnings
    warnings.simplefilter("ignore", DeprecationWarning)
    view = towline.Engine(transports="local").alloc("4MiB").view()
    view[:6] = b"parent"
    if os.fork() == 0:
        seen, view[:6] = bytes(view[:6]), b"child!"
        os._exit(seen != b"parent")
    print(os.wait()[1], bytes(view[:6]))
    """
    assert spawn(source).succeeds() == "0 b'parent'"


def test_a_daemon_thread_in_a_finalizer_does_not_abort_the_exit(spawn):
    source = """
    import gc, threading, time, towline
    inside = threading.Event()
    class Garbage:
        def __del__(self, sleep=time.sleep, began=inside.set):
            began(), sleep(0.05)
    def collect_under_a_native_call(make=towline._native.Batch):
        gc.disable()
        cycle = Garbage()
        cycle.itself = cycle
        del cycle
        gc.enable()
        make()
    class SlowExit:
        def __del__(self, sleep=time.sleep):
            sleep(0.2)
    # This ends late in the exit, and so lets the daemon thread wake.
    towline.slow_exit = SlowExit()
    gc.set_threshold(1)
    threading.Thread(target=collect_under_a_native_call, daemon=True).start()
    inside.wait()
    """
    assert spawn(source).succeeds() == ""


def test_no_collection_begins_under_a_native_call(spawn):
    """There a finalizer could let the exiting interpreter unwind a daemon thread, and so abort."""
    client = spawn(
        CONNECTED
        + """
    import ctypes, gc, numpy, pickle
    maps = [line.split()[0].split("-") for line in open("/proc/self/maps") if "ne/_native" in line]
    native = range(int(maps[0][0], 16), int(maps[-1][1], 16))
    libc, stack, inside = ctypes.CDLL(None), (ctypes.c_size_t * 256)(), set()
    def collecting(phase, _):
        depth = libc.backtrace(stack, len(stack))
        if any(address in native for address in stack[:depth]):
            inside.add((sys._getframe(1).f_code.co_name, sys._getframe(1).f_lineno))
    async def read():
        await peer.read(local, remote)
    def work():
        transfer = peer.write(local, remote, numpy.array([0], "i2"), [0], [numpy.int8(1)])
        transfer.wait(), transfer.progress, peer.published(), peer.stats(), peer.flush()
        pickle.dumps(remote), engine.register(bytearray(1)).deregister(), asyncio.run(read())
        try:
            peer.lookup("missing")
        except towline.NotFoundError:
            pass
        # What is kept comes from no free list, and so counts towards a collection.
        kept.append(([[] for _ in range(100)], [(n,) * (n % 10) for n in range(1000)]))
    kept = []
    gc.callbacks.append(collecting)
    for threshold in range(1, 40):
        gc.set_threshold(threshold % 5 + 1)
        work()
    print(sorted(inside))
    """,
        spawn(SERVER).hear(),
    )
    assert client.succeeds() == "[]"
