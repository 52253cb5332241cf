import random

import pytest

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
        for number, cut in enumerate(layout.specs):
            assert cut.offset % ALIGNMENT == 0
            flat[cut.offset : cut.offset + cut.numel] = [(number, index) for index in range(cut.numel)]
        assert [i for gap in layout.gaps() for i in gap] == [i for i, item in enumerate(flat) if item is None]
        for number, cut in enumerate(layout.specs):
            values = [(number, index) for index in range(numels[number])]
            pieces = [flat[rank * layout.shard_size :][cut.in_shard(rank)] for rank in range(ranks)]
            assert pieces == [values[cut.span(rank)] for rank in range(ranks)]
            assert [item for piece in pieces for item in piece] == values
            assert list(cut.holders()) == [rank for rank in range(ranks) if pieces[rank]]
