#!/usr/bin/env python3
"""What tuning wins on whole models, and whether the feed tells the truth about them.

    tuning.py gains cpu --pleach target/release/pleach models/*/f32.onnx
    tuning.py feed wgpu --pleach target/release/pleach models/*/f16.onnx

The models are those that `deployed.py --keep models` leaves, each with its input `x.npy` beside it.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rounds import summary

TOP_ROWS = 3


@dataclass(frozen=True)
class Subject:
    pleach: str
    device: str
    model: Path
    scratch: Path

    def call(self, command: str, cache: str, *options: str | Path) -> str:
        arguments: list[str | Path] = [self.pleach, command, self.model, "--device", self.device]
        arguments += ["--input", f"x={self.model.parent / 'x.npy'}"]
        arguments += ["--cache-dir", self.scratch / cache, *options]
        return subprocess.run(arguments, check=True, stdout=subprocess.PIPE, text=True).stdout

    def run_ms(self, cache: str, *options: str | Path) -> float:
        """The time of a run by what `cache` holds."""
        figures = json.loads(self.call("bench", cache, "--json", "--tune", "off", *options))
        return float(figures["median_ms"])


def gains(subject: Subject, args: argparse.Namespace) -> list[list[float]]:
    """Prints the three times, and gives the search's gain over each of the other two, by round."""
    start = time.monotonic()
    subject.call("explain", "raced", "--tune", "blocking", "--tune-budget", "1000")
    subprocess.run(
        ["cp", "-r", subject.scratch / "raced", subject.scratch / "searched"], check=True
    )
    subject.call("tune", "searched", "--tune-budget", args.budget)
    seconds = time.monotonic() - start
    caches = ["untuned", "raced", "searched"]
    rounds = [[subject.run_ms(cache) for cache in caches] for _ in range(args.rounds)]
    untuned, raced, searched = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{subject.model.parent.name:16} untuned {untuned:7.3f}  raced {raced:7.3f}  "
        f"searched {searched:7.3f} ms, in {seconds:3.0f} s",
        flush=True,
    )
    return [[times[rival] / times[-1] for times in rounds] for rival in range(2)]


def dispatches(feed: Path) -> Iterator[dict[str, Any]]:
    for segment in feed.glob("dispatches*.jsonl"):
        yield from map(json.loads, segment.read_text().splitlines())


def truth(subject: Subject, cache: str) -> None:
    """Prints the feed's time over the run's, and the top kernels' shares beside the profile's."""
    feed, trace = subject.scratch / f"{cache}-feed", subject.scratch / "trace.json"
    run_ms = subject.run_ms(cache, "--telemetry", feed)
    fed, counts, profiled = Counter[str](), Counter[str](), Counter[str]()
    for record in dispatches(feed):
        details, kernel = record["pleach"], record["chosen"]["kernel_source"]
        fed[f"{details['ops']}: {kernel}"] += record["count"] * details["measured_ns"]
        counts[details["pattern"]] += record["count"]
    subject.run_ms(cache, "--trace", trace)
    for event in json.loads(trace.read_text())["traceEvents"]:
        if event["ph"] == "X":
            profiled[f"{event['name']}: {event['args']['kernel']}"] += round(event["dur"] * 1e3)
    shares = [
        f"{ns / fed.total():.2f}/{profiled[kernel] / profiled.total():.2f}"
        for kernel, ns in fed.most_common(TOP_ROWS)
    ]
    ratio = fed.total() / min(counts.values()) / 1e6 / run_ms
    name = subject.model.parent.name
    print(f"{name:16} {cache:9} feed/run {ratio:.2f}  feed/profile {' '.join(shares)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["gains", "feed"])
    parser.add_argument("device", choices=["cpu", "wgpu"])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--pleach", required=True, help="path of the pleach binary")
    parser.add_argument("--budget", default="1000", help="seconds for each search")
    parser.add_argument("--rounds", type=int, default=3, help="the times that each plan is timed")
    args = parser.parse_args()

    ratios = []
    for model in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            subject = Subject(args.pleach, args.device, model, Path(scratch))
            if args.what == "gains":
                ratios.append(gains(subject, args))
                continue
            truth(subject, "untuned")
            subject.call("explain", "tuned", "--tune", "blocking")
            truth(subject, "tuned")
    for rival, own in zip(["untuned", "raced"], zip(*ratios, strict=True), strict=False):
        mean, worst = summary(own)
        print(f"over {rival}: geomean {mean}, worst {worst:.2f}")


if __name__ == "__main__":
    main()
