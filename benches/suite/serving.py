#!/usr/bin/env python3
"""Serve MiniLM requests of random length on the CPU, with Pleach and with ONNX Runtime.

Both get the same requests from the same number of threads. ONNX Runtime is tried with one thread
for each run and with one for each core, and its better figure counts. Then each of a few lengths is
timed with its bucket's plan and with a program compiled for that length alone.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

MAX_LENGTH = 256
MAX_BUCKET_COST = 1.15
CARGO_BENCH = ["cargo", "bench", "--quiet", "--bench", "request_mix", "--"]


def serve_with_ort(model: str, lengths: list[int], threads: int, inner: int) -> dict[str, float]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = inner
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])

    def encode(length: int) -> float:
        words = 1000 + 97 * np.arange(length, dtype=np.int64)[None]
        masks = {"attention_mask": np.ones_like(words), "token_type_ids": np.zeros_like(words)}
        return float(abs(session.run(None, {"input_ids": words, **masks})[0][0, -1]).sum())

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(encode, [MAX_LENGTH] * threads))
        start = time.perf_counter()
        checksum = sum(pool.map(encode, lengths))
        return {"per_second": len(lengths) / (time.perf_counter() - start), "checksum": checksum}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="default: Xenova/all-MiniLM-L6-v2 from huggingface.co")
    parser.add_argument("--binary", help="benches/request_mix.rs, built; default: `cargo bench`")
    parser.add_argument("--cache-dir", help="keeps Pleach's tuning for another time")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--exact", type=int, nargs="*", default=[5, 17, 40, 77, 129, 200])
    args = parser.parse_args()
    model = args.model or hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    lengths = np.random.default_rng(0).integers(1, MAX_LENGTH + 1, args.requests).tolist()

    with tempfile.TemporaryDirectory() as scratch:
        command = [*([args.binary] if args.binary else CARGO_BENCH), model]

        def pleach(*words: object) -> Any:
            arguments = [args.cache_dir or scratch, *map(str, words)]
            return json.loads(subprocess.check_output(command + arguments))

        ours = pleach("mix", args.threads, *lengths)
        races = pleach("exact", *args.exact) if args.exact else []
    inners = sorted({1, len(os.sched_getaffinity(0))})
    peers = [serve_with_ort(model, lengths, args.threads, inner) for inner in inners]

    print(f"Pleach: {ours['per_second']:.1f} requests/s; MiB by quarter {ours['megabytes']}")
    for inner, peer in zip(inners, peers, strict=True):
        print(f"ONNX Runtime, {inner} threads a run: {peer['per_second']:.1f} requests/s")
    misses = []
    if not abs(ours["checksum"] / peers[0]["checksum"] - 1) < 1e-5:
        misses.append(f"the results differ: {ours['checksum']} and {peers[0]['checksum']}")
    if ours["per_second"] < max(peer["per_second"] for peer in peers):
        misses.append("ONNX Runtime serves more")
    for race in races:
        length, bucket, exact = race["length"], race["bucket_ms"], race["exact_ms"]
        print(f"length {length}: {bucket:.2f} ms, {bucket / exact:.2f} times the exact program's")
        if bucket > MAX_BUCKET_COST * exact:
            misses.append(f"the bucket's plan is slow at length {length}")
    sys.exit("\n".join(misses) or None)


if __name__ == "__main__":
    main()
