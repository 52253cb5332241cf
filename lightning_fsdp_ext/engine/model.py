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

from . import materialize, policy
from .aliases import Place
from .backward import Backward
from .flat import Dtypes, Flat, ReplicatedFlat
from .hooks import Checkpointed, Enter, Entry, Inert, Leave, Parameters, Runner, write_refused
from .settings import Settings
from .store import Home
from .survey import local_names, survey
from .tensor import ShardedTensor, as_plain, exchange, register_with_torch, whole
from .unit import ShardedFlat, Unit
from .world import World

_BUCKET_BYTES = 25 * 2**20  # replicated gradients are averaged in buckets of about this size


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
        register_with_torch()

        chosen = None if settings.units is None else [root.get_submodule(name) for name in settings.units]
        plan = policy.plan(root, found.sharded, chosen)
        with torch.inference_mode(False), torch.no_grad():
            self.units = [self._shard(unit, found.cast) for unit in plan.units]
            self._places = {s.param: Place(u, f, s) for u in self.units for f in u.flats for s in f.slots}
            self._homes = {home: place for place in self._places.values() for home in place.flat.homes[place.slot]}
            for home in self._homes:
                home.owner = weakref.ref(self)
            materialize.read_unsharded(root)
            self._prepare_modules(root)
            replicated = self._replicate(root)
        self.flats: list[Flat] = [*(flat for unit in self.units for flat in unit.flats), *replicated]
        with torch.inference_mode(False):
            self.backward = Backward(self.flats, self.units, world, settings)
        self._runner = Runner(world, self.backward)
        self._attach(root, plan.entries)
        world.admit(self)
        materialize.initialise(root, blank, world, device)

    @property
    def stale(self) -> bool:
        """Whether the module must be sharded again to train, as after `unshard` or a change of dtype or device."""
        return self.detached or self._runner.stale

    @contextmanager
    def step(self) -> Iterator[None]:
        """A training or evaluation step, in which the module may be used in any way."""
        depth = len(self._runner.calls)
        try:
            with self.world.compute():
                try:
                    yield
                finally:
                    self._runner.unwind(depth)
        finally:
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
        if loss.requires_grad and self.flats:
            loss.register_hook(lambda _: None if self.detached else self.backward.open())

    def settle(self) -> None:
        """Finish the reduces that an accumulation window has put off."""
        if not self.backward.is_open:
            for flat in self.flats:
                flat.settle()

    def sync_buffers(self) -> None:
        """Give every rank the buffers of rank zero."""
        root = self.root()
        if (
            self._has_buffers
            and root is not None
            and self.world.schedule.together("the broadcast of buffers", patient=True)
        ):
            self.mesh.everyone.broadcast(_buffers(root))

    def rest(self) -> None:
        """Free every gathered weight and spare buffer."""
        self.backward.residency.release_all()
        for unit in self.units:
            for flat in unit.flats:
                flat.release()
        self.mesh.shards.wait()
        self.mesh.pool.clear()

    def detach(self) -> None:
        """Take the hooks off the module. Its parameters stay sharded, and readable."""
        self.rest()
        self.detached = True
        self.backward.detach()
        while self._undo:
            self._undo.pop()()
        for home in self._homes:
            home.owner = None
        self.world.models.discard(self)
        # Shards are freed one by one as their parameters move on.
        self.units, self.flats, self._places, self._homes, self._names = [], [], {}, {}, {}
        self.backward = Backward([], [], self.world, self.settings)
        self._runner = Runner(self.world, self.backward)

    def owns_any(self, params: Iterable[Tensor]) -> bool:
        return any(param in self._names for param in params)

    # What a sharded tensor tells its owner.

    def before_read(self, home: Home) -> None:
        if home.is_gradient and not self.backward.is_open:
            self._homes[home].flat.settle()

    def before_write(self, home: Home) -> None:
        unit, flat, slot = self._homes[home]
        if home.is_gradient:
            self.mesh.shards.wait()
        elif unit.running:
            raise write_refused(slot)
        else:
            flat.release()

    def resident(self, home: Home, dtype: torch.dtype) -> Tensor | None:
        """A weight that is read outside its module's call, flattened, from its unit's buffer if that will do."""
        unit, flat, slot = self._homes[home]
        if self.stale or flat.dtypes.compute not in (dtype, flat.dtypes.master):
            return None
        self.backward.need(unit)
        assert flat.buffer is not None
        return flat.buffer.data[slot.cut.offset : slot.cut.offset + slot.cut.numel]

    def after_conversion(self, home: Home) -> None:
        self._runner.stale = True
        param = self._homes[home].slot.param
        if param.requires_grad and not home.is_gradient:
            self._undo.append(param.register_post_accumulate_grad_hook(_refuse_converted).remove)

    # Construction.

    def _dtypes(self, param: Tensor, cast: bool) -> Dtypes:
        master, settings = param.dtype, self.settings
        if not param.is_floating_point():
            return Dtypes(master, master, master, master)
        gradient = settings.gradient_dtype if master == torch.float32 else None
        compute = settings.compute_dtype if cast else None
        return Dtypes(master, compute or master, settings.reduce_dtype or master, gradient or master)

    def _shard(self, plan: policy.UnitPlan, cast: set[Tensor]) -> Unit:
        groups: dict[tuple[Dtypes, bool], dict[str, Tensor]] = defaultdict(dict)
        for param in plan.params:
            groups[self._dtypes(param, param in cast), param.requires_grad][self._names[param]] = param
        offload = self.settings.offload
        return Unit(
            plan.name, [ShardedFlat(plan.name, group, key[0], self.mesh, offload) for key, group in groups.items()]
        )

    def _prepare_modules(self, root: nn.Module) -> None:
        for module in root.modules():
            if isinstance(module, nn.RNNBase) and any(param in self._places for param in module.parameters()):
                vars(module)["flatten_parameters"] = Inert()  # cuDNN would move the weights out of their buffer
                self._on_detach(module, lambda module: vars(module).pop("flatten_parameters"))
            # Normalization kernels need their statistics in the dtype of their weights.
            if self.settings.buffer_dtype and not isinstance(module, nn.modules.batchnorm._NormBase):
                for name, buffer in list(module.named_buffers(recurse=False)):
                    if buffer.is_floating_point():
                        setattr(module, name, buffer.to(self.settings.buffer_dtype))

    def _replicate(self, root: nn.Module) -> list[ReplicatedFlat]:
        """Put all that is not sharded on the device, with rank zero's values."""
        params = [param for param in self._names if param not in self._places]
        for param in params:
            make_whole(param)
        root.to(self.mesh.device)
        buffers = _buffers(root)
        self._has_buffers = bool(buffers)
        self.mesh.everyone.broadcast([*params, *buffers])
        buckets: dict[tuple[Dtypes, bool, int], dict[str, Tensor]] = defaultdict(dict)
        for param, end in zip(params, itertools.accumulate(param.nbytes for param in params), strict=True):
            if param.numel():
                key = self._dtypes(param, False), param.requires_grad, end // _BUCKET_BYTES
                buckets[key][self._names[param]] = param
        return [ReplicatedFlat(next(iter(group)), group, key[0], self.mesh) for key, group in buckets.items()]

    def _attach(self, root: nn.Module, modules: list[nn.Module]) -> None:
        boundaries = set(modules)
        for module in root.modules():
            if any(param in self._places for param in module.parameters(recurse=False)):
                module._parameters = Parameters(module._parameters, self._runner, self._places)
                self._on_detach(module, _restore_parameters)

        def entry(module: nn.Module) -> Entry:
            covered = list(dict.fromkeys(policy.below(module, boundaries)))
            return Entry(self._runner, covered, self._places)

        for module in dict.fromkeys([root, *modules]):
            hooked = entry(module) if module in boundaries else Entry(self._runner, [], {})
            enter = module.register_forward_pre_hook(Enter(hooked, self), prepend=True)
            leave = module.register_forward_hook(Leave(hooked, self), always_call=True)
            self._undo += [enter.remove, leave.remove]
        for module in map(root.get_submodule, self.settings.checkpointed):
            vars(module)["forward"] = Checkpointed(module, entry(module))
            self._on_detach(module, _restore_forward)

    def _on_detach(self, module: nn.Module, undo: Callable[[nn.Module], object]) -> None:
        self._undo.append(partial(_if_alive, weakref.ref(module), undo))


