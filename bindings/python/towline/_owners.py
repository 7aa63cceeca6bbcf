"""Finds out where a buffer's bytes are, and holds whatever really owns them."""

import contextlib
import ctypes
import sys
from typing import Any, NamedTuple

from . import _native
from ._buffers import byte_view, check_tensor, device_range, is_a
from ._storages import StorageHold
from ._streams import CURRENT_GPU


class Lent(NamedTuple):
    region: _native.Region
    gpus: tuple[int, ...]
    """Those whose streams may be using it."""


def _holds_behind(buffer: Any) -> list[object]:
    """A NumPy array only refers to its base, which can still be closed, resized or shared."""
    holds: list[object] = []
    while buffer is not None:
        if is_a(buffer, "torch", "Tensor"):
            return [*holds, StorageHold(buffer.untyped_storage())]
        if is_a(buffer, "numpy", "ndarray"):
            buffer = buffer.base
        elif isinstance(buffer, memoryview):
            # One that has been released cannot say what it showed.
            with contextlib.suppress(ValueError):
                holds.append(memoryview(buffer))
                buffer = buffer.obj
                continue
            break
        else:
            # An object that has a view refuses to free its bytes.
            with contextlib.suppress(TypeError):
                holds.append(memoryview(buffer))
                break
            buffer = getattr(buffer, "base", None)
    return holds


def _lend_tensor(engine: _native.Engine, tensor: Any) -> Lent:
    check_tensor(tensor)
    hold = StorageHold(tensor.untyped_storage())
    address, length = tensor.data_ptr(), tensor.nbytes
    if tensor.device.type == "cuda":
        return _on_gpu(engine.lend_device(address, length, False, hold))
    view = memoryview((ctypes.c_ubyte * length).from_address(address) if length else bytearray())
    is_pinned = sys.modules["torch"].cuda.is_initialized() and tensor.is_pinned()
    return Lent(engine.lend(view, hold, hold.may_be_borrowed), (CURRENT_GPU,) if is_pinned else ())


def _on_gpu(region: _native.Region) -> Lent:
    return Lent(region, () if region.gpu is None else (region.gpu,))


def lend(engine: _native.Engine, buffer: Any) -> Lent:
    if is_a(buffer, "torch", "Tensor"):
        return _lend_tensor(engine, buffer)
    if (found := device_range(buffer)) is not None:
        return _on_gpu(engine.lend_device(*found, buffer))
    view, holds = byte_view(buffer), _holds_behind(buffer)
    may_be_borrowed = any(isinstance(hold, StorageHold) for hold in holds)
    return Lent(engine.lend(view, holds, may_be_borrowed), ())
