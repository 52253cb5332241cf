"""Each patch on torch works, and can be undone."""

import os
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.variables.builder import VariableBuilder
from torch.utils import _foreach_utils

from lightning_fsdp_ext.engine.compat import patches
from lightning_fsdp_ext.engine.core.unsharded import UnshardedParameter
from lightning_fsdp_ext.engine.sharding import patch_torch
from lightning_fsdp_ext.engine.tensor.sharded import ShardedTensor
from tests.support.harness import distributed
from tests.support.parity import twins


@distributed(ranks=1)
def test_collectives_are_announced_until_the_patch_ends():
    methods, before = [], dict(vars(dist.ProcessGroup))
    with patches.announced_collectives(lambda group, method, args: methods.append(method) or args, nullcontext()):
        dist.all_reduce(torch.ones(1))
    dist.barrier()
    assert methods == ["allreduce"] and dict(vars(dist.ProcessGroup)) == before


@distributed(ranks=1)
def test_the_patches_for_sharded_tensors_can_be_undone():
    module, _, _ = twins()
    with pytest.raises(RuntimeError, match="cannot become"):
        torch.zeros(13).data = module.stem.bias
    assert ShardedTensor in _foreach_utils._foreach_supported_types
    patch_torch().close()
    patch_torch.cache_clear()
    try:
        assert ShardedTensor not in _foreach_utils._foreach_supported_types
        assert not any("shallow_copy" in name for name in torch.library._impls)
    finally:
        patch_torch()


@distributed(ranks=1)
def test_undoing_restores_functions_captures_and_the_compiler():
    def patched():
        compiled = VariableBuilder._type_dispatch()
        applied = vars(torch.autograd.function._SingleLevelFunction)
        return ["apply" in applied, hasattr(torch.jit._get_trace_graph, "__wrapped__"), UnshardedParameter in compiled]

    twins()
    assert all(patched())
    patch_torch().close()
    patch_torch.cache_clear()
    try:
        assert not any(patched())
    finally:
        patch_torch()


def test_only_a_successful_exit_is_announced(monkeypatch):
    events = []
    monkeypatch.setattr(os, "_exit", events.append)
    with patches.announced_exit(lambda: events.append("announced")):
        os._exit(1)
        os._exit(0)
    os._exit(0)
    assert events == [1, "announced", 0, 0]
