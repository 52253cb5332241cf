"""Puts the hooks on a module, each with its undoing."""

import weakref
from collections.abc import Callable

from torch import nn

from ..compat.torch_private import PARAMETERS, own_parameters
from ..core.forward import Checkpointed, Enter, HookedModule, Inert, Leave, Parameters
from ..model import ShardedModel
from . import quantised
from .assemble import Assembly
from .policy import below


def attach(root: nn.Module, model: ShardedModel, assembly: Assembly, hooked: list[nn.Module]) -> None:
    boundaries = set(hooked)

    def on_detach(module: nn.Module, undo: Callable[[nn.Module], object]) -> None:
        reference = weakref.ref(module)
        model.undo.append(lambda: (alive := reference()) is not None and undo(alive))

    def with_weights(module: nn.Module) -> HookedModule:
        return HookedModule(model.forward, list(dict.fromkeys(below(module, boundaries))))

    for module in root.modules():
        if (bindings := assembly.bindings_of(module)) and not isinstance(own_parameters(module), Parameters):
            setattr(module, PARAMETERS, Parameters(module, model.forward, bindings))
            on_detach(module, lambda module: setattr(module, PARAMETERS, dict(own_parameters(module).items())))
        if isinstance(module, nn.RNNBase) and any(map(assembly.bindings_of, module.modules())):
            vars(module)["flatten_parameters"] = Inert()  # cuDNN would move the weights out of their buffer
            on_detach(module, lambda module: vars(module).pop("flatten_parameters"))
    for module in dict.fromkeys([root, *hooked]):
        called = with_weights(module) if module in boundaries else HookedModule(model.forward, [])
        enter = module.register_forward_pre_hook(Enter(called, model), prepend=True)
        leave = module.register_forward_hook(Leave(called, model), always_call=True)
        model.undo += [enter.remove, leave.remove]
    # Autograd would hold each dequantised weight until backward, so such a layer dequantises it again.
    wrappers = [m for m in root.modules() if any(map(quantised.is_wrapper, m.parameters(recurse=False)))]
    leaves = [module for module in wrappers if not model.settings.replicate and next(module.children(), None) is None]
    for module in dict.fromkeys([*map(root.get_submodule, model.settings.checkpointed), *leaves]):
        if isinstance(vars(module).get("forward"), Checkpointed):  # by another model that shares it
            continue
        vars(module)["forward"] = Checkpointed(module, with_weights(module), model.mesh.device)
        on_detach(module, _restore_forward)


def _restore_forward(module: nn.Module) -> None:
    forward = vars(module).get("forward")
    if isinstance(forward, Checkpointed):
        del vars(module)["forward"]
        if forward.replaced:
            vars(module)["forward"] = forward.replaced
