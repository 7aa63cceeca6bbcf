from __future__ import annotations

import os
import weakref
from typing import Any, Self

from . import _native, _owners
from ._buffers import Address, Payload, host_and_port, payload, size
from ._connection import Connection
from ._errors import InvalidInputError, error_of
from ._lifetime import open_engines
from ._memory import Grant, Region
from ._notifications import Arrived, Notifications
from ._pools import Pools
from ._waiting import wait, wait_async
from ._weights_state import WeightsState

# Peers use these without any help from the program, which need not keep them.
_listening: set[Engine] = set()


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
        """Registers a contiguous NumPy array, torch tensor or other buffer, without copying it.

        A read-only one can be the source of transfers, but not their destination.

        It also takes a CUDA tensor, and whatever has `__cuda_array_interface__`.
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

    def listen(self, address: Address) -> Listener:
        """Lets peers connect at `address`, such as "[::]:7400". Without a port it picks one.

        A peer gets in with this engine's secret or key file, or with the listener's ticket.
        It can then use every published grant.
        """
        return Listener(wait(self._native.listen(host_and_port(address))), self)

    async def listen_async(self, address: Address) -> Listener:
        return Listener(await wait_async(self._native.listen(host_and_port(address))), self)

    def connect(self, address: Address) -> Connection:
        """The connection to "host:port" or a ticket, from the engine's cache or freshly dialled."""
        return self._connection(wait(self._native.session(host_and_port(address))))

    async def connect_async(self, address: Address) -> Connection:
        return self._connection(await wait_async(self._native.session(host_and_port(address))))

    def _pools(self, native: _native.Pools) -> Pools:
        return Pools(native, self._connection(native.connection()))

    def pools(self, address: Address) -> Pools:
        """Connects to the durable pools that are served at "host:port", or at a ticket."""
        return self._pools(wait(self._native.pools(host_and_port(address))))

    async def pools_async(self, address: Address) -> Pools:
        return self._pools(await wait_async(self._native.pools(host_and_port(address))))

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

    async def arrival_async(self, message: Payload) -> Arrived:
        sent = payload(message)
        return self._arrived(sent, *await wait_async(self._native.arrival(sent)))

    def close(self) -> None:
        """Fails unfinished transfers, and lets go of every buffer. It waits for no peer."""
        self._is_closed = True
        _listening.discard(self)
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


class Listener:
    """A listening socket. The engine goes on listening when this is dropped."""

    def __init__(self, native: _native.Listener, engine: Engine) -> None:
        self._native = native
        self._engine = engine
        if not engine._is_closed:
            _listening.add(engine)

    @property
    def port(self) -> int:
        return self._native.port

    @property
    def address(self) -> str:
        """A "host:port" to give to peers. If it listens everywhere, it is on the best interface."""
        return self._native.address

    @property
    def ticket(self) -> str:
        """A word that works in place of `address`, and lets its holder in with no shared secret.

        It lasts until this listener stops. Keep it as private as a password.
        """
        return self._native.ticket

    def accept(self, timeout: float | None = None) -> Connection:
        """The next connection that a peer made. Peers are served whether or not this is called."""
        return self._engine._connection(wait(self._native.accept(), timeout))

    async def accept_async(self) -> Connection:
        return self._engine._connection(await wait_async(self._native.accept()))

    def serve_pools(self, folder: str | os.PathLike[str]) -> None:
        """Offers the folder's files as pools, until the engine is closed. Whoever is let in here
        can read, write and replace them. It takes all that `accept` would give.
        """
        engine = self._engine
        engine._pool_server = engine._native.serve_pools(self._native, os.fsencode(folder))

    def stop(self) -> None:
        """Stops listening. Live connections go on."""
        wait(self._native.stop())

    async def stop_async(self) -> None:
        await wait_async(self._native.stop())

    def __repr__(self) -> str:
        return f"<towline.Listener on port {self.port}>"
