"""Every private name of torch's that the package uses, each behind one that says what it is for.

`tests/internal/test_private_names.py` checks that torch still has them, and that no other module uses any.
"""

# ruff: noqa: F401

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial, reduce
from itertools import chain, filterfalse
from operator import attrgetter, methodcaller
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.utils
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch._C._dynamo.guards import _reinterpret_tensor  # type: ignore[attr-defined]
from torch._ops import OpOverload
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.filesystem import _StorageInfo as StorageInfo
from torch.optim import optimizer as optimizers
from torch.optim._muon import _adjust_lr as muon_learning_rate
from torch.optim._muon import _zeropower_via_newtonschulz as orthogonalise
from torch.serialization import _get_layout as layout_named  # type: ignore[attr-defined]
from torch.utils import checkpoint
from torch.utils._foreach_utils import _foreach_supported_types as types_with_foreach
from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily
from torch.utils._pytree import tree_leaves, tree_map_only

# Tensors and their memory.

# `alias(buffer, shape, strides, offset)` equals `buffer.as_strided(...).data`, in a third of the time. The result is no
# view, and has a version counter of its own. Pass tuples, since some versions of torch refuse a torch.Size.
alias: Callable[[Tensor, tuple[int, ...], tuple[int, ...], int], Tensor] = _reinterpret_tensor
share_memory = torch._C._is_alias_of  # type: ignore[attr-defined]
version = attrgetter("_version")  # counts in-place writes
is_view = Tensor._is_view
base_of = attrgetter("_base")  # of a view, and None for any other tensor
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_zero_ = torch._foreach_zero_
foreach_norm = torch._foreach_norm


def write_count(tensor: Tensor) -> int:
    """The number of in-place writes so far. An inference tensor does not count them, and gives 0."""
    return 0 if tensor.is_inference() else version(tensor)


def storage_users(storage: torch.UntypedStorage) -> int:
    """The number of tensors in this storage. torch's own count includes the Python object for the storage."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def is_shared_with_others(tensor: Tensor, known_users: int) -> bool:
    """Whether more tensors use this tensor's storage than the `known_users`, which include the tensor itself."""
    return storage_users(tensor.untyped_storage()) > known_users


def swap_tensors(first: Tensor, second: Tensor) -> None:
    """Swap the contents of two tensors. `first` keeps its hooks.

    `torch.utils.swap_tensors` would refuse a tensor to which an RNN or weight norm keeps a reference.
    """
    torch._C._swap_tensor_impl(first, second)
    for hooks in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if getattr(first, hooks) is not None:
            setattr(first, hooks, getattr(first, hooks))  # registers them with the new contents


# Tensor subclasses and operators.

PARAMETER_MARK = "_is_param"  # the attribute that makes a subclass's instance count as an nn.Parameter
no_torch_function: Any = torch._C._disabled_torch_function_impl
without_torch_function = torch._C.DisableTorchFunctionSubclass
without_dispatch = torch._C._DisableTorchDispatch
without_functorch = torch._C._DisableFuncTorch
never_compiled = torch._disable_dynamo
_SKIPPED = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)
schema_of = attrgetter("_schema")
overload_name = attrgetter("_overloadname")
TO_COPY = "_to_copy"
UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
FOREACH = "_foreach_"  # the prefix of the operators on lists of tensors
FUSED_STEPS = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")
set_data = torch._C.TensorBase.data.__set__  # type: ignore[attr-defined]  # bypasses a subclass's own setter
can_set_data = torch.ops.aten._has_compatible_shallow_copy_type.default  # `tensor.data = value` calls it first
torch_can_set_data = partial(can_set_data._op_dk, torch.DispatchKey.CompositeImplicitAutograd)  # torch's kernel


def never_traced(function: Any) -> Any:
    """Keep torch.compile out of a function and its callees. Unlike `never_compiled`, this adds no cost to a call."""
    eval_frame.set_code_exec_strategy(function.__code__, _SKIPPED)
    return function


def wrapper_tensor(kind: type[Tensor], shape: Sequence[int], **geometry: Any) -> Any:
    """An instance of a subclass with no memory of its own, which refuses to give C++ a pointer."""
    if torch.is_inference_mode_enabled():  # autograd cannot make an inference tensor the view of a normal one
        with torch.inference_mode(False):
            return wrapper_tensor(kind, shape, **geometry)
    tensor = Tensor._make_wrapper_subclass(kind, shape, **geometry)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def has_python_dispatch(tensor: Tensor) -> bool:
    return torch._C._dispatch_keys(tensor).has(torch.DispatchKey.Python)


