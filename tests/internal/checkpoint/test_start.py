"""A rank reads and copies only its local shards at the start."""

import warnings
import weakref

import pytest
import torch
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_fsdp_ext import load_checkpoint
from lightning_fsdp_ext.checkpoint import pretrained, reader
from lightning_fsdp_ext.engine.plan.assemble import Assembly
from tests.support.checkpoints import (
    Varied,
    assert_same,
    on_first_rank,
    strategy,
    train,
    validated,
)
from tests.support.harness import distributed
from tests.support.parity import Net, Task, loader, trainer, weights


class Layers(Task):
    def __init__(self):
        super().__init__(lambda: Net(depth=6))


@pytest.mark.parametrize("meta", [False, True])
@distributed(3)
def test_each_rank_reads_only_its_share(meta, tmp_path):
    first = train(strategy("sharded"), Layers)
    first.save_checkpoint(tmp_path / "a")
    spans, read = [], reader._Data._range
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader._Data, "_range", lambda self, key, span: spans.append(span) or read(self, key, span))
        module = validated(Layers, tmp_path / "a", meta)
    assert_same(weights(module), weights(first.model))
    steps = sum(len(optimizer.state) for optimizer in first.optimizers)
    assert sum(span.stop - span.start for span in spans) <= _share(module) + steps


@distributed(2)
def test_full_file_is_cut_without_a_whole_copy(tmp_path):
    train(strategy("full"), Layers).save_checkpoint(tmp_path / "a")
    sizes, copy_ = [], torch.ops.aten.copy_.default

    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func in (copy_, torch.ops.aten._to_copy.default, torch.ops.aten.clone.default):
                sizes.append(args[0].numel() if args[0].is_floating_point() else 0)
            return func(*args, **(kwargs or {}))

    module = Layers()
    with Copies():
        trainer(strategy("full"), limit_val_batches=0).validate(module, loader(1), tmp_path / "a", verbose=False)
    assert sum(sizes) == _share(module)


def _share(module):
    return sum(param._storage.local_shard.numel() for param in module.parameters())


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
@distributed(2)
def test_pretrained_weights_go_straight_to_the_shards(precision, tmp_path):
    torch.manual_seed(0)
    saved = {key: value for key, value in Varied().state_dict().items() if key not in ("out.weight", "head.bias")}
    on_first_rank(lambda: save_file(saved, tmp_path / "a.safetensors"))
    spans, read = [], pretrained._range
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        patch.setattr(pretrained, "_range", lambda *args, dtype: spans.append(args[2]) or read(*args, dtype))
        with torch.device("meta"):
            module = Task(Varied)
        warnings.filterwarnings("error", ".*no-op")
        module.net.load_state_dict(load_checkpoint(tmp_path / "a.safetensors")["state_dict"], strict=False)
        trainer(strategy("full"), precision=precision).validate(module, loader(1), verbose=False)
    expected = {**saved, "out.weight": saved["tokens.weight"], "head.bias": torch.full((3,), 0.25)}
    dtype = module.net.head.bias.dtype
    assert_same(weights(module.net), {k: v.to(dtype) if v.is_floating_point() else v for k, v in expected.items()})
    assert sum(span.stop - span.start for span in spans) <= _share(module) + sum(map(torch.numel, module.buffers()))


@distributed(2)
def test_host_copy_is_freed_as_sharding_goes():
    module, alive, start = Layers(), [], Assembly._add_unit
    storages = [weakref.ref(param.untyped_storage()) for param in module.parameters()]

    def counting(self, *args):
        start(self, *args)
        alive.append(sum(storage() is not None for storage in storages))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Assembly, "_add_unit", counting)
        trainer(strategy("full")).validate(module, loader(1), verbose=False)
    assert alive == sorted(set(alive), reverse=True) and len(alive) > 6 and alive[-1] == 0
