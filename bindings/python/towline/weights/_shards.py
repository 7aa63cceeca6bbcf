"""`Shard`, which says where a tensor lies in a larger one."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from .._errors import InvalidInputError


@dataclass(frozen=True, eq=False)
class Shard:
    """The slice that begins at the index `start`, of a whole tensor of shape `whole`."""

    tensor: Any
    whole: Sequence[int]
    start: Sequence[int]

    @classmethod
    def along(cls, tensor: Any, axis: int, index: int, count: int) -> Self:
        """Slice number `index`, of `count` equal ones along `axis`."""
        whole, start = list(tensor.shape), [0] * len(tensor.shape)
        if not (-len(whole) <= axis < len(whole) and 0 <= index < count):
            raise InvalidInputError(
                f"there is no slice {index} of {count} along axis {axis} of {len(whole)}"
            )
        start[axis] = whole[axis] * index
        whole[axis] *= count
        return cls(tensor, whole, start)


def of_dtensor(tensor: Any) -> Shard:
    """This rank's part of a `DTensor`, which cuts each axis as `torch.chunk` does."""
    module, mesh = sys.modules["torch.distributed.tensor"], tensor.device_mesh
    local, place = tensor.to_local(), mesh.get_coordinate()
    shape, start = list(tensor.shape), [0] * tensor.ndim
    for placement, index, count in zip(tensor.placements, place or (), mesh.shape, strict=False):
        if type(placement) is module.Shard:
            axis = placement.dim
            chunk = -(-shape[axis] // count)
            skipped = min(index * chunk, shape[axis])
            start[axis], shape[axis] = start[axis] + skipped, min(chunk, shape[axis] - skipped)
        elif type(placement) is not module.Replicate:
            raise InvalidInputError(f"its placement {placement!r} is not one slice of the values")
    if list(local.shape) != shape:
        raise InvalidInputError("this rank's part of it is not where its placements say")
    return Shard(local, tuple(tensor.shape), start)
