"""Measures the first steps of a process that poses as rank 0. This is one run of the `plan` command.

The allocator knows the peak, but not what it consisted of. So the rehearsal *samples* the model state at each batch, at
the start of backward, as each unit gets its gradients, and around the launch of each collective. Nothing else changes
that state by much. When the peak has risen between two samples, they give its parts.

For example, one sample counts 4 GiB of model state as the head is gathered. The next, at the start of backward, finds a
new peak of 9 GiB. So the activations and the loss took 5.
"""

import enum
import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from lightning_fsdp_ext.engine import STEPPING, Backend, ShardedModel, backend_of, running_models

from .host_meter import HostMeter
from .memory import LEDGER, Breakdown, local_part, remedies, spelled

STEPS = 4  # The third step is the first that spends spare memory, and the fourth starts from what the third has kept.
_MOST_BATCHES = 256  # that end a window. A program that gets here has no optimizer that we see, or skips every step.
_UNLIMITED = 2**60


class Stretch(enum.Enum):
    """What has run between two samples, and so what a peak there consists of beyond the model state."""

    COMPUTE = enum.auto()  # activations
    LAUNCH = enum.auto()  # the buffers of a gather or a reduce
    UPDATE = enum.auto()  # the optimizer's temporaries


class Traffic(NamedTuple):
    """The bytes of the whole buffers that collectives have filled or reduced."""

    gathered: int = 0
    reduced: int = 0


@dataclass
class Outcome:
    device: str = "cpu"
    nodes: int = 1
    steps: int = 0
    peak: Breakdown = field(default_factory=Breakdown)
    ran_out_of_memory: bool = False  # The peak is then only what it had reached.
    capacity: int | None = None  # It is then the GPU's memory, or the memory to plan for if that is less.
    host_bytes_at_start: int = 0
    host_bytes_for_save: int = 0
    traffic: Traffic = field(default_factory=Traffic)
    remedies: list[dict[str, Any]] = field(default_factory=lambda: [{"cpu_offload": True}])  # even if sharding fails
    notes: list[str] = field(default_factory=list)

    @property
    def peak_bytes(self) -> int:
        return sum(self.peak)


