"""The contracts of hooks and prefetch."""

import gc
import threading
import weakref
from functools import partial

import pytest
import torch
from torch import nn

from lightning_fsdp_ext.engine.tensor.sharded import ShardedTensor
from tests.support.harness import distributed, on_cpus_and_gpus, on_gpus
from tests.support.internals import assert_like_replicas, engine_of, gathered, shard, twins
from tests.support.models import Recomputed, Routed
from tests.support.parity import Block, Net, assert_close, average_by_hand, batch, gradients
from tests.support.steps import loss_of, run, steady_trace

MODES = [
    {"replicate": True},  # which gathers nothing, and so has no prefetch
    *(
        {"backward_prefetch": prefetch, "reshard_after_forward": reshard}
        for prefetch in ("pre", "post", None)
        for reshard in (True, False)
    ),
]


@on_gpus()
def test_interleaved_micro_batches_are_exact():
    def interleaved(module, step):
        first, second = loss_of(module, step), loss_of(module, step + 10)
        first.backward()
        third = loss_of(module, step + 20)
        second.backward()
        third.backward()

    for mode in MODES:
        assert_like_replicas(interleaved, **mode)


@on_cpus_and_gpus()
def test_interleaved_micro_batches_with_two_chunks():
    (first, _, first_twin), (second, _, second_twin) = twins(), twins(lambda: nn.Sequential(nn.Linear(3, 13), Block()))
    for front, back in ((first, second), (first_twin, second_twin)):
        hidden = [front(batch(index)) for index in range(2)]
        for index in range(3):
            boundary = hidden[index].detach().requires_grad_()
            back(boundary).square().mean().backward()
            hidden.append(front(batch(index + 2)))
            hidden[index].backward(boundary.grad)
    for module, twin in ((first, first_twin), (second, second_twin)):
        average_by_hand(twin)
        assert_close(gradients(module), gradients(twin))


@distributed(ranks=2)
def test_graphs_and_shards_are_freed_without_the_cycle_collector():
    module = Net()
    engine = shard(module, checkpointed=("blocks.1",), compute_dtype=torch.bfloat16)
    optimizer = torch.optim.SGD(module.parameters())
    run(module, 0)
    optimizer.step()
    saved = []
    module.blocks[0].down.register_forward_hook(
        lambda _, args, out: saved.append(weakref.ref(args[0].untyped_storage()))
    )
    gc.disable()
    try:
        loss = loss_of(module, 1)
        assert saved[0]() is not None
        del loss
        assert saved[0]() is None
        shards = [weakref.ref(each.shard.untyped_storage()) for unit in engine.runtime.units for each in unit.flats]
        shards += [weakref.ref(param.grad._storage.local_shard.untyped_storage()) for param in module.parameters()]
        torch.distributed.barrier()
        del module, engine, optimizer
        assert [reference() for reference in shards] == [None] * len(shards)
    finally:
        gc.enable()


@distributed(ranks=2)
def test_looking_for_a_stall_keeps_no_tensor_alive():
    def compute():
        activation = torch.zeros(1)
        watcher = threading.Thread(target=engine.world.monitor._look)
        watcher.start()
        watcher.join()
        return weakref.ref(activation)

    _, engine, _ = twins()
    gc.disable()
    try:
        assert compute()() is None
    finally:
        gc.enable()


@on_gpus()
def test_a_mistargeted_prefetch_is_dropped_and_never_served_stale():
    routes = [(0, 1, 2), (0, 1, 2), (0, 2), (0, 1, 2), (2, 1), (0, 1, 2)]

    def step(module, index):
        module.route = routes[index]
        run(module, index)
        if isinstance(module.head.weight, ShardedTensor):
            engine = engine_of(module)
            assert set(gathered(engine)) == {unit.name for unit in engine.runtime.keep.between_batches.kept}
        # This leaves units gathered when the optimizer steps.
        with torch.no_grad():
            return module.blocks[0](module.stem(batch()))

    for mode in MODES:
        assert_like_replicas(step, Routed, len(routes), **mode)


