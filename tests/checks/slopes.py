#!/usr/bin/env python3
"""The gradients of imported operators, against finite differences of ONNX's own reference in float64.

Each of ONNX's operator tests becomes a model whose float inputs are
weights, and whose loss is a random sum of its outputs. The example `train_onnx` takes one step of it.
"""

import argparse
import copy
import re
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator
from safetensors.numpy import load_file, save_file

Arrays = dict[str, np.ndarray]
STEPS = (1e-5, 1e-7)
TOLERANCE = 1e-3
MOST_ELEMENTS = 5000  # the reference is slow
FEWEST_OPERATORS = 120
# Expansions repeat other cases, and optimisers are not imported. The rest have floats that are read as
# indices or at import.
LEFT_OUT = "expanded|adagrad|adam|momentum|onehot|resize_.*scales"


@dataclass
class Slope:
    """How fast the loss changes as `weight` moves in `direction`."""

    weight: str
    direction: np.ndarray
    size: float


class Problem:
    def __init__(self, model: onnx.ModelProto, inputs: Arrays, outputs: Arrays) -> None:
        self.model, self.random = model, np.random.default_rng(0)
        self.inputs = inputs
        self.seeds = {name: self.noise(y) for name, y in outputs.items() if y.dtype == np.float32}
        self.weights = [
            name for name, x in self.inputs.items() if x.dtype == np.float32 and x.ndim and x.size
        ]
        # Off their ties, where there is no slope.
        for name in self.weights:
            self.inputs[name] = self.inputs[name] * (1 + self.noise(self.inputs[name]) / 1000)

    def noise(self, like: np.ndarray) -> np.ndarray:
        return self.random.uniform(-1, 1, like.shape).astype(np.float32)

    def slopes(self) -> Iterator[Slope]:
        """For the weights along which the differences settle."""
        wide = {k: x.astype(float) if x.dtype == np.float32 else x for k, x in self.inputs.items()}

        def loss(moved: Arrays) -> float:
            outputs = ReferenceEvaluator(self.model).run(list(self.seeds), wide | moved)
            return sum(np.vdot(seed, y) for y, seed in zip(outputs, self.seeds.values()))

        for weight in self.weights:
            direction = self.noise(wide[weight]).astype(float)
            try:
                here = loss({})
                sizes = [
                    (loss({weight: wide[weight] + step * direction}) - here) / step
                    for step in (*STEPS, -STEPS[1])
                ]
            except Exception:  # noqa: BLE001, S112 (the reference lacks some operators)
                continue
            if np.ptp(sizes) < TOLERANCE * abs(sizes[1]) / 4:
                yield Slope(weight, direction, sizes[1])

    def with_loss(self) -> onnx.ModelProto:
        nodes, constants = copy.deepcopy(list(self.model.graph.node)), dict(self.inputs)
        for node in nodes:
            node.output[:] = [f"{name} output" if name == "loss" else name for name in node.output]
        for name, seed in self.seeds.items():
            constants[f"{name} seed"], output = seed, f"{name} output" if name == "loss" else name
            nodes.append(helper.make_node("Mul", [output, f"{name} seed"], [f"{name} terms"]))
            nodes.append(
                helper.make_node("ReduceSum", [f"{name} terms"], [f"{name} sum"], keepdims=0)
            )
        nodes.append(helper.make_node("Sum", [f"{name} sum" for name in self.seeds], ["loss"]))
        initializers = [numpy_helper.from_array(x, name) for name, x in constants.items()]
        initializers += self.model.graph.initializer
        loss = helper.make_tensor_value_info("loss", onnx.TensorProto.FLOAT, [])
        graph = helper.make_graph(nodes, "loss", [], [loss], initializers)
        opsets = {"": 17} | {own.domain: own.version for own in self.model.opset_import}
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid(*x) for x in opsets.items()]
        )

    def fault(self, slopes: list[Slope], trainer: str, device: str) -> str | None:
        with tempfile.TemporaryDirectory() as folder:
            model, batches, checkpoint = (f"{folder}/{name}" for name in ("model", "x", "saved"))
            onnx.save(self.with_loss(), model)
            save_file({}, batches)
            command = [trainer, model, batches, "1", "0.001", device, checkpoint]
            done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
            if done.returncode:
                return done.stderr.strip()[-300:]
            saved = load_file(checkpoint)
        for slope in slopes:
            # After one step, Adam's first moment is a tenth of the gradient.
            terms = 10 * saved[f"{slope.weight}.m"] * slope.direction
            if not abs(terms.sum() - slope.size) <= TOLERANCE * abs(terms).sum():
                return f"along {slope.weight} the gradient gives {terms.sum()}, not {slope.size}"
        return None


def by_name(ports: Sequence[onnx.ValueInfoProto], values: Sequence[object]) -> Arrays:
    """Those of `values` that are tensors of NumPy's own dtypes."""
    pairs = zip(ports, values)
    return {port.name: np.asarray(x) for port, x in pairs if isinstance(x, np.ndarray | np.generic)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trainer", required=True, help="path of the example train_onnx")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--each", type=int, default=1000, help="the most cases of one operator")
    args = parser.parse_args()
    warnings.simplefilter("ignore")

    tried, failed = Counter[str](), 0
    for test in load_model_tests(kind="node"):
        assert test.model and test.data_sets
        graph, (inputs, outputs) = test.model.graph, test.data_sets[0]
        if re.search(LEFT_OUT, test.name) or tried[operator := graph.node[-1].op_type] >= args.each:
            continue
        problem = Problem(test.model, by_name(graph.input, inputs), by_name(graph.output, outputs))
        is_small = sum(x.size for x in problem.inputs.values()) <= MOST_ELEMENTS
        if problem.seeds and is_small and (slopes := list(problem.slopes())):
            tried[operator] += 1
            if fault := problem.fault(slopes, args.trainer, args.device):
                print(f"{test.name}: {fault}", flush=True)
                failed += 1
    print(f"{len(+tried)} operators: {tried.total() - failed} passed, {failed} failed")
    sys.exit(failed > 0 or len(+tried) < FEWEST_OPERATORS)


if __name__ == "__main__":
    main()
