"""Which optimizers are known well enough to be shown pieces in place of parameters.

A function's name proves nothing, since `functools.wraps` copies it. So wrappers are known by their code objects, and a
step by the module in whose globals it runs.
"""

from functools import cache
from types import CodeType
from typing import Any

import torch
from torch.optim import Optimizer

from .torch_private import has_step_hooks

INNER = "_unsharded_step"  # on the step that `adapt` assigns: the one that it replaced
UNKNOWN = "", ""
# By the package and the name of the class that defines `step`.
_ELEMENTWISE = {
    "torch": {"SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "Adagrad", "Adadelta", "ASGD"},
    "deepspeed": {"FusedAdam", "DeepSpeedCPUAdam"},
    "apex": {"FusedAdam"},
}


def is_elementwise(optimizer: Optimizer) -> bool:
    package, name = author(optimizer)
    return name in _ELEMENTWISE.get(package, ())


def can_step_in_parts(optimizer: Optimizer) -> bool:
    """Whether stepping some parameters now and the rest later is known to equal one step."""
    return author(optimizer)[0] == "torch" and is_elementwise(optimizer) and not has_step_hooks(optimizer)


def runs_torchs_kernels(optimizer: Optimizer) -> bool:
    """Those want gradients in their parameters' dtype. Other optimizers get them as they are."""
    kinds = type(optimizer).__mro__[:-2]
    if not any(kind.__module__.startswith("torch.") for kind in kinds):
        return False
    step_is_torchs = type(optimizer).step.__module__.startswith("torch.optim.")  # also through `functools.wraps`
    return step_is_torchs or any(group.get("fused") or group.get("foreach") for group in optimizer.param_groups)


def author(optimizer: Optimizer) -> tuple[str, str]:
    """The package and the class that wrote all the code of this optimizer's step, or else UNKNOWN."""
    step = _unwrapped(getattr(optimizer.step, INNER, optimizer.step))
    scope = getattr(step, "__globals__", {})
    kinds = type(optimizer).__mro__
    for index, kind in enumerate(kinds):
        if scope.get(kind.__name__) is kind and _unwrapped(vars(kind).get("step")) is step:
            subclasses = [each for each in kinds[:index] if not each.__module__.startswith("torch.optim")]
            if any(_overrides_a_helper(each, kind) for each in (optimizer, *subclasses)):
                return UNKNOWN
            module = scope["__name__"]
            if module.partition(".")[0] != kind.__module__.partition(".")[0]:  # another module has replaced the step
                return UNKNOWN
            if module.startswith("torch.") and not module.startswith("torch.optim."):  # as in torch.distributed
                return UNKNOWN
            return module.partition(".")[0], kind.__name__
    return UNKNOWN


def _overrides_a_helper(owner: object, base: type) -> bool:
    """Such as the method that collects a group's tensors, which `step` calls and which would see pieces."""
    private = (name for name in vars(owner) if name.startswith("_") and not name.startswith("__"))
    return any(callable(getattr(base, name, None)) for name in private)


def _unwrapped(step: Any) -> Any:
    """Without the wrappers that torch puts around a step, which do not look at parameters."""
    step = getattr(step, "__func__", step)
    while getattr(step, "__code__", None) in _torchs_wrappers():
        step = step.__wrapped__
    return step


@cache
def _torchs_wrappers() -> set[CodeType]:
    """Those for schedulers, for hooks and the profiler, and for the gradient mode."""
    probe = torch.optim.SGD([torch.zeros(1, device="cpu")])
    torch.optim.lr_scheduler.ConstantLR(probe)
    files = {torch.optim.lr_scheduler.__file__, Optimizer.step.__code__.co_filename}
    codes = {torch.no_grad()(lambda: None).__code__}
    step: Any = probe.step
    while hasattr(step, "__wrapped__"):
        if step.__code__.co_filename in files:
            codes.add(step.__code__)
        step = step.__wrapped__
    return codes
