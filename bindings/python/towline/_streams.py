"""Orders transfers behind the kernels that the caller has launched."""

import sys
from collections.abc import Collection
from typing import Any

from . import _native

CURRENT_GPU = -1
"""Stands for whichever GPU is current, which is the one that copies to and from pinned memory."""


DEVICE_TYPES = ("cuda", "npu")
"""torch's names for the GPUs that we take. ROCm's are called `cuda` too, and Ascend's `npu`."""


def started() -> tuple[str, Any] | None:
    """The kind of GPU that torch has started, and torch's module for it."""
    # `torch_npu` can make `torch.cuda` an alias of its own module, so that is asked first.
    modules = ((kind, getattr(sys.modules.get("torch"), kind, None)) for kind in DEVICE_TYPES[::-1])
    return next(((kind, it) for kind, it in modules if it and it.is_initialized()), None)


def record(engine: _native.Engine, gpus: Collection[int]) -> list[_native.GpuEvent]:
    """An event at the end of torch's current stream on each GPU, or else of the default stream."""
    if (found := started()) is None:
        return [engine.record_event(gpu, 0) for gpu in gpus if gpu != CURRENT_GPU]
    kind, module = found
    indices = {module.current_device() if gpu == CURRENT_GPU else gpu for gpu in gpus}
    streams = {gpu: getattr(module.current_stream(gpu), f"{kind}_stream") for gpu in indices}
    return [engine.record_event(gpu, stream) for gpu, stream in streams.items()]
