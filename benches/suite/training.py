#!/usr/bin/env python3
"""Time a step of training beside the peers: forward, backward and Adam, in true float32.

    cargo build --release --example train_onnx
    training.py cpu --trainer target/release/examples/train_onnx

Every step takes its batch from the host and reads its loss back; the figure is the median of the
later half, with its range. The first step includes compiling. Memory is the growth of the peak resident size on
the CPU from when the batches are loaded, and the allocator's figure on a GPU. Each engine runs in a process
of its own. One whose first losses differ from PyTorch's counts as no result.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

import trainees
from rounds import geometric_mean, spread
from trainees import BATCHES, TRAINEES, Trainee

RATE = 1e-3
COMPARED_LOSSES = 3
TOLERANCE = 5e-3

Step = Callable[[np.ndarray, np.ndarray], float]
# What makes the step, untimed until it is called, and what tells the bytes on a GPU.
Peer = tuple[Callable[[], Step], Callable[[], int]]


def module_of(trainee: Trainee) -> Any:
    import torch

    class Loss(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.ops = trainees.for_torch()
            self.w = torch.nn.ParameterDict(
                {k: torch.tensor(w) for k, w in trainee.weights.items()}
            )

        def forward(self, x: torch.Tensor, labels: torch.Tensor) -> Any:
            return trainee.loss(self.ops, self.w, x, labels)

    return Loss()


def pytorch(trainee: Trainee, gpu: bool, compiled: bool) -> Peer:
    import torch
    import torch._dynamo

    device = "cuda" if gpu else "cpu"
    torch.backends.cudnn.allow_tf32 = False
    torch.zeros(1, device=device)

    def load() -> Step:
        module = module_of(trainee).to(device)
        adam = torch.optim.Adam(module.parameters(), RATE, fused=True)
        forward = torch.compile(module, dynamic=False) if compiled else module

        def step(*batch: np.ndarray) -> float:
            loss = forward(*(torch.from_numpy(array).to(device) for array in batch))
            loss.backward()
            adam.step()
            adam.zero_grad()
            return float(loss.detach())

        return step

    return load, torch.cuda.max_memory_allocated


def xla(trainee: Trainee, gpu: bool) -> Peer:
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_default_matmul_precision", "highest")
    device = jax.devices("gpu" if gpu else "cpu")[0]
    differentiate = jax.value_and_grad(partial(trainee.loss, trainees.for_jax()))

    @partial(jax.jit, donate_argnums=0)
    def update(state: Any, x: Any, labels: Any) -> Any:
        t, w, m, v = state[0] + 1, *map(dict, state[1:])
        loss, gradients = differentiate(w, x, labels)
        for k, g in gradients.items():
            m[k], v[k] = 0.9 * m[k] + 0.1 * g, 0.999 * v[k] + 0.001 * g * g
            w[k] -= RATE / (1 - 0.9**t) * m[k] / (jnp.sqrt(v[k] / (1 - 0.999**t)) + 1e-8)
        return (t, w, m, v), loss

    def load() -> Step:
        moments = ({k: np.zeros_like(w) for k, w in trainee.weights.items()} for _ in "mv")
        state = jax.device_put((np.float32(0), trainee.weights, *moments), device)

        def step(*batch: np.ndarray) -> float:
            nonlocal state
            state, loss = update(state, *batch)
            return float(loss)

        return step

    return load, lambda: device.memory_stats()["peak_bytes_in_use"]


PEERS: dict[str, Callable[[Trainee, bool], Peer]] = {
    "eager": partial(pytorch, compiled=False),
    "inductor": partial(pytorch, compiled=True),
    "xla": xla,
}


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def time_peer(engine: str, trainee: Trainee, args: argparse.Namespace) -> dict[str, Any]:
    load, gpu_bytes = PEERS[engine](trainee, args.scale == "gpu")
    before, clock = peak_bytes(), time.perf_counter()
    step, losses, times = load(), [], []
    for n in range(args.steps):
        losses.append(step(trainee.x[n % BATCHES], trainee.labels[n % BATCHES]))
        times.append((time.perf_counter() - clock) * 1e3)
        clock = time.perf_counter()
    used = gpu_bytes() if args.scale == "gpu" else peak_bytes() - before
    return {"losses": losses, "times_ms": times, "bytes": used}


def export(trainee: Trainee, case: Path) -> None:
    import torch

    warnings.simplefilter("ignore")
    save_file({"x": trainee.x, "labels": trainee.labels}, case / "batches.safetensors")
    torch.onnx.export(
        module_of(trainee),
        (torch.from_numpy(trainee.x[0]), torch.from_numpy(trainee.labels[0])),
        case / "model.onnx",
        input_names=["x", "labels"],
        output_names=["loss"],
        dynamo=False,
        training=torch.onnx.TrainingMode.TRAINING,
        do_constant_folding=False,
        opset_version=17,
    )


def time_pleach(case: Path, args: argparse.Namespace) -> dict[str, Any]:
    files, gpu = [case / "model.onnx", case / "batches.safetensors"], args.scale == "gpu"
    command = [args.trainer, *files, str(args.steps), str(RATE), "wgpu" if gpu else "cpu"]
    return json.loads(subprocess.check_output(command))


def work_as(engine: str, name: str, args: argparse.Namespace) -> None:
    """The child process."""
    build, sizes = TRAINEES[name]
    if engine == "export":
        export(build(*sizes[args.scale]), args.folder)
    elif engine == "pleach":
        print(json.dumps(time_pleach(args.folder, args)))
    else:
        print(json.dumps(time_peer(engine, build(*sizes[args.scale]), args)))


def measure(name: str, args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
        env |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        for engine in ["export", *args.peers.split(","), "pleach"]:
            command = [sys.executable, *sys.argv, "--only", name, "--engine", engine]
            command += ["--folder", folder]
            done = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=False)
            if engine != "export" and done.returncode == 0:
                rows[engine] = json.loads(done.stdout)
    return rows


def report(name: str, rows: dict[str, dict[str, Any]]) -> float:
    """Prints the rows, and gives the best peer's time over Pleach's."""
    expected, medians = rows["eager"]["losses"][:COMPARED_LOSSES], {}
    for engine, row in rows.items():
        times, label = row["times_ms"], f"{name:12}{engine:10}"
        if np.allclose(row["losses"][:COMPARED_LOSSES], expected, TOLERANCE):
            medians[engine] = statistics.median(later := times[len(times) // 2 :])
            print(f"{label}{spread(later):>28}{times[0]:10.0f}{row['bytes'] / 2**20:10.0f}")
        else:
            print(f"{label}wrong: {row['losses'][:COMPARED_LOSSES]}, not {expected}")
    own = medians.pop("pleach", float("inf"))
    print(f"{name:12}best peer / pleach: {min(medians.values()) / own:.2f}", flush=True)
    return min(medians.values()) / own


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("scale", choices=["tiny", "cpu", "gpu"])
    parser.add_argument("--trainer", required=True, help="path of the example train_onnx")
    parser.add_argument("--only", default=",".join(TRAINEES), help="models, comma-separated")
    parser.add_argument("--peers", default=",".join(PEERS), help="eager must be among them")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--engine", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.engine:
        return work_as(args.engine, args.only, args)

    print(f"{'':22}{'ms a step':>28}{'the first':>10}{'MiB':>10}")
    ratios = [report(name, measure(name, args)) for name in args.only.split(",")]
    mean = geometric_mean(ratios)
    print(f"training: geomean {mean:.2f}, worst {min(ratios):.2f}")


if __name__ == "__main__":
    main()
