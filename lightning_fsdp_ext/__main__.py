"""python -m lightning_fsdp_ext export SOURCE TARGET"""

import argparse
import pickle
import sys

from lightning_fsdp_ext.checkpoint.export import export
from lightning_fsdp_ext.checkpoint.files import Location
from lightning_fsdp_ext.config import options


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m lightning_fsdp_ext")
    summary = "Convert a checkpoint of either format to one file, in one process."
    commands = parser.add_subparsers(required=True)
    add = commands.add_parser("export", help=summary, description=summary).add_argument
    add("source", help="a checkpoint's path or URL")
    add("target", help="a .ckpt file for the whole checkpoint, or a .safetensors file for the weights")
    add("--dtype", help="cast floating-point weights, such as to bf16")
    add("--strip-prefix", default="", metavar="NAME", help="keep only this submodule's weights, under its own names")
    add("--weights-only", action=argparse.BooleanOptionalAction, default=True, help="as for torch.load")
    args = parser.parse_args(argv)
    try:
        dtype = options.dtype("--dtype", args.dtype)
        export(Location(args.source), Location(args.target), dtype, args.strip_prefix, args.weights_only)
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        sys.exit(f"error: {error}")
    except pickle.UnpicklingError as error:
        sys.exit(f"error: {error}\nIf you trust the file, add --no-weights-only.")


if __name__ == "__main__":
    main()
