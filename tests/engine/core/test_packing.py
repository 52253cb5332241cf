"""Flat buffers of any sizes and dtypes pass through one collective's rows unchanged."""

import random
from functools import partial

import pytest
import torch

from lightning_fsdp_ext.engine.core.packing import WORD, Packing
from lightning_fsdp_ext.engine.layout import ALIGNMENT

DTYPES = [torch.bfloat16, torch.float32, torch.float64, torch.uint8]


def junk(numel, dtype):
    return torch.full((numel,), -1, dtype=dtype)


def draw(seed, ranks):
    """Whole flat buffers, and each rank's packing. One is up to 3000 times the others, to meet each way to copy."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    sizes = [ALIGNMENT * rng.randint(1, 3) for _ in range(rng.randint(1, 4))]
    sizes[rng.randrange(len(sizes))] *= int(3000 ** rng.random())
    dtypes = [rng.choice(DTYPES) for _ in sizes]
    flats = [
        torch.randint(256, (ranks * size * dtype.itemsize,), generator=generator, dtype=torch.uint8).view(dtype)
        for size, dtype in zip(sizes, dtypes, strict=True)
    ]
    return flats, [Packing(sizes, dtypes, ranks, rank) for rank in range(ranks)]


def same(first, second):
    return first.dtype == second.dtype and torch.equal(first.view(torch.uint8), second.view(torch.uint8))


@pytest.mark.parametrize("ranks", [1, 2, 3, 8, 19])
def test_a_gather_gives_the_flat_buffers_and_a_reduce_the_shards(ranks):
    for seed in range(40):
        flats, packings = draw(seed, ranks)
        gathered = junk(ranks * packings[0].row, packings[0].word)
        packed = packings[0].pack([partial(torch.Tensor.copy_, other=flat) for flat in flats], junk)
        for rank, packing in enumerate(packings):
            shards = [flat.chunk(ranks)[rank] for flat in flats]
            for _, part, in_row in packing.pairs(shards, gathered.chunk(ranks)[rank]):
                in_row.copy_(part)
            received = [torch.zeros_like(shard) for shard in shards]
            for _, part, in_row in packing.pairs(received, packed.chunk(ranks)[rank]):
                part.copy_(in_row)
            assert all(map(same, received, shards)), seed
        assert gathered.nbytes == sum(flat.nbytes for flat in flats)
        assert all(map(same, packings[-1].unpack(gathered, junk), flats)), seed


def test_a_large_flat_buffer_stays_where_the_collective_put_it():
    packing = Packing([ALIGNMENT, 1000 * ALIGNMENT], [torch.float32, torch.bfloat16], 8, 0)
    rows = junk(8 * packing.row, WORD)
    assert packing.unpack(rows, junk)[1].data_ptr() == rows.data_ptr()
