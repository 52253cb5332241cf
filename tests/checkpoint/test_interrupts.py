"""A save that an exception or a signal asks for is whole or skipped, and never hangs."""

import contextlib
import os
import signal

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

from lightning_fsdp_ext import load_checkpoint
from tests.support.checkpoints import (
    FORMATS,
    Trouble,
    assert_same,
    raise_first_cause,
    saved_state,
    state,
    strategy,
    train,
)
from tests.support.harness import distributed
from tests.support.parity import Task, build, loader, trainer


@FORMATS
@distributed(2)
def test_exception_on_all_ranks_saves_a_whole_checkpoint(kind, tmp_path):
    callbacks = [Trouble((0, 1), raise_first_cause), ModelCheckpoint(tmp_path, save_last=True, save_on_exception=True)]
    with pytest.raises(ArithmeticError):
        train(strategy(kind), epochs=2, callbacks=callbacks)
    saved = saved_state(load_checkpoint(tmp_path / "last.ckpt"))
    expected = state(train(strategy(kind), epochs=2, max_steps=3))
    for side in (saved, expected):  # the fourth forward has moved the statistics
        side["weights"] = {key: value for key, value in side["weights"].items() if "net.norm." not in key}
    assert_same(saved, expected)


class Torn(torch.optim.SGD):
    def step(self, closure):
        closure()
        self.param_groups[0]["params"][0].detach().add_(1)
        raise ArithmeticError


@distributed(2)
@pytest.mark.filterwarnings("ignore:`?.fit.ckpt_path=")
def test_half_an_optimizer_step_is_not_saved(tmp_path):
    with pytest.raises(ArithmeticError):
        train(strategy("full"), lambda: Task(optimizer=Torn), callbacks=[OnExceptionCheckpoint(tmp_path)])
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("how", ["exception", "signal"])
@distributed(2)
@pytest.mark.filterwarnings("ignore:`?.fit.ckpt_path=")
def test_a_checkpointed_block_is_the_users_code(how, tmp_path):
    def strike(*args):
        if module.global_step == 1 and not (tmp_path / "on_exception.ckpt").exists():
            signal.raise_signal(signal.SIGUSR2) if how == "signal" else raise_first_cause(None)

    module = build()
    module.net.blocks[1].up.register_forward_hook(strike)
    saver = [OnExceptionCheckpoint(tmp_path)] * (how == "exception")
    fitter = trainer(
        strategy("full", activation_checkpointing_policy="auto"), callbacks=saver, enable_checkpointing=bool(saver)
    )
    before = signal.signal(signal.SIGUSR2, lambda *_: fitter.save_checkpoint(tmp_path / "on_exception.ckpt"))
    with contextlib.suppress(ArithmeticError):
        fitter.fit(module, loader())
    signal.signal(signal.SIGUSR2, before)
    assert load_checkpoint(tmp_path / "on_exception.ckpt")["global_step"] == 1


@distributed(2)
@pytest.mark.filterwarnings("ignore:`?.fit.ckpt_path=")
def test_a_backward_that_has_updated_some_units_is_not_saved(tmp_path):
    module = build()
    module.net.blocks[0].up.register_full_backward_hook(lambda *_: raise_first_cause(None))
    fitter = trainer(
        strategy("full", step_in_backward=True), callbacks=OnExceptionCheckpoint(tmp_path), enable_checkpointing=True
    )
    with pytest.raises(ArithmeticError):
        fitter.fit(module, loader())
    assert not os.listdir(tmp_path)
