"""Times `towline.weights` beside a raw READ, `torch.distributed.broadcast` over Gloo, and rsync.
Every copy is checked afterwards."""

import argparse
import contextlib
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import folders
import steal
from hosts import Host, Process, namespace, switched
from main import some_of

KIB, MIB = 1 << 10, 1 << 20
LARGE, MANY = (256, 8 * MIB), (40_000, 32 * KIB)
UPLINK, SPREAD = "200mbit", (128, MIB)


@contextlib.contextmanager
def ends(hosts: Sequence[Host], path: str, framework: str = "torch") -> Iterator[list[Process]]:
    """The first is the trainer."""
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(Process(framework, path, "", host, "model_end.py"))
            for host in hosts
        ]


def ask_all(processes: Sequence[Process], request: str, *arguments: object) -> list[Any]:
    for process in processes:
        process.begin(request, *arguments)
    return [process.answer() for process in processes]


def make(processes: Sequence[Process], model: tuple[int, int]) -> None:
    for seed, process in enumerate(processes):
        process.ask("make", *model, seed)


def checked(processes: Sequence[Process], copy: Callable[[], float]) -> float:
    ask_all(processes[1:], "clear")
    seconds = copy()
    if len(set(ask_all(processes, "checksum"))) > 1:
        raise RuntimeError("the ends hold different bytes")
    return seconds


def join_group(processes: Sequence[Process], host: Host) -> None:
    for rank, process in enumerate(processes):
        process.begin("join_group", host.address, rank, len(processes))
    for process in processes:
        process.answer()


def by_towline(processes: Sequence[Process], checksum: bool, share: bool = False) -> float:
    processes[0].ask("publish", {"checksum": checksum})
    source = processes[0].ask("address")
    return checked(
        processes, lambda: max(it[0] for it in ask_all(processes[1:], "fetch", source, share))
    )


def by_registered(processes: Sequence[Process]) -> float:
    trainer, replica = processes
    trainer.ask("publish", {"checksum": False})
    source = trainer.ask("address")
    return checked(processes, lambda: replica.ask("fetch_registered", source))


def by_read(processes: Sequence[Process]) -> float:
    trainer, replica = processes
    arguments = trainer.ask("address"), trainer.ask("grant_all")
    seconds = checked(processes, lambda: replica.ask("raw_read", *arguments))
    ask_all(processes, "deregister_all")
    return seconds


def by_gloo(processes: Sequence[Process]) -> float:
    return checked(processes, lambda: max(ask_all(processes, "broadcast")))


def medians(rounds: int, *ways: Callable[[], float]) -> list[float]:
    """The ways take turns."""
    samples = [[way() for way in ways] for _ in range(rounds)]
    return [statistics.median(own) for own in zip(*samples, strict=True)]


def publishing(rounds: int) -> None:
    print("\nPublishing")
    for framework in ("torch", "numpy"):
        with namespace("127.0.0.1", "lo") as host, ends([host], "tcp", framework) as [trainer]:
            make([trainer], MANY)
            [seconds] = medians(rounds, lambda: trainer.ask("publish", {"checksum": False})[0])
            make([trainer], LARGE)
            [cpu] = medians(rounds, lambda: trainer.ask("publish", {})[1])
        rate = LARGE[0] * LARGE[1] / cpu / 1e9
        print(
            f"  {framework}: {MANY[0]} tensors in {seconds:.2f} s; hashing {rate:.2f} GB/s a core"
        )


def fetching_on(path: str, rounds: int) -> None:
    with namespace("127.0.0.1", "lo") as host, ends([host, host], path) as both:
        join_group(both, host)
        for count, size in (LARGE, MANY):
            make(both, (count, size))
            seconds = medians(
                rounds,
                lambda: by_read(both),
                lambda: by_registered(both),
                lambda: by_towline(both, checksum=False),
                lambda: by_towline(both, checksum=True),
                lambda: by_gloo(both),
            )
            rates = "".join(f"{count * size / it / 1e9:12.2f}" for it in seconds)
            print(f"  {path:6}{count:6} x {size // KIB:4} KiB{rates}")


def fetching(rounds: int) -> None:
    ways = "raw READ", "registered", "unchecked", "checksums", "Gloo"
    titles = "".join(f"{title:>12}" for title in ways)
    print(f"\n{'Fetching, in GB/s':25}{titles}")
    for path in ("tcp", "clear", "local"):
        fetching_on(path, rounds)


def economy(_: int) -> None:
    with namespace("127.0.0.1", "lo") as host, ends([host, host], "tcp") as both:
        (trainer, replica), source = both, both[0].ask("address")
        make(both, LARGE)
        trainer.ask("publish", {"deltas": True})
        growth = replica.ask("peak_growth", source)
        replica.ask("fetch", source)
        trainer.ask("change", 0.02)
        publish = trainer.ask("publish", {"deltas": True})[0]
        fetch, moved = replica.ask("fetch", source)
        if trainer.ask("checksum") != replica.ask("checksum"):
            raise RuntimeError("the ends hold different bytes")
    print(f"\nStaging 2 GiB of transposed tensors adds {growth / MIB:.0f} MiB")
    share = moved / (LARGE[0] * LARGE[1])
    print(f"With 2% changed, {share:.1%} moves: publish {publish:.2f} s, fetch {fetch:.2f} s")


def spread_to(readers: int, rounds: int) -> list[float]:
    with switched(readers + 1, UPLINK) as hosts, ends(hosts, "tcp") as everyone:
        make(everyone, SPREAD)
        join_group(everyone, hosts[0])
        return medians(rounds, lambda: by_towline(everyone, True, True), lambda: by_gloo(everyone))


def broadcast(rounds: int) -> None:
    print(f"\nSeconds until the last reader has 128 MiB, with every uplink at {UPLINK}/s")
    for readers in (1, 6, 16):
        ours, gloo = spread_to(readers, rounds)
        print(f"  {readers:2} readers: Towline {ours:.2f}, Gloo {gloo:.2f}")


PARTS = {
    "publishing": publishing,
    "fetching": fetching,
    "economy": economy,
    "broadcast": broadcast,
    "folders": folders.run,
}


def main() -> None:
    parser = argparse.ArgumentParser("benches/peers/run weights", description=__doc__)
    parser.add_argument("--parts", type=some_of(PARTS), default=list(PARTS), help=",".join(PARTS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be above 0")
    meter = steal.Meter()
    for part in options.parts:
        PARTS[part](options.rounds)
    meter.show()


if __name__ == "__main__":
    main()
