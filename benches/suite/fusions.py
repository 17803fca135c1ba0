#!/usr/bin/env python3
"""Pins each workload's launches and working memory, so that a lost fusion fails without a clock.

Nothing is run or tuned: the plans are the cost model's, on the CPU, at the benchmark's sizes.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import variations  # noqa: F401 (it adds to the suite)
from workloads import SUITE

# Launches, and KiB of buffers for outputs and intermediates.
PINNED: dict[str, tuple[int, int]] = {
    "bias_gelu": (1, 12288),
    "residual_layernorm": (1, 12288),
    "masked_softmax": (1, 12288),
    "swiglu_rmsnorm": (1, 12288),
    "rope": (1, 8192),
    "adam_step": (1, 24576),
    "black_scholes": (1, 16384),
    "monte_carlo": (2, 0),
    "particle_deposit": (6, 516),
    "top_p": (6, 6282),
    "kernel_density": (1, 8),
    "heat_stencil": (1, 16320),
    "column_zscore": (1, 12288),
    "mlp_block": (2, 3840),
    "attention": (1, 1536),
    "decode_mlp": (4, 60),
    "lstm_steps": (32, 2),
    "group_norm_silu": (1, 10416),
    "short_softmax": (1, 8203),
    "long_softmax": (1, 11328),
    "transposed_sum": (1, 12194),
    "laplace_3d": (1, 8911),
    "cosine_similarity": (1, 16),
    "logistic_loss": (1, 1),
    "pairwise_distance": (1, 4111),
    "unit_vectors": (1, 10546),
    "complex_product": (1, 7812),
    "gated_mlp": (3, 2480),
    "batched_product": (1, 2132),
    "weight_gradient": (1, 404),
    "cross_attention": (1, 1966),
    "three_rows": (1, 105),
    "vector_matrix": (1, 16),
    "query_scores": (1, 176),
    "turned_points": (1, 5859),
    "small_products": (1, 4516),
    "conjugate_gradient": (2, 4096),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pleach", required=True, help="path of the pleach binary")
    binary = parser.parse_args().pleach
    names = [name for name, work in SUITE.items() if "cpu" in work.shapes]
    failed = 0
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.onnx")
        for name in names:
            SUITE[name].save_onnx("cpu", model)
            options = ["--json", "--device", "cpu", "--tune", "off", "--cache-dir", folder]
            report = json.loads(subprocess.check_output([binary, "explain", model, *options]))
            found = report["plan"]["launches"], report["plan"]["peak_bytes"] >> 10
            arms = [arm for region in report["regions"] for arm in region["arms"]]
            chosen = [one for arm in arms for one in arm["standings"] if one["chosen"]]
            is_generic = any(kernel["generic"] for one in chosen for kernel in one["kernels"])
            if found != PINNED.get(name) or is_generic:
                print(f"{name}: {found}, not {PINNED.get(name)}" + ", and generic" * is_generic)
                failed += 1
    print(f"{len(names) - failed} passed, {failed} failed")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
