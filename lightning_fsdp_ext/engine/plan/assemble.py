"""Carries out a plan: moves a module's parameters into flat buffers, and makes their units and buckets.

Parameters move one at a time, and each whole one is freed as it moves. So sharding needs memory for this rank's shards
and one parameter, beyond what the unsharded model still holds.
"""

import itertools
from collections import defaultdict

import torch
from torch import Tensor, nn

from ..comm.mesh import Mesh
from ..compat.libraries import is_cast_use
from ..compat.torch_private import NormBase, own_parameters, shared_buffers
from ..core.bucket import Bucket, ReplicatedBucket
from ..core.flat import Flat
from ..core.offload import ShardMemory
from ..core.param import Dtypes, Param
from ..core.runtime import Runtime
from ..core.unit import Unit
from ..settings import Settings
from ..state import Lifecycle
from ..tensor.contents import become, unshard_parameter
from ..tensor.owner import ShardedBytes
from . import policy, quantised
from .survey import Survey

_BUCKET_BYTES = 25 * 2**20  # Replicated gradients are averaged in buckets of about this size, as in DDP.
_MOST_PEERS = 64  # An all-to-all connects each rank to every other, and NCCL allocates memory for each connection.


class Assembly:
    def __init__(self, found: Survey, common: set[Tensor], mesh: Mesh, settings: Settings) -> None:
        """All ranks have the same values in the `common` parameters already."""
        self._names = found.names
        self._cast = found.cast
        self._quantised_parts = {part for _, parts in found.quantised.values() for part in parts}
        self._quantised_layers = {tensor: layer for tensor, (layer, _) in found.quantised.items()}
        self._common = common
        self._mesh = mesh
        self._settings = settings
        self._memory = ShardMemory(mesh, settings.offload)
        self._lifecycle = Lifecycle()
        self._frozen_bytes = ShardedBytes()
        self._trainable_bytes = ShardedBytes()
        self._units: list[Unit] = []
        self._buckets: list[Bucket] = []
        self._params: dict[Tensor, Param] = {}  # the sharded ones
        self._heads: set[tuple[nn.Module, str]] = set()  # the uses of a weight that read its second flat buffer

    def runtime(self) -> Runtime:
        return Runtime(self._units, self._buckets, self._mesh, self._settings, self._lifecycle)

    def weights_of(self, module: nn.Module) -> dict[str, tuple[Param, Flat]]:
        """The module's own sharded parameters, each with the flat buffer from which the module reads it.

        Quantised ones are left out. Their kernels are operators, which read the sharded tensors from the unit. So
        are those that are gathered on demand.
        """
        weights = {}
        for name, tensor in own_parameters(module).items():
            if tensor in self._params and tensor not in self._quantised_parts:
                param = self._params[tensor]
                flat = param.flats[1 if (module, name) in self._heads else 0]
                if not flat.unit.is_on_demand:
                    weights[name] = param, flat
        return weights

    def _dtypes(self, tensor: Tensor) -> Dtypes:
        """The four dtypes of a parameter. Those of one flat buffer have equal ones."""
        master, settings = tensor.dtype, self._settings
        if not tensor.is_floating_point():
            return Dtypes(master, master, master, master)
        compute = settings.compute_dtype if tensor in self._cast else None
        gradient = settings.gradient_dtype if master == torch.float32 else None
        return Dtypes(master, compute or master, settings.reduce_dtype or master, gradient or master)

    # Units.

    def add_units(self, root: nn.Module, plans: list[policy.UnitPlan]) -> None:
        never_first = _never_first(root)
        flats_of_units = [self._flats(sorted(p.params, key=never_first.__contains__), p.alignment) for p in plans]
        if self._allows_all_to_all and any(map(_may_use_all_to_all, flats_of_units)):
            self._mesh.shard_group.connect(all_to_all=True)
        flats = list(itertools.chain(*flats_of_units))
        for_weights = self._memory.with_slabs({f: f.layout.shard_size * f.dtypes.master.itemsize for f in flats})
        # Under step_in_backward only a few gradient shards exist at a time, so they get no lasting places.
        lasting = [flat for flat in flats if flat.is_trainable and not self._settings.step_in_backward]
        for_gradients = self._memory.with_slabs({f: f.layout.shard_size * f.dtypes.gradient.itemsize for f in lasting})
        for plan, own_flats in zip(plans, flats_of_units, strict=True):
            self._add_unit(plan, own_flats, for_weights, for_gradients)

    @property
    def _allows_all_to_all(self) -> bool:
        """Between nodes of several ranks, an all-to-all would send a node's gradients once for each of its ranks."""
        shards = self._mesh.shard_group.size
        node_size = self._settings.node_size or shards
        is_within_a_node = node_size % shards == 0
        return is_within_a_node or (node_size == 1 and shards <= _MOST_PEERS)

    def _flats(self, tensors: list[Tensor], alignment: int) -> list[Flat]:
        """Frozen and trainable parameters lie apart, so that a reduce carries no zeros for the frozen ones."""
        groups: dict[tuple[Dtypes, bool], dict[str, Tensor]] = defaultdict(dict)
        for tensor in tensors:
            groups[self._dtypes(tensor), tensor.requires_grad][self._names[tensor]] = tensor
        ranks = self._mesh.shard_group.size
        return [Flat(group, dtypes, ranks, self._lifecycle, alignment) for (dtypes, _), group in groups.items()]

    def _add_unit(
        self, plan: policy.UnitPlan, flats: list[Flat], for_weights: ShardMemory, for_gradients: ShardMemory
    ) -> None:
        unit = Unit(plan.name, flats, self._memory, self._allows_all_to_all)
        unit.is_on_demand = plan.is_on_demand
        unit.adopt_params()
        for flat in flats:
            flat.allocate(for_weights, for_gradients)
            for param in flat.params:
                self._add_param(param, flat)
            flat.make_gradients()
        self._units.append(unit)
        self._buckets.append(unit)

    def _add_param(self, param: Param, flat: Flat) -> None:
        tensor = param.tensor
        original_class = type(tensor)
        param.move_into(flat, self._mesh, is_common=tensor in self._common)
        param.may_differ = not self._settings.trains
        param.is_quantised = tensor in self._quantised_parts
        param.kind_bytes = self._trainable_bytes if param.was_trainable else self._frozen_bytes
        param.kind_bytes.nbytes += tensor.nbytes
        if tensor in self._quantised_layers:
            quantised.adopt(self._quantised_layers[tensor], tensor, original_class)
        self._params[tensor] = param

    def add_tied_heads(self, hooked: list[nn.Module], dtype: torch.dtype) -> None:
        """Give a head that is tied to an fp32 embedding a unit of its own, which gathers that shard in `dtype`.

        The embedding needs fp32, but autocast would cast the head's weight anyway. So the head moves half the bytes.
        """
        boundaries = set(hooked)
        units_of_previous: set[Unit] = set()
        for called in hooked:
            uses = [
                (module, name, param, flat)
                for module in policy.below(called, boundaries)
                for name, (param, flat) in self.weights_of(module).items()
            ]
            # A unit that this call or the one before it gathers anyway serves the head too.
            gathered_anyway = units_of_previous | {
                flat.unit
                for module, name, _, flat in uses
                if flat.dtypes.compute != torch.float32 or not is_cast_use(module, name)
            }
            units_of_previous = {flat.unit for _, _, _, flat in uses}
            for module, name, param, flat in uses:
                if flat.unit in gathered_anyway:
                    continue
                if len(param.flats) == 1:
                    param.flats.append(flat.gathered_in(dtype))
                    self._units.append(Unit(f"{flat.unit.name} as a head", param.flats[1:], self._memory, False))
                self._heads.add((module, name))

    # What stays whole.

    def add_replicated(self, root: nn.Module) -> None:
        """Put all that is not sharded on the device, with rank zero's values."""
        device = self._mesh.device
        if self._settings.buffer_dtype:
            _cast_buffers(root, self._settings.buffer_dtype)
        tensors = [tensor for tensor in self._names if tensor not in self._params]
        for tensor in tensors:
            unshard_parameter(tensor)
            is_inner_part = tensor in self._quantised_parts and tensor not in self._quantised_layers
            if is_inner_part and tensor.device != device:
                become(tensor, tensor.to(device))  # The root's move would replace it by another object.
        root.to(device)
        buffers = shared_buffers(root) if self._settings.broadcast_buffers else []
        self._mesh.world_group.broadcast([*tensors, *buffers])
        groups: dict[tuple[Dtypes, bool, int], dict[str, Tensor]] = defaultdict(dict)
        total_bytes = 0
        for tensor in tensors:
            total_bytes += tensor.nbytes
            if tensor.numel():
                key = self._dtypes(tensor), tensor.requires_grad, total_bytes // _BUCKET_BYTES
                groups[key][self._names[tensor]] = tensor
        for (dtypes, _, _), group in groups.items():
            self._buckets.append(ReplicatedBucket(group, dtypes, self._mesh, self._lifecycle))


def _may_use_all_to_all(flats: list[Flat]) -> bool:
    """Only gradients that travel narrower than they are summed, or that are summed in several dtypes, do."""
    trainable = [flat for flat in flats if flat.is_trainable]
    narrows = any(flat.travel_dtype != flat.dtypes.reduce for flat in trainable)
    return narrows or len({flat.dtypes.reduce for flat in trainable}) > 1


def _cast_buffers(root: nn.Module, dtype: torch.dtype) -> None:
    for module in root.modules():
        if isinstance(module, NormBase):  # Its kernels need their statistics in the dtype of their weights.
            continue
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_floating_point():
                setattr(module, name, buffer.to(dtype))


def _never_first(root: nn.Module) -> set[Tensor]:
    """The first weights of RNNs that have no biases.

    If one starts its storage, cuDNN takes that storage for its own packed buffer, and what follows the weights in it
    for biases (`try_get_weight_buf` in torch's RNN.cpp).
    """
    layers = (module for module in root.modules() if isinstance(module, nn.RNNBase) and not module.bias)
    return {tensor for layer in layers for name, tensor in own_parameters(layer).items() if name == "weight_ih_l0"}