@on_gpus()
@pytest.mark.parametrize("where", ["around", "inside", "across"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_prefetched_units_under_activation_checkpointing(where, reentrant):
    for mode in MODES[:4] if reentrant else [MODES[1], *MODES[4:]]:  # Both take the default mode.
        assert_like_replicas(run, partial(Recomputed, where, reentrant), **mode)
    if where != "across":
        trace = steady_trace(twins(partial(Recomputed, where, reentrant))[0])
        for index in range(4):  # a recompute shares the gather of its backward
            assert [str(event) for event in trace].count(f"gather blocks.{index}") == 2
            assert [str(event) for event in trace].count(f"reduce blocks.{index}") == 1


@distributed(ranks=2)
def test_the_next_gather_starts_before_the_current_compute():
    def order(**settings):
        trace = steady_trace(twins(**settings)[0])
        turn = trace.index_of("forward blocks.2")
        forward = trace.index_of("gather blocks.2") < trace.index_of("forward blocks.1")
        gather = trace.index_of("gather blocks.0", turn)
        return forward, gather < trace.index_of("backward blocks.1"), gather < trace.index_of("reduce blocks.1")

    assert order() == (True, True, True)
    assert order(backward_prefetch="post") == (True, False, True)
    assert order(backward_prefetch=None, forward_prefetch=False) == (False, False, False)


class Shell(Block):
    """Returns the very tensor that its inner unit returned."""

    def __init__(self):
        super().__init__()
        self.inner = Block()

    def forward(self, x):
        return self.inner(super().forward(x))


@on_gpus()
def test_an_outer_module_returning_its_inner_units_tensor():
    for mode in MODES:
        assert_like_replicas(run, partial(Net, Shell), **mode)
    reduces = [event.unit for event in steady_trace(twins(partial(Net, Shell))[0]).of("reduce")]
    assert len(reduces) == len(set(reduces)) == 7


@on_cpus_and_gpus()
def test_several_forwards_before_one_backward():
    def step(module, index):
        sum(loss_of(module, index + offset) for offset in (0, 10, 20)).backward()

    assert_like_replicas(step)
    module, engine, _ = twins()
    engine.runtime.keep.between_batches.is_followed = False  # Three graphs free enough memory to keep a unit.
    trace = steady_trace(module, step)
    assert [event.unit for event in trace.of("gather")].count("blocks.1") == 6
    assert len(trace.of("reduce")) == 4


@distributed(ranks=2)
def test_backward_from_a_second_thread():
    def step(module, index):
        thread = threading.Thread(target=loss_of(module, index).backward)
        thread.start()
        thread.join()

    assert_like_replicas(step)


@distributed(ranks=2)
def test_changes_between_forward_and_backward_raise_as_in_torch():
    module, _, _ = twins()
    x = batch()
    loss = module(x).sum()
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    run(module, 0)
    loss = loss_of(module, 1)
    with torch.no_grad():
        module.blocks[1].up.weight.mul_(2)
    with pytest.raises(RuntimeError, match=r"inplace operation: blocks\.1\.up\.weight"):
        loss.backward()


class Failing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        raise torch.OutOfMemoryError


@on_gpus()
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_step_that_catches_an_error_goes_on_exactly(phase, set_to_none):
    def fail(module, args, output):
        if phase == "forward":
            raise torch.OutOfMemoryError
        return Failing.apply(output)

    def step(module, index):
        run(module, index + 10)
        if index in (1, 3):
            with module.blocks[1].up.register_forward_hook(fail), pytest.raises(torch.OutOfMemoryError):
                run(module, index)
            assert "weight" not in vars(module.blocks[1].up)
        module.zero_grad(set_to_none)
        run(module, index)

    for mode in MODES[:3]:
        assert_like_replicas(step, steps=5, **mode)
