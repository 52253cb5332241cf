"""Moves a module's parameters into flat buffers, and makes their units and buckets."""

import itertools
from collections import defaultdict
from dataclasses import replace

import torch
from torch import Tensor, nn

from ..comm.mesh import Mesh
from ..compat.torch_private import NormBase, own_parameters
from ..core.autograd import Binding
from ..core.bucket import ReplicatedBucket
from ..core.flat import Dtypes, FlatBuffer
from ..core.offload import ShardMemory
from ..core.param import take_over
from ..core.sharded_bucket import ShardedBucket
from ..core.unit import Unit, Weights
from ..model import Parts, shared_buffers
from ..settings import Settings
from ..tensor.contents import become, unshard_parameter
from ..tensor.local_shards import counter_of
from ..tensor.owner import Bulk, Owner
from . import policy, quantised
from .survey import Survey, is_cast_use

_BUCKET_BYTES = 25 * 2**20  # replicated gradients are averaged in buckets of about this size
_PEERS = 64  # an all-to-all connects each rank to every other


class Assembly:
    def __init__(self, found: Survey, common: set[Tensor], mesh: Mesh, settings: Settings) -> None:
        self.parts = Parts(found.names)
        self._cast, self._common, self._mesh, self._settings = found.cast, common, mesh, settings
        self._packed = {part for _, parts in found.quantised.values() for part in parts}
        self._layers = {param: layer for param, (layer, _) in found.quantised.items()}
        self._bindings: dict[Tensor, Binding] = {}
        self._origins: dict[Tensor, Owner] = {}
        self._bulks = Bulk(), Bulk()  # frozen and trainable
        self._heads: dict[tuple[nn.Module, str], Binding] = {}

    def bindings_of(self, module: nn.Module) -> dict[str, Binding]:
        """For the module's own sharded parameters. Quantised ones need no aliases."""
        own = ((name, p) for name, p in own_parameters(module).items() if p in self._bindings and p not in self._packed)
        return {name: self._heads.get((module, name), self._bindings[param]) for name, param in own}

    def add_units(self, root: nn.Module, plans: list[policy.UnitPlan]) -> None:
        settings, last = self._settings, _never_first(root)
        flats = [self._flats(sorted(plan.params, key=last.__contains__)) for plan in plans]
        every = list(itertools.chain(*flats))
        narrows = any(flat.dtypes.compute != flat.dtypes.reduce for flat in every if flat.is_trainable)
        mixes = any(len({flat.dtypes.reduce for flat in unit if flat.is_trainable}) > 1 for unit in flats)
        if self._all_to_all and (narrows or mixes):  # only such gradients travel by all-to-all
            self._mesh.shard_group.connect(all_to_all=True)
        memory = ShardMemory(self._mesh, settings.offload)
        of_weights = memory.with_slabs({flat: flat.dtypes.master for flat in every})
        # Under step_in_backward only a few gradient shards exist at a time.
        lasting = [] if settings.step_in_backward else [flat for flat in every if flat.is_trainable]
        of_gradients = memory.with_slabs({flat: flat.dtypes.gradient for flat in lasting})
        for plan, own in zip(plans, flats, strict=True):
            self._add_unit(plan, own, of_weights, of_gradients)

    @property
    def _all_to_all(self) -> bool:
        """Between nodes of several ranks, an all-to-all would send a node's gradients once for each of its ranks."""
        shards = self._mesh.shard_group.size
        node_size = self._settings.node_size or shards
        return (node_size == 1 and shards <= _PEERS) or node_size % shards == 0

    def _flats(self, params: list[Tensor]) -> list[FlatBuffer]:
        groups: dict[tuple[Dtypes, bool], dict[str, Tensor]] = defaultdict(dict)
        for param in params:
            groups[self._dtypes(param, param in self._cast), param.requires_grad][self.parts.names[param]] = param
        return [FlatBuffer(group, dtypes, self._mesh.shard_group.size) for (dtypes, _), group in groups.items()]

    def _add_unit(
        self, plan: policy.UnitPlan, buffers: list[FlatBuffer], of_weights: ShardMemory, of_gradients: ShardMemory
    ) -> None:
        mesh = self._mesh
        flats: dict[FlatBuffer, Weights] = {}
        for flat in buffers:
            flats[flat] = Weights(of_weights.new_shard(flat, flat.dtypes.master).zero_(), flat.dtypes.compute)
            for slot in flat.slots:
                param, kind = slot.param, type(slot.param)
                self._origins[param] = take_over(slot, flats[flat].shard, mesh, param in self._common)
                self._origins[param].is_quantised = param in self._packed
                if param in self._layers:
                    quantised.adopt(self._layers[param], param, kind)
        unit = Unit(plan.name, list(flats.values()), mesh, self._settings.offload)
        bucket = ShardedBucket(unit, buffers, of_gradients, self._all_to_all)
        for flat, weights in flats.items():
            for slot in flat.slots:
                owner, is_low = self._origins[slot.param], weights.dtype != weights.shard.dtype
                binding = Binding(unit, weights, flat, slot, bucket, owner, counter_of(slot.param), is_low)
                self._bindings[slot.param] = binding
                owner.copies, owner.bulk = [(unit, weights)], self._bulks[slot.param.requires_grad]
                owner.bulk.nbytes += slot.param.nbytes
                owner.of_gradient = bucket.sync if slot.param.requires_grad else None
                owner.may_differ = not self._settings.trains
        self.parts.owners += [self._origins[param] for param in plan.params]
        self.parts.owners += [owner for each in bucket.gradients for owner in each.owners]
        self.parts.units.append(unit)
        self.parts.buckets.append(bucket)

    def add_tied_heads(self, hooked: list[nn.Module], dtype: torch.dtype) -> None:
        """A head that is tied to an fp32 embedding gets a unit of its own in autocast's dtype."""
        boundaries, before = set(hooked), set[Unit]()
        for called in hooked:
            uses = [(m, *item) for m in policy.below(called, boundaries) for item in self.bindings_of(m).items()]
            # A unit that is there anyway serves.
            at_hand = before | {b.unit for m, n, b in uses if b.weights.dtype != torch.float32 or not is_cast_use(m, n)}
            before = {binding.unit for _, _, binding in uses}
            for module, name, binding in uses:
                if binding.unit not in at_hand:
                    owner = self._origins[binding.slot.param]
                    if len(owner.copies) == 1:
                        low = replace(binding.weights, dtype=dtype)
                        head = Unit(f"{binding.unit.name} as a head", [low], self._mesh, self._settings.offload)
                        owner.copies = [*owner.copies, (head, low)]
                        self.parts.units.append(head)
                    head, low = owner.copies[1]
                    self._heads[module, name] = binding._replace(unit=head, weights=low, is_low=True)

    def add_replicated(self, root: nn.Module) -> None:
        """Put all that is not sharded on the device, with rank zero's values."""
        for module in root.modules() if self._settings.buffer_dtype else ():
            for name, buffer in list(module.named_buffers(recurse=False)):
                # Normalization kernels need their statistics in the dtype of their weights.
                if buffer.is_floating_point() and not isinstance(module, NormBase):
                    setattr(module, name, buffer.to(self._settings.buffer_dtype))
        params = [param for param in self.parts.names if param not in self._bindings]
        for param in params:
            unshard_parameter(param)
            if param in self._packed and param not in self._layers and param.device != self._mesh.device:
                become(param, param.to(self._mesh.device))  # the root's move would replace it by another object
        root.to(self._mesh.device)
        self._mesh.world_group.broadcast([*params, *(shared_buffers(root) if self._settings.broadcast_buffers else ())])
        groups: dict[tuple[Dtypes, bool, int], dict[str, Tensor]] = defaultdict(dict)
        for param, end in zip(params, itertools.accumulate(param.nbytes for param in params), strict=True):
            if param.numel():
                key = self._dtypes(param, False), param.requires_grad, end // _BUCKET_BYTES
                groups[key][self.parts.names[param]] = param
        self.parts.buckets += [ReplicatedBucket(group, key[0], self._mesh) for key, group in groups.items()]

    def _dtypes(self, param: Tensor, cast: bool) -> Dtypes:
        master, settings = param.dtype, self._settings
        if not param.is_floating_point():
            return Dtypes(master, master, master, master)
        gradient = settings.gradient_dtype if master == torch.float32 else None
        compute = settings.compute_dtype if cast else None
        return Dtypes(master, compute or master, settings.reduce_dtype or master, gradient or master)


def _never_first(root: nn.Module) -> set[Tensor]:
    """The first weights of RNNs that have no biases.

    If one starts its storage, cuDNN takes that storage for its own packed buffer, and what follows the weights in it
    for biases (`try_get_weight_buf` in torch's RNN.cpp).
    """
    layers = (module for module in root.modules() if isinstance(module, nn.RNNBase) and not module.bias)
    return {param for layer in layers for name, param in own_parameters(layer).items() if name == "weight_ih_l0"}
