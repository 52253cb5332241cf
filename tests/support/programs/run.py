"""Runs a program under DDP and under the strategy, on one rank of a group."""

import warnings
from contextlib import ExitStack, nullcontext
from functools import partial

import lightning as L
import torch
import torch.distributed as dist
from lightning.fabric.plugins import MixedPrecision
from lightning.fabric.strategies import DDPStrategy as FabricDDPStrategy
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lightning_fsdp_ext import FSDPExtStrategy
from lightning_fsdp_ext.fabric import FSDPExtStrategy as FabricStrategy
from tests.support import parity
from tests.support.general import general_path
from tests.support.programs.data import leaves_parameters_unused
from tests.support.programs.hooks import BETWEEN, Actor
from tests.support.programs.modules import Block, Network

# By precision: for the first batch, and for later ones. A sum in another order can change the last bit of an fp32
# weight, and with that the rounding of its low copy.
TOLERANCES = {"64-true": (1e-9, 1e-9), "bf16-mixed": (1e-5, 2**-6), "16-mixed": (1e-5, 2**-9)}
SCALE = 8.0  # of 16-mixed. The default overflows at first
CLIPS = {"": None, "norm": 0.3, "value": 0.05}


class InvalidProgram(Exception):
    """The generator's fault, and not the strategy's."""


