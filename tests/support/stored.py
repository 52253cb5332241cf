"""The files that earlier releases wrote, and the names that a pickle may hold."""

import io
import pickle
from pathlib import Path

import torch

from tests.support.parity import trainer

FIXTURE = Path(__file__).parents[1] / "checkpoint" / "fixtures" / "v1-objects.pt"


def load(name):
    """The `v2-*` files were written by release 3fdcd3d."""
    return torch.load(FIXTURE.with_name(name), weights_only=False)


def fitted(module, strategy, path=None, **options):
    fitter = trainer(strategy, **options)
    fitter.fit(module, ckpt_path=path, weights_only=False)
    return fitter


PACKAGES = ("lightning_fsdp_ext", "lightning_fsdp_ext.pl")
# Users' files hold these names. Add to them, but never change or remove one.
STABLE_NAMES = {
    "lightning_fsdp_ext.options.MixedPrecisionPolicy",
    *(f"lightning_fsdp_ext.pickled.{name}" for name in ("HeatMap", "Histogram", "Inert", "Statistics")),
    *(
        f"{package}.{name}"
        for package in PACKAGES
        for name in (
            "FSDPExtStrategy",
            "callbacks.BatchSizeFinder",
            "callbacks.ExactResume",
            "callbacks.GradientMonitor",
            "fabric.FSDPExtStrategy",
            "pickled.JointUpdate",
            "pickled.PlainModule",
            "pickled.Point",
            "pickled.SpawnLauncher",
            "pickled.SyncControl",
            "pickled.clip_grad_norm_",
            "pickled.clip_gradients",
            "pickled.link_checkpoint",
            "pickled.no_sync",
            "pickled.set_up_average",
        )
    ),
}


def our_names_in(value):
    """The package's classes and functions that a pickle of `value` names. The pickle must also open."""
    names = set()

    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    Recording(io.BytesIO(pickle.dumps(value))).load()
    return {name for name in names if name.startswith("lightning_fsdp_ext")}
