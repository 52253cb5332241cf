"""GradientMonitor's picture."""

import math
import sys

import pytest
from matplotlib.figure import Figure
from torch import nn

from lightning_fsdp_ext.callbacks import GradientMonitor
from tests.support.monitoring import Poison, has_red, one_device
from tests.support.parity import Task

FORMULA = r"$\nonsense_{$"


@pytest.fixture
def figures(monkeypatch):
    saved, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: (saved.append(self), save(self, *a, **k)))
    return saved


def test_it_shows_the_logged_norms_under_their_names_as_text(tmp_path, figures):
    module = Task()
    module.add_module(FORMULA, nn.Linear(3, 3))
    module.net.register_forward_hook(lambda net, args, output: module.get_submodule(FORMULA)(output))
    _, logs = one_device(module, [GradientMonitor(1, per="block", heat_map=True)], tmp_path)
    axes = figures[0].axes[0]
    names = [label.get_text() for label in axes.get_yticklabels()]
    assert names == ["net.stem", "net.blocks.0", "net.blocks.1", "net.blocks.2", "net.head", FORMULA]
    assert axes.collections[0].get_array().tolist() == [[logs[s][f"grad_norm/{n}"] for s in range(4)] for n in names]
    assert not has_red(tmp_path)


def test_a_run_that_fails_leaves_a_picture_of_its_fault(tmp_path):
    callbacks = [Poison({"net.head.bias": math.nan}, {2}), GradientMonitor(on_non_finite="raise", heat_map=True)]
    with pytest.raises(FloatingPointError):
        one_device(Task(), callbacks, tmp_path)
    assert has_red(tmp_path)


def test_a_run_too_short_to_log_says_so(tmp_path):
    with pytest.warns(UserWarning, match="No heat map was drawn"):
        one_device(Task(), [GradientMonitor(heat_map=True)], tmp_path)


def test_without_matplotlib_the_error_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    GradientMonitor()
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[plot\]"'):
        GradientMonitor(heat_map=True)
