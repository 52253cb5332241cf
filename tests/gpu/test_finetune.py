"""The fine-tuning example on GPUs: bf16-mixed, over NCCL."""

from unittest import mock

import pytest
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from tests.support.commands import metrics
from tests.support.finetune import EPOCHS, PROMPT, exported, fit
from tests.support.harness import on_gpus
from tests.support.parity import assert_close, placement

pytest_plugins = ["tests.support.finetune"]


@on_gpus()
@pytest.mark.parametrize("mode", ["finetune", "lora"])
@pytest.mark.filterwarnings("ignore:The dirpath has changed")
def test_it_trains_saves_resumes_and_samples_as_under_ddp(mode, tiny, text, tmp_path):
    def run(name, *args):
        where = [f"--trainer.{key}={value}" for key, value in placement().items()]
        with mock.patch.object(DistributedSampler, "set_epoch"):  # Lightning shuffles a resumed epoch as the first
            samples = fit(mode, tiny, text, tmp_path / name, *EPOCHS, *where, "--trainer.precision=bf16-mixed", *args)
        return samples, metrics(tmp_path / name)["loss"], exported(tmp_path / name)

    each_epoch = [f"dirpath={tmp_path}", "filename={epoch}", "save_top_k=-1", "save_on_train_epoch_end=true"]
    saving = ["--trainer.callbacks+=ModelCheckpoint", *(f"--trainer.callbacks.{option}" for option in each_epoch)]
    expected_samples, expected_losses, _ = run("ddp", "--trainer.strategy=ddp")
    samples, losses, weights = run("ours", *saving)
    assert len(losses) == 4
    assert_close(losses, expected_losses)
    assert samples == expected_samples
    assert dist.get_rank() or (samples and all(sample.startswith(PROMPT) for sample in samples))
    _, resumed_losses, resumed_weights = run("resumed", f"--ckpt_path={tmp_path / 'epoch=0.ckpt'}")
    assert_close(resumed_losses, losses[2:])
    assert_close(resumed_weights, weights)
