"""From a policy, in any of its forms, to the names of the modules that it selects."""

import difflib
import inspect
import pkgutil
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn
from torch.distributed.fsdp.wrap import CustomPolicy

from lightning_fsdp_ext.engine import SEQUENCES, is_callable, torch_private, uncompiled

TorchPolicy: Any = CustomPolicy.__base__  # what torch's wrap policies have in common
# Strings come first, so that LightningCLI leaves names as they are.
Policy = str | list[str] | type[nn.Module] | Iterable[Any] | TorchPolicy | Callable[..., Any]


class Selection:
    """A policy whose form is checked at once, and which is matched against the model when there is one."""

    def __init__(self, key: str, policy: Any) -> None:
        self.key = key
        several = isinstance(policy, Iterable) and not isinstance(policy, (str, nn.Module))
        items = list(policy) if several else [policy]
        # A list of one means the same as its item. YAML reads Python's None as text.
        word = items[0].strip().lower() if len(items) == 1 and isinstance(items[0], str) else None
        self.policy = None if word == "none" else policy
        self.is_auto = word == "auto"
        self._items = [] if self.policy is None or self.is_auto else items
        for item in self._items:
            wrong_class = isinstance(item, type) and not issubclass(item, nn.Module)
            if wrong_class or not (isinstance(item, (str, TorchPolicy)) or callable(item)):
                raise ValueError(
                    f"{key}={policy!r} is not allowed. Give modules, their classes, the names of either, a wrap policy "
                    "of torch's, or a function of a module."
                )

    def names(self, root: nn.Module, may_be_empty: bool = False) -> tuple[str, ...]:
        if self.policy is None:
            return ()
        modules = dict(root.named_modules())
        chosen = (
            set(repeated_blocks(root))
            if self.is_auto
            else {m for item in self._items for m in self._match(item, modules)}
        )
        if not chosen and self.key == "auto_wrap_policy" and self._items and all(map(_goes_by_size, self._items)):
            # As stock FSDP does where a size suits the real model, and this is a small one.
            warnings.warn(
                f"{self.key}={self.policy!r} matches no module, so the whole model is one unit.", stacklevel=2
            )
            return ("",)
        if not chosen and (self._items or not may_be_empty):
            raise ValueError(f"{self.key}={self.policy!r} matches no module. The model has {_classes(modules)}.")
        # Hooks on a compiled module's wrapper stay out of its graph.
        wrappers = {uncompiled(module): module for module in modules.values() if uncompiled(module) is not module}
        chosen = {wrappers.get(module, module) for module in chosen}
        return tuple(name for name, module in modules.items() if module in chosen)

    def _match(self, item: Any, modules: dict[str, nn.Module]) -> Iterable[nn.Module]:
        root = modules[""]
        if isinstance(item, str):
            return self._match_name(item.strip(), modules)
        if isinstance(item, type):
            return [module for module in modules.values() if isinstance(module, item)]
        if isinstance(item, nn.Module):
            if item not in set(modules.values()):
                raise ValueError(f"{self.key} lists a {type(item).__name__} that is not part of the model.")
            return [item]
        if isinstance(item, TorchPolicy):
            return torch_private.chosen_by(item, root)
        if "recurse" in inspect.signature(item).parameters:
            chosen: list[nn.Module] = []
            _ask_recursively(item, root, chosen)
            return chosen
        return [module for module in modules.values() if item(module)]

    def _match_name(self, name: str, modules: dict[str, nn.Module]) -> Iterable[nn.Module]:
        found = [
            module
            for path, module in modules.items()
            if name == path != ""
            or any(name in (kind.__name__, f"{kind.__module__}.{kind.__qualname__}") for kind in type(module).__mro__)
        ]
        if found:
            return found
        try:
            target = pkgutil.resolve_name(name) if "." in name else None
        except (ImportError, AttributeError, ValueError):
            target = None
        if callable(target):
            return self._match(target, modules)
        close = difflib.get_close_matches(name, [type(module).__name__ for module in modules.values()], n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"{self.key}: {name!r} matches no module.{hint} The model has {_classes(modules)}.")


def _goes_by_size(item: Any) -> bool:
    """torch's size-based policy, or a function of its protocol. One that names classes means to find them."""
    if not inspect.isfunction(function := getattr(item, "func", item)):
        return False
    names = inspect.signature(function).parameters.keys()
    return "recurse" in names and not names & {"transformer_layer_cls", "module_classes", "lambda_fn"}


def repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost repeated blocks."""
    for child in module.children():
        composite = next(child.children(), None) is not None and next(child.parameters(), None) is not None
        if isinstance(module, SEQUENCES) and composite and is_callable(child):
            yield child
        else:
            yield from repeated_blocks(child)


def _ask_recursively(policy: Callable[..., bool], module: nn.Module, chosen: list[nn.Module]) -> int:
    """Follow the protocol of torch's wrap functions. Returns the number of elements that were taken."""
    numel = sum(param.numel() for param in module.parameters())
    if not policy(module=module, recurse=True, nonwrapped_numel=numel):
        return 0
    taken = sum(_ask_recursively(policy, child, chosen) for child in module.children())
    if policy(module=module, recurse=False, nonwrapped_numel=numel - taken):
        chosen.append(module)
        return numel
    return taken


def _classes(modules: dict[str, nn.Module]) -> str:
    return ", ".join(sorted({type(module).__name__ for module in modules.values()}))
