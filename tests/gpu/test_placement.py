"""A tensor is where DDP would have it, and the whole model is never on one GPU."""

import copy
import ctypes
import gc
from functools import partial

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import EMAWeightAveraging, LambdaCallback
from torch import nn

from tests.support import fabric as fabrics
from tests.support import gpu
from tests.support.harness import on_gpus
from tests.support.parity import (
    ADAMW,
    Block,
    Net,
    Task,
    assert_close,
    assert_like_ddp,
    batch,
    build,
    ddp,
    device,
    gradients,
    is_sharded,
    loader,
    ours,
    trainer,
    weights,
)


class Wide(nn.Sequential):
    """Large enough that its weights are nearly all of the memory."""

    def __init__(self):
        super().__init__(nn.Linear(5, 100), *(Block(100) for _ in range(12)), nn.Linear(100, 3))


WIDE_BYTES = sum(param.nbytes for param in Wide().parameters())


def allocated():
    gc.collect()
    dist.barrier()  # the ranks learn here that nobody needs what they have dropped
    return torch.cuda.memory_allocated()


def limit_memory(nbytes):
    total = torch.cuda.get_device_properties(device()).total_memory
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + nbytes) / total)


class Configured(Task):
    def __init__(self):
        super().__init__(net=nn.Identity)

    def configure_model(self):
        self.net = nn.Sequential(nn.Dropout(0.3), Net())
        self.mask = torch.ones(5, 5).tril()
        self.scale = self.net(torch.ones(2, 5)).abs().mean().item()  # a dry run

    def forward(self, x):
        return self.net(x @ self.mask) * self.scale


@on_gpus()
def test_configure_model_builds_on_the_gpu_and_draws_from_its_generator():
    assert_like_ddp(Configured)


@on_gpus()
@pytest.mark.parametrize("empty_init", [False, True])
def test_a_teacher_that_fabric_never_sets_up_is_on_the_gpu(empty_init):
    def run(fabric):
        state = build(Net).state_dict()
        with fabric.init_module(empty_init=empty_init):
            teacher = Net()
        teacher.load_state_dict(state)
        return teacher(batch()).cpu(), weights(teacher)

    fabrics.assert_like_ddp(run)


@gpu.simulated_only
@on_gpus()
def test_an_empty_model_takes_no_memory_on_the_gpu():
    fabric, before = fabrics.launched(fabrics.ours()), allocated()
    torch.cuda.reset_peak_memory_stats()
    with fabric.init_module(empty_init=True):
        module = Wide()
        module[0].weight.data.fill_(3)
    assert torch.cuda.max_memory_allocated() - before < WIDE_BYTES / 8
    values = weights(fabric.setup(module))
    assert values["0.weight"].eq(3).all()
    assert values["1.norm.weight"].eq(1).all() and 0 < values["1.up.weight"].abs().max() <= 0.1


@gpu.simulated_only
@on_gpus(ranks=3)
def test_a_model_that_does_not_fit_is_built_as_if_it_did():
    def run(fabric):
        torch.manual_seed(0)
        allocated()
        if hasattr(fabric.strategy, "sharding_strategy"):
            limit_memory(0.7 * WIDE_BYTES)
        with fabric.init_module():
            teacher, module = nn.Linear(5, 3), Wide()
            for param in module.parameters():
                nn.init.normal_(param, std=0.1)
            module[2].up.weight.data = module[1].up.weight.data
            mask = torch.ones(5, device=module[0].weight.device)
            with torch.no_grad():
                dry_run = module(torch.ones(2, 5))
        with torch.no_grad():
            outputs = dry_run, teacher(batch() * mask), fabric.setup(module)(batch())
        assert module[2].up.weight.data_ptr() == module[1].up.weight.data_ptr()
        return [output.cpu() for output in outputs], weights(module)

    fabrics.assert_like_ddp(run)


class Kept(Task):
    """It makes its optimizer before the run, and keeps it for the next."""

    def __init__(self, optimizer):
        super().__init__(partial(nn.Sequential, Net(), nn.Linear(3, 1), nn.Linear(1, 3)))
        self.net = copy.deepcopy(self.net)
        self.kept = optimizer(self.parameters())

    def configure_optimizers(self):
        return self.kept


@on_gpus()
@pytest.mark.parametrize("cpu_offload", [False, True])
@pytest.mark.parametrize("optimizer", [partial(torch.optim.Adagrad, eps=1e-3), partial(ADAMW, capturable=True)])
def test_the_model_and_its_optimizer_go_to_the_gpu_and_back_as_under_ddp(optimizer, cpu_offload):
    def run(strategy):
        module, places = build(partial(Kept, optimizer)), []

        def note(*args):
            state = [value for values in module.kept.state.values() for value in values.values() if value.ndim]
            grads = [param.grad for param in module.parameters() if param.grad is not None]
            places.append([{tensor.device.type for tensor in each} for each in (module.parameters(), grads, state)])

        for _ in range(2):
            trainer(strategy(), callbacks=LambdaCallback(on_train_start=note)).fit(module, loader())
            note()
            places.append(module.device.type)
        output = module(torch.ones(2, 5)).detach().numpy()
        return places, (output, weights(module), gradients(module))

    expected_places, expected = run(ddp)
    places, actual = run(partial(ours, cpu_offload=cpu_offload))
    assert places == expected_places
    assert_close(actual, expected, 1e-4)


