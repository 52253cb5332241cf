"""Arguments: every accepted form, and every refusal."""

from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import FSDPPrecision, Precision
from torch import nn
from torch.distributed import fsdp

from lightning_fsdp_ext import FSDPExtStrategy, MixedPrecisionPolicy
from tests.support.harness import distributed
from tests.support.parity import Block, Net, Task, assert_like_ddp, build, loader, logged, ours, trainer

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


@distributed(ranks=2)
def test_ddps_arguments_get_one_notice():
    given = {"find_unused_parameters": True, "gradient_as_bucket_view": True, "static_graph": False, "bucket_cap_mb": 5}
    fitter, module = trainer(ours(**given)), build()
    messages = logged(lambda: (fitter.fit(module, loader(1)), fitter.validate(module, loader(1), verbose=False)))
    notices = [message for message in messages if "does not need" in message]
    assert len(notices) == (torch.distributed.get_rank() == 0)
    assert all(name in notice for notice in notices for name in given)