# Autograd.

backward_id = torch._C._current_graph_task_id  # of the innermost running backward
NO_BACKWARD = -1
call_after_backward = torch.autograd.Variable._execution_engine.queue_callback
backward_will_run: Callable[[Any], bool] = torch._C._will_engine_execute_node
outside_custom_function = torch._C._is_fwd_grad_enabled  # an autograd.Function turns forward-mode gradients off
in_functorch_transform = torch._C._are_functorch_transforms_active
saved_tensors_hooks_in_force = partial(torch._C._autograd._top_saved_tensors_default_hooks, True)
push_saved_tensors_hooks = torch._C._autograd._push_saved_tensors_default_hooks
pop_saved_tensors_hooks = torch._C._autograd._pop_saved_tensors_default_hooks
gradient_hooks = attrgetter("_backward_hooks")
post_accumulate_hooks = attrgetter("_post_accumulate_grad_hooks")
FunctionBase: Any = torch.autograd.function._SingleLevelFunction
apply_function = vars(torch._C._FunctionBase)["apply"]  # torch's own `apply`, called as `(cls, *args)`
saved_by = attrgetter("_raw_saved_tensors")  # the tensors that an autograd.Function's node has saved
RUN_BACKWARD = "_engine_run_backward"  # the function of torch.autograd in which `grad` and `backward` both end
backward_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
is_profiling = torch.autograd._profiler_enabled


def is_checkpoint_hook(pack: Any) -> bool:
    """Whether this pack hook for saved tensors is that of torch's non-reentrant activation checkpointing."""
    return getattr(pack, "__qualname__", "").startswith("_checkpoint_hook")


def outside_selective_checkpoint() -> AbstractContextManager[Any]:
    """Hide operators from a selective checkpoint, which replays results by their order in the forward."""
    kinds = checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode
    return _pop_mode_temporarily() if isinstance(_get_current_dispatch_mode(), kinds) else nullcontext()


def in_backward() -> bool:
    return backward_id() != NO_BACKWARD


# Modules and state dicts.

PARAMETERS = "_parameters"  # the attribute that holds a module's own parameters
own_parameters = attrgetter(PARAMETERS)
own_buffers = attrgetter("_buffers")
own_modules = attrgetter("_modules")
NormBase = nn.modules.batchnorm._NormBase  # batch and instance normalization
INITIALISERS = ("reset_parameters", "_reset_parameters")
COMPILED_CHILD = "_orig_mod"  # the module inside torch.compile's wrapper
CHECKPOINTED_CHILD = "_checkpoint_wrapped_module"  # the module inside torch's CheckpointWrapper
REPARAMETRIZED = "_orig"  # ends the name of a weight that spectral_norm has replaced
# Where TorchScript, its tracer, the old ONNX exporter and torch.export first look at a module.
CAPTURES = {
    "torch.jit._recursive": "create_script_module",
    "torch.jit": "_get_trace_graph",
    "torch.export._trace": "_export",
}
MODULE_VERSIONS = "_metadata"  # the attribute of a state dict that holds each module's version
EXTRA_STATE = "_extra_state"  # ends the key of what a module's `get_extra_state` returns


def forward_pre_hooks(module: nn.Module) -> Iterable[Any]:
    return module._forward_pre_hooks.values()


def call_hooks(module: nn.Module) -> list[Any]:
    """The hooks that run around the module's forward or backward."""
    tables = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return [hook for table in tables for hook in table.values()]


def bare_copy(module: nn.Module) -> nn.Module:
    """A copy of a module tree that shares its tensors and attributes. A call runs just the forward of the class."""
    copy = object.__new__(type(module))
    attributes = vars(copy)
    attributes.update(vars(module))
    attributes.update(vars(nn.Module()))  # empty tables
    attributes.pop("forward", None)
    attributes.pop("_compiled_call_impl", None)
    attributes["training"] = module.training
    copy._parameters.update(module._parameters.items())
    copy._buffers.update(module._buffers)
    for name, child in module._modules.items():
        copy._modules[name] = None if child is None else bare_copy(child)
    return copy


def ignored_by_ddp(root: nn.Module) -> set[str]:
    """The parameters and buffers that a model asks DDP to leave alone."""
    return set(getattr(root, "_ddp_params_and_buffers_to_ignore", ()))


