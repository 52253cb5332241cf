"""The notice that ranks wait for the network. A stand-in for the clock sets how long each wait lasts."""

from functools import partial
from unittest import mock

import pytest
import torch.distributed as dist

from lightning_fsdp_ext.engine.comm.transport import Transport
from lightning_fsdp_ext.engine.compat import device
from tests.support.harness import distributed
from tests.support.parity import Task, build, loader, logged, ours, trainer


def notices(wait, strategy=ours, **options):
    """Compute takes one second a batch."""
    clock, attempt = mock.Mock(now=0.0), Transport._attempt
    clock.perf_counter = lambda: clock.now

    def slow(self, action, *args):
        clock.now += 0 if args else wait
        return attempt(self, action, *args)

    class Timed(Task):
        def on_before_backward(self, loss):
            clock.now += 1

    with mock.patch.object(device, "time", clock), mock.patch.object(Transport, "_attempt", slow):
        said = logged(lambda: trainer(strategy(), **options).fit(build(Timed), loader(18)))
    return [text for text in said if "wait" in text]


@distributed(ranks=2, transports=["collective"])
@pytest.mark.parametrize(("wait", "count"), [(0.01, 0), (1, 1)])
def test_it_comes_once_and_only_above_a_third(wait, count):
    said = notices(wait)
    assert len(said) == count * (dist.get_rank() == 0)
    assert all("% of the time. gather_budget='auto'" in text and "accumulation" not in text for text in said)


@distributed(ranks=2, transports=["collective"])
def test_it_names_what_is_left_to_try():
    said = notices(1, partial(ours, gather_budget="1GB"), accumulate_grad_batches=2)
    assert dist.get_rank() or ("accumulation='local'" in said[0] and "gather_budget" not in said[0])


@distributed(ranks=2, transports=["collective"])
def test_waiting_for_a_slower_rank_is_not_waiting_for_the_wire():
    assert notices(1 if dist.get_rank() == 0 else 0.01) == []
