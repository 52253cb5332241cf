"""Looks over a module before it is sharded: what is refused, what stays whole, and what gathers in low precision."""

from collections import defaultdict
from collections.abc import Set
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..compat.torch_private import NormBase, has_python_dispatch, ignored_by_ddp
from ..settings import Settings
from ..tensor.contents import Deferred
from ..tensor.sharded import ShardedTensor
from . import quantised
from .sharing import Links

# Autocast casts all the weights of these layers before it uses them, so gathering them low changes no number.
_CAST_LAYERS = (
    *(nn.Linear, nn.MultiheadAttention),
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_CAST_FORWARDS = {layer.forward for layer in _CAST_LAYERS}
_CAST_NAMES = {"weight", "bias", "in_proj_weight", "in_proj_bias", "q_proj_weight", "k_proj_weight", "v_proj_weight"}


@dataclass
class Survey:
    names: dict[Tensor, str] = field(default_factory=dict)  # every parameter that the engine looks after
    sharded: set[Tensor] = field(default_factory=set)
    cast: set[Tensor] = field(default_factory=set)  # gathered in autocast's dtype
    # For each quantised weight, its layer and all its tensors.
    quantised: dict[Tensor, tuple[nn.Module, list[Tensor]]] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def survey(root: nn.Module, settings: Settings, borrowed: Set[Tensor], linked: Links) -> Survey:
    _refuse_unsupported(root)
    result = Survey()
    local = ignored_by_ddp(root)
    weights = quantised.weights_of(root).items()
    result.names = {param: name for param, name in weights if name not in local and param not in borrowed}
    whole: set[Tensor] = {param for name in settings.ignored for param in root.get_submodule(name).parameters()}
    reasons: dict[str, list[str]] = defaultdict(list)
    sharing = [param for param, name in result.names.items() if name in linked.inside]
    aliased = [param for param, name in result.names.items() if name in linked.outside and param not in whole]
    whole.update(sharing, aliased)
    if sharing:
        reasons["parameters that share memory with another, or with a buffer"] = [result.names[p] for p in sharing]
    exact: set[Tensor] = set()
    for module in root.modules():
        # Batch normalization's kernels need weights in the dtype of the running statistics.
        keeps_statistics = isinstance(module, NormBase) and module.track_running_stats
        for key, param in module.named_parameters(recurse=False, remove_duplicate=False):
            if parts := list(quantised.parts(module, param).values()):
                result.quantised[param] = module, parts
                exact.update(parts)
                whole.update(part for part in parts if param in whole or part.numel() <= quantised.SMALL)
                if not quantised.is_wrapper(param):  # bitsandbytes converts the bias in place, in forward
                    whole.update(other for other in module.parameters(recurse=False) if other is not param)
                continue
            if keeps_statistics if settings.cast_all else not is_cast_use(module, key):
                exact.add(param)
            if param in result.names and param not in whole and (reason := _why_whole(module, param)):
                whole.add(param)
                reasons[reason].append(result.names[param])
    if not settings.replicate:
        result.sharded = {param for param in result.names if param not in whole and param.numel() > 1}
        result.notices = [f"Not sharded, as {why}: {_some(names)}" for why, names in reasons.items()]
        if aliased := [param for param in aliased if param.numel() > 1]:
            result.warnings.append(
                f"Other tensors share the memory of {_some([result.names[param] for param in aliased])}, as those from "
                ".data, detach() or state_dict() do. So that they follow training as under DDP, these parameters are "
                "not sharded. To shard them, delete or clone() those tensors first, or take them after the setup."
            )
    if settings.compute_dtype:
        castable = _FLOATS if settings.cast_all else (torch.float32,)
        result.cast = {param for param in result.sharded - exact if param.dtype in castable}
    return result


def is_cast_use(module: nn.Module, name: str) -> bool:
    """Whether autocast casts this weight as the module uses it."""
    kind = type(module)
    is_conv1d = (kind.__name__, kind.__module__) == ("Conv1D", "transformers.pytorch_utils")
    return name in _CAST_NAMES and (is_conv1d or getattr(kind, "forward", None) in _CAST_FORWARDS)


def _why_whole(module: nn.Module, param: Tensor) -> str | None:
    if isinstance(module, getattr(torch.jit, "ScriptModule", ())):  # torch is retiring these
        return "parameters of a scripted module"
    if type(param) not in (nn.Parameter, ShardedTensor) and not isinstance(param, Deferred):
        return f"parameters of type {type(param).__name__}"
    if param.is_complex():
        return "complex parameters"
    return None


def _refuse_unsupported(root: nn.Module) -> None:
    for name, module in root.named_modules():
        if any(kind.__name__ in ("FullyShardedDataParallel", "FSDPModule") for kind in type(module).__mro__):
            raise ValueError(
                f"{name or 'The model'} is already wrapped by torch's FSDP. Remove that call and use auto_wrap_policy."
            )
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse and module.weight.requires_grad:
            raise ValueError(f"{name} has sparse gradients, which cannot be sharded. Use sparse=False.")
    for name, param in root.named_parameters():
        if nn.parameter.is_lazy(param):
            raise ValueError(f"{name} is a lazy parameter with no shape yet. Run one forward before the Trainer does.")
        has_dispatch = has_python_dispatch(param) and not (
            isinstance(param, (ShardedTensor, Deferred)) or quantised.is_wrapper(param)
        )
        if has_dispatch or param.is_quantized or param.is_sparse:
            kind = type(param).__name__ if has_dispatch else f"{param.layout} {param.dtype} tensor"
            raise ValueError(f"{name} is a {kind}, which can be neither sharded nor copied. Use a plain parameter.")


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
