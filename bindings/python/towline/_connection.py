from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from . import _native, _streams
from ._buffers import Access, Numbers, Payload, count, numbers, payload
from ._memory import Region, native_region
from ._native import Descriptor
from ._notifications import Arrived
from ._table import BlockTable
from ._transfer import Transfer
from ._waiting import seconds, wait, wait_async

if TYPE_CHECKING:
    from ._engine import Engine


def _lengths(lengths: Numbers | None) -> Numbers | None:
    return None if lengths is None else numbers(lengths)


class Batch:
    """The blocks of one transfer, from any number of regions and grants. It can be used again."""

    def __init__(self) -> None:
        self._native = _native.Batch()
        self._gpus: tuple[int, ...] = ()

    def add(
        self,
        local: Region,
        remote: Descriptor,
        local_offsets: Numbers = 0,
        remote_offsets: Numbers = 0,
        lengths: Numbers | None = None,
    ) -> Self:
        """Pairs blocks of `local` with blocks of `remote`. All are counted in bytes.

        Each of the three is a list or array with an item for each block, or one number for all of
        them. Without `lengths`, the one block is the rest of `local`.
        """
        blocks = numbers(local_offsets), numbers(remote_offsets), _lengths(lengths)
        self._native.add(native_region(local), _descriptor(remote), *blocks)
        return self._with_gpus_of(local)

    def add_strided(
        self,
        local: Region,
        remote: Descriptor,
        local_offset: int,
        remote_offset: int,
        length: int,
        axes: Iterable[tuple[int, int, int]],
    ) -> Self:
        """Adds one block, repeated along each axis. All is counted in bytes.

        An axis is a count of steps, the stride in `local`, and the stride in `remote`.
        """
        here, there = count("local_offset", local_offset), count("remote_offset", remote_offset)
        steps = [
            (count("a count", n), count("a stride", a), count("a stride", b)) for n, a, b in axes
        ]
        block = here, there, count("length", length)
        self._native.add_strided(native_region(local), _descriptor(remote), block, steps)
        return self._with_gpus_of(local)

    def _with_gpus_of(self, local: Region) -> Self:
        if local._gpus:
            self._gpus = tuple({*self._gpus, *local._gpus})
        return self


def _descriptor(remote: Descriptor) -> Descriptor:
    if not isinstance(remote, Descriptor):
        given = type(remote).__name__
        raise TypeError(f"expected a Descriptor, not {given}; see lookup and Grant.descriptor")
    return remote


def _checked(batch: Batch) -> Batch:
    if not isinstance(batch, Batch):
        raise TypeError(f"expected a Batch, not {type(batch).__name__}")
    return batch


@dataclass(frozen=True)
class Stats:
    """What a connection has done. Bytes count whichever side started the transfer."""

    transport: str | None
    bytes_sent: int
    bytes_received: int
    bytes_pulled: int
    """Those received that were copied straight from the memory of a peer on this host."""
    transfers: int
    errors: int
    latency_p50: float
    """In seconds, as are the next two."""
    latency_p99: float
    latency_max: float
    encrypted: bool = False
    """Whether the transport in use encrypts the payloads."""
    lanes: int = 0
    """The sockets or rings that are open for long transfers. A busy connection adds more."""
    passed_over: dict[str, str] = field(default_factory=dict)
    """Why each better transport is not in use."""


