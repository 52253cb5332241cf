"""What the strategy says at start-up."""

from functools import partial

import torch

from tests.support.harness import distributed
from tests.support.parity import Net, Task, build, loader, logged, ours, trainer


@distributed(ranks=2)
def test_the_table_is_printed_once_on_rank_zero():
    module, fitter = build(partial(Task, partial(Net, depth=30))), trainer(ours(ignored_modules="net.head"))
    messages = logged(lambda: (fitter.fit(module, loader(1)), fitter.test(module, loader(1), verbose=False)))
    expected = """\
fsdp_ext: FULL_SHARD, 31 units, 2 ranks
  modules                        units  parameters each  gathered
  (root)                             1               78   1.0 KiB
  net.blocks.0 .. net.blocks.29     30              822   4.0 KiB
  (replicated)                       -               42         -
Model state per rank: 193.9 KiB, against 387.2 KiB under DDP (counting Adam's state)"""
    assert messages == ([] if torch.distributed.get_rank() else [expected])
