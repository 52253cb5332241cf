"""The phase and the state of gradients, as a step goes through them."""

from contextlib import ExitStack

import pytest
import torch

from lightning_fsdp_ext import summon_full_params
from lightning_fsdp_ext.engine.optim.step import adapt
from lightning_fsdp_ext.engine.state import Phase, Phases
from tests.support.harness import distributed
from tests.support.internals import twins
from tests.support.steps import loss_of, run


@distributed(ranks=2)
def test_the_phases_of_a_step():
    module, engine, _ = twins(checkpointed=("blocks.1",))
    seen = []

    def note(what):
        seen.append((what, engine.world.phases.current.value))

    class Noting(torch.optim.Optimizer):
        def step(self, closure):
            closure()
            note("update")

    def closure():
        note("closure")
        loss_of(module, 0).backward()

    module.blocks[1].up.register_forward_hook(lambda *_: note("layer"))
    optimizer = Noting(module.parameters(), {})
    adapt(optimizer, engine.world)
    optimizer.step(closure)
    with summon_full_params(module):
        note("summon")
    note("after")
    assert seen == [
        *[("closure", "idle"), ("layer", "forward"), ("layer", "backward"), ("update", "stepping")],
        *[("summon", "summoned"), ("after", "idle")],
    ]


def test_phases_that_end_out_of_order_leave_none_behind():
    phases = Phases()
    with ExitStack() as inner:
        with phases.begin(Phase.STEPPING):
            inner.enter_context(phases.begin(Phase.FORWARD))
        assert phases.current is Phase.FORWARD
    assert phases.current is Phase.IDLE


def test_a_backward_that_raises_is_over():
    phases, calls, x = Phases(), [], torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: phases.after_backward(lambda: calls.append(phases.running_pass is not None)))
    with x.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        x.sum().backward()
    assert phases.running_pass is None
    x.sum().backward()
    assert calls == [True] and phases.running_pass is None


@distributed(ranks=2)
@pytest.mark.parametrize(
    ("settings", "in_window"),
    [({}, "complete"), ({}, "held"), ({"shards": 1}, "unaveraged")],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:A gradient is read inside an accumulation window")
def test_the_states_of_gradients_in_an_accumulation_window(settings, in_window):
    module, engine, _ = twins(**settings)
    engine.reducer.accumulates_locally = in_window == "held"  # as a gather budget may choose
    seen = []

    def note(*args):
        (state,) = {bucket.state.value for bucket in engine.runtime.buckets}
        seen.append(state)

    with engine.no_sync():
        run(module, 0)
        note()
        module.head.weight.grad.cpu()  # a read finishes that bucket
        assert engine.runtime.buckets[0].state.value == "complete"
        run(module, 1)
        note()
    with module.stem.weight.register_hook(note):
        run(module, 2)
    note()
    assert seen == [in_window, in_window, "collecting", "complete"]
