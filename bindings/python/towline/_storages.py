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


def _harmless_sharers(storage: Any) -> tuple[str, ...]:
    """Those that would leave its bytes where they are, since it is shared in that way already."""
    if storage.device.type != "cpu" or not storage.is_shared():
        return ()
    with contextlib.suppress(RuntimeError):
        storage._get_shared_fd()
        return ("_share_fd_cpu_", "share_memory_")
    return ("_share_filename_cpu_", "share_memory_")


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

    def __init__(self, storage: Any) -> None:
        self.count = 0
        self.is_in_table = storage.device.type == "cpu" and _await_and_refuse_shares(storage)
        self.was_resizable: bool = storage.resizable()
        self.refused = set(_SHARERS) - set(_harmless_sharers(storage))
        if self.was_resizable:
            _byte(storage, _resizable_offset()).value = 0
        vars(storage).update(dict.fromkeys(self.refused, _refuse_sharing))

    def undo(self, storage: Any) -> None:
        if self.was_resizable:
            _byte(storage, _resizable_offset()).value = 1
        for name in self.refused:
            delattr(storage, name)
        if self.is_in_table:
            del sys.modules["torch"].storage._share_memory_map[storage._cdata]


class StorageHold:
    """While it lives, the storage's bytes stay where they are."""

    def __init__(self, storage: Any) -> None:
        with _lock:
            held = getattr(storage, "_towline_held", None) or _Held(storage)
            held.count += 1
            storage._towline_held = held
            self._storage = storage

    def lender(self) -> object | None:
        """The object whose bytes it has borrowed, if any."""
        storage = self._storage
        is_own = storage._towline_held.was_resizable or storage.device.type != "cpu"
        return None if is_own else lender_of(storage)

    def is_pinned(self) -> bool:
        return bool(sys.modules["torch"].cuda.is_initialized() and self._storage.is_pinned())

    def __del__(self) -> None:
        if (storage := getattr(self, "_storage", None)) is None or sys.is_finalizing():
            return
        with _lock:
            held = storage._towline_held
            held.count -= 1
            if held.count == 0:
                del storage._towline_held
                held.undo(storage)
