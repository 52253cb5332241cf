"""Sharded tensors in the user's own collectives.

If all ranks pass the same sharded tensors, they gather those together inside the operator. Otherwise a rank that has
none would enter the collective at once, and could not serve the others' gathers. So those gathers come first.
"""

import zlib
from typing import Any

from torch import Tensor

from ..compat.torch_private import tree_leaves, tree_map_only
from ..errors import Unsupported
from .local_shards import full_tensor, is_sharded, make_rank_local
from .sharded import ShardedTensor


class ShardedOperands:
    """The arguments of a process group's method. The first holds all the tensors that the collective may write."""

    def __init__(self, args: tuple[Any, ...]) -> None:
        self._args = args
        self._storages = [leaf._storage for leaf in tree_leaves(args) if is_sharded(leaf)]

    def checksum(self) -> int:
        return zlib.crc32(repr([each.number or each.label for each in self._storages]).encode())

    def gathered(self) -> tuple[Any, ...]:
        """The arguments, with nothing left for the operator to gather."""
        if not self._storages:
            return self._args
        outputs, *inputs = self._args
        for tensor in filter(is_sharded, tree_leaves(outputs)):
            if tensor._storage.weight_of and tensor._storage.is_bound:
                raise Unsupported(
                    f"A collective may write {tensor._storage.label} on this rank, but not on all ranks. Give it "
                    "p.detach().cpu().to(p.device), and copy the result to the weight on every rank."
                )
            make_rank_local(tensor)
        return outputs, *tree_map_only(ShardedTensor, _whole, inputs)


def _whole(tensor: Tensor) -> Tensor:
    return full_tensor(tensor) if is_sharded(tensor) else tensor