class Own(torch.optim.Optimizer):
    """Not elementwise: it takes norms and means of rows."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=lambda: None):
        with torch.enable_grad():
            closure()
        for p in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            if not self.state[p]:
                self.state[p]["momentum"] = torch.zeros_like(p)
            momentum = self.state[p]["momentum"].mul_(0.8).add_(p.grad - 0.5 * p.grad.mean(-1, keepdim=True))
            p.sub_(momentum * ((1 + p.norm()) / (1 + momentum.norm())), alpha=self.defaults["lr"])


OPTIMIZERS = {"sgd": parity.SGD, "sgd_foreach": partial(parity.SGD, foreach=True), "adamw": parity.ADAMW, "own": Own}


class Task(L.LightningModule):
    def __init__(self, program):
        super().__init__()
        self.program, self.network, self.seen = program, Network(program), {}
        self.body, self.head = self.network.body, self.network.head
        self.actors = [Actor(hook, self) for hook in program.hooks]

    def see(self, what, values):
        """In order, so that the first difference is the earliest."""
        for name, value in values.items() if isinstance(values, dict) else enumerate(values):
            self.seen[f"{what}[{name}] at batch {self.network.batch} (#{len(self.seen)})"] = parity.plain(value)

    def act(self, at):
        for actor in self.actors:
            actor.act(at)

    def loss(self, batch):
        x, y = batch
        return F.mse_loss(self.head(self.body(x)).to(y.dtype), y) + self.network.penalty(x)

    def training_step(self, batch, batch_idx):
        with ExitStack() as stack:
            for actor in self.actors:
                stack.enter_context(actor.around_forward())
            loss = self.loss(batch)
        self.see("loss", [loss])
        return loss

    def validation_step(self, batch, batch_idx):
        self.see("validation loss", [self.loss(batch)])

    def on_train_start(self):
        if self.network.batch == 0:
            kernels = [p for p in self.network.params if p.dim() == 4]
            self.see("layout", [torch.tensor(p.is_contiguous(memory_format=torch.channels_last)) for p in kernels])

    def on_train_batch_start(self, *_):
        self.act("batch_start")

    def on_train_batch_end(self, *_):
        self.act("batch_end")
        self.network.batch += 1

    def on_train_epoch_end(self):
        self.act("epoch_end")

    def on_train_end(self):
        for actor in self.actors:
            actor.finish()

    def configure_optimizers(self):
        self.optimizer = OPTIMIZERS[self.program.optimizer](self.parameters())
        return self.optimizer


class BeforeStep(L.Callback):
    """Apart from the module, since step_in_backward refuses whatever has this hook."""

    def on_before_optimizer_step(self, trainer, task, optimizer):
        if task.program.watch:
            task.see("gradient", dict(sorted((name, p.grad) for name, p in task.named_parameters())))
        task.act("before_step")


def ddp(task):
    kind = FabricDDPStrategy if task.program.fabric else DDPStrategy
    return kind(find_unused_parameters=leaves_parameters_unused(task.program))


def ours(task):
    program, network, size = task.program, task.network, dist.get_world_size()
    policies = {
        "auto": "auto",
        "blocks": {Block},
        "nodes": [module for _, module in network.made],
        "marked": network.marked("unit"),
        "linears": {nn.Linear},
        "size": partial(size_based_auto_wrap_policy, min_num_params=program.width * program.hidden),
    }
    same = (
        "sharding_strategy forward_prefetch backward_prefetch accumulation gather_budget cpu_offload step_in_backward"
    )
    return (FabricStrategy if program.fabric else FSDPExtStrategy)(
        auto_wrap_policy=policies[program.wrap] or "auto",
        activation_checkpointing_policy="auto" if program.recompute_auto else network.marked("recomputed") or None,
        ignored_modules=network.marked("ignored") or None,
        device_mesh=(2, size // 2) if "HYBRID" in program.sharding_strategy and size % 2 == 0 else None,
        **{key: getattr(program, key) for key in same.split()},
    )


def batches(task, count, seed):
    program, generator = task.program, torch.Generator().manual_seed(seed + dist.get_rank())
    draw = partial(torch.randn, dtype=task.network.dtype, generator=generator)
    return DataLoader([(draw(2, 3, program.width), draw(2, 3, program.hidden)) for _ in range(count)], batch_size=None)


def fit(task, strategy, seed):
    program = task.program
    count = program.steps * program.accumulate - (program.accumulate > 2)  # windows of three end with a short one
    run = _fit_with_fabric if program.fabric else _fit_with_trainer
    run(task, strategy(task), batches(task, count, seed), batches(task, 1, seed + 100))
    if strategy is ddp:
        _check_replicas(task)


def _fit_with_trainer(task, strategy, training, validation):
    program = task.program
    is_scaled = program.precision == "16-mixed"
    trainer = parity.trainer(
        strategy,
        **({"plugins": parity.fp16_mixed(SCALE)} if is_scaled else {"precision": program.precision}),
        use_distributed_sampler=False,
        max_epochs=program.epochs,
        accumulate_grad_batches=program.accumulate,
        gradient_clip_val=CLIPS[program.clip],
        gradient_clip_algorithm=program.clip or None,
        limit_val_batches=int(program.validate),
        callbacks=[] if program.step_in_backward else [BeforeStep()],
    )
    trainer.fit(task, training, validation)


def _fit_with_fabric(task, strategy, training, validation):
    program, kind = task.program, parity.device().type
    if program.precision == "16-mixed":
        precision = {"plugins": MixedPrecision("16-mixed", kind, torch.amp.GradScaler(kind, SCALE))}
    else:
        precision = {"precision": program.precision}
    fabric = L.Fabric(strategy=strategy, **parity.placement(), **precision)
    fabric.launch()
    model = fabric.setup(task)
    optimizer = fabric.setup_optimizers(task.configure_optimizers())
    for _ in range(program.epochs):
        for index, batch in enumerate(training, 1):
            task.on_train_batch_start()
            ends_window = index % program.accumulate == 0 or index == len(training)
            with fabric.no_backward_sync(model, enabled=not ends_window):
                fabric.backward(model.training_step(fabric.to_device(batch), index))
            if ends_window:
                BeforeStep().on_before_optimizer_step(None, task, optimizer)
                if program.clip and any(param.grad is not None for param in task.parameters()):
                    limit = {"max_norm" if program.clip == "norm" else "clip_val": CLIPS[program.clip]}
                    fabric.clip_gradients(model, optimizer, **limit)
                optimizer.step()
                optimizer.zero_grad()
            task.on_train_batch_end()
        for batch in validation if program.validate else ():
            with torch.no_grad():
                model.validation_step(fabric.to_device(batch), 0)
        task.on_train_epoch_end()
    task.on_train_end()


def _check_replicas(task):
    own = torch.cat([p.detach().flatten() for p in task.network.params]).to(parity.device())
    first = own.clone()
    dist.broadcast(first, 0)
    assert own.isfinite().all(), "the weights are not finite"
    assert torch.equal(own, first), "DDP's replicas differ"


def observe(program, strategy):
    with warnings.catch_warnings(record=True) as caught:
        task = parity.build(partial(Task, program))
        fit(task, strategy, seed=0)
        if program.between:
            if not program.between_alone or dist.get_rank() == 0:
                BETWEEN[program.between](task)
            fit(task, strategy, seed=1000)
        task.see("weight", dict(sorted(task.state_dict().items())))
    return task.seen, {str(warning.message) for warning in caught}


def difference(program, strategy=ours):
    """The first thing that this rank sees otherwise than under DDP, or None."""
    try:
        expected, expected_warnings = observe(program, ddp)
    except Exception as error:
        raise InvalidProgram(f"It fails under DDP: {error}") from error
    for paths in (nullcontext, general_path) if program.general else (nullcontext,):
        with paths():
            actual, actual_warnings = observe(program, strategy)
        first, later = TOLERANCES[program.precision]
        # Fabric's autocast caches each cast, so there DDP sums the gradients of a weight's uses in the low dtype.
        if found := _first_difference(actual, expected, (later if program.fabric else first, later)):
            return f"{found}, with the fast paths off" if paths is general_path else found
        for message in sorted(actual_warnings - expected_warnings):
            return f"Warning: {message}"
    return None


def _first_difference(actual, expected, tolerances):
    for (name, value), (expected_name, expected_value) in zip(actual.items(), expected.items(), strict=False):
        if name != expected_name:
            return f"Mismatch: {name} in place of {expected_name}"
        try:
            parity.assert_close(value, expected_value, tolerances[0] if " at batch 0 " in name else tolerances[1])
        except (AssertionError, TypeError) as error:
            return f"Mismatch: {name}: {' '.join(str(error).split())}"
    if len(actual) != len(expected):
        return f"Mismatch: {len(actual)} values in place of {len(expected)}"
    return None
