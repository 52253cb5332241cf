"""Lets a rank that has no batch take part in the other ranks' step, without running the user's code for it.

That code calls backward, clips, and steps its optimizers when it likes. Each of these is an *action*. A leader names
the action that it is in, and a follower repeats it (see `engine/comm/cues.py`). What the user's code does between the
actions needs no other rank, such as `zero_grad()` or a scheduler's step. So a cue also carries the result of that, the
leader's `_Situation`. Invariant: a follower starts each action with the leader's learning rates and cleared gradients.

For example, a leader runs `zero_grad(); backward(loss); step()`. Its follower gets the cue "backward", clears its own
gradients, and adds zeros to that backward. It then gets the cue "step", and updates its shards.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_fsdp_ext.engine import (
    Averaging,
    ShardedModel,
    World,
    cues,
    has_local_shard,
    live_models,
    running_models,
    sync_points,
)

STEP = "step"


class _Situation(NamedTuple):
    """What a leader's own code has set. The keys are the numbers of models and of optimizers."""

    requires_grad: dict[int, list[bool]]
    has_gradient: dict[int, list[bool]]
    options: dict[int, list[dict[str, Any]]]  # of each parameter group
    schedulers: list[dict[str, Any]]


@dataclass
class _Action:
    make_cue: Callable[[], cues.Cue]
    is_given: bool = False  # A follower that finishes the action first must not repeat it.


