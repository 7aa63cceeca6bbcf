"""Finds the object whose bytes a torch storage has borrowed.

`torch.frombuffer` and `torch.from_numpy` keep a reference to that object, but let it free its
bytes, and no call tells which it is. The reference lies in a closure that the storage runs when it
ends. We learn by trial where that is, and believe it only of a storage that runs the same code.
"""

import ctypes
import functools
import sys
from typing import Any, NamedTuple

from ._errors import InvalidInputError, error_of

HIDDEN_BY_DLPACK = "DLPack hides who owns these bytes; register the array that it was made from"

# A `c10::StorageImpl` has its address, its deleter and the deleter's argument within so many words.
_STORAGE_WORDS = 8
# That argument is the address again, and then a `std::function`: what it captured, and its code.
_CAPTURED, _CODE = 1, 4


class _Layout(NamedTuple):
    deleter_at: int
    closure_deleter: int
    """The deleter of every storage that ends by running a closure."""


def _word(address: int, index: int) -> int:
    return ctypes.c_size_t.from_address(address + index * ctypes.sizeof(ctypes.c_size_t)).value


@functools.cache
def _layout() -> _Layout:
    torch = sys.modules["torch"]
    owner = bytearray(1)
    borrowed = torch.frombuffer(owner, dtype=torch.uint8).untyped_storage()
    own = torch.UntypedStorage(1, device="cpu")
    for at in range(_STORAGE_WORDS - 2):
        # Torch's own deleter takes the address itself, so the third word is a pointer.
        is_place = _word(own._cdata, at) == _word(own._cdata, at + 2) == own.data_ptr()
        if is_place and _word(_word(borrowed._cdata, at + 2), _CAPTURED) == id(owner):
            return _Layout(at + 1, _word(borrowed._cdata, at + 1))
    message = f"cannot find out whose bytes a tensor of torch {torch.__version__} has borrowed"
    raise error_of("unsupported", message)


def _closure(storage: Any) -> int:
    return _word(storage._cdata, _layout().deleter_at + 1)


def _ending(storage: Any) -> int:
    """The address of the code that it runs when it ends."""
    deleter = _word(storage._cdata, _layout().deleter_at)
    return _word(_closure(storage), _CODE) if deleter == _layout().closure_deleter else deleter


@functools.cache
def _endings(has_numpy: bool) -> tuple[set[int], set[int]]:
    """Those of storages that refer to a Python object, and those of storages from DLPack."""
    torch = sys.modules["torch"]
    owners = [bytearray(1)]
    borrowers = [torch.frombuffer(owners[0], dtype=torch.uint8)]
    if has_numpy:
        owners.append(sys.modules["numpy"].zeros(1))
        borrowers.append(torch.from_numpy(owners[1]))
    referring = {
        _ending(storage)
        for owner, storage in zip(owners, (it.untyped_storage() for it in borrowers), strict=True)
        if _word(_closure(storage), _CAPTURED) == id(owner)
    }
    exported = [borrowers[0], torch.utils.dlpack.to_dlpack(borrowers[0])]
    return referring, {_ending(torch.from_dlpack(it).untyped_storage()) for it in exported}


def lender_of(storage: Any) -> object | None:
    """For a storage on the host that cannot be resized, and that nobody can replace meanwhile."""
    referring, from_dlpack = _endings("numpy" in sys.modules)
    if (ending := _ending(storage)) in referring:
        lender: object = ctypes.cast(_word(_closure(storage), _CAPTURED), ctypes.py_object).value
        return lender
    if ending in from_dlpack:
        raise InvalidInputError(HIDDEN_BY_DLPACK)
    return None
