"""A local shard as rectangular chunks."""

import itertools
import random

import pytest

from lightning_fsdp_ext.checkpoint.boxes import boxes


@pytest.mark.parametrize("seed", range(5))
def test_boxes_spell_out_a_flat_range(seed):
    rng = random.Random(seed)
    for _ in range(200):
        shape = [rng.randint(1, 5) for _ in range(rng.randint(0, 4))]
        indices = list(itertools.product(*map(range, shape)))
        span = slice(*sorted(rng.randint(0, len(indices)) for _ in range(2)))
        found = boxes(shape, span)
        ranges = [[range(start, start + size) for start, size in zip(*box, strict=True)] for box in found]
        assert [index for box in ranges for index in itertools.product(*box)] == indices[span]
        assert len(found) <= max(1, 2 * len(shape) - 1)
