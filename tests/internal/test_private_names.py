"""What torch and Lightning may take away in any release: private names."""

import ast
import importlib
import inspect
import re
from functools import cache, partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import lightning_fsdp_ext
from lightning_fsdp_ext.engine import lightning_compat

PACKAGE = Path(lightning_fsdp_ext.__file__).parent
PRIVATE = re.compile(r"(?<!\w)_[A-Za-z]\w*")
load = importlib.import_module


class Subclass(Tensor):
    pass


class WithExtraState(nn.Module):
    def get_extra_state(self):
        return {}


def ignored_by_ddp():
    module = nn.Module()
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, [])
    return module


def nccl_methods():
    """torch's CPU build has no NCCL backend, so its own abort stands for it."""
    return type("Names", (), dict.fromkeys(dist.distributed_c10d._abort_process_group.__code__.co_names))


def joinable():
    base = load("torch.distributed.algorithms.join").Joinable
    abstract = dict.fromkeys(base.__abstractmethods__ - {"__init__"})
    return type("Blank", (base,), {**abstract, "__init__": lambda self: base.__init__(self)})()


def names_in(module):
    """For names that only torch's CUDA build has, a module of torch's that uses them."""
    return type("Names", (), dict.fromkeys(PRIVATE.findall(inspect.getsource(module))))


def trainer(lightning):
    return lightning.Trainer(accelerator="cpu", logger=False)


