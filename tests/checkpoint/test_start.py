"""Models that are never whole on one rank."""

import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_fsdp_ext import load_checkpoint
from lightning_fsdp_ext.checkpoint import pretrained, reader
from lightning_fsdp_ext.engine.plan.assemble import Assembly
from tests.support.checkpoints import FORMATS, Run, assert_same, on_first_rank, state, strategy, train
from tests.support.harness import distributed
from tests.support.parity import Block, Net, Task, build, loader, trainer, weights


class Varied(Net):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(12, 2)
        self.norm = nn.BatchNorm1d(4)
        self.tokens = nn.Embedding(40, 12, padding_idx=3)
        self.out = nn.Linear(12, 40, bias=False)
        self.out.weight = self.tokens.weight
        self.register_buffer("steps", torch.arange(5), persistent=False)

    def reset_parameters(self):
        nn.init.constant_(self.head.bias, 0.25)
        self.steps = torch.arange(5)


def validated(make, path=None, meta=True, **options):
    runner = trainer(strategy("full", **options))
    with torch.device("meta" if meta else "cpu"):
        module = build(make)
    runner.validate(module, loader(1), ckpt_path=path, verbose=False)
    return module


def test_seed_gives_the_same_weights_at_any_world_size(tmp_path):
    for size, policy in ((1, {Block}), (2, {nn.Linear}), (3, "auto")):
        _initialise(layout=(size, "hostile_direct"), policy=policy, path=tmp_path / str(size))
    one, two, three = (torch.load(tmp_path / name) for name in "123")
    assert_same(two, one)
    assert_same(three, one)
    torch.manual_seed(100)
    assert_same(one["net.blocks.2.down.weight"], Net().blocks[2].down.weight.detach())
    assert (one["net.head.bias"] == 0.25).all() and not one["net.attention.out_proj.bias"].any()
    assert one["net.out.weight"].std() > 0.8 and not one["net.out.weight"][3].any()  # the embedding's initialiser
    assert (one["net.norm.running_var"] == 1).all() and one["net.norm.num_batches_tracked"] == 0


@distributed()
def _initialise(policy, path):
    warnings.filterwarnings("error", "Some writes")
    module = validated(lambda: Task(Varied), auto_wrap_policy=policy)
    assert module.net.out.weight is module.net.tokens.weight and module.net.steps.tolist() == [0, 1, 2, 3, 4]
    values = weights(module)
    on_first_rank(lambda: torch.save(values, path))


class Careless(Net):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(9, 9))
        self.half_done = nn.Parameter(torch.zeros(200))
        self.register_buffer("mask", torch.ones(3, dtype=torch.bool))

    def reset_parameters(self):
        self.half_done[:150].zero_()


@distributed(2)
def test_tensors_that_nothing_initialises_are_listed():
    with pytest.raises(ValueError, match=r"meta device: net\.half_done, net\.mask, net\.table\. Load"):
        validated(lambda: Task(Careless))


class Scaled(Varied):
    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.stem.weight)


@distributed(1)
def test_writes_that_no_initialiser_repeats_are_reported():
    with pytest.warns(UserWarning, match=r"repeats them: net\.stem\.weight\. Move"):
        validated(lambda: Task(Scaled))


class Late(Run):
    def __init__(self):
        super().__init__(nn.Identity)

    def configure_model(self):
        with torch.device("meta"):
            self.net = Run().net


@FORMATS
@distributed(2)
def test_meta_model_resumes(kind, tmp_path):
    train(strategy(kind)).save_checkpoint(tmp_path / "a")
    resumed = train(strategy(kind), Late, epochs=2, path=tmp_path / "a")
    assert_same(state(resumed), state(train(strategy(kind), epochs=2)))
    assert resumed.model.net.blocks[2].up.weight is resumed.model.net.blocks[0].up.weight


@FORMATS
@pytest.mark.parametrize("meta", [False, True])
@distributed(2)
def test_load_under_inference_mode(kind, meta, tmp_path):
    first = train(strategy(kind))
    first.save_checkpoint(tmp_path / "a")
    with torch.inference_mode():
        module = validated(Run, tmp_path / "a", meta)
    assert_same(weights(module), weights(first.model))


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
def test_only_rank_zero_needs_real_weights():
    expected = weights(validated(Task, meta=False))
    assert_same(weights(validated(Task, meta=dist.get_rank() > 0)), expected)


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