class Connection:
    """One peer. Either end can start transfers, which run side by side in no particular order.

    One from `Engine.connect` is shared by all who dial that address, and reconnects when it is next
    used. A transfer's `timeout` is the seconds that it may go without progress.

    A transfer of GPU memory waits for the kernels that torch's current stream has at the call.
    """

    def __init__(self, native: _native.Connection, engine: Engine) -> None:
        self._native = native
        self._engine = engine

    @property
    def peer_id(self) -> str | None:
        """The id of the engine at the other end, while connected."""
        return self._native.peer_id

    @property
    def peer_address(self) -> str:
        return self._native.peer_address

    @property
    def tag(self) -> str:
        """The tag that the dialler gave, exactly, so escape it before printing it."""
        return self._native.tag

    @property
    def private_data(self) -> bytes:
        """What the other end attached when the connection was last made."""
        return self._native.private_data

    @property
    def is_local(self) -> bool:
        """Whether it is connected, and a trial has shown that the peer is on this host."""
        return self._native.is_local

    def stats(self) -> Stats:
        fields = self._native.stats()
        return Stats(*fields[:-1], dict(fields[-1]))

    def _events(self, gpus: Collection[int]) -> list[_native.GpuEvent]:
        return _streams.record(self._engine._native, gpus)

    def _start(
        self,
        writes: bool,
        batch: Batch,
        keep: bool,
        notify: Payload | None,
        timeout: float | None,
    ) -> Transfer:
        notice = None if notify is None else payload(notify)
        events = self._events(batch._gpus) if batch._gpus else None
        started = self._native.start(writes, batch._native, keep, events, notice, seconds(timeout))
        return Transfer(started, self)

    def _indexed(
        self,
        writes: bool,
        local: BlockTable,
        remote: BlockTable,
        here: Numbers,
        there: Numbers,
        notify: Payload | None,
        timeout: float | None,
    ) -> Transfer:
        if not (isinstance(local, BlockTable) and isinstance(remote, BlockTable)):
            given = f"{type(local).__name__} and {type(remote).__name__}"
            raise TypeError(f"expected a BlockTable for each end, not {given}")
        started = self._native.start_indexed(
            writes,
            (local._native, remote._native),
            (numbers(here), numbers(there)),
            self._events(local._gpus) if local._gpus else None,
            None if notify is None else payload(notify),
            None if timeout is None else seconds(timeout),
        )
        return Transfer(started, self)

    def write(
        self,
        local: Region,
        remote: Descriptor,
        local_offsets: Numbers = 0,
        remote_offsets: Numbers = 0,
        lengths: Numbers | None = None,
        *,
        notify: Payload | None = None,
        timeout: float | None = None,
    ) -> Transfer:
        """Copies blocks, given as for `Batch.add`, to the peer.

        The peer gets `notify`, of up to 64 KiB, once every byte is in place, or hears why not.
        """
        batch = Batch().add(local, remote, local_offsets, remote_offsets, lengths)
        return self._start(True, batch, False, notify, timeout)

    def read(
        self,
        local: Region,
        remote: Descriptor,
        local_offsets: Numbers = 0,
        remote_offsets: Numbers = 0,
        lengths: Numbers | None = None,
        *,
        notify: Payload | None = None,
        timeout: float | None = None,
    ) -> Transfer:
        """Like `write`, but the bytes come from the peer."""
        batch = Batch().add(local, remote, local_offsets, remote_offsets, lengths)
        return self._start(False, batch, False, notify, timeout)

    def write_batch(
        self, batch: Batch, *, notify: Payload | None = None, timeout: float | None = None
    ) -> Transfer:
        """Like `write`, for blocks of several regions or grants."""
        return self._start(True, _checked(batch), True, notify, timeout)

    def read_batch(
        self, batch: Batch, *, notify: Payload | None = None, timeout: float | None = None
    ) -> Transfer:
        """Like `read`, for blocks of several regions or grants."""
        return self._start(False, _checked(batch), True, notify, timeout)

    def write_indexed(
        self,
        local: BlockTable,
        remote: BlockTable,
        local_indices: Numbers,
        remote_indices: Numbers,
        *,
        notify: Payload | None = None,
        timeout: float | None = None,
    ) -> Transfer:
        """Like `write`, for blocks of two tables. Each pair must have one length."""
        return self._indexed(True, local, remote, local_indices, remote_indices, notify, timeout)

    def read_indexed(
        self,
        local: BlockTable,
        remote: BlockTable,
        local_indices: Numbers,
        remote_indices: Numbers,
        *,
        notify: Payload | None = None,
        timeout: float | None = None,
    ) -> Transfer:
        """Like `read`, for blocks of two tables. Each pair must have one length."""
        return self._indexed(False, local, remote, local_indices, remote_indices, notify, timeout)

    def send(
        self,
        region: Region,
        offsets: Numbers = 0,
        lengths: Numbers | None = None,
        *,
        timeout: float | None = None,
    ) -> Transfer:
        """Sends blocks as one message. It succeeds once they are in the peer's `recv`."""
        blocks = native_region(region), numbers(offsets), _lengths(lengths)
        events = self._events(region._gpus) if region._gpus else None
        started = self._native.send(*blocks, events, seconds(timeout))
        return Transfer(started, self)

    def recv(
        self,
        region: Region,
        offsets: Numbers = 0,
        lengths: Numbers | None = None,
        *,
        timeout: float | None = None,
    ) -> Transfer:
        """Receives the next message into blocks, and gives its length. It may wait for ever."""
        blocks = native_region(region), numbers(offsets), _lengths(lengths)
        events = self._events(region._gpus) if region._gpus else None
        started = self._native.recv(*blocks, events, seconds(timeout))
        return Transfer(started, self)

    def notify(self, message: Payload, *, timeout: float | None = None) -> Transfer:
        """Sends a notification of up to 64 KiB. It does not wait for unfinished transfers."""
        return Transfer(self._native.notify(payload(message), seconds(timeout)), self)

    def arrival(self, message: Payload, timeout: float | None = None) -> Arrived:
        """Like `Engine.arrival`, from this peer alone. It also raises once this peer is lost."""
        sent = payload(message)
        return self._engine._arrived(sent, *wait(self._native.arrival(sent), timeout))

    async def arrival_async(self, message: Payload, timeout: float | None = None) -> Arrived:
        sent = payload(message)
        return self._engine._arrived(sent, *await wait_async(self._native.arrival(sent), timeout))

    def flush(self, timeout: float | None = None) -> None:
        """Waits for all that has been started, and raises a failure that nobody has waited for."""
        held = self._native.held()
        wait(self._native.flush(), timeout)
        for transfer in held:
            transfer.report()

    async def flush_async(self, timeout: float | None = None) -> None:
        held = self._native.held()
        await wait_async(self._native.flush(), timeout)
        for transfer in held:
            transfer.report()

    def lookup(self, name: str, timeout: float | None = None) -> Descriptor:
        """The grant that the peer publishes as `name` right now."""
        return wait(self._native.lookup(name), timeout)

    async def lookup_async(self, name: str, timeout: float | None = None) -> Descriptor:
        return await wait_async(self._native.lookup(name), timeout)

    def _find(self, address: int, length: int, access: Access) -> _native.Operation[Descriptor]:
        return self._native.lookup_address(
            count("address", address), count("length", length), access
        )

    def lookup_address(
        self, address: int, length: int, access: Access, timeout: float | None = None
    ) -> Descriptor:
        """A published grant that holds the range. Offsets count from the descriptor's `address`."""
        return wait(self._find(address, length, access), timeout)

    async def lookup_address_async(
        self, address: int, length: int, access: Access, timeout: float | None = None
    ) -> Descriptor:
        return await wait_async(self._find(address, length, access), timeout)

    def published(self, timeout: float | None = None) -> list[tuple[str | None, Descriptor]]:
        """All that the peer publishes, oldest first. The names are the peer's text, unescaped."""
        return wait(self._native.published(), timeout)

    async def published_async(
        self, timeout: float | None = None
    ) -> list[tuple[str | None, Descriptor]]:
        return await wait_async(self._native.published(), timeout)

    def probe(self, timeout: float | None = None) -> float:
        """Checks that the peer's process answers, and gives the seconds that took."""
        return wait(self._native.probe(), timeout)

    async def probe_async(self, timeout: float | None = None) -> float:
        return await wait_async(self._native.probe(), timeout)

    def disconnect(self, timeout: float | None = None) -> None:
        """Ends the connection for good, once all that either end has started has ended."""
        wait(self._native.disconnect(), timeout)

    async def disconnect_async(self, timeout: float | None = None) -> None:
        await wait_async(self._native.disconnect(), timeout)

    def close(self, timeout: float | None = None) -> None:
        """Ends the connection at once and for good. Unfinished transfers are cancelled."""
        wait(self._native.close(), timeout)

    async def close_async(self, timeout: float | None = None) -> None:
        await wait_async(self._native.close(), timeout)

    def __repr__(self) -> str:
        return f"<towline.Connection to {self.peer_address}>"