# The names that the package uses, and what must have them. Of names joined by "|", one is enough.
TORCH = {
    "_C _disable_dynamo _foreach_add_ _foreach_copy_ _foreach_norm _foreach_zero_": lambda: torch,
    "_cuda_getCurrentRawStream": lambda: names_in(load("torch._dynamo.device_interface")),
    "_get_handlers": lambda: load("torch._dynamo.variables").TorchInGraphFunctionVariable,
    "_torchdynamo_orig_backend": lambda: names_in(load("torch._dynamo.repro.after_dynamo")),
    "_inductor": lambda: torch,
    "_dynamo": lambda: torch._C,
    "_reinterpret_tensor": lambda: torch._C._dynamo.guards,
    "_are_functorch_transforms_active _autograd _current_graph_task_id _dispatch_keys": lambda: torch._C,
    "_disabled_torch_function_impl _is_alias_of _is_fwd_grad_enabled _storage_Use_Count": lambda: torch._C,
    "_set_throw_on_mutable_data_ptr _swap_tensor_impl _will_engine_execute_node": lambda: torch._C,
    "_DisableFuncTorch _DisableTorchDispatch _FunctionBase": lambda: torch._C,
    "_FrameAction _FrameExecStrategy": lambda: torch._C._dynamo.eval_frame,
    "_type_dispatch": lambda: load("torch._dynamo.variables.builder").VariableBuilder,
    "_SingleLevelFunction": lambda: torch.autograd.function,
    "_raw_saved_tensors": lambda: torch._C._FunctionBase,
    "_get_current_dispatch_mode _pop_mode_temporarily": lambda: torch.utils._python_dispatch,
    "_checkpoint_hook _CachedTorchDispatchMode _CachingTorchDispatchMode": lambda: load("torch.utils.checkpoint"),
    "_get_current_graph_task_keep_graph _top_saved_tensors_default_hooks": lambda: torch._C._autograd,
    "_pop_saved_tensors_default_hooks _push_saved_tensors_default_hooks": lambda: torch._C._autograd,
    "_engine_run_backward _profiler_enabled": lambda: torch.autograd,
    "_execution_engine": lambda: torch.autograd.Variable,
    "_backward_hooks _base _is_view _make_wrapper_subclass _post_accumulate_grad_hooks _version": lambda: Tensor,
    "_is_param": lambda: nn.Parameter(torch.zeros(1).as_subclass(Subclass)),
    "_cdata": lambda: torch.UntypedStorage(1),
    "_ops": lambda: torch,
    "_op_dk _overloadname _schema": lambda: torch.ops.aten.add.Tensor,
    "_amp_foreach_non_finite_check_and_unscale_ _to_copy": lambda: torch.ops.aten,
    "_fused_adagrad_ _fused_adam_ _fused_adamw_ _fused_sgd_": lambda: torch.ops.aten,
    "_has_compatible_shallow_copy_type": lambda: torch.ops.aten,
    "_foreach_utils _python_dispatch _pytree": lambda: torch.utils,
    "_foreach_supported_types": lambda: torch.utils._foreach_utils,
    "_buffers _forward_pre_hooks _modules _parameters": nn.Module,
    "_backward_pre_hooks _compiled_call_impl _forward_hooks": nn.Module,
    "_metadata": lambda: nn.Module().state_dict(),
    "_extra_state": lambda: type("Keys", (), WithExtraState().state_dict()),
    "_NormBase": lambda: nn.modules.batchnorm,
    "_recursive _get_trace_graph": lambda: torch.jit,
    "_trace": lambda: load("torch.export._trace") and torch.export,
    "_export": lambda: load("torch.export._trace"),
    "_reset_parameters": lambda: nn.MultiheadAttention,
    "_orig": lambda: type("Ends", (), {name[-5:]: 0 for name in nn.utils.spectral_norm(nn.Linear(1, 1)).state_dict()}),
    "_orig_mod": lambda: torch.compile(nn.Identity(), backend="eager"),
    "_checkpoint_wrapped_module": lambda: checkpoint_wrapper(nn.Identity()),
    "_ddp_params_and_buffers_to_ignore": ignored_by_ddp,
    "_optimizer_load_state_dict_pre_hooks": lambda: torch.optim.SGD([torch.zeros(1)]),
    "_optimizer_step_post_hooks _optimizer_step_pre_hooks": lambda: torch.optim.SGD([torch.zeros(1)]),
    "_global_optimizer_post_hooks _global_optimizer_pre_hooks": lambda: load("torch.optim.optimizer"),
    "_muon": lambda: type("Modules", (), {torch.optim.Muon.step.__module__.split(".")[-1]: 0}),
    "_adjust_lr _zeropower_via_newtonschulz": lambda: load("torch.optim._muon"),
    "_step_supports_amp_scaling": lambda: torch.optim.SGD([torch.zeros(1)], fused=True),
    "_per_optimizer_states": lambda: torch.amp.GradScaler("cpu"),
    "_broadcast_coalesced": lambda: dist,
    "_join_config": lambda: joinable(),
    "_recursive_to": lambda: load("torch.distributed.utils"),
    "_world": lambda: dist.distributed_c10d,
    "_get_backend": lambda: dist.ProcessGroup,
    "_group_end|_coalescing_manager _group_start|_coalescing_manager": nccl_methods,
    "_get_default_store _set_pg_timeout|set_timeout": lambda: dist.distributed_c10d,
    "_allgather_base|all_gather_single _reduce_scatter_base|reduce_scatter_single": lambda: dist.ProcessGroup,
    "_HYBRID_SHARD_ZERO2": lambda: load("torch.distributed.fsdp").ShardingStrategy,
    "_run_policy": lambda: load("torch.distributed.fsdp.wrap").ModuleWrapPolicy,
    "_internal": lambda: load("torch.testing._internal.distributed.fake_pg") and torch.testing,
    "_get_layout": lambda: torch.serialization,
    "_traverse": lambda: load("torch.distributed.checkpoint"),
    "_StorageInfo": lambda: load("torch.distributed.checkpoint.filesystem"),
}
HUGGING_FACE = {"_init_weights _load_pretrained_model _no_split_modules": lambda: load("transformers").PreTrainedModel}
# Each of these is given a copy of Lightning.
LIGHTNING = {
    "_configure_launcher _launcher _layer_sync _start_method _timeout": lambda pl: pl.strategies.DDPStrategy(),
    "_register_ddp_hooks _setup_model": lambda pl: pl.strategies.DDPStrategy,
    "_MultiProcessingLauncher": lambda pl: pl.strategies.launchers,
    "_collect_rank_zero_results _recover_results_in_main_process _strategy": lambda pl: (
        pl.strategies.launchers._MultiProcessingLauncher(pl.strategies.DDPStrategy())
    ),
    "_trainer": lambda pl: pl.LightningModule(),
    "_average_model _device": lambda pl: pl.callbacks.WeightAveraging(),
    "_batches_that_stepped _num_ready_batches_reached _should_check_val_fx _skip_next_val": lambda pl: (
        trainer(pl).fit_loop.epoch_loop
    ),
    "_combined_loader _combined_loader_states_to_load _load_combined_loader_states": lambda pl: trainer(pl).fit_loop,
    "_data_fetcher _last_train_dl_reload_epoch": lambda pl: trainer(pl).fit_loop,
    "_data_source": lambda pl: trainer(pl).fit_loop,
    "_results": lambda pl: trainer(pl).fit_loop.epoch_loop,
    "_forward_cache": lambda pl: load("torchmetrics").MeanMetric(),
    "_EvaluationLoop _FitLoop _PredictionLoop": lambda pl: pl.loops,
    "_DataLoaderIterDataFetcher": lambda pl: pl.loops.fetchers,
    "_lightning_optimizers": lambda pl: pl.strategies.DDPStrategy(),
    "_current_fx_name": lambda pl: pl.LightningModule(),
    "_batch_arg_name _init_val _margin _max_trials _max_val _mode _steps_per_trial": lambda pl: (
        pl.callbacks.BatchSizeFinder()
    ),
    "_logger_connector": trainer,
    "_callback_metrics": lambda pl: trainer(pl)._logger_connector,
    "_link_checkpoint": lambda pl: pl.callbacks.ModelCheckpoint,
    "_iterator": lambda pl: pl.utilities.CombinedLoader([]),
    "_sampler": lambda pl: pl.trainer.connectors.data_connector.DistributedSamplerWrapper([0], 1, 0).dataset,
    "_sampler_iter": lambda pl: iter(torch.utils.data.DataLoader([0])),
    "_set_sampler_epoch": lambda pl: pl.loops.fit_loop,
}
# And these a copy of Fabric.
FABRIC = {
    "_backward_sync_control _convert_stateful_objects_in_state _setup_distributed": lambda f: (
        f.strategies.DDPStrategy()
    ),
    "_BackwardSyncControl": lambda fabric: fabric.strategies.strategy,
    "_optimizer_to_device": lambda fabric: fabric.utilities.optimizer,
    "_move_model_to_device": lambda fabric: fabric.Fabric,
}
ROWS = [pytest.param(names, owner, id=names.split()[0]) for names, owner in (TORCH | HUGGING_FACE).items()] + [
    pytest.param(names, partial(lambda owner, copy: owner(load(copy)), owner, copy), id=f"{copy}-{names.split()[0]}")
    for table, copies in (
        (LIGHTNING, ("lightning.pytorch", "pytorch_lightning")),
        (FABRIC, ("lightning.fabric", "lightning_fabric")),
    )
    for names, owner in table.items()
    for copy in copies
]
PINNED = set(PRIVATE.findall(" ".join(TORCH | HUGGING_FACE | LIGHTNING | FABRIC)))
NO_PIN = {
    *("_current_frames", "_exit", "_getframe", "_asdict", "_make", "_replace"),  # Python's, and documented
    *("_fsdp_ext_unit", "_memory", "_unsharded_step"),  # our own marks on other people's objects
    "_foreach_",  # a prefix
    "_local",  # in paths that Python 3.13 pickled
    # Our own, in what earlier releases pickled.
    *("_checkpointed", "_fixed", "_ignored", "_sharding", "_units"),
    *("_buffers_due", "_links", "_reported", "_setups", "_skipped", "_unwound"),
    *("_Plain", "_SyncControl", "_Together", "_clip", "_link", "_set_up_average"),
}


