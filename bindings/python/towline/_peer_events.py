"""News of who is at the other end of an engine's connections."""

from dataclasses import dataclass
from typing import Literal

from . import _native
from ._errors import Error
from ._waiting import Stream, wait, wait_async


@dataclass(frozen=True)
class PeerEvent:
    """A change in who is at the other end of a connection.

    "disconnected" means that either end disconnected gracefully, or that this end closed it.
    "lost" is any other end. "restarted" means that dialling again has found another engine.
    "missed" means that the stream was not read in time, and has dropped its oldest events.
    """

    kind: Literal["connected", "disconnected", "lost", "restarted", "missed"]
    peer_id: str | None
    address: str | None
    error: Error | None
    """Why the peer was lost."""
    goodbye: bool
    """Whether the connection was ended on purpose."""
    previous: str | None
    """The id of the engine that was there before a restart. Its descriptors are void."""
    missed: int


class PeerEvents(Stream[PeerEvent]):
    """A stream of `PeerEvent`s, for `for` or `async for`, which end when the engine is closed."""

    def __init__(self, native: _native.PeerEvents) -> None:
        self._native = native

    def get(self, timeout: float | None = None) -> PeerEvent:
        """The next one, or `TimedOutError` after `timeout` seconds."""
        return PeerEvent(*wait(self._native.next(), timeout))

    async def get_async(self, timeout: float | None = None) -> PeerEvent:
        return PeerEvent(*await wait_async(self._native.next(), timeout))
