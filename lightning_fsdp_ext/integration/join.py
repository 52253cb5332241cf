"""torch's `Join` under Fabric: a rank that has left its loop follows the ranks that are still in theirs.

`Join` counts the active ranks with one all-reduce for each forward, and calls a joined rank's `main_hook` in between.
DDP's hook adds zeros to one backward. A sharded rank must update its shards too, so ours follows the active ranks (see
`following.py`) as far as their next collective, which is `Join`'s own or that of another joinable.

For example, rank 0 has 2 batches and rank 1 has 3. In the third, rank 0 serves the gathers, adds zeros to the backward,
and steps with rank 1's learning rate. Both leave the `with` block with the weights that DDP gives.
"""

from collections.abc import Mapping
from typing import Any

from torch.distributed.algorithms.join import JoinHook
from torch.optim import Optimizer

from lightning_fsdp_ext.engine import ShardedModel, Unsupported, World, cues, sync_points

from .following import STEP, Following, models_by_number
from .run import Run

_FOREIGN = sync_points.FOREIGN_COLLECTIVE.name.partition("{")[0]


class FabricFollowing(Following):
    def __init__(self, strategy: Any, world: World, optimizers: Mapping[int, Optimizer]) -> None:
        super().__init__(world, strategy.root_device)
        self._strategy = strategy
        self._by_number = optimizers

    def cue(self, point: sync_points.SyncPoint) -> cues.Cue:
        if point.name.startswith(_FOREIGN):
            return cues.END
        if point.name == sync_points.BUFFERS.name and isinstance(point.owner, ShardedModel):
            return cues.Cue("buffers", point.owner.number)
        return super().cue(point)

    def _take(self, cue: cues.Cue) -> None:
        if cue.action == "buffers":
            models_by_number()[cue.details].sync_buffers()
        else:
            super()._take(cue)

    def _known_optimizers(self) -> Mapping[int, Optimizer]:
        return self._by_number

    def _loss_scaler(self) -> Any:
        return getattr(self._strategy.precision, "scaler", None)

    def _repeat(self, action: str, optimizer: int, *args: Any, **kwargs: Any) -> None:
        """A clipping is named after the strategy's method."""
        if action == STEP:
            self._strategy.optimizer_step(self._by_number[optimizer])
        else:  # Fabric's clipping takes a module too, and ignores it.
            getattr(self._strategy, action)(None, self._by_number[optimizer], *args, **kwargs)


class Hook(JoinHook):
    def __init__(self, run: Run, following: FabricFollowing, syncs_buffers: bool, options: dict[str, Any]) -> None:
        check_options(**options)
        self.is_over = False
        self._run = run
        self._following = following
        self._syncs_buffers = syncs_buffers

    def main_hook(self) -> None:
        self._following.follow()

    def post_hook(self, is_last_joiner: bool) -> None:
        """As under DDP, all ranks end with the buffers of the last rank that was active."""
        self.is_over = True
        self._following.stop_leading()
        source = self._following.catch_up(is_last_joiner)
        if source is not None and self._syncs_buffers:
            self._run.engine.sync_buffers(source)
        self._run.buffers_are_due = True


def check_options(divide_by_initial_world_size: bool = True, **of_other_joinables: Any) -> None:
    if not divide_by_initial_world_size:
        raise Unsupported(
            "fsdp_ext always divides gradients by the world size, also after some ranks have run out of batches. "
            "Remove divide_by_initial_world_size=False. To get its numbers, multiply the loss by the world size over "
            "the number of ranks that still have a batch."
        )
