"""The units and settings that arguments turn into."""

import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy, wrap

from lightning_fsdp_ext import FSDPExtStrategy, MixedPrecisionPolicy
from lightning_fsdp_ext.config import options
from lightning_fsdp_ext.engine.model import models_of
from tests.support.harness import distributed
from tests.support.internals import shard
from tests.support.parity import (
    Block,
    Task,
    assert_close,
    build,
    ddp,
    fit,
    is_sharded,
    loader,
    ours,
    trainer,
)


def test_spellings():
    assert FSDPExtStrategy(sharding_strategy=" shard_grad_op").sharding_strategy is fsdp.ShardingStrategy.SHARD_GRAD_OP
    assert {MixedPrecisionPolicy(name).param_dtype for name in ("BF16", "torch.bfloat16", torch.bfloat16)} == {
        torch.bfloat16
    }
    sizes = [options.size("key", value) for value in ("4GiB", "4 GB", "1.5 kib", 12, 4e9, "0")]
    assert sizes == [4 * 2**30, 4 * 10**9, 1536, 12, 4 * 10**9, 0]


@distributed(ranks=2)
def test_any_other_alias_of_a_weight_keeps_it_whole_and_gets_a_warning():
    module = build()
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(module.parameters()).detach(), module.parameters())
    assert not shard(module).warnings

    module = build()
    nn.utils.spectral_norm(module.net.head)
    alias = module.net.stem.weight.data
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer(ours()).fit(module, loader(1))
    about = [str(warning.message) for warning in caught if "share the memory" in str(warning.message)]
    assert [message.partition(", as")[0][-18:] for message in about] == ["of net.stem.weight"] * (
        module.global_rank == 0
    )
    assert torch.equal(alias, module.net.stem.weight)


class Ported(Task):
    """As written for the stock FSDPStrategy."""

    def configure_model(self):
        for index in (0, 2):
            self.net.blocks[index] = wrap(self.net.blocks[index])

    def configure_optimizers(self):
        return self.make_optimizer(self.trainer.model.parameters())

    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        self.trainer.model.clip_grad_norm_(0.1)


@distributed(ranks=2)
def test_a_program_for_the_stock_strategy():
    strategy = FSDPExtStrategy(
        sharding_strategy=fsdp.ShardingStrategy.SHARD_GRAD_OP,
        backward_prefetch=fsdp.BackwardPrefetch.BACKWARD_POST,
        mixed_precision=fsdp.MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=torch.float32),
        cpu_offload=fsdp.CPUOffload(offload_params=True),
        activation_checkpointing=[Block],
        use_orig_params=True,
        sync_module_states=True,
        limit_all_gathers=True,
    )
    assert_close(fit(Ported, strategy), fit(Task, ddp(), gradient_clip_val=0.1, precision="bf16-mixed"))
    module = strategy.lightning_module
    assert [unit.name for unit in models_of(module)[0].runtime.units] == ["(root)", "net.blocks.0", "net.blocks.2"]
    assert is_sharded(module.net.blocks[1].up.weight)


@distributed(ranks=2)
def test_a_size_that_no_module_reaches_makes_one_unit():
    module = build()
    with pytest.warns(UserWarning, match="matches no module, so the whole model is one unit"):
        policy = partial(size_based_auto_wrap_policy, min_num_params=10**8)
        trainer(ours(auto_wrap_policy=policy)).fit(module, loader(1))
    assert len(models_of(module)[0].runtime.units) == 1


@distributed(ranks=2, transports=["direct"])
def test_a_mesh_for_another_kind_of_parallelism_is_refused():
    def strategy(*names):
        mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=names)
        return ours(device_mesh=mesh, sharding_strategy="HYBRID_SHARD")

    for name in ("tp", "TP", "tensor_parallel", "pp", "pipeline", "dp_cp", "contextParallel", "ep", "experts"):
        with pytest.raises(ValueError, match=f"dimension '{name}' asks for tensor, pipeline"):
            strategy("dp", name)
    for names in (("dp_replicate", "dp_shard"), ("replicate", "fsdp"), ("inter_node", "step")):
        assert strategy(*names)._config.device_mesh == (1, 2)
