#!/usr/bin/env python3
"""A published sentence encoder through the `pleach` command, against ONNX Runtime."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.optimizer import optimize_model

MAX_DIFFERENCE = 1e-4
MAX_LAUNCHES = 90
BATCHES_AND_LENGTHS = [(1, 1), (1, 9), (3, 33), (2, 128)]


def sentences(batch: int, length: int) -> dict[str, np.ndarray]:
    """Random tokens. Each sentence after the first has more padding than the one before."""
    rng = np.random.default_rng(batch * length)
    mask = np.arange(length) < np.linspace(length, 1, batch + 1)[:-1, None]
    return {
        "input_ids": rng.integers(1000, 30000, (batch, length)) * mask,
        "attention_mask": mask.astype(np.int64),
        "token_type_ids": rng.integers(0, 2, (batch, length)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pleach", required=True, help="path of the pleach binary")
    parser.add_argument("--model", help="default: Xenova/all-MiniLM-L6-v2 from huggingface.co")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tune", default="blocking")
    parser.add_argument("--fused", action="store_true", help="run it as ONNX Runtime fuses it")
    parser.add_argument("--short", action="store_true", help="one sentence, for an emulator")
    args = parser.parse_args()
    sizes = [(1, 9)] if args.short else BATCHES_AND_LENGTHS
    model = args.model or hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    peer = onnxruntime.InferenceSession(model)

    failed = 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if args.fused:
            fused, model = optimize_model(model, opt_level=0), str(folder / "fused.onnx")
            assert fused.get_fused_operator_statistics()["Attention"], "its attention was not fused"
            fused.save_model_to_file(model)
        for batch, length in sizes:
            inputs = sentences(batch, length)
            options = [model, "--device", args.device, "--tune", args.tune]
            options += ["--cache-dir", str(folder / "cache")]
            for key, array in inputs.items():
                np.save(folder / f"{key}.npy", array)
                options += ["--input", f"{key}={folder / key}.npy"]
            subprocess.run([args.pleach, "run", "--output-dir", name, *options], check=True)
            explained = subprocess.check_output([args.pleach, "explain", "--json", *options])
            launches = json.loads(explained)["plan"]["launches"]
            got, want = np.load(folder / "last_hidden_state.npy"), peer.run(None, inputs)[0]
            difference = float(abs(got - want).max()) if got.shape == want.shape else np.inf
            failed += not (difference <= MAX_DIFFERENCE and launches <= MAX_LAUNCHES)
            print(f"{batch} x {length}: off by {difference:.1e}, in {launches} launches")
    print(f"{len(sizes) - failed} passed, {failed} failed")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
