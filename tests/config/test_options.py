"""Arguments: every accepted form, and every refusal."""

import warnings
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import FSDPPrecision, Precision
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy, wrap

from lightning_fsdp_ext import FSDPExtStrategy, MixedPrecisionPolicy
from lightning_fsdp_ext.config import options
from lightning_fsdp_ext.engine.model import models_of
from lightning_fsdp_ext.engine.tensor.sharded import ShardedTensor
from tests.support.harness import distributed
from tests.support.parity import (
    Block,
    Net,
    Task,
    assert_close,
    assert_like_ddp,
    build,
    ddp,
    fit,
    loader,
    logged,
    ours,
    shard,
    trainer,
)

LOW_GRADS = MixedPrecisionPolicy(keep_low_precision_grads=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sharding_strategy": "FULL"}, "sharding_strategy='FULL' is not allowed. Choose from 'FULL_SHARD', 'SHARD_"),
        ({"backward_prefetch": True}, "backward_prefetch=True .*'BACKWARD_PRE', 'BACKWARD_POST', None"),
        ({"forward_prefetch": "no"}, "forward_prefetch='no' .*True, False"),
        ({"accumulation": "global"}, "accumulation='global' .*'sharded', 'local'"),
        ({"gather_budget": -1}, "gather_budget=-1 .*4GiB"),
        ({"gather_budget": "lots"}, "gather_budget='lots'"),
        ({"auto_wrap_policy": 3}, "auto_wrap_policy=3 .*classes"),
        ({"auto_wrap_policy": {int}}, "auto_wrap_policy="),
        ({"mixed_precision": "bf16"}, "mixed_precision='bf16' .*MixedPrecisionPolicy"),
        ({"timeout": 30}, "timeout=30 .*timedelta"),
        ({"start_method": "thread"}, "start_method='thread' .*'popen'"),
        ({"cpu_offload": "yes"}, "cpu_offload='yes'"),
        ({"device_mesh": (2, 2)}, "HYBRID_SHARD"),
        ({"device_mesh": (0, 2), "sharding_strategy": "HYBRID_SHARD"}, r"\(replicas, shards\)"),
        ({"sharding_strategy": "NO_SHARD", "mixed_precision": LOW_GRADS}, "keep_low_precision_grads applies to shards"),
        ({"use_orig_params": False}, "use_orig_params=False.*remove"),
        ({"process_group": "group"}, "device_mesh"),
        ({"ignored_states": []}, "ignored_modules"),
        ({"param_init_fn": print}, "reset_parameters"),
        ({"activation_checkpointing": Block, "activation_checkpointing_policy": Block}, "old name"),
    ],
)
def test_a_wrong_argument_raises_at_once(arguments, message):
    with pytest.raises(ValueError, match=message):
        FSDPExtStrategy(**arguments)


def test_a_typo_raises():
    with pytest.raises(TypeError, match="sharding_stratgy"):
        FSDPExtStrategy(sharding_stratgy="NO_SHARD")
    with pytest.raises(ValueError, match=r"param_dtype='bf61'.*bf16, bfloat16"):
        MixedPrecisionPolicy(param_dtype="bf61")


class TransformerEnginePrecision(Precision):
    pass


class Custom(FSDPPrecision):
    pass


@pytest.mark.parametrize(
    ("strategy", "arguments", "message"),
    [
        ({"mixed_precision": LOW_GRADS}, {}, "needs a 16-bit compute dtype.*'32-true'"),
        ({"mixed_precision": MixedPrecisionPolicy("fp16", keep_low_precision_grads=True)}, {}, "loss scaler"),
        ({"mixed_precision": MixedPrecisionPolicy("fp16")}, {"precision": "bf16-mixed"}, "Make them agree"),
        ({"device_mesh": (2, 2), "sharding_strategy": "HYBRID_SHARD"}, {}, "all 2 ranks"),
        ({}, {"plugins": TransformerEnginePrecision()}, "cannot honour the precision plugin TransformerEngine"),
        ({"precision_plugin": Custom("32-true")}, {}, "cannot honour the precision plugin Custom"),
    ],
)
def test_what_does_not_fit_the_trainer_raises_when_it_is_built(strategy, arguments, message):
    with pytest.raises(ValueError, match=message):
        L.Trainer(accelerator="cpu", devices=2, strategy=FSDPExtStrategy(**strategy), **arguments)


def test_an_unsupported_device_raises():
    class Other(CPUAccelerator):
        @staticmethod
        def get_parallel_devices(devices):
            return [torch.device("mps")]

    with pytest.raises(ValueError, match=r"device 'mps'.*'cuda' or 'cpu'"):
        L.Trainer(accelerator=Other(), strategy="fsdp_ext")


