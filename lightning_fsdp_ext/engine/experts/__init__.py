"""Expert parallelism: the tokens travel to the ranks that hold their experts, and the experts' weights stay in place.

Each weight of an experts module is a unit of its own, whose shards are cut between experts. So checkpoints, clipping
and optimizers see sharded tensors like any other. Only the module's forward is replaced.

    search      which modules are experts, and their units
    recipe      what one call computes, as a function of tensors
    trial       whether a module gives the same result on a part of its experts
    routes      which token goes to which rank, and the all-to-alls
    exchange    one call on this rank's experts, forward and backward
    call        whether the ranks exchange or gather, and the call's one autograd node
    forward     the replacement for the module's forward
"""

from .forward import ParallelForward, Traffic, restore_forward, traffic_of
from .search import find, set_apart

__all__ = ["ParallelForward", "Traffic", "find", "restore_forward", "set_apart", "traffic_of"]
