"""Network namespaces, and the processes in them. The peers listen on every interface, so
nothing runs in the machine's own namespace."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from workloads import Workload

PATHS = ("tcp", "local", "veth", "lossy")
# The delay each way in microseconds, and one packet in how many is lost.
LOSSY = "500", "1000"
TIMEOUT_S = 120
SETTLE_S = 0.05
# Reno for every engine: a pacing default such as BBR slows a single loopback stream severalfold.
RENO = "echo reno >/proc/sys/net/ipv4/tcp_congestion_control"
# UCX finds its devices in sysfs, which shows the namespace of whoever mounted it.
# Mooncake's shared memory would outlive a killed process, so it gets a folder of its own.
MOUNTS = "mount -t sysfs sysfs /sys && mount -t tmpfs -o huge=always,size=4g shm /dev/shm"
SET_UP = f"{MOUNTS} && ip link set lo up && {RENO}"


class Host(NamedTuple):
    pid: int
    address: str
    device: str

    def command(self, *words: str) -> list[str]:
        return ["nsenter", f"--target={self.pid}", "--net", "--mount", "--wd", *words]


@contextlib.contextmanager
def namespace(address: str, device: str) -> Iterator[Host]:
    """It lasts as long as a process that waits for its input to close."""
    command = ["unshare", "--net", "--mount", "sh", "-c", f"{SET_UP} && echo && exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as keeper:
        if not (keeper.stdout and keeper.stdout.readline()):
            sys.exit("cannot make a network namespace: it needs root, util-linux and iproute2")
        yield Host(keeper.pid, address, device)


def await_carrier(host: Host) -> None:
    """The kernel reports it up to a second late, and until then UCX overlooks the device."""
    command = host.command("cat", f"/sys/class/net/{host.device}/operstate")
    due = time.monotonic() + TIMEOUT_S
    while subprocess.check_output(command).strip() not in (b"up", b"unknown"):
        if time.monotonic() > due:
            sys.exit(f"the device {host.device} did not come up")


@contextlib.contextmanager
def lossy_wire(host: Host) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        program = f"{folder}/lossy_wire"
        source = Path(__file__).with_name("lossy_wire.c")
        subprocess.run(["cc", "-O2", "-o", program, source], check=True)
        command = host.command(program, "near", "far", *LOSSY)
        with subprocess.Popen(command, stdout=subprocess.PIPE) as wire:
            if not (wire.stdout and wire.stdout.readline()):
                sys.exit("the lossy wire did not start")
            try:
                yield
            finally:
                wire.kill()


@contextlib.contextmanager
def network(path: str) -> Iterator[dict[str, Host]]:
    """The host of each role."""
    if path in ("tcp", "local"):
        with namespace("127.0.0.1", "lo") as host:
            yield {"initiator": host, "target": host}
        return
    with (
        namespace("192.0.2.1", "near") as near,
        namespace("192.0.2.2", "far") as far,
        lossy_wire(near) if path == "lossy" else contextlib.nullcontext(),
    ):
        wire, mtu = {
            "veth": ("add near type veth peer name far", "1500"),
            "lossy": ("set far", "9000"),
        }[path]
        subprocess.run(near.command(*f"ip link {wire} netns {far.pid}".split()), check=True)
        for host in (near, far):
            script = "ip address add $0/24 dev $1 && ip link set $1 mtu $2 up"
            command = host.command("sh", "-c", script, host.address, host.device, mtu)
            subprocess.run(command, check=True)
        for host in (near, far):
            await_carrier(host)
        yield {"initiator": near, "target": far}


@contextlib.contextmanager
def switched(count: int, uplink: str) -> Iterator[list[Host]]:
    """Hosts on one switch. Each sends at `uplink`, such as "200mbit", and receives at any rate."""
    with contextlib.ExitStack() as stack:
        switch, hosts = stack.enter_context(namespace("", "switch")), []
        subprocess.run(switch.command("sh", "-c", "ip link add switch up type bridge"), check=True)
        for index in range(count):
            hosts.append(host := stack.enter_context(namespace(f"192.0.2.{index + 1}", "up0")))
            port = "ip link add port$0 up master switch type veth peer name up0 netns $1"
            subprocess.run(switch.command("sh", "-c", port, str(index), str(host.pid)), check=True)
            script = (
                "ip address add $0/24 dev up0 && ip link set up0 up"
                " && tc qdisc add dev up0 root tbf rate $1 burst 128k latency 20ms"
            )
            subprocess.run(host.command("sh", "-c", script, host.address, uplink), check=True)
        for host in hosts:
            await_carrier(host)
        yield hosts


class Process:
    """One `End` of a script, killed on leaving a `with` block."""

    def __init__(self, name: str, path: str, role: str, host: Host, script: str = "end.py") -> None:
        self.pipe, far = multiprocessing.Pipe()
        script = str(Path(__file__).with_name(script))
        arguments = str(far.fileno()), name, path, role, host.address, host.device
        # An idle BLAS thread spins for a while after NumPy loads.
        self.process = subprocess.Popen(
            host.command(sys.executable, script, *arguments),
            pass_fds=[far.fileno()],
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
        )
        far.close()

    def begin(self, request: str, *arguments: object) -> None:
        self.pipe.send((request, arguments))

    def answer(self) -> Any:
        if not self.pipe.poll(TIMEOUT_S):
            raise RuntimeError(f"no answer in {TIMEOUT_S} s")
        if isinstance(answer := self.pipe.recv(), Exception):
            raise answer
        return answer

    def ask(self, request: str, *arguments: object) -> Any:
        self.begin(request, *arguments)
        return self.answer()

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        self.pipe.close()


class Sample(NamedTuple):
    """For one transfer. The CPU is that of both processes."""

    seconds: float
    cpu: float


class Pair(NamedTuple):
    initiator: Process
    target: Process

    def cpu(self) -> float:
        return sum(float(end.ask("cpu")) for end in self)

    def measure(self, workload: Workload, op: str, seconds: float, threads: int = 1) -> Sample:
        """The source gets fresh bytes after the warm-up, and both ends must hold them later."""
        self.initiator.ask("prepare", workload, op)
        (self.initiator if op == "write" else self.target).ask("fill", workload, time.time_ns())
        before = self.cpu()
        count, start, end = self.initiator.ask("measure", seconds, threads)
        cpu = self.cpu() - before
        if self.initiator.ask("checksum", workload) != self.target.ask("checksum", workload):
            raise RuntimeError("the two ends hold different bytes")
        return Sample((end - start) / count, cpu / count)

    def idle_share(self, seconds: float) -> float:
        """Of one core, for both processes together, once any spin for a next transfer is over."""
        time.sleep(SETTLE_S)
        before = self.cpu()
        time.sleep(seconds)
        return (self.cpu() - before) / seconds


@contextlib.contextmanager
def pair(name: str, path: str, hosts: dict[str, Host]) -> Iterator[Pair]:
    """Keep only one engine alive at a time, as some poll while idle."""
    with (
        Process(name, path, "initiator", hosts["initiator"]) as initiator,
        Process(name, path, "target", hosts["target"]) as target,
    ):
        initiator.ask("meet", target.ask("card"))
        yield Pair(initiator, target)
