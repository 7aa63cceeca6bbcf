"""Describes a dictionary of torch tensors and NumPy arrays for the native code, and holds them."""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self, TypeAlias

from .. import _native, _streams
from .._buffers import check_storage, count, is_a
from .._engine import Engine
from .._errors import Error, InvalidInputError, error_of
from .._owners import holds_behind, streams_of
from .._waiting import wait, wait_async
from ._shards import Shard, of_dtensor
from ._steps import Steps

TensorDict: TypeAlias = Mapping[str, Any] | Iterable[tuple[str, Any]]


@functools.cache
def _torch_type(dtype: Any, is_on_gpu: bool) -> tuple[str, bool]:
    return str(dtype).removeprefix("torch."), is_on_gpu


@functools.cache
def _numpy_type(dtype: Any) -> tuple[str, bool]:
    if not dtype.isnative:
        raise InvalidInputError("its bytes are not in this machine's order")
    return dtype.name, False


class _Describer:
    def __init__(self, writes: bool) -> None:
        self.writes = writes
        self.holds: list[object] = []
        self.gpus: set[int] = set()
        self.has_torch = False
        self._torch = getattr(sys.modules.get("torch"), "Tensor", ())
        self._dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())

    def describe(self, name: str, value: Any) -> _native._Described:
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name is a str, not {name!r}")
        try:
            return self._describe(name, value)
        except Error as error:
            raise error_of(error.kind, f'tensor "{name}": {error}') from None

    def _describe(self, name: str, value: Any) -> _native._Described:
        place = None
        if isinstance(value, self._dtensor):
            value = of_dtensor(value)
        if isinstance(value, Shard):
            whole = [count("its whole shape", length) for length in value.whole]
            value, place = value.tensor, (whole, [count("its start", at) for at in value.start])
        if isinstance(value, self._torch):
            return name, *self._tensor(value), place
        if is_a(value, "numpy", "ndarray"):
            return name, *self._array(value), place
        raise InvalidInputError(f"expected a tensor or an array, not {type(value).__name__}")

    def _tensor(self, tensor: Any) -> tuple[tuple[str, bool], int, Any, Any, int]:
        check_storage(tensor)
        self.has_torch = True
        self.holds += holds_behind(tensor)
        if is_on_gpu := not tensor.is_cpu:
            self.gpus.add(tensor.get_device())
        dtype = _torch_type(tensor.dtype, is_on_gpu)
        return dtype, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.element_size()

    def _array(self, array: Any) -> tuple[tuple[str, bool], int, Any, Any, int]:
        address, is_read_only = array.__array_interface__["data"]
        if self.writes and is_read_only and array.size:
            raise error_of("access_denied", "it is read-only")
        # A view of our own keeps the bytes even if the caller's array is given other ones.
        view = array.view()
        self.holds += [view, *holds_behind(view)]
        return _numpy_type(array.dtype), address, array.shape, array.strides, 1


def items_of(tensors: TensorDict) -> list[tuple[str, Any]]:
    if hasattr(tensors, "state_dict") or hasattr(tensors, "shape"):
        given = type(tensors).__name__
        raise TypeError(f"expected a dictionary of tensors, such as a state_dict(), not {given}")
    return list(tensors.items() if isinstance(tensors, Mapping) else tensors)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Each tensor adds objects that all stay alive, and looking through them doubles the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Registered(Mapping[str, Any]):
    """Tensors that stay registered, so that each `publish` or `fetch` need not do that anew.

    It comes from `register`. Leaving a `with` block deregisters them.
    """

    def __init__(self, engine: Engine, items: list[tuple[str, Any]], writes: bool) -> None:
        _native.take_released()
        describer = _Describer(writes)
        try:
            with _without_collections():
                described = [describer.describe(name, value) for name, value in items]
                self._native = _native.Tensors(engine._native, described, describer.holds, writes)
                del described
        finally:
            _native.take_released()
        self._engine, self._items = engine, dict(items)
        self._gpus = {*describer.gpus, *streams_of(describer.holds)}
        # As safetensors names it.
        self._format = "pt" if describer.has_torch else "np"

    def __getitem__(self, name: str) -> Any:
        return self._items[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def deregister(self, timeout: float | None = None) -> None:
        """Afterwards the engine never touches them. What still uses them fails."""
        wait(self._native.release(), timeout)

    async def deregister_async(self, timeout: float | None = None) -> None:
        await wait_async(self._native.release(), timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.deregister()

    def __repr__(self) -> str:
        return f"<towline.weights.Registered with {len(self)} tensors>"


def register(engine: Engine, tensors: TensorDict, *, writable: bool = True) -> Registered:
    """Registers tensors once, for many versions. That saves time on RDMA, and if they are many."""
    registered = Registered(engine, items_of(tensors), writable)
    engine._weights.registered[id(registered)] = registered
    return registered


class Lent(NamedTuple):
    native: _native.Tensors
    format: str
    is_ours: bool
    """Whether they were registered for this call alone."""

    def release(self) -> Steps[None]:
        if self.is_ours:
            yield self.native.release()


def lend(engine: Engine, tensors: TensorDict, writes: bool) -> Steps[Lent]:
    """Registers the tensors if they are not, and waits for the kernels launched so far."""
    if isinstance(tensors, Registered) and tensors._engine is engine:
        registered = tensors
    else:
        items = items_of(tensors)
        registered = yield lambda: Registered(engine, items, writes)
    for event in _streams.record(engine._native, registered._gpus):
        yield event.reached()
    return Lent(registered._native, registered._format, registered is not tensors)
