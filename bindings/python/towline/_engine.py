from __future__ import annotations

import os
import weakref
from typing import Any, Self

from . import _native, _owners, _streams
from ._buffers import Access, Address, Numbers, Payload, host_and_port, numbers, payload, size
from ._connection import Connection
from ._errors import InvalidInputError, error_of
from ._lifetime import listening_engines, open_engines
from ._listener import Listener
from ._memory import Grant, Region
from ._notifications import Arrived, Notifications
from ._peer_events import PeerEvents
from ._pools import Pools
from ._stats import EngineStats, stats_of
from ._table import BlockTable
from ._waiting import wait, wait_async
from ._weights_state import WeightsState


def _members(regions: weakref.WeakValueDictionary[int, Region]) -> list[Region]:
    """The references are listed in one step, so other threads may go on registering."""
    return [region for reference in regions.valuerefs() if (region := reference()) is not None]


def _as_text(name: str, value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(_as_text(name, item) for item in value) or "none"
    text = os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)
    # An empty secret or allow-list must not pass for none.
    if not text.strip():
        raise InvalidInputError(f"{name} is empty; pass None for the default")
    if any("\ud800" <= letter <= "\udfff" for letter in text):
        raise InvalidInputError(f"{name} must be UTF-8 text")
    return text


class Engine:
    """Owns the threads, the grants and the connections. Leaving a `with` block closes it.

    One that has listened lasts until it is closed, whether or not it is kept.

    Each keyword is a `TOWLINE_*` variable, in lower case and without the prefix, and overrides it:
    `Engine(transports="tcp", timeout=30, tcp_window="64MiB")`.
    """

    def __init__(self, **settings: object) -> None:
        given = [
            (name, _as_text(name, value)) for name, value in settings.items() if value is not None
        ]
        self._native = _native.Engine(given)
        self._is_closed = False
        # Not the native ones: a weak reference's callback would run under Rust's frames,
        # which is not safe in a daemon thread at exit.
        self._regions: weakref.WeakValueDictionary[int, Region] = weakref.WeakValueDictionary()
        self._grants: set[Grant] = set()
        self._connections: weakref.WeakValueDictionary[_native.Connection, Connection]
        self._connections = weakref.WeakValueDictionary()
        self._pool_server: _native.PoolServer | None = None
        self._weights = WeightsState(self._native)
        open_engines.add(self._native)

    @property
    def id(self) -> str:
        """What peers know this engine by. It is new at each start."""
        return self._native.id

    def _connection(self, native: _native.Connection) -> Connection:
        return self._connections.setdefault(native, Connection(native, self))

    def _adopt(self, native: _native.Region, gpus: tuple[int, ...], is_allocated: bool) -> Region:
        if self._is_closed:
            raise error_of("closed", "the engine has stopped")
        region = Region(self, native, is_allocated, gpus)
        self._regions[id(region)] = region
        return region

    def register(self, buffer: Any) -> Region:
        """Registers a NumPy array, a torch tensor or storage, or another buffer, without a copy.

        Its bytes must be one range. Its axes may be in any order, and offsets count in memory.
        A read-only one can be the source of transfers, but not their destination.

        It also takes a tensor on a GPU, and whatever has `__cuda_array_interface__`.
        While a tensor is registered, resizing or sharing it raises.
        """
        _native.take_released()
        try:
            return self._adopt(*_owners.lend(self._native, buffer), is_allocated=False)
        finally:
            _native.take_released()

    def alloc(self, nbytes: int | str) -> Region:
        """Allocates zeroed memory, such as `alloc("8GiB")`. `Region.view` gives its bytes."""
        return self._adopt(self._native.alloc(size(nbytes)), (), is_allocated=True)

    def grant_blocks(
        self,
        access: Access,
        table: BlockTable,
        indices: Numbers | None = None,
        *,
        name: str | None = None,
    ) -> Grant:
        """Gives peers the right to use a table's blocks, by default all, under one descriptor.

        The peer sees them laid end to end. Deregistering one of their regions revokes the grant.
        """
        if not isinstance(table, BlockTable):
            raise TypeError(f"expected a BlockTable, not {type(table).__name__}")
        chosen = None if indices is None else numbers(indices)
        events = _streams.record(self._native, table._gpus) if table._gpus else None
        return Grant(self, self._native.grant_blocks(table._native, chosen, (access, name), events))

    def listen(
        self, address: Address, timeout: float | None = None, *, screened: bool = False
    ) -> Listener:
        """Lets peers connect at `address`, such as "[::]:7400". Without a port it picks one.

        A peer gets in with this engine's secret or key file, or with the listener's ticket.
        It can then use every published grant.
        If it is `screened`, each peer waits until it is accepted through `Listener.next_request`.
        """
        listening = self._native.listen(host_and_port(address), bool(screened))
        return Listener(wait(listening, timeout), self)

    async def listen_async(
        self, address: Address, timeout: float | None = None, *, screened: bool = False
    ) -> Listener:
        listening = self._native.listen(host_and_port(address), bool(screened))
        return Listener(await wait_async(listening, timeout), self)

    def _dial(
        self, address: Address, tag: str | None, private_data: Payload | None
    ) -> _native.Operation[_native.Connection]:
        if tag is None and private_data is None:
            return self._native.session(host_and_port(address))
        data = b"" if private_data is None else payload(private_data)
        return self._native.connect(host_and_port(address), tag, data)

    def connect(
        self,
        address: Address,
        timeout: float | None = None,
        *,
        tag: str | None = None,
        private_data: Payload | None = None,
    ) -> Connection:
        """The connection to "host:port" or a ticket, from the engine's cache or freshly dialled.

        With a `tag` of up to 256 bytes, or `private_data` of up to 64 KiB for the listening
        program, it is a new connection of its own. Close that when it is no longer needed.
        """
        return self._connection(wait(self._dial(address, tag, private_data), timeout))

    async def connect_async(
        self,
        address: Address,
        timeout: float | None = None,
        *,
        tag: str | None = None,
        private_data: Payload | None = None,
    ) -> Connection:
        return self._connection(await wait_async(self._dial(address, tag, private_data), timeout))

    def connections(self) -> list[Connection]:
        """Those that have not ended, dialled and accepted, oldest first."""
        return [self._connection(native) for native in self._native.connections()]

    def peer_events(self) -> PeerEvents:
        """Who connects, is lost and restarts, from now on. Each stream gets every event."""
        return PeerEvents(self._native.peer_events())

    def stats(self) -> EngineStats:
        """What it has done so far, over all its connections, and what it holds now."""
        return stats_of(self._native.stats())

    def _pools(self, native: _native.Pools) -> Pools:
        return Pools(native, self._connection(native.connection()))

    def pools(self, address: Address, timeout: float | None = None) -> Pools:
        """Connects to the durable pools that are served at "host:port", or at a ticket."""
        return self._pools(wait(self._native.pools(host_and_port(address)), timeout))

    async def pools_async(self, address: Address, timeout: float | None = None) -> Pools:
        return self._pools(await wait_async(self._native.pools(host_and_port(address)), timeout))

    def notifications(self) -> Notifications:
        """What peers send, and news of their failed transfers and of their loss."""
        return Notifications(self._native, self._connection)

    def _arrived(self, sent: bytes, peer_id: str, native: _native.Connection) -> Arrived:
        return Arrived(sent, peer_id, self._connection(native))

    def arrival(self, message: Payload, timeout: float | None = None) -> Arrived:
        """Waits for the notification `message` from any peer, and raises if its transfer failed.

        It also finds one that came earlier, unless `notifications` has given that out.
        """
        sent = payload(message)
        return self._arrived(sent, *wait(self._native.arrival(sent), timeout))

    async def arrival_async(self, message: Payload, timeout: float | None = None) -> Arrived:
        sent = payload(message)
        return self._arrived(sent, *await wait_async(self._native.arrival(sent), timeout))

    def shutdown(self, timeout: float | None = None) -> None:
        """Closes it once all that it or its peers have started has ended. Nothing new can start.

        It is closed afterwards even if this raises, because a peer was lost or the time ran out.
        """
        try:
            wait(self._native.shutdown(), timeout)
        finally:
            self.close()

    async def shutdown_async(self, timeout: float | None = None) -> None:
        try:
            await wait_async(self._native.shutdown(), timeout)
        finally:
            self.close()

    def close(self) -> None:
        """Fails unfinished transfers, and lets go of every buffer. It waits for no peer."""
        self._is_closed = True
        listening_engines.discard(self)
        if self._native.close():
            for region in _members(self._regions):
                region.deregister()
            self._weights.close()
        if self._pool_server is not None:
            self._pool_server.stop()
        for grant in list(self._grants):
            grant._forget()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<towline.Engine {self.id}>"
