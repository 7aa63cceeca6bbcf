"""Real NIXL agents on Towline's plugin. `serve` runs one in a process of its own."""

import os
import sys
import time
from pathlib import Path

import numpy as np
from support import SIZE, noise

from towline.nixl import plugin_folder


def start_nixl(name="TOWLINE", under=None):
    """NIXL reads the variable once, when it makes its first agent."""
    os.environ.setdefault("NIXL_LOG_LEVEL", "FATAL")
    os.environ["NIXL_PLUGIN_DIR"] = str(plugin_folder(name, under))


def until(reached):
    """NIXL has nothing to wait on."""
    give_up = time.monotonic() + 60
    while not (found := reached()):
        assert time.monotonic() < give_up
    return found


class Agent:
    """It has registered `memory`, which holds `noise(seed)`."""

    def __init__(self, name, seed, backend="TOWLINE", size=SIZE):
        from nixl_cu12._api import nixl_agent, nixl_agent_config

        self.nixl = nixl_agent(name, nixl_agent_config(backends=[backend], capture_telemetry=True))
        self.name, self.memory = name, noise(seed, size)
        self.address = self.memory.ctypes.data
        self.registered = self.register(0, size)

    def register(self, offset, length):
        return self.nixl.register_memory([(self.address + offset, length, 0, "")], "DRAM")

    def metadata(self):
        return self.nixl.get_agent_metadata()

    def meet(self, other):
        assert self.nixl.add_remote_agent(other.metadata()) == other.name.encode()

    def blocks(self, address, blocks):
        return self.nixl.get_xfer_descs([(address + at, size, 0) for at, size in blocks], "DRAM")

    def prepare(self, op, other, blocks=((0, SIZE),), message=b"", shift=0):
        here, there = self.blocks(self.address, blocks), self.blocks(other.address + shift, blocks)
        return self.nixl.initialize_xfer(op, here, there, other.name, message)

    def finish(self, handle):
        until(lambda: self.nixl.check_xfer_state(handle) == "DONE")

    def run(self, handle, message=b""):
        self.nixl.transfer(handle, message)
        self.finish(handle)

    def hear(self, count=1):
        heard = []
        while len(heard) < count:
            for sender, messages in until(self.nixl.get_new_notifs).items():
                heard += [(sender, message) for message in messages]
        return heard


class Far:
    """An agent named "far" in another process, which holds `noise(2)`."""

    name = "far"

    def __init__(self, spawn, size=SIZE, **environment):
        folder = str(Path(__file__).parent)
        self.process = spawn(
            "import nixl_agents; nixl_agents.serve()", size, PYTHONPATH=folder, **environment
        )
        address, self.blob = self.ask("metadata").split()
        self.address = int(address)

    def metadata(self):
        return bytes.fromhex(self.blob)

    def ask(self, what):
        self.process.tell(what)
        while not (line := self.process.hear()).startswith("> "):
            pass
        return line[2:]


def serve():
    agent = Agent("far", 2, size=int(sys.argv[1]))
    answers = {
        "metadata": lambda: f"{agent.address} {agent.metadata().hex()}",
        "zeros": lambda: np.count_nonzero(agent.memory == 0),
        "hear": agent.hear,
    }
    for line in sys.stdin:
        print(">", answers[line.strip()](), flush=True)
