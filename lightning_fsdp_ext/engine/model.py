"""One sharded module: its units, buffers and hooks. The engine's front door."""

import itertools
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial

import torch
from torch import Tensor, nn

from .build import materialize, policy
from .build.survey import is_cast_use, survey
from .comm.world import World
from .params.bucket import Bucket, ReplicatedBucket
from .params.flat import Dtypes, FlatBuffer
from .params.gradients import Gradients
from .params.memory import ShardMemory
from .params.sharded import ShardedBucket
from .params.unit import Unit
from .params.weights import Weights
from .runtime.aliases import Binding
from .runtime.backward import Backward
from .runtime.hooks import Checkpointed, Enter, Forward, HookedModule, Inert, Leave, Parameters, write_refused
from .runtime.residency import Residency
from .settings import Settings
from .state import FORWARD
from .tensor.pieces import full_tensor
from .tensor.sharded import ShardedTensor, as_plain, patch_torch, swap_contents
from .tensor.storage import Origin
from .torch_compat import PARAMETERS, NormBase, ignored_by_ddp, own_parameters

_BUCKET_BYTES = 25 * 2**20  # replicated gradients are averaged in buckets of about this size
_MODELS: "weakref.WeakKeyDictionary[ShardedModel, None]" = weakref.WeakKeyDictionary()


