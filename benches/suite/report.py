#!/usr/bin/env python3
"""Turns the files of `compare.py --json` into the tables and the chart of docs/benchmarks.md.

report.py --chart docs/benchmarks.svg "2 cores, AVX2=cpu.json" "H100=gpu.json"
"""

import argparse
import json
import math
import statistics
from pathlib import Path

from matplotlib.figure import Figure

from compare import by_workload
from contestants import WORK
from rounds import Workload, spread, summarise_groups

PEERS = {"ort": "ONNX Runtime", "eager": "PyTorch", "inductor": "Inductor", "xla": "XLA"}
AHEAD, BEHIND = "#2f8a4c", "#c2562c"

Workloads = dict[str, Workload]


def print_tables(workloads: Workloads) -> None:
    peers = [peer for peer in PEERS if any(own.median_ms(peer) for own in workloads.values())]
    print("| ms a run |", *(f"{PEERS[peer]} |" for peer in peers), "Pleach | best peer / Pleach |")
    print("| --- |" + " --: |" * (len(peers) + 2))
    for name, workload in workloads.items():
        times = map(workload.median_ms, [*peers, "pleach"])
        cells = (f"{ms:.3g} |" if ms else "- |" for ms in times)
        print(f"| {name} |", *cells, f"{spread(workload.ratios())} |")
    print("\n| group | geometric mean | worst |\n| --- | --: | --: |")
    for group, (mean, worst) in summarise_groups(workloads).items():
        print(f"| {group} | {mean} | {worst:.2f} |")


def draw(machines: dict[str, Workloads], path: Path) -> None:
    """A bar for each median, with a line across the range of the rounds."""
    names = [name for name in WORK if any(name in workloads for workloads in machines.values())]
    figure = Figure(
        figsize=(2 + 3.4 * len(machines), 1.2 + 0.24 * len(names)), layout="constrained"
    )
    panels = figure.subplots(1, len(machines), sharey=True, squeeze=False)[0]
    everything = [own for workloads in machines.values() for own in workloads.values()]
    powers = [math.log2(ratio) for own in everything for ratio in own.ratios()]
    ticks = range(math.floor(min(0, *powers)), math.ceil(max(0, *powers)) + 1)
    for panel, (title, workloads) in zip(panels, machines.items(), strict=True):
        for name, workload in workloads.items():
            place, ratios = names.index(name), workload.ratios()
            median = statistics.median(ratios)
            least, most = math.log2(min(ratios)), math.log2(max(ratios))
            panel.barh(place, math.log2(median), color=AHEAD if median >= 1 else BEHIND)
            panel.hlines(place, least, most, color="black", linewidth=0.8)
            panel.text(max(most, 0) + 0.1, place, f"{median:.2f}", va="center", fontsize=8)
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
    machines = {title: by_workload(json.loads(Path(file).read_text())) for title, file in pairs}
    for title, workloads in machines.items():
        print(f"\n## {title}\n")
        print_tables(workloads)
    if args.chart:
        draw(machines, args.chart)


if __name__ == "__main__":
    main()
