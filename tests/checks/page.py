#!/usr/bin/env python3
"""Opens the page of `pleach explain --html` in Chromium, for a graph of 3,000 nodes, and uses it."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import Page, expect, sync_playwright

LAYERS = 500
HOSTILE_NAME = "</script><img src=x onerror=alert(1)>"


def model() -> str:
    """Six nodes and two regions a layer."""
    lines = ["pleach 1", f'input x: f32["{HOSTILE_NAME}", 8]', "input w: f32[8, 8]"]
    value = "x"
    for n in range(0, 6 * LAYERS, 6):
        lines += [
            f"%{n} = matmul({value}, w)",
            f"%{n + 1} = add(%{n}, {value})",
            f"%{n + 2} = tanh(%{n + 1})",
            f"%{n + 3} = reduce(%{n + 2}, op=sum, axes=[1])",
            f"%{n + 4} = mul(%{n + 3}, 0.125)",
            f"%{n + 5} = sub(%{n + 2}, %{n + 4})",
        ]
        value = f"%{n + 5}"
    return "\n".join([*lines, f"output y = {value}", ""])


def use(page: Page, shots: Path | None) -> None:
    def photograph(name: str) -> None:
        if shots:
            page.screenshot(path=shots / f"{name}.png")

    expect(page.locator(".region")).to_have_count(2 * LAYERS)
    expect(page.locator("#summary")).to_contain_text(HOSTILE_NAME)
    expect(page.locator("img")).to_have_count(0)
    page.locator(".region").nth(801).click()
    expect(page.locator("#detail h2")).to_contain_text("Region 801: sum")
    expect(page.locator("#detail tr.chosen").first).to_contain_text("cpu")
    page.get_by_text("Generated code").first.click()
    expect(page.locator("#detail details[open] pre")).not_to_be_empty()
    photograph("graph")

    page.get_by_text("Where the time goes").click()
    expect(page.locator("#time")).to_contain_text("%")
    photograph("time")
    page.locator("#filter").fill("tanh")
    expect(page.locator("#time tr[data-position]:visible", has_text="sum")).to_have_count(0)
    expect(page.locator("#time tr[data-position]:visible").first).to_contain_text("tanh")
    page.get_by_text("Refused fusions").click()
    expect(page.locator("#refusals li:visible").first).to_contain_text("is not fused with")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pleach", required=True, help="path of the pleach binary")
    parser.add_argument("--screenshots", type=Path, help="a folder to save pictures in")
    args = parser.parse_args()
    browser_path = shutil.which("chromium") or sys.exit("chromium is not on PATH")

    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        graph, html = Path(name, "deep.pleach"), Path(name, "deep.html")
        graph.write_text(model())
        command = [args.pleach, "explain", os.fspath(graph), "--device", "cpu"]
        subprocess.run([*command, "--cache-dir", name, "--html", os.fspath(html)], check=True)
        page = playwright.chromium.launch(executable_path=browser_path).new_page()
        faults: list[str] = []
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on(
            "request", lambda sent: None if sent.url == html.as_uri() else faults.append(sent.url)
        )
        start = time.perf_counter()
        page.goto(html.as_uri())
        seconds = time.perf_counter() - start
        use(page, args.screenshots)
        if faults:
            sys.exit("\n".join(faults))
        print(f"the page works: {html.stat().st_size / 1e6:.1f} MB, loaded in {seconds:.1f} s")


if __name__ == "__main__":
    main()
