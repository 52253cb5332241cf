"""From a seed to a program, and from a failing program to a small one."""

import random
from dataclasses import replace

from tests.support.programs.data import BLOCKS, GRADIENT_EDITS, GRADIENT_READS, Data, Hook, Node, Program, is_valid
from tests.support.programs.hooks import ACTIONS, BETWEEN
from tests.support.programs.modules import CALLS, LAYERS

NODE_CHOICES = [
    *[("call", tuple(CALLS))] * 4,
    *[("tie", (1, 1, 2))] * 3,
    *[("checkpoint", ("plain", "reentrant"))] * 2,
    *[("skip", ("rank", "step"))] * 2,
    *[("unit", (True,))] * 2,
    ("frozen", ("all", "first")),
    ("ignored", (True,)),
    ("recomputed", (True,)),
    ("in_loss", (True,)),
]
# Each with its chance of leaving the default.
PROGRAM_CHOICES = {
    "head_tie": (0.3, (1,)),
    "accumulate": (0.4, (2, 3)),
    "epochs": (0.15, (2,)),
    "validate": (0.25, (True,)),
    "watch": (0.4, (True,)),
    "optimizer": (0.6, ("adamw", "sgd_foreach", "own")),
    "clip": (0.3, ("norm", "value")),
    "between": (0.25, tuple(BETWEEN)),
    "wrap": (0.9, ("blocks", "nodes", "nodes", "marked", "linears", "size")),  # "auto" makes one unit of so little
    "recompute_auto": (0.1, (True,)),
    "sharding_strategy": (0.4, ("SHARD_GRAD_OP", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "_HYBRID_SHARD_ZERO2")),
    "forward_prefetch": (0.25, (False,)),
    "backward_prefetch": (0.35, ("BACKWARD_POST", None)),
    "accumulation": (0.35, ("local",)),
    "gather_budget": (0.3, (300, 1000, 10**6, "auto")),
    "cpu_offload": (0.2, (True,)),
    "step_in_backward": (0.3, (True,)),
    "precision": (0.4, ("bf16-mixed", "16-mixed")),
    "fabric": (0.3, (True,)),
    "general": (0.25, (True,)),
}


def draw(seed):
    """Changes come in random order and stay if valid, so that features which exclude many others get their turn."""
    rng = random.Random(seed)
    nodes = tuple(_node(rng, 0) for _ in range(rng.choice((1, 2, 2, 3))))
    program = Program(nodes, width=rng.choice((3, 4, 5, 7)), hidden=rng.choice((2, 5, 6, 7)), steps=rng.randint(2, 3))
    changes = ["node"] * rng.randint(0, 9) + ["hook"] * rng.randint(0, 4)
    changes += [key for key, (chance, _) in PROGRAM_CHOICES.items() if rng.random() < chance]
    rng.shuffle(changes)
    for change in changes:
        if change == "node":
            changed = replace(program, nodes=_change_one(rng, program.nodes))
        elif change == "hook":
            changed = replace(program, hooks=(*program.hooks, _hook(rng)))
        else:
            changed = replace(program, **{change: rng.choice(PROGRAM_CHOICES[change][1])})
        program = changed if is_valid(changed) else program
    alone = replace(program, between_alone=True)
    return alone if program.between and is_valid(alone) and rng.random() < 0.5 else program


def _node(rng, depth):
    if rng.random() < (0.6, 0.2, 0)[depth]:
        return Node(rng.choice(BLOCKS), tuple(_node(rng, depth + 1) for _ in range(rng.randint(1, 2))))
    return Node("again", of=rng.randrange(8)) if rng.random() < 0.12 else Node(rng.choice(tuple(LAYERS)))


def _change_one(rng, nodes):
    index = rng.randrange(len(nodes))
    node = nodes[index]
    if node.children and rng.random() < 0.6:
        node = replace(node, children=_change_one(rng, node.children))
    else:
        key, values = rng.choice(NODE_CHOICES)
        node = replace(node, **{key: rng.choice(values)})
    return (*nodes[:index], node, *nodes[index + 1 :])


def _hook(rng):
    kind = rng.choice(tuple(ACTIONS))
    places = ("batch_start", "batch_end", "batch_end", "before_step", "epoch_end")
    at = "before_step" if kind in GRADIENT_EDITS + GRADIENT_READS else rng.choice(places)
    hook = Hook(kind, at, start=rng.choice((0, 0, 1)), target=rng.randint(1, 30) * (rng.random() < 0.6))
    alone = replace(hook, alone=rng.choice(("", "make", "update", "read")))
    return alone if is_valid(Program(hooks=(alone,))) else hook


def without(value, words):
    """Put the default in place of each field with one of these names or values, and drop such hooks."""
    if isinstance(value, tuple):
        return tuple(without(item, words) for item in value if not (isinstance(item, Hook) and item.kind in words))
    if not isinstance(value, Data):
        return value
    chosen = value.chosen().items()
    return type(value)(**{key: without(item, words) for key, item in chosen if key not in words and item not in words})


def simpler(value):
    """All that is one step simpler, with the large steps first."""
    if isinstance(value, tuple):
        for index in range(len(value)):
            yield value[:index] + value[index + 1 :]
        for index, item in enumerate(value):
            if children := getattr(item, "children", ()):
                yield value[:index] + children + value[index + 1 :]
            for smaller in simpler(item):
                yield (*value[:index], smaller, *value[index + 1 :])
    elif isinstance(value, Data):
        for key, item in value.chosen().items():
            default = getattr(type(value), key)
            if key == "children":  # a block cannot be empty, so it becomes a layer
                yield replace(value, kind=Node.kind, children=())
            else:
                yield replace(value, **{key: default})
            if key in ("steps", "accumulate") and item - 1 > default:
                yield replace(value, **{key: item - 1})
            for smaller in simpler(item):
                yield replace(value, **{key: smaller})


def shrink(program, fails):
    """Greedy. No valid program that is one step simpler than the result fails."""
    passed, position = set(), 0
    while True:
        candidates = list(enumerate(simpler(program)))
        # Attempts are slow, so go on from the last success: the steps before it will most likely pass again.
        for index, candidate in candidates[position:] + candidates[:position]:
            if candidate not in passed and is_valid(candidate):
                if fails(candidate):
                    program, position = candidate, index
                    break
                passed.add(candidate)
        else:
            return program
