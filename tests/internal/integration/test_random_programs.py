"""Random programs give DDP's numbers.

These variables steer a longer search, best run with `-k search -s`:

    PROGRAM_SEEDS=1000:3000,7   the seeds; it goes on after a failure
    PROGRAM="Program(...)"      one program, as a failure prints it
    PROGRAM_SHRINK=0            report programs as they were drawn
    PROGRAM_RANKS=2,3,4         seeds take these in turn, and one program takes all
    PROGRAM_WITHOUT=gru,tie     leave out fields with these names or values
    PROGRAM_STRATEGY=ddp        compare DDP with itself, to check the generator
    PROGRAM_TIMEOUT=20          the seconds after which an attempt counts as a hang
"""

import os
import time

import pytest
import torch.distributed as dist

from tests.support.harness import TIMEOUT
from tests.support.programs import run
from tests.support.programs.data import Hook, Node, Program, is_valid, stacks
from tests.support.programs.draw import NODE_CHOICES, PROGRAM_CHOICES, draw, shrink, simpler, without
from tests.support.programs.hooks import ACTIONS
from tests.support.programs.modules import LAYERS
from tests.support.programs.search import attempt, kind, report

SEEDS, PASTED = os.environ.get("PROGRAM_SEEDS"), os.environ.get("PROGRAM")
SHRINK = os.environ.get("PROGRAM_SHRINK") != "0"
RANKS = [int(ranks) for ranks in os.environ.get("PROGRAM_RANKS", "2,3").split(",")]


def parse(text):
    return eval(text, {"Program": Program, "Node": Node, "Hook": Hook})


@pytest.mark.parametrize("seed", range(10))
def test_a_random_program_gives_the_numbers_of_ddp(seed):
    if found := report(draw(seed), ranks=2 + seed % 2, shrinking=SHRINK, timeout=TIMEOUT):
        pytest.fail(f"Seed {seed} {found}", pytrace=False)


# Corners that few seeds reach.
FOUND = [
    Program(nodes=(Node(), Node("function")), hooks=(Hook("swap_any"),), general=True),
    Program(nodes=(Node("mlp", checkpoint="plain"),), hooks=(Hook("swap_linear"),)),
    Program(
        nodes=(Node("gated", (Node("gated", (Node(), Node())),), checkpoint="plain"),),
        hooks=(Hook("swap_linear"),),
        wrap="blocks",
    ),
    Program(nodes=(Node(), Node("scalar")), hooks=(Hook("swap_any"),)),
    Program(hooks=(Hook("moments", "before_step", alone="update"),), steps=3, optimizer="own"),
    Program(between="cast", between_alone=True, sharding_strategy="HYBRID_SHARD"),
    Program(between="scale", between_alone=True, sharding_strategy="HYBRID_SHARD"),
]


@pytest.mark.parametrize("program", FOUND, ids=range(len(FOUND)))
def test_a_shrunk_program_gives_the_numbers_of_ddp(program):
    assert attempt(program, 2, timeout=TIMEOUT) is None


@pytest.mark.skipif(not (SEEDS or PASTED), reason="set PROGRAM_SEEDS or PROGRAM")
def test_search():
    if PASTED:
        cases = [("The program", parse(PASTED), ranks) for ranks in RANKS]
    else:
        ranges = [part.partition(":") for part in SEEDS.split(",")]
        seeds = [seed for first, _, end in ranges for seed in range(int(first), int(end or int(first) + 1))]
        words = os.environ.get("PROGRAM_WITHOUT", "").split(",")
        drawn = {seed: without(draw(seed), words) for seed in seeds}
        cases = [(f"Seed {seed}", each, RANKS[seed % len(RANKS)]) for seed, each in drawn.items() if is_valid(each)]
    strategy = {"ddp": run.ddp, "fsdp_ext": run.ours}[os.environ.get("PROGRAM_STRATEGY", "fsdp_ext")]
    failures, start = [], time.monotonic()
    for done, (name, program, ranks) in enumerate(cases):
        if done and done % 25 == 0:
            print(f"{done} done in {time.monotonic() - start:.0f} s", flush=True)
        if found := report(program, ranks, strategy, shrinking=SHRINK):
            print(f"\n{name} {found}", flush=True)
            failures.append("\n".join(f"{name} {found}".splitlines()[:3]))
    summary = f"{len(failures)} of {len(cases)} programs failed, in {time.monotonic() - start:.0f} s."
    print(f"\n{summary}")
    if failures:
        pytest.fail("\n\n".join([summary, *failures]), pytrace=False)


def test_a_seed_gives_one_valid_program_that_can_be_pasted():
    for seed in range(100):
        assert is_valid(draw(seed))
        assert parse(repr(draw(seed))) == draw(seed)


def test_every_choice_is_drawn():
    programs = [draw(seed) for seed in range(500)]
    nodes = [stack[-1].site for program in programs for stack in stacks(program)]
    assert {node.kind for node in nodes} > set(LAYERS)
    assert {hook.kind for program in programs for hook in program.hooks} == set(ACTIONS)
    for key, values in NODE_CHOICES:
        assert {getattr(node, key) for node in nodes} > set(values)
    for key, (_, values) in PROGRAM_CHOICES.items():
        assert {getattr(program, key) for program in programs} > set(values)


def test_shrinking_keeps_only_what_the_failure_needs():
    def fails(program):
        assert is_valid(program)
        return program.steps > 1 and program.cpu_offload and any(s[-1].module.kind == "gru" for s in stacks(program))

    failing = list(filter(fails, map(draw, range(200))))
    assert len(failing) > 2
    assert {shrink(each, fails) for each in failing} == {Program(nodes=(Node("gru"),), steps=2, cpu_offload=True)}


def test_every_simplification_is_another_program():
    assert all(draw(seed) not in simpler(draw(seed)) for seed in range(30))


def spoiled(task):
    """DDP with a fault that depends on the program."""
    if task.program.clip == "value":
        task.head.bias.data += 1e-7
    if task.program.clip == "norm" and dist.get_rank() == 1:
        raise KeyError("on one rank")
    if task.program.validate:
        time.sleep(600)
    return run.ddp(task)


def test_a_small_difference_is_found_and_shrunk():
    found = report(Program(nodes=(Node("gru"),), clip="value", steps=2), 2, spoiled)
    assert found.startswith("on 2 ranks:\nProgram(clip='value')\nMismatch: loss[0] at batch 0")


def test_attempts_go_on_after_an_exception_and_a_hang():
    assert kind(attempt(Program(validate=True), 2, spoiled, timeout=1)) == "Hang"
    assert kind(attempt(Program(clip="norm"), 2, spoiled)) == "KeyError"
    assert attempt(Program(), 2, spoiled) is None