@on_gpus(ranks=3)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_after_a_run_nothing_is_left_on_the_gpu(precision, tmp_path):
    before, module = allocated(), build(partial(Task, Wide, ADAMW))
    fitter = trainer(ours(), precision=precision)
    fitter.fit(module, loader(2))
    assert allocated() - before < WIDE_BYTES / 50
    assert is_sharded(module.net[1].up.weight)
    expected = weights(module)
    torch.cuda.reset_peak_memory_stats()
    fitter.save_checkpoint(tmp_path / "a.ckpt")
    if dist.get_rank() == 0:
        assert_close(torch.load(tmp_path / "a.ckpt")["state_dict"], expected, 0)
        assert_close(copy.deepcopy(module.net).state_dict(prefix="net."), expected, 0)
        assert_close(weights(module.half()), {name: value.half() for name, value in expected.items()}, 0)
    assert torch.cuda.max_memory_allocated() - before < WIDE_BYTES / 8


@on_gpus()
def test_a_state_dict_keeps_its_values_when_the_model_moves():
    def run(strategy):
        module, states = build(), []
        keep = LambdaCallback(on_train_start=lambda *_: states.append(module.state_dict()))
        trainer(strategy(), callbacks=keep).fit(module, loader(2))
        states.append(module.state_dict())
        trainer(strategy()).fit(module, loader(2))
        output = module.to(device())(batch()).cpu()
        return output, [{name: (value.is_cpu, value.cpu()) for name, value in state.items()} for state in states]

    assert_close(run(ours), run(ddp))


@on_gpus()
@pytest.mark.parametrize("where", [None, "cpu", "cuda"])
def test_an_average_is_never_whole_on_the_gpu(where):
    def averaging():
        return [EMAWeightAveraging(where, decay=0.5)]

    before = allocated()
    torch.cuda.reset_peak_memory_stats()
    peaks = []
    note = LambdaCallback(on_train_start=lambda *_: peaks.append(torch.cuda.max_memory_allocated() - before))
    trainer(ours(), callbacks=[*averaging(), note]).fit(build(partial(Task, Wide)), loader(1))
    shares = 1 if where == "cpu" else 2
    assert peaks[0] < (shares / dist.get_world_size() + 0.2) * WIDE_BYTES
    assert_like_ddp(callbacks=averaging)


@on_gpus()
def test_the_average_of_a_meta_model_starts_from_its_weights():
    fitter, start = trainer(ours(), callbacks=EMAWeightAveraging(update_starting_at_step=100)), {}
    fitter.callbacks.append(LambdaCallback(on_train_start=lambda _, module: start.update(weights(module))))
    with fitter.init_module(empty_init=True):
        module = Task()
    fitter.fit(module, loader(2))
    assert start["net.stem.weight"].any()
    assert_close(weights(module), start, 0)


@gpu.simulated_only
@on_gpus()
def test_offloaded_shards_lock_little_more_than_their_size():
    def note(*args):
        locked.append(gpu.pinned_bytes() - before)

    before, locked = (allocated(), gpu.pinned_bytes())[1], []
    fitter = trainer(ours(cpu_offload=True), callbacks=LambdaCallback(on_before_optimizer_step=note))
    fitter.fit(build(partial(Task, Wide)), loader(2))
    shards = 2 * WIDE_BYTES / dist.get_world_size()  # of weights and of gradients
    assert shards <= max(locked) < 1.15 * shards


@gpu.simulated_only
@on_gpus()
def test_a_pointer_leads_to_memory_that_a_kernel_can_read():
    def check(_, module):
        weight, before = module.net[1].up.weight, torch.cuda.memory_allocated()
        assert weight.untyped_storage().device.type == "cpu" and torch.cuda.memory_allocated() == before
        pointer = weight.data_ptr()
        assert torch.cuda.memory_allocated() - before >= weight.nbytes
        assert ctypes.c_float.from_address(pointer).value == weight[0, 0].item()  # the simulator allows this read
        pinned = gpu.pinned_bytes()
        limit_memory(WIDE_BYTES / 2)
        assert len({param.data_ptr() for param in module.parameters()}) == len(list(module.parameters()))
        assert gpu.pinned_bytes() - pinned > WIDE_BYTES / 2
        torch.cuda.set_per_process_memory_fraction(1.0)

    trainer(ours(), callbacks=LambdaCallback(on_train_start=check)).fit(build(partial(Task, Wide)), loader(1))


@on_gpus()
def test_the_users_own_collectives_take_gradients_and_weights():
    class Summing(L.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            dist.all_reduce(module.net.stem.weight.grad)
            dist.all_reduce(module.net.head.weight.grad, async_op=True).wait()
            dist.broadcast(module.net.stem.weight.data, 0)

    assert_like_ddp(callbacks=lambda: [Summing()])


class NotTransferring(Task):
    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch


@on_gpus()
def test_a_batch_that_is_left_on_the_host_is_moved_as_by_ddps_wrapper():
    assert_like_ddp(NotTransferring, val=partial(loader, 1))
