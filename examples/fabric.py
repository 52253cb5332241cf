"""The demo's GPT in a Fabric loop, with accumulation, clipping, a save and a resume.

python -m examples.fabric --steps 50 --checkpoint runs/fabric.ckpt
"""

import argparse
import os
from typing import Any

import torch
from lightning.fabric import Fabric
from torch.nn import functional as F

import lightning_fsdp_ext  # noqa: F401  (registers the strategy's name)
from examples.data import VOCABULARY, TextData
from examples.gpt import GPT

CONTEXT, MICRO_BATCHES = 64, 2


def train(fabric: Fabric, steps: int, checkpoint: str | None) -> float:
    """Returns the last loss."""
    fabric.seed_everything(0)
    with fabric.init_module():
        network = GPT(VOCABULARY, CONTEXT, width=64, layers=2)
    model, optimizer = fabric.setup(network, torch.optim.AdamW(network.parameters(), lr=3e-3))
    state: dict[str, Any] = {"model": model, "optimizer": optimizer, "step": 0, "loss": float("nan")}
    if checkpoint and os.path.exists(checkpoint):
        fabric.load(checkpoint, state)
    windows = TextData(context=CONTEXT).train_windows

    while state["step"] < steps:
        # Drawn by the step and the rank, so that a resumed run sees the same batches.
        generator = torch.Generator().manual_seed(state["step"] * fabric.world_size + fabric.global_rank)
        for index, chosen in enumerate(torch.randint(len(windows), (MICRO_BATCHES, 8), generator=generator), 1):
            tokens = fabric.to_device(windows[chosen].long())
            with fabric.no_backward_sync(model, enabled=index < MICRO_BATCHES):
                loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
                fabric.backward(loss / MICRO_BATCHES)
        fabric.clip_gradients(model, optimizer, max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()
        state.update(step=state["step"] + 1, loss=loss.item())
        if state["step"] % 10 == 0:
            fabric.print(f"step {state['step']}: loss {state['loss']:.4f}")
    if checkpoint:
        fabric.save(checkpoint, state)
    return state["loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategy", default="fsdp_ext")
    parser.add_argument("--accelerator", default="cpu")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--checkpoint", help="is resumed from if it exists, and written at the end")
    args = parser.parse_args()
    fabric = Fabric(strategy=args.strategy, accelerator=args.accelerator, devices=args.devices)
    fabric.launch()
    train(fabric, args.steps, args.checkpoint)


if __name__ == "__main__":
    main()
