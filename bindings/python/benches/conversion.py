"""What it costs to hand a transfer's blocks from Python to the engine, in ns for each block."""

import statistics
import time
from collections.abc import Callable

import numpy as np

import towline
from towline import _mooncake_settings

POOL = 512 << 20
BLOCK = 256


def nanoseconds(call: Callable[[], object]) -> float:
    def once() -> int:
        began = time.perf_counter_ns()
        call()
        return time.perf_counter_ns() - began

    return statistics.median(once() for _ in range(201))


def measure(engine: towline.Engine, blocks: int) -> dict[str, float]:
    region = engine.alloc(POOL)
    remote = region.grant("write").descriptor
    random = np.random.default_rng(1)
    here, there = (random.permutation(POOL // BLOCK)[:blocks] * BLOCK for _ in range(2))
    arrays = here, there, np.full(blocks, BLOCK)
    offsets = [array.tolist() for array in arrays]
    addresses = (here + region.address).tolist(), (there + region.address).tolist(), offsets[2]
    # This converts the lists, and does nothing more until it is waited for.
    prepare = _mooncake_settings.start("127.0.0.1", "tcp", "").submit
    calls = {
        "Mooncake lists": lambda: prepare("127.0.0.1:1", True, addresses),
        "Batch of lists": lambda: towline.Batch().add(region, remote, *offsets),
        "Batch of arrays": lambda: towline.Batch().add(region, remote, *arrays),
    }
    return {name: nanoseconds(call) / blocks for name, call in calls.items()}


def main() -> None:
    with towline.Engine() as engine:
        for blocks in 4096, 65536:
            for name, cost in measure(engine, blocks).items():
                print(f"{name:16}{blocks:8} blocks{cost:8.1f} ns")


if __name__ == "__main__":
    main()
