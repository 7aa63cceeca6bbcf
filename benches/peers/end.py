"""The process at one end. It runs the methods of `End` that `hosts.Process` asks for."""

import ctypes
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import engines
from serving import resident, serve
from workloads import Workload


def repeat(transfer: engines.Transfer, seconds: float) -> tuple[int, float]:
    """How often it ran, and for how long."""
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds or count == 0:
        transfer()
        count += 1
    return count, elapsed


class End:
    def __init__(self, name: str, path: str, role: str, address: str, device: str) -> None:
        self.role, self.engine = role, engines.start(name, path, role, address, device)
        self.pool = self.engine.pool

    def card(self) -> Any:
        return self.engine.card()

    def meet(self, card: Any) -> None:
        self.engine.meet(card)

    def cpu(self) -> float:
        return time.process_time()

    def fill(self, workload: Workload, seed: int) -> None:
        words = np.random.default_rng(seed).integers(
            0, 1 << 63, workload.blocks * workload.size // 8
        )
        rows = self.pool.reshape(-1, workload.size)
        rows[workload.places(self.role) // workload.size] = words.view(np.uint8).reshape(
            workload.blocks, -1
        )

    def checksum(self, workload: Workload) -> int:
        rows = self.pool.reshape(-1, workload.size)
        return zlib.crc32(rows[workload.places(self.role) // workload.size].data)

    def _transfer(self, workload: Workload, op: str) -> engines.Transfer:
        places = workload.places("initiator"), workload.places("target")
        return self.engine.prepare(op, *places, workload.size)

    def prepare(self, workload: Workload, op: str) -> None:
        self.transfer = self._transfer(workload, op)
        self.transfer()

    def measure(self, seconds: float, threads: int = 1) -> tuple[int, float, float]:
        """How many transfers ran, and from when to when."""
        start = time.perf_counter()
        if threads == 1:
            return repeat(self.transfer, seconds)[0], start, time.perf_counter()
        with ThreadPoolExecutor(threads) as pool:
            runs = list(pool.map(repeat, [self.transfer] * threads, [seconds] * threads))
        return sum(count for count, _ in runs), start, time.perf_counter()

    def ping_beside(self, ping: Workload, seconds: float) -> list[float]:
        """Each ping's time, while another thread repeats the prepared transfer."""
        transfer, times = self._transfer(ping, "write"), []
        with ThreadPoolExecutor(1) as pool:
            bulk = pool.submit(repeat, self.transfer, seconds)
            while not bulk.done():
                start = time.perf_counter()
                transfer()
                times.append(time.perf_counter() - start)
            bulk.result()
        return times

    def peak_growth(self, workload: Workload) -> int:
        """The most memory that a first transfer adds, with its lists made already."""
        transfer = self._transfer(workload, "write")
        # Freed memory that is still resident would be used again unseen.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS")
        transfer()
        return resident("VmHWM") - before


if __name__ == "__main__":
    serve(End)
