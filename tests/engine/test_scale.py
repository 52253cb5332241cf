"""Work and memory grow no faster than the units, and hardly with the ranks. It counts, and times nothing."""

import functools
import gc
import sys
from typing import NamedTuple

import pytest

from benchmarks import scale, traffic
from lightning_fsdp_ext.engine.comm.forecast import LENGTH as FORECAST
from lightning_fsdp_ext.engine.world import World

# A request's bookkeeping grows until a pass is as long as the schedule's forecast, so the counts start there.
BLOCKS = FORECAST
FEW_RANKS, MANY_RANKS = 8, 4096


class Work(NamedTuple):
    start: int  # lines
    step: int
    rounds: int


def lines_run(action):
    """Lines of Python, and not calls, so that a loop that calls nothing counts too."""
    count, outer = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace

    gc.collect()  # or the finalizers of an earlier model would be counted
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(outer)
    return count


@pytest.fixture(scope="module", autouse=True)
def first_run():
    scale.run_once()


@functools.cache
def work(blocks, ranks):
    with scale.fake_world(ranks):
        scale.make_groups()
        training = scale.Training(blocks)
        start = lines_run(training.shard)
        assert len(training.engine.runtime.units) == blocks and training.engine.mesh.shard_group.size == ranks
        for _ in range(scale.WARMUP):
            training.step()
        before = World.get().schedule.rounds
        return Work(start, lines_run(training.step), World.get().schedule.rounds - before)


@functools.cache
def retained(blocks, ranks):
    with scale.fake_world(ranks):
        scale.make_groups()
        return scale.retained(blocks)


@pytest.mark.parametrize("phase", ["start", "step"])
def test_each_further_unit_costs_the_same(phase):
    one, two, three = (getattr(work(times * BLOCKS, FEW_RANKS), phase) for times in (1, 2, 3))
    # One line for each pair of units would add 2 * BLOCKS**2.
    assert one < two and (three - two) - (two - one) < BLOCKS**2 / 2


@pytest.mark.parametrize("phase", ["start", "step"])
def test_a_further_rank_costs_less_than_a_line(phase):
    few, many = (getattr(work(BLOCKS, ranks), phase) for ranks in (FEW_RANKS, MANY_RANKS))
    assert many - few < MANY_RANKS - FEW_RANKS


def test_rounds_are_few_and_the_same_for_any_number_of_ranks():
    assert work(BLOCKS, MANY_RANKS).rounds == work(BLOCKS, FEW_RANKS).rounds > 0
    assert work(3 * BLOCKS, FEW_RANKS).rounds < 3 * BLOCKS / 10


@pytest.mark.parametrize("kind", scale.Retained._fields)
def test_memory_grows_with_the_units_and_not_with_the_ranks(kind):
    sizes = (16, FEW_RANKS), (64, FEW_RANKS), (16, MANY_RANKS)
    base, more_units, more_ranks = (getattr(retained(*size), kind) for size in sizes)
    assert base < more_units <= 1.15 * 4 * base  # room for the forecasts, which are still growing
    # One byte for each rank and unit would add a tenth or more.
    assert more_ranks <= 1.05 * base


def test_messages_sockets_and_files_grow_with_the_logarithm_of_the_ranks():
    few, many = traffic.count(8), traffic.count(512)
    assert all(few) and many.step_messages == 3 * few.step_messages and many.save_messages == 3 * few.save_messages
    assert (many.peers, many.stall_store_calls, many.load_files) == (2 * 9 - 1, few.stall_store_calls, 1)
