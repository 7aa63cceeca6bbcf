"""Durable pools: files on another machine, which a client maps, writes and commits."""

from __future__ import annotations

import contextlib
from typing import Self

from . import _native
from ._buffers import Access, Numbers, count, numbers, size
from ._connection import Connection
from ._errors import Error
from ._waiting import wait, wait_async


class _Closing:
    """Leaving a `with` block gives it up. A failure to do so does not hide the block's own."""

    def _give_up(self) -> _native.Operation[None]:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        with contextlib.suppress(*[Error] if kind else []):
            wait(self._give_up())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        with contextlib.suppress(*[Error] if kind else []):
            await wait_async(self._give_up())


class Pools(_Closing):
    """A client of a pool server. It comes from `Engine.pools`, and does not reconnect.

    Read and write maps through `connection`, but do not `send` or `recv` on it.
    """

    def __init__(self, native: _native.Pools, connection: Connection) -> None:
        self._native = native
        self.connection = connection

    def _give_up(self) -> _native.Operation[None]:
        return self._native.connection().close()

    def list(self, timeout: float | None = None) -> dict[str, int]:
        """The size of each pool, by name."""
        return dict(wait(self._native.list(), timeout))

    async def list_async(self, timeout: float | None = None) -> dict[str, int]:
        return dict(await wait_async(self._native.list(), timeout))

    def open(self, name: str, access: Access = "read", timeout: float | None = None) -> Pool:
        """Opens the pool of this name. Any number of clients may, for writing too."""
        return Pool(wait(self._native.open(name, access), timeout), access)

    async def open_async(
        self, name: str, access: Access = "read", timeout: float | None = None
    ) -> Pool:
        return Pool(await wait_async(self._native.open(name, access), timeout), access)

    def create(self, name: str, nbytes: int | str, timeout: float | None = None) -> Pool:
        """Opens a new pool of zeros, which is lost unless `Pool.publish` gives it its name."""
        return Pool(wait(self._native.create(name, size(nbytes)), timeout), "read_write")

    async def create_async(
        self, name: str, nbytes: int | str, timeout: float | None = None
    ) -> Pool:
        return Pool(
            await wait_async(self._native.create(name, size(nbytes)), timeout), "read_write"
        )

    def close(self, timeout: float | None = None) -> None:
        """Ends the connection, which frees its pools and maps. It commits nothing."""
        wait(self._give_up(), timeout)

    async def close_async(self, timeout: float | None = None) -> None:
        await wait_async(self._give_up(), timeout)

    def __repr__(self) -> str:
        return f"<towline.Pools at {self.connection.peer_address}>"


class Pool(_Closing):
    """An open pool. It comes from `Pools.open` or `Pools.create`."""

    def __init__(self, native: _native.Pool, access: Access) -> None:
        self._native = native
        self._access: Access = access

    def _give_up(self) -> _native.Operation[None]:
        return self._native.close()

    @property
    def nbytes(self) -> int:
        return self._native.nbytes

    def _map(
        self, offset: int, length: int | None, access: Access | None
    ) -> _native.Operation[_native.PoolMap]:
        start = count("offset", offset)
        length = max(self.nbytes - start, 0) if length is None else count("length", length)
        return self._native.map(start, length, access or self._access)

    def map(
        self,
        offset: int = 0,
        length: int | None = None,
        access: Access | None = None,
        timeout: float | None = None,
    ) -> PoolMap:
        """Has the server copy a range to its memory, and grant that.

        By default it is all from `offset` on, with the rights that the pool was opened with.
        A writable map must overlap no other writable one.
        """
        return PoolMap(wait(self._map(offset, length, access), timeout))

    async def map_async(
        self,
        offset: int = 0,
        length: int | None = None,
        access: Access | None = None,
        timeout: float | None = None,
    ) -> PoolMap:
        return PoolMap(await wait_async(self._map(offset, length, access), timeout))

    def contents(self, timeout: float | None = None) -> _native.Descriptor:
        """A grant for reading the whole pool from its file, until it changes or is closed."""
        return wait(self._native.contents(), timeout)

    async def contents_async(self, timeout: float | None = None) -> _native.Descriptor:
        return await wait_async(self._native.contents(), timeout)

    def publish(self, timeout: float | None = None) -> None:
        """Gives a new pool its name, in place of any older pool, in one durable step.

        It commits nothing, so commit the maps first.
        """
        wait(self._native.publish(), timeout)

    async def publish_async(self, timeout: float | None = None) -> None:
        await wait_async(self._native.publish(), timeout)

    def close(self, timeout: float | None = None) -> None:
        """Unmaps its maps, and closes it. It commits nothing."""
        wait(self._give_up(), timeout)

    async def close_async(self, timeout: float | None = None) -> None:
        await wait_async(self._give_up(), timeout)

    def __repr__(self) -> str:
        return f"<towline.Pool of {self.nbytes} bytes>"


class PoolMap(_Closing):
    """A range of a pool, in the server's memory. It comes from `Pool.map`; keep it."""

    def __init__(self, native: _native.PoolMap) -> None:
        self._native = native

    def _give_up(self) -> _native.Operation[None]:
        return self._native.unmap()

    @property
    def descriptor(self) -> _native.Descriptor:
        """The grant to read or write. Its offsets count from the map's start."""
        return self._native.descriptor

    def _commit(self, offsets: Numbers, lengths: Numbers | None) -> _native.Operation[None]:
        return self._native.commit(numbers(offsets), None if lengths is None else numbers(lengths))

    def commit(
        self, offsets: Numbers = 0, lengths: Numbers | None = None, timeout: float | None = None
    ) -> None:
        """Makes ranges of the map durable; by default, all of it.

        When it returns, the writes to them that had finished before it are on stable storage.
        """
        wait(self._commit(offsets, lengths), timeout)

    async def commit_async(
        self, offsets: Numbers = 0, lengths: Numbers | None = None, timeout: float | None = None
    ) -> None:
        await wait_async(self._commit(offsets, lengths), timeout)

    def write_out(self, timeout: float | None = None) -> None:
        """Writes the map to its file. It is durable once a later commit or `publish` succeeds."""
        wait(self._native.write_out(), timeout)

    async def write_out_async(self, timeout: float | None = None) -> None:
        await wait_async(self._native.write_out(), timeout)

    def unmap(self, timeout: float | None = None) -> None:
        """Frees the map. What was not committed is lost."""
        wait(self._give_up(), timeout)

    async def unmap_async(self, timeout: float | None = None) -> None:
        await wait_async(self._give_up(), timeout)

    def __repr__(self) -> str:
        return f"<towline.PoolMap of {self.descriptor.nbytes} bytes>"