class Following(cues.Leader, ABC):
    """Both sides of it, since any rank may lead in one step and follow in the next."""

    def __init__(self, world: World, device: torch.device) -> None:
        self.has_led = False  # Followers have got a cue from this rank, since the last `catch_up`.
        self._world = world
        self._device = device
        self._action: _Action | None = None
        self._is_in_backward = False

    @abstractmethod
    def _known_optimizers(self) -> Mapping[int, Optimizer]:
        """By numbers that are the same on all ranks."""

    @abstractmethod
    def _repeat(self, action: str, optimizer: int, *args: Any, **kwargs: Any) -> None:
        """Do what a leader does in `step` or inside `clipping`."""

    @abstractmethod
    def _loss_scaler(self) -> Any: ...

    def _schedulers(self) -> list[Any]:
        return []

    # Leading.

    def lead(self) -> None:
        """From now on, this rank runs code that followers do not."""
        self._world.schedule.leader = self

    def stop_leading(self) -> None:
        self._world.schedule.leader = cues.NO_LEADER

    @contextmanager
    def acting(self, make_cue: Callable[[], cues.Cue]) -> Iterator[None]:
        """An action inside another is no action of its own, since followers repeat it along with the outer one."""
        outer = self._action
        self._action = outer or _Action(make_cue)
        try:
            yield
        finally:
            self._action = outer

    @contextmanager
    def clipping(self, optimizer: Optimizer, action: str, *args: Any, **kwargs: Any) -> Iterator[None]:
        """`_repeat` gets these arguments."""
        with self.acting(partial(self._optimizer_cue, optimizer, action, args, kwargs)):
            self._meet_before_unscaling(optimizer)
            yield

    def step(self, optimizer: Optimizer, step: Callable[[Any], Any], closure: Callable[[], Any] | None) -> Any:
        """Call `step(closure)`. Followers step without a closure, so what it does is not a part of this action."""

        def outside_action(closure: Callable[[], Any]) -> Any:
            stepping = self._action
            self._action = None
            try:
                loss = closure()
            finally:
                self._action = stepping
            self._meet_before_unscaling(optimizer)
            return loss

        with self.acting(partial(self._optimizer_cue, optimizer, STEP, (), {})):
            if closure:
                return step(partial(outside_action, closure))
            self._meet_before_unscaling(optimizer)
            return step(None)

    def _meet_before_unscaling(self, optimizer: Optimizer) -> None:
        """A cue needs a sync point. A loss scaler reaches none unless it writes shards, and may then skip the step."""
        params = (param for group in optimizer.param_groups for param in group["params"])
        if self._loss_scaler() and not any(map(has_local_shard, params)):
            self._world.schedule.try_sync(sync_points.SCALED_UPDATE)

    def cue(self, point: sync_points.SyncPoint) -> cues.Cue:
        if self._action:
            return cues.NO_CUE if self._action.is_given else self._action.make_cue()
        if point.name == sync_points.BACKWARD_END.name:
            return cues.END
        if point.name == sync_points.BACKWARD_START.name:
            (model,) = [model for model in live_models() if model.reducer is point.owner]
            return self._cue("backward", model.number, model.arming.current or Averaging.NOW)
        return cues.NO_CUE

    def note_given(self) -> None:
        self.has_led = True
        if self._action:
            self._action.is_given = True

    def _cue(self, action: str, *arguments: Any) -> cues.Cue:
        return cues.Cue(action, (self._situation(), arguments))

    def _optimizer_cue(self, optimizer: Optimizer, action: str, args: Any, kwargs: Any) -> cues.Cue:
        numbers = [number for number, known in self._known_optimizers().items() if known is optimizer]
        return self._cue(action, numbers[0], args, kwargs) if numbers else cues.NO_CUE

    def _situation(self) -> _Situation:
        models = models_by_number()
        return _Situation(
            requires_grad={number: [p.requires_grad for p in model.names] for number, model in models.items()},
            has_gradient={number: [p.grad is not None for p in model.names] for number, model in models.items()},
            options={
                number: list(map(_options, each.param_groups)) for number, each in self._known_optimizers().items()
            },
            schedulers=[scheduler.state_dict() for scheduler in self._schedulers()],
        )

    # Following.

    def follow(self) -> bool:
        """Take part in the leaders' actions until they have finished. True if all ranks end up following."""
        while cue := self._world.schedule.follow():
            if cue.action == cues.END.action:
                return False
            self._take(cue)
        return True

    def catch_up(self, is_source: bool) -> int | None:
        """All ranks take over what one has set since its last cue. Returns that rank, the last one that `is_source`."""
        self.has_led = False
        control = self._world.control
        source = self._world.schedule.sync(sync_points.CATCHING_UP, control.rank if is_source else -1).greatest
        if source < 0:
            return None
        situation = control.all_reduce(self._situation() if control.rank == source else None, lambda a, b: a or b)
        if situation and not is_source:
            self._adopt(situation)
        for model in running_models():  # An edit of a replicated tensor needs no other rank, so gives no cue.
            model.sync_replicated(source, self._known_optimizers().values())
        return source

    def _take(self, cue: cues.Cue) -> None:
        situation, arguments = cue.details
        self._adopt(situation)
        if cue.action == "backward":
            self._join_backward(*arguments)
            return
        if scaler := self._loss_scaler():  # It makes its scale with the first loss, and this rank may have had none.
            scaler.scale(torch.zeros((), device=self._device))
        optimizer, args, kwargs = arguments
        self._repeat(cue.action, optimizer, *args, **kwargs)

    def _join_backward(self, number: int, averaging: Averaging) -> None:
        """One backward of the leaders' may pass through several models. So this rank follows from inside its own."""
        start = partial(models_by_number()[number].start_empty_backward, averaging)
        if self._is_in_backward:
            start()
            return

        def inside_backward(grad: Tensor) -> None:
            start()
            self.follow()

        self._is_in_backward = True
        try:
            loss = zero_loss(self._device)
            loss.register_hook(inside_backward)
            loss.backward()
        finally:
            self._is_in_backward = False

    def _adopt(self, situation: _Situation) -> None:
        for number, model in models_by_number().items():
            flags = zip(situation.requires_grad.get(number, ()), situation.has_gradient.get(number, ()), strict=True)
            for param, (requires_grad, has_gradient) in zip(model.names, flags, strict=False):
                if param.requires_grad != requires_grad:
                    param.requires_grad_(requires_grad)
                if not has_gradient:
                    param.grad = None
        for number, optimizer in self._known_optimizers().items():
            for group, options in zip(optimizer.param_groups, situation.options.get(number, ()), strict=False):
                _set_options(group, options)
        for scheduler, state in zip(self._schedulers(), situation.schedulers, strict=True):
            scheduler.load_state_dict(state)


def models_by_number() -> dict[int, ShardedModel]:
    return {model.number: model for model in running_models()}


def zero_loss(device: torch.device) -> Tensor:
    """A loss whose backward reaches no parameter."""
    return torch.zeros((), device=device, requires_grad=True)


def _options(group: dict[str, Any]) -> dict[str, Any]:
    """The values that a scheduler may set. A group can also hold parameters, and the optimizer's own objects."""
    options = {}
    for key, value in group.items():
        is_tuple_of_floats = isinstance(value, tuple) and all(isinstance(each, float) for each in value)
        if isinstance(value, (int, float)) or is_tuple_of_floats:
            options[key] = value
        elif type(value) is Tensor and value.numel() == 1:
            options[key] = value.detach().cpu()
    return options


def _set_options(group: dict[str, Any], options: dict[str, Any]) -> None:
    for key, value in options.items():
        if isinstance(group.get(key), Tensor):  # It stays on this rank's device.
            group[key].fill_(float(value))
        else:
            group[key] = value
