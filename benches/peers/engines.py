"""Each engine, called as its users call it. The peers get the fastest settings found for them."""

import ctypes
import importlib
import os
import sys
import sysconfig
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from gloo import Gloo
from workloads import MIB, POOL, Offsets, Pool, new_pool

Transfer = Callable[[], object]
MOONCAKE_SHM = "mooncake-shm"
PEERS = ("mooncake", MOONCAKE_SHM, "nixl", "gloo")
CLEAR = "towline-clear"
ALLOCATED = "towline-alloc"
PLUGIN = "towline-nixl"
OURS = ("towline", "towline-indexed", ALLOCATED, CLEAR, PLUGIN)


def runs_on(name: str, path: str) -> bool:
    """Nothing is encrypted on one host, and only there does it matter who allocated the memory."""
    return name not in ((CLEAR,) if path == "local" else (MOONCAKE_SHM, ALLOCATED))


class Engine(Protocol):
    pool: Pool

    def card(self) -> Any:
        """What the other end needs in order to reach this one."""

    def meet(self, card: Any) -> None: ...

    def prepare(self, op: str, here: Offsets, there: Offsets, size: int) -> Transfer:
        """Only the call that it gives is timed. That ends when the bytes are in place."""


class Mooncake:
    """Mooncake's class or Towline's stand-in, given lists as vLLM and SGLang give them."""

    def __init__(self, module: str, address: str, allocate: Callable[[Any], int] | None) -> None:
        self.engine, self.address = importlib.import_module(module).TransferEngine(), address
        if self.engine.initialize(address, "P2PHANDSHAKE", "tcp", "") != 0:
            raise RuntimeError("it did not start")
        self.pool = pool = pool_at(allocate(self.engine)) if allocate else new_pool()
        self.base = pool.ctypes.data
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


def pool_at(address: int) -> Pool:
    if not address:
        raise RuntimeError("it did not allocate the pool")
    pool: Pool = np.ctypeslib.as_array((ctypes.c_uint8 * POOL).from_address(address))
    pool.fill(0)
    return pool


def load_cuda_for_mooncake() -> None:
    """Its newest release needs CUDA even for host memory. NVIDIA's stub stands in for a driver."""
    ctypes.CDLL(f"{sys.prefix}/cuda/targets/x86_64-linux/lib/stubs/libcuda.so")
    ctypes.CDLL(f"{sysconfig.get_path('platlib')}/nvidia/cuda_runtime/lib/libcudart.so.12")


def mooncake_shared_memory(engine: Any) -> int:
    """Its shared-memory transport moves only this memory, which Python has no call for."""
    library = ctypes.CDLL(importlib.import_module("mooncake.engine").__file__)
    allocate = library._ZN8mooncake14TransferEngine20allocateSharedMemoryEm
    allocate.argtypes, allocate.restype = (ctypes.c_void_p, ctypes.c_size_t), ctypes.c_size_t
    return int(allocate(engine.get_engine_ptr(), POOL))


class Nixl:
    """NIXL over one backend, with descriptor lists prepared beforehand as vLLM prepares them."""

    def __init__(self, role: str, pool: Pool, backend: str) -> None:
        api = importlib.import_module("nixl_cu12._api")
        # The initiator polls for itself; a second polling thread only slows it on two cores.
        config = api.nixl_agent_config(enable_prog_thread=role == "target", backends=[backend])
        self.agent, self.pool, self.base = api.nixl_agent(role, config), pool, pool.ctypes.data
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

    def __init__(self, address: str, allocates: bool) -> None:
        self.towline = importlib.import_module("towline")
        self.engine = self.towline.Engine()
        if allocates:
            self.region = self.engine.alloc(POOL)
            self.pool: Pool = np.frombuffer(self.region.view(), np.uint8)
            self.pool.fill(0)
        else:
            self.pool = new_pool()
            self.region = self.engine.register(self.pool)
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


def start(name: str, path: str, role: str, address: str, device: str) -> Engine:
    """The environment overrides every setting."""
    default = os.environ.setdefault
    if name == "gloo":
        return Gloo(role, address, device, new_pool())
    if name in ("mooncake", MOONCAKE_SHM):
        load_cuda_for_mooncake()
        default("MC_TCP_BIND_ADDRESS", address)
        default("MC_TCP_ENABLE_CONNECTION_POOL", "1")
        default("MC_TCP_SLICE_SIZE", str(MIB))
        default("MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER", "65535")
        default("MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER", "65535")
        default("MC_LOG_LEVEL", "ERROR")
        if name == MOONCAKE_SHM:
            default("MC_FORCE_SHM", "1")
            return Mooncake("mooncake.engine", address, mooncake_shared_memory)
        return Mooncake("mooncake.engine", address, None)
    if name == "nixl":
        default("NIXL_LOG_LEVEL", "ERROR")
        default("UCX_NET_DEVICES", device)
        if path != "local":
            default("UCX_TLS", "tcp")
        default("UCX_TCP_TX_SEG_SIZE", "256k")
        default("UCX_TCP_RX_SEG_SIZE", "256k")
        return Nixl(role, new_pool(), "UCX")
    default("TOWLINE_LOG", "error")
    if path != "local":
        default("TOWLINE_TRANSPORTS", "tcp")
    if name == CLEAR:
        default("TOWLINE_ENCRYPTION", "off")
    if name == PLUGIN:
        default("NIXL_LOG_LEVEL", "ERROR")
        default("NIXL_PLUGIN_DIR", str(importlib.import_module("towline.nixl").plugin_folder()))
        return Nixl(role, new_pool(), "TOWLINE")
    if name in ("towline-indexed", ALLOCATED):
        return Indexed(address, name == ALLOCATED)
    return Mooncake("towline.mooncake", address, None)
