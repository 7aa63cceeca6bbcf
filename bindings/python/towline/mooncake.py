"""Mooncake's `TransferEngine`, on Towline. Both ends must use it.

Calls return Mooncake's codes, and log the cause of a failure to the logger "towline.mooncake".
`transport_hint` and `nic_hint` are taken and ignored. `docs/mooncake.md` lists every difference.
"""

import enum
import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, ParamSpec, TypeVar

from . import (
    _mooncake_import,
    _mooncake_pages,
    _mooncake_settings,
    _mooncake_topology,
    _native,
)
from ._buffers import Numbers, Payload, count, numbers, payload
from ._errors import Error, InvalidInputError, error_of
from ._lifetime import open_engines
from ._waiting import wait

__all__ = ["Read", "TransferEngine", "TransferNotify", "TransferOpcode", "Write", "install"]

P = ParamSpec("P")
T = TypeVar("T")

_log = logging.getLogger(__name__)

# What callers test before they choose a protocol or a kind of memory.
SUPPORT_CUDA = SUPPORT_EFA = SUPPORT_HIP = True
SUPPORT_MUSA = False
SUPPORT_INTRA_NVLINK = SUPPORT_MNNVL = False


class TransferOpcode(enum.IntEnum):
    Read = 0
    Write = 1


Read, Write = TransferOpcode.Read, TransferOpcode.Write


@dataclass
class TransferNotify:
    name: str = ""
    msg: str = ""


def _pack(notify: TransferNotify) -> bytes:
    name, message = (
        text.encode(errors="surrogateescape") if isinstance(text, str) else payload(text)
        for text in (notify.name, notify.msg)
    )
    return len(name).to_bytes(4, "little") + name + message


def _unpack(notice: bytes) -> TransferNotify:
    end = 4 + int.from_bytes(notice[:4], "little")
    name, message = (
        part.decode(errors="surrogateescape") for part in (notice[4:end], notice[end:])
    )
    return TransferNotify(name, message)


