"""Both formats give back all that was saved, with DDP as the oracle."""

import os
from functools import partial

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_fsdp_ext import load_checkpoint
from tests.support.checkpoints import (
    FORMATS,
    Average,
    Run,
    assert_same,
    on_first_rank,
    saved_state,
    state,
    strategy,
    train,
)
from tests.support.harness import distributed
from tests.support.parity import ADAMW, SGD, Block, Task, assert_close, build, ddp, loader, plain, trainer, weights


@FORMATS
@distributed()
def test_resumed_run_equals_the_uninterrupted_one(kind, tmp_path):
    def run(chosen, epochs, folder, path=None):
        average, saver = Average(), ModelCheckpoint(tmp_path / folder, save_last=True)
        fitter = train(chosen, epochs=epochs, path=path, callbacks=[average, saver])
        return {**state(fitter), "average": [plain(value) for value in average.values], "step": fitter.global_step}

    run(strategy(kind), 1, "parts")
    resumed = run(strategy(kind), 2, "parts", "last")
    assert_same(resumed, run(strategy(kind), 2, "whole"))
    assert_close(resumed, run(ddp(), 2, "ddp"), 1e-4)
    assert (tmp_path / "parts/last.ckpt").is_dir() == (kind == "sharded")
    assert sorted(os.listdir(tmp_path / "parts")) == ["epoch=1-step=4.ckpt", "last.ckpt"]


@distributed(2)
def test_full_format_goes_both_ways_with_ddp(tmp_path):
    for name, writer, reader in (("a", ddp, partial(strategy, "full")), ("b", partial(strategy, "full"), ddp)):
        first = train(writer())
        first.save_checkpoint(tmp_path / name)
        assert_same(state(train(reader(), path=tmp_path / name)), state(first))
        assert_close(state(train(reader(), epochs=2, path=tmp_path / name)), state(train(ddp(), epochs=2)), 1e-4)
    theirs, own = (torch.load(tmp_path / name) for name in "ab")
    assert list(own) == list(theirs) and own["state_dict"]._metadata == theirs["state_dict"]._metadata
    assert own["optimizer_states"][0]["param_groups"] == theirs["optimizer_states"][0]["param_groups"]
    tied = [own["state_dict"][f"net.blocks.{index}.up.weight"] for index in (0, 2)]
    assert tied[0].data_ptr() == tied[1].data_ptr()


@FORMATS
def test_any_world_size_policy_and_strategy_resume(kind, tmp_path):
    _move(layout=(2, "hostile_direct"), kind=kind, source=None, target=tmp_path / "2", options={})
    options = {"auto_wrap_policy": {nn.Linear}, "sharding_strategy": "SHARD_GRAD_OP"}
    _move(layout=(3, "hostile_direct"), kind=kind, source=tmp_path / "2", target=tmp_path / "3", options=options)
    options = {"sharding_strategy": "HYBRID_SHARD", "device_mesh": (2, 1)}
    _move(layout=(2, "direct"), kind=kind, source=tmp_path / "3", target=tmp_path / "h", options=options)
    options = {"sharding_strategy": "NO_SHARD"}
    _move(layout=(1, "direct"), kind=kind, source=tmp_path / "h", target=tmp_path / "1", options=options)
    first, last = load_checkpoint(tmp_path / "2"), load_checkpoint(tmp_path / "1")
    assert_same(saved_state(last), saved_state(first))
    assert_same(last["callbacks"]["Average"], first["callbacks"]["Average"])
    if kind == "full":  # this process has no process group
        assert_same(Run.load_from_checkpoint(tmp_path / "2").state_dict(), first["state_dict"])


@distributed()
def _move(kind, source, target, options):
    fitter = train(strategy(kind, **options), path=source, callbacks=[Average()])
    fitter.save_checkpoint(target)
    assert_same(saved_state(load_checkpoint(target)), state(fitter))


@FORMATS
@distributed(2)
def test_best_checkpoint_serves_every_stage(kind, tmp_path):
    def results(chosen, folder):
        fitter = train(chosen, epochs=2, callbacks=[ModelCheckpoint(tmp_path / folder, monitor="step")])
        assert "epoch=0" in fitter.checkpoint_callback.best_model_path
        return [
            fitter.test(dataloaders=loader(1), ckpt_path="best", verbose=False),
            fitter.validate(build(Run), loader(1), ckpt_path="best", verbose=False),
            fitter.predict(build(Run), loader(1), ckpt_path="best"),
        ]

    assert_close(results(strategy(kind), "ours"), results(ddp(), "ddp"), 1e-4)


class Several(Task):
    """Optimizers with no state, with factored state, and with a parameter that never gets a gradient."""

    def __init__(self):
        super().__init__()
        self.unused = nn.Linear(9, 9)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()

    def configure_optimizers(self):
        return [
            torch.optim.SGD(self.net.stem.parameters(), lr=0.1),
            torch.optim.Adafactor(self.net.blocks.parameters()),
            ADAMW([*self.unused.parameters(), *self.net.head.parameters()]),
        ]


class Quantised(Task):
    def __init__(self):
        from torchao.optim import AdamW8bit

        layers = nn.Sequential(nn.Linear(5, 1024), nn.Linear(1024, 13), Block(), nn.Linear(13, 3))
        super().__init__(lambda: layers, AdamW8bit)


