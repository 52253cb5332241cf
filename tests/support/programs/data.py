"""A program as plain data. Each default is the simplest choice, which the shrinker moves to and the repr leaves out."""

from collections import Counter
from dataclasses import dataclass, fields
from typing import NamedTuple

BLOCKS = ("block", "gated")
GRADIENT_EDITS = ("grad_scale", "grad_assign", "grad_center", "grad_decay", "grad_noise", "grad_none", "grad_clip")
GRADIENT_READS = ("grad_norm", "grad_times_own", "grad_squares")
COPIES = ("ema", "ema_rebound", "ema_foreach", "snapshot", "host_copy", "moments")
SWAPS = ("swap_linear", "swap_any")
# These hold for the length of a call, so a recomputation further in would miss them.
SCOPED = ("functional_call", "frozen_call", "parametrized")


class Data:
    def chosen(self):
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}

    def __repr__(self):
        return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in self.chosen().items())})"


@dataclass(frozen=True, repr=False)
class Node(Data):
    """A module, and how its parent calls it."""

    kind: str = "linear"  # "again" is an earlier module once more, and takes only `of` and how it is called
    children: tuple = ()
    of: int = 0  # counts modules in the order in which they are finished, and wraps around
    tie: int = 0  # modules with the same number share their parameters of equal shape
    frozen: str = ""
    unit: bool = False  # under wrap="marked"
    ignored: bool = False
    recomputed: bool = False  # by the strategy's policy
    call: str = ""
    checkpoint: str = ""  # by torch, around the call
    skip: str = ""
    in_loss: bool = False  # the loss uses its first weight directly


@dataclass(frozen=True, repr=False)
class Hook(Data):
    kind: str = "scale"
    at: str = "batch_end"
    start: int = 0  # the first batch at which it acts
    target: int = 0  # 0 is all parameters, and any other number picks one
    alone: str = ""  # from which stage of a copy on rank zero is alone: "make", "update" or "read"


@dataclass(frozen=True, repr=False)
class Program(Data):
    nodes: tuple = ()
    hooks: tuple = ()
    width: int = 3
    hidden: int = 2
    head_tie: int = 0
    steps: int = 1
    accumulate: int = 1
    epochs: int = 1
    validate: bool = False
    watch: bool = False  # reading gradients makes the engine wait, which could hide a race
    optimizer: str = "sgd"
    clip: str = ""
    between: str = ""  # an edit, and then a second fit
    between_alone: bool = False
    wrap: str = "auto"
    recompute_auto: bool = False
    sharding_strategy: str = "FULL_SHARD"
    forward_prefetch: bool = True
    backward_prefetch: str | None = "BACKWARD_PRE"
    accumulation: str = "sharded"
    gather_budget: int | str = 0
    cpu_offload: bool = False
    step_in_backward: bool = False
    precision: str = "64-true"
    fabric: bool = False
    general: bool = False  # it also runs with every fast path off


class Call(NamedTuple):
    site: Node  # says how the module is called
    module: Node  # says what it is
    number: int


def stacks(program):
    """For each call of a module in one forward, the calls that lead to it, itself included."""
    made = []

    def visit(node):
        again = node.kind == "again" and made
        if not again:
            made.append((node, [stack for child in node.children for stack in visit(child)]))
        number = node.of % len(made) if again else len(made) - 1
        module, below = made[number]
        return [(Call(node, module, number), *stack) for stack in [(), *below]]

    return [stack for node in program.nodes for stack in visit(node)]


def leaves_parameters_unused(program):
    sites = [stack[-1].site for stack in stacks(program)]
    return any(site.skip or site.call == "frozen_call" for site in sites) or any(
        hook.kind == "freeze" for hook in program.hooks
    )


def is_valid(program):
    """Whether DDP runs it with equal replicas, and the strategy's options are allowed and should change no number."""
    every = stacks(program)
    uses = Counter(stack[-1].number for stack in every)
    in_loss = {stack[-1].number for stack in every if any(call.site.in_loss for call in stack)}
    return (
        _options_fit(program)
        and all(_hook_fits(hook) for hook in program.hooks)
        and all(_call_fits(program, stack, uses[stack[-1].number], stack[-1].number in in_loss) for stack in every)
    )


