"""A user's script, for tests of whole jobs: python -m tests.support.scenario NAME FOLDER [DETAIL]."""

import os
import signal
import sys
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

from tests.support.parity import Task, ours, weights

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def data():
    generator = torch.Generator().manual_seed(7)
    return DataLoader(TensorDataset(*(torch.randn(32, n, generator=generator) for n in (5, 3))), batch_size=4)


def seeded(make=Task):
    torch.manual_seed(0)
    return make()


def fit(folder, module, strategy, *callbacks, devices=2, ckpt_path=None, **options):
    last = ModelCheckpoint(folder, save_last=True)
    trainer = L.Trainer(
        strategy=strategy, devices=devices, max_epochs=3, callbacks=[last, *callbacks], **QUIET, **options
    )
    trainer.fit(module, data(), ckpt_path=ckpt_path)
    return trainer


def fault(folder, detail):
    """In the second epoch, something goes wrong on one rank."""
    kind, phase, rank = detail.split(":")
    module = seeded()

    def strike(*args):
        if module.global_step == 5 and module.global_rank == int(rank):
            (folder / "struck").touch()
            if kind == "exception":
                raise ZeroDivisionError("the first cause")
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
            os.kill(os.getpid(), getattr(signal, kind))

    def arm(trainer, _):
        (folder / f"pid{module.global_rank}").write_text(str(os.getpid()))
        layer = module.net.blocks[1].up
        hooks = {"forward": layer.register_forward_hook, "backward": layer.register_full_backward_hook}
        hooks.get(phase, trainer.optimizers[0].register_step_post_hook)(strike)

    fit(folder, module, ours(), LambdaCallback(on_train_start=arm))
    (folder / "finished").touch()


def second_timeout(folder, detail):
    first, second = (timedelta(seconds=float(text)) for text in detail.split(":"))
    fit(folder / "a", seeded(), ours(timeout=first))
    dawdle = LambdaCallback(on_train_start=lambda trainer, _: time.sleep(4 * trainer.global_rank))
    fit(folder / "b", seeded(), ours(timeout=second), dawdle)


def save_on_rank_zero(folder, detail):
    module = seeded()
    trainer = fit(folder, module, ours())
    if trainer.is_global_zero:
        time.sleep(1)  # the other rank reaches its exit
        torch.save(module.state_dict(), folder / "weights.pt")
    if detail == "destroy":
        dist.destroy_process_group()


def unseen_collective(folder, detail):
    def diverge(trainer, module):
        if trainer.is_global_zero:
            module.net.stem.weight.detach().cpu()
        else:
            time.sleep(5)  # as good as a collective that the engine cannot see

    fit(folder, seeded(), ours(timeout=timedelta(seconds=3)), LambdaCallback(on_train_epoch_end=diverge))


class Late(Task):
    def __init__(self):
        super().__init__(net=lambda: None)

    def configure_model(self):
        self.net = self.net or seeded().net


def workers(folder, detail):
    """The parent gets the trained weights, also of layers built in configure_model."""
    module = Late()
    trainer = fit(folder, module, detail)
    if detail != "fsdp_ext_spawn":  # whose workers take seconds to start
        assert trainer.validate(module, data(), verbose=False)[0]["val"] > 0
    torch.save(weights(module), folder / "weights.pt")


def nodes(folder, detail):
    """Under torchrun, a worker dies once, and the restarted job resumes."""

    def die_once(trainer, module, *args):
        if trainer.global_step == 6 and trainer.global_rank == 1 and not (folder / "struck").exists():
            (folder / "struck").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def note(trainer, module):
        (folder / f"start{trainer.global_rank}").write_text(str(trainer.global_step))

    module = seeded()
    callback = LambdaCallback(on_train_batch_end=die_once, on_train_start=note)
    trainer = partial(fit, devices=1, num_nodes=2, ckpt_path="last")(folder, module, ours(), callback)
    if trainer.is_global_zero:
        torch.save(module.state_dict(), folder / "weights.pt")


if __name__ == "__main__":
    name, folder, detail = [*sys.argv[1:], ""][:3]
    globals()[name](Path(folder), detail)
