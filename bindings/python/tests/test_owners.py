"""Whatever really owns a registered buffer's bytes cannot free them."""

import mmap
import threading
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from support import SIZE


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="needs torch")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda owner: np.ndarray(SIZE, "u1", buffer=owner),
        lambda owner: np.ndarray(SIZE, "u1", buffer=memoryview(owner)).reshape(4, -1)[1:],
        lambda owner: memoryview(np.ndarray(SIZE, "u1", buffer=owner)),
        lambda owner: np.lib.stride_tricks.as_strided(np.ndarray(SIZE, "u1", buffer=owner)),
    ],
)
@pytest.mark.parametrize(
    ("make", "free"),
    [(lambda: mmap.mmap(-1, SIZE), mmap.mmap.close), (lambda: bytearray(SIZE), bytearray.clear)],
)
def test_the_object_behind_an_array_is_held(pair, wrap, make, free):
    owner = make()
    with pair.near.register(wrap(owner)), pytest.raises(BufferError):
        free(owner)
    free(owner)


@pytest.mark.parametrize("wrap", ["numpy.ndarray(N, 'u1', buffer=it.buf)", "torch_tensor(it.buf)"])
def test_shared_memory_that_goes_away_takes_nothing_with_it(spawn, wrap):
    if "torch" in wrap:
        pytest.importorskip("torch", reason="needs torch")
    source = f"""
    import numpy, sys, towline
    from multiprocessing.shared_memory import SharedMemory
    sys.unraisablehook = lambda _: None
    def torch_tensor(buffer):
        import torch
        return torch.frombuffer(buffer, dtype=torch.uint8)
    N, engine = 8 << 20, towline.Engine()
    it = SharedMemory(create=True, size=N)
    it.unlink()
    region = engine.register({wrap})
    del it
    bystander = numpy.zeros(N, "u1")
    peer = engine.connect(engine.listen("127.0.0.1").address)
    peer.write(engine.register(b"x" * N), region.grant("write").descriptor).wait()
    print(bystander.any(), region.copy_out() == b"x" * N)
    """
    assert spawn(source).succeeds() == "False True"


@pytest.mark.parametrize(
    "move",
    [
        lambda tensor: tensor.share_memory_(),
        lambda tensor: ForkingPickler.dumps(tensor[:1]),
        lambda tensor: tensor[:1].resize_(1 << 20),
        lambda tensor: tensor.untyped_storage().resize_(0),
    ],
)
def test_a_tensor_keeps_its_bytes_until_its_last_region_has_gone(pair, torch, move):
    tensor = torch.zeros(64, dtype=torch.uint8)
    address, regions = tensor.data_ptr(), [pair.near.register(part) for part in tensor.split(32)]
    for region in regions:
        with pytest.raises(RuntimeError, match=r"registered with Towline|not resizable"):
            move(tensor)
        pair.peer.read(region, pair.remote).wait()
        region.deregister()
    assert (tensor.data_ptr(), tensor.tolist()) == (address, 2 * pair.there[:32].tolist())
    move(tensor)
    assert tensor.data_ptr() != address


def test_the_tensor_behind_an_array_is_held(pair, torch):
    tensor = torch.zeros(64)
    with pair.near.register(tensor.numpy()[8:]), pytest.raises(RuntimeError, match="registered"):
        tensor.share_memory_()
    assert tensor.share_memory_().is_shared()


def test_a_tensor_that_is_shared_already_can_be_sent(pair, torch):
    tensor = torch.zeros(64, dtype=torch.uint8).share_memory_()
    with pair.near.register(tensor) as region:
        ForkingPickler.dumps(tensor.share_memory_())
        pair.peer.read(region, pair.remote).wait()
    assert tensor.tolist() == pair.there[:64].tolist()


def test_a_refused_or_copied_tensor_is_left_as_it_was(pair, torch):
    tensor = torch.zeros(2, 3)
    with pytest.raises(ValueError, match="contiguous"):
        pair.near.register(tensor.T[::2])
    pair.local.copy_in(0, tensor)
    assert tensor.resize_(1000).share_memory_().is_shared()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda torch, owner: torch.frombuffer(owner, dtype=torch.uint8)[8:],
        lambda torch, owner: torch.from_numpy(np.ndarray(SIZE, "u1", buffer=owner)),
        lambda torch, owner: torch.frombuffer(owner, dtype=torch.uint8).numpy(),
    ],
)
@pytest.mark.parametrize(
    ("make", "free"),
    [
        (lambda: mmap.mmap(-1, SIZE, mmap.MAP_PRIVATE), mmap.mmap.close),
        (lambda: bytearray(SIZE), bytearray.clear),
    ],
)
def test_the_object_behind_a_tensor_is_held(pair, torch, wrap, make, free):
    owner = make()
    with pair.near.register(wrap(torch, owner)), pytest.raises(BufferError):
        free(owner)
    free(owner)


def test_the_tensor_behind_a_tensor_is_held(pair, torch):
    tensor = torch.zeros(64)
    borrower = torch.from_numpy(tensor.numpy())
    with pair.near.register(borrower), pytest.raises(RuntimeError, match="registered"):
        tensor.share_memory_()


def test_an_array_cannot_be_resized_by_force(pair):
    array = np.zeros(64, "u1")
    with pair.near.register(array), pytest.raises(ValueError, match="cannot resize"):
        array.resize(1, refcheck=False)
    array.resize(1, refcheck=False)


def test_an_owner_that_dlpack_hides_is_refused(pair, torch):
    for hidden in np.from_dlpack(torch.zeros(4)), torch.from_dlpack(np.zeros(4)):
        with pytest.raises(ValueError, match="DLPack"):
            pair.near.register(hidden)


def test_a_tensor_that_outgrew_its_storage_is_refused(pair, torch):
    tensor = torch.zeros(64)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="larger than its storage"):
        pair.near.register(tensor)


def test_registering_waits_for_a_share_that_is_under_way(pair, torch):
    tensor = torch.zeros(64 << 20, dtype=torch.uint8)
    sharing = threading.Thread(target=tensor.untyped_storage()._share_fd_cpu_)
    sharing.start()
    while sharing.is_alive() and not torch.storage._share_memory_map:
        pass
    with pair.near.register(tensor) as region:
        sharing.join()
        assert tensor.is_shared() and region.address == tensor.data_ptr()
