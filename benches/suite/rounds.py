"""A peer's turn in a benchmark, and medians and ranges over the rounds."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

BURSTS, BURST_SECONDS = 9, 0.03


def time_turn(issue: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    """The milliseconds of a run: the median over bursts that each end in one wait."""

    def burst(runs: int) -> float:
        start = time.perf_counter()
        for _ in range(runs):
            last = issue()
        wait(last)
        return (time.perf_counter() - start) / runs

    burst(3)
    runs = max(1, min(200, round(BURST_SECONDS / burst(3))))
    return statistics.median(burst(runs) for _ in range(BURSTS)) * 1e3


@dataclass
class Workload:
    """For each round, the milliseconds of the engines whose results were right."""

    group: str
    rounds: list[dict[str, float]]

    def median_ms(self, engine: str) -> float | None:
        times = [own[engine] for own in self.rounds if engine in own]
        return statistics.median(times) if times else None

    def ratios(self) -> list[float]:
        """The best peer's time over Pleach's: 0 where Pleach had no result, and none without peers."""
        rivals = [[ms for name, ms in own.items() if name != "pleach"] for own in self.rounds]
        if not all(rivals):
            return []
        return [
            min(times) / own["pleach"] if "pleach" in own else 0.0
            for times, own in zip(rivals, self.rounds, strict=True)
        ]


def spread(figures: Sequence[float], style: str = ".2f") -> str:
    extremes = f" ({min(figures):{style}} to {max(figures):{style}})" * (len(figures) > 1)
    return f"{statistics.median(figures):{style}}{extremes}"


def summary(ratios: Sequence[Sequence[float]]) -> tuple[str, float]:
    """Of each workload's ratios: the spread of the rounds' geometric means, and the worst median."""
    means = [geometric_mean(one_round) for one_round in zip(*ratios, strict=True)]
    return spread(means), min(map(statistics.median, ratios))


def summarise_groups(workloads: dict[str, Workload]) -> dict[str, tuple[str, float]]:
    groups: dict[str, list[list[float]]] = {}
    for workload in workloads.values():
        if ratios := workload.ratios():
            groups.setdefault(workload.group, []).append(ratios)
    return {group: summary(members) for group, members in groups.items()}


def geometric_mean(ratios: Sequence[float]) -> float:
    return statistics.geometric_mean(ratios) if min(ratios) > 0 else 0.0
