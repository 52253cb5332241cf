"""`trainer.model` during `fit`, where DDP and FSDP have their wrappers."""

from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor, nn

from lightning_fsdp_ext.config import stock
from lightning_fsdp_ext.engine import Arming, Averaging, Unsupported, models_of


class Wrapper:
    """It passes for the module in every way, and has the attributes of those wrappers too.

    The module cannot have them itself: code that follows `.module` until there is none would never end.
    """

    module: nn.Module

    def __init__(self, module: nn.Module) -> None:
        vars(self)["module"] = module

    def no_sync(self) -> AbstractContextManager[None]:
        return stock.no_sync(self.module)

    @property
    def require_backward_grad_sync(self) -> bool:
        return self._arming.wanted is Averaging.NOW

    @property
    def process_group(self) -> Any:
        return dist.group.WORLD

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        return stock.clip_grad_norm_(self.module, max_norm, norm_type)

    def register_comm_hook(self, state: object, hook: object) -> None:
        stock.check_comm_hook(hook)

    def join(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Unsupported(
            "fsdp_ext has no join(): every rank must call backward the same number of times. Give the ranks equal "
            "numbers of batches, as DistributedSampler or limit_train_batches does."
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = self.module(*args, **kwargs)
        for model in models_of(self.module):
            model.reducer.arming.after_forward(output)
        return output

    @property
    def _arming(self) -> Arming:
        return models_of(self.module)[0].reducer.arming

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "require_backward_grad_sync":
            self._arming.wanted = Averaging.NOW if value else Averaging.NO_SYNC
        else:
            setattr(self.module, name, value)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.module

    def __hash__(self) -> int:
        return hash(self.module)

    def __repr__(self) -> str:
        return repr(self.module)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is a copy of the module."""
        return next, (iter([self.module]),)
