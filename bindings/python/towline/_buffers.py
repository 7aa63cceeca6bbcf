"""The caller's buffers and numbers, checked."""

import ctypes
import itertools
import math
import operator
import re
import sys
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, Literal, SupportsIndex, TypeAlias

from ._errors import InvalidInputError, error_of
from ._streams import DEVICE_TYPES

Access: TypeAlias = Literal["read", "write", "read_write"]
Address: TypeAlias = str | tuple[str, int]
Numbers: TypeAlias = SupportsIndex | Iterable[SupportsIndex]
Payload: TypeAlias = bytes | bytearray | memoryview | str

_MOST_BLOCKS = 1 << 24
# NumPy's array joins these when it is first seen, since we never import it.
_native_types: set[type] = {list, int}
_HOST_ONLY = "this takes only host memory"
_STRIDED = (
    "cannot use {} that is not contiguous: its items must fill one range, in any order of axes"
)
_PERMUTED = "cannot copy from a buffer that is not contiguous in C order"


def count(name: str, value: SupportsIndex) -> int:
    number = operator.index(value)
    if not 0 <= number < 1 << 64:
        raise InvalidInputError(f"{name} must be from 0 to 2**64 - 1, not {number}")
    return number


def _is_mask(value: Any) -> bool:
    return is_a(value, "torch", "Tensor") and value.dtype is sys.modules["torch"].bool


def numbers(value: Numbers) -> Numbers:
    """As an int, a list or a NumPy array, which the native code reads without running Python."""
    if type(value) in _native_types:
        return value
    if is_a(value, "numpy", "ndarray"):
        _native_types.add(sys.modules["numpy"].ndarray)
        return value
    if isinstance(value, list | int):
        return value
    if isinstance(value, Set | Mapping | bytes) or _is_mask(value):
        raise TypeError("expected integers in order, not a set, map or mask")
    if getattr(value, "ndim", 1) > 1:
        raise TypeError("expected an array of one dimension; use reshape(-1)")
    if hasattr(value, "tolist"):
        return numbers(value.tolist())
    if not isinstance(value, Iterable):
        return operator.index(value)
    listed = list(itertools.islice(value, _MOST_BLOCKS + 1))
    if len(listed) > _MOST_BLOCKS:
        raise InvalidInputError(f"a transfer holds at most {_MOST_BLOCKS} blocks")
    return listed


def host_and_port(value: Address) -> str:
    """Also takes a pair, as `socket` does."""
    match value:
        case (str(host), port):
            return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"
    return str(value)


def size(value: SupportsIndex | str) -> int:
    """Also takes a text such as "64KiB" or "1.5g"."""
    if not isinstance(value, str):
        return count("a size", value)
    typed = re.fullmatch(r"\s*(\d[\d_]*(?:\.\d+)?)\s*(?:([kmgt])i?)?b?\s*", value, re.IGNORECASE)
    if typed is None:
        raise InvalidInputError(f"{value!r} is not a size, such as 65536 or 64KiB")
    unit: int = 1024 ** " kmgt".index((typed[2] or " ").lower())
    return count("a size", int(float(typed[1].replace("_", "")) * unit))


def payload(value: Payload) -> bytes:
    try:
        return value.encode() if isinstance(value, str) else bytes(memoryview(value))
    except TypeError:
        raise TypeError(f"expected a str or bytes, not {type(value).__name__}") from None


def check_storage(tensor: Any) -> None:
    """Checks that the tensor's values are plainly in its storage."""
    if not (tensor.is_cpu or tensor.device.type in DEVICE_TYPES):
        message = f"the tensor is on {tensor.device}, and only cpu, cuda and npu are supported"
        raise error_of("unsupported", message)
    if tensor.layout != sys.modules["torch"].strided or tensor.is_nested:
        raise InvalidInputError("cannot use a sparse or nested tensor; make it dense first")
    if tensor.is_conj() or tensor.is_neg():
        raise InvalidInputError("cannot use a conjugated or negated view; resolve it first")
    end = tensor.storage_offset() + tensor.numel()
    if not tensor.is_contiguous():
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        end = tensor.storage_offset() + 1 + sum((length - 1) * stride for length, stride in steps)
    if tensor.numel() and end * tensor.element_size() > tensor.untyped_storage().nbytes():
        raise InvalidInputError(
            "the tensor is larger than its storage, as after a failed `resize_`"
        )