class ShardedModel:
    """Shards `root` in place, on all ranks together. A module that is sharded already is cut anew.

    The module's hooks keep this object alive, and nothing here refers back to a module strongly.
    """

    def __init__(self, root: nn.Module, world: World, device: torch.device, settings: Settings) -> None:
        self.root = weakref.ref(root)
        self.world = world
        self.settings = settings
        self.mesh = world.mesh(device, settings.shards or world.size)
        self.detached = False
        self._undo: list[Callable[[], object]] = []
        _check_ranks_agree(root, world, settings)
        found = survey(root, settings, device)
        blank = materialize.prepare(root, world)
        self.notices, self.warnings = found.notices, found.warnings
        self._names = found.names
        for earlier in models_of(root):
            earlier.detach()
        patch_torch()

        chosen = None if settings.units is None else [root.get_submodule(name) for name in settings.units]
        plan = policy.plan(root, found.sharded, chosen)
        self.units: list[Unit] = []
        self.buckets: list[Bucket] = []
        self._memory = ShardMemory(self.mesh, settings.offload)
        self._bindings: dict[Tensor, list[Binding]] = {}  # more than one for a weight that is also gathered low
        self._origins: dict[Origin, list[Binding]] = {}
        with torch.inference_mode(False), torch.no_grad():
            for unit in plan.units:
                self._shard(unit, found.cast)
            materialize.read_unsharded(root)
            self._prepare_modules(root)
            self.buckets += self._replicate(root)
        low = self._gather_tied_low(plan.hooked)
        with torch.inference_mode(False):
            self._start()
        self._attach(root, plan.hooked, low)
        self._lease = world.interceptor.start()
        _MODELS[self] = None
        materialize.initialise(root, blank, world, device)

    @property
    def stale(self) -> bool:
        """Whether the module must be sharded again to train, as after `unshard` or a change of dtype or device."""
        return self.detached or self._forward.stale

    @contextmanager
    def step(self) -> Iterator[None]:
        """A training or evaluation step, in which the module may be used in any way."""
        if error := self.world.interceptor.swallowed:
            self.world.interceptor.swallowed = None
            raise error
        depth, self.backward.new_step = len(self._forward.calls), True
        try:
            with self.world.phases.begin(FORWARD):
                try:
                    yield
                finally:
                    self._forward.unwind(depth)
        finally:
            self.backward.new_step = False
            self.backward.residency.end_pass()
            self.world.schedule.end_forecast()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Around the micro-batches before an accumulation window's last."""
        outer, self.backward.sync = self.backward.sync, False
        try:
            yield
        finally:
            self.backward.sync = outer

    def expect_backward(self, loss: Tensor) -> None:
        """Join the other ranks in the backward of `loss`, even if it reaches no parameter on this one."""
        if loss.requires_grad and self.buckets:
            loss.register_hook(lambda _: None if self.detached else self.backward.open())

    def finish_reduce(self) -> None:
        """Finish the reduces that an accumulation window has put off."""
        if not self.backward.is_open:
            for bucket in self.buckets:
                bucket.finish_reduce()

    def sync_buffers(self) -> None:
        """Give every rank the buffers of rank zero."""
        root = self.root()
        if (
            self._has_buffers
            and root is not None
            and self.world.schedule.try_rendezvous("the broadcast of buffers", patient=True)
        ):
            self.mesh.everyone.broadcast(_buffers(root))

    def reshard(self) -> None:
        """Free every gathered weight."""
        self.backward.residency.reshard_all()
        for unit in self.units:
            unit.reshard()
        self.mesh.wait()

    def detach(self) -> None:
        """Take the hooks off the module. Its parameters stay sharded, and readable."""
        self.reshard()
        self.detached = True
        self.backward.detach()
        while self._undo:
            self._undo.pop()()
        for origin in self._origins:
            origin.owner = None
        self.world.interceptor.leases.discard(self._lease)
        _MODELS.pop(self, None)
        # Shards are freed one by one as their parameters move on.
        self.units, self.buckets, self._bindings, self._origins, self._names = [], [], {}, {}, {}
        self._start()

    def owns_any(self, params: Iterable[Tensor]) -> bool:
        return any(param in self._names for param in params)

    # What a sharded tensor tells its owner.

    def before_read(self, origin: Origin) -> None:
        if origin.is_gradient and not self.backward.is_open:
            bucket = self._origins[origin][0].bucket
            bucket.finish_reduce()
            bucket.reducing.wait()

    def before_write(self, origin: Origin) -> None:
        if origin.is_gradient:
            self.mesh.shards.wait()
            return
        for unit, weights, slot, _ in self._origins[origin]:
            if unit.running:
                raise write_refused(slot)
            unit.reshard(weights)

    def resident(self, origin: Origin, dtype: torch.dtype) -> Tensor | None:
        """A weight that is read outside its module's call, flattened, from its unit's buffer if that will do."""
        for unit, weights, slot, _ in () if self.stale else reversed(self._origins[origin]):
            if weights.dtype in (dtype, weights.shard.dtype):
                self.backward.need(unit)
                assert weights.buffer is not None
                return weights.buffer.data[slot.cut.offset : slot.cut.offset + slot.cut.numel]
        return None

    def after_conversion(self, origin: Origin) -> None:
        self._forward.stale = True
        param = self._origins[origin][0].slot.param
        if param.requires_grad and not origin.is_gradient:
            self._undo.append(param.register_post_accumulate_grad_hook(_refuse_converted).remove)

    # Construction.

    def _dtypes(self, param: Tensor, cast: bool) -> Dtypes:
        master, settings = param.dtype, self.settings
        if not param.is_floating_point():
            return Dtypes(master, master, master, master)
        gradient = settings.gradient_dtype if master == torch.float32 else None
        compute = settings.compute_dtype if cast else None
        return Dtypes(master, compute or master, settings.reduce_dtype or master, gradient or master)

    def _start(self) -> None:
        residency = Residency(self.units, self.world.schedule, self.settings)
        self.backward = Backward(self.buckets, residency, self.world, self.settings)
        self._forward = Forward(self.world, self.backward, self.settings.cast_all)

    def _shard(self, plan: policy.UnitPlan, cast: set[Tensor]) -> None:
        groups: dict[tuple[Dtypes, bool], dict[str, Tensor]] = defaultdict(dict)
        for param in plan.params:
            groups[self._dtypes(param, param in cast), param.requires_grad][self._names[param]] = param
        memory, ranks = self._memory, self.mesh.shards.size
        flats = [FlatBuffer(group, dtypes, ranks) for (dtypes, _), group in groups.items()]
        unit = Unit(plan.name, [Weights(flat, memory) for flat in flats], memory)
        # Between nodes of several ranks, an all-to-all would send a node's gradients once for each of its ranks.
        node_size = self.settings.node_size or ranks
        all_to_all = node_size == 1 or node_size % ranks == 0
        bucket = ShardedBucket(plan.name, [Gradients(flat, memory) for flat in flats], memory, all_to_all)
        for weights, gradients in zip(unit.weights, bucket.gradients, strict=True):
            for slot in weights.flat.slots:
                self._bindings[slot.param] = bindings = [Binding(unit, weights, slot, bucket)]
                for origin in (weights.origins[slot], gradients.origins[slot]):
                    self._origins[origin], origin.owner = bindings, weakref.ref(self)
        self.units.append(unit)
        self.buckets.append(bucket)

    def _gather_tied_low(self, hooked: list[nn.Module]) -> set[tuple[nn.Module, str]]:
        """A head that is tied to an fp32 embedding gets a unit of its own in autocast's dtype. Returns those uses."""
        low, boundaries, dtype = set(), set(hooked), self.settings.compute_dtype
        before: set[Unit] = set()
        for entry in hooked if dtype else ():
            uses = [
                (m, name, bindings) for m in policy.below(entry, boundaries) for name, bindings in self._own(m).items()
            ]
            # A unit that is there anyway serves.
            at_hand = before | {
                bindings[0].unit
                for module, name, bindings in uses
                if bindings[0].weights.dtype != torch.float32 or not is_cast_use(module, name)
            }
            before = {bindings[0].unit for _, _, bindings in uses}
            for module, name, bindings in uses:
                if dtype and bindings[0].unit not in at_hand:
                    low.add((module, name))
                    if len(bindings) == 1:
                        weights = bindings[0].weights.gathered_as(dtype)
                        self.units.append(Unit(f"{bindings[0].unit.name} as a head", [weights], self._memory))
                        bindings.append(bindings[0]._replace(unit=self.units[-1], weights=weights))
        return low

    def _own(self, module: nn.Module) -> dict[str, list[Binding]]:
        return {
            name: self._bindings[p]
            for name, p in own_parameters(module).items()
            if p is not None and p in self._bindings
        }

    def _prepare_modules(self, root: nn.Module) -> None:
        for module in root.modules():
            if isinstance(module, nn.RNNBase) and any(param in self._bindings for param in module.parameters()):
                vars(module)["flatten_parameters"] = Inert()  # cuDNN would move the weights out of their buffer
                self._on_detach(module, lambda module: vars(module).pop("flatten_parameters"))
            # Normalization kernels need their statistics in the dtype of their weights.
            if self.settings.buffer_dtype and not isinstance(module, NormBase):
                for name, buffer in list(module.named_buffers(recurse=False)):
                    if buffer.is_floating_point():
                        setattr(module, name, buffer.to(self.settings.buffer_dtype))

    def _replicate(self, root: nn.Module) -> list[ReplicatedBucket]:
        """Put all that is not sharded on the device, with rank zero's values."""
        params = [param for param in self._names if param not in self._bindings]
        for param in params:
            unshard_parameter(param)
        root.to(self.mesh.device)
        buffers = _buffers(root)
        self._has_buffers = bool(buffers)
        self.mesh.everyone.broadcast([*params, *buffers])
        buckets: dict[tuple[Dtypes, bool, int], dict[str, Tensor]] = defaultdict(dict)
        for param, end in zip(params, itertools.accumulate(param.nbytes for param in params), strict=True):
            if param.numel():
                key = self._dtypes(param, False), param.requires_grad, end // _BUCKET_BYTES
                buckets[key][self._names[param]] = param
        return [ReplicatedBucket(group, key[0], self.mesh) for key, group in buckets.items()]

    def _attach(self, root: nn.Module, modules: list[nn.Module], low: set[tuple[nn.Module, str]]) -> None:
        boundaries = set(modules)
        for module in root.modules():
            if own := {name: bindings[(module, name) in low] for name, bindings in self._own(module).items()}:
                cast = {name for name in own if is_cast_use(module, name)}
                setattr(module, PARAMETERS, Parameters(own_parameters(module), self._forward, own, cast))
                self._on_detach(module, _restore_parameters)

        def entry(module: nn.Module) -> HookedModule:
            return HookedModule(self._forward, list(dict.fromkeys(policy.below(module, boundaries))))

        for module in dict.fromkeys([root, *modules]):
            called = entry(module) if module in boundaries else HookedModule(self._forward, [])
            enter = module.register_forward_pre_hook(Enter(called, self), prepend=True)
            leave = module.register_forward_hook(Leave(called, self), always_call=True)
            self._undo += [enter.remove, leave.remove]
        for module in map(root.get_submodule, self.settings.checkpointed):
            vars(module)["forward"] = Checkpointed(module, entry(module), self.mesh.device)
            self._on_detach(module, _restore_forward)

    def _on_detach(self, module: nn.Module, undo: Callable[[nn.Module], object]) -> None:
        self._undo.append(partial(_if_alive, weakref.ref(module), undo))


