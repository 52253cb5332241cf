import itertools
import random

import pytest

from lightning_fsdp_ext.checkpoint.boxes import boxes
from lightning_fsdp_ext.engine.layout import ALIGNMENT, Layout


@pytest.mark.parametrize("seed", range(5))
def test_pieces_tile_tensors_and_shards(seed):
    rng = random.Random(seed)
    for _ in range(40):
        numels = [rng.choice([1, 2, 63, 64, 65, rng.randint(1, 900)]) for _ in range(rng.randint(1, 6))]
        ranks = rng.randint(1, 9)
        layout = Layout(numels, ranks)
        assert layout.shard_size * ranks == layout.size and layout.shard_size % ALIGNMENT == 0
        assert layout.size < sum(numels) + ALIGNMENT * (len(numels) + ranks)
        flat = [None] * layout.size
        for number, cut in enumerate(layout.cuts):
            assert cut.offset % ALIGNMENT == 0
            flat[cut.offset : cut.offset + cut.numel] = [(number, index) for index in range(cut.numel)]
        assert [i for gap in layout.gaps() for i in gap] == [i for i, item in enumerate(flat) if item is None]
        for number, cut in enumerate(layout.cuts):
            values = [(number, index) for index in range(numels[number])]
            pieces = [flat[rank * layout.shard_size :][cut.in_shard(rank)] for rank in range(ranks)]
            assert pieces == [values[cut.span(rank)] for rank in range(ranks)]
            assert [item for piece in pieces for item in piece] == values
            assert list(cut.holders()) == [rank for rank in range(ranks) if pieces[rank]]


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
