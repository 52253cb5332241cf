"""Trains the language model, then samples from its checkpoint.

python -m examples.train fit --config configs/demo.yaml [--data.path FILE]
"""

from lightning.pytorch.cli import LightningArgumentParser

from examples.cli import ExampleCLI
from examples.data import TextData
from examples.model import LanguageModel
from examples.text import printable
from lightning_fsdp_ext import load_checkpoint


class LanguageModelCLI(ExampleCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.link_arguments("model.context", "data.context")

    def after_fit(self) -> None:
        # As under DDP, every rank takes part in these two calls.
        path = self.run_folder() / "final.ckpt"
        self.trainer.save_checkpoint(path)
        if self.trainer.is_global_zero:
            model = LanguageModel(**self.config.fit.model).eval()
            # Unlike load_from_checkpoint, this reads the sharded format too.
            model.load_state_dict(load_checkpoint(path)["state_dict"])
            sample = model.sample(self.datamodule.opening)
            print(printable(f"\nSample from {path}, loaded into a plain module:\n\n{sample}"))


def main() -> None:
    LanguageModelCLI(LanguageModel, TextData)


if __name__ == "__main__":
    main()