def live_models() -> list[ShardedModel]:
    return [model for model in _MODELS if model.world is World.latest]


def models_of(module: nn.Module) -> list[ShardedModel]:
    """The sharded models that `module` is, or that it shares a parameter with."""
    return [model for model in live_models() if model.root() is module or model.owns_any(module.parameters())]


def unshard_parameter(param: Tensor) -> None:
    """Turn a sharded parameter into an ordinary one, gradient included."""
    if isinstance(param, ShardedTensor):
        plain = as_plain(param, full_tensor(param))
        plain.grad = None if param.grad is None else full_tensor(param.grad).to(param.dtype)
        swap_contents(param, plain)


def _buffers(root: nn.Module) -> list[Tensor]:
    local = ignored_by_ddp(root)
    return [buffer for name, buffer in root.named_buffers() if name not in local]


def _if_alive(reference: "weakref.ref[nn.Module]", action: Callable[[nn.Module], object]) -> None:
    if (module := reference()) is not None:
        action(module)


def _restore_parameters(module: nn.Module) -> None:
    setattr(module, PARAMETERS, dict(own_parameters(module).items()))


def _restore_forward(module: nn.Module) -> None:
    forward = vars(module).get("forward")
    if isinstance(forward, Checkpointed):
        del vars(module)["forward"]
        if forward.replaced:
            vars(module)["forward"] = forward.replaced


