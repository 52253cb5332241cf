"""The schedule alone, with threads as ranks."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from lightning_fsdp_ext.engine.comm.requests import Collective, Request
from lightning_fsdp_ext.engine.comm.schedule import RanksDisagree, Schedule
from lightning_fsdp_ext.engine.comm.sync_points import Patience, SyncPoint
from lightning_fsdp_ext.engine.guard.failures import Failures
from lightning_fsdp_ext.engine.guard.threads import Threads


class Control:
    def __init__(self, rank, barrier, board):
        self.rank, self.barrier, self.board, self.size = rank, barrier, board, len(board)

    def all_gather_object(self, value):
        self.board[self.rank] = value
        self.barrier.wait()
        values = list(self.board)
        self.barrier.wait()
        return values

    def all_reduce_max(self, values):
        return list(map(max, *self.all_gather_object(values)))


def requests(count):
    return [Request(Collective(number, "a test")) for number in range(1, count + 1)]


def optional(name):
    return SyncPoint(name, Patience.ORDINARY)


class Service:
    def __init__(self, schedule, launched):
        self.launched = launched
        self.collective = schedule.registry.register(self.launch, "a test")

    def launch(self, wanted, variant):
        self.launched.append(Request(self.collective, variant))
        return self.launched[-1], wanted


def monitor():
    failures = Failures(store=None)
    return SimpleNamespace(activity=0, rounds=0, launched=0, issued=0, threads=Threads(), failures=failures)


def simulate(ranks, program, count=12):
    """Run `program(rank, schedule)` on each rank, and check that all launch the same collectives in one order."""
    barrier, board = threading.Barrier(ranks, timeout=20), [None] * ranks

    def run(rank):
        schedule, launched = Schedule(Control(rank, barrier, board), monitor()), []
        services = [Service(schedule, launched) for _ in range(count)]
        result = program(rank, schedule)
        schedule.sync(SyncPoint("the end"))
        del services
        return result, launched

    with ThreadPoolExecutor(ranks) as pool:
        results, orders = zip(*pool.map(run, range(ranks)), strict=True)
    assert all(order == orders[0] for order in orders)
    return results, orders[0]


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_agree_on_one_order_and_every_request_is_answered(seed):
    def program(rank, schedule):
        shared, own = random.Random(seed), random.Random(seed * 100 + rank)
        usual = [each._replace(variant=shared.randrange(3)) for each in shared.choices(requests(12), k=8)]
        for step in range(8):
            for backward in (False, True):
                order = usual[::-1] if backward else list(usual)
                if own.random() < 0.3:
                    order = own.sample(order, own.randint(0, 8))
                for request in order:
                    assert schedule.launch(request, backward=backward, context=backward) == (request, True)
                    if own.random() < 0.05:
                        schedule.launch(own.choice(requests(12))._replace(variant=own.randrange(3)))
                    if own.random() < 0.05:
                        assert not schedule.try_sync(optional(f"alone on rank {rank}"))
                assert schedule.sync(SyncPoint(f"step {step}"), rank) == (0, schedule.control.size - 1)

    simulate(2 + seed % 4, program)


def test_forecasts_make_alike_ranks_cheap_and_send_nothing_extra():
    def program(rank, schedule):
        for _ in range(5):
            before = schedule.rounds
            for request in requests(32):
                schedule.launch(request, context="forward")
            schedule.sync(SyncPoint("step"))
        return schedule.rounds - before

    rounds, order = simulate(3, program, count=32)
    assert rounds == (2, 2, 2)
    assert order == requests(32) * 5


def test_a_rank_that_is_behind_still_counts_as_together():
    def program(rank, schedule):
        for request in requests(3 * rank):
            schedule.launch(request)
        return bool(schedule.try_sync(optional("a norm")))

    assert simulate(3, program)[0] == (True, True, True)


def test_different_sync_points_raise_on_every_rank_with_names_and_remedies():
    def program(rank, schedule):
        with pytest.raises(RanksDisagree, match=r"rank 0: a write. Write everywhere.\n  rank 1, 2: a barrier"):
            schedule.sync(SyncPoint("a barrier") if rank else SyncPoint("a write", remedy="Write everywhere."))

    simulate(3, program)
