"""What one call of an experts module computes, as a function of tensors.

A call may run on this rank's experts or on all, and in forward or again in backward. The user's module must not notice
any of that, so each run is on a copy of it that holds the tensors for that run. Invariant: a recipe keeps the module's
attributes and autocast's state as the call found them.

For example, rank 1 holds experts 4 to 7 of 8. Its copy has `num_experts = 4` and weights with four entries, and is
given expert numbers from 0 to 3.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..compat.peft import Update
from ..compat.torch_private import bare_copy, own_buffers, own_parameters
from ..core.promotion import Promoting

_SCALARS = (bool, int, float, str)


class Recipe:
    """It takes two lists of tensors.

    The *weights* are those that are cut between experts, and have only the run's experts. The *extras* are whole: the
    other parameters and buffers of the module and its children, and then the two factors of each LoRA update.
    """

    def __init__(
        self,
        module: nn.Module,
        count: int,
        weight_names: Sequence[str],
        extra_names: Sequence[str],
        updates: Sequence[Update],
        device_type: str,
        cast_all: bool,
    ) -> None:
        self.module = bare_copy(module)
        self.count = count
        self.count_attributes: Sequence[str] = ("num_experts",)  # those that hold the number of experts
        self.autocast_dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
        self._weight_names = weight_names
        self.extra_names = extra_names
        self._updates = [(update.name, update.scaling) for update in updates]
        self._device_type = device_type
        self._cast_all = cast_all

    def settings(self) -> list[Any]:
        """The plain values on which the result may depend, such as `training`. Ranks exchange only if theirs agree."""
        attributes = (value for module in self.module.modules() for value in vars(module).values())
        return [*(value for value in attributes if type(value) in _SCALARS), *self._updates]

    def buffers_checksum(self, device: torch.device) -> Tensor:
        """Buffers are each rank's own, so ranks compare this too. It stays on the device."""
        checksum = torch.zeros((), dtype=torch.int64, device=device)
        for buffer in self.module.buffers():
            values = buffer.detach().to(device).contiguous().view(-1).view(torch.uint8)
            checksum += (values * torch.arange(1, len(values) + 1, device=device)).sum()
        return checksum

    def bind(self, experts: range, weights: Sequence[Tensor], extras: Sequence[Tensor]) -> nn.Module:
        """A copy of the module that has only these experts."""
        extras = [each[experts.start : experts.stop] if each.shape[:1] == (self.count,) else each for each in extras]
        tensors = dict(zip([*self._weight_names, *self.extra_names], [*weights, *extras], strict=False))
        factors = iter(extras[len(self.extra_names) :])
        for name, scaling in self._updates:
            weight = tensors[name]
            left = next(factors).to(weight.dtype)
            right = next(factors).to(weight.dtype)
            with torch.autocast(self._device_type, enabled=False):  # peft keeps the weight's dtype too.
                tensors[name] = torch.baddbmm(weight, left, right, alpha=scaling)

        copy = bare_copy(self.module)
        for name in self.count_attributes:
            if vars(copy).get(name) == self.count:
                vars(copy)[name] = len(experts)
        for name, tensor in tensors.items():
            path, _, key = name.rpartition(".")
            owner = copy.get_submodule(path)
            if key in own_buffers(owner):
                own_buffers(owner)[key] = tensor
            else:
                own_parameters(owner)[key] = tensor.as_subclass(Promoting) if self._cast_all else tensor
        return copy

    def run(self, bound: nn.Module, hidden: Tensor, index: Tensor, scores: Tensor) -> Tensor:
        """`bound` comes from `bind`. `scores` are the router's weights, one for each entry of `index`."""
        with torch.autocast(self._device_type, self.autocast_dtype, enabled=self.autocast_dtype is not None):
            return bound.forward(hidden, index, scores)