class Rehearsal:
    def __init__(self, memory: int | None, end: Callable[[Outcome | str], NoReturn]) -> None:
        """`memory` is that of the GPU to plan for. `end` takes the outcome or an error, and ends the process."""
        self.end = end
        self.outcome = Outcome()
        self.has_sharded = False  # From then on, weights have made-up values.
        self.has_run_batch = False
        self.has_skipped_save = False
        self.saves_shards = False
        self.has_failed_allocation = False  # and the engine has not made up for it
        self._memory = memory
        self._backend: Backend | None = None
        self._meter: HostMeter | None = None
        self._is_meter_on = False
        self._is_allocating_on_host = False
        self._built_bytes = 0  # of the whole parameters that the program has built on the device
        self._state = Breakdown()  # at the latest sample
        self._bytes = 0  # in use then
        self._highest = 0
        self._has_run_backward = False  # since the latest batch began
        self._is_training = False  # whether the latest batch was a training batch
        self._ends_window = False  # whether an update was to follow it
        self._training_batches = 0
        self._windows = 0
        self._traffic = Traffic()  # of the present step

    # Before the first batch.

    def use_device(self, device: torch.device) -> None:
        """From now on the engine sees a device with the memory to plan for."""
        if self._backend:
            return
        backend = self._backend = backend_of(device)
        self.outcome.device = device.type
        if not backend.is_gpu:
            self._pose_as_gpu(backend)
        own_capacity = backend.capacity
        own_reset_peak = backend.reset_peak

        def capacity() -> int:
            measured = own_capacity() if backend.is_gpu else _UNLIMITED
            return min(self._memory or _UNLIMITED, measured)

        def reset_peak() -> None:
            self.sample()
            own_reset_peak()

        vars(backend).update(capacity=capacity, reset_peak=reset_peak)
        LEDGER.on_batch = self._start_batch

    def _pose_as_gpu(self, backend: Backend) -> None:
        meter = self._meter = HostMeter(self._is_host_work)
        allocate = backend.empty_on_host

        def empty_on_host(numel: int, dtype: torch.dtype) -> Tensor:
            self._is_allocating_on_host = True
            try:
                return allocate(numel, dtype)
            finally:
                self._is_allocating_on_host = False

        vars(backend).update(
            counts_memory=True, usage=meter.usage, reset_peak=meter.reset_peak, empty_on_host=empty_on_host
        )
        torch.compiler.set_stance("force_eager")  # The meter cannot see into compiled code.

    def _is_host_work(self) -> bool:
        offloading = (model for model in running_models() if model.settings.offload)
        return self._is_allocating_on_host or any(model.world.phases.current is STEPPING for model in offloading)

    def note_built(self, params: list[Tensor]) -> None:
        """The program has built these in `configure_model` or `init_module`, and so on the GPU."""
        sizes = [param.nbytes for param in params if type(param) is nn.Parameter and not param.is_meta]
        self._built_bytes += sum(sizes)

    def after_sharding(self) -> None:
        self.sample()
        self.has_sharded = True
        self.has_failed_allocation = False  # A build that runs out of memory goes on in host memory.
        self._note_remedies()
        if self._meter and not self._is_meter_on:
            self._is_meter_on = True
            self._meter.__enter__()  # for the rest of the process

    def _note_remedies(self) -> None:
        found = [remedy.arguments for model in running_models() for remedy in remedies(model)]
        self.outcome.remedies = list({spelled(arguments): arguments for arguments in found}.values())

    def _end_start(self) -> None:
        self.outcome.host_bytes_at_start = _peak_host_bytes()
        start = self._built_bytes if self._meter else self._highest
        if self._built_bytes and self._memory and start > self._memory:
            # A build that runs out of memory moves parameters to the host and goes on, so it sets no peak of its own.
            if not self._meter:  # On the CPU it was there already.
                self.outcome.host_bytes_at_start += self._built_bytes
            self.outcome.notes.append("The whole model does not fit as it is built, so it will wait in host memory.")
            start = 0
        self._highest = start
        self.outcome.peak = self._state.filled_to(start, rest=start)

    # The steps.

    def _start_batch(self, model: ShardedModel) -> None:
        assert self._backend is not None
        is_training = torch.is_grad_enabled()
        self._end_if_error_was_caught()
        self._end_batch()
        if not self.has_run_batch:
            self.has_failed_allocation = False
            self._backend.reset_peak()
            self._end_start()
        if not self._training_batches:
            self._note_remedies()  # The optimizers are known by now.
            if self._meter:
                self._restart_meter(self._meter)
        self.has_run_batch = True
        self._has_run_backward = False
        self._is_training = is_training
        if model.trains and model.steps > self.outcome.steps:
            self.outcome.steps = model.steps
            self.outcome.traffic = self._traffic
            self._traffic = Traffic()
        if not is_training:
            return
        self._training_batches += 1
        self._ends_window = model.reducer.ends_window
        if self._ends_window:
            self._windows += 1
        if self.outcome.steps >= STEPS or self._windows > _MOST_BATCHES:
            self.finish()

    def _end_if_error_was_caught(self) -> None:
        """A script may catch an OutOfMemoryError and skip the batch. Its peak then only seems to fit."""
        if self.has_failed_allocation and self.has_run_batch and not self.outcome.ran_out_of_memory:
            self.outcome.notes.append("The script has caught an OutOfMemoryError. That counts as not fitting.")
            self.finish_out_of_memory()

    def _end_batch(self) -> None:
        self.sample(Stretch.UPDATE if self._has_run_backward else Stretch.COMPUTE)
        # A script that ends by itself may have deleted its model by then, so this cannot wait for the end.
        self.outcome.host_bytes_for_save = max(self.outcome.host_bytes_for_save, self._bytes_for_save())

    def _restart_meter(self, meter: HostMeter) -> None:
        roots = [root for model in running_models() if (root := model.root()) is not None]
        buffer_bytes = sum(local_part(buffer).nbytes for root in roots for buffer in root.buffers())
        meter.restart(self._state.weights + self._state.optimizer_state + buffer_bytes)
        if any(model.settings.offload for model in running_models()):
            return
        # On a GPU, torch's optimizers update all parameters at once by default, with temporaries to match.
        for optimizer in LEDGER.optimizers:
            for group in optimizer.param_groups:
                is_default = group.get("foreach", False) is None and not group.get("fused")
                if is_default and not isinstance(optimizer, torch.optim.Adafactor):
                    group["foreach"] = True

    def on_collective(self, gathered: int, reduced: int) -> None:
        if self._is_training:
            self._traffic = Traffic(self._traffic.gathered + gathered, self._traffic.reduced + reduced)

    def skip_save(self, *args: Any, **kwargs: Any) -> None:
        """Stands in for any function that would write or delete a checkpoint."""
        self.has_skipped_save = True

    def on_backward(self) -> None:
        if not self._has_run_backward:
            self._has_run_backward = True
            self.sample()

    def sample(self, stretch: Stretch = Stretch.COMPUTE) -> None:
        if self._backend is None:
            return
        usage = self._backend.usage()
        before = self._state
        bytes_before = self._bytes
        now = self._state = LEDGER.model_state()
        self._bytes = usage.current
        if usage.peak <= self._highest:
            return
        self._highest = usage.peak
        added = usage.peak - bytes_before
        if stretch is Stretch.LAUNCH and now.gathered_units > before.gathered_units:
            state = before._replace(gathered_units=before.gathered_units + added)
        elif stretch is Stretch.LAUNCH:
            state = before._replace(gradients=before.gradients + added)
        elif usage.current >= bytes_before:  # Memory has grown, so the peak came late.
            state = Breakdown(*map(max, before, now))
        else:  # The first update creates the optimizer's state before its temporaries.
            state = before._replace(optimizer_state=max(before.optimizer_state, now.optimizer_state))
        has_activations = self.has_run_batch and stretch is not Stretch.UPDATE
        self.outcome.peak = state.filled_to(usage.peak, rest=LEDGER.rest if has_activations else usage.peak)

    # The end.

    def finish(self) -> NoReturn:
        outcome = self.outcome
        self._end_if_error_was_caught()
        self._end_batch()
        if not outcome.host_bytes_at_start:
            outcome.host_bytes_at_start = _peak_host_bytes()
        # The program has ended, so no batch has counted its last step.
        if self._has_run_backward and self._ends_window:
            outcome.steps += 1
        if not any(outcome.traffic):
            outcome.traffic = self._traffic
        if not outcome.ran_out_of_memory and outcome.steps < STEPS:
            outcome.notes.append(
                f"The script ran {outcome.steps} of {STEPS} optimizer steps. Later ones may peak higher."
            )
        self.end(outcome)

    def finish_out_of_memory(self) -> NoReturn:
        self.outcome.ran_out_of_memory = True
        if self._backend:
            self.outcome.capacity = self._backend.capacity()
        self._has_run_backward = False  # The step is not complete, and its activations are still there.
        self.finish()

    def _bytes_for_save(self) -> int:
        """A full save gathers everything to rank zero's host. A sharded save copies at most a rank's own shards."""
        roots = [root for model in running_models() if (root := model.root()) is not None]
        of_modules = (tensor for root in roots for tensor in itertools.chain(root.parameters(), root.buffers()))
        tensors = {id(tensor): tensor for tensor in (*of_modules, *LEDGER.optimizer_state())}.values()
        return sum((local_part(tensor) if self.saves_shards else tensor).nbytes for tensor in tensors)


def _peak_host_bytes() -> int:
    import resource  # Windows has no such module, and the rest of the package must import there.

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak
