"""Regions and grants."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self

from . import _native, _streams
from ._buffers import Access, Numbers, byte_view, count, numbers
from ._errors import InvalidInputError, TimedOutError
from ._lifetime import viewed_regions
from ._waiting import wait, wait_async

if TYPE_CHECKING:
    from ._engine import Engine


@contextlib.contextmanager
def _forgetting(grants: Iterable[Grant]) -> Iterator[None]:
    """Surrounds a fence. Grants are kept until one has ended, since dropping them would block."""
    try:
        yield
    except TimedOutError:
        grants = []
        raise
    finally:
        for grant in list(grants):
            grant._forget()


class Region:
    """Registered memory, private until granted. It comes from `Engine.register` or `Engine.alloc`.

    It keeps its buffer alive until it is deregistered, or until it and all its grants and transfers
    are gone. Leaving a `with` block deregisters it.
    """

    def __init__(
        self, engine: Engine, native: _native.Region, is_allocated: bool, gpus: tuple[int, ...]
    ) -> None:
        self._gpus = gpus
        self._engine = engine
        self._native = native
        self._is_allocated = is_allocated
        self._grants: set[Grant] = set()

    @property
    def nbytes(self) -> int:
        return self._native.nbytes

    @property
    def address(self) -> int:
        """The virtual address of its first byte."""
        return self._native.address

    @property
    def gpu(self) -> int | None:
        """The index of the GPU that it is on, or None for host memory."""
        return self._native.gpu

    def view(self) -> memoryview:
        """The bytes of an allocated region, for `numpy.frombuffer` or `torch.frombuffer`."""
        if not self._is_allocated:
            raise InvalidInputError("a registered buffer needs no view: use the buffer itself")
        array = (ctypes.c_ubyte * self.nbytes).from_address(self.address)
        vars(array)["owner"] = self._native
        viewed_regions[id(array)] = array
        return memoryview(array).cast("B") if self.nbytes else memoryview(bytearray())

    def _event(self) -> _native.GpuEvent | None:
        """The end of the kernels that have been launched so far and may use it."""
        events = _streams.record(self._engine._native, self._gpus) if self._gpus else []
        return events[0] if events else None

    def _await_kernels(self, timeout: float | None) -> None:
        if (event := self._event()) is not None:
            wait(event.reached(), timeout)

    def copy_in(self, offset: int, data: Any, timeout: float | None = None) -> None:
        """Copies a buffer's bytes to `offset`. On a GPU it first waits for the current stream."""
        self._await_kernels(timeout)
        self._native.copy_in(count("offset", offset), byte_view(data))

    def copy_out(
        self, offset: int = 0, length: int | None = None, timeout: float | None = None
    ) -> bytes:
        """A copy of `length` bytes at `offset`; by default, of all from there on."""
        self._await_kernels(timeout)
        return self._native.copy_out(*self._range(offset, length))

    def _range(self, offset: int, length: int | None) -> tuple[int, int]:
        start = count("offset", offset)
        return start, max(self.nbytes - start, 0) if length is None else count("length", length)

    def grant(
        self,
        access: Access,
        offset: int = 0,
        length: int | None = None,
        *,
        name: str | None = None,
        by_address: bool = False,
    ) -> Grant:
        """Gives peers the right to use a range, until it is revoked. Making one is cheap.

        With a `name`, every peer can look it up by that, or by address. With `by_address`, by
        address alone. Otherwise only a peer that is sent its descriptor can use it.

        On a GPU, peers' transfers wait for the kernels that torch's current stream has now.
        """
        start, length = self._range(offset, length)
        native = self._native.grant(start, length, access, name, by_address, self._event())
        return Grant(self._engine, native, self)

    def grant_blocks(
        self, access: Access, offsets: Numbers, lengths: Numbers, *, name: str | None = None
    ) -> Grant:
        """Like `grant`, for scattered blocks. The peer sees them laid end to end."""
        table, event = _native.BlockTable(), self._event()
        table.add_local(self._native, numbers(offsets), numbers(lengths))
        events = None if event is None else [event]
        native = self._engine._native.grant_blocks(table, None, (access, name), events)
        return Grant(self._engine, native, self)

    def deregister(self, timeout: float | None = None) -> None:
        """Revokes its grants and fails its transfers. Afterwards the engine never touches it.

        After a timeout the engine may still touch it. Call this again to wait again.
        """
        with _forgetting(self._grants):
            wait(self._native.deregister(), timeout)

    async def deregister_async(self, timeout: float | None = None) -> None:
        with _forgetting(self._grants):
            await wait_async(self._native.deregister(), timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.deregister()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.deregister_async()

    def __del__(self, take_released: Callable[[], object] = _native.take_released) -> None:
        del self._native
        take_released()

    def __repr__(self) -> str:
        return f"<towline.Region of {self.nbytes} bytes at {self.address:#x}>"


class Grant:
    """The right to read or write a range of a region, or scattered blocks.

    It lasts until it is revoked, whether or not it is kept. Leaving a `with` block revokes it.
    """

    def __init__(self, engine: Engine, native: _native.Grant, region: Region | None = None) -> None:
        # In this order they are dropped, so that the region's end can release the buffer.
        self._native = native
        self._owner = engine if region is None else region
        self._keepers = [engine._grants] if region is None else [engine._grants, region._grants]
        for grants in self._keepers:
            grants.add(self)

    @property
    def descriptor(self) -> _native.Descriptor:
        """The grant in a form that can be sent to a peer."""
        return self._native.descriptor

    def _forget(self) -> None:
        for grants in self._keepers:
            grants.discard(self)

    def revoke(self, timeout: float | None = None) -> None:
        """A fence: afterwards no write under it can land, and no later contents can leave.

        After a timeout the fence has not ended. Call this again to wait again.
        """
        with _forgetting([self]):
            wait(self._native.revoke(), timeout)

    async def revoke_async(self, timeout: float | None = None) -> None:
        with _forgetting([self]):
            await wait_async(self._native.revoke(), timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.revoke()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.revoke_async()

    def __repr__(self) -> str:
        return f"<towline.Grant {self.descriptor.access} of {self.descriptor.nbytes} bytes>"


def native_region(region: Region) -> _native.Region:
    if not isinstance(region, Region):
        given = type(region).__name__
        raise TypeError(f"expected a Region, not {given}; make one with Engine.register")
    return region._native
