"""From a policy, in any of its forms, to the names of the modules that it selects.

A strategy is built before there is a model, so a policy's form is checked at once and its modules are found later. A
policy that finds nothing raises, since a typo would otherwise leave the model one unit. For example,
`["Block", "net.head"]` selects every module whose class is named Block, and the module at the path `net.head`.
"""

import difflib
import inspect
import pkgutil
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from lightning_fsdp_ext.engine import SEQUENCES, is_callable, lightning_compat, torch_private, uncompiled

from .fsdp1 import WrapPolicy

# Strings come first, so that LightningCLI leaves names as they are.
Policy = str | list[str] | type[nn.Module] | Iterable[Any] | WrapPolicy | Callable[..., Any]


class Selection:
    """The policy that was given for the option `key`."""

    def __init__(self, key: str, policy: Any) -> None:
        self.key = key
        is_collection = isinstance(policy, Iterable) and not isinstance(policy, (str, nn.Module))
        items = list(policy) if is_collection else [policy]
        word = _only_word(items)
        self.policy = None if word == "none" else policy  # YAML reads Python's None as text
        self.is_as_needed = word == "as_needed"
        if self.is_as_needed and key != "activation_checkpointing_policy":
            raise ValueError(f"{key}={policy!r} is not allowed. Only activation_checkpointing_policy takes that word.")
        self.is_auto = word == "auto" or self.is_as_needed  # Both select the repeated blocks.
        self._items = [] if self.policy is None or self.is_auto else items
        if not all(map(_is_allowed, self._items)):
            raise ValueError(
                f"{key}={policy!r} is not allowed. Give modules, their classes, the names of either, a wrap policy "
                "of torch's, or a function of a module."
            )

    @property
    def argument(self) -> Any:
        """A policy that gives this selection again. The user's own may be an iterator, which is used up by now."""
        if self.policy is None:
            return None
        if self.is_as_needed:
            return "as_needed"
        return "auto" if self.is_auto else list(self._items)

    def names(self, root: nn.Module, may_be_empty: bool = False) -> tuple[str, ...]:
        """`may_be_empty` lets "auto" or an empty list find nothing. Anything that the user lists must be found."""
        if self.policy is None:
            return ()
        modules = dict(root.named_modules())
        if self.is_auto:
            chosen = set(repeated_blocks(root))
        else:
            chosen = {module for item in self._items for module in self._match(item, modules)}
        if not chosen and self._chooses_units_by_size():
            # The size suits the real model, and this is a small one for a test. Stock FSDP accepts that too.
            warnings.warn(
                f"{self.key}={self.policy!r} matches no module, so the whole model is one unit.", stacklevel=2
            )
            return ("",)
        if not chosen and (self._items or not may_be_empty):
            raise ValueError(f"{self.key}={self.policy!r} matches no module. The model has {_classes(modules)}.")
        # A compiled module is selected by its wrapper, whose hooks stay out of the compiled graph.
        wrappers = {uncompiled(module): module for module in modules.values() if uncompiled(module) is not module}
        chosen = {wrappers.get(module, module) for module in chosen}
        return tuple(name for name, module in modules.items() if module in chosen)

    def _chooses_units_by_size(self) -> bool:
        if self.key != "auto_wrap_policy" or not self._items:
            return False
        return all(map(lightning_compat.selects_by_size, self._items))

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
        if isinstance(item, WrapPolicy):
            return torch_private.chosen_by(item, root)
        if "recurse" in inspect.signature(item).parameters:
            chosen: list[nn.Module] = []
            _ask_recursively(item, root, chosen)
            return chosen
        return [module for module in modules.values() if item(module)]

    def _match_name(self, name: str, modules: dict[str, nn.Module]) -> Iterable[nn.Module]:
        """`name` is a module's path, the name of its class, or the import path of a class or a function."""
        found = [module for path, module in modules.items() if _is_named(module, path, name)]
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


def _only_word(items: list[Any]) -> str | None:
    """The item in lower case, if there is just one and it is text. So `["Auto"]` means the same as "auto"."""
    if len(items) == 1 and isinstance(items[0], str):
        return items[0].strip().lower()
    return None


def _is_allowed(item: Any) -> bool:
    if isinstance(item, type):
        return issubclass(item, nn.Module)
    return isinstance(item, (str, WrapPolicy)) or callable(item)


def _is_named(module: nn.Module, path: str, name: str) -> bool:
    if path and name == path:
        return True
    return any(name in (kind.__name__, f"{kind.__module__}.{kind.__qualname__}") for kind in type(module).__mro__)


def repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of module sequences that have children and parameters, such as a transformer's layers."""
    for child in module.children():
        has_children = next(child.children(), None) is not None
        has_parameters = next(child.parameters(), None) is not None
        if isinstance(module, SEQUENCES) and has_children and has_parameters and is_callable(child):
            yield child
        else:
            yield from repeated_blocks(child)


def _ask_recursively(policy: Callable[..., bool], module: nn.Module, chosen: list[nn.Module]) -> int:
    """Follow the protocol of torch's wrap functions. Returns how many parameter elements the chosen modules hold."""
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
