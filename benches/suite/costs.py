#!/usr/bin/env python3
"""What Pleach costs beside its time per run.

    costs.py start cpu --pleach target/release/pleach    MiniLM's first result, cold and warm
    costs.py memory cpu --pleach target/release/pleach   each model's peak resident memory
    costs.py auto gpu --pleach target/release/pleach     placement against either device alone
    costs.py floors cpu --pleach target/release/pleach   distance from the floor; ten times the size

ONNX Runtime is measured in a new process each time, from after its import.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from models import MODELS
from rounds import spread
from workloads import SUITE

REPEATS = 5

ORT_ONCE = """
import json, os, re, sys, time, numpy, onnxruntime
from pathlib import Path
def resident(key): return int(re.search(key + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
before = resident("VmRSS")
feed = {path.stem: numpy.load(path) for path in Path(sys.argv[1], "in").iterdir()}
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = len(os.sched_getaffinity(0))
start = time.perf_counter()
onnxruntime.InferenceSession(Path(sys.argv[1], "model.onnx"), options).run(None, feed)
print(json.dumps([(time.perf_counter() - start) * 1e3, (resident("VmHWM") - before) / 1024]))
"""

# A child's peak counts its parent's memory at the fork, so it is started from a small process.
PEAK_OF_CHILD = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


@dataclasses.dataclass
class Case:
    binary: str
    folder: Path

    def save(self, work: Any, scale: str) -> "Case":
        (self.folder / "in").mkdir(parents=True)
        work.save_onnx(scale, self.folder / "model.onnx")
        for key, array in work.inputs(scale).items():
            np.save(self.folder / "in" / f"{key}.npy", array)
        return self

    def command(self, verb: str, device: str, cache: Path, *flags: str) -> list[str]:
        inputs = [f"--input={path.stem}={path}" for path in (self.folder / "in").iterdir()]
        model = str(self.folder / "model.onnx")
        return [
            self.binary,
            verb,
            model,
            f"--device={device}",
            f"--cache-dir={cache}",
            *inputs,
            *flags,
        ]

    def ask(self, verb: str, device: str, cache: Path, *flags: str) -> Any:
        return json.loads(
            subprocess.check_output(self.command(verb, device, cache, "--json", *flags))
        )

    def ort(self) -> tuple[float, float]:
        """Milliseconds to the first result, and the growth of resident memory in MiB."""
        ms, mib = json.loads(subprocess.check_output([sys.executable, "-c", ORT_ONCE, self.folder]))
        return ms, mib


def start(binary: str, scale: str, folder: Path) -> None:
    device, cache = "wgpu" if scale == "gpu" else "cpu", folder / "cache"
    case = Case(binary, folder / "minilm").save(MODELS["minilm"], "cpu")
    # The driver has a cache of its own, which would hide a cold start.
    os.environ["__GL_SHADER_DISK_CACHE"] = "0"
    times: dict[str, list[float]] = {"empty cache": [], "warm cache": [], "ONNX Runtime": []}
    for repeat in range(REPEATS):
        for state in ("empty cache", "warm cache"):
            times[state].append(case.ask("bench", device, cache / str(repeat))["first_result_ms"])
        times["ONNX Runtime"].append(case.ort()[0])
    for label, own in times.items():
        print(f"{label}: {spread(own, '.0f')} ms")


def memory(binary: str, scale: str, folder: Path) -> None:
    print(
        "| peak MiB | Pleach, empty cache | Pleach, warm cache | ONNX Runtime |\n| --- | --: | --: | --: |"
    )
    for name, work in MODELS.items():
        case = Case(binary, folder / name).save(work, scale)
        command = [
            sys.executable,
            "-c",
            PEAK_OF_CHILD,
            *case.command("run", "cpu", folder / "cache"),
        ]
        cold, warm = (float(subprocess.check_output(command)) for _ in range(2))
        print(f"| {name} | {cold:.0f} | {warm:.0f} | {case.ort()[1]:.0f} |", flush=True)


def auto(binary: str, scale: str, folder: Path) -> None:
    print("| ms, host tensors in and out | cpu | wgpu | auto |\n| --- | --: | --: | --: |")
    for name, size in [("lstm_steps", scale), ("bias_gelu", "cpu"), ("mlp_block", scale)]:
        case = Case(binary, folder / name).save(SUITE[name], size)
        reports = [
            case.ask("bench", on, folder / "cache", "--host-io") for on in ("cpu", "wgpu", "auto")
        ]
        print(f"| {name} |", *(f"{report['median_ms']:.3g} |" for report in reports), flush=True)


def floors(binary: str, scale: str, folder: Path) -> None:
    device, cache = "wgpu" if scale == "gpu" else "cpu", folder / "cache"
    subprocess.run([binary, "devices", f"--cache-dir={cache}"], check=True)
    print("| workload | ms | floor, ms | over floor | MiB | ms at 10x | MiB at 10x |")
    print("| --- |" + " --: |" * 6)
    for name, work in SUITE.items():
        if scale not in work.shapes:
            continue
        case = Case(binary, folder / name).save(work, scale)
        report, regions = (
            case.ask("bench", device, cache),
            case.ask("explain", device, cache)["regions"],
        )
        floor = sum(region["choice"]["floor_ns"] for region in regions) / 1e6
        larger = Case(binary, folder / f"{name}_larger").save(work.enlarged(scale, 10), scale)
        tenfold = larger.ask("bench", device, cache)
        cells = [
            report["median_ms"],
            floor,
            report["median_ms"] / floor,
            report["peak_bytes"] / 2**20,
        ]
        cells += [tenfold["median_ms"], tenfold["peak_bytes"] / 2**20]
        print(f"| {name} |", *(f"{cell:.3g} |" for cell in cells), flush=True)


def main() -> None:
    measures = {measure.__name__: measure for measure in (start, memory, auto, floors)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("measure", choices=measures)
    parser.add_argument("scale", choices=["cpu", "gpu"])
    parser.add_argument("--pleach", required=True, help="path of the pleach binary")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measures[args.measure](args.pleach, args.scale, Path(folder))


if __name__ == "__main__":
    main()
