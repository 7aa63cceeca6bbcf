"""Real servers, with prefill and decode split, must answer exactly as a single one does."""

import contextlib
import functools
import itertools
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import RequestError, Sglang, Vllm

NAMES = ["Alder", "Birch", "Cedar", "Dune", "Elm", "Fern", "Gorse", "Heath", "Iris", "Juniper"]
FACTS = [
    f"The {thing} of town number {number} is called {name}."
    for number, (name, thing) in enumerate(
        itertools.product(NAMES, ["river", "bridge", "school", "market"])
    )
]


def prompt(first, count):
    return " ".join([*FACTS[first : first + count], FACTS[first + 1].rpartition(" ")[0]])


PROMPTS = ["The capital of France is", prompt(0, 3), prompt(5, 8), prompt(11, 16), prompt(0, 40)]
# Each step has a prompt of its own, so that an earlier one's stale cache cannot pass for it.
OF_STEP = {
    step: prompt(20 + 2 * index, 6)
    for index, step in enumerate(
        ["fake", *itertools.product(["freeze", "kill"], ["prefill", "decode"], ["during", "after"])]
    )
}
# This is longer than the plugin waits for progress, and shorter than Mooncake's class does.
FROZEN_SECONDS = 12


@functools.cache
def expected(kind):
    server = kind("none", "single", "/nonexistent")
    try:
        server.wait_until_ready()
        return {text: server.answer(text, 120) for text in [*PROMPTS, *OF_STEP.values()]}
    finally:
        server.kill()


class Cluster:
    def __init__(self, kind, interface, faults):
        self.expected, self.faults = expected(kind), faults
        self.servers = {role: kind(interface, role, faults) for role in ("prefill", "decode")}
        # With NIXL, vLLM's decode server reads. Everywhere else the prefill server writes.
        self.target = self.servers["prefill" if (kind, interface) == (Vllm, "nixl") else "decode"]

    def ask(self, text, timeout=120):
        return self.servers["decode"].answer_after(self.servers["prefill"], text, timeout)

    def check(self, text, timeout=120):
        (tokens, chances), wanted = self.ask(text, timeout), self.expected[text]
        assert tokens == wanted[0] and chances == pytest.approx(wanted[1], abs=1e-3)

    def await_flag(self, name, request):
        while not (self.faults / name).exists():
            assert not request.done(), request.result()
            time.sleep(0.02)


@pytest.fixture(
    scope="module",
    params=list(itertools.product([Vllm, Sglang], ["nixl", "mooncake"])),
    ids=lambda pair: f"{pair[0].__name__.lower()}-{pair[1]}",
)
def cluster(request, tmp_path_factory):
    cluster = Cluster(*request.param, tmp_path_factory.mktemp("faults"))
    with contextlib.ExitStack() as running:
        for server in cluster.servers.values():
            running.callback(server.kill)
        for server in cluster.servers.values():
            server.wait_until_ready()
        yield cluster


def test_a_faked_transfer_gives_wrong_tokens(cluster):
    (cluster.faults / "fake").touch()
    try:
        tokens, _ = cluster.ask(OF_STEP["fake"])
    finally:
        (cluster.faults / "fake").unlink()
    assert tokens != cluster.expected[OF_STEP["fake"]][0]


def test_answers_equal_a_single_servers(cluster):
    for text in PROMPTS:
        cluster.check(text)
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        list(pool.map(cluster.check, reversed(PROMPTS)))


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize("fault", ["freeze", "kill"])
def test_a_fault_during_a_transfer_gives_no_wrong_tokens(cluster, fault, role):
    victim, flags = cluster.servers[role], cluster.faults
    for name in "held", "begun":
        (flags / name).unlink(missing_ok=True)
    (flags / "hold").touch()
    with ThreadPoolExecutor(1) as pool:
        request = pool.submit(cluster.check, OF_STEP[fault, role, "during"], 3 * FROZEN_SECONDS)
        try:
            # The transfer cannot end while its target is frozen, so the fault is sure to meet it.
            cluster.await_flag("held", request)
            cluster.target.signal(signal.SIGSTOP)
        finally:
            (flags / "hold").unlink()
        cluster.await_flag("begun", request)
        time.sleep(0.5)
        if fault == "freeze":
            victim.signal(signal.SIGSTOP)
            time.sleep(FROZEN_SECONDS)
        else:
            victim.kill()
            victim.start()
        for server in cluster.servers.values():
            server.signal(signal.SIGCONT)
        with contextlib.suppress(RequestError):
            request.result()
    victim.wait_until_ready()
    cluster.check(OF_STEP[fault, role, "after"])