def test_spellings():
    assert FSDPExtStrategy(sharding_strategy=" shard_grad_op").sharding_strategy is fsdp.ShardingStrategy.SHARD_GRAD_OP
    assert {MixedPrecisionPolicy(name).param_dtype for name in ("BF16", "torch.bfloat16", torch.bfloat16)} == {
        torch.bfloat16
    }
    sizes = [options.size("key", value) for value in ("4GiB", "4 GB", "1.5 kib", 12, 4e9, "0")]
    assert sizes == [4 * 2**30, 4 * 10**9, 1536, 12, 4 * 10**9, 0]


@distributed(ranks=2)
def test_a_policy_that_matches_nothing_raises():
    for arguments, message in (
        ({"auto_wrap_policy": {nn.Conv2d}}, "auto_wrap_policy=.*Conv2d.* matches no module. The model has Block, "),
        ({"auto_wrap_policy": ["Linear", "Blokc"]}, "'Blokc' matches no module. Did you mean 'Block'"),
        ({"auto_wrap_policy": lambda module: False}, "matches no module"),
        ({"activation_checkpointing_policy": "no.such.Class"}, "activation_checkpointing_policy: 'no.such.Class'"),
        ({"ignored_modules": [nn.Linear(2, 2)]}, "ignored_modules lists a Linear that is not part of the model"),
    ):
        with pytest.raises(ValueError, match=message):
            trainer(ours(**arguments)).fit(build(), loader())


class Marked(nn.Parameter):
    pass


class Unusual(Net):
    def __init__(self):
        super().__init__()
        self.stem.weight = Marked(self.stem.weight.data)
        self.blocks[1].up.weight = nn.Parameter(self.blocks[1].down.weight.t())
        self.phase = nn.Parameter(torch.randn(3, dtype=torch.complex64))

    def forward(self, x):
        return super().forward(x) * self.phase.abs()


@distributed(ranks=2)
def test_unusual_parameters_stay_replicated_with_a_notice():
    messages = logged(partial(assert_like_ddp, partial(Task, Unusual)))
    if torch.distributed.get_rank() == 0:
        for notice in (
            "type Marked: net.stem.weight",
            "complex parameters: net.phase",
            "share memory with another, or with a buffer: net.blocks.1.up.weight, net.blocks.1.down.weight",
        ):
            assert notice in messages[0]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no scripting")
@distributed(ranks=2)
def test_a_scripted_module_stays_replicated_with_a_notice():
    def scripted():
        net = Net()
        net.head = torch.jit.script(net.head)
        return net

    messages = logged(partial(assert_like_ddp, partial(Task, scripted)))
    assert torch.distributed.get_rank() or "scripted module: net.head.weight" in messages[0]


class Mirrored(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("mirror", self.stem.weight.detach())

    def forward(self, x):
        return super().forward(x) * (x @ self.mirror.clone().t()).mean()


@distributed(ranks=2)
def test_a_buffer_that_aliases_a_weight_follows_it():
    assert_like_ddp(partial(Task, Mirrored))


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


@distributed(ranks=2)
def test_what_can_be_neither_sharded_nor_replicated_is_refused_by_name():
    from torch.distributed.tensor import distribute_module, init_device_mesh

    mesh = init_device_mesh("cpu", (2,))
    for change, message in (
        (lambda net: distribute_module(net.head, mesh), "net.head.weight is a DTensor"),
        (lambda net: fsdp.fully_shard(net.head, mesh=mesh), "net.head is already wrapped by torch's FSDP"),
        (lambda net: net.add_module("table", nn.Embedding(3, 3, sparse=True)), "net.table has sparse gradients"),
        (lambda net: net.add_module("lazy", nn.LazyLinear(3)), "net.lazy.weight is a lazy parameter"),
    ):
        module = build()
        change(module.net)
        with pytest.raises(ValueError, match=message):
            trainer(ours()).fit(module, loader())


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
    assert isinstance(module.net.blocks[1].up.weight, ShardedTensor)


@distributed(ranks=2)
def test_a_size_that_no_module_reaches_makes_one_unit():
    module = build()
    with pytest.warns(UserWarning, match="matches no module, so the whole model is one unit"):
        policy = partial(size_based_auto_wrap_policy, min_num_params=10**8)
        trainer(ours(auto_wrap_policy=policy)).fit(module, loader(1))
    assert len(models_of(module)[0].runtime.units) == 1


@distributed(ranks=2)
def test_ddps_arguments_get_one_notice():
    given = {"find_unused_parameters": True, "gradient_as_bucket_view": True, "static_graph": False, "bucket_cap_mb": 5}
    fitter, module = trainer(ours(**given)), build()
    messages = logged(lambda: (fitter.fit(module, loader(1)), fitter.validate(module, loader(1), verbose=False)))
    notices = [message for message in messages if "does not need" in message]
    assert len(notices) == (torch.distributed.get_rank() == 0)
    assert all(name in notice for notice in notices for name in given)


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
