"""Rank zero saves the weights long after the other ranks have run out of work."""

import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback

from tests.support.checkpoints import run_ranks
from tests.support.parity import assert_close, build, ddp, loader, ours, trainer, weights

TIMEOUT = 2.0  # seconds


def _work_alone(*args):
    if dist.get_rank() == 0:
        time.sleep(TIMEOUT + 0.5)


def _job(folder):
    sys.last_value = NameError("a typo in an earlier cell of the notebook")
    trainer(ddp()).fit(expected := build(), loader(2))
    fitter = trainer(ours(timeout=timedelta(seconds=TIMEOUT)), callbacks=LambdaCallback(on_train_end=_work_alone))
    fitter.fit(module := build(), loader(2))
    _work_alone()
    if dist.get_rank() == 0:
        torch.save((module.state_dict(), weights(expected)), folder / "weights.pt")
    os._exit(0)


def test_neither_the_timeout_nor_an_earlier_error_sends_the_others_home(tmp_path):
    assert run_ranks(_job, 2, tmp_path, tmp_path) == [0, 0]
    assert_close(*map(dict, torch.load(tmp_path / "weights.pt")))
