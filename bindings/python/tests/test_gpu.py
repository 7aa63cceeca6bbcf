"""GPU memory: a simulated driver's everywhere, and torch's where there is a GPU."""

import ctypes.util
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

import towline

SIMULATED = Path(__file__).parents[3] / "tests/promises/support/simulated"
DRIVERS = {"cuda": "libcuda.so.1", "hip": "libamdhip64.so.7", "ascend": "libascendcl.so"}

# `Tensor` has what the package uses of torch's.
PROLOGUE = """
    import ctypes, os, sys, types, towline
    driver = ctypes.CDLL(os.environ["DRIVER"])
    kind = "npu" if "ascend" in os.environ["DRIVER"] else "cuda"
    driver.spy_allocate.restype = ctypes.c_uint64

    def allocate(size, gpu=0):
        return driver.spy_allocate(ctypes.c_size_t(size), gpu)

    class Storage:
        resizable, nbytes = lambda self: False, lambda self: 1 << 20

    class Tensor:
        device, layout, nbytes = types.SimpleNamespace(type=kind), "strided", 1 << 20
        is_cpu = is_nested = False
        is_conj = is_neg = lambda self: False
        is_contiguous = lambda self: True
        untyped_storage = lambda self: self.__dict__.setdefault("storage", Storage())
        storage_offset, element_size = lambda self: 0, lambda self: 1
        numel = lambda self: self.nbytes
        data_ptr = lambda self, address=allocate(1 << 20): address

    def spy(name):
        return ctypes.c_long.in_dll(driver, "spy_" + name)

    torch = types.SimpleNamespace(Tensor=Tensor, strided="strided", bool=None)
    sys.modules["torch"] = torch
    vars(torch)[kind] = types.SimpleNamespace(
        is_initialized=lambda: True,
        current_stream=lambda gpu: types.SimpleNamespace(**{kind + "_stream": 70 + gpu}),
    )
"""


def device_array(address, shape, **more):
    interface = {"data": (address, False), "shape": shape, "typestr": "<f2", **more}
    return SimpleNamespace(__cuda_array_interface__=interface)


@pytest.fixture(scope="module")
def drivers(tmp_path_factory):
    def build(vendor):
        library = tmp_path_factory.mktemp("driver") / DRIVERS[vendor]
        source = SIMULATED / f"{vendor}.c"
        subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
        return {"LD_LIBRARY_PATH": str(library.parent), "DRIVER": library.name}

    return {vendor: build(vendor) for vendor in DRIVERS}


@pytest.fixture
def driver(drivers):
    return drivers["cuda"]


@pytest.fixture(params=DRIVERS)
def any_driver(drivers, request):
    return drivers[request.param]


@pytest.mark.parametrize("transport", ["tcp", "local"])
def test_a_tensor_and_an_array_move_between_processes(spawn, any_driver, transport):
    environment = {**any_driver, "TOWLINE_TRANSPORTS": transport}
    owner = """
    engine = towline.Engine()
    region = engine.register(Tensor())
    region.copy_in(0, bytes(range(256)) * 4096)
    region.grant("read", name="kv")
    print(engine.listen("127.0.0.1").address, region.gpu, region.nbytes, flush=True)
    sys.stdin.read()
    """
    address, *facts = spawn(PROLOGUE + owner, **environment).hear().split()
    assert facts == ["0", str(1 << 20)]
    reader = """
    interface = {"data": (allocate(1 << 20, gpu=1), False), "shape": (512, 1024), "typestr": "<f2"}
    engine = towline.Engine()
    region = engine.register(types.SimpleNamespace(__cuda_array_interface__=interface))
    peer = engine.connect(sys.argv[1])
    peer.read(region, peer.lookup("kv")).wait()
    assert region.copy_out() == bytes(range(256)) * 4096
    print(region.gpu, peer.is_local, peer.stats().bytes_pulled)
    """
    expected = f"1 True {1 << 20}" if transport == "local" else "1 False 0"
    assert spawn(PROLOGUE + reader, address, **environment).succeeds() == expected