def _options_fit(program):
    if program.sharding_strategy == "NO_SHARD" and (
        program.cpu_offload or program.gather_budget or program.step_in_backward
    ):
        return False
    if program.step_in_backward and (program.fabric or program.general or program.precision == "16-mixed"):
        return False
    if program.recompute_auto and not any(node.kind in BLOCKS and node.children for node in program.nodes):
        return False
    # torch's clipping by value fails where no parameter has a gradient.
    if program.clip == "value" and any(hook.kind == "grad_none" for hook in program.hooks):
        return False
    if program.fabric and program.between:  # Fabric has no end of a run, after which DDP would let go of the module
        return False
    if program.between_alone and program.between == "parametrize":
        return False
    reads_gradients = program.watch or any(hook.at == "before_step" for hook in program.hooks)
    return not (program.step_in_backward and (reads_gradients or program.clip == "norm" or program.optimizer == "own"))


def _hook_fits(hook):
    if hook.kind in GRADIENT_EDITS + GRADIENT_READS and hook.at != "before_step":
        return False
    return not hook.alone or hook.kind in COPIES + GRADIENT_READS


def _call_fits(program, stack, uses, in_loss):
    last, calls = stack[-1], [call.site.call for call in stack]
    by_policy = [call.module.recomputed or (program.recompute_auto and call is stack[0]) for call in stack]
    shared = uses > 1 or any(call.module.tie for call in stack)

    if (last.site.children and last.site.kind not in BLOCKS) or (last.site.kind in BLOCKS and not last.site.children):
        return False
    if set(SCOPED) & set(calls[:-1]) and last.site.checkpoint:
        return False
    # The oracle does not recompute what the policy does, so that must see the same values.
    if any(by_policy) and any(hook.kind in SWAPS for hook in program.hooks):
        return False
    # torch's own checkpoint updates the statistics twice, unless the policy spares it that recompute.
    if any(by_policy) and last.module.kind == "batch_norm" and any(call.site.checkpoint for call in stack):
        return False
    if {"frozen_call", "parametrized"} & set(calls) and by_policy[-1]:
        return False
    # The simulated GPU has no fp16 kernel for it.
    if last.module.kind == "attention" and program.precision == "16-mixed":
        return False
    # The loss gives such a weight its only gradient, before backward needs it. step_in_backward refuses that.
    if program.step_in_backward and "frozen_call" in calls and in_loss:
        return False
    if "data_write" in calls and (any(by_policy) or (shared and _recomputes(program))):
        return False
    # functional_call does not restore a module that it finds under two names.
    if last.site.kind == "again" and "functional_call" in calls[:-1]:
        return False
    # These need a Parameter, and find a plain tensor there.
    if calls[-1] in ("frozen_call", "parametrized") and {"functional_call", "parametrized"} & set(calls[:-1]):
        return False
    # One changes a weight, and the other the order of parameters.
    if calls[-1] in ("data_write", "parametrized") and any(call.site.skip == "rank" for call in stack):
        return False
    # Registering counts as a write, which autograd refuses after an earlier use.
    if "parametrized" in calls and (shared or "twice" in calls[: calls.index("parametrized")]):
        return False
    if any(call.site.checkpoint == "reentrant" for call in stack):
        # DDP must see each gradient once, and cannot look for unused parameters.
        outside = [call.site.checkpoint for call in stack].index("reentrant")
        if shared or in_loss or leaves_parameters_unused(program):
            return False
        if last.site.checkpoint == "reentrant" and (
            "twice" in calls[:-1] or any(by_policy[:-1]) or any(call.site.checkpoint for call in stack[:outside])
        ):
            return False
    return True


def _recomputes(program):
    return program.recompute_auto or any(stack[-1].module.recomputed for stack in stacks(program))
