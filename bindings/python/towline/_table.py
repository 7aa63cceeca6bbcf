from typing import Self

from . import _native
from ._buffers import Numbers, numbers
from ._memory import Region
from ._native import Descriptor


class BlockTable:
    """Numbered blocks, listed once for `Connection.write_indexed` and `read_indexed` to name.

    One table lists blocks of regions, and another blocks of a peer's descriptors.
    """

    def __init__(self) -> None:
        self._native = _native.BlockTable()
        self._gpus: set[int] = set()

    def add(self, owner: Region | Descriptor, offsets: Numbers, lengths: Numbers) -> Self:
        """Appends blocks, given as for `Batch.add`: all of them, or after an error none."""
        blocks = numbers(offsets), numbers(lengths)
        if isinstance(owner, Descriptor):
            self._native.add_remote(owner, *blocks)
        elif isinstance(owner, Region):
            self._native.add_local(owner._native, *blocks)
            self._gpus.update(owner._gpus)
        else:
            raise TypeError(f"expected a Region or a Descriptor, not {type(owner).__name__}")
        return self

    def __len__(self) -> int:
        return len(self._native)

    def __repr__(self) -> str:
        return f"<towline.BlockTable of {len(self)} blocks>"