@pytest.mark.parametrize(("names", "owner"), ROWS)
def test_the_name_is_still_there(names, owner):
    found = owner()
    assert [name for name in names.split() if not any(hasattr(found, each) for each in name.split("|"))] == []


@pytest.mark.parametrize("copy", ["lightning.pytorch", "pytorch_lightning"])
def test_the_names_that_we_guess_by_are_still_there(copy):
    source = inspect.getsource(load(f"{copy}.trainer.trainer"))
    assert f'barrier("{lightning_compat.BARRIER_BEFORE_LOOP}")' in source
    assert f'barrier("{lightning_compat.BARRIER_AFTER_SAVE}")' in source
    requeue_path = trainer(load(copy))._checkpoint_connector.hpc_save_path("no such folder")
    assert lightning_compat.is_requeue_checkpoint(requeue_path)
    plugins = load(f"{copy}.plugins")
    for kind in (plugins.TransformerEnginePrecision, plugins.DeepSpeedPrecision, plugins.XLAPrecision):
        assert lightning_compat.needs_another_strategy(object.__new__(kind))


def test_the_table_has_each_private_name_in_the_source():
    assert borrowed("\n".join(sources())) - PINNED - NO_PIN == set(), "Add these to the table."


def test_the_table_has_no_name_that_the_source_has_dropped():
    assert PINNED - set(PRIVATE.findall("\n".join(sources()))) == set(), "Take these out of the table."


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("torch._C._new()", {"_C", "_new"}),
        ("from torch._new import a, _b", {"_new", "_b"}),
        ("import torch._new", {"_new"}),
        ("getattr(module, '_new')", {"_new"}),
        ("module._new = 1", {"_new"}),
        ("class FSDPExtStrategy:\n def _setup_model(self): self._ddp_kwargs = {}", {"_setup_model", "_ddp_kwargs"}),
        ("from ._own import _a\nclass A:\n _b: int\n def _c(self): self._d = other._b, other._c, other._d", set()),
    ],
)
def test_the_search_tells_their_names_from_ours(source, names):
    assert borrowed(source) == names