@FORMATS
@pytest.mark.parametrize("case", ["optimizers", "scaler", "ema", "quantised", "bf16"])
@distributed(2)
def test_other_state_resumes_to_the_bit(kind, case, tmp_path):
    def run(epochs, path=None):
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=1)
        options = {
            "optimizers": {"make": Several},
            "scaler": {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)]},
            "ema": {"callbacks": [EMAWeightAveraging(decay=0.5)]},
            "quantised": {"make": Quantised},
            "bf16": {"make": Task, "precision": "bf16-true"},
        }[case]
        with torch.compiler.set_stance("force_eager"):
            fitter = train(strategy(kind), epochs=epochs, path=path, **options)
        return fitter, {"weights": weights(fitter.lightning_module), "scale": scaler.get_scale()}

    if case == "ema":  # the end of fit copies the average into the model
        saver = ModelCheckpoint(tmp_path, "first")
        train(strategy(kind), callbacks=[EMAWeightAveraging(decay=0.5), saver])
    else:
        run(1)[0].save_checkpoint(tmp_path / "first.ckpt")
    (fitter, resumed), (_, expected) = run(2, tmp_path / "first.ckpt"), run(2)
    assert_same(resumed, expected)
    if case == "optimizers":
        assert [len(optimizer.state) for optimizer in fitter.optimizers] == [0, 18, 2]


class Hooked(Run):
    """Drops a frozen weight, renames another, and has extra state."""

    note = None

    def get_extra_state(self):
        return {"seen": {3: torch.arange(4)}, "none": {}}

    def set_extra_state(self, value):
        self.note = value

    def on_save_checkpoint(self, checkpoint):
        saved = checkpoint["state_dict"]
        del saved["net.blocks.1.down.weight"]
        saved["old"] = saved.pop("net.head.weight").t()
        saved["unexpected"] = saved["net.stem.weight"] * 2

    def on_load_checkpoint(self, checkpoint):
        self.strict_loading = False
        saved = checkpoint["state_dict"]
        saved["net.head.weight"] = saved.pop("old").t()
        saved["net.stem.weight"][1].add_(saved["unexpected"][0])
        saved["net.cube"] = torch.randn(7, 9, 5)  # differs by rank


@FORMATS
@distributed(2)
def test_hooks_and_weights_only_saves_act_as_under_ddp(kind, tmp_path):
    def run(make_strategy, path):
        train(make_strategy(), Hooked).save_checkpoint(path, weights_only=True)
        assert "optimizer_states" not in load_checkpoint(path)
        module = build(Hooked)
        trainer(make_strategy()).validate(module, loader(1), ckpt_path=path, verbose=False)
        assert module.note["none"] == {} and module.note["seen"][3].tolist() == [0, 1, 2, 3]
        return {name: plain(param) for name, param in module.named_parameters()}

    assert_close(run(partial(strategy, kind), tmp_path / "ours"), run(ddp, tmp_path / "ddp"), 1e-4)


class Compiled(Run):
    def __init__(self):
        super().__init__(optimizer=SGD)
        self.net.blocks[1] = torch.compile(self.net.blocks[1], backend="eager")


@FORMATS
@distributed(2)
def test_a_compiled_part_has_ddps_keys_and_either_spelling_resumes(kind, tmp_path):
    with torch.compiler.set_stance("force_eager"):
        train(ddp(), Compiled).save_checkpoint(tmp_path / "ddp")
        first = train(strategy(kind, activation_checkpointing_policy={nn.LayerNorm}), Compiled)
        first.save_checkpoint(tmp_path / "a")
        saved = load_checkpoint(tmp_path / "a")
        assert list(saved["state_dict"]) == list(torch.load(tmp_path / "ddp")["state_dict"])
        # Earlier releases took the wrapper's name out of the keys.
        saved["state_dict"] = {key.replace("_orig_mod.", ""): value for key, value in saved["state_dict"].items()}
        on_first_rank(lambda: torch.save(saved, tmp_path / "bare"))
        for name in ("a", "bare"):
            assert_same(state(train(strategy(kind), Compiled, path=tmp_path / name)), state(first))


class Secret:
    pass


class Pickled(L.Callback):
    def state_dict(self):
        return {"secret": Secret()}


@FORMATS
@distributed(2)
def test_weights_only_reaches_the_load(kind, tmp_path):
    train(strategy(kind), callbacks=[Pickled()]).save_checkpoint(tmp_path / "a")
    with pytest.raises(Exception, match=r"(?s)Cannot load.*Secret"):
        train(strategy(kind), path=tmp_path / "a", weights_only=True)
    assert train(strategy(kind), path=tmp_path / "a", weights_only=False).global_step == 2


@FORMATS
@distributed(2)
def test_rank_zero_names_the_file_and_own_saves_are_whole(kind, tmp_path):
    fitter = train(strategy(kind))
    fitter.save_checkpoint(tmp_path / f"rank{dist.get_rank()}")
    assert os.listdir(tmp_path) == ["rank0"]
    dist.barrier()
    own = tmp_path / f"own{dist.get_rank()}"
    torch.save({"state_dict": fitter.model.state_dict(), "optimizer_states": [fitter.optimizers[0].state_dict()]}, own)
    assert_same(saved_state(torch.load(own)), saved_state(load_checkpoint(tmp_path / "rank0")))
