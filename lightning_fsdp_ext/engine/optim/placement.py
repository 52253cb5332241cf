"""Moves the part of an optimizer's state that is sharded, or should be. Lightning moves the rest, as under DDP."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..tensor.contents import Deferred
from ..tensor.pieces import cut_like, has_piece, is_cut_like, mesh_of
from ..tensor.rebind import move_to_host
from ..tensor.sharded import ShardedTensor
from ..torch_compat import tree_leaves


@torch.inference_mode(False)
def follow_parameters(optimizer: Optimizer, was_loaded: bool) -> None:
    """State that was loaded, or made on another device than its parameter's, moves there as pieces, never whole."""
    sharded = [param for param in optimizer.state if isinstance(param, ShardedTensor) and has_piece(param)]
    for param in sharded:
        values = optimizer.state[param]
        for key, value in values.items() if isinstance(values, dict) else ():
            is_ordinary = type(value) in (Tensor, ShardedTensor) or isinstance(value, Deferred)
            if not is_ordinary or value.shape != param.shape:
                continue
            if value.device != param.device or (was_loaded and not is_cut_like(value, param)):
                values[key] = cut_like(value, param)
    if sharded:
        mesh_of(sharded[0]).schedule.number_newcomers()


def move_pieces_to_host(optimizer: Optimizer) -> None:
    for value in tree_leaves(list(optimizer.state.values())):
        move_to_host(value)
