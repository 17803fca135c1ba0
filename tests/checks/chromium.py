"""Chromium with WebGPU, on the site of `examples/browser`."""

import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import snapshot_download
from playwright.sync_api import Browser, Page, sync_playwright

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples" / "browser"))
import serve

__all__ = ["PATIENCE_MS", "chromium", "longest_stall", "opened", "serve"]

PATIENCE_MS = 600_000
MODEL_FILES = ["onnx/model.onnx", "tokenizer.json", "tokenizer_config.json"]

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
