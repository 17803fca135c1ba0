#!/usr/bin/env python3
"""The examples `generate` and `embed`, against transformers and ONNX Runtime.

Needs the packages in benches/suite/requirements.txt, and
`cargo build --release --features hub --examples`.
"""

import argparse
import itertools
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from huggingface_hub import snapshot_download

TOKENS = 48
PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "Name three rivers in Europe.",
]
SENTENCES = ["A cat sleeps on the sofa.", "A kitten naps.", "The bank raised its rates again."]


def generations(command: list[str]) -> Iterator[bool]:
    files = ["*.json", "model.safetensors"]
    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for prompt in PROMPTS:
        chat = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}],
            add_generation_prompt=True,
            return_tensors="pt",
            return_dict=True,
        )
        text = model.generate(**chat, max_new_tokens=TOKENS, do_sample=False)
        want = text[0, chat["input_ids"].shape[1] :].tolist()
        options = ["--model", folder, "--ids", "--tokens", str(TOKENS), prompt]
        got = [int(token) for token in subprocess.check_output([*command, *options]).split()]
        print(f"{prompt} {len(got)} tokens, {'the same' if got == want else f'not {want}'}")
        yield got == want


def similarities(command: list[str]) -> Iterator[bool]:
    files = ["*.json", "onnx/model.onnx"]
    folder = snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=files)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batch = dict(tokenizer(SENTENCES, padding=True, return_tensors="np"))
    hidden = onnxruntime.InferenceSession(f"{folder}/onnx/model.onnx").run(None, batch)[0]
    pooled = (hidden * batch["attention_mask"][..., None]).sum(1)
    directions = pooled / np.linalg.norm(pooled, axis=1, keepdims=True)
    lines = subprocess.check_output([*command, "--model", folder, *SENTENCES]).splitlines()
    for (a, b), line in zip(itertools.combinations(directions, 2), lines, strict=True):
        got = float(line.split()[0])
        print(f"similarity {got:.6f}, expected {a @ b:.6f}")
        yield abs(got - a @ b) <= 1e-5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=Path, default=Path("target/release/examples"))
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    generate, embed = (
        [str(args.examples / name), "--device", args.device] for name in ("generate", "embed")
    )
    passes = [*generations(generate), *similarities(embed)]
    print(f"{sum(passes)} passed, {len(passes) - sum(passes)} failed")
    sys.exit(not all(passes))


if __name__ == "__main__":
    main()
