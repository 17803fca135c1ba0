#!/usr/bin/env python3
"""Counts the instructions of inner loops on Arm and with AVX2, and fails if a tile on Arm spills.

Generated code is read from `pleach explain` under qemu, and tiles from the compiled runtime.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from workloads import SUITE

Loop = list[str]

WORKLOADS = [
    "bias_gelu",
    "residual_layernorm",
    "masked_softmax",
    "swiglu_rmsnorm",
    "rope",
    "adam_step",
    "black_scholes",
    "kernel_density",
    "heat_stencil",
    "column_zscore",
]
TILES = "::tiles::(contraction|narrow)::"
# A loop with fewer multiplications is a tail, or no tile at all.
FEW_PRODUCTS = 4


@dataclass(frozen=True)
class Tile:
    """The loops that multiply by `instruction`, have `needed` too, and never have `excluded`."""

    instruction: str
    products: int
    needed: str = ""
    excluded: str = "$^"

    def cost(self, loop: Loop) -> float | None:
        """Instructions for each 100 multiply-adds, if `loop` is one of them."""
        text = "\n".join(loop)
        count = len(re.findall(self.instruction, text))
        is_own = re.search(self.needed, text) and not re.search(self.excluded, text)
        return (
            100 * len(loop) / (count * self.products) if is_own and count >= FEW_PRODUCTS else None
        )


@dataclass(frozen=True)
class Architecture:
    emulator: list[str]
    objdump: str
    lanes: int
    # A conditional branch, with where it goes as the last group.
    branch: str
    tiles: dict[str, Tile]


FMLA, FMADD = r"fmla\s.*\.4s", r"vfmadd\d+ps.*ymm"
ARM = Architecture(
    ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"],
    "aarch64-linux-gnu-objdump",
    4,
    r"(?:b\.\w+\s+|[ct]bn?z\s.*,\s)(\w+)",
    {
        "f32": Tile(FMLA, 4),
        "f16 weights, a few rows": Tile(FMLA, 4, needed="fcvtl", excluded="scvtf"),
        "int8": Tile(r"smull2?\s+v", 8, needed="sadalp"),
        "int8, with dot products": Tile("sdot", 16, excluded="smmla"),
        "int8, with i8mm": Tile("smmla", 32),
    },
)
AVX2 = Architecture(
    ["qemu-x86_64", "-cpu", "max,-avx512f"],
    "objdump",
    8,
    r"j(?!mp)\w+\s+(?:short )?(\w+)",
    {
        "f32": Tile(FMADD, 8, excluded=r"zmm|ymm(1[6-9]|[23]\d)"),
        "f16 weights, a few rows": Tile(FMADD, 8, needed="vcvtph2ps", excluded="zmm|vcvtdq2ps"),
        "int8": Tile(r"vpmaddwd.*ymm", 16, excluded="zmm|vpmaddubsw"),
        "int8, with dot products": Tile(r"vpdpbusd.*ymm", 32, excluded="zmm"),
    },
)


def inner_loops(listing: str, branch: str) -> list[Loop]:
    """Those of generated code, each of which ends with a branch back to a label."""
    labels: dict[int, int] = {}
    lines: list[str] = []
    loops = []
    for line in listing.splitlines():
        if line.endswith(":"):
            labels[int(line.strip("Lh:"), 16)] = len(lines)
        elif line.startswith(" "):
            lines.append(line.strip())
            found = re.match(branch, lines[-1])
            if found and (top := labels.get(int(found[1].strip("Lh"), 16))) is not None:
                loops.append(range(top, len(lines)))
    inner = [a for a in loops if not any(b != a and b.start in a for b in loops)]
    return [lines[loop.start : loop.stop] for loop in inner]


def step(loop: Loop) -> int:
    """What it adds to its counter, which is the last number that it adds to a register."""
    number = re.findall(r"^add (\w+),(?: \1, #)?(\d\w*)$", "\n".join(loop), re.MULTILINE)[-1][1]
    return int(number[:-1], 16) if number.endswith("h") else int(number)


def generated(architecture: Architecture, build: Path, model: Path) -> float:
    """Instructions for each element, in the longest unrolled loop of the model's first kernel."""
    command = [*architecture.emulator, str(build / "pleach"), "explain", str(model)]
    command += ["--device", "cpu", "--tune", "off", "--cache-dir", str(model.parent)]
    region = json.loads(subprocess.check_output([*command, "--json"]))["regions"][0]
    schedule = region["arms"][region["choice"]["arm"]]["standings"][0]["kernels"][0]["name"]
    unrolling = {letter: int(count) for letter, count in re.findall(r"/([xr])(\d+)", schedule)}
    listing = subprocess.check_output([*command, "--code", "0"], text=True)
    loop = max(inner_loops(listing, architecture.branch), key=lambda own: (step(own), len(own)))
    # A loop down columns steps over rows, and not along its lanes.
    is_along_lanes = step(loop) >= architecture.lanes and re.match("jit/(map|row)/", schedule)
    width = step(loop) if is_along_lanes else architecture.lanes * unrolling.get("x", 1)
    return len(loop) / (width * unrolling.get("r", 1))


