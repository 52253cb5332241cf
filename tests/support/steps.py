"""Steps without a Trainer."""

from tests.support.hostile import tracing
from tests.support.parity import (
    batch,
)


def loss_of(module, step):
    return module(batch(step)).square().mean()


def run(module, step):
    loss_of(module, step).backward()


def steady_trace(module, step=run):
    """The collectives of a step, with the start of each block's forward and backward compute among them."""
    for index in range(3):
        step(module, index)
    with tracing() as trace:
        for index, block in enumerate(module.blocks):

            def hook(_, args, output, name=f"blocks.{index}"):
                trace.note("forward", name)
                if output.requires_grad:
                    # The layer's input gets its gradient from the block's first computation with a weight.
                    args[0].register_hook(lambda _: trace.note("backward", name))

            block.down.register_forward_hook(hook)
        step(module, 3)
    return trace
