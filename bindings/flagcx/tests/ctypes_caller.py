"""Calls libflagcx.so as FlagCX's wrapper and vLLM do, against a peer that freezes and restarts."""

import ctypes
import os
import signal
import subprocess
import sys
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p

COLLECTIVES = """
GetUniqueId CommInitRank AllReduce Reduce AllGather ReduceScatter Send Recv Broadcast GroupStart
GroupEnd CommDestroy CommRegister OneSideRegister OneSideSignalRegister OneSideStagingRegister
OneSideStagingDeregister Get Put BatchPut PutSignal Signal WaitSignal ReadCounter WaitCounter
MemAlloc MemFree CommWindowRegister CommWindowDeregister DevCommCreate DevCommDestroy DevMemCreate
DevMemDestroy DevCommGetDevicePtr DevCommFreeDevicePtr DevMemGetDevicePtr DevMemFreeDevicePtr
"""
PR_SET_PDEATHSIG = 1
SIZE = 1 << 16

library = ctypes.CDLL(sys.argv[1])
library.flagcxGetErrorString.restype = library.towlineLastError.restype = c_char_p
library.flagcxP2pRpcEngineCreate.restype = library.flagcxP2pRpcGetConn.restype = c_void_p


def start_engine():
    engine = c_void_p(library.flagcxP2pRpcEngineCreate())
    memory = ctypes.create_string_buffer(SIZE)
    place = c_uint64(ctypes.addressof(memory)), c_uint64(SIZE)
    assert library.flagcxP2pRpcRegister(engine, *place, byref(c_uint64())) == 0
    return engine, memory


def serve():
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    engine, memory = start_engine()
    assert library.flagcxP2pRpcStartServer(engine) == 0
    print(library.flagcxP2pRpcGetPort(engine), ctypes.addressof(memory), flush=True)
    for _ in sys.stdin:
        print(memory.raw.count(b"k"), flush=True)
    library.flagcxP2pRpcEngineDestroy(engine)


class Peer(subprocess.Popen):
    def __init__(self, port="auto"):
        command = [sys.executable, "-S", *sys.argv, "serve"]
        environment = {**os.environ, "TOWLINE_PORT_RANGE": str(port)}
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        self.port, self.address = map(int, self.stdout.readline().split())

    def bytes_written(self):
        self.stdin.write(b"\n")
        self.stdin.flush()
        return int(self.stdout.readline())

    def __exit__(self, *_):
        self.kill()
        self.wait()


def check_what_the_wrapper_needs():
    handle, version = c_void_p(), c_int()
    assert library.flagcxDeviceHandleInit(byref(handle)) == 0 and handle.value
    assert library.flagcxDeviceHandleFree(handle) == 0
    assert library.flagcxGetVersion(byref(version)) == 0 and version.value > 0
    for name in COLLECTIVES.split():
        code = getattr(library, f"flagcx{name}")(None, 0, None)
        assert code != 0 and b"point-to-point only" in library.flagcxGetErrorString(code)


def main():
    signal.alarm(80)
    check_what_the_wrapper_needs()
    os.environ["TOWLINE_TIMEOUT"] = "6s" if "RDMA_GUEST" in os.environ else "2s"
    engine, memory = start_engine()
    ctypes.memset(memory, ord("k"), SIZE)

    def write(peer, size):
        block = map(c_uint64, (ctypes.addressof(memory), peer.address, size))
        return library.flagcxP2pRpcBatchWriteSync(conn, 1, *map(byref, block))

    with Peer() as first:
        conn = c_void_p(library.flagcxP2pRpcGetConn(engine, f"127.0.0.1:{first.port}".encode()))
        assert write(first, SIZE) == 0 and first.bytes_written() == SIZE
        first.send_signal(signal.SIGSTOP)
        os.waitpid(first.pid, os.WUNTRACED)
        # A NIC needs no running process to take a write.
        if os.environ["TOWLINE_TRANSPORTS"] == "tcp":
            assert write(first, 1) == -1 and b"timed out" in library.towlineLastError()
    assert write(first, 1) == -1
    with Peer(first.port) as second:
        assert write(second, 100) == 0 and second.bytes_written() == 100
    library.flagcxP2pRpcEngineDestroy(engine)


serve() if sys.argv[-1] == "serve" else main()
