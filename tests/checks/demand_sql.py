"""Checks that the SQL in docs/telemetry.md ranks a feed as `pleach demand` does."""

import argparse
import itertools
import json
import math
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]

DOC = Path(__file__).resolve().parents[2] / "docs" / "telemetry.md"
HARDWARE: list[Row | None] = [
    {"hardware_sku": "AMD EPYC", "driver_version": "n/a"},
    {"hardware_sku": "NVIDIA H100", "driver_version": "580.65"},
    {"hardware_sku": "NVIDIA H100", "driver_version": "575.51"},
    {"hardware_sku": "NVIDIA H100", "driver_version": "575.51", "compute_capability": [9, 0]},
    {"hardware_sku": "Apple M3", "driver_version": ""},
    {"hardware_sku": "Unknown", "driver_version": "1"},
    None,
]
REASONS: list[Row] = [
    {"reason": "unfused"},
    {"reason": "above_floor"},
    {"reason": "gate_refused", "explanation": "größe: inner size is not a multiple of 8"},
    {"reason": "gate_refused", "explanation": "größe: needs f16"},
]


def misses(rng: random.Random, engine: str | None) -> Iterator[Row]:
    """One engine's records, or another writer's. Few distinct values, so that rows pool and tie."""
    for sequence in range(400):
        key = rng.choice(["map:a", "map:B", "row:c", "行:d"])
        fallback = {
            "backend": rng.choice(["Cpu", "Vulkan"]),
            "op": "RuntimeFused",
            "dtypes": ["F32", "F32"],
            "kernel_source": "primitives",
            "kernel_revision_hash": 1,
        }
        record: Row = {"schema": 1, "wanted": key, "fallback": fallback}
        record["count"] = rng.choice([1, 2, 3_000_000_000])
        if hardware := rng.choice(HARDWARE):
            record |= {"schema": 2, "hw": hardware}
        if engine:
            details = {"version": 1, "engine": engine, "sequence": sequence, "time_ms": sequence}
            details |= rng.choice(REASONS) | {"pattern": f"pattern of\n{key}"}
            if rng.random() < 0.7:
                details["measured_ns"] = rng.choice([500, 2_000, 90_000])
            if rng.random() < 0.9:
                details["floor_ns"] = 1_000
            record["pleach"] = details
        yield record


def write_feed(folder: Path) -> None:
    """A fleet's feed, with copies, other writers, Windows line ends and lines to be skipped."""
    rng = random.Random(0)

    def lines(engine: str | None) -> list[str]:
        return [json.dumps(record, ensure_ascii=False) for record in misses(rng, engine)]

    first, second, third, plain, later = map(lines, ["a1", "b2", "c3", None, "d4"])
    files = {
        "a1": "\n".join(first) + "\n",
        "a1-copy": "\n".join(first[:150]) + "\n" + first[150][:40],
        "b2": "\ufeff" + "\r\n\r\n".join(second) + "\r\n",
        "c3": "\n".join(third),
        "plain": "\n".join(plain + plain[:20]) + "\n",
        "later": re.sub(r'"schema": \d', '"schema": 3', later[0])
        + "\n"
        + later[1].replace('"version": 1', '"version": 2'),
    }
    for name, text in files.items():
        (folder / f"misses-{name}.jsonl").write_bytes(text.encode())


def documented_sql(name: str, feed: Path) -> str:
    [block] = re.findall(rf"```sql {name}\n(.*?)```", DOC.read_text("utf-8"), re.DOTALL)
    return str(block).replace("'feed/", f"'{feed.resolve().as_posix()}/")


def rank_with_duckdb(feed: Path) -> list[Row]:
    import duckdb

    with duckdb.connect() as database:
        database.execute(documented_sql("duckdb", feed))
        result = database.sql(documented_sql("ranking", feed))
        return [dict(zip(result.columns, row, strict=True)) for row in result.fetchall()]


def rank_with_spark(feed: Path) -> list[Row]:
    from pyspark.sql import SparkSession  # type: ignore[import-not-found, unused-ignore]

    settings: dict[str, Any] = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.shuffle.partitions": "2",
    }
    with SparkSession.builder.master("local[1]").config(map=settings).getOrCreate() as spark:
        spark.sql(documented_sql("spark", feed))
        return [row.asDict() for row in spark.sql(documented_sql("ranking", feed)).collect()]


def rank_with_pleach(binary: str, feed: Path) -> list[Row]:
    """The command's rows, with their nested fields also under the SQL's column names."""
    done = subprocess.run([binary, "demand", feed, "--json"], capture_output=True, check=False)
    if done.returncode != 0:
        sys.exit(f"pleach demand failed: {done.stderr.decode()}")
    return [row | row["fallback"] | (row["hardware"] or {}) for row in json.loads(done.stdout)]


def difference(expected: list[Row], actual: list[Row]) -> str | None:
    """The first place where the SQL's ranking departs from the command's."""
    for rank, (ours, theirs) in enumerate(itertools.zip_longest(expected, actual), 1):
        if ours is None or theirs is None:
            return f"{len(actual)} rows, but pleach demand has {len(expected)}"
        for column, value in theirs.items():
            wanted = ours.get(column)
            if isinstance(value, float) and isinstance(wanted, float):
                same = math.isclose(value, wanted, rel_tol=1e-12)
            else:
                same = value == wanted
            if not same:
                return f"row {rank}: {column} is {value!r}, but pleach demand has {wanted!r}"
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pleach", required=True, metavar="PATH", help="the pleach binary")
    parser.add_argument("--spark", action="store_true", help="also on Spark (pyspark and Java)")
    parser.add_argument("--feed", type=Path, help="a feed to rank, in place of a generated one")
    arguments = parser.parse_args()
    engines: dict[str, Callable[[Path], list[Row]]] = {"DuckDB": rank_with_duckdb}
    if arguments.spark:
        engines["Spark"] = rank_with_spark

    with tempfile.TemporaryDirectory() as scratch:
        feed = arguments.feed or Path(scratch)
        if not arguments.feed:
            write_feed(feed)
        expected = rank_with_pleach(arguments.pleach, feed)
        if not expected:
            sys.exit("the feed has no misses to compare")
        faults = {name: difference(expected, rank(feed)) for name, rank in engines.items()}
    for name, fault in faults.items():
        print(f"{name}: {fault or f'the same {len(expected)} rows in the same order'}")
    return int(any(faults.values()))


if __name__ == "__main__":
    sys.exit(main())
