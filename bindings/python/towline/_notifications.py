from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self, TypeAlias

from . import _native
from ._errors import ClosedError, Error
from ._waiting import wait, wait_async

if TYPE_CHECKING:
    from ._connection import Connection


@dataclass(frozen=True)
class Arrived:
    """A peer sent this. If it was attached to a transfer, all of its bytes have moved."""

    payload: bytes
    peer_id: str
    connection: Connection


@dataclass(frozen=True)
class Failed:
    """The transfer that this was attached to failed. Some bytes may have landed; no more will."""

    payload: bytes
    error: Error
    peer_id: str
    connection: Connection


@dataclass(frozen=True)
class PeerLost:
    """A connection ended, and not because this side closed it. Nothing more lands from it."""

    error: Error
    peer_id: str


Notification: TypeAlias = Arrived | Failed | PeerLost


class Notifications:
    """An engine's queue of notifications, for `for` or `async for`, which end when it is closed.

    They queue from the engine's start, and each goes to one reader.
    """

    def __init__(
        self, native: _native.Engine, wrap: Callable[[_native.Connection], Connection]
    ) -> None:
        self._native = native
        self._wrap = wrap

    def _open(
        self, peer_id: str, native: _native.Connection | None, payload: bytes, error: Error | None
    ) -> Notification:
        if native is None:
            assert error is not None
            return PeerLost(error, peer_id)
        connection = self._wrap(native)
        if error is None:
            return Arrived(payload, peer_id, connection)
        return Failed(payload, error, peer_id, connection)

    def get(self, timeout: float | None = None) -> Notification:
        """The next one, or `TimedOutError` after `timeout` seconds."""
        return self._open(*wait(self._native.next_notification(), timeout))

    async def get_async(self) -> Notification:
        return self._open(*await wait_async(self._native.next_notification()))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Notification:
        try:
            return self.get()
        except ClosedError:
            raise StopIteration from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Notification:
        try:
            return await self.get_async()
        except ClosedError:
            raise StopAsyncIteration from None
