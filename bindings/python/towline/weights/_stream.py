"""Fetches a model a little at a time, for loaders that take one tensor after another."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Unpack

from .. import _native
from .._engine import Engine
from ._allocation import Framework, allocate, allocator
from ._fetch import Choice, Source, describe, fetch_into, wanted_of
from ._steps import run

# About three are in memory at once: the one in use, the next, and the end of the one before.
_BUCKET_BYTES = 64 << 20


def _buckets(rows: list[_native._Row]) -> Iterator[range]:
    """Ranges of rows that fit in a bucket. A tensor that is larger has one to itself."""
    first = held = 0
    for index, (_, dtype, shape, _) in enumerate(rows):
        # A type's name begins with its bits, unless it is `bool`.
        bits = re.search(r"\d+", dtype)
        size = math.prod(shape) * max(int(bits[0]) // 8 if bits else 1, 1)
        if held and held + size > _BUCKET_BYTES:
            yield range(first, index)
            first, held = index, 0
        held += size
    yield range(first, len(rows))


def stream(
    engine: Engine,
    source: Source,
    name: str,
    *,
    framework: Framework | None = None,
    device: Any = None,
    **choice: Unpack[Choice],
) -> Iterator[tuple[str, Any]]:
    """Gives each tensor of one version with its name, without holding all of them in memory.

    It raises if the version is withdrawn before the end. `timeout` applies to each step.
    """
    asked = wanted_of(source, name, **choice)
    wanted, rows, metadata = run(describe(engine, asked))
    wanted, make = wanted._replace(timeout=asked.timeout), allocator(framework, device, metadata)

    def fetch(bucket: range) -> list[tuple[str, Any]]:
        items = list(allocate(rows[bucket.start : bucket.stop], make, bucket.start).items())
        run(fetch_into(engine, wanted, items, share=False, strict=False))
        return items

    with ThreadPoolExecutor(1, "towline-stream") as pool:
        # Each bucket is asked for before the one before it is given out.
        started = (pool.submit(fetch, bucket) for bucket in _buckets(rows))
        for ready, _ in itertools.pairwise(itertools.chain(started, [None])):
            assert ready is not None
            items = ready.result()
            items.reverse()
            while items:
                yield items.pop()
