#!/usr/bin/env python3
"""Turns the files of `compare.py --json` into the tables and the chart of docs/benchmarks.md.

report.py --chart docs/benchmarks.svg "2 cores, AVX2=cpu.json" "H100=gpu.json"
"""

import argparse
import json
import math
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from compare import WORK, is_right

PEERS = {"ort": "ONNX Runtime", "eager": "PyTorch", "inductor": "Inductor", "xla": "XLA"}
AHEAD, BEHIND = "#2f8a4c", "#c2562c"

Times = dict[str, dict[str, float]]


def right_times(results: dict[str, dict[str, Any]]) -> Times:
    """By workload and engine, leaving out the results that were wrong."""
    times: Times = {}
    for engine, rows in results.items():
        for name, row in rows.items():
            if is_right(name, row):
                times.setdefault(name, {})[engine] = row["median_ms"]
    return {name: times[name] for name in WORK if name in times}


def ratio(times: dict[str, float]) -> float:
    """The best peer's time over Pleach's."""
    return min(ms for engine, ms in times.items() if engine in PEERS) / times["pleach"]


def print_tables(times: Times) -> None:
    peers = [peer for peer in PEERS if any(peer in row for row in times.values())]
    print("| ms a run |", *(f"{PEERS[peer]} |" for peer in peers), "Pleach | best peer / Pleach |")
    print("| --- |" + " --: |" * (len(peers) + 2))
    groups: dict[str, list[float]] = {}
    for name, row in times.items():
        cells = (
            f"{row[engine]:.3g} |" if engine in row else "- |" for engine in [*peers, "pleach"]
        )
        print(f"| {name} |", *cells, f"{ratio(row):.2f} |")
        groups.setdefault(WORK[name].group, []).append(ratio(row))
    print("\n| group | geometric mean | worst |\n| --- | --: | --: |")
    for group, ratios in groups.items():
        print(f"| {group} | {statistics.geometric_mean(ratios):.2f} | {min(ratios):.2f} |")


def draw(machines: dict[str, Times], path: Path) -> None:
    names = [name for name in WORK if any(name in times for times in machines.values())]
    figure = Figure(
        figsize=(2 + 3.4 * len(machines), 1.2 + 0.24 * len(names)), layout="constrained"
    )
    panels = figure.subplots(1, len(machines), sharey=True, squeeze=False)[0]
    powers = [math.log2(ratio(row)) for times in machines.values() for row in times.values()]
    ticks = range(math.floor(min(0, *powers)), math.ceil(max(0, *powers)) + 1)
    for panel, (title, times) in zip(panels, machines.items(), strict=True):
        ratios = {names.index(name): ratio(row) for name, row in times.items()}
        colours = [AHEAD if value >= 1 else BEHIND for value in ratios.values()]
        bars = panel.barh(
            list(ratios), [math.log2(value) for value in ratios.values()], color=colours
        )
        panel.bar_label(bars, [f"{value:.2f}" for value in ratios.values()], padding=3, fontsize=8)
        panel.axvline(0, color="black", linewidth=0.8)
        panel.set_xticks(ticks, [f"{2.0**power:g}×" for power in ticks], fontsize=8)
        panel.set(title=title, xlim=(ticks[0] - 1, ticks[-1] + 1), ylim=(len(names) - 0.4, -0.6))
        panel.set_yticks(range(len(names)), names)
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("The best peer's time over Pleach's; above 1×, Pleach is faster", fontsize=10)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("machines", nargs="+", metavar="TITLE=FILE.json")
    parser.add_argument("--chart", type=Path, help="draw the ratios in this file")
    args = parser.parse_args()
    pairs = (machine.rsplit("=", 1) for machine in args.machines)
    machines = {title: right_times(json.loads(Path(file).read_text())) for title, file in pairs}
    for title, times in machines.items():
        print(f"\n## {title}\n")
        print_tables(times)
    if args.chart:
        draw(machines, args.chart)


if __name__ == "__main__":
    main()