def _fails_with(code: T, **by_kind: T) -> Callable[[Callable[P, T]], Callable[P, T]]:
    def decorate(method: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(method)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            try:
                return method(*args, **kwargs)
            except Error as error:
                # The calls for one block go through those for many.
                _log.error("%s: %s", method.__name__.removeprefix("batch_"), error)
                return by_kind.get(error.kind, code)

        return call

    return decorate


class TransferEngine:
    TransferOpcode = TransferOpcode

    def __init__(self) -> None:
        self._started: _native.Mooncake | None = None
        self._managed: set[int] = set()

    @property
    def _engine(self) -> _native.Mooncake:
        if self._started is None:
            raise error_of("closed", "the engine is not initialized")
        return self._started

    @_fails_with(-1)
    def initialize(
        self, local_hostname: str, metadata_server: str, protocol: str, device_name: str
    ) -> int:
        if metadata_server.strip().upper() != "P2PHANDSHAKE":
            raise InvalidInputError(
                "Towline uses no metadata server: pass 'P2PHANDSHAKE', and name each peer as"
                " 'host:port' with the port from its get_rpc_port()"
            )
        if self._started is not None:
            self._started.close()
            self._started, self._managed = None, set()
        self._started = _mooncake_settings.start(local_hostname, protocol or "", device_name or "")
        open_engines.add(self._started)
        return 0

    def initialize_ext(
        self,
        local_hostname: str,
        metadata_server: str,
        protocol: str,
        device_name: str,
        metadata_type: str,
    ) -> int:
        return self.initialize(local_hostname, metadata_server, protocol, device_name)

    @_fails_with(-1)
    def get_rpc_port(self) -> int:
        return self._engine.port

    def get_local_topology(self, device_name: str | None = None) -> str:
        """JSON that lists the near and the far RDMA devices of each NUMA node and GPU."""
        return _mooncake_topology.describe(device_name or "")

    def get_engine(self) -> NoReturn:
        raise NotImplementedError(
            "Towline has no Mooncake engine inside it to share with Mooncake's store. In SGLang,"
            " set SGLANG_HICACHE_MOONCAKE_REUSE_TE=0, so that the store starts its own"
        )

    get_engine_ptr = get_engine

    @_fails_with(-1, already_exists=-7)
    def register_memory(
        self, buffer_addr: int, capacity: int, location: str = "*", remote_accessible: bool = True
    ) -> int:
        """The memory must stay until it is unregistered. Every peer may read and write it, if it
        is `remote_accessible`."""
        if capacity == 0:
            raise InvalidInputError("cannot register 0 bytes alone, as Mooncake cannot")
        self._engine.register([buffer_addr], [capacity], bool(remote_accessible))
        return 0

    @_fails_with(-1, already_exists=-7)
    def batch_register_memory(
        self, buffer_addresses: Numbers, capacities: Numbers, location: str = "*"
    ) -> int:
        self._engine.register(numbers(buffer_addresses), numbers(capacities), True)
        return 0

    def unregister_memory(self, buffer_addr: int) -> int:
        """Afterwards the memory may be freed."""
        return self.batch_unregister_memory([buffer_addr])

    @_fails_with(-1, not_found=-3)
    def batch_unregister_memory(self, buffer_addresses: list[int]) -> int:
        buffer_addresses = list(buffer_addresses)
        if not self._managed.isdisjoint(buffer_addresses):
            raise error_of("not_found", "a managed buffer is ended by free_managed_buffer")
        self._engine.unregister(buffer_addresses)
        return 0

    @_fails_with(0)
    def allocate_managed_buffer(self, length: int) -> int:
        address = self._engine.allocate(count("length", length))
        self._managed.add(address)
        return address

    @_fails_with(-1)
    def free_managed_buffer(self, buffer_addr: int, length: int) -> int:
        if buffer_addr not in self._managed:
            raise InvalidInputError(f"no managed buffer starts at {buffer_addr:#x}")
        self._managed.discard(buffer_addr)
        self._engine.unregister([buffer_addr])
        return 0

    @_fails_with(-1)
    def write_bytes_to_buffer(self, dest_address: int, src: Payload, length: int) -> int:
        data = payload(src)
        if count("length", length) > len(data):
            raise InvalidInputError(f"{length} bytes are wanted of {len(data)}")
        self._engine.copy_in(count("address", dest_address), data[:length])
        return 0

    @_fails_with(b"")
    def read_bytes_from_buffer(self, source_address: int, length: int) -> bytes:
        return self._engine.copy_out(count("address", source_address), count("length", length))

    @_fails_with(0)
    def get_first_buffer_address(self, segment_name: str) -> int:
        return wait(self._engine.first_address(segment_name))

    @_fails_with(-102)
    def send_probe(self, peer_server_name: str) -> int:
        wait(self._engine.probe(peer_server_name))
        return 0

    def get_notifies(self) -> list[TransferNotify]:
        return [_unpack(notice) for notice in self._started.notices()] if self._started else []

    def batch_transfer_sync(
        self,
        target_hostname: str,
        buffers: Numbers,
        peer_buffer_addresses: Numbers,
        lengths: Numbers,
        opcode: int,
        notify: TransferNotify | None = None,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        """0 means that the bytes are in place, and -1 that the local blocks are quiet."""
        notice = None if notify is None else _pack(notify)
        # `_fails_with` would add a tenth to a short transfer's time.
        try:
            lists = numbers(buffers), numbers(peer_buffer_addresses), numbers(lengths)
            self._engine.transfer(target_hostname, _writes(opcode), lists, notice)
        except Error as error:
            _log.error("transfer_sync: %s", error)
            return -1
        return 0

    def batch_transfer_sync_write(
        self,
        target_hostname: str,
        buffers: Numbers,
        peer_buffer_addresses: Numbers,
        lengths: Numbers,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        return self.batch_transfer_sync(
            target_hostname, buffers, peer_buffer_addresses, lengths, Write
        )

    def batch_transfer_sync_read(
        self,
        target_hostname: str,
        buffers: Numbers,
        peer_buffer_addresses: Numbers,
        lengths: Numbers,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        return self.batch_transfer_sync(
            target_hostname, buffers, peer_buffer_addresses, lengths, Read
        )

    def batch_transfer_sync_write_pages(
        self,
        target_hostname: str,
        src_pages: Any,
        dst_pages: Any,
        fields: Any,
        max_batch_size: int = 0,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        blocks = _mooncake_pages.blocks_of(src_pages, dst_pages, fields)
        return self.batch_transfer_sync(target_hostname, *blocks, Write)

    def batch_transfer_sync_read_pages(
        self,
        target_hostname: str,
        src_pages: Any,
        dst_pages: Any,
        fields: Any,
        max_batch_size: int = 0,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        """As in Mooncake, `src_pages` are the local ones."""
        blocks = _mooncake_pages.blocks_of(src_pages, dst_pages, fields)
        return self.batch_transfer_sync(target_hostname, *blocks, Read)

    def _on_cuda(
        self, target: str, lists: tuple[Numbers, Numbers, Numbers], writes: bool, stream: int
    ) -> None:
        """It blocks, so whatever the caller puts on the stream next comes after the transfer."""
        local, remote, lengths = map(numbers, lists)
        try:
            self._engine.wait_for_stream(stream)
            self._engine.transfer(target, writes, (local, remote, lengths), None)
        except Error as error:
            raise RuntimeError(str(error)) from error

    def batch_transfer_write_on_cuda(
        self,
        target_hostname: str,
        buffers: Numbers,
        peer_buffer_addresses: Numbers,
        lengths: Numbers,
        stream_ptr: int = 0,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> None:
        self._on_cuda(target_hostname, (buffers, peer_buffer_addresses, lengths), True, stream_ptr)

    def batch_transfer_read_on_cuda(
        self,
        target_hostname: str,
        buffers: Numbers,
        peer_buffer_addresses: Numbers,
        lengths: Numbers,
        stream_ptr: int = 0,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> None:
        self._on_cuda(target_hostname, (buffers, peer_buffer_addresses, lengths), False, stream_ptr)

    def transfer_write_on_cuda(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        stream_ptr: int = 0,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> None:
        self._on_cuda(target_hostname, (buffer, peer_buffer_address, length), True, stream_ptr)

    def transfer_read_on_cuda(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        stream_ptr: int = 0,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> None:
        self._on_cuda(target_hostname, (buffer, peer_buffer_address, length), False, stream_ptr)

    def transfer_sync(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        opcode: int,
        notify: TransferNotify | None = None,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        return self.batch_transfer_sync(
            target_hostname, [buffer], [peer_buffer_address], [length], opcode, notify
        )

    def transfer_sync_write(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        return self.transfer_sync(target_hostname, buffer, peer_buffer_address, length, Write)

    def transfer_sync_read(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        return self.transfer_sync(target_hostname, buffer, peer_buffer_address, length, Read)

    @_fails_with(0)
    def batch_transfer_async(
        self,
        target_hostname: str,
        buffers: Numbers,
        peer_buffer_addresses: Numbers,
        lengths: Numbers,
        opcode: int,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        """Gives the batch's id, or 0. An id that is never asked about costs nothing."""
        lists = numbers(buffers), numbers(peer_buffer_addresses), numbers(lengths)
        return wait(self._engine.submit(target_hostname, _writes(opcode), lists))

    def batch_transfer_async_write(
        self,
        target_hostname: str,
        buffers: Numbers,
        peer_buffer_addresses: Numbers,
        lengths: Numbers,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        return self.batch_transfer_async(
            target_hostname, buffers, peer_buffer_addresses, lengths, Write
        )

    def batch_transfer_async_read(
        self,
        target_hostname: str,
        buffers: Numbers,
        peer_buffer_addresses: Numbers,
        lengths: Numbers,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        return self.batch_transfer_async(
            target_hostname, buffers, peer_buffer_addresses, lengths, Read
        )

    # These take arrays as they are.
    batch_transfer_sync_write_arrays = batch_transfer_sync_write
    batch_transfer_sync_read_arrays = batch_transfer_sync_read
    batch_transfer_async_write_arrays = batch_transfer_async_write
    batch_transfer_async_read_arrays = batch_transfer_async_read

    def transfer_submit_write(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        return self.batch_transfer_async(
            target_hostname, [buffer], [peer_buffer_address], [length], Write
        )

    @_fails_with(-1, timed_out=-2)
    def transfer_check_status(self, batch_id: int) -> int:
        """1 if it has succeeded, 0 while it runs, -2 if it timed out, and else -1."""
        return int(self._engine.has_succeeded(count("batch_id", batch_id)))

    @_fails_with(-1)
    def get_batch_transfer_status(self, batch_ids: Numbers) -> int:
        """Blocks until all have ended. 0 means that all succeeded."""
        wait(self._engine.finish(numbers(batch_ids)))
        return 0


def _writes(opcode: int) -> bool:
    # Calling an enum is slow.
    return opcode is Write or (opcode is not Read and TransferOpcode(opcode) is Write)


def install() -> None:
    """Makes `import mooncake.engine` give this module, in this process, from now on.

    If Mooncake is installed, the rest of it stays as it is.
    """
    _mooncake_import.take_over()


if __name__ == "__main__":
    from ._mooncake_switch import main

    main()
