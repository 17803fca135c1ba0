"""The engines of `compare.py`. Each has a process of its own, which holds one workload at a time."""

import json
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import peers
import variations  # noqa: F401 (it adds to the suite)
from models import MODELS
from rounds import time_turn
from workloads import SUITE

Figures = dict[str, Any]

WORK = SUITE | MODELS
# Peers keep freed memory, as they would under the allocators that their tuning guides recommend.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}
SHARE_GPU = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

# In an engine's process, what times the workload that it holds.
held: list[Callable[[], Figures]] = []


class Contestant:
    def __init__(self, engine: str, scale: str, pleach: str | None, folder: Path) -> None:
        self.engine, self.scale, self.pleach, self.folder = engine, scale, pleach, folder
        self.start()

    def start(self) -> None:
        self.process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        cache = {"TORCHINDUCTOR_CACHE_DIR": f"{self.folder}/inductor"}
        own = cache | SHARE_GPU | KEEP_FREED_MEMORY if self.engine in peers.PEERS else {}
        with mock.patch.dict(os.environ, own):
            self.process.submit(os.getpid)

    def submit(self, job: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """A crash costs only the workload that the process held."""
        try:
            return self.process.submit(job, *arguments)
        except BrokenExecutor:
            self.start()
            return self.process.submit(job, *arguments)

    def prepare(self, name: str) -> Future[None]:
        return self.submit(prepare, self.engine, name, self.scale, self.pleach, self.folder / name)

    def take_turn(self) -> Future[Figures]:
        return self.submit(time_held)


def prepare(engine: str, name: str, scale: str, pleach: str | None, case: Path) -> None:
    held.clear()
    if engine == "reference":
        save_case(WORK[name], scale, case)
    elif engine == "pleach":
        held.append(own_timer(str(pleach), scale, case))
    else:
        held.append(peer_timer(engine, WORK[name], scale, case))
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def time_held() -> Figures:
    return held[0]()


def save_case(work: Any, scale: str, case: Path) -> None:
    """Write the model, its inputs and a sample of its float64 results."""
    (case / "in").mkdir(parents=True)
    work.save_onnx(scale, case / "model.onnx")
    for key, array in work.inputs(scale).items():
        np.save(case / "in" / f"{key}.npy", array)
    fn, args = work.for_torch(scale, "cuda" if scale == "gpu" else "cpu", wide=True)
    np.savez(case / "reference.npz", *(sample(out.cpu().numpy()) for out in fn(*args)))


def sample(array: np.ndarray) -> np.ndarray:
    """At most a million evenly spread elements, as float64."""
    return array.reshape(-1)[:: array.size // 1_000_003 * 2 + 1].astype(np.float64)


def worst_error(outputs: list[np.ndarray], case: Path) -> float:
    """The largest relative L2 distance of an output from the float64 reference."""
    pairs = zip(outputs, np.load(case / "reference.npz").values(), strict=True)
    return float(np.max([np.linalg.norm(sample(o) - w) / np.linalg.norm(w) for o, w in pairs]))


def peer_timer(engine: str, work: Any, scale: str, case: Path) -> Callable[[], Figures]:
    issue, wait, fetch = peers.PEERS[engine](work, scale, case)
    wait(outputs := issue())
    error = worst_error(fetch(outputs), case)
    return lambda: {"median_ms": time_turn(issue, wait), "error": error}


def own_timer(binary: str, scale: str, case: Path) -> Callable[[], Figures]:
    """Its first turn tunes, so only the results of later ones come from the winners."""
    command = [binary, "bench", str(case / "model.onnx"), "--json"]
    command += ["--device", "wgpu" if scale == "gpu" else "cpu", "--cache-dir", str(case / "cache")]
    command += [f"--input={path.stem}={path}" for path in (case / "in").iterdir()]
    command += ["--output-dir", str(case / "out")]

    def timer() -> Figures:
        report = json.loads(subprocess.check_output(command))
        outputs = [np.load(path) for path in sorted((case / "out").glob("out*.npy"))]
        return report | {"error": worst_error(outputs, case)}

    return timer
