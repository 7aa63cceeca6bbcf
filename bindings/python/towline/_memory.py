"""Regions and grants."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from . import _native, _streams
from ._buffers import Access, byte_view, count
from ._errors import InvalidInputError
from ._lifetime import viewed_regions
from ._waiting import wait, wait_async

if TYPE_CHECKING:
    from ._engine import Engine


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

    def _await_kernels(self) -> None:
        if (event := self._event()) is not None:
            wait(event.reached())

    def copy_in(self, offset: int, data: Any) -> None:
        """Copies a buffer's bytes to `offset`."""
        self._await_kernels()
        self._native.copy_in(count("offset", offset), byte_view(data))

    def copy_out(self, offset: int = 0, length: int | None = None) -> bytes:
        """A copy of `length` bytes at `offset`; by default, of all from there on."""
        self._await_kernels()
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
        grant = Grant(self, native)
        self._grants.add(grant)
        self._engine._grants.add(grant)
        return grant

    def _forget_grants(self) -> list[Grant]:
        """The caller keeps them until its fence has ended: dropping one earlier would block."""
        grants = list(self._grants)
        for grant in grants:
            grant._forget()
        return grants

    def deregister(self) -> None:
        """Revokes its grants and fails its transfers. Afterwards the engine never touches it."""
        fence, _grants = self._native.deregister(), self._forget_grants()
        wait(fence)

    async def deregister_async(self) -> None:
        fence, _grants = self._native.deregister(), self._forget_grants()
        await wait_async(fence)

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
    """The right to read or write a range of a region. It comes from `Region.grant`.

    It lasts until it is revoked, whether or not it is kept. Leaving a `with` block revokes it.
    """

    def __init__(self, region: Region, native: _native.Grant) -> None:
        # In this order they are dropped, so that the region's end can release the buffer.
        self._native = native
        self._region = region

    @property
    def descriptor(self) -> _native.Descriptor:
        """The grant in a form that can be sent to a peer."""
        return self._native.descriptor

    def _forget(self) -> None:
        self._region._grants.discard(self)
        self._region._engine._grants.discard(self)

    def revoke(self) -> None:
        """A fence: afterwards no write under it can land, and no later contents can leave."""
        self._forget()
        wait(self._native.revoke())

    async def revoke_async(self) -> None:
        self._forget()
        await wait_async(self._native.revoke())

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
