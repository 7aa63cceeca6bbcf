"""Turns the arguments of Mooncake's `_pages` calls into lists of blocks."""

from typing import Any

from ._buffers import Numbers


def blocks_of(local_pages: Any, remote_pages: Any, fields: Any) -> tuple[Numbers, Numbers, Numbers]:
    """A row of `fields` is a local base and stride, a remote base and stride, and a length."""
    # The package does not need NumPy, but the callers of these pass its arrays.
    import numpy as np

    local, remote, fields = (np.asarray(array) for array in (local_pages, remote_pages, fields))
    if local.ndim != 1 or local.shape != remote.shape or fields.shape[1:] != (5,):
        raise ValueError("expected two lists of pages of the same length, and rows of 5 fields")
    if any(
        array.size and (array.dtype.kind not in "iu" or array.min() < 0)
        for array in (local, remote, fields)
    ):
        raise ValueError("pages and fields must be integers from 0 up")
    if not fields[:, 4].all():
        raise ValueError("each row of fields needs a length above 0")

    def addresses(pages: Any, bases: Any, strides: Any) -> Any:
        last = int(pages.max(initial=0))
        # An address that wrapped round could land in other registered memory.
        if any(
            base + last * stride >> 64
            for base, stride in zip(bases.tolist(), strides.tolist(), strict=True)
        ):
            raise ValueError("a page's address is beyond 2**64")
        return (bases[:, None] + strides[:, None] * pages.astype(np.uint64)).reshape(-1)

    columns = fields.astype(np.uint64).T
    return (
        addresses(local, *columns[0:2]),
        addresses(remote, *columns[2:4]),
        np.repeat(columns[4], len(local)),
    )
