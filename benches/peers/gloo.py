"""`torch.distributed` over Gloo, made to do a WRITE or a READ.

Gloo is two-sided, so a thread at the target takes part in each transfer. It knows the blocks
beforehand, and so no list of them crosses the network.
"""

import importlib
import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from workloads import KIB, MIB, Offsets, Pool

# Shorter blocks are faster if they are gathered into messages of `PACKED` bytes.
LEAST_DIRECT, PACKED = 256 * KIB, 4 * MIB


class Blocks:
    """One end's part in a transfer, as messages."""

    def __init__(self, torch: Any, peer: int, pool: Pool, places: Offsets, size: int) -> None:
        self.dist, self.peer, self.is_packed = torch.distributed, peer, size < LEAST_DIRECT
        self.rows, rows = pool.reshape(-1, size), places // size
        self.groups = np.array_split(rows, -(-len(rows) * size // PACKED))
        self.buffers = [np.zeros((len(group), size), np.uint8) for group in self.groups]
        arrays = self.buffers if self.is_packed else [self.rows[row] for row in rows]
        self.messages = [torch.from_numpy(array) for array in arrays]

    def send(self) -> None:
        sending = []
        for index, message in enumerate(self.messages):
            if self.is_packed:
                self.rows.take(self.groups[index], 0, self.buffers[index], "clip")
            sending.append(self.dist.isend(message, self.peer))
        for work in sending:
            work.wait()

    def receive(self, receiving: list[Any]) -> None:
        for index, work in enumerate(receiving):
            work.wait()
            if self.is_packed:
                self.rows[self.groups[index]] = self.buffers[index]

    def expect(self) -> list[Any]:
        return [self.dist.irecv(message, self.peer) for message in self.messages]


class Gloo:
    """A transfer begins with a byte that is 1 for the last of its kind. A WRITE is confirmed."""

    def __init__(self, role: str, address: str, device: str, pool: Pool) -> None:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", device)
        self.torch, self.address, self.pool = importlib.import_module("torch"), address, pool
        self.dist, self.signal = self.torch.distributed, self.torch.zeros(1, dtype=self.torch.uint8)
        self.end_last: Callable[[], object] = lambda: None
        if role == "target":
            threading.Thread(target=self.serve, daemon=True).start()

    def join(self, host: str, rank: int) -> None:
        self.dist.init_process_group("gloo", f"tcp://{host}:29500", rank=rank, world_size=2)

    def card(self) -> Any:
        return self.address

    def meet(self, card: Any) -> None:
        self.join(card, 1)

    def serve(self) -> None:
        self.join(self.address, 0)
        while True:
            plan: list[Any] = [None] * 3
            self.dist.recv_object_list(plan, 1)
            blocks = Blocks(self.torch, 1, self.pool, *plan[1:])
            while True:
                receiving = blocks.expect() if plan[0] == "write" else []
                self.dist.recv(self.signal, 1, tag=1)
                blocks.receive(receiving)
                if plan[0] == "write":
                    self.dist.send(self.signal, 1, tag=1)
                else:
                    blocks.send()
                if self.signal.item():
                    break

    def prepare(self, op: str, here: Offsets, there: Offsets, size: int) -> Callable[[], object]:
        self.end_last()
        self.dist.send_object_list([op, there, size], 0)
        blocks, answer = Blocks(self.torch, 0, self.pool, here, size), self.signal.clone()

        def transfer(signal: Any = self.signal) -> None:
            asking = self.dist.isend(signal, 0, tag=1)
            if op == "write":
                confirmed = self.dist.irecv(answer, 0, tag=1)
                blocks.send()
                confirmed.wait()
            else:
                blocks.receive(blocks.expect())
            asking.wait()

        self.end_last = lambda: transfer(self.signal + 1)
        return transfer
