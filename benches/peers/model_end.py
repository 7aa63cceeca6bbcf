"""One trainer or replica of `models.py`."""

import ctypes
import importlib
import os
import time
import zlib
from pathlib import Path
from typing import Any

import numpy as np

import towline
from serving import resident, serve
from towline import weights

NAME = "model"


class End:
    def __init__(self, framework: str, path: str, role: str, address: str, device: str) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = device
        self.torch: Any = importlib.import_module("torch") if framework == "torch" else None
        transports = "local" if path == "local" else "tcp"
        self.engine = towline.Engine(
            transports=transports, encryption="off" if path == "clear" else "on"
        )
        self.listener = self.engine.listen(address)
        self.publication: weights.Publication | None = None
        self.state: dict[str, Any] = {}

    def address(self) -> str:
        return self.listener.address

    def make(self, count: int, size: int, seed: int) -> None:
        """Each tensor is a matrix of 16-bit values with 1,024 columns, and has its own storage."""
        self.withdraw()
        values = np.random.default_rng(seed).integers(0, 1 << 15, size // 2, np.int16)
        arrays = (values.reshape(-1, 1024) ^ (index & 0x3FFF) for index in range(count))
        self.state = {
            f"model.layers.{index}.weight": self._own(it) for index, it in enumerate(arrays)
        }

    def _own(self, array: Any) -> Any:
        return (
            self.torch.from_numpy(array).view(self.torch.bfloat16).clone() if self.torch else array
        )

    def _arrays(self) -> list[Any]:
        """They are made from addresses, since `numpy()` would change how a tensor is held."""
        if not self.torch:
            return list(self.state.values())
        spans = (
            (ctypes.c_int16 * it.numel()).from_address(it.data_ptr()) for it in self.state.values()
        )
        return [np.frombuffer(span, np.int16) for span in spans]

    def checksum(self) -> int:
        total = 0
        for array in self._arrays():
            total = zlib.crc32(array, total)
        return total

    def clear(self) -> None:
        for array in self._arrays():
            array.fill(0)

    def change(self, share: float) -> None:
        random = np.random.default_rng(0)
        for array in self._arrays():
            array[random.random(array.shape) < share] += 1

    def withdraw(self) -> None:
        if self.publication is not None:
            self.publication.withdraw()
        self.publication = None

    def publish(self, options: dict[str, Any]) -> tuple[float, float]:
        """The seconds, and those of all cores together."""
        self.withdraw()
        began, cpu = time.perf_counter(), time.process_time()
        self.publication = weights.publish(self.engine, NAME, self.state, **options)
        return time.perf_counter() - began, time.process_time() - cpu

    def fetch(self, source: str, share: bool = False) -> tuple[float, int]:
        """The seconds, and the bytes that came from the trainer."""
        began = time.perf_counter()
        version = weights.fetch(self.engine, source, NAME, self.state, share=share)
        return time.perf_counter() - began, version.from_publishers

    def fetch_registered(self, source: str) -> float:
        """As in `raw_read`, registering is not timed."""
        with weights.register(self.engine, self.state) as into:
            began = time.perf_counter()
            weights.fetch(self.engine, source, NAME, into)
            return time.perf_counter() - began

    def peak_growth(self, source: str) -> int:
        """The most memory that a fetch adds, if each tensor is transposed here and so is staged."""
        into = {name: it.reshape(it.shape[::-1]).T for name, it in self.state.items()}
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS")
        weights.fetch(self.engine, source, NAME, into)
        return resident("VmHWM") - before

    def grant_all(self) -> list[towline.Descriptor]:
        self.regions = [self.engine.register(tensor) for tensor in self.state.values()]
        return [region.grant("read").descriptor for region in self.regions]

    def raw_read(self, source: str, descriptors: list[towline.Descriptor]) -> float:
        """One READ of all the tensors. Connecting, registering and listing them are not timed."""
        peer, batch = self.engine.connect(source), towline.Batch()
        self.regions = [self.engine.register(tensor) for tensor in self.state.values()]
        for region, descriptor in zip(self.regions, descriptors, strict=True):
            batch.add(region, descriptor)
        peer.read_batch(batch).wait()
        self.clear()
        began = time.perf_counter()
        peer.read_batch(batch).wait()
        return time.perf_counter() - began

    def deregister_all(self) -> None:
        while self.regions:
            self.regions.pop().deregister()

    def join_group(self, host: str, rank: int, size: int) -> None:
        self.torch.distributed.init_process_group(
            "gloo", f"tcp://{host}:29500", rank=rank, world_size=size
        )

    def broadcast(self) -> float:
        """Every tensor's broadcast is started before any is waited for, which is Gloo's fastest."""
        distributed = self.torch.distributed
        distributed.barrier()
        began = time.perf_counter()
        for work in [distributed.broadcast(it, 0, async_op=True) for it in self.state.values()]:
            work.wait()
        return time.perf_counter() - began


if __name__ == "__main__":
    serve(End)
