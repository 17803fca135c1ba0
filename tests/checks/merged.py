#!/usr/bin/env python3
"""A merged decoder, stepped by one `pleach run` after another, against ONNX Runtime."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx.parser
import onnxruntime
from onnx import numpy_helper

# One head of attention, and one on an encoder. `{x}` keeps the names in the two branches apart.
ATTEND = """
    turned{x} = Transpose<perm = [0, 2, 1]>(keys{x}) scores{x} = MatMul(words, turned{x})
    hidden{x} = Where(is_word, scores{x}, never) weights{x} = Softmax(hidden{x})
    own{x} = MatMul(weights{x}, keys{x})
    across{x} = Transpose<perm = [0, 2, 1]>({source}) likeness{x} = MatMul(own{x}, across{x})
    shares{x} = Softmax(likeness{x}) out{x} = MatMul(shares{x}, {source})"""
KEPT = '"past_key_values.0.encoder.key"'
DECODER = f"""<ir_version: 9, opset_import: ["" : 17]>
decoder (int64[batch, length] input_ids, int64[batch, total] attention_mask,
         float[batch, past, 8] "past_key_values.0.key", bool[1] use_cache_branch,
         float[batch, source, 8] encoder_hidden_states, float[batch, source_out, 8] {KEPT})
    => (float[batch, length, 8] logits, float[batch, total, 8] "present.0.key",
        float[batch, source_out, 8] "present.0.encoder.key") {{
    words = Gather(table, input_ids) never = Constant<value_float = -1e9>()
    one = Constant<value_ints = [1]>() row = Unsqueeze(attention_mask, one)
    is_word = Cast<to = 9>(row)
    logits, "present.0.key", "present.0.encoder.key" = If(use_cache_branch)<
        then_branch = later () => (out1, keys1, none) {{
            none = Constant<value = float[0, 1, 8] {{}}>()
            keys1 = Concat<axis = 1>("past_key_values.0.key", words)
            {ATTEND.format(x=1, source=KEPT)} }},
        else_branch = first () => (out0, keys0, encoded) {{
            keys0 = Identity(words) encoded = Tanh(encoder_hidden_states)
            {ATTEND.format(x=0, source="encoded")} }}>
}}"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pleach", required=True, help="path of the pleach binary")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--model", type=Path, help="another decoder with these inputs")
    args = parser.parse_args()
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), onnx.parser.parse_model(DECODER)
        table = numpy_helper.from_array(random.standard_normal((50, 8), np.float32), "table")
        model.graph.initializer.append(table)
        onnx.save(model, folder / "decoder.onnx")
        path = args.model or folder / "decoder.onnx"
        peer = onnxruntime.InferenceSession(path)
        caches = [own for own in peer.get_inputs() if own.name.startswith("past")]
        sizes = {"batch": 2, "past": 0, "source_out": 0}
        past = [np.zeros([sizes.get(size, size) for size in own.shape], "f4") for own in caches]
        worst, total = 0.0, 0
        for step, length in enumerate([5, 1, 1, 3, 1]):
            total += length
            feed = {
                "input_ids": random.integers(0, 50, (2, length)),
                "attention_mask": np.ones((2, total), np.int64),
                "use_cache_branch": np.array([step > 0]),
            }
            if not args.model:
                feed["encoder_hidden_states"] = random.standard_normal((2, 6, 8), np.float32)
            command = [args.pleach, "run", path, "--device", args.device, "--tune", "off"]
            command += ["--state", "past_key_values.=present.", "--tie", "total=past+length"]
            command += ["--capacity", "16", "--output-dir", folder] + ["--resume", folder] * (
                step > 0
            )
            for key, array in feed.items():
                np.save(folder / f"{key}.npy", array)
                command += ["--input", f"{key}={folder / key}.npy"]
            subprocess.run(command, check=True)
            want, *present = peer.run(
                None, feed | {own.name: a for own, a in zip(caches, past, strict=True)}
            )
            past = [new if new.size else old for new, old in zip(present, past, strict=True)]
            worst = max(worst, abs(np.load(folder / "logits.npy") - want).max())
    print(f"the logits are off by {worst:.1e} at most")
    sys.exit(not worst < 1e-4)


if __name__ == "__main__":
    main()
