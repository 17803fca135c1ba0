#!/usr/bin/env python3
"""Branches, loops, sequences and sizes from data, against ONNX Runtime."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from random import sample

import numpy as np
import onnx.parser
import onnxruntime
from onnx import helper

from calls import Call, between, choice, ints, maybe, normal, seeded
from harness import Case, main

# Each model's inputs, and its nodes. Its outputs are those whose names start with `y`.
MODELS = {
    "if_with_uneven_branches": (
        "float[n, 3] x, int64 k",
        """zero = Constant<value_int = 0>() c = Greater(k, zero)
        y = If(c)<then_branch = t () => (a) { a = Concat<axis = 0>(x, x) },
                  else_branch = e () => (b) { b = Neg(x) }>""",
    ),
    "if_whose_result_meets_an_input": (
        "float[n, 3] x, int64 k",
        """one = Constant<value_int = 1>() c = Less(k, one)
        r = If(c)<then_branch = t () => (a) {
                      at = NonZero(x) ones = Constant<value_ints = [1]>() all = Shape(at)
                      n = Gather(all, ones) three = Constant<value_ints = [3]>() rows = Div(n, three)
                      shape = Concat<axis = 0>(rows, three) a = ConstantOfShape(shape) },
                  else_branch = e () => (b) { b = Neg(x) }>
        y = Add(r, x)""",
    ),
    "loop_that_its_body_ends": (
        "float[n, 3] x, int64 k",
        """go = Constant<value = bool {1}>() most = Constant<value_int = 9223372036854775807>()
        y, y_rows = Loop(most, go, x)<body = b (int64 i, bool c, float[n, 3] v) => (d, w, row) {
            d = Less(i, k) w = Add(v, x) row = ReduceMax<keepdims = 0>(w) }>""",
    ),
    "loop_whose_value_grows": (
        "float[n, 3] x, int64 k",
        """y = Loop(k, "", x)<body = b (int64 i, bool c, float[m, 3] v) => (d, w) {
            d = Identity(c) top = ReduceMax<axes = [0]>(v) next = Neg(top)
            w = Concat<axis = 0>(v, next) }>""",
    ),
    "loop_over_rows_into_a_sequence": (
        "float[n, 3] x, int64 k",
        """sizes = Shape(x) zero = Constant<value_int = 0>() n = Gather(sizes, zero)
        none = SequenceEmpty() go = Constant<value = bool {1}>()
        all = Loop(n, go, none)<body = b (int64 i, bool c, seq(float) s) => (d, t) {
            d = Identity(go) one = Constant<value_ints = [1]>() from = Reshape(i, one)
            to = Add(from, one) row = Slice(x, from, to) twice = Add(row, row)
            t = SequenceInsert(s, twice) }>
        y = ConcatFromSequence<axis = 1>(all) y_new = ConcatFromSequence<axis = -1, new_axis = 1>(all)
        y_count = SequenceLength(all)""",
    ),
    "loop_that_reads_its_sequence": (
        "float[n, 3] x, int64 k",
        """first = SequenceConstruct(x, x)
        all = Loop(k, "", first)<body = b (int64 i, bool c, seq(float) s) => (d, t) {
            d = Identity(c) end = Constant<value_int = -1>() a = SequenceAt(s, i)
            b = SequenceAt(s, end) sum = Add(a, b) t = SequenceInsert(s, sum) }>
        y = ConcatFromSequence<axis = 0>(all)""",
    ),
    "loop_that_joins_uneven_parts": (
        "float[n, 3] x, int64 k",
        """first = SequenceConstruct(x) one = Constant<value_int = 1>() trips = Add(k, one)
        all = Loop(trips, "", first)<body = b (int64 i, bool c, seq(float) s) => (d, t) {
            d = Identity(c) three = Constant<value_ints = [3]>() rest = Mod(i, three)
            zero = Constant<value_ints = [0]>() last = Constant<value_ints = [1]>()
            part = Slice(x, zero, rest, last) t = SequenceInsert(s, part) }>
        y = ConcatFromSequence<axis = -1>(all)""",
    ),
    "loop_in_chunks": (
        "float[n, 3] x, int64 k",
        """first = Constant<value_float = 0.0>()
        y = Loop(k, "", first)<body = b (int64 i, bool c, float s) => (d, t) {
            d = Identity(c) two = Constant<value_ints = [2]>() from = Mul(i, two) to = Add(from, two)
            chunk = Slice(x, from, to) part = ReduceSum<keepdims = 0>(chunk) t = Add(s, part) }>""",
    ),
    "scan_across_and_backwards": (
        "float[n, 3] x, int64 k",
        """first = ReduceMax<axes = [1], keepdims = 0>(x)
        y, y_rows = Scan(first, x)<num_scan_inputs = 1, scan_input_axes = [-1],
            scan_input_directions = [1], scan_output_axes = [1], scan_output_directions = [1],
            body = b (float[n] s, float[n] column) => (t, row) { t = Sub(column, s) row = Neg(t) }>""",
    ),
    "sequence_of_uneven_parts": (
        "float[n, 3] x, int64 k",
        """two = Constant<value_int = 2>() parts = SplitToSequence<axis = 1>(x, two)
        zero = Constant<value_int = 0>() more = SequenceInsert(parts, x, zero) less = SequenceErase(more)
        mapped = SequenceMap(less)<body = b (float[n, m] a) => (float[n, m] c) { c = Abs(a) }>
        y = ConcatFromSequence<axis = 1>(mapped)""",
    ),
    "one_mask_reads_and_writes": (
        "float[n, 3] x, int64 k",
        """zero = Constant<value_float = 0.0>() mask = Greater(x, zero) a = NonZero(mask)
        b = NonZero(mask) read = Transpose(a) write = Transpose(b) picked = GatherND(x, read)
        roots = Sqrt(picked) y = ScatterND(x, write, roots) y_places = Identity(a)""",
    ),
    "range_and_fill_of_one_length": (
        "float[n, 3] x, int64 k",
        """zero = Constant<value_int = 0>() one = Constant<value_int = 1>() r = Range(zero, k, one)
        flat = Constant<value_ints = [1]>() shape = Reshape(k, flat)
        fives = ConstantOfShape<value = int64[1] {5}>(shape) y = Mul(r, fives)""",
    ),
}


def written() -> Iterator[Case]:
    for (name, (inputs, nodes)), (n, k) in product(MODELS.items(), [(1, 0), (5, 1), (7, 150)]):
        text = f'<ir_version: 9, opset_import: ["" : 17]> g ({inputs}) => () {{ {nodes} }}'
        model = onnx.parser.parse_model(text)
        names = [y for node in model.graph.node for y in node.output if y.startswith("y")]
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
        x = np.random.default_rng(n).integers(1, 9, (n, 3)) * [1, -1, 1]
        feed: Mapping[str, np.ndarray] = {
            "x": x.astype("f4"),
            "k": ints(min(k, 20) if "reads" in name else k),
        }
        results = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
        yield Case(f"{name}_{n}", model, dict(feed), dict(zip(names, results, strict=True)))


def recurrent() -> Call:
    name, gates, count = choice([("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3)])
    steps, batch, depth, width, ways = between(1, 9), between(1, 3), 3, between(1, 5), between(1, 2)
    takes = {"Affine": 2, "ScaledTanh": 2, "HardSigmoid": 2, "LeakyRelu": 1, "Elu": 1}
    takes |= {
        "ThresholdedRelu": 1,
        "Tanh": 0,
        "Sigmoid": 0,
        "Softsign": 0,
        "Softplus": 0,
        "Relu": 0,
    }
    # ONNX Runtime's RNN takes its parameters by direction, whatever the activations need.
    pool = [own for own in takes if name != "RNN" or takes[own] == 2 or ways == 1]
    activations = [choice(pool) for _ in range(count * ways)]
    attributes: dict[str, object] = {"hidden_size": width, "activations": activations}
    attributes["direction"] = "bidirectional" if ways == 2 else choice(["forward", "reverse"])
    for at, key in enumerate(["activation_alpha", "activation_beta"]):
        if values := [between(1, 4) / 8 for own in activations if takes[own] > at]:
            attributes[key] = values
    if name == "LSTM":
        attributes["input_forget"] = between(0, 1)
    weights = [normal(ways, gates * width, size) / 4 for size in (depth, width)]
    lengths = np.array([between(1, steps) for _ in range(batch)], "i4")
    optional = [normal(ways, 2 * gates * width) / 4, lengths, normal(ways, batch, width)]
    inputs = [normal(steps, batch, depth), *weights, *map(maybe, optional)]
    return Call(name, 17, inputs, attributes, 2, given=(0, 4))


def computed_slice() -> Call:
    bound = [-9, -3, -1, 0, 1, 2, 4, 9, -(2**63)]
    starts, ends = (ints([choice(bound), choice(bound)]) for _ in range(2))
    steps = ints([choice([1, 1, 2, -1, -3]) for _ in range(2)])
    return Call(
        "Slice", 17, [normal(5, 2, 4), starts, ends, ints([-1, 0]), steps], given=(0, 1, 2, 4)
    )


def computed_reshape() -> Call:
    shape = choice([[0, -1], [-1, 0, 2], [24], [4, 0, 1, 2], [-1]])
    return Call("Reshape", 17, [normal(2, 3, 4), ints(shape)], given=(0, 1))


def computed_expand() -> Call:
    shape = [between(0, 3), choice([1, 3]), between(1, 4)]
    return Call("Expand", 17, [normal(3, 1), ints(shape)], given=(0, 1))


def computed_pad() -> Call:
    mode = choice(["constant", "edge", "reflect"])
    pads = ints([between(-1 if mode == "constant" else 0, 2) for _ in range(4)])
    return Call("Pad", 17, [normal(4, 5), pads], {"mode": mode}, given=(0, 1))


def computed_range() -> Call:
    dtype, unit = choice([("i4", 1), ("i8", 1), ("f4", 0.25)])
    bounds = between(-9, 9), between(-9, 9), choice([-3, -1, 1, 2])
    return Call("Range", 17, [np.array(own * unit, dtype) for own in bounds], given=(0, 1, 2))


def chosen_axes() -> Call:
    x, axes = (
        normal(3, 1, 4, 1),
        [axis - choice([0, 4]) for axis in sample(range(4), between(1, 3))],
    )
    bounds = [ints([between(-3, 3) for _ in axes]) for _ in range(2)]
    pads = ints([between(0, 2) for _ in axes * 2])
    keeps = {"keepdims": between(0, 1)}
    call = choice(
        [
            Call(choice(["ReduceSum", "ReduceMax", "ReduceLogSumExp"]), 18, [x, ints(axes)], keeps),
            Call("Unsqueeze", 18, [x, ints(axes)]),
            Call("Squeeze", 18, [x, ints(choice([[1], [-1], [3, 1]]))]),
            Call("CumSum", 18, [x, ints(axes[0])], {"reverse": between(0, 1)}),
            Call("Slice", 18, [x, *bounds, ints(axes)]),
            Call("Pad", 18, [x, pads, None, ints(axes)]),
        ]
    )
    return replace(call, given=range(len(call.inputs)))


def computed_resize() -> Call:
    """The second image is all NaN, which the first must not show."""
    x, mode = normal(2, 2, 5, 6), choice(["nearest", "linear", "cubic"])
    x[1] = np.nan
    scales = np.array([1, 1, choice([0.4, 0.7, 1.3, 2]), choice([0.6, 1.5, 3])], "f4")
    if choice([True, False, False]):
        policy = {"keep_aspect_ratio_policy": choice(["not_larger", "not_smaller"]), "axes": [2, 3]}
        sizes = ints([between(7, 12), between(8, 12)])
        return Call("Resize", 18, [x, None, None, sizes], policy | {"mode": mode}, given=(0, 3))
    attributes = {"mode": mode, "antialias": int(mode != "nearest" and choice([True, False]))}
    return Call("Resize", 18, [x, None, scales], attributes, given=(0, 2))


def compress() -> Call:
    axis = choice([{}, {"axis": 0}, {"axis": -1}])
    return Call("Compress", 17, [normal(4, 5), normal(between(1, 4)) > 0], axis, given=(0, 1))


def nonzero() -> Call:
    x = np.round(normal(*[between(1, 5) for _ in range(between(1, 3))]))
    x.flat[0] = choice([np.nan, -0.0, np.inf, 0])
    return Call("NonZero", 17, [x])


def unique() -> Call:
    x = np.round(normal(*[between(1, 6) for _ in range(between(1, 3))]) / 2) + 0
    attributes = {"sorted": between(0, 1)} | choice([{}, {"axis": 0}, {"axis": -1}])
    return Call("Unique", 17, [x.astype(choice(["f4", "i8", "i1"]))], attributes, 4)


def cases() -> list[Case]:
    computed = [computed_slice, computed_reshape, computed_expand, computed_pad, computed_range]
    return [
        *seeded([recurrent], 24),
        *seeded([*computed, compress, nonzero, unique], 8),
        *seeded([chosen_axes], 24),
        *seeded([computed_resize], 10),
        *written(),
    ]


if __name__ == "__main__":
    main(cases(), __doc__)
