"""What is gathered and what is freed after a Trainer call."""

import gc
import weakref
from functools import partial
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from lightning_fsdp_ext.engine.tensor.local_shards import local_shard_of
from tests.support.harness import distributed
from tests.support.hostile import tracing
from tests.support.parity import (
    assert_close,
    build,
    is_sharded,
    loader,
    ours,
    trainer,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.* is (deprecated|not supported)")


@distributed()
def test_what_all_ranks_do_alike_gathers_nothing():
    module = build()
    with tracing() as trace:
        trainer(ours()).fit(module, loader(1))
        module.net.stem.weight.data.mul_(2).add_(torch.ones(5))
        module.half().float()
        state = module.state_dict()
        trainer(ours()).fit(module, loader(1))
    assert not trace.of("read") and all(map(is_sharded, module.parameters()))
    assert_close({key: value.cpu() for key, value in state.items()}, weights(module))  # it followed the second fit


@distributed(ranks=2)
def test_a_model_that_cannot_fit_in_host_memory_is_refused_at_once():
    module = build()
    trainer(ours()).fit(module, loader(1))
    nearly = SimpleNamespace(available=sum(param.nbytes for param in module.parameters()) - 1)
    with mock.patch.object(psutil, "virtual_memory", lambda: nearly), tracing() as trace:
        for use in (module.net.head.bias.data_ptr, partial(torch.jit.script, module.net)):
            with pytest.raises(RuntimeError, match=r"GiB of host memory.*lightning_fsdp_ext export"):
                use()
    assert not trace.of("read")


@distributed(ranks=2)
def test_the_shards_of_a_model_that_all_ranks_deleted_are_freed_at_their_next_collective():
    gc.collect()
    module = build()
    module.net.stem.weight.register_hook(lambda grad, module=module: grad)  # a cycle through a parameter
    trainer(ours()).fit(module, loader(1))
    gc.collect()
    dist.barrier()
    shards = [weakref.ref(local_shard_of(param).untyped_storage()) for param in module.parameters()]
    del module
    gc.collect()
    assert any(shard() is not None for shard in shards)  # another rank may still hold the model, and ask for them
    dist.barrier()
    assert [shard() for shard in shards] == [None] * len(shards)
