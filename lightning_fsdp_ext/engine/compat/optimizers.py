"""Recognises the optimizers whose step may run on local shards in place of whole parameters.

That gives DDP's numbers only if the step treats each element on its own, and torch has no flag that says so. So we keep
a list of such optimizers, and check that a step really is the listed code. In any doubt its author is `UNKNOWN`, and
the step takes the general path, which is slower and always right.

For example, a subclass of SGD that only sets other defaults has the author ("torch", "SGD"). With a user's decorator
around its `step`, it is `UNKNOWN`. A function's name proves nothing, since `functools.wraps` copies it. So torch's own
wrappers are known by their code objects, and a step by the module in whose globals it runs.
"""

from functools import cache
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from .torch_private import has_step_hooks


class Author(NamedTuple):
    """Who wrote an optimizer's step."""

    package: str  # the top-level package
    name: str  # of the class that defines `step`


UNKNOWN = Author("", "")
MUON = Author("torch", "Muon")
INNER = "_unsharded_step"  # the attribute of the engine's step that holds the step which it has replaced
_ELEMENTWISE = {
    "torch": {"SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "Adagrad", "Adadelta", "ASGD"},
    "deepspeed": {"FusedAdam", "DeepSpeedCPUAdam"},
    "apex": {"FusedAdam"},
}


def is_elementwise(optimizer: Optimizer) -> bool:
    package, name = author(optimizer)
    return name in _ELEMENTWISE.get(package, ())


def is_torchs(optimizer: Optimizer) -> bool:
    return author(optimizer).package == "torch"


def is_fused(optimizer: Optimizer) -> bool:
    return is_torchs(optimizer) and all(group.get("fused") for group in optimizer.param_groups)


def runs_closure_first(optimizer: Optimizer) -> bool:
    """Whether its step calls the closure once, and then treats each parameter apart.

    Step hooks rule that out, since they must see all parameters, and run before the closure.
    """
    package, name = author(optimizer)
    is_known = is_elementwise(optimizer) or (package == "torch" and name != "LBFGS")
    return is_known and not has_step_hooks(optimizer)


def can_step_in_parts(optimizer: Optimizer) -> bool:
    """Whether stepping some parameters now and the rest later is known to equal one step."""
    return is_torchs(optimizer) and is_elementwise(optimizer) and not has_step_hooks(optimizer)


def is_zero_redundancy(optimizer: Optimizer) -> bool:
    """Whether it is torch's ZeroRedundancyOptimizer, which steps different parameters on each rank."""
    return any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__)


def runs_torchs_kernels(optimizer: Optimizer) -> bool:
    """Whether the step calls torch's optimizer kernels, which need each gradient in its parameter's dtype."""
    kinds = type(optimizer).__mro__[:-2]  # without Optimizer and object, which every optimizer has
    if not any(kind.__module__.startswith("torch.") for kind in kinds):
        return False
    step_is_torchs = type(optimizer).step.__module__.startswith("torch.optim.")  # also through `functools.wraps`
    return step_is_torchs or any(group.get("fused") or group.get("foreach") for group in optimizer.param_groups)


def author(optimizer: Optimizer) -> Author:
    """The package and the class that wrote all the code of this optimizer's step, or else `UNKNOWN`."""
    step = _unwrapped(getattr(optimizer.step, INNER, optimizer.step))
    kind = _defining_class(optimizer, step)
    if kind is None or _overrides_a_helper(optimizer, kind):
        return UNKNOWN
    module = step.__globals__["__name__"]
    package = module.partition(".")[0]
    if package != kind.__module__.partition(".")[0]:  # another package has patched the class's step
        return UNKNOWN
    if module.startswith("torch.") and not module.startswith("torch.optim."):  # such as torch.distributed's wrappers
        return UNKNOWN
    return Author(package, kind.__name__)


def _defining_class(optimizer: Optimizer, step: Any) -> type | None:
    """The optimizer's class or base class that has `step` as its method, and is a global of the module of `step`."""
    scope = getattr(step, "__globals__", {})
    for kind in type(optimizer).__mro__:
        if scope.get(kind.__name__) is kind and _unwrapped(vars(kind).get("step")) is step:
            return kind
    return None


def _overrides_a_helper(optimizer: Optimizer, base: type) -> bool:
    """Whether the instance or a subclass replaces a private method of `base`.

    The step calls such methods, for example to collect a group's tensors, so unknown code would see local shards.
    """
    kinds = type(optimizer).__mro__
    subclasses = [kind for kind in kinds[: kinds.index(base)] if not kind.__module__.startswith("torch.optim")]
    for owner in (optimizer, *subclasses):
        for name in vars(owner):
            is_private = name.startswith("_") and not name.startswith("__")
            if is_private and callable(getattr(base, name, None)):
                return True
    return False


def _unwrapped(step: Any) -> Any:
    """The step's function, without the wrappers that torch puts around it. Those do not look at parameters."""
    step = getattr(step, "__func__", step)
    while getattr(step, "__code__", None) in _torchs_wrappers():
        step = step.__wrapped__
    return step


@cache
def _torchs_wrappers() -> set[CodeType]:
    """The code of the wrappers for schedulers, for hooks and the profiler, and for the gradient mode."""
    probe = torch.optim.SGD([torch.zeros(1, device="cpu")])
    torch.optim.lr_scheduler.ConstantLR(probe)  # wraps the probe's step
    torchs_files = {torch.optim.lr_scheduler.__file__, Optimizer.step.__code__.co_filename}
    codes = {torch.no_grad()(lambda: None).__code__}
    step: Any = probe.step
    while hasattr(step, "__wrapped__"):
        if step.__code__.co_filename in torchs_files:
            codes.add(step.__code__)
        step = step.__wrapped__
    return codes
