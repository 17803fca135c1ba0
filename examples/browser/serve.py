#!/usr/bin/env python3
"""Builds the page that embeds sentences, and serves it to this machine alone.

Needs npm, and Rust's target for browsers: `rustup target add wasm32-unknown-unknown`.
"""

import argparse
import mimetypes
import os
import shutil
import subprocess
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

HERE = Path(__file__).resolve().parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", HERE.parents[1] / "target")).resolve()
SITE = TARGET / "site"
TRIPLE = "wasm32-unknown-unknown"


def run(*command: str | Path) -> None:
    subprocess.run(command, cwd=HERE, check=True)


def build_module(package: str, library: str) -> None:
    """Puts a package's WebAssembly in the site, with the JavaScript that loads it."""
    run("cargo", "build", "--locked", "--profile", "web", "--target", TRIPLE, "-p", package)
    module = TARGET / TRIPLE / "web" / f"{library}.wasm"
    run("cargo", "run", "--locked", "--features", "bindgen", "--bin", "bindgen", module, SITE)


def install(package: str) -> Path:
    """Gives the folder of a package from npm, which is named with its version."""
    run("npm", "install", "--silent", "--ignore-scripts", "--prefix", TARGET / "npm", package)
    return TARGET / "npm" / "node_modules" / package.rpartition("@")[0]


def build() -> None:
    build_module("pleach-embed-page", "encoder")
    tokenizers = install("@huggingface/tokenizers@0.2.0") / "dist" / "tokenizers.min.mjs"
    for file in [HERE / "index.html", HERE / "page.js", tokenizers]:
        shutil.copy(file, SITE)


class Handler(SimpleHTTPRequestHandler):
    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """Only errors are of interest."""


def server(port: int) -> ThreadingHTTPServer:
    # On Windows, Python would take these from the registry, where they are often wrong.
    for suffix in [".js", ".mjs"]:
        mimetypes.add_type("text/javascript", suffix)
    return ThreadingHTTPServer(("127.0.0.1", port), partial(Handler, directory=SITE))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000, help="0 takes any that is free")
    port = parser.parse_args().port
    build()
    with server(port) as site:
        print(f"http://127.0.0.1:{site.server_port}/", flush=True)
        try:
            site.serve_forever()
        except KeyboardInterrupt:
            pass


if __name__ == "__main__":
    main()
