"""What all sharded models of a process share, and its sync points with the world outside the engine.

There is one schedule, because a rank that waits on behalf of one model must still serve requests for another.
"""

import secrets
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from .comm import copier, network, sync_points, transport
from .comm.control import ControlGroup
from .comm.mesh import Groups, Mesh
from .comm.schedule import Schedule
from .comm.writes import Writes
from .compat.device import backend_of
from .compat.torch_private import default_store
from .guard.collectives import Interceptor
from .guard.failures import GRACE, LAST_CHANCE, Health
from .guard.late_checks import LateChecks
from .guard.signals import Pause
from .guard.stalls import StallMonitor
from .state import IDLE, Phases
from .tensor.collectives import ShardedOperands


class World:
    latest: "World | None" = None  # There is one for each default process group, which is itself a global.

    def __init__(self, timeout: timedelta | None) -> None:
        self.size = dist.get_world_size()
        self.groups = Groups(timeout)
        self.phases = Phases()
        control_group, job = self._connect()
        self.store = dist.PrefixStore(f"fsdp_ext/{job}", default_store())
        self.monitor = StallMonitor(self.phases, self.store)
        self.failures = self.monitor.failures
        self.threads = self.monitor.threads
        self.control = ControlGroup(control_group, self.monitor)
        self.schedule = Schedule(self.control, self.monitor)
        self.writes = Writes(self.schedule, self.phases, self.failures)
        self.meshes: dict[tuple[torch.device, int], Mesh] = {}
        self.models: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()  # those with hooks, in order
        self.models_added = 0
        self._interceptor = Interceptor(self.monitor, self._before_collective, self._at_exit)
        self._swallowed: RuntimeError | None = None

    @classmethod
    def get(cls, timeout: timedelta | None = None) -> "World":
        """The world for a new run, with the last run's failure forgotten. Groups are made only once."""
        if cls.latest is None or not cls.latest.groups.are_open:
            if cls.latest:
                cls.latest._interceptor.stop()
                cls.latest.failures.stop()
            cls.latest = World(timeout)
        world = cls.latest
        if timeout is not None:
            world.groups.set_timeout(timeout)
            world.monitor.timeout = timeout
        world.failures.has_raised = False
        world.failures.health = Health.SOUND
        world.writes.agreements.clear()
        world._swallowed = None
        return world

    def mesh(self, device: torch.device, shards: int) -> Mesh:
        """The mesh whose shard groups have `shards` ranks."""
        if (device, shards) not in self.meshes:
            self.meshes[device, shards] = self._new_mesh(device, shards)
        return self.meshes[device, shards]

    def add_model(self, model: object) -> None:
        """Its run begins, on this thread."""
        self.models[model] = None
        self.models_added += 1
        self.threads.runs.add(model)
        self.threads.thread = threading.current_thread()
        if self.size > 1:
            self._interceptor.start()

    def raise_swallowed_error(self) -> None:
        """Lightning hides exceptions around its broadcast before each batch, so the batch raises them again."""
        error = self._swallowed
        self._swallowed = None
        if error:
            raise error

    def forget_checks(self) -> None:
        """The ranks have left a step at different points, so what each has noted about it is void."""
        self._swallowed = None
        self.writes.agreements.clear()
        for mesh in self.meshes.values():
            mesh.checks.forget()

    def unblock_device(self) -> bool:
        """After a failure, end the collectives that no other rank will join. False if the GPU is still blocked.

        Until then, anything that waits for the GPU would hang, such as a copy to the host or `empty_cache()`.
        """
        backend = self.schedule.backend
        if not backend.is_gpu or _returns_within(GRACE, backend.synchronize):
            return True
        self.failures.worsen(Health.OUT_OF_ORDER)  # An aborted collective leaves any values in its buffers.
        return _returns_within(LAST_CHANCE, self.groups.abort) and _returns_within(GRACE, backend.synchronize)

    def _connect(self) -> tuple[dist.ProcessGroup, int]:
        """The control group, with its sockets open, and a random number for this job.

        The number keeps our keys apart from an earlier job's, since the store outlives a restart under torchrun.
        """
        try:
            group = self.groups.control()
            first_round = ControlGroup(group, StallMonitor(self.phases, dist.HashStore()))
            (job,) = first_round.all_reduce_max([secrets.randbits(62)])
        except RuntimeError as error:
            # A round blames its failure on a lost rank, but these ranks have never been connected.
            from_gloo = error.__cause__ or error
            raise network.cannot_connect(self.groups.interface, from_gloo) from from_gloo
        return group, job

    def _new_mesh(self, device: torch.device, shards: int) -> Mesh:
        transport_on = partial(transport.choose, device=device, monitor=self.monitor)
        world_group = transport_on(self.groups.new())
        shard_group = world_group
        replicate_group = None
        if shards < self.size:
            sharding, replicating = self.groups.grid(device, shards)
            shard_group = transport_on(sharding)
            # With one shard, torch's replicate group is the default group, which is the user's.
            replicate_group = transport_on(replicating) if shards > 1 else world_group
        backend = backend_of(device)
        if backend.is_gpu:
            self.monitor.is_device_busy = backend.is_busy
            self.schedule.backend = backend
            self.groups.gpu = device
        for each in dict.fromkeys([world_group, shard_group, replicate_group or world_group]):
            each.connect()
        return Mesh(
            device=device,
            backend=backend,
            shard_group=shard_group,
            replicate_group=replicate_group,
            world_group=world_group,
            copier=copier.Copier(device),
            checks=LateChecks(backend),
            groups=self.groups,
            schedule=self.schedule,
            registry=self.schedule.registry,
            phases=self.phases,
            writes=self.writes,
            failures=self.failures,
            threads=self.threads,
        )

    def _before_collective(self, group: dist.ProcessGroup, method: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The interceptor calls this ahead of every collective in the process. See `guard/collectives.py`."""
        is_ours = group in self.groups.own
        if method == "shutdown":
            if is_ours or group is self.groups.default:
                self._at_exit()
            return args
        if not is_ours:
            self.groups.foreign_collectives += 1
        if is_ours or group.size() != self.size or self.failures.has_raised or not self.threads.is_training_thread:
            return args
        with self.threads.lock:  # Another thread's read ends first.
            if self.schedule.busy:
                return args
        # NCCL's barrier allocates one element, and a failure there ends the run. A trial may have filled the GPU, so it
        # takes that memory now, while it can still fail alone, and frees it for the barrier.
        reserved = torch.empty(1, device=self.groups.gpu) if method == "barrier" and self.failures.is_in_trial else None
        try:
            args, is_needed_anywhere = self._sync_before_collective(method, args)
        except RuntimeError as error:
            self._swallowed = error if method == "broadcast" else None
            raise
        # The order is now the same on all ranks, but NCCL can still deadlock when two communicators run at once.
        # Lightning's one-element broadcast before each batch leaves the GPU free, and so may run beside a reduce.
        if method != "broadcast" or self.phases.computing:
            for mesh in self.meshes.values():
                mesh.wait()
        # Ranks collect garbage at different times, so they stop intercepting only by agreement.
        if not is_needed_anywhere:
            self._interceptor.stop()
        del reserved
        return args

    def _sync_before_collective(self, method: str, args: tuple[Any, ...]) -> tuple[tuple[Any, ...], bool]:
        """Returns the arguments for the collective, and whether any rank still has something to serve."""
        point = sync_points.FOREIGN_COLLECTIVE.of(method)
        operands = ShardedOperands(args)
        serves = int(bool(self.models or self.schedule.registry.retired))
        pause = Pause.IF_ASKED if self.phases.current is IDLE else Pause.NEVER
        # One value carries both: the checksum in its high bits, and `serves` in the lowest.
        spread = self.schedule.sync(point, 2 * operands.checksum() + serves, pause)
        if spread.least // 2 != spread.greatest // 2:
            args = operands.gathered()
            spread = self.schedule.sync(point, serves)
        return args, spread.greatest % 2 == 1

    def _at_exit(self) -> None:
        """Serve until all ranks are done, since one of them may still be saving the model."""
        if self.threads.is_forked:
            return
        self._interceptor.stop()
        can_talk = self.groups.are_open and not self.failures.has_raised
        if error := self.failures.uncaught():
            if can_talk:
                self.failures.announce(error)
            self.groups.abort()  # Otherwise the end of the process would wait for collectives that nobody joins.
        elif can_talk:
            # Rank zero may work alone for hours. A rank that fails closes its sockets, and reports that itself.
            with suppress(RuntimeError), self.monitor.without_timeout():
                self.schedule.sync(sync_points.PROGRAM_END)
        self.failures.stop()
        self.schedule.registry.stop_serving()


def _returns_within(seconds: float, call: Callable[[], None]) -> bool:
    def run() -> None:
        with suppress(RuntimeError):  # The failure that ends the run is the one to report.
            call()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    return not thread.is_alive()
