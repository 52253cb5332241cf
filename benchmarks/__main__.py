"""Measures step time and peak memory beside DDP, FSDP1 and FSDP2. Markdown goes to stdout, progress to stderr."""

import argparse
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks import checkpoints, moved, plot, pretrained, report, scale, traffic
from benchmarks.contenders import CONTENDERS
from benchmarks.launch import Machine
from benchmarks.losses import LossMismatch, check_losses
from benchmarks.measure import PROCESS_STATUS, Run, take_turns, weigh
from benchmarks.workloads import ADAMW_KERNELS, WORKLOADS, Workload
from examples.gpt import HEAD_WIDTH

# Flags that replace the workloads' fields of the same names.
CHANGES = ("width", "layers", "context", "rounds", "steps", "warmup", "adamw", "compile_backend")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    cards = torch.cuda.device_count()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    workloads = [*WORKLOADS, scale.NAME, checkpoints.NAME, pretrained.NAME]
    add("--workloads", nargs="+", choices=workloads, default=workloads, help="default: all")
    add("--contenders", nargs="+", choices=CONTENDERS, help="default: each workload's own")
    add("--rounds", type=positive, help="turns for each timed contender (default: each workload's own)")
    add("--steps", type=positive, help="timed steps in a turn (likewise)")
    add("--warmup", type=positive, help="untimed steps before them (likewise)")
    add("--memory-steps", type=positive, default=3, help="steps in a memory run (default: %(default)s)")
    add("--accelerator", choices=["cpu", "cuda"], default="cuda" if cards else "cpu", help="default: %(default)s")
    add("--ranks", type=positive, help="default: 2 on CPU, else one for each GPU")
    add("--adamw", choices=ADAMW_KERNELS, help="kernel for all contenders (default: torch's own choice)")
    add("--width", type=positive, help="replaces each workload's width")
    add("--layers", type=positive, help="replaces each workload's number of layers")
    add("--context", type=positive, help="replaces each workload's tokens in a sequence")
    add("--compile-backend", default="inductor", help="for all compiled contenders (default: %(default)s)")
    add("--plot", type=Path, metavar="DIR", help="also write a picture of each workload there")
    args = parser.parse_args()
    args.ranks = args.ranks or (max(cards, 1) if args.accelerator == "cuda" else 2)
    if args.accelerator == "cuda" and args.ranks > cards:
        parser.error(f"each rank needs a GPU of its own: {args.ranks} wanted, {cards} found")
    if args.width and args.width % HEAD_WIDTH:
        parser.error(f"--width must be a multiple of {HEAD_WIDTH}, not {args.width}")
    return args


def run_workload(workload: Workload, machine: Machine, args: argparse.Namespace) -> str:
    if workload.needs_gpu and machine.accelerator != "cuda" and not (args.width and args.layers):
        return f"{workload.name}: skipped, since it needs a GPU. With --width and --layers it runs on the CPU."
    if workload.measure != "time" and machine.accelerator == "cpu" and not PROCESS_STATUS.exists():
        return f"{workload.name}: skipped, since resident memory is read from /proc, which this system lacks."
    wanted = args.contenders or workload.contenders
    names = [name for name in CONTENDERS if name in wanted and name not in workload.unable]
    parts = [report.heading(workload)]
    parts += [f"{CONTENDERS[name].label} cannot run this: {why}." for name, why in workload.unable.items()]
    timed: list[Run] = []
    weighed: list[Run] = []

    def compared(runs: list[Run]) -> str:
        return report.loss_summary(check_losses(runs, workload.precision), workload)

    if names and workload.measure != "memory":
        timed = machine.run(partial(take_turns, workload=workload, names=names))
        method = f"Rounds: {workload.rounds}. Steps in each: {workload.warmup} to warm up, {workload.steps} timed."
        parts += [method, report.time_table(timed), report.host_table(timed), compared(timed)]
    if workload.experts and (counted := [name for name in names if name.startswith("ours")]):
        parts.append(moved.table(machine.run(partial(moved.count, workload=workload, names=counted))))
    if names and workload.measure != "time":
        jobs = [partial(weigh, workload=workload, name=name, steps=args.memory_steps) for name in names]
        weighed = [run for job in jobs for run in machine.run(job, prompt_free=True)]
        method = f"Fresh processes for each contender. Steps: {args.memory_steps}."
        parts += [method, report.memory_table(weighed, workload, machine), compared(weighed)]
    if names and args.plot:
        plot.draw(args.plot, workload, machine, timed, weighed)
    return "\n\n".join(parts)


def main() -> None:
    args = parse_arguments()
    machine = Machine(args.accelerator, args.ranks)
    changes = {field: value for field in CHANGES if (value := getattr(args, field))}
    print(report.hardware(machine), flush=True)
    for name in args.workloads:
        try:
            if name == checkpoints.NAME:
                section = checkpoints.section(machine, changes, args.rounds or checkpoints.ROUNDS)
            elif name == pretrained.NAME:
                section = pretrained.section(machine, changes)
            elif name == scale.NAME:
                section = scale.section((args.layers,) if args.layers else scale.BLOCKS, args.steps or scale.STEPS)
                section += f"\n\n{traffic.section()}"
            else:
                section = run_workload(replace(WORKLOADS[name], **changes), machine, args)
        except LossMismatch as error:
            sys.exit(f"error: {name}: {error}")
        print(f"\n{section}", flush=True)


if __name__ == "__main__":
    main()
