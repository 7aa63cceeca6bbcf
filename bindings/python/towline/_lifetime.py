"""Engines end before the interpreter frees the memory that they use, and do not cross a fork."""

import atexit
import gc
import os
import time
import weakref
from typing import Any

from . import _native

_FINALIZER_SECONDS = 5

open_engines: weakref.WeakSet[_native.Engine | _native.Mooncake] = weakref.WeakSet()


viewed_regions: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""The views of allocated regions that the program holds, each with its `owner`."""


def _after_fork() -> None:
    _native.after_fork()
    # A large region is a shared mapping, so the child's writes would reach the parent.
    for region in {view.owner for view in viewed_regions.values()}:
        region.unshare_after_fork()


@atexit.register
def _close_all() -> None:
    for engine in list(open_engines):
        engine.close()


@atexit.register
def _stop_collecting() -> None:
    """Keeps daemon threads out of finalizers while the interpreter ends.

    A collection can begin under any native call, and its finalizers may give up the GIL. Before
    Python 3.14, a daemon thread that wants it back too late is unwound by force, and through Rust's
    frames that is an abort. The interpreter's own last collections ignore the threshold.
    """
    gc.set_threshold(0)
    phases: list[str] = []
    gc.callbacks.append(watch := lambda phase, _: phases.append(phase))
    # Asking starts no collection while another thread is in one, whose finalizer may never return.
    due = time.monotonic() + _FINALIZER_SECONDS
    gc.collect(0)
    while "start" not in phases and time.monotonic() < due:
        time.sleep(0.001)
        gc.collect(0)
    gc.callbacks.remove(watch)


os.register_at_fork(after_in_child=_after_fork)
