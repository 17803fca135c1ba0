#!/usr/bin/env python3
"""Piper and Kokoro speak sentences of changing length on the CPU, with Pleach and ONNX Runtime.

Both first speak the same few sentences. Each is then timed on others, whose lengths it has not met.
Piper's noise is off, so that both make the same number of samples.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download

Inputs = dict[str, np.ndarray]
LEAST_SPEEDUP = 1.3
CARGO_BENCH = ["cargo", "bench", "--quiet", "--bench", "speech", "--"]


def piper(length: int) -> Inputs:
    sounds = [20, 59, 24, 120, 27, 100, 3, 35, 62, 24, 17, 3]
    ids = np.zeros((1, length), np.int64)
    ids[0, ::2] = np.resize(sounds, (length + 1) // 2)
    return {"input": ids, "input_lengths": np.array([length]), "scales": np.array([0, 1, 0], "f4")}


def kokoro(length: int) -> Inputs:
    sounds = [50, 83, 54, 156, 57, 135, 16, 65, 87, 54, 46, 16]
    style = 0.1 * np.random.default_rng(0).standard_normal((1, 256), np.float32)
    ids = np.array([[0, *np.resize(sounds, length - 2), 0]])
    return {"input_ids": ids, "style": style, "speed": np.ones(1, "f4")}


# Each model's file, its inputs, the lengths to warm up on, and those to time.
MODELS = {
    "piper": (
        ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
        piper,
        [35, 63, 67, 127],
        [41, 55, 75, 93, 107, 121],
    ),
    "kokoro": (
        ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
        kokoro,
        [17, 32],
        [20, 25, 30],
    ),
}


def time_peer(model: str, warm: list[Inputs], timed: list[Inputs]) -> list[tuple[float, int]]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])

    def speak(inputs: Inputs) -> tuple[float, int]:
        start = time.perf_counter()
        samples = session.run(None, inputs)[0].size
        return time.perf_counter() - start, samples

    return list(map(speak, warm + timed))[len(warm) :]


def saved(inputs: Inputs, folder: Path) -> str:
    folder.mkdir()
    for name, array in inputs.items():
        onnx.save_tensor(onnx.numpy_helper.from_array(array, name), str(folder / f"{name}.pb"))
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", help="benches/speech.rs, built; default: `cargo bench`")
    parser.add_argument("--cache-dir", help="keeps Pleach's tuning for another time")
    parser.add_argument("--only", choices=MODELS)
    args = parser.parse_args()
    misses = []
    for name in [args.only] if args.only else MODELS:
        file, inputs, *lengths = MODELS[name]
        model, (warm, timed) = hf_hub_download(*file), [list(map(inputs, own)) for own in lengths]
        with tempfile.TemporaryDirectory() as scratch:
            folders = [saved(own, Path(scratch, str(at))) for at, own in enumerate(warm + timed)]
            command = [*([args.binary] if args.binary else CARGO_BENCH), model]
            command += [args.cache_dir or scratch, str(len(warm)), *folders]
            ours = json.loads(subprocess.check_output(command))
        theirs = time_peer(model, warm, timed)
        for length, own, (seconds, samples) in zip(lengths[1], ours, theirs, strict=True):
            print(f"{name}, {length} tokens: {own['seconds']:.3f} s against {seconds:.3f} s")
            if own["samples"] != samples:
                misses.append(f"{name} at {length}: {own['samples']} samples, not {samples}")
            if own["compiled"]:
                misses.append(f"{name} at {length}: {own['compiled']} kernels were compiled")
        speedup = sum(seconds for seconds, _ in theirs) / sum(own["seconds"] for own in ours)
        print(f"{name}: {speedup:.2f} times as fast as ONNX Runtime")
        if speedup < LEAST_SPEEDUP:
            misses.append(f"{name} is not {LEAST_SPEEDUP} times as fast")
    sys.exit("\n".join(misses) or None)


if __name__ == "__main__":
    main()
