"""Trains the language model, then samples from its checkpoint.

python -m examples.train fit --config configs/demo.yaml [--data.path FILE]
"""

import sys
import warnings
from pathlib import Path

from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI

import lightning_fsdp_ext  # noqa: F401  (registers the strategy's name)
from examples.data import TextData, TextError, load_text
from examples.model import LanguageModel


class LanguageModelCLI(LightningCLI):
    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {name: skipped for name, skipped in LightningCLI.subcommands().items() if name in ("fit", "validate")}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.link_arguments("model.context", "data.context")

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        super().parse_arguments(parser, args)
        # Check the text now, while there is one process and nothing else has been printed.
        data = self.config[self.config.subcommand].data
        try:
            load_text(data.path, data.context)
        except TextError as error:
            sys.exit(f"error: {error}")

    def after_fit(self) -> None:
        # As under DDP, every rank takes part in these two calls, and rank zero writes the file.
        path = Path(self.trainer.log_dir or ".") / "final.ckpt"
        self.trainer.save_checkpoint(path)
        if self.trainer.is_global_zero:
            model = LanguageModel.load_from_checkpoint(path, map_location="cpu").eval()
            text = f"\nSample from {path}, loaded into a plain module:\n\n{model.sample(self.datamodule.opening)}"
            # The terminal may not have every character of the text.
            encoding = sys.stdout.encoding or "utf-8"
            print(text.encode(encoding, errors="replace").decode(encoding))


def main() -> None:
    # The text is one tensor in memory, so loader workers would only take cores from the ranks.
    warnings.filterwarnings("ignore", ".*does not have many workers")
    LanguageModelCLI(LanguageModel, TextData)


if __name__ == "__main__":
    main()
