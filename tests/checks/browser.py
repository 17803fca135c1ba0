#!/usr/bin/env python3
"""Pleach in Chromium, on the CPU and on WebGPU: the example's page, and `tests/browser`."""

import argparse
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import snapshot_download
from playwright.sync_api import Browser, Page, expect, sync_playwright
from tokenizers import Tokenizer

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples" / "browser"))
import serve

MAX_DIFFERENCE = 1e-4
PATIENCE_MS = 600_000
MODEL_FILES = ["onnx/model.onnx", "tokenizer.json", "tokenizer_config.json"]
SENTENCES = ["The cat sleeps on the sofa.", "Größe, 模型 & <img src=x>", "Rates rose again in March."]

# A timer that should go off all the time shows for how long the page's thread was not its own.
STALL_METER = """
let last = performance.now();
globalThis.longestStall = 0;
setInterval(() => {
  longestStall = Math.max(longestStall, performance.now() - last);
  last = performance.now();
});
"""


@contextmanager
def chromium() -> Iterator[tuple[Browser, str]]:
    """The browser, and the address of the site, whose folder `model` holds MiniLM."""
    model = snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=MODEL_FILES)
    shutil.copytree(model, serve.SITE / "model", dirs_exist_ok=True)
    (serve.SITE / "blank.html").write_text('<link rel="icon" href="data:,">')
    program = shutil.which("chromium") or sys.exit("chromium is not on PATH")
    with serve.server(0) as site, sync_playwright() as playwright:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        browser = playwright.chromium.launch(
            executable_path=program, args=["--enable-unsafe-webgpu"]
        )
        yield browser, f"http://127.0.0.1:{site.server_port}"
        site.shutdown()


@contextmanager
def opened(browser: Browser, address: str) -> Iterator[Page]:
    """A page in which any warning is a failure. After a panic, nothing would ever answer."""
    faults: list[str] = []

    def abandon(fault: str) -> None:
        faults.append(fault)
        page.close()

    page = browser.new_page(viewport={"width": 900, "height": 640})
    page.set_default_timeout(PATIENCE_MS)
    page.add_init_script(STALL_METER)
    page.on("pageerror", lambda error: abandon(error.stack or error.message))
    page.on("console", lambda own: faults.append(own.text) if own.type != "log" else None)
    page.goto(address)
    try:
        yield page
    finally:
        page.close()
        if faults:
            sys.exit("\n".join(faults)[:8000])


def longest_stall(page: Page) -> float:
    return float(page.evaluate("new Promise(done => setTimeout(() => done(longestStall), 20))"))


def expected_vectors() -> np.ndarray:
    tokenizer = Tokenizer.from_file(str(serve.SITE / "model" / "tokenizer.json"))
    tokenizer.enable_padding()
    ids = np.array([row.ids for row in tokenizer.encode_batch(SENTENCES)], np.int64)
    inputs = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}
    tokens = onnxruntime.InferenceSession(serve.SITE / "model" / MODEL_FILES[0]).run(None, inputs)
    return np.mean(tokens[0], axis=1, where=ids[..., None] != 0)


def use_page(page: Page, device: str, shots: Path | None) -> None:
    page.evaluate("addEventListener('embedded', event => globalThis.vectors = event.detail)")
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
    vectors = np.array(page.evaluate("vectors.map(vector => [...vector])"))
    difference = abs(vectors - expected_vectors()).max()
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "wgpu"], action="append")
    parser.add_argument("--only", choices=["page", "tests", "graphs"], action="append")
    parser.add_argument("--graphs", type=int, default=40, help="how many random graphs")
    parser.add_argument("--first", type=int, default=0, help="the number of the first")
    parser.add_argument("--screenshots", type=Path, help="a folder to save pictures in")
    args = parser.parse_args()
    parts = args.only or ["page", "tests", "graphs"]
    serve.build()
    serve.build_module("pleach-browser-tests", "tests")

    with chromium() as (browser, site):
        with opened(browser, f"{site}/blank.html") as page:
            names = page.evaluate("import('./tests.js').then(Object.keys)")
        tests = [name for name in names if name.startswith("test_")]
        assert tests, "the module exports no test"
        for device in args.device or ["cpu", "wgpu"]:
            on_gpu = device == "wgpu"
            for name in tests if "tests" in parts else []:
                call(browser, site, name, on_gpu)
            if "page" in parts:
                with opened(browser, f"{site}/?model=model") as page:
                    use_page(page, device, args.screenshots)
            if "graphs" in parts:
                ran = call(browser, site, "random_graphs", on_gpu, args.first, args.graphs)
                print(f"{ran} random graphs passed on {device}; {args.graphs - ran} needed f64")
                assert ran >= args.graphs // 2


if __name__ == "__main__":
    main()
