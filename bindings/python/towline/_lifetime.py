"""Engines end before the interpreter frees the memory that they use, and do not cross a fork."""

import atexit
import os
import weakref
from typing import Any

from . import _native

open_engines: weakref.WeakSet[_native.Engine | _native.Mooncake] = weakref.WeakSet()

listening_engines: set[object] = set()
"""Peers use these without any help from the program, which need not keep them."""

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


os.register_at_fork(after_in_child=_after_fork)
