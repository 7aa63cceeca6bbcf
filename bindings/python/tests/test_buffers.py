import array
import ctypes
import gc
import itertools
import mmap
import weakref

import numpy as np
import pytest
from support import noise

import towline


def fill(pair, buffer):
    """Reads into the buffer, and gives the bytes that it must now hold."""
    region = pair.near.register(buffer)
    pair.peer.read(region, pair.remote).wait()
    return noise(2)[: region.nbytes].tobytes()


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray(5),
        lambda: bytearray(),
        lambda: array.array("d", [1, 2]),
        lambda: mmap.mmap(-1, 4096),
        lambda: (ctypes.c_int * 3)(),
        lambda: memoryview(bytearray(9))[2:7],
    ],
)
def test_buffers_are_filled_in_place(pair, make):
    buffer = make()
    assert fill(pair, buffer) == bytes(buffer)


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3, 4)])
@pytest.mark.parametrize("dtype", ["f2", ">i4", "M8[s]", "i2,f8"])
def test_arrays_are_filled_in_place(pair, shape, dtype):
    buffer = np.zeros(shape, dtype)
    assert fill(pair, buffer) == buffer.tobytes()


def test_tensors_are_filled_in_place(pair):
    torch = pytest.importorskip("torch", reason="needs torch")
    cache = torch.zeros(4, 8, dtype=torch.bfloat16)
    assert fill(pair, cache[1:3]) == cache[1:3].view(torch.uint8).numpy().tobytes()
    assert not cache[0].any() and not cache[3].any()
    for tensor in torch.zeros(3, requires_grad=True), torch.tensor(1.0), torch.zeros(0):
        assert fill(pair, tensor) == tensor.detach().numpy().tobytes()
    pair.peer.write(pair.local, pair.remote, torch.tensor([4]), torch.tensor(0), 1).wait()
    assert pair.there[0] == pair.here[4]
    with pytest.raises(ValueError, match="contiguous"):
        pair.near.register(torch.zeros(2, 3).T[::2])
    with pytest.raises(towline.Error, match="meta"):
        pair.near.register(torch.zeros(1, device="meta"))


@pytest.mark.parametrize("axes", list(itertools.permutations(range(3))))
def test_a_dense_array_has_its_axes_in_any_order(pair, axes):
    memory = np.zeros((2, 3, 4), np.uint16)
    assert fill(pair, memory.transpose(axes)[:, None]) == memory.tobytes()


def test_permuted_tensors_and_storages_are_filled_in_place(pair):
    torch = pytest.importorskip("torch", reason="needs torch")
    for view in (lambda it: it.permute(2, 0, 1)), torch.Tensor.untyped_storage:
        memory = torch.zeros(2, 3, 4, dtype=torch.int16)
        assert fill(pair, view(memory)) == memory.numpy().tobytes()


def test_a_copy_is_never_made_in_another_order(pair):
    with pytest.raises(ValueError, match="C order"):
        pair.local.copy_in(0, np.zeros((2, 3)).T)


@pytest.mark.parametrize(
    ("buffer", "words"),
    [
        (np.zeros(8)[::2], "contiguous"),
        (np.zeros((2, 3)).T[:2], "contiguous"),
        (np.zeros(8)[::-1], "contiguous"),
        (np.broadcast_to(np.zeros(4), (2, 4)), "contiguous"),
        (memoryview(bytearray(8))[::2], "contiguous"),
        (np.array([None]), "objects"),
        ((ctypes.py_object * 1)(), "objects"),
    ],
)
def test_unfit_buffers_are_refused(pair, buffer, words):
    with pytest.raises(towline.InvalidInputError, match=words):
        pair.near.register(buffer)


@pytest.mark.parametrize("buffer", [b"keys", np.frombuffer(b"keys", "u2")])
def test_a_read_only_buffer_is_only_a_source(pair, buffer):
    region = pair.near.register(buffer)
    pair.peer.write(region, pair.remote).wait()
    assert bytes(pair.there[:4]) == b"keys"
    for write_it in (
        lambda: pair.peer.read(region, pair.remote).wait(),
        lambda: region.grant("write"),
        lambda: region.copy_in(0, b"x"),
    ):
        with pytest.raises(towline.AccessError, match="read-only"):
            write_it()


def test_a_grant_keeps_its_buffer_until_the_region_is_deregistered(pair):
    buffer = noise(5)
    alive = weakref.ref(buffer)
    pair.far.register(buffer).grant("read", name="kept")
    del buffer
    gc.collect()
    pair.peer.read(pair.local, pair.peer.lookup("kept")).wait()
    assert (pair.here == noise(5)).all() and alive() is not None
    pair.far.close()
    assert alive() is None


def test_a_buffer_cannot_move_while_it_is_registered(pair):
    buffer = bytearray(4)
    with pair.near.register(buffer) as region, pytest.raises(BufferError):
        buffer.extend(bytes(1000))
    buffer.extend(bytes(1000))
    with pytest.raises(towline.AccessError, match="deregistered"):
        pair.peer.write(region, pair.remote).wait()
    pair.near.register(buffer).grant("read").revoke()
    buffer.clear()


def test_an_allocated_region_has_a_view_that_outlives_it(pair):
    region = pair.near.alloc(" 1.5 KiB")
    floats = np.frombuffer(region.view(), np.float32)
    region.copy_in(4, np.float32(2.5).tobytes())
    floats[0] = 1
    assert region.copy_out(0, 8) == np.float32([1, 2.5]).tobytes()
    with pytest.raises(ValueError, match="do not fit"):
        region.copy_out(0, 1 << 60)
    region.deregister()
    del region
    assert floats.size == 384 and floats.sum() == 3.5
