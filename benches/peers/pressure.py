"""Towline alone, through the Mooncake class: many threads, many peers, a busy link, long lists."""

import contextlib
from statistics import median, quantiles

import hosts
from workloads import WORKLOADS, Workload

ENGINE, THREADS, PEERS = "towline", 10, 8
SHORT_LIST, LONG_LIST = Workload(100_000, 256), Workload(1_000_000, 256)
Network = dict[str, hosts.Host]


def many_threads(pair: hosts.Pair, workload: Workload, seconds: float) -> float:
    """Their bandwidth, to that of one."""
    one, many = (pair.measure(workload, "write", seconds, threads) for threads in (1, THREADS))
    return one.seconds / many.seconds


def rate(initiators: list[hosts.Process], seconds: float) -> float:
    for initiator in initiators:
        initiator.begin("measure", seconds)
    counts, starts, ends = zip(*(initiator.answer() for initiator in initiators), strict=True)
    return float(sum(counts) / (max(ends) - min(starts)))


def many_peers(path: str, network: Network, rounds: int, seconds: float) -> dict[str, float]:
    """For each workload, their bandwidth to that of one."""
    with contextlib.ExitStack() as stack:
        target, *initiators = (
            stack.enter_context(hosts.Process(ENGINE, path, role, network[role]))
            for role in ["target"] + ["initiator"] * PEERS
        )
        shares = {}
        for name in ("weights", "kv32k", "kv4k", "token"):
            for initiator in initiators:
                initiator.ask("meet", target.ask("card"))
                initiator.ask("prepare", WORKLOADS[name], "write")
            runs = [
                [rate(some, seconds) for some in (initiators[:1], initiators)]
                for _ in range(rounds)
            ]
            shares[name] = median(many / one for one, many in runs)
        return shares


def bytes_per_block(path: str, network: Network, workload: Workload) -> float:
    """In a fresh process, which has no memory to reuse."""
    with hosts.pair(ENGINE, path, network) as pair:
        pair.initiator.ask("prepare", WORKLOADS["ping"], "write")
        return float(pair.initiator.ask("peak_growth", workload) / workload.blocks)


def run(path: str, rounds: int, seconds: float) -> None:
    def listed(shares: dict[str, float]) -> str:
        return ", ".join(f"{name} {share:.0%}" for name, share in shares.items())

    print(f"{path}: Towline's WRITE under pressure")
    with hosts.network(path) as network:
        peers = many_peers(path, network, rounds, seconds)
        print(f"{PEERS} peers, to one:    {listed(peers)}", flush=True)
        with hosts.pair(ENGINE, path, network) as pair:
            threads = {
                name: median(many_threads(pair, WORKLOADS[name], seconds) for _ in range(rounds))
                for name in peers
            }
            print(f"{THREADS} threads, to one: {listed(threads)}", flush=True)

            pair.initiator.ask("prepare", WORKLOADS["weights"], "write")
            times = pair.initiator.ask("ping_beside", WORKLOADS["ping"], rounds * seconds)
            cuts = [1e3 * cut for cut in quantiles(times, n=100)]
            print(
                f"{len(times)} pings beside bulk: median {cuts[49]:.2f} ms, p99 {cuts[98]:.2f} ms"
            )

            lists = SHORT_LIST, LONG_LIST
            runs = [
                [pair.measure(each, "write", seconds).seconds for each in lists]
                for _ in range(rounds)
            ]
        for index, each in enumerate(lists):
            time = median(run[index] for run in runs) / each.blocks
            memory = bytes_per_block(path, network, each)
            print(
                f"{each.blocks:>9,} blocks:    {time * 1e9:.0f} ns and {memory:.0f} bytes a block"
            )
