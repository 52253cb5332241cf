"""Small models with awkward sizes, and DDP as their oracle."""

import logging
import os
from functools import partial

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from lightning_utilities.core import rank_zero
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_fsdp_ext import FSDPExtStrategy, MixedPrecisionPolicy

WIDTH = 13
SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01)
ADAMW = partial(torch.optim.AdamW, lr=0.02, eps=1e-3)


class Block(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width + 3)
        self.down = nn.Linear(2 * width + 3, width)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self, block=Block, depth=3):
        super().__init__()
        self.stem = nn.Linear(5, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.head = nn.Linear(WIDTH, 3)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Task(L.LightningModule):
    def __init__(self, net=Net, optimizer=SGD):
        super().__init__()
        self.net = net()
        self.make_optimizer = optimizer

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        x, y = batch
        return F.mse_loss(self(x).to(y.dtype), y)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val", self.loss(batch), sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.log("test", self.loss(batch), sync_dist=True)

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self(batch[0])

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def with_compiled_blocks(block):
    """A task of two such blocks, each of which must be one graph."""
    torch.compiler.reset()
    task = Task(partial(Net, block, 2))
    for each in task.net.blocks:
        each.compile(backend="eager", fullgraph=True)
    return task


class Rounded(Task):
    """The oracle for `cast_all`: an unsharded model that computes with copies of its masters in the compute dtype."""

    def forward(self, x):
        dtype, low = torch.get_autocast_dtype(x.device.type), {}
        for prefix, module in self.net.named_modules():
            for name, param in module.named_parameters(prefix, recurse=False):
                if param.is_floating_point() and param.numel() > 1 and not isinstance(module, nn.BatchNorm1d):
                    low[name] = param.to(dtype).float() if getattr(module, "takes_fp32", False) else param.to(dtype)
        return torch.func.functional_call(self.net, low, x, tie_weights=False)


class Language(nn.Module):
    """An embedding that is also the head. Its size needs no padding on 2 or 3 ranks."""

    def __init__(self, block=Block):
        super().__init__()
        self.table = nn.Embedding(384, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(3))
        self.head = nn.Linear(WIDTH, 384, bias=False)
        self.head.weight = self.table.weight
        nn.init.normal_(self.table.weight, std=0.3)

    def forward(self, x):
        x = self.table((x.abs() * 20).long()).mean(1)
        for block in self.blocks:
            x = block(x)
        return self.head(x).view(len(x), 3, -1).mean(-1) * 8


def device():
    """Where this rank computes: on its GPU in a test over NCCL, and otherwise on the CPU."""
    if dist.is_initialized() and dist.get_backend() == "nccl":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def loader(batches=4, samples=None, batch_size=4):
    """The Trainer's sampler gives each rank different samples."""
    generator = torch.Generator().manual_seed(7)
    count = samples or batches * batch_size * dist.get_world_size()
    data = TensorDataset(torch.randn(count, 5, generator=generator), torch.randn(count, 3, generator=generator))
    return DataLoader(data, batch_size=batch_size)


def ours(**options):
    return FSDPExtStrategy(**{"auto_wrap_policy": {Block}, **options})


def casting_all(**options):
    return ours(mixed_precision=MixedPrecisionPolicy(cast_all=True), **options)


def ddp(unused=False):
    return DDPStrategy(find_unused_parameters=unused)


def fp16_mixed(scale):
    """The default scale overflows at first, and gradients with NaN compare as unequal."""
    kind = device().type
    return MixedPrecision("16-mixed", kind, torch.amp.GradScaler(kind, scale))


def placement():
    """The arguments that put a Trainer or a Fabric on the ranks of the running test."""
    nodes = int(os.environ.get("TEST_NODES", 1))
    return {"accelerator": device().type, "devices": dist.get_world_size() // nodes, "num_nodes": nodes}


def trainer(strategy, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    defaults = {**quiet, "enable_model_summary": False, "max_epochs": 1, "num_sanity_val_steps": 0}
    return L.Trainer(strategy=strategy, **{**placement(), **defaults, **options})


def build(make=Task):
    """Each rank starts from other weights, so that only a broadcast makes them agree."""
    torch.manual_seed(100 + dist.get_rank())
    return make()


def plain(tensor):
    return None if tensor is None else tensor.detach().cpu().clone()


def is_sharded(tensor):
    """Whether a rank holds only its local shard of the tensor. Its `repr` says so, and that sends nothing.

    Any other tensor's `repr` reads its values. So a plain one is not asked, and a slice of a sharded one is gathered.
    """
    if type(tensor) in (torch.Tensor, nn.Parameter):
        return False
    return "local_shard=" in repr(tensor)


def weights(module):
    return {name: plain(value) for name, value in module.state_dict().items()}


def gradients(module):
    return {name: plain(param.grad) for name, param in module.named_parameters()}


class Recorder(L.Callback):
    def __init__(self):
        self.gradients = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.gradients.append(gradients(module))


def fit(make, strategy, data=loader, val=None, callbacks=list, ckpt_path=None, plugins=list, **options):
    """Train, and return all that must equal DDP's."""
    module, recorder = build(make), Recorder()
    fitter = trainer(strategy, callbacks=[recorder, *callbacks()], plugins=plugins(), **options)
    fitter.fit(module, data(), val and val(), ckpt_path=ckpt_path)
    seen = getattr(module, "seen", [])
    result = {"weights": weights(module), "gradients": recorder.gradients, "seen": seen}
    return {**result, "metrics": {name: value.cpu() for name, value in fitter.callback_metrics.items()}}


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_like_ddp(make=Task, strategy=ours, unused=False, tolerance=1e-5, **options):
    expected = fit(make, ddp(unused), **options)
    actual = fit(make, strategy(), **options)
    assert_close(actual, expected, tolerance)
    assert expected["gradients"], "no optimizer step was taken"
    return actual


def batch(step=0, size=4):
    generator = torch.Generator().manual_seed(1000 * step + dist.get_rank())
    return torch.randn(size, 5, generator=generator).to(device())


def average_by_hand(module):
    params = list(module.parameters())
    grads = [torch.zeros_like(param) if param.grad is None else param.grad for param in params]
    has_gradient = torch.tensor([param.grad is not None for param in params], device=device())
    flat = torch.cat([has_gradient, *(grad.flatten() for grad in grads)])
    dist.all_reduce(flat)
    present, *means = (flat / dist.get_world_size()).split([len(params), *(grad.numel() for grad in grads)])
    for param, anywhere, mean in zip(params, present, means, strict=True):
        param.grad = mean.view_as(param).to(param.dtype, copy=True) if anywhere else None


def logged(action):
    """What the strategy says on rank zero while `action` runs."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = rank_zero.log  # that of whichever copy of Lightning this process imported last
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logger, "handlers", [handler])
        patch.setattr(logger, "isEnabledFor", lambda level: True)
        action()
    return [message for message in messages if message.startswith("fsdp_ext")]


def trained(make, strategy, batches=4, **options):
    module = build(make)
    trainer(strategy, **options).fit(module, loader(batches))
    return weights(module)
