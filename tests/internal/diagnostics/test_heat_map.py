"""The columns behind GradientMonitor's picture."""

import math

import pytest

from lightning_fsdp_ext.diagnostics.heat_map import MAX_COLUMNS, HeatMap
from tests.support.monitoring import has_red


def test_a_long_run_keeps_its_spikes_in_bounded_memory():
    picture = HeatMap()
    for step in range(4 * MAX_COLUMNS):
        picture.add(step, {"block": {5: 9.0, 1501: math.nan}.get(step, 1.0)})
    assert [step for step, _ in picture.columns] == list(range(3, 4 * MAX_COLUMNS, 4))
    assert {step: norms["block"] for step, norms in picture.columns if norms["block"] != 1} == {7: 9, 1503: math.inf}


@pytest.mark.parametrize("norm", [0.0, 1.0, math.nan])
def test_a_single_cell_is_drawn(norm, tmp_path):
    picture = HeatMap()
    picture.add(0, {"block": norm})
    with open(tmp_path / "gradient_flow.png", "wb") as file:
        picture.draw(file)
    assert has_red(tmp_path) == math.isnan(norm)
