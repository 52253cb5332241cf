"""`trainer.model` during `fit`, where DDP and FSDP have their wrappers.

Programs call `self.trainer.model.no_sync()` or `.clip_grad_norm_()`, and read `.module`. The module cannot have those
attributes itself, since code that follows `.module` until there is none would never end. So a proxy has them, and
otherwise passes for the module: `isinstance(trainer.model, MyModule)` is true, and a copy is a copy of the module.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_fsdp_ext.config import stock
from lightning_fsdp_ext.engine import Unsupported

from . import run
from .join import check_options


def clip_grad_norm_(module: nn.Module, max_norm: float, norm_type: float = 2.0) -> Tensor:
    return torch.nn.utils.clip_grad_norm_(module.parameters(), max_norm, norm_type)


class Wrapper:
    module: nn.Module

    def __init__(self, module: nn.Module) -> None:
        vars(self)["module"] = module

    # What the wrappers of DDP and FSDP have.

    def no_sync(self) -> AbstractContextManager[None]:
        return run.no_sync(self.module)

    @property
    def require_backward_grad_sync(self) -> bool:
        return run.syncs_gradients(self.module)

    @property
    def process_group(self) -> Any:
        return dist.group.WORLD

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        return clip_grad_norm_(self.module, max_norm, norm_type)

    def register_comm_hook(self, state: object, hook: object) -> None:
        stock.check_comm_hook(hook)

    def join(
        self, divide_by_initial_world_size: bool = True, enable: bool = True, throw_on_early_termination: bool = False
    ) -> AbstractContextManager[None]:
        """Under the Trainer, a rank that runs dry always joins."""
        if enable:
            check_options(divide_by_initial_world_size)
        if enable and throw_on_early_termination:
            raise Unsupported(
                "Under fsdp_ext, a rank that runs out of batches serves the others until the epoch ends, and never "
                "throws. Remove throw_on_early_termination. To stop at the shortest rank, set limit_train_batches."
            )
        return nullcontext()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = self.module(*args, **kwargs)
        run.arm_backward_of(self.module, output)
        return output

    # Passing for the module.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "require_backward_grad_sync":
            run.set_syncs_gradients(self.module, value)
        else:
            setattr(self.module, name, value)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.module

    def __hash__(self) -> int:
        return hash(self.module)

    def __repr__(self) -> str:
        return repr(self.module)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Unpickles as the module itself. `next(iter([x]))` is an identity function that names only builtins."""
        return next, (iter([self.module]),)
