#!/usr/bin/env python3
"""Pleach in Chromium, on the CPU and on WebGPU: the example's page, and `tests/browser`."""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from playwright.sync_api import Browser, Page, expect

from chromium import PATIENCE_MS, chromium, longest_stall, opened, serve

MAX_DIFFERENCE = 1e-4
SENTENCES = [
    "The cat sleeps on the sofa.",
    "Größe, 模型 & <img src=x>",
    "Rates rose again in March.",
]
PREAMBLE = "enable subgroups; diagnostic(off, subgroup_uniformity); "
FIRST_TOKENS = [101, 1996, 4937, 25126, 2006, 1996, 10682, 1012, 102]


def expected_vectors(ids: np.ndarray) -> np.ndarray:
    inputs = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}
    tokens = onnxruntime.InferenceSession(serve.SITE / "model/onnx/model.onnx").run(None, inputs)
    return np.mean(tokens[0], axis=1, where=ids[..., None] != 0)


def take_webgpu_away(page: Page) -> None:
    page.evaluate("delete Navigator.prototype.gpu")
    page.get_by_label("Run on").select_option("wgpu")
    page.get_by_role("button").click()
    expect(page.get_by_role("status")).to_contain_text("adapter", timeout=PATIENCE_MS)


def use_page(page: Page, device: str, shots: Path | None) -> None:
    page.evaluate("addEventListener('embedded', event => globalThis.embedded = event.detail)")
    page.get_by_label("One sentence").fill("\n".join(SENTENCES))
    page.get_by_label("Run on").select_option(device)
    page.get_by_role("button").click()
    expect(page.get_by_role("progressbar")).to_be_visible()
    if shots:
        page.screenshot(path=shots / f"{device}-working.png")
    expect(page.get_by_role("button")).to_be_enabled(timeout=PATIENCE_MS)
    expect(page.get_by_role("status")).to_contain_text("Done")
    expect(page.locator("tbody th").nth(1)).to_contain_text(SENTENCES[1])
    if shots:
        page.screenshot(path=shots / f"{device}-done.png")
    ids = np.array(page.evaluate("[...embedded.tokens].map(Number)")).reshape(len(SENTENCES), -1)
    assert list(ids[0, :9]) == FIRST_TOKENS, ids
    vectors = np.array(page.evaluate("embedded.vectors.map(vector => [...vector])"))
    difference = abs(vectors - expected_vectors(ids)).max()
    print(f"the page on {device}: off by {difference:.1e}, stalled {longest_stall(page):.0f} ms")
    assert difference <= MAX_DIFFERENCE


def call(browser: Browser, site: str, function: str, *arguments: Any) -> Any:
    script = """async ([name, args]) => {
      const tests = await import("./tests.js");
      await tests.default();
      longestStall = 0;
      return tests[name](...args);
    }"""
    with opened(browser, f"{site}/blank.html") as page:
        start, result = time.monotonic(), page.evaluate(script, [function, arguments])
        seconds, stall = time.monotonic() - start, longest_stall(page)
        print(f"{function}{arguments}: {seconds:.1f} s, stalled {stall:.0f} ms", flush=True)
        return result


def call_in_worker(browser: Browser, site: str, function: str, on_gpu: bool) -> None:
    source = f"""import start, {{ {function} }} from "{site}/tests.js";
      await start();
      postMessage(await {function}({int(on_gpu)}));"""
    script = """(source) => new Promise((onmessage, onerror) => {
      const file = URL.createObjectURL(new Blob([source], { type: "text/javascript" }));
      Object.assign(new Worker(file, { type: "module" }), { onmessage, onerror });
    })"""
    with opened(browser, f"{site}/blank.html") as page:
        page.evaluate(script, source)
    print(f"{function}({on_gpu},) in a worker")


def compile_shaders(page: Page, folder: Path) -> None:
    """Chromium's compiler, Tint, is stricter than naga. It lacks the features that are enabled by name."""
    script = """async (sources) => {
      const adapter = await navigator.gpu.requestAdapter();
      const device = await adapter.requestDevice({ requiredFeatures: ["subgroups"] });
      device.pushErrorScope("validation");
      const faults = [];
      for (const [name, code] of Object.entries(sources)) {
        const { messages } = await device.createShaderModule({ code }).getCompilationInfo();
        faults.push(...messages.map((own) => `${name}:${own.lineNum}: ${own.message}`).slice(0, 1));
      }
      return faults;
    }"""
    texts = {path.name: path.read_text() for path in folder.glob("*.wgsl")}
    sources = {name: PREAMBLE + text for name, text in texts.items() if "enable " not in text}
    faults = page.evaluate(script, sources)
    print(*faults, f"Tint takes {len(sources) - len(faults)} of {len(sources)} shaders", sep="\n")
    assert sources and not faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "wgpu"], action="append")
    parser.add_argument("--only", choices=["page", "tests", "graphs"], action="append")
    parser.add_argument("--graphs", type=int, help="how many random graphs on each device")
    parser.add_argument("--first", type=int, default=0, help="the number of the first")
    parser.add_argument("--screenshots", type=Path, help="a folder to save pictures in")
    parser.add_argument("--shaders", type=Path, help="also compile what PLEACH_GPU_SHADERS saved")
    args = parser.parse_args()
    parts = args.only or ["page", "tests", "graphs"]
    serve.build()
    serve.build_module("pleach-browser-tests", "tests")

    with chromium() as (browser, site):
        with opened(browser, f"{site}/blank.html") as page:
            names = page.evaluate("import('./tests.js').then(Object.keys)")
            if args.shaders:
                compile_shaders(page, args.shaders)
        tests = [name for name in names if name.startswith("test_")]
        assert tests, "the module exports no test"
        for device in args.device or ["cpu", "wgpu"]:
            on_gpu = device == "wgpu"
            print(call(browser, site, "describe", on_gpu))
            for name in tests if "tests" in parts else []:
                call(browser, site, name, on_gpu)
            if "tests" in parts:
                call_in_worker(browser, site, "test_runs_that_overlap_are_all_right", on_gpu)
            if "page" in parts:
                with opened(browser, f"{site}/?model=model") as page:
                    if not on_gpu:
                        take_webgpu_away(page)
                    use_page(page, "wgpu" if on_gpu else "auto", args.screenshots)
            if "graphs" in parts:
                count = args.graphs or (24 if on_gpu else 1000)
                ran = call(browser, site, "random_graphs", on_gpu, args.first, count)
                print(f"{ran} random graphs passed on {device}; {count - ran} needed f64")
                assert ran >= count // 2


if __name__ == "__main__":
    main()
