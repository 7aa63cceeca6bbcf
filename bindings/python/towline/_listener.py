"""Listeners, and the requests on which a screened one decides."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from . import _native
from ._buffers import Payload, payload
from ._connection import Connection
from ._lifetime import listening_engines
from ._waiting import wait, wait_async

if TYPE_CHECKING:
    from ._engine import Engine


class Listener:
    """A listening socket. The engine goes on listening when this is dropped."""

    def __init__(self, native: _native.Listener, engine: Engine) -> None:
        self._native = native
        self._engine = engine
        if not engine._is_closed:
            listening_engines.add(engine)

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

    async def accept_async(self, timeout: float | None = None) -> Connection:
        return self._engine._connection(await wait_async(self._native.accept(), timeout))

    def next_request(self, timeout: float | None = None) -> ConnectRequest:
        """The next peer that waits for a decision, at a screened listener."""
        return ConnectRequest(self._engine, *wait(self._native.next_request(), timeout))

    async def next_request_async(self, timeout: float | None = None) -> ConnectRequest:
        return ConnectRequest(self._engine, *await wait_async(self._native.next_request(), timeout))

    def serve_pools(self, folder: str | os.PathLike[str]) -> None:
        """Offers the folder's files as pools, until the engine is closed. Whoever is let in here
        can read, write and replace them. It takes all that `accept` would give.
        """
        engine = self._engine
        engine._pool_server = engine._native.serve_pools(self._native, os.fsencode(folder))

    def stop(self, timeout: float | None = None) -> None:
        """Stops listening. Live connections go on."""
        wait(self._native.stop(), timeout)

    async def stop_async(self, timeout: float | None = None) -> None:
        await wait_async(self._native.stop(), timeout)

    def __repr__(self) -> str:
        return f"<towline.Listener on port {self.port}>"


class ConnectRequest:
    """A peer that has proved its credential, and waits for a decision. Dropping this rejects it.

    The tag and the private data are exactly as the peer gave them, so escape them before printing.
    """

    def __init__(
        self,
        engine: Engine,
        native: _native.ConnectRequest,
        address: str,
        peer_id: str,
        tag: str,
        private_data: bytes,
    ) -> None:
        self._engine, self._native = engine, native
        self.address, self.peer_id = address, peer_id
        self.tag, self.private_data = tag, private_data

    def accept(self, private_data: Payload = b"", timeout: float | None = None) -> Connection:
        """Lets the peer in, and gives it up to 64 KiB of `private_data`.

        A timeout does not undo that. The connection is then among `Engine.connections`.
        """
        return self._engine._connection(wait(self._native.accept(payload(private_data)), timeout))

    async def accept_async(
        self, private_data: Payload = b"", timeout: float | None = None
    ) -> Connection:
        accepting = self._native.accept(payload(private_data))
        return self._engine._connection(await wait_async(accepting, timeout))

    def reject(self, reason: str) -> None:
        """Turns the peer away. It gets a `PeerError` of the kind "rejected", with the reason."""
        self._native.reject(reason)

    def __repr__(self) -> str:
        return f"<towline.ConnectRequest from {self.address}>"