def successors(body: str, branch: str) -> dict[int, tuple[str, list[int]]]:
    """Each instruction of a function by its address, with those that can come next."""
    lines = [(int(address, 16), text) for address, text in re.findall(r"(\w+):\t([^<\n]*)", body)]
    steps = {}
    for (address, text), (after, _) in pairwise([*lines, (0, "")]):
        if found := re.match(branch, text):
            steps[address] = text, [after, int(found[1], 16)]
        elif found := re.match(r"(?:b|jmp)\s+([0-9a-f]+) ", text):
            steps[address] = text, [int(found[1], 16)]
        else:
            steps[address] = text, [] if re.match(r"(ret|bl?r?|call|jmp)\b", text) else [after]
    return steps


def shortest_cycle(steps: dict[int, tuple[str, list[int]]], start: int) -> list[int]:
    """The instructions on the shortest way from `start` back to it, if there is one."""
    before: dict[int, int] = {}
    queue = deque([start])
    while queue and start not in before:
        address = queue.popleft()
        # Address 0 stands for another function.
        for after in steps[address][1]:
            if after and after in steps and after not in before:
                before[after] = address
                queue.append(after)
    cycle = [start] if start in before else []
    while cycle and before[cycle[-1]] != start:
        cycle.append(before[cycle[-1]])
    return cycle


def compiled_loops(architecture: Architecture, build: Path) -> Iterator[tuple[str, Loop]]:
    """The shortest loop through each multiplication of the CPU runtime, and its function."""
    libraries = build.glob("deps/libpleach_runtime_cpu-*.rlib")
    library = max(libraries, key=lambda path: path.stat().st_mtime)
    command = [architecture.objdump, "-dC", "--no-show-raw-insn", str(library)]
    # It fails on the one member that is no object.
    dump = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    multiplies = re.compile("|".join(tile.instruction for tile in architecture.tiles.values()))
    for name, body in re.findall(r"^\w+ <(.*)>:\n((?: .*\n)+)", dump, re.MULTILINE):
        steps = successors(body, architecture.branch) if multiplies.search(body) else {}
        left = {address for address, (text, _) in steps.items() if multiplies.search(text)}
        while left:
            if cycle := shortest_cycle(steps, left.pop()):
                left.difference_update(cycle)
                yield name, [steps[address][0] for address in cycle]


def cheapest(tile: Tile | None, found: list[tuple[str, Loop]]) -> str:
    return f"{min(filter(None, (tile.cost(loop) for _, loop in found))):.1f}" if tile else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arm", type=Path, help="the folder of an optimised build for Arm")
    parser.add_argument("x86", type=Path, nargs="?", help="that for x86-64, to print the tables")
    args = parser.parse_args()
    on_arm = [found for found in compiled_loops(ARM, args.arm) if re.search(TILES, found[0])]
    if args.x86:
        print("| for each element | NEON | AVX2 |\n| --- | --- | --- |")
        with tempfile.TemporaryDirectory() as folder:
            for name in WORKLOADS:
                SUITE[name].save_onnx("cpu", model := Path(folder, "model.onnx"))
                neon, avx2 = generated(ARM, args.arm, model), generated(AVX2, args.x86, model)
                print(f"| {name} | {neon:.2f} | {avx2:.2f} |")
        print("\n| for 100 multiply-adds | NEON | AVX2 |\n| --- | --- | --- |")
        on_x86 = list(compiled_loops(AVX2, args.x86))
        for name, tile in ARM.tiles.items():
            print(
                f"| {name} | {cheapest(tile, on_arm)} | {cheapest(AVX2.tiles.get(name), on_x86)} |"
            )

    failed = [
        f"no tile of {name} was found"
        for name, tile in ARM.tiles.items()
        if not any(tile.cost(loop) for _, loop in on_arm)
    ]
    for name, loop in on_arm:
        if spills := [line for line in loop if re.search(r"\s[qds]\d+, \[(sp|x29)\b", line)]:
            failed.append(f"{name}: {len(spills)} of a loop's {len(loop)} instructions spill")
    print(*failed, f"{len(on_arm)} loops of tiles, {len(failed)} faults", sep="\n")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
