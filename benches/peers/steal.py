"""CPU time that a virtual machine's host gave to others. It spoils every figure."""

import os
import time
from pathlib import Path


def stolen_seconds() -> float:
    """Since the machine started, for an average core."""
    ticks = int(Path("/proc/stat").read_text().split(maxsplit=9)[8])
    return ticks / os.sysconf("SC_CLK_TCK") / os.sysconf("SC_NPROCESSORS_ONLN")


class Meter:
    def __init__(self) -> None:
        self.start, self.stolen = time.monotonic(), stolen_seconds()

    def show(self) -> None:
        share = (stolen_seconds() - self.stolen) / (time.monotonic() - self.start)
        print(f"Meanwhile a host took {share:.1%} of this machine's CPU time.\n", flush=True)
