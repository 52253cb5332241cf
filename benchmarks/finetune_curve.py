"""The fine-tuning example's loss beside DDP's. Further arguments go to the example.

python -m benchmarks.finetune_curve PICTURE [ARGUMENT ...]
"""

import sys

from matplotlib.figure import Figure

from benchmarks.loss_curve import losses

EXAMPLE = ["examples.finetune", "fit", "--config=configs/finetune.yaml"]


def main(picture: str, *arguments: str) -> None:
    ours, ddp = (losses([*EXAMPLE, *arguments, *strategy]) for strategy in ([], ["--trainer.strategy=ddp"]))
    steps, gaps = range(1, len(ours) + 1), [abs(a - b) for a, b in zip(ours, ddp, strict=True)]
    figure = Figure(figsize=(6, 4), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=(5, 2))
    above.plot(steps, ddp, color="#a0a4a8", linewidth=3.5, label="DDP")
    above.plot(steps, ours, linewidth=1, label="fsdp_ext")
    above.set(ylabel="training loss")
    above.legend()
    below.plot(steps, gaps, linewidth=1)
    below.set(xlabel="step", ylabel="difference")
    figure.savefig(picture, dpi=100)
    print(f"Largest difference in {len(gaps)} steps: {max(gaps):.1e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
