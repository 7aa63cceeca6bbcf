"""Finds out where a buffer's bytes are, and holds whatever really owns them."""

import contextlib
import ctypes
import sys
import weakref
from typing import Any, NamedTuple

from . import _native
from ._borrowed import HIDDEN_BY_DLPACK
from ._buffers import check_tensor, device_range, is_a, memory_of
from ._errors import InvalidInputError
from ._storages import StorageHold
from ._streams import CURRENT_GPU, DEVICE_TYPES, started


class Lent(NamedTuple):
    region: _native.Region
    gpus: tuple[int, ...]
    """Those whose streams may be using it."""


def holds_behind(buffer: Any) -> list[object]:
    """An array only refers to its base, which can still be closed, resized or shared."""
    holds: list[object] = []
    while buffer is not None:
        if is_a(buffer, "torch", "Tensor"):
            holds.append(hold := StorageHold(buffer))
            buffer = hold.lender()
        elif is_a(buffer, "numpy", "ndarray"):
            # An array with a weak reference refuses to be resized, even with `refcheck=False`.
            holds.append(weakref.ref(buffer))
            buffer = buffer.base
        elif isinstance(buffer, memoryview):
            # One that has been released cannot say what it showed.
            with contextlib.suppress(ValueError):
                holds.append(memoryview(buffer))
                buffer = buffer.obj
                continue
            break
        elif type(buffer).__name__ == "PyCapsule" and "dltensor" in repr(buffer):
            raise InvalidInputError(HIDDEN_BY_DLPACK)
        else:
            # An object that has a view refuses to free its bytes.
            with contextlib.suppress(TypeError):
                holds.append(memoryview(buffer))
                break
            buffer = getattr(buffer, "base", None)
    return holds


def streams_of(holds: list[object]) -> tuple[int, ...]:
    if started() is None:
        return ()
    is_pinned = any(isinstance(hold, StorageHold) and hold.is_pinned() for hold in holds)
    return (CURRENT_GPU,) if is_pinned else ()


def _lend_tensor(engine: _native.Engine, tensor: Any) -> Lent:
    check_tensor(tensor)
    holds = holds_behind(tensor)
    address, length = tensor.data_ptr(), tensor.nbytes
    if tensor.device.type in DEVICE_TYPES:
        return _on_gpu(engine.lend_device(address, length, False, holds))
    view = memoryview((ctypes.c_ubyte * length).from_address(address) if length else bytearray())
    return Lent(engine.lend(view, holds), streams_of(holds))


def _on_gpu(region: _native.Region) -> Lent:
    return Lent(region, () if region.gpu is None else (region.gpu,))


def _as_tensor(storage: Any) -> Any:
    """A tensor of all of the storage's bytes."""
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def lend(engine: _native.Engine, buffer: Any) -> Lent:
    if is_a(buffer, "torch", "UntypedStorage") or is_a(buffer, "torch", "TypedStorage"):
        buffer = _as_tensor(buffer.untyped())
    if is_a(buffer, "torch", "Tensor"):
        return _lend_tensor(engine, buffer)
    if (found := device_range(buffer)) is not None:
        return _on_gpu(engine.lend_device(*found, buffer))
    view, holds = memory_of(buffer), holds_behind(buffer)
    return Lent(engine.lend(view, holds), streams_of(holds))
