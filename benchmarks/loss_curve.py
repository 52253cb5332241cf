"""What low-precision gradients cost in accuracy: the demo in each precision, with several seeds.

python -m benchmarks.loss_curve PICTURE
"""

import csv
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

DEMO = ["examples.train", "fit", "--config=configs/demo.yaml"]
MODES = {
    "32-true": [],
    "bf16-mixed": ["--trainer.precision=bf16-mixed"],
    "bf16-mixed, bf16 gradients": ["--config=configs/low_precision_grads.yaml"],
}
SEEDS = (0, 1)
WINDOW = 20
# Small, since a CPU without bf16 instructions is slow. Accumulation is where a bf16 sum loses most.
SIZE = ["--model.width=64", "--model.layers=2", "--model.context=32", "--data.batch_size=2"]
RUN = ["--trainer.accumulate_grad_batches=4", "--trainer.max_steps=200", "--trainer.limit_val_batches=0"]


def losses(example: list[str]) -> list[float]:
    """Runs an example, given as its module and arguments, and returns each step's loss."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", *example, f"--trainer.logger.save_dir={folder}"]
        subprocess.run(command, check=True, stdout=sys.stderr)
        with next(Path(folder).rglob("metrics.csv")).open() as file:
            return [float(row["loss"]) for row in csv.DictReader(file) if row["loss"]]


def main(picture: str) -> None:
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    print(f"| mode | mean loss of the last {WINDOW} steps, for each seed |\n| --- | --- |")
    for (mode, arguments), style in zip(MODES.items(), ("-", "--", ":"), strict=True):
        runs = [losses([*DEMO, *SIZE, *RUN, *arguments, f"--seed_everything={seed}"]) for seed in SEEDS]
        print(f"| {mode} | {', '.join(f'{statistics.mean(run[-WINDOW:]):.4f}' for run in runs)} |", flush=True)
        ends = range(WINDOW, len(runs[0]) + 1)
        axes.plot(ends, [statistics.mean(runs[0][end - WINDOW : end]) for end in ends], style, label=mode)
    axes.set(xlabel="step", ylabel=f"training loss, mean of {WINDOW} steps")
    axes.legend()
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    main(sys.argv[1])
