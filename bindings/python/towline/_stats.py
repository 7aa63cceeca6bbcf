"""The statistics of a whole engine."""

import json
from dataclasses import dataclass


@dataclass(frozen=True)
class EngineStats:
    """What an engine has done since it started, and what it holds now.

    A transfer is a write, read, send, receive or notification that was started here.
    Bytes count whichever side started the transfer.
    """

    bytes_sent: int
    bytes_received: int
    transfers: int
    """Those that have succeeded."""
    in_flight: int
    errors: dict[str, int]
    """The transfers that have failed or were cancelled, by the error's `kind`."""
    latency_p50: float
    """In seconds, as are the next three. Receives are left out."""
    latency_p99: float
    latency_max: float
    latency_sum: float
    latency_buckets: dict[float, int]
    """For each bound in seconds, how many transfers took at most that long."""
    connections: dict[str, int]
    """Those that have a peer now, by transport."""
    fallbacks: dict[str, int]
    """How many "slices", "pulls" and "regions" have gone a slower way."""
    refusals: dict[str, int]
    """The peers that were turned away, by the error's `kind`."""
    regions: int
    host_bytes: int
    """The size of the registered regions in host memory."""
    gpu_bytes: int
    grants: int


def _seconds(duration: dict[str, int]) -> float:
    return duration["secs"] + duration["nanos"] / 1e9


def stats_of(encoded: str) -> EngineStats:
    fields = json.loads(encoded)
    latency, histogram = fields.pop("latency"), fields.pop("latency_histogram")
    buckets = {_seconds(bound): count for bound, count in histogram["buckets"]}
    fields |= {f"latency_{name}": _seconds(duration) for name, duration in latency.items()}
    buckets[float("inf")] = histogram["count"]
    return EngineStats(**fields, latency_sum=_seconds(histogram["sum"]), latency_buckets=buckets)
