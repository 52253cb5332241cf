"""What the examples' command lines share."""

import codecs
import locale
import os
import re
import sys
import warnings
from pathlib import Path

from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI

import lightning_fsdp_ext  # noqa: F401  (registers the strategy's name)


def restart_in_utf8_mode() -> None:
    """jsonargparse opens files in the locale's encoding, which in a container or a batch job may be ASCII.

    A path in a config file must be encoded too, and Python fixes that encoding when it starts.
    """
    is_utf8 = codecs.lookup(locale.getpreferredencoding(False)).name == "utf-8"
    arguments = sys.argv[1:]
    is_whole_program = bool(arguments) and sys.orig_argv[-len(arguments) :] == arguments
    if not is_utf8 and is_whole_program and os.name == "posix" and os.environ.get("PYTHONUTF8") != "1":
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**os.environ, "PYTHONUTF8": "1"})


class ExampleCLI(LightningCLI):
    """Reports bad input in a line, while there is still one process."""

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {name: skipped for name, skipped in LightningCLI.subcommands().items() if name in ("fit", "validate")}

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        restart_in_utf8_mode()
        try:
            super().parse_arguments(parser, args)
        except UnicodeDecodeError as error:
            sys.exit(f"error: a --config file is not {error.encoding.upper()} text. Save it in that encoding.")

    def instantiate_classes(self) -> None:
        # The text is one tensor in memory, so loader workers would only take cores from the ranks.
        warnings.filterwarnings("ignore", ".*does not have many workers")
        try:
            super().instantiate_classes()
        except (ValueError, ImportError) as error:
            # jsonargparse puts a constructor's refusal inside a list of all the types that it tried.
            refusal = re.search(r"\w+=.* is not allowed\..*", str(error))
            sys.exit(f"error: {refusal[0] if refusal else error}")

    def run_folder(self) -> Path:
        """Call it on all ranks, since rank zero tells the others."""
        return Path(os.path.expanduser(self.trainer.log_dir or "."))
