"""The patches for sharded tensors are applied once, and those for a run end with it."""

import gc
import os
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.variables.builder import VariableBuilder
from torch.utils import _foreach_utils

from lightning_fsdp_ext.engine.compat import patches
from lightning_fsdp_ext.engine.core.unsharded import UnshardedParameter
from lightning_fsdp_ext.engine.tensor.sharded import ShardedTensor
from tests.support.harness import distributed
from tests.support.internals import twins


@distributed(ranks=1)
def test_collectives_are_announced_until_the_patch_ends():
    methods, before = [], dict(vars(dist.ProcessGroup))
    with patches.announced_collectives(lambda group, method, args: methods.append(method) or args, nullcontext()):
        dist.all_reduce(torch.ones(1))
    dist.barrier()
    assert methods == ["allreduce"] and dict(vars(dist.ProcessGroup)) == before


@distributed(ranks=1)
def test_the_guard_on_data_survives_garbage_collection():
    module, _, _ = twins()
    gc.collect()
    with pytest.raises(RuntimeError, match="cannot become"):
        torch.zeros(13).data = module.stem.bias


@distributed(ranks=1)
def test_the_patches_for_sharded_tensors_are_applied_once():
    def patched_functions():
        apply = vars(torch.autograd.function._SingleLevelFunction)["apply"]
        compiled = VariableBuilder._type_dispatch()[UnshardedParameter]
        return [apply, compiled, torch.autograd._engine_run_backward, torch.jit._get_trace_graph.__wrapped__]

    twins()
    first = patched_functions()
    twins()
    assert patched_functions() == first
    assert _foreach_utils._foreach_supported_types.count(ShardedTensor) == 1


def test_only_a_successful_exit_is_announced(monkeypatch):
    events = []
    monkeypatch.setattr(os, "_exit", events.append)
    with patches.announced_exit(lambda: events.append("announced")):
        os._exit(1)
        os._exit(0)
    os._exit(0)
    assert events == [1, "announced", 0, 0]
