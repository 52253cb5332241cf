"""Measures step time and peak memory beside DDP, FSDP1 and FSDP2. Markdown goes to stdout, progress to stderr."""

import argparse
import sys
from dataclasses import replace
from functools import partial

import torch

from benchmarks import checkpoints, report
from benchmarks.contenders import CONTENDERS
from benchmarks.launch import Machine
from benchmarks.losses import LossMismatch, check_losses
from benchmarks.measure import PROCESS_STATUS, take_turns, weigh
from benchmarks.workloads import ADAMW_KERNELS, WORKLOADS, Workload
from examples.gpt import HEAD_WIDTH

# glibc then returns each freed tensor to the system, so that resident memory follows what is in use.
PROMPT_FREE = {"MALLOC_MMAP_THRESHOLD_": "65536"}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    cards = torch.cuda.device_count()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    workloads = [*WORKLOADS, checkpoints.NAME]
    add("--workloads", nargs="+", choices=workloads, default=workloads, help="default: all")
    add("--contenders", nargs="+", choices=CONTENDERS, help="default: all that suit the workload")
    add("--rounds", type=positive, default=5, help="turns for each timed contender (default: %(default)s)")
    add("--steps", type=positive, default=8, help="timed steps in a turn (default: %(default)s)")
    add("--warmup", type=positive, default=3, help="untimed steps before them (default: %(default)s)")
    add("--memory-steps", type=positive, default=3, help="steps in a memory run (default: %(default)s)")
    add("--accelerator", choices=["cpu", "cuda"], default="cuda" if cards else "cpu", help="default: %(default)s")
    add("--ranks", type=positive, help="default: 2 on CPU, else one for each GPU")
    add("--adamw", choices=ADAMW_KERNELS, default="fused", help="kernel for all contenders (default: %(default)s)")
    add("--width", type=positive, help="replaces each workload's width")
    add("--layers", type=positive, help="replaces each workload's number of layers")
    args = parser.parse_args()
    args.ranks = args.ranks or (max(cards, 1) if args.accelerator == "cuda" else 2)
    if args.accelerator == "cuda" and args.ranks > cards:
        parser.error(f"each rank needs a GPU of its own: {args.ranks} wanted, {cards} found")
    if args.width and args.width % HEAD_WIDTH:
        parser.error(f"--width must be a multiple of {HEAD_WIDTH}, not {args.width}")
    return args


def run_workload(workload: Workload, machine: Machine, args: argparse.Namespace) -> str:
    suited = [name for name, contender in CONTENDERS.items() if contender.only in (None, workload.measure)]
    names = [name for name in CONTENDERS if name in (args.contenders or suited)]
    if workload.measure == "time":
        runs = machine.run(
            partial(
                take_turns, workload=workload, names=names, rounds=args.rounds, steps=args.steps, warmup=args.warmup
            )
        )
        method = f"Rounds: {args.rounds}. Steps in each: {args.warmup} to warm up, {args.steps} timed."
        table = report.time_table(runs)
    elif machine.accelerator == "cpu" and not PROCESS_STATUS.exists():
        return "Skipped: resident memory is read from /proc, which this system lacks."
    else:
        jobs = [partial(weigh, workload=workload, name=name, steps=args.memory_steps) for name in names]
        runs = [run for job in jobs for run in machine.run(job, **PROMPT_FREE)]
        method = f"Fresh processes for each contender. Steps: {args.memory_steps}."
        table = report.memory_table(runs, workload, machine)
    return "\n\n".join([method, table, report.loss_summary(check_losses(runs))])


def main() -> None:
    args = parse_arguments()
    machine = Machine(args.accelerator, args.ranks)
    changes = {field: value for field in ("width", "layers", "adamw") if (value := getattr(args, field))}
    print(report.hardware(machine), flush=True)
    for name in args.workloads:
        if name == checkpoints.NAME:
            print(f"\n{checkpoints.section(machine, changes, args.rounds, PROMPT_FREE)}", flush=True)
            continue
        workload = replace(WORKLOADS[name], **changes)
        try:
            results = run_workload(workload, machine, args)
        except LossMismatch as error:
            sys.exit(f"error: {name}: {error}")
        print(f"\n{report.heading(workload)}\n{results}", flush=True)


if __name__ == "__main__":
    main()
