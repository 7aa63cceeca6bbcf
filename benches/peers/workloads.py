"""What is moved: equal blocks, at random places in a pool at each end."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

KIB, MIB = 1 << 10, 1 << 20
POOL = 512 * MIB

Offsets = NDArray[np.int64]
Pool = NDArray[np.uint8]


def new_pool() -> Pool:
    return np.full(POOL, 0, np.uint8)


class Workload(NamedTuple):
    blocks: int
    size: int

    @property
    def gigabytes(self) -> float:
        return self.blocks * self.size / 1e9

    def places(self, role: str) -> Offsets:
        random = np.random.default_rng(len(role))
        return random.choice(POOL // self.size, self.blocks, replace=False) * self.size


WORKLOADS = {
    "weights": Workload(64, 4 * MIB),
    "kv32k": Workload(4096, 32 * KIB),  # Llama-3-8B, 1,024 tokens, 16 a block
    "kv4k": Workload(16384, 4 * KIB),  # the same model split eight ways, 4,096 tokens
    "token": Workload(65536, 256),  # the same split, one token a block, 1,024 tokens
    "ping": Workload(1, 64),
}
