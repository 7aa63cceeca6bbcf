from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from . import _native
from ._errors import Error
from ._waiting import Stream, wait, wait_async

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
    goodbye: bool = False
    """Whether the peer ended it on purpose. If not, the peer or the network has failed."""


Notification: TypeAlias = Arrived | Failed | PeerLost


class Notifications(Stream[Notification]):
    """An engine's queue of notifications, for `for` or `async for`, which end when it is closed.

    They queue from the engine's start, and each goes to one reader.
    """

    def __init__(
        self, native: _native.Engine, wrap: Callable[[_native.Connection], Connection]
    ) -> None:
        self._native = native
        self._wrap = wrap

    def _open(
        self,
        peer_id: str,
        native: _native.Connection | None,
        payload: bytes,
        error: Error | None,
        goodbye: bool,
    ) -> Notification:
        if native is None:
            assert error is not None
            return PeerLost(error, peer_id, goodbye)
        connection = self._wrap(native)
        if error is None:
            return Arrived(payload, peer_id, connection)
        return Failed(payload, error, peer_id, connection)

    def get(self, timeout: float | None = None) -> Notification:
        """The next one, or `TimedOutError` after `timeout` seconds."""
        return self._open(*wait(self._native.next_notification(), timeout))

    async def get_async(self, timeout: float | None = None) -> Notification:
        return self._open(*await wait_async(self._native.next_notification(), timeout))
