#!/usr/bin/env python3
"""Bad models get a quick error that names the cause, with little memory to spare."""

import argparse
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

ADDRESS_SPACE_BYTES = 2 << 30
SECONDS = 10

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
# The tag of a model's graph, then a length of 2^40.
CUT_OFF_MODEL = b"\x08\x09\x3a\x80\x80\x80\x80\x80\x20\x0a"

# A file's name, its contents, and what the error must say.
CASES: list[tuple[str, bytes, str]] = [
    ("empty.onnx", b"", "empty.onnx is empty"),
    ("empty.pleach", b"", "no outputs"),
    ("cut.onnx", CUT_OFF_MODEL, "cut.onnx is cut off"),
    ("cut.pleach", b"output y = neg(f32[2] {1,", "cut.pleach: line 1"),
    ("pointer.onnx", LFS_POINTER, "Git LFS pointer"),
    ("cycle.pleach", b"a = neg(b) b = neg(a) output a", "cycle"),
    ("undefined.pleach", b"output y = neg(q)", '"q" is undefined'),
    ("missing.pleach", b"input x: f32[2] output x", '"x" (f32[2]) is missing'),
    ("index.pleach", b"output y = gather(f32[2] {1, 2}, 5, axis=0)", "out of range"),
    ("short.pleach", b"output y = f32[1000000000] {1}", "do not fill"),
    ("deep.pleach", b"output y = " + b"neg(" * 100_000, "limit"),
    ("long.pleach", b"x" * (2 << 20), "limit"),
    ("overflow.pleach", b"output y = iota(length=4000000000 * 4000000000)", "too large"),
    ("vast.pleach", b"output y = broadcast(f32 {1}, shape=[400000, 400000])", "too large"),
    ("large.pleach", b"output y = broadcast(f32 {1}, shape=[40000, 40000])", "out of memory"),
    (
        "folded.pleach",
        b"output y = pad(f32[1] {1}, 0.0, axis=0, before=0, after=1500000000)",
        "out of memory",
    ),
]


def cap_memory() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE_BYTES, ADDRESS_SPACE_BYTES))


def fault(pleach: str, model: Path, cause: str) -> str | None:
    """What is wrong with the way in which `model` is refused, if anything."""
    command = [pleach, "run", str(model), "--device", "cpu", "--threads", "2"]
    command += ["--cache-dir", str(model.parent / "cache")]
    try:
        run = subprocess.run(
            command,
            check=False,
            capture_output=True,
            text=True,
            timeout=SECONDS,
            preexec_fn=cap_memory,
        )
    except subprocess.TimeoutExpired:
        return f"no answer in {SECONDS} s"
    if run.returncode == 1 and cause in run.stderr:
        return None
    return f"expected {cause!r} and status 1, not status {run.returncode}: {run.stderr[:300]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pleach", required=True, help="path of the pleach binary")
    pleach = parser.parse_args().pleach
    failed = 0
    with tempfile.TemporaryDirectory() as folder:
        for name, contents, cause in CASES:
            (model := Path(folder, name)).write_bytes(contents)
            if found := fault(pleach, model, cause):
                print(f"{name}: {found}")
                failed += 1
    print(f"{len(CASES) - failed} passed, {failed} failed")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
