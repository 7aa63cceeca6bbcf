"""Moves bytes between the memory of two processes, on one host or over RDMA or TCP.

One side registers a buffer as a `Region` and makes a `Grant` on it. The other reads or writes it
through a `Connection`. A call that waits has a `timeout` and an `_async` twin, and a `Transfer` can
be awaited.
"""

from . import _native, weights
from ._buffers import Access, Numbers
from ._connection import Batch, Connection, Stats
from ._engine import Engine
from ._errors import (
    AccessError,
    CancelledError,
    ClosedError,
    Error,
    InvalidInputError,
    NotFoundError,
    PeerError,
    TimedOutError,
)
from ._listener import ConnectRequest, Listener
from ._memory import Grant, Region
from ._native import Descriptor
from ._notifications import Arrived, Failed, Notification, Notifications, PeerLost
from ._peer_events import PeerEvent, PeerEvents
from ._pools import Pool, PoolMap, Pools
from ._stats import EngineStats
from ._table import BlockTable
from ._transfer import Progress, Transfer

__version__: str = _native.VERSION

__all__ = [
    "Access",
    "AccessError",
    "Arrived",
    "Batch",
    "BlockTable",
    "CancelledError",
    "ClosedError",
    "ConnectRequest",
    "Connection",
    "Descriptor",
    "Engine",
    "EngineStats",
    "Error",
    "Failed",
    "Grant",
    "InvalidInputError",
    "Listener",
    "NotFoundError",
    "Notification",
    "Notifications",
    "Numbers",
    "PeerError",
    "PeerEvent",
    "PeerEvents",
    "PeerLost",
    "Pool",
    "PoolMap",
    "Pools",
    "Progress",
    "Region",
    "Stats",
    "TimedOutError",
    "Transfer",
    "weights",
]
