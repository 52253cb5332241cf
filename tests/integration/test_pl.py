"""The `pytorch_lightning` copy of Lightning."""

import pytorch_lightning as pl
import torch.distributed as dist
from lightning_fsdp_ext.pl.callbacks import GradientMonitor

from tests.support.harness import distributed
from tests.support.parity import ADAMW, Net, assert_close, build, is_sharded, loader, weights


class Task(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch):
        return (self.net(batch[0]) - batch[1]).square().mean()

    def configure_optimizers(self):
        return ADAMW(self.parameters())


@distributed(ranks=2)
def test_parity_a_callback_and_resume(tmp_path):
    def run(strategy):
        results = []
        for epochs, path in ((1, None), (2, tmp_path / f"{strategy}.ckpt")):
            options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
            options.update(devices=dist.get_world_size(), callbacks=GradientMonitor(1), gradient_clip_val=0.5)
            module, trainer = (
                build(Task),
                pl.Trainer(accelerator="cpu", strategy=strategy, max_epochs=epochs, **options),
            )
            trainer.fit(module, loader(), ckpt_path=path)
            trainer.save_checkpoint(tmp_path / f"{strategy}.ckpt")
            results.append((weights(module), trainer.callback_metrics["grad_norm/total"]))
        assert is_sharded(module.net.stem.weight) == (strategy == "fsdp_ext")
        return results

    assert_close(run("fsdp_ext"), run("ddp"))
