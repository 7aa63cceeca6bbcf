"""Makes tensors for a fetch that was given none."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

from .. import _native
from .._buffers import is_a
from .._errors import InvalidInputError, error_of
from ._shards import Shard

Framework: TypeAlias = Literal["torch", "numpy"]
Allocator: TypeAlias = Callable[[str, Sequence[int]], Any]


def allocator(framework: Framework | None, device: Any, metadata: dict[str, str]) -> Allocator:
    """By default it makes what the publisher had. A file has no framework, and gets torch's."""
    if framework is None:
        is_torch = metadata.get("format") != "np" and importlib.util.find_spec("torch") is not None
        framework = "torch" if is_torch or device is not None else "numpy"
    if framework not in ("torch", "numpy") or (framework == "numpy" and device is not None):
        raise InvalidInputError('framework is "torch", or "numpy" with no device')
    module = importlib.import_module(framework)
    if framework == "torch":
        where = "cpu" if device is None else device
        return lambda dtype, shape: module.empty(shape, dtype=getattr(module, dtype), device=where)
    # Importing it teaches NumPy the names of bfloat16 and the eight-bit types.
    with contextlib.suppress(ImportError):
        importlib.import_module("ml_dtypes")
    return lambda dtype, shape: module.empty(shape, dtype)


def allocate(rows: Sequence[_native._Row], make: Allocator, first: int = 0) -> dict[str, Any]:
    """`first` is the index that the first row has in its manifest."""
    made: list[Any] = []
    for name, dtype, shape, tied_to in rows:
        try:
            is_tied = tied_to is not None and tied_to >= first
            made.append(made[(tied_to or 0) - first] if is_tied else make(dtype, shape))
        except (AttributeError, TypeError):
            lacking = f"this framework has no {dtype}; use a recent torch, or install ml_dtypes"
            raise error_of("unsupported", f"tensor {name!r}: {lacking}") from None
    return {row[0]: tensor for row, tensor in zip(rows, made, strict=True)}


def _values(value: Any) -> Any:
    return value.tensor if isinstance(value, Shard) else value


def _identity(tensor: Any) -> object:
    """The same for tied tensors, which a `state_dict` gives as two objects."""
    if is_a(tensor, "numpy", "ndarray"):
        return tensor.__array_interface__["data"], tensor.dtype, tensor.shape, tensor.strides
    local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return local.data_ptr(), tensor.dtype, tensor.shape, local.stride()


def copies(items: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """They have the old values, so that deltas apply to them."""
    made: dict[object, Any] = {}

    def copy(value: Any) -> Any:
        tensor = _values(value)
        if (key := _identity(tensor)) not in made:
            made[key] = tensor.detach().clone() if hasattr(tensor, "clone") else tensor.copy()
        return Shard(made[key], value.whole, value.start) if tensor is not value else made[key]

    return [(name, copy(value)) for name, value in items]


def copy_values(source: Any, destination: Any) -> None:
    source, destination = _values(source), _values(destination)
    if is_a(destination, "numpy", "ndarray"):
        destination[...] = source
    else:
        destination.detach().copy_(source)