@pytest.mark.parametrize(
    "start",
    [
        "peer.write(on_gpu, to_host)",
        "peer.read(on_gpu, to_host)",
        "peer.write_batch(towline.Batch().add(on_gpu, to_host))",
        "peer.read_indexed(table(on_gpu), table(to_host), 0, 0)",
        "(back.recv(far_host), peer.send(on_gpu))[1]",
        "(back.send(far_host), peer.recv(on_gpu))[1]",
        "back.read(far_host, on_gpu.grant('read').descriptor)",
    ],
)
def test_work_waits_for_the_current_stream(spawn, drivers, start):
    vendors = DRIVERS if start.startswith("peer.write(") else ["cuda"]
    source = f"""
    near, far = towline.Engine(), towline.Engine()
    listener = far.listen("127.0.0.1")
    peer, back = near.connect(listener.address), listener.accept()
    on_gpu, far_host = near.register(Tensor()), far.alloc(1 << 20)
    to_host = far_host.grant("read_write").descriptor
    table = lambda owner: towline.BlockTable().add(owner, 0, 1 << 20)
    spy("launched").value = 1
    # Both ends of a message are kept, since a receive that is dropped is cancelled.
    kept, recv = [], back.recv
    back.recv = lambda region: kept.append(recv(region))
    transfer = {start}
    peer.read(near.alloc(1 << 20), to_host).wait()
    print(transfer.done(0.2), spy("recorded_stream").value, spy("copies").value)
    spy("finished").value = 1
    print(transfer.wait())
    """
    for vendor in vendors:
        said = spawn(PROLOGUE + source, **drivers[vendor]).succeeds()
        assert said.split() == ["False", "70", "0", "1048576"]


def test_mooncakes_calls_on_cuda_come_after_the_streams_work(spawn, driver):
    source = """
    import towline.mooncake
    engine, stream = towline.mooncake.TransferEngine(), ctypes.c_void_p()
    ours, theirs, word = allocate(4096), allocate(4096), ctypes.create_string_buffer(b"kernel")
    engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
    engine.batch_register_memory([ours, theirs], [4096, 4096])
    name = f"127.0.0.1:{engine.get_rpc_port()}"
    cuda, context = driver, ctypes.c_void_p()
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 100)
    cuda.cuCtxPushCurrent_v2(context)
    cuda.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(2)))
    # The simulated driver makes this copy only when its stream is synchronised.
    cuda.cuStreamCreateWithPriority(ctypes.byref(stream), 1, -5)
    cuda.cuMemcpyAsync(ctypes.c_uint64(ours), word, ctypes.c_size_t(6), stream)
    engine.transfer_write_on_cuda(name, ours, theirs, 6, stream.value)
    engine.batch_transfer_read_on_cuda(name, [ours + 6], [theirs], [6], stream.value)
    print(engine.read_bytes_from_buffer(ours, 12).decode(), "cuda:1" in engine.get_local_topology())
    try:
        engine.transfer_read_on_cuda(name, ours, theirs, 5000, stream.value)
    except RuntimeError:
        print("raised")
    """
    said = spawn(PROLOGUE + source, **driver).succeeds()
    assert said.split() == ["kernelkernel", "True", "raised"]


def test_mooncake_moves_each_vendors_memory(spawn, any_driver):
    source = """
    import json, towline.mooncake
    engine, ours, theirs = towline.mooncake.TransferEngine(), allocate(4096), allocate(4096, 1)
    engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
    engine.batch_register_memory([ours, theirs], [4096, 4096])
    engine.write_bytes_to_buffer(ours, b"block", 5)
    code = engine.transfer_sync_write(f"127.0.0.1:{engine.get_rpc_port()}", ours, theirs, 5)
    print(code, engine.read_bytes_from_buffer(theirs, 5).decode())
    print(list(json.loads(engine.get_local_topology()))[-1])
    """
    kind = dict(zip(DRIVERS.values(), ["cuda", "hip", "npu"], strict=True))[any_driver["DRIVER"]]
    assert spawn(PROLOGUE + source, **any_driver).succeeds().split() == ["0", "block", f"{kind}:1"]


@pytest.mark.parametrize("transport", ["tcp", "local"])
def test_nixl_moves_gpu_memory(spawn, any_driver, transport, tmp_path):
    pytest.importorskip("nixl_cu12", reason="needs NIXL: scripts/test-python")
    source = """
    del sys.modules["torch"]
    import nixl_agents
    nixl_agents.start_nixl(under=sys.argv[1])
    near, far, size = nixl_agents.Agent("near", 1), nixl_agents.Agent("far", 2), 1 << 20
    places = [(allocate(size, gpu), size, gpu) for gpu in (0, 1)]
    for agent, place in zip((near, far), places):
        agent.nixl.register_memory([(*place, "")], "VRAM")
    near.meet(far)
    ours, theirs = (near.nixl.get_xfer_descs([place], "VRAM") for place in places)
    hosts = [near.blocks(agent.address, [(0, size)]) for agent in (near, far)]
    steps = ("WRITE", hosts[0], theirs), ("READ", ours, theirs), ("WRITE", ours, hosts[1])
    for op, here, there in steps:
        near.run(near.nixl.initialize_xfer(op, here, there, "far"))
    print((near.memory == far.memory).all())
    """
    environment = {"TOWLINE_TRANSPORTS": transport, "PYTHONPATH": str(Path(__file__).parent)}
    said = spawn(PROLOGUE + source, tmp_path, **any_driver, **environment).succeeds()
    assert said.endswith("True")


