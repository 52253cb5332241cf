"""The state of one sharded model, which its forward and its backward share.

[Note: lifetimes]
A deleted model must free its shards at once, without waiting for the cycle collector. But units, flat buffers,
parameters and their tensors all refer to each other. So nothing among them refers to the `Runtime`, and it takes them
apart when it dies. It is held by the module's hooks, and by the autograd graphs of the module's calls.

    nn.Module --hooks--> ShardedModel --> Forward, Reducer --> Runtime --> Unit <--> Flat <--> Param <--> tensor
                         autograd's graphs ------^

A tensor that outlives its model keeps its `Param`, which by then refers to nothing, and stays readable.
"""

from ..comm.mesh import Mesh
from ..settings import Settings
from ..state import Lifecycle
from .bucket import Bucket
from .keep import KeepPolicy
from .planner import MemoryPlanner
from .prefetch import Prefetcher
from .unit import Unit


class Runtime:
    def __init__(
        self, units: list[Unit], buckets: list[Bucket], mesh: Mesh, settings: Settings, lifecycle: Lifecycle
    ) -> None:
        self.units = units  # all that are gathered. Tied heads come last, and are no buckets
        self.buckets = buckets  # all that are reduced: units, and then the replicated buckets
        self.mesh = mesh
        self.settings = settings
        self.lifecycle = lifecycle
        self.keep = KeepPolicy(self.routine_units, mesh.backend, settings)
        self.prefetcher = Prefetcher(self.routine_units, self.keep, mesh, settings)
        self.planner: MemoryPlanner | None = None
        if settings.recomputes_as_needed:
            self.planner = MemoryPlanner(units, self.keep, mesh.backend, settings.node_size or mesh.world_group.size)
        for bucket in buckets:
            for param in bucket.params:
                param.prefetcher = self.prefetcher

    def __del__(self) -> None:
        # After a run, a rank may drop its model while another still uses its own.
        self.dissolve(keep_serving=not self.lifecycle.is_in_run)

    @property
    def routine_units(self) -> list[Unit]:
        """The units that an ordinary step gathers."""
        return [unit for unit in self.units if not unit.is_on_demand]

    @property
    def reduced_units(self) -> list[Unit]:
        """The units without the tied heads."""
        return [bucket for bucket in self.buckets if isinstance(bucket, Unit)]

    def reshard(self) -> None:
        """Free every gathered weight, whatever the policy would keep."""
        self.prefetcher.reshard_all()
        self.keep.between_batches.clear()
        for unit in self.units:
            unit.reshard()
        self.mesh.wait()

    def free_flat_buffers(self) -> None:
        """The weights and gradients have moved to other memory."""
        self.lifecycle.invalidate()
        for unit in self.units:
            unit.forget_shards()
            for flat in unit.flats:
                flat.free()
        for bucket in self.buckets:
            for param in bucket.params:
                param.leave_flat_buffers()

    def dissolve(self, keep_serving: bool) -> None:
        """Break the cycles, so that each shard is freed as soon as no tensor shows it."""
        for bucket in self.buckets:
            for param in bucket.params:
                param.dissolve()
        for unit in self.units:
            unit.retire(keep_serving)
        self.units = []
        self.buckets = []
        self.planner = None
        self.keep = KeepPolicy([], self.mesh.backend, self.settings)
        self.prefetcher = Prefetcher([], self.keep, self.mesh, self.settings)
