"""Moves whole models: named, versioned dictionaries of torch tensors or NumPy arrays.

    with weights.publish(engine, "policy", model.state_dict(), version=7):         # trainer
        ...
    version = weights.fetch(engine, source, "policy", into=model.state_dict())     # each replica

A source is the address or the ticket of one of the publisher's listeners, or a list of them.
"""

from ._fetch import (
    Prefetched,
    Tensors,
    Version,
    fetch,
    fetch_async,
    prefetch,
    prefetch_async,
    wait_for_version,
    wait_for_version_async,
)
from ._publish import Publication, publish, publish_async
from ._shards import Shard
from ._stream import stream
from ._tensors import Registered, register

__all__ = [
    "Prefetched",
    "Publication",
    "Registered",
    "Shard",
    "Tensors",
    "Version",
    "fetch",
    "fetch_async",
    "prefetch",
    "prefetch_async",
    "publish",
    "publish_async",
    "register",
    "stream",
    "wait_for_version",
    "wait_for_version_async",
]