def raw_stream_getter(device_index: int) -> Callable[[], int]:
    """A function for the address of a GPU's current stream, without the cost of making a Stream object."""
    return partial(torch._C._cuda_getCurrentRawStream, device_index)


def shared_buffers(root: nn.Module) -> list[Tensor]:
    """The buffers that DDP broadcasts."""
    if rank_local := ignored_by_ddp(root):
        return [buffer for name, buffer in root.named_buffers() if name not in rank_local]
    # Each step asks, and `buffers()` would build the name of every module on its way.
    found: dict[Tensor | None, None] = {}
    seen: set[nn.Module | None] = {None}
    level = [root]  # the modules at one depth of the tree
    while level:
        seen.update(level)
        found.update(dict.fromkeys(_values_of(map(own_buffers, level))))
        level = list(filterfalse(seen.__contains__, _values_of(map(own_modules, level))))
    return [buffer for buffer in found if buffer is not None]


def _values_of(tables: Iterable[Any]) -> Iterator[Any]:
    return chain.from_iterable(map(methodcaller("values"), filter(None, tables)))


def chosen_by(wrap_policy: Any, root: nn.Module) -> Iterable[nn.Module]:
    """The modules that one of FSDP1's policy objects, such as a ModuleWrapPolicy, would wrap."""
    return wrap_policy._run_policy(root, ignored_modules=set(), root_kwargs={})


# Optimizers and loss scalers.

UNSCALES_IN_STEP = "_step_supports_amp_scaling"  # an attribute of fused optimizers
scaler_states = attrgetter("_per_optimizer_states")  # by the id of the optimizer


def is_initialised(optimizer: torch.optim.Optimizer) -> bool:
    """Whether `Optimizer.__init__` has run. A wrapper around another optimizer often skips it."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def has_load_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether hooks for `load_state_dict` can be registered on the optimizer."""
    return "_optimizer_load_state_dict_pre_hooks" in vars(optimizer)


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    if optimizers._global_optimizer_pre_hooks or optimizers._global_optimizer_post_hooks:
        return True
    if not is_initialised(optimizer):
        return False
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


# Process groups. torch 2.13 renamed several of these.

all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
broadcast_coalesced = dist._broadcast_coalesced
is_join_enabled = attrgetter("_join_config.enable")  # of a Joinable
default_store = dist.distributed_c10d._get_default_store
# The methods of a process group in which all of its ranks must take part.
GROUP_METHODS = vars(dist.ProcessGroup).keys() & {
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "barrier", "monitored_barrier", "gather", "scatter"),
    *("allgather", "allgather_coalesced", "_allgather_base", "all_gather_single", "all_gather_single_coalesced"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single", "reduce_scatter_single_coalesced"),
    *("allgather_into_tensor_coalesced", "reduce_scatter_tensor_coalesced"),
    *("alltoall", "alltoall_base", "all_to_all_single", "shutdown"),
}


def register_fake_backend() -> None:
    """The backend "fake" has process groups that connect to nobody, and whose collectives return at once."""
    import torch.testing._internal.distributed.fake_pg


def abort_nccl_groups(device: torch.device) -> None:
    """Abort all NCCL groups, in the same order on every rank and in one NCCL group call, or the aborts can deadlock."""
    names = dist.distributed_c10d._world.pg_names
    groups = [group for group in names if "nccl" in dist.get_backend(group)]
    if not groups:
        return
    groups.sort(key=names.__getitem__, reverse=True)
    with _one_nccl_call(groups[0], device):
        for group in groups:
            group.abort()


@contextmanager
def _one_nccl_call(group: Any, device: torch.device) -> Iterator[None]:
    backend = group._get_backend(device)
    if hasattr(backend, "_group_start"):
        backend._group_start()
        yield
        backend._group_end()
    else:  # The NCCL backend of torch 2.16 has only coalescing.
        with dist.distributed_c10d._coalescing_manager(group, device if backend.supports_coalescing else None):
            yield


@never_compiled
def move_like_ddp(inputs: Any, device: torch.device) -> Any:
    """Move the tensors in nested tuples, lists and dicts, as DDP's forward does."""
    if all(leaf.device == device for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)):
        return inputs
    (moved,) = dist.utils._recursive_to(inputs, device, use_side_stream_for_tensor_copies=False)
    return moved
