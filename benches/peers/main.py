"""Times Towline and its peers from Python: the same bytes, between two processes, checked
afterwards. The paths are loopback TCP, each engine's best on one host, TCP between two network
namespaces at MTU 1500, and a wire with a round trip of 1 ms that loses one packet in 1,000.
`towline` is driven by the code that drives Mooncake, and `towline-indexed` through block tables, as
NIXL is. Both encrypt TCP, which the peers do not. `towline-clear` is `towline` with encryption off.
`towline-nixl` is NIXL with Towline as its backend. `mooncake-shm` and `towline-alloc` move memory
that the engine has allocated, and all others a NumPy array."""

import argparse
import importlib.metadata
import os
import platform
import sys
from collections.abc import Callable, Iterable

import compare
import pressure
import steal
from engines import OURS, PEERS, runs_on
from hosts import PATHS
from workloads import WORKLOADS

PACKAGES = ("towline", "mooncake-transfer-engine", "nixl-cu12", "torch")


def some_of(known: Iterable[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(text.lower().replace(",", " ").split()))
        if not names or not set(names) <= set(known):
            raise argparse.ArgumentTypeError(f"{text!r} is not a list of {', '.join(known)}")
        return names

    return parse


def main() -> None:
    parser = argparse.ArgumentParser("benches/peers/run", description=__doc__)
    lists = {
        "parts": ("compare", "pressure"),
        "paths": PATHS,
        "engines": PEERS + OURS,
        "workloads": tuple(WORKLOADS),
        "ops": ("write", "read"),
    }
    for name, known in lists.items():
        parser.add_argument(
            f"--{name}", type=some_of(known), default=list(known), help=",".join(known)
        )
    # On the lossy wire, some peers take minutes for the smaller blocks.
    parser.set_defaults(paths=[path for path in PATHS if path != "lossy"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each figure of each round")
    parser.add_argument("--chart", metavar="FILE", help="also draw the comparison, as .svg or .png")
    options = parser.parse_args()
    if options.rounds < 1 or not options.seconds > 0:
        parser.error("--rounds and --seconds must be above 0")

    versions = (f"{name} {importlib.metadata.version(name)}" for name in PACKAGES)
    print(*versions, f"Python {platform.python_version()}", f"Linux {platform.release()}", sep=", ")
    print(f"{len(os.sched_getaffinity(0))} cores; medians of {options.rounds} rounds\n")
    cases = [(workload, op) for workload in options.workloads for op in options.ops]
    compared = []
    for path in options.paths:
        if "compare" in options.parts:
            meter = steal.Meter()
            engines = [name for name in options.engines if runs_on(name, path)]
            compared.append(compare.run(path, engines, cases, options.rounds, options.seconds))
            compare.show(compared[-1])
            meter.show()
        if "pressure" in options.parts and path != "lossy":
            meter = steal.Meter()
            pressure.run(path, options.rounds, options.seconds)
            meter.show()
    if not all(results.is_whole() for results in compared):
        sys.exit("an engine failed")
    if options.chart and compared:
        import chart

        chart.draw(compared, options.chart)


if __name__ == "__main__":
    main()