def _check_dense(what: str, shape: Sequence[int], strides: Sequence[int], item: int) -> None:
    """Checks that the items fill one range from the first on, with no gap and no overlap."""
    axes = sorted((stride, n) for stride, n in zip(strides, shape, strict=True) if n > 1)
    for stride, length in [] if 0 in shape else axes:
        if stride != item:
            raise InvalidInputError(_STRIDED.format(what))
        item *= length


def check_tensor(tensor: Any) -> None:
    check_storage(tensor)
    if not tensor.is_contiguous():
        _check_dense("a tensor", tensor.shape, tensor.stride(), 1)


def device_range(buffer: Any) -> tuple[int, int, bool] | None:
    """For a GPU array that is not torch's: its address and length, and whether it is read-only."""
    if (interface := getattr(buffer, "__cuda_array_interface__", None)) is None:
        return None
    item = re.fullmatch(r"[<>|][biufcmMSV](\d+)(\[.*\])?", interface["typestr"])
    if item is None or interface.get("mask") is not None:
        raise InvalidInputError("cannot use a device array that is masked, or not of plain items")
    shape = interface["shape"]
    if strides := interface.get("strides"):
        _check_dense("a device array", shape, strides, int(item[1]))
    length = int(item[1]) * math.prod(shape)
    address, is_read_only = interface["data"]
    return count("its address", address), count("its length", length), bool(is_read_only)


def _tensor_bytes(tensor: Any) -> bytes:
    """A copy, since a NumPy view would keep the tensor from ever being resized."""
    check_storage(tensor)
    if tensor.device.type != "cpu":
        raise InvalidInputError(_HOST_ONLY)
    if not tensor.is_contiguous():
        raise InvalidInputError(_PERMUTED)
    return bytes((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr()))


def _array_bytes(array: Any) -> Any:
    if array.dtype.hasobject:
        raise InvalidInputError("cannot use an array of Python objects")
    _check_dense("an array", array.shape, array.strides, array.itemsize)
    # As bytes, since some types, such as dates, have no buffer format.
    return sys.modules["numpy"].asarray(array).ravel("K").view("u1")


def is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def memory_of(buffer: Any) -> memoryview:
    """A view of the very bytes of an array or any other host buffer, in their order in memory."""
    plain = _array_bytes(buffer) if is_a(buffer, "numpy", "ndarray") else buffer
    try:
        view = memoryview(plain)
    except TypeError:
        kinds = "a tensor, an array or a buffer such as a bytearray"
        raise TypeError(f"expected {kinds}, not {type(buffer).__name__}") from None
    if "O" in re.sub(":[^:]*:", "", view.format):
        raise InvalidInputError("cannot use a buffer of Python objects")
    if not view.contiguous:
        raise InvalidInputError(_STRIDED.format("a buffer"))
    return view if view.nbytes else memoryview(bytearray())


def byte_view(buffer: Any) -> memoryview:
    """The bytes of an array or any other buffer, or a copy of a tensor's, in C order."""
    if is_a(buffer, "torch", "Tensor"):
        buffer = _tensor_bytes(buffer)
    elif device_range(buffer) is not None:
        raise InvalidInputError(_HOST_ONLY)
    view = memory_of(buffer)
    if not view.c_contiguous or (
        is_a(buffer, "numpy", "ndarray") and not buffer.flags.c_contiguous
    ):
        raise InvalidInputError(_PERMUTED)
    return view.cast("B")