def _refuse_converted(param: Tensor) -> None:
    raise RuntimeError(
        "A parameter changed its dtype or device after it was sharded, so its gradient cannot be averaged. Convert the "
        "model before the step, or call unshard(model) first."
    )


def _check_ranks_agree(root: nn.Module, world: World, settings: Settings) -> None:
    """Ranks that cut different models would exchange bytes of equal size and train on garbage."""
    local = ignored_by_ddp(root)
    tensors = [item for item in (*root.named_parameters(), *root.named_buffers()) if item[0] not in local]
    facts = [
        f"{name}: {t.dtype}, {'lazy' if nn.parameter.is_lazy(t) else list(t.shape)}, requires_grad={t.requires_grad}"
        for name, t in tensors
    ]
    facts += [f"option {key}: {value}" for key, value in asdict(settings).items()]
    spread = world.schedule.rendezvous("the start of a run", zlib.crc32("\n".join(facts).encode()))
    if spread.least != spread.greatest:
        first, *others = world.control.all_gather_object(facts)
        rank, theirs = next((rank, other) for rank, other in enumerate(others, 1) if other != first)
        ours, theirs = next(pair for pair in itertools.zip_longest(first, theirs) if pair[0] != pair[1])
        raise RuntimeError(
            f"The ranks differ: rank 0 has ({ours}) where rank {rank} has ({theirs}). Build the same model, with the "
            "same options, on every rank."
        )
