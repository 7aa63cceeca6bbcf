"""Each engine, called as its users call it. The peers get the fastest settings found for them."""

import importlib
import os
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from workloads import MIB, Offsets, Pool

Transfer = Callable[[], object]
PEERS = ("mooncake", "nixl")
CLEAR = "towline-clear"
PLUGIN = "towline-nixl"
OURS = ("towline", "towline-indexed", CLEAR, PLUGIN)


class Engine(Protocol):
    def card(self) -> Any:
        """What the other end needs in order to reach this one."""

    def meet(self, card: Any) -> None: ...

    def prepare(self, op: str, here: Offsets, there: Offsets, size: int) -> Transfer:
        """Only the call that it gives is timed. That ends when the bytes are in place."""


class Mooncake:
    """Mooncake's class or Towline's stand-in, given lists as vLLM and SGLang give them."""

    def __init__(self, module: str, address: str, pool: Pool) -> None:
        self.engine = importlib.import_module(module).TransferEngine()
        self.address, self.base = address, pool.ctypes.data
        if self.engine.initialize(address, "P2PHANDSHAKE", "tcp", "") != 0:
            raise RuntimeError("it did not start")
        if self.engine.register_memory(self.base, pool.nbytes) != 0:
            raise RuntimeError("it did not register the pool")

    def card(self) -> Any:
        return f"{self.address}:{self.engine.get_rpc_port()}", self.base

    def meet(self, card: Any) -> None:
        self.session, self.remote_base = card

    def prepare(self, op: str, here: Offsets, there: Offsets, size: int) -> Transfer:
        call = getattr(self.engine, f"batch_transfer_sync_{op}")
        lists = (here + self.base).tolist(), (there + self.remote_base).tolist(), [size] * len(here)

        def transfer() -> None:
            if (status := call(self.session, *lists)) != 0:
                raise RuntimeError(f"status {status}")

        return transfer


class Nixl:
    """NIXL over one backend, with descriptor lists prepared beforehand as vLLM prepares them."""

    def __init__(self, role: str, pool: Pool, backend: str) -> None:
        api = importlib.import_module("nixl_cu12._api")
        # The initiator polls for itself; a second polling thread only slows it on two cores.
        config = api.nixl_agent_config(enable_prog_thread=role == "target", backends=[backend])
        self.agent, self.base = api.nixl_agent(role, config), pool.ctypes.data
        self.agent.register_memory([(self.base, pool.nbytes, 0, "")], "DRAM")

    def card(self) -> Any:
        return self.agent.get_agent_metadata(), self.base

    def meet(self, card: Any) -> None:
        self.peer, self.remote_base = self.agent.add_remote_agent(card[0]), card[1]

    def prepare(self, op: str, here: Offsets, there: Offsets, size: int) -> Transfer:
        def blocks(agent: str, addresses: Offsets) -> Any:
            listed = [(address, size, 0) for address in addresses.tolist()]
            return self.agent.prep_xfer_dlist(agent, listed, "DRAM")

        local = blocks("NIXL_INIT_AGENT", here + self.base)
        remote = blocks(self.peer, there + self.remote_base)
        indices, name = np.arange(len(here), dtype=np.int32), op.upper()

        def transfer() -> None:
            handle = self.agent.make_prepped_xfer(name, local, indices, remote, indices)
            state = self.agent.transfer(handle)
            while state == "PROC":
                state = self.agent.check_xfer_state(handle)
            handle.release()
            if state != "DONE":
                raise RuntimeError(state)

        return transfer


class Indexed:
    """Towline's own API, with block tables prepared beforehand as NIXL's lists are."""

    def __init__(self, address: str, pool: Pool) -> None:
        self.towline = importlib.import_module("towline")
        self.engine = self.towline.Engine()
        self.region = self.engine.register(pool)
        self.region.grant("read_write", name="pool")
        self.listener = self.engine.listen(address)

    def card(self) -> Any:
        return self.listener.address

    def meet(self, card: Any) -> None:
        self.peer = self.engine.connect(card)
        self.remote = self.peer.lookup("pool")

    def prepare(self, op: str, here: Offsets, there: Offsets, size: int) -> Transfer:
        local = self.towline.BlockTable().add(self.region, here, size)
        remote = self.towline.BlockTable().add(self.remote, there, size)
        indices, call = np.arange(len(here), dtype=np.int32), getattr(self.peer, f"{op}_indexed")
        return lambda: call(local, remote, indices, indices).wait()


def start(name: str, path: str, role: str, address: str, device: str, pool: Pool) -> Engine:
    """The environment overrides every setting."""
    default = os.environ.setdefault
    if name == "mooncake":
        default("MC_TCP_BIND_ADDRESS", address)
        default("MC_TCP_ENABLE_CONNECTION_POOL", "1")
        default("MC_TCP_SLICE_SIZE", str(MIB))
        default("MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER", "65535")
        default("MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER", "65535")
        default("MC_LOG_LEVEL", "ERROR")
        return Mooncake("mooncake.engine", address, pool)
    if name == "nixl":
        default("NIXL_LOG_LEVEL", "ERROR")
        default("UCX_NET_DEVICES", device)
        if path != "local":
            default("UCX_TLS", "tcp")
        default("UCX_TCP_TX_SEG_SIZE", "256k")
        default("UCX_TCP_RX_SEG_SIZE", "256k")
        return Nixl(role, pool, "UCX")
    default("TOWLINE_LOG", "error")
    if path != "local":
        default("TOWLINE_TRANSPORTS", "tcp")
    if name == CLEAR:
        default("TOWLINE_ENCRYPTION", "off")
    if name == PLUGIN:
        default("NIXL_LOG_LEVEL", "ERROR")
        default("NIXL_PLUGIN_DIR", str(importlib.import_module("towline.nixl").plugin_folder()))
        return Nixl(role, pool, "TOWLINE")
    if name == "towline-indexed":
        return Indexed(address, pool)
    return Mooncake("towline.mooncake", address, pool)
