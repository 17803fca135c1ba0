#!/usr/bin/env python3
"""Pleach and llama.cpp on the same GGUF files, on the CPU or on a GPU.

    llama.py speed --pleach PATH --tools llama.cpp/build/bin [--device wgpu]
    llama.py perplexity --pleach PATH --tools llama.cpp/build/bin --gguf SmolLM2-135M-f16.gguf

PATH is the program that `cargo bench --features hub --bench llama --no-run` builds. `speed` writes
models with the shapes of Llama 3.2 1B and seeded weights. `perplexity` quantises SmolLM2, as
llama.cpp's convert_hf_to_gguf.py wrote it, and scores the start of this project's documents. For
`--device wgpu`, llama.cpp must have been built for Vulkan.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Format

from rounds import spread

CORES = len(os.sched_getaffinity(0))
WIDTH, INNER, LAYERS, HEADS, GROUPS, WORDS = 2048, 8192, 16, 32, 8, 128256
PROMPT, PROMPTS = 512, 12

# The format of the layers, and the one that llama-quantize gives the embedding with it.
EMBEDDINGS = {Format.Q4_0: Format.Q6_K, Format.Q8_0: Format.Q8_0, Format.F16: Format.F16}
FORMATS = {"cpu": [Format.Q4_0, Format.Q8_0], "wgpu": [Format.F16, Format.Q4_0]}
# Where a block has its scale, and a scale that makes weights of a usual size.
SCALES = {Format.Q4_0: (0, 4e-3), Format.Q8_0: (0, 3e-4), Format.Q6_K: (208, 2e-5)}


def write_model(path: Path, layers: Format) -> None:
    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_context_length(8192)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(INNER)
    writer.add_block_count(LAYERS)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(GROUPS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(500000.0)
    writer.add_vocab_size(WORDS)
    writer.add_tokenizer_model("none")
    writer.add_eos_token_id(0)

    def matrix(name: str, rows: int, columns: int, kind: Format = layers) -> None:
        if kind == Format.F16:
            # Either sign, and sizes from 1/64 to 1/32.
            bits = random.integers(0, 1 << 16, (rows, columns), np.uint16) & 0x83FF | 0x2400
            return writer.add_tensor(f"{name}.weight", bits.view(np.float16))
        (elements, size), (at, scale) = gguf.GGML_QUANT_SIZES[kind], SCALES[kind]
        blocks = random.integers(0, 256, (rows, columns // elements, size), np.uint8)
        blocks[..., at : at + 2] = np.array([scale], np.float16).view(np.uint8)
        writer.add_tensor(f"{name}.weight", blocks.reshape(rows, -1), raw_dtype=kind)

    def norm(name: str) -> None:
        writer.add_tensor(f"{name}.weight", random.uniform(0.5, 1, WIDTH).astype(np.float32))

    matrix("token_embd", WORDS, WIDTH, EMBEDDINGS[layers])
    norm("output_norm")
    shared = WIDTH // HEADS * GROUPS
    for layer in range(LAYERS):
        norm(f"blk.{layer}.attn_norm")
        norm(f"blk.{layer}.ffn_norm")
        for name, rows in {"q": WIDTH, "k": shared, "v": shared, "output": WIDTH}.items():
            matrix(f"blk.{layer}.attn_{name}", rows, WIDTH)
        matrix(f"blk.{layer}.ffn_gate", INNER, WIDTH)
        matrix(f"blk.{layer}.ffn_up", INNER, WIDTH)
        matrix(f"blk.{layer}.ffn_down", WIDTH, INNER)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run(*command: Any) -> tuple[str, str, float]:
    """What the command prints, what it logs, and its peak resident memory in MB."""
    with tempfile.NamedTemporaryFile("r") as peak:
        timed = ["time", "--format=%M", f"--output={peak.name}", *map(str, command)]
        done = subprocess.run(timed, check=True, capture_output=True, text=True)
        return done.stdout, done.stderr, int(peak.read()) * 1024 / 1e6


def speed(args: argparse.Namespace, folder: Path) -> None:
    for layers in FORMATS[args.device]:
        write_model(model := folder / "model.gguf", layers)
        report, _, memory = run(args.pleach, args.device, model)
        own = json.loads(report)
        rows: dict[str, tuple[Any, ...]] = {"pleach": (own["prompt"], own["generation"], memory)}
        options = ["-t", CORES, "-r", 3, "-ngl", 0 if args.device == "cpu" else LAYERS + 1]
        report, _, memory = run(args.tools / "llama-bench", "-m", model, *options, "-o", "json")
        rates = (test["samples_ts"] for test in json.loads(report))
        rows["llama.cpp"] = (*rates, memory)
        for engine, (prompt, generation, memory) in rows.items():
            figures = f"prompt {spread(prompt, '.1f')}/s, generation {spread(generation, '.1f')}/s"
            print(f"{layers.name} {engine:10}{figures}, {memory:.0f} MB", flush=True)
        singly = spread(own["singly"], ".1f")
        print(f"{layers.name} pleach, read after each token: {singly}/s", flush=True)


def perplexity(args: argparse.Namespace, folder: Path) -> None:
    from tokenizers import Tokenizer

    documents = sorted((Path(__file__).parents[2] / "docs").glob("*.md"))
    text = "".join(document.read_text() for document in documents)
    tokens = Tokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").encode(text).ids
    (folder / "text").write_text(text)
    (folder / "tokens").write_text(json.dumps(tokens[: PROMPT * PROMPTS]))
    for kind in ("Q8_0", "Q4_0", "Q4_K_M"):
        run(args.tools / "llama-quantize", args.gguf, model := folder / "model.gguf", kind)
        own = json.loads(run(args.pleach, args.device, model, folder / "tokens")[0])["perplexity"]
        options = ["-f", folder / "text", "-c", PROMPT, "--chunks", PROMPTS, "--no-escape"]
        printed, logged, _ = run(args.tools / "llama-perplexity", "-m", model, *options)
        peer = float(re.findall(r"PPL = ([\d.]+)", printed + logged)[-1])
        print(f"{kind}: pleach {own:.3f}, llama.cpp {peer:.3f} ({own / peer - 1:+.2%})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("measure", choices=["speed", "perplexity"])
    parser.add_argument("--pleach", required=True, help="path of the bench `llama`")
    parser.add_argument("--tools", type=Path, required=True, help="llama.cpp's programs")
    parser.add_argument("--device", choices=FORMATS, default="cpu")
    parser.add_argument("--gguf", type=Path, help="SmolLM2, not yet quantised")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (speed if args.measure == "speed" else perplexity)(args, Path(folder))


if __name__ == "__main__":
    main()