def models_of(module: nn.Module) -> list[ShardedModel]:
    """The sharded models that `module` is, or that it shares a parameter with."""
    return [model for model in World.live_models() if model.root() is module or model.owns_any(module.parameters())]


def make_whole(param: Tensor) -> None:
    """Turn a sharded parameter into an ordinary one, gradient included."""
    if isinstance(param, ShardedTensor):
        plain = as_plain(param, whole(param))
        plain.grad = None if param.grad is None else whole(param.grad).to(param.dtype)
        exchange(param, plain)


def _buffers(root: nn.Module) -> list[Tensor]:
    local = local_names(root)
    return [buffer for name, buffer in root.named_buffers() if name not in local]


def _if_alive(reference: "weakref.ref[nn.Module]", action: Callable[[nn.Module], object]) -> None:
    if (module := reference()) is not None:
        action(module)


def _restore_parameters(module: nn.Module) -> None:
    module._parameters = dict(module._parameters.items())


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
    local = local_names(root)
    tensors = [item for item in (*root.named_parameters(), *root.named_buffers()) if item[0] not in local]
    facts = [
        f"{name}: {t.dtype}, {'lazy' if nn.parameter.is_lazy(t) else list(t.shape)}, requires_grad={t.requires_grad}"
        for name, t in tensors
    ]
    facts += [f"option {key}: {value}" for key, value in asdict(settings).items()]
    meeting = world.schedule.meet("the start of a run", zlib.crc32("\n".join(facts).encode()))
    if meeting.least != meeting.greatest:
        first, *others = world.messenger.collect(facts)
        rank, theirs = next((rank, other) for rank, other in enumerate(others, 1) if other != first)
        ours, theirs = next(pair for pair in itertools.zip_longest(first, theirs) if pair[0] != pair[1])
        raise RuntimeError(
            f"The ranks differ: rank 0 has ({ours}) where rank {rank} has ({theirs}). Build the same model, with the "
            "same options, on every rank."
        )
