"""The inside of a `hosts.Process`: it calls the methods that it is asked to."""

import os
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path


def resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) << 10


def serve(make: Callable[..., object]) -> None:
    os.dup2(2, 1)
    pipe, end = Connection(int(sys.argv[1])), make(*sys.argv[2:])
    while True:
        try:
            request, arguments = pipe.recv()
        except EOFError:
            return
        method: Callable[..., object] = getattr(end, request)
        try:
            pipe.send(method(*arguments))
        except Exception as error:
            pipe.send(RuntimeError(repr(error)))
