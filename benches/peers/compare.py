"""The engines side by side on one path, in alternating rounds."""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

import hosts
from engines import OURS, PEERS
from hosts import Sample
from workloads import WORKLOADS

Case = tuple[str, str]


@dataclass
class Results:
    """Medians. An engine that failed in any round has none for that case."""

    path: str
    engines: list[str]
    cases: list[Case]
    samples: dict[tuple[str, Case], Sample]
    idle: dict[str, float]

    def is_whole(self) -> bool:
        return len(self.samples) == len(self.engines) * len(self.cases)

    def lead(self, name: str, case: Case, over: Sequence[str]) -> float | None:
        """How many times as fast as the fastest of those peers, unless one of them failed."""
        peers = [peer for peer in over if peer in self.engines]
        if not peers or any((each, case) not in self.samples for each in [name, *peers]):
            return None
        return (
            min(self.samples[peer, case].seconds for peer in peers)
            / self.samples[name, case].seconds
        )


def run(path: str, engines: list[str], cases: list[Case], rounds: int, seconds: float) -> Results:
    samples: dict[tuple[str, Case], list[Sample]] = defaultdict(list)
    idle: dict[str, list[float]] = defaultdict(list)
    with hosts.network(path) as network:
        for name in engines * rounds:
            try:
                with hosts.pair(name, path, network) as pair:
                    for workload, op in cases:
                        sample = pair.measure(WORKLOADS[workload], op, seconds)
                        samples[name, (workload, op)].append(sample)
                    idle[name].append(pair.idle_share(seconds))
            except (RuntimeError, EOFError, OSError) as error:
                print(f"{name}: {error!r}", file=sys.stderr)
    medians = {
        key: Sample(median(each.seconds for each in taken), median(each.cpu for each in taken))
        for key, taken in samples.items()
        if len(taken) == rounds
    }
    return Results(path, engines, cases, medians, {name: median(idle[name]) for name in idle})


def speed(workload: str, sample: Sample) -> str:
    if workload == "ping":
        return f"{sample.seconds * 1e6:.1f} us"
    return f"{WORKLOADS[workload].gigabytes / sample.seconds:.3f} GB/s"


def cost(workload: str, sample: Sample) -> str:
    if workload == "ping":
        return f"{sample.cpu * 1e6:.1f} us"
    return f"{sample.cpu / WORKLOADS[workload].gigabytes:.3f} s/GB"


def show(results: Results) -> None:
    def row(label: str, cells: list[str]) -> None:
        print(f"{label:16}" + "".join(f" {cell:>15}" for cell in cells), flush=True)

    def cells(case: Case, figure: Callable[[str, Sample], str]) -> list[str]:
        samples = (results.samples.get((name, case)) for name in results.engines)
        return ["failed" if sample is None else figure(case[0], sample) for sample in samples]

    ours = [name for name in results.engines if name in OURS]
    row(results.path, results.engines)
    for case in results.cases:
        row(" ".join(case), cells(case, speed))
    for title, peers in {"to NIXL": ["nixl"], "to fastest peer": PEERS}.items():
        row(f"\n{title:16}", ours)
        for case in results.cases:
            leads = (results.lead(name, case, peers) for name in ours)
            row(" ".join(case), ["-" if lead is None else f"{lead:.2f}x" for lead in leads])
    row(f"\n{results.path}: CPU ", results.engines)
    for case in results.cases:
        row(" ".join(case), cells(case, cost))
    idle = [results.idle.get(name) for name in results.engines]
    row("idle", ["failed" if share is None else f"{share:.2%}" for share in idle])
