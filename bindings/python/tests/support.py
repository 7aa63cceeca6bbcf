import os
import signal
import subprocess
import sys
import textwrap

import numpy as np

SIZE = 1 << 20

# Publishes SIZE bytes as "kv", and prints its address.
SERVER = f"""
    import sys, towline
    engine = towline.Engine()
    engine.alloc({SIZE}).grant("read_write", name="kv")
    print(engine.listen("127.0.0.1").address, flush=True)
    sys.stdin.read()
"""


def noise(seed, size=SIZE):
    return np.random.default_rng(seed).integers(1, 256, size, np.uint8)


class Pair:
    """`here` holds noise(1), and `there` holds noise(2) and is published as "kv"."""

    def __init__(self, near, far):
        self.near, self.far = near, far
        self.here, self.there = noise(1), noise(2)
        self.local = near.register(self.here)
        self.grant = far.register(self.there).grant("read_write", name="kv")
        self.listener = far.listen("127.0.0.1")
        self.peer = near.connect(self.listener.address)
        self.remote = self.peer.lookup("kv")


class Process(subprocess.Popen):
    def __init__(self, source, *arguments, **environment):
        super().__init__(
            [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env={**os.environ, **environment},
        )

    def hear(self):
        line = self.stdout.readline()
        assert line, self.stderr.read()
        return line.strip()

    def tell(self, line=""):
        print(line, file=self.stdin, flush=True)

    def freeze(self):
        self.send_signal(signal.SIGSTOP)
        os.waitpid(self.pid, os.WUNTRACED)

    def thaw(self):
        self.send_signal(signal.SIGCONT)

    def succeeds(self):
        """Gives the rest of its output."""
        output, errors = self.communicate()
        assert self.returncode == 0 and not errors, f"status {self.returncode}: {errors}"
        return output.strip()

    def end(self):
        if self.poll() is None:
            self.kill()
            self.communicate()
