"""Times `towline pull` of a folder beside rsync from its daemon, on loopback."""

import contextlib
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from hosts import Host, namespace

FOLDERS = {"4 files of 256 MiB": (4, 256 << 20), "10,000 files of 16 KiB": (10_000, 16 << 10)}
TOWLINE = ["env", "TOWLINE_TRANSPORTS=tcp", "towline"]
# Towline always syncs what it has pulled, and always compares contents.
COMMANDS = {
    "towline": [*TOWLINE, "pull", "127.0.0.1:7400", "model"],
    "rsync -a": ["rsync", "-a", "rsync://127.0.0.1/model/"],
    "rsync -ac --fsync": ["rsync", "-ac", "--fsync", "rsync://127.0.0.1/model/"],
}


@contextlib.contextmanager
def server(host: Host, command: list[str], port: int) -> Iterator[None]:
    quiet = subprocess.DEVNULL
    with subprocess.Popen(host.command(*command), stdin=quiet, stdout=quiet) as process:
        try:
            while not subprocess.check_output(host.command("ss", "-Hltn", f"sport = {port}")):
                if process.poll() is not None:
                    raise RuntimeError(f"{command} has exited")
            yield
        finally:
            process.kill()


def timed(host: Host, command: list[str]) -> float:
    os.sync()
    began = time.perf_counter()
    subprocess.run(host.command(*command), check=True, capture_output=True)
    return time.perf_counter() - began


def sample(host: Host, work: Path, name: str) -> tuple[float, float]:
    """A first copy from a server that has just started, and a second one with nothing to do."""
    source, copy = work / "model", work / "copy"
    serve = [*TOWLINE, "serve", str(source)]
    daemon = ["rsync", "--daemon", "--no-detach", f"--config={work / 'rsyncd.conf'}"]
    with server(host, *((serve, 7400) if name == "towline" else (daemon, 873))):
        first, again = (timed(host, [*COMMANDS[name], str(copy)]) for _ in range(2))
    subprocess.run(["diff", "-r", source, copy], check=True)
    shutil.rmtree(copy)
    return first, again


def run(rounds: int) -> None:
    print("\nSeconds to copy a folder, and to find that it has not changed")
    for title, (count, size) in FOLDERS.items():
        with tempfile.TemporaryDirectory() as scratch, namespace("127.0.0.1", "lo") as host:
            work = Path(scratch)
            (work / "model").mkdir()
            (work / "rsyncd.conf").write_text(f"uid = 0\n[model]\npath = {work / 'model'}\n")
            for index in range(count):
                (work / "model" / str(index)).write_bytes(os.urandom(size))
            samples = [[sample(host, work, name) for name in COMMANDS] for _ in range(rounds)]
        for name, own in zip(COMMANDS, zip(*samples, strict=True), strict=True):
            first, again = map(statistics.median, zip(*own, strict=True))
            print(f"  {title:24}{name:20}{first:7.2f}{again:7.2f}")