def test_a_gpu_tensor_cannot_be_shared_while_it_is_registered(spawn, driver):
    source = """
    Storage._share_cuda_ = lambda self: print("shared")
    tensor = Tensor()
    with towline.Engine() as engine, engine.register(tensor):
        try:
            tensor.untyped_storage()._share_cuda_()
        except RuntimeError as error:
            print("registered" in str(error))
    tensor.untyped_storage()._share_cuda_()
    """
    assert spawn(PROLOGUE + source, **driver).succeeds().split() == ["True", "shared"]


def test_a_second_ctrl_c_waits_until_the_memory_is_quiet(spawn, driver):
    source = """
    import os, signal, threading, time
    near, far = towline.Engine(), towline.Engine()
    peer = near.connect(far.listen("127.0.0.1").address)
    on_gpu, remote = near.register(Tensor()), far.alloc(1 << 20).grant("read").descriptor
    spy("holds").value = 99
    transfer = peer.read(on_gpu, remote)
    def press():
        while not spy("waiting").value:
            time.sleep(0.001)
        # Signals are looked for every 0.1 s.
        for _ in range(3):
            time.sleep(0.25)
            os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.25)
        spy("holds").value = 0
    def interrupt(*_):
        copies_when_raised.append(spy("waiting").value)
        raise KeyboardInterrupt
    copies_when_raised = []
    signal.signal(signal.SIGINT, interrupt)
    threading.Thread(target=press).start()
    try:
        try:
            transfer.wait()
        finally:
            time.sleep(0)
    except KeyboardInterrupt:
        print(copies_when_raised, transfer.done())
    """
    assert spawn(PROLOGUE + source, **driver).succeeds() == "[1, 0] True"


def test_mooncake_takes_device_addresses(spawn, driver):
    source = """
    from towline.mooncake import TransferEngine
    near, far, here, there = TransferEngine(), TransferEngine(), allocate(64), allocate(64)
    for engine, address in (near, here), (far, there):
        assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
        assert engine.register_memory(address, 64) == 0
    assert near.write_bytes_to_buffer(here, b"bytes", 5) == 0
    assert near.transfer_sync_write(f"127.0.0.1:{far.get_rpc_port()}", here, there + 3, 5) == 0
    print(far.read_bytes_from_buffer(there + 3, 5))
    """
    assert spawn(PROLOGUE + source, **driver).succeeds() == "b'bytes'"


def test_an_array_that_is_not_one_range_is_refused(pair):
    with pytest.raises(ValueError, match="contiguous"):
        pair.near.register(device_array(4096, (4, 8), strides=(2, 16)))
    with pytest.raises(ValueError, match="host memory"):
        pair.local.copy_in(0, device_array(4096, (4, 8)))


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="needs a host without CUDA")
def test_without_a_driver_the_error_says_so(pair):
    with pytest.raises(towline.Error, match=r"libcuda\.so\.1"):
        pair.near.register(device_array(4096, (4, 1, 8), strides=(16, 7, 2)))


@pytest.mark.skipif("REAL_GPU" not in os.environ, reason="needs a GPU: scripts/test-gpu")
@pytest.mark.parametrize("transport", ["tcp", "local"])
def test_real_tensors_move_between_processes(spawn, transport):
    import torch

    owner = """
    import sys, torch, towline
    torch.zeros(5, device="cuda")
    engine, cache = towline.Engine(), torch.arange(1 << 22, device="cuda").to(torch.bfloat16)
    engine.register(cache[1000:]).grant("read", name="kv")
    print(engine.listen("127.0.0.1").address, flush=True)
    sys.stdin.read()
    """
    address = spawn(owner, TOWLINE_TRANSPORTS=transport).hear()
    expected = torch.arange(1 << 22, device="cuda").to(torch.bfloat16)[1000:]
    found = torch.zeros_like(expected)
    with towline.Engine(transports=transport) as engine:
        peer, region = engine.connect(address), engine.register(found)
        peer.read(region, peer.lookup("kv")).wait()
        assert region.gpu == 0 and torch.equal(found, expected)
        assert peer.stats().bytes_pulled == (found.nbytes if peer.is_local else 0)
        with pytest.raises(RuntimeError, match="not resizable"):
            found.untyped_storage().resize_(0)
