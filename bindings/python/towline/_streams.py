"""Orders transfers behind the kernels that the caller has launched."""

import ctypes
import sys
from collections.abc import Collection

from . import _native

CURRENT_GPU = -1
"""Stands for whichever GPU is current, which is the one that copies to and from pinned memory."""


def record(engine: _native.Engine, gpus: Collection[int]) -> list[_native.GpuEvent]:
    """An event at the end of torch's current stream on each GPU, or else of the default stream."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is None or not cuda.is_initialized():
        return [engine.record_event(gpu, 0) for gpu in gpus if gpu != CURRENT_GPU]
    indices = {cuda.current_device() if gpu == CURRENT_GPU else gpu for gpu in gpus}
    return [engine.record_event(gpu, cuda.current_stream(gpu).cuda_stream) for gpu in indices]


def synchronise(stream: int) -> None:
    """Waits for a stream of the calling thread's CUDA context."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise RuntimeError(f"cannot wait for a CUDA stream: {error}") from None
    if code := driver.cuStreamSynchronize(ctypes.c_void_p(stream)):
        raise RuntimeError(f"cannot wait for the CUDA stream: the driver gave error {code}")
