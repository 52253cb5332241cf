"""The command line.

python -m lightning_fsdp_ext export SOURCE TARGET
python -m lightning_fsdp_ext plan --ranks N [--memory SIZE] [--json] SCRIPT [ARGS ...]
"""

import argparse
import json
import os
import pickle
import sys
from contextlib import suppress
from functools import partial

from lightning_fsdp_ext.checkpoint.export import export
from lightning_fsdp_ext.checkpoint.files import Location
from lightning_fsdp_ext.config import options
from lightning_fsdp_ext.diagnostics.plan import ScriptError, make_plan
from lightning_fsdp_ext.integration.rehearse import rehearse

_MOST_RANKS = 2**17  # torch lists the ranks of each process group, so a far larger count would only fill the host.


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m lightning_fsdp_ext")
    commands = parser.add_subparsers(dest="command", required=True)

    summary = "Convert a checkpoint of either format to one file, in one process."
    add = commands.add_parser("export", help=summary, description=summary).add_argument
    add("source", help="a checkpoint's path or URL")
    add("target", help="a .ckpt file for the whole checkpoint, or a .safetensors file for the weights")
    add("--dtype", help="cast floating-point weights, such as to bf16")
    add("--strip-prefix", default="", metavar="NAME", help="keep only this submodule's weights, under its own names")
    add("--weights-only", action=argparse.BooleanOptionalAction, default=True, help="as for torch.load")

    summary = "Run a training script for a few steps as rank 0 of N, and say what memory it needs."
    add = commands.add_parser("plan", help=summary, description=summary).add_argument
    add("--ranks", type=_count, required=True, metavar="N", help="the number of GPUs in the whole job")
    add("--memory", type=_size, metavar="SIZE", help="the memory of one GPU, such as 80GiB")
    add("--json", action="store_true", help="print the answer as JSON")
    add("script", type=_script, metavar="SCRIPT", help="a Python file that trains with a Trainer or a Fabric")
    add("arguments", nargs=argparse.REMAINDER, metavar="ARGS", help="the script's own arguments").required = False

    args = parser.parse_args(argv)
    if args.command == "export":
        _export(args)
    else:
        _plan(args)


def _export(args: argparse.Namespace) -> None:
    try:
        dtype = options.dtype("--dtype", args.dtype)
        export(Location(args.source), Location(args.target), dtype, args.strip_prefix, args.weights_only)
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        sys.exit(f"error: {error}")
    except pickle.UnpicklingError as error:
        sys.exit(f"error: {error}\nIf you trust the file, add --no-weights-only.")


def _plan(args: argparse.Namespace) -> None:
    try:
        plan = make_plan(args.ranks, args.memory, partial(rehearse, [args.script, *args.arguments], args.ranks))
    except ScriptError as error:
        sys.exit(f"error: {error}")
    print(json.dumps(plan.as_json(), indent=2) if args.json else plan.as_text())


def _count(text: str) -> int:
    with suppress(ValueError):
        if 1 <= int(text) <= _MOST_RANKS:
            return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not allowed. Give a whole number from 1 to {_MOST_RANKS}.")


def _size(text: str) -> int:
    with suppress(ValueError):
        nbytes = options.size("--memory", text)
        if isinstance(nbytes, int) and nbytes > 0:
            return nbytes
    raise argparse.ArgumentTypeError(f"{text!r} is not allowed. Give a positive size, such as 80GiB or 24GB.")


def _script(path: str) -> str:
    if not os.path.isfile(path):
        raise argparse.ArgumentTypeError(f"there is no file {path!r}. Give the path of your training script.")
    return path


if __name__ == "__main__":
    main()
