#!/usr/bin/env python3
"""Published architectures, imported and trained by the example `train_onnx`, against PyTorch.

Every weight's gradient must agree, and so must the losses of 200 steps of Adam.
Needs the packages in benches/suite/requirements.txt.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import load_file, save_file

from architectures import ARCHITECTURES, FirstOutput, instantiated

MODELS = "bert,gpt2,llama,vit,resnet,convnext,t5"
STEPS, RATE = 200, 1e-3
GRADIENT_TOLERANCE = 1e-4
# Two right runs drift apart, since Adam makes whole steps of the least gradients.
LOSS_TOLERANCE = 1e-2
# From weights that are one ulp apart, PyTorch's own losses for the ResNet come to differ by a fifth at
# the usual rate, and by 3e-4 at this one. Without training they would differ by 0.68.
RATES = {"resnet": 2e-5}


class Loss(torch.nn.Module):
    def __init__(self, model: FirstOutput) -> None:
        super().__init__()
        self.model = model

    def forward(self, target: torch.Tensor, *inputs: torch.Tensor) -> Any:
        return ((self.model(*inputs) - target) ** 2).mean()


def prepare(
    name: str, folder: Path, steps: int, rate: float
) -> tuple[dict[str, np.ndarray], list[float]]:
    """Writes the model and its batches, and gives PyTorch's first gradients and its losses."""
    model = instantiated(ARCHITECTURES[name]).requires_grad_(True)
    with torch.no_grad():
        # Gains and biases that are equal would be exported as one weight.
        for weight in model.parameters():
            weight += 0.01 * torch.randn_like(weight)
        # No batch comes twice: near a loss of 0, a relative error says nothing.
        inputs = [ARCHITECTURES[name].inputs(3, 14) for _ in range(steps)]
        shape = model(*inputs[0].values()).shape
        batches = [{"target": torch.randn(shape), **x} for x in inputs]
    stacked = {key: np.stack([batch[key] for batch in batches]) for key in batches[0]}
    save_file(stacked, folder / "batches.safetensors")
    loss = Loss(model).eval()
    torch.onnx.export(
        loss,
        tuple(batches[0].values()),
        folder / "model.onnx",
        input_names=list(stacked),
        output_names=["loss"],
        dynamo=False,
        do_constant_folding=False,
        training=torch.onnx.TrainingMode.PRESERVE,
        opset_version=17,
    )
    losses: list[float]
    adam, losses, gradients = torch.optim.Adam(loss.parameters(), rate), [], {}
    for batch in batches:
        adam.zero_grad()
        (value := loss(*batch.values())).backward()
        if not losses:
            named = loss.named_parameters()
            gradients = {k: w.grad.numpy().copy() for k, w in named if w.grad is not None}
        adam.step()
        losses.append(float(value))
    return gradients, losses


def train(folder: Path, steps: int, rate: float, device: str, trainer: str) -> list[float]:
    files = [str(folder / name) for name in ("model.onnx", "batches.safetensors")]
    command = [trainer, *files, str(steps), str(rate), device, str(folder / "checkpoint")]
    return json.loads(subprocess.check_output(command))["losses"]


def gradient_error(expected: dict[str, np.ndarray], checkpoint: dict[str, np.ndarray]) -> float:
    """The worst error, as a share of its tensor's greatest element or a hundredth of any's."""
    floor = max(abs(want).max() for want in expected.values()) / 100
    # After one step, Adam's first moment is a tenth of the gradient.
    errors = [
        abs(10 * checkpoint[f"{key}.m"] - want).max() / max(abs(want).max(), floor)
        for key, want in expected.items()
    ]
    return float(np.max(errors))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trainer", required=True, help="path of the example train_onnx")
    parser.add_argument("--devices", default="cpu,wgpu")
    parser.add_argument("--only", default=MODELS, help="architectures, comma-separated")
    parser.add_argument("--steps", type=int, default=STEPS)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)

    passes = []
    for name in args.only.split(","):
        with tempfile.TemporaryDirectory() as path:
            steps, rate = args.steps, RATES.get(name, RATE)
            gradients, losses = prepare(name, folder := Path(path), steps, rate)
            for device in args.devices.split(","):
                train(folder, 1, rate, device, args.trainer)
                error = gradient_error(gradients, load_file(folder / "checkpoint"))
                own = train(folder, steps, rate, device, args.trainer)
                drift = float(np.max(abs(np.array(own) / losses - 1)))
                print(
                    f"{name} on {device}: gradients off by {error:.1e}; "
                    f"{steps} losses from {own[0]:.3f} to {own[-1]:.3f}, off by {drift:.1e}",
                    flush=True,
                )
                passes.append(error <= GRADIENT_TOLERANCE and drift <= LOSS_TOLERANCE)
    print(f"{sum(passes)} passed, {len(passes) - sum(passes)} failed")
    sys.exit(not all(passes))


if __name__ == "__main__":
    main()
