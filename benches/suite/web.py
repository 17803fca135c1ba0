#!/usr/bin/env python3
"""MiniLM in Chromium beside onnxruntime-web, on one CPU thread and on WebGPU, and their downloads.

All run in one page, in turns. A time is the median of the runs, from tokens to vectors on the host.
"""

import argparse
import gzip
import shutil
import statistics
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests" / "checks"))
from chromium import chromium, opened, serve

SIZES = [(1, 16), (1, 128), (8, 32)]

# Each build of the peer: its script, and the name of its WebAssembly and of the script for that.
PEERS = {
    "cpu": {"ort.wasm.min.mjs": "ort-wasm-simd-threaded"},
    "wgpu": {
        "ort.jspi.min.mjs": "ort-wasm-simd-threaded.jspi",
        "ort.min.mjs": "ort-wasm-simd-threaded.jsep",
    },
}

OPEN = """async ([device, peers]) => {
  const model = new Uint8Array(await (await fetch("model/onnx/model.onnx")).arrayBuffer());
  const pleach = await import("./encoder.js");
  await pleach.default();
  globalThis.encoder = await pleach.Encoder.open(model, device);
  globalThis.runners = { pleach: (ids, [batch]) => encoder.embed(ids, batch) };
  for (const peer of peers) {
    const ort = await import(`./ort/${peer}`);
    ort.env.wasm.numThreads = 1;
    const executionProviders = [device == "cpu" ? "wasm" : "webgpu"];
    const options = { executionProviders, logSeverityLevel: 3 };
    const session = await ort.InferenceSession.create(model, options);
    runners[peer] = (ids, shape) => session.run({
      input_ids: new ort.Tensor(ids, shape),
      attention_mask: new ort.Tensor(ids.map(() => 1n), shape),
      token_type_ids: new ort.Tensor(ids.map(() => 0n), shape),
    });
  }
}"""

RACE = """async ([shape, runs]) => {
  const ids = BigInt64Array.from({ length: shape[0] * shape[1] }, (_, at) => BigInt(1000 + 37 * at));
  const times = {};
  for (let run = -2; run < runs; run++) {
    if (run == -1) await encoder.tune();
    for (const [name, runner] of Object.entries(runners)) {
      const start = performance.now();
      await runner(ids, shape);
      if (run >= 0) (times[name] ??= []).push(performance.now() - start);
    }
  }
  return times;
}"""


def megabytes(*names: str) -> float:
    return sum(len(gzip.compress((serve.SITE / name).read_bytes())) for name in names) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(PEERS), action="append")
    parser.add_argument("--runs", type=int, default=7)
    args = parser.parse_args()
    serve.build()
    peer = serve.install("onnxruntime-web@1.31.1") / "dist"
    shutil.copytree(peer, serve.SITE / "ort", dirs_exist_ok=True)

    print(f"gzipped: Pleach {megabytes('encoder.js', 'encoder_bg.wasm'):.2f} MB")
    with chromium() as (browser, site):
        for device in args.device or PEERS:
            for script, module in PEERS[device].items():
                size = megabytes(f"ort/{script}", f"ort/{module}.mjs", f"ort/{module}.wasm")
                print(f"gzipped: {script} {size:.2f} MB")
            with opened(browser, f"{site}/blank.html") as page:
                page.evaluate(OPEN, [device, list(PEERS[device])])
                for batch, length in SIZES:
                    times = page.evaluate(RACE, [[batch, length], args.runs])
                    medians = {name: statistics.median(own) for name, own in times.items()}
                    cells = [
                        f"{name} {medians[name]:.1f} ms ({min(own):.1f} to {max(own):.1f})"
                        for name, own in times.items()
                    ]
                    own = medians.pop("pleach")
                    ratio = min(medians.values()) / own
                    print(f"{device} {batch} x {length}: {ratio:.2f}", *cells, sep="; ", flush=True)


if __name__ == "__main__":
    main()
