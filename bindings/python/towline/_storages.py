"""Keeps a torch storage's bytes in place while they are registered.

Holding a storage is not enough. Resizing it, or moving it to shared memory, frees its bytes and
gives it new ones. So both are made to raise until the last registration has ended.
"""

import contextlib
import ctypes
import functools
import sys
import threading
from typing import Any

from ._borrowed import lender_of
from ._errors import error_of

# Every way of sharing a tensor goes through one of these methods of its storage.
_SHARERS = ("share_memory_", "_share_fd_cpu_", "_share_filename_cpu_", "_share_cuda_")
# A `c10::StorageImpl` is longer than this, and has its flags within it.
_SEARCHED_BYTES = 80
# A hold may be collected while its own thread is making another.
_lock = threading.RLock()


def _byte(storage: Any, offset: int) -> ctypes.c_ubyte:
    return ctypes.c_ubyte.from_address(storage._cdata + offset)


@functools.cache
def _resizable_offset() -> int:
    """Torch can clear a storage's `resizable` flag, but has no call that sets it again.

    So we find the flag's byte by trial, on two storages that nobody else has.
    """
    torch = sys.modules["torch"]
    resizable = torch.UntypedStorage(1, device="cpu")
    fixed = torch.frombuffer(bytearray(1), dtype=torch.uint8).untyped_storage()
    for offset in range(_SEARCHED_BYTES):
        byte = _byte(fixed, offset)
        if (_byte(resizable, offset).value, byte.value) == (1, 0):
            byte.value = 1
            is_flag = fixed.resizable()
            byte.value = 0
            if is_flag:
                return offset
    message = f"cannot keep the tensors of torch {torch.__version__} from being resized"
    raise error_of("unsupported", message)


def _refuse_sharing(*_: object, **__: object) -> None:
    raise RuntimeError(
        "the tensor is registered with Towline; share it before registering, or deregister it first"
    )


def _refusals(*harmless: str) -> dict[str, object]:
    return {name: _refuse_sharing for name in _SHARERS if name not in harmless}


_REFUSE_ALL = _refusals()


def _refusals_if_shared(storage: Any) -> dict[str, object]:
    """Sharing it again in the same way would leave its bytes where they are."""
    with contextlib.suppress(RuntimeError):
        storage._get_shared_fd()
        return _refusals("_share_fd_cpu_", "share_memory_")
    return _refusals("_share_filename_cpu_", "share_memory_")


class _Refusal:
    """Stands in torch's table of shares under way, and stops a thread that has found its method."""

    __enter__ = __exit__ = _refuse_sharing


def _await_and_refuse_shares(storage: Any) -> bool:
    """A queue shares a tensor on a thread of its own, which may be moving the bytes just now.

    Says whether it has left a `_Refusal`, which a storage that is shared already does not need.
    """
    module = sys.modules["torch"].storage
    while True:
        with module._share_memory_lock:
            if (under_way := module._share_memory_map.get(storage._cdata)) is None:
                if storage.is_shared():
                    return False
                module._share_memory_map[storage._cdata] = _Refusal()
                return True
        with under_way:
            pass


class _Held:
    """What was changed on one storage, and how many holds there are on it."""

    # A model may have tens of thousands.
    __slots__ = ("count", "is_in_table", "is_on_host", "refusals", "was_resizable")

    def __init__(self, storage: Any, is_on_host: bool) -> None:
        self.count, self.is_on_host = 0, is_on_host
        self.is_in_table = is_on_host and _await_and_refuse_shares(storage)
        self.was_resizable: bool = storage.resizable()
        is_shared = is_on_host and not self.is_in_table
        self.refusals = _refusals_if_shared(storage) if is_shared else _REFUSE_ALL
        if self.was_resizable:
            _byte(storage, _resizable_offset()).value = 0
        storage.__dict__.update(self.refusals)

    def undo(self, storage: Any) -> None:
        if self.was_resizable:
            _byte(storage, _resizable_offset()).value = 1
        for name in self.refusals:
            delattr(storage, name)
        if self.is_in_table:
            del sys.modules["torch"].storage._share_memory_map[storage._cdata]


class StorageHold:
    """While it lives, the bytes of the tensor's storage stay where they are."""

    __slots__ = ("_storage",)

    def __init__(self, tensor: Any) -> None:
        storage = tensor.untyped_storage()
        with _lock:
            held = storage.__dict__.get("_towline_held") or _Held(storage, tensor.is_cpu)
            held.count += 1
            storage._towline_held = held
            self._storage = storage

    def lender(self) -> object | None:
        """The object whose bytes it has borrowed, if any."""
        held = self._storage._towline_held
        return lender_of(self._storage) if held.is_on_host and not held.was_resizable else None

    def is_pinned(self) -> bool:
        return bool(self._storage.is_pinned())

    def __del__(self) -> None:
        if (storage := getattr(self, "_storage", None)) is None or sys.is_finalizing():
            return
        with _lock:
            held = storage._towline_held
            held.count -= 1
            if held.count == 0:
                del storage._towline_held
                held.undo(storage)
