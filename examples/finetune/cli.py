"""The command line. A fit ends with a folder that `from_pretrained` loads."""

from lightning.pytorch.cli import LightningArgumentParser

from examples.cli import ExampleCLI
from examples.finetune.data import TokenData
from examples.finetune.model import FineTuned
from examples.text import printable


class FineTuningCLI(ExampleCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.link_arguments("model.name", "data.model_name")

    def after_fit(self) -> None:
        folder = self.run_folder() / "model"
        if self.trainer.is_global_zero:
            self.model.export(folder)
            print(printable(f"\nWrote {folder}, which from_pretrained loads."))


def main() -> None:
    FineTuningCLI(FineTuned, TokenData)