def test_only_torch_private_uses_torchs_private_names():
    allowed = ("torch_private.py", "compiler.py", "graph_inputs.py")
    others = [path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py") if path.name not in allowed]
    # Users write this one, as the name of a sharding strategy.
    assert borrowed("\n".join(others)) & set(PRIVATE.findall(" ".join(TORCH))) == {"_HYBRID_SHARD_ZERO2"}


def test_only_the_tensor_package_reaches_into_a_sharded_tensor():
    users = {path.parent.name for path in PACKAGE.rglob("*.py") if re.search(r"\._(storage|dense)\b", path.read_text())}
    assert users == {"tensor"}


@cache
def sources():
    return [path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")]


def borrowed(source):
    """The private attributes, imports and words in strings, but for those that the source's own classes introduce."""
    used, own, overridden = set(), set(), set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute():
                used.add(node.attr)
            case ast.ClassDef():
                own |= members(node) | {node.name}
                overridden |= members(node) & inherited().get(node.name, set())
            case ast.Import() | ast.ImportFrom(level=0) if "lightning_fsdp_ext" not in ast.unparse(node):
                used.update([getattr(node, "module", ""), *(alias.name for alias in node.names)])
            case ast.Constant(value=str(text)) if " " not in text and f'TypeVar("{text}"' not in source:
                used.add(text)
    return (private(used) - own) | private(overridden)


def private(words):
    return set(PRIVATE.findall(" ".join(words)))


def members(kind):
    stored = [node for node in ast.walk(kind) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    return {
        *(node.attr for node in stored if ast.unparse(node.value) == "self"),
        *(node.name for node in kind.body if isinstance(node, ast.FunctionDef)),
        *(node.targets[0].id for node in kind.body if isinstance(node, ast.Assign)),
        *(node.target.id for node in kind.body if isinstance(node, ast.AnnAssign)),
    }


@cache
def inherited():
    """For each of the package's classes: its foreign bases' members, and what those set in `__init__`."""
    names = {}
    for path in PACKAGE.rglob("[!_]*.py"):
        module = load(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts))
        for name, kind in inspect.getmembers(module, inspect.isclass):
            # A class's `__module__` may be its public one.
            for base in kind.__mro__ if kind.__module__.startswith(PACKAGE.name) else ():
                if base.__module__.partition(".")[0] in ("torch", "lightning"):
                    assigned = base.__init__.__code__.co_names if inspect.isfunction(base.__init__) else ()
                    names.setdefault(name, set()).update(vars(base), assigned)
    return names
