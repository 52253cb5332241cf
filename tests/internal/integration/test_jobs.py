"""A job in which a rank is blocked inside the transport, and one that runs for long."""

import gc
import os
import sys
import threading

import pytest
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO

from lightning_fsdp_ext.engine.comm.transport import Transport
from lightning_fsdp_ext.engine.guard import failures
from tests.support import scenario
from tests.support.harness import distributed
from tests.support.jobs import resources, run_forked
from tests.support.parity import build, loader, ours, trainer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and uses the interface 'lo'")


def blocked_as_on_nccl(folder, detail):
    """No closed socket wakes a rank that waits for a kernel, and the one that fails may well linger."""
    failures.POLL, failures.GRACE, failures.LAST_CHANCE = 0.2, 0.5, 0.5
    module, failing, gather = scenario.seeded(), int(detail), Transport._finish

    def finish(*args):
        if module.global_step == 2 and module.global_rank != failing:
            threading.Event().wait()
        gather(*args)

    def strike(*args):
        if module.global_step == 2 and module.global_rank == failing:
            raise ZeroDivisionError("the first cause")

    Transport._finish = finish
    module.net.stem.register_forward_hook(strike)
    scenario.fit(folder, module, ours())


@pytest.mark.parametrize("failing", [0, 1])
def test_a_rank_that_is_blocked_as_on_nccl_ends_and_names_the_one_that_failed(failing, tmp_path):
    statuses, log = run_forked(tmp_path, blocked_as_on_nccl, str(failing))
    assert statuses == [1, 1]
    assert f"rank {failing} failed with ZeroDivisionError: the first cause\nThis rank is blocked" in log, log


@distributed(ranks=2, transports=["collective", "direct"])
@pytest.mark.parametrize("kind", [None, "sharded"])
def test_a_long_run_does_not_grow(kind, tmp_path):
    """SOAK_STEPS=2000 is the long version."""
    epochs, counts, objects = int(os.environ.get("SOAK_STEPS", 100)) // 20, [], []

    def measure(trainer, module):
        gc.collect()  # the models of earlier tests go on serving until all ranks have dropped them
        if trainer.current_epoch in (2, epochs - 1):
            trainer.strategy._checkpointer.finish()
            counts.append(resources(module))
            objects.append(len(gc.get_objects()))

    callbacks = [ModelCheckpoint(tmp_path), LambdaCallback(on_train_epoch_start=measure)]
    options = {"plugins": AsyncCheckpointIO()} if kind else {}
    chosen = ours(state_dict_type=kind or "full")
    fitter = trainer(chosen, max_epochs=epochs, callbacks=callbacks, enable_checkpointing=True, **options)
    fitter.fit(build(), loader(20), loader(2))
    assert counts[0] == counts[1], counts
    assert objects[1] - objects[0] < 50, objects
