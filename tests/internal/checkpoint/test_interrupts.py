"""A save that only some ranks ask for, with a short wait for the others."""

import os
import signal
from functools import partial

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_fsdp_ext import load_checkpoint
from lightning_fsdp_ext.callbacks import ExactResume
from lightning_fsdp_ext.checkpoint import interrupts
from tests.support.checkpoints import (
    Run,
    Trouble,
    assert_same,
    on_first_rank,
    raise_first_cause,
    run_ranks,
    saved_state,
    state,
    strategy,
    train,
)
from tests.support.harness import distributed
from tests.support.parity import assert_close, build, ddp, loader, trainer


class FailingAt(Run):
    """Some ranks fail between the third update and the fourth."""

    def __init__(self, places):
        super().__init__()
        self.place = places.get(dist.get_rank())
        self.net.blocks[1].up.register_full_backward_hook(lambda *_: self.strike("backward"))

    def on_train_batch_start(self, *args):
        self.strike("batch")

    def on_train_batch_end(self, *args):
        self.strike("end of batch")

    def strike(self, place):
        if self.global_step == 3 and place == self.place:
            raise_first_cause(None)


def _fail_apart(folder, kind, places):
    interrupts.PATIENCE = 1.0
    expected = state(train(ddp(), epochs=2, max_steps=3))
    on_first_rank(lambda: torch.save(expected, f"{folder}.expected"))
    callbacks = [ModelCheckpoint(folder, save_last="link", save_on_exception=True), ExactResume()]
    with pytest.raises((ArithmeticError, RuntimeError), match="the first cause"):
        train(strategy(kind), partial(FailingAt, places), epochs=2, callbacks=callbacks)
    os._exit(7)


@pytest.mark.parametrize(
    ("kind", "places", "size"),
    [
        ("sharded", {0: "backward"}, 2),
        ("full", {0: "end of batch", 1: "end of batch"}, 3),
    ],
    ids=str,
)
def test_rank_zero_saves_what_ddp_would_when_the_others_are_elsewhere(kind, places, size, tmp_path):
    assert run_ranks(_fail_apart, size, tmp_path, tmp_path / "run", kind, places) == [7] * size
    saved, expected = saved_state(load_checkpoint(tmp_path / "run/last.ckpt")), torch.load(tmp_path / "run.expected")
    for side in (saved, expected):  # the fourth forward may have moved the statistics
        side["weights"] = {key: value for key, value in side["weights"].items() if "net.norm." not in key}
    assert_close(saved, expected)


def test_exception_on_another_rank_alone_leaves_the_earlier_checkpoint(tmp_path):
    assert run_ranks(_fail_apart, 2, tmp_path, tmp_path / "run", "sharded", {1: "batch"}) == [7, 7]
    assert sorted(os.listdir(tmp_path / "run")) == ["epoch=0-step=2.ckpt", "last.ckpt"]
    assert load_checkpoint(tmp_path / "run/last.ckpt")["global_step"] == 2


@pytest.mark.parametrize(("ranks", "whole"), [((0, 1), True), ((0,), True), ((1,), False)])
@distributed(2)
def test_save_from_a_signal_handler_is_whole_or_skipped(ranks, whole, tmp_path):
    fitter = trainer(strategy("sharded"), max_epochs=2)
    fitter.callbacks.append(Trouble(ranks, lambda _: signal.raise_signal(signal.SIGUSR2)))
    before = signal.signal(signal.SIGUSR2, lambda *_: fitter.save_checkpoint(tmp_path / "a"))
    messages = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interrupts, "PATIENCE", 20 if len(ranks) == 2 else 0.2)
        patch.setattr("lightning_fsdp_ext.integration.checkpointing.log.warning", messages.append)
        fitter.fit(build(Run), loader(2), loader(1))
    signal.signal(signal.SIGUSR2, before)
    assert_same(state(fitter), state(train(strategy("sharded"), epochs=2)))
    if whole:
        assert load_checkpoint(tmp_path / "a")["global_step"] == 3 and not messages
    else:
        assert not os.listdir(tmp_path) and ["skipped" in text for text in messages] == [True] * dist.get_rank()
