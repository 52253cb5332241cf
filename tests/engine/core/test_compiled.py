"""A compiled graph gathers master values only for the uses that need them, and keeps no weight until backward."""

from functools import partial

import pytest
import torch

from tests.support.graphs import OTHER_USES, PRODUCTS, Uses
from tests.support.harness import distributed
from tests.support.hostile import tracing
from tests.support.internals import twins
from tests.support.parity import WIDTH, Net, assert_close, batch


def compiled_twins(uses, **settings):
    module, _, twin = twins(partial(Net, partial(Uses, uses), 1), units=(Uses,), **settings)
    module.blocks[0].compile(backend="aot_eager", fullgraph=True)
    return module, twin


@distributed()
@pytest.mark.filterwarnings("ignore:.*(should not be instantiated|not a leaf Tensor)")
def test_only_the_other_uses_gather_master_values():
    torch.compiler.reset()
    module, _ = compiled_twins(PRODUCTS | OTHER_USES, compute_dtype=torch.bfloat16)
    with torch.autocast("cpu"), tracing() as trace:
        module(batch())
    assert {event.unit.split(".")[3] for event in trace.of("read")} == set(OTHER_USES)


@distributed()
def test_products_save_no_copy_of_a_weight():
    def pack(tensor):
        shapes.append(tuple(tensor.squeeze().shape))
        return tensor

    torch.compiler.reset()
    module, _ = compiled_twins(PRODUCTS, compute_dtype=torch.bfloat16)
    shapes = []
    with torch.autocast("cpu"), torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        module(batch())  # The hooks get all that is saved, but for what the engine saves as a position.
    assert (4, WIDTH) in shapes
    assert not {(WIDTH, WIDTH), (5, WIDTH), (WIDTH, 5)} & set(shapes)


@distributed()
def test_a_graph_for_cast_all_does_not_serve_a_model_without_it():
    uses = {"norm": OTHER_USES["norm"]}
    torch.compiler.reset()
    casting, _ = compiled_twins(uses, compute_dtype=torch.bfloat16, cast_all=True)
    module, twin = compiled_twins(uses, compute_dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        casting(batch())
        assert_close(module(batch()), twin(batch()))
