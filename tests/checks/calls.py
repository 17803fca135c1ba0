"""Seeded models of one node, each with the answer that ONNX Runtime gives."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

from harness import Case

choice, between = random.choice, random.randint


@dataclass
class Call:
    """One node. The name of an operator follows its domain, unless that is the standard one."""

    operator: str
    opset: int  # of the operator's domain
    inputs: Sequence[np.ndarray | None]
    attributes: dict[str, Any] = field(default_factory=dict)
    outputs: int = 1
    expanded: list[int] | None = None  # the shape that an Expand gives its second input
    given: Sequence[int] = (0,)  # the inputs that are given at run time; the others are constants
    omitted: Sequence[int] = ()  # the outputs that have no name


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(between(0, 1 << 30)).standard_normal(shape, np.float32)


def ints(values: ArrayLike) -> np.ndarray:
    return np.array(values, np.int64)


def several(count: int, least: int, most: int) -> list[int]:
    return [between(least, most) for _ in range(count)]


def maybe(array: np.ndarray) -> np.ndarray | None:
    return choice([array, None])


def as_case(name: str, call: Call) -> Case:
    names = ["" if array is None else f"x{i}" for i, array in enumerate(call.inputs)]
    arrays = {key: a for key, a in zip(names, call.inputs, strict=True) if a is not None}
    feed = {names[i]: arrays.pop(names[i]) for i in call.given if names[i]}
    shapes: dict[str, list[int | str]] = {key: list(array.shape) for key, array in feed.items()}
    named = [choice([size, f"d{axis}"]) for axis, size in enumerate(feed["x0"].shape)]
    nodes = []
    if call.expanded:
        arrays["shape"] = ints(call.expanded)
        nodes.append(helper.make_node("Expand", [names[1], "shape"], ["expanded"]))
        names[1] = "expanded"
    else:
        shapes["x0"] = named
    outputs = ["" if i in call.omitted else f"y{i}" for i in range(call.outputs)]
    domain, _, operator = call.operator.rpartition(".")
    nodes.append(helper.make_node(operator, names, outputs, domain=domain, **call.attributes))
    types = {key: helper.np_dtype_to_tensor_dtype(array.dtype) for key, array in feed.items()}
    graph = helper.make_graph(
        nodes,
        name,
        [helper.make_tensor_value_info(key, types[key], shapes[key]) for key in feed],
        [helper.make_empty_tensor_value_info(output) for output in outputs if output],
        [numpy_helper.from_array(array, key) for key, array in arrays.items()],
    )
    opsets = [helper.make_opsetid(*opset) for opset in ({"": 18} | {domain: call.opset}).items()]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    results = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    expected = dict(zip(filter(None, outputs), results, strict=True))
    return Case(name, model, feed, expected, 1e-3, 2e-5)


def seeded(kinds: Iterable[Callable[[], Call]], count: int) -> list[Case]:
    """`count` cases of each kind."""
    onnxruntime.set_default_logger_severity(3)
    found = []
    for kind in kinds:
        for seed in range(count):
            random.seed(f"{kind.__name__}{seed}")
            found.append(as_case(f"{kind.__name__}_{seed}", kind()))
    return found
