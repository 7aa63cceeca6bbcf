"""Engines end before the interpreter frees the memory that they use, and do not cross a fork."""

import atexit
import os
import weakref

from . import _native

open_engines: weakref.WeakSet[_native.Engine | _native.Mooncake] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for engine in list(open_engines):
        engine.close()


os.register_at_fork(after_in_child=_native.after_fork)
