#!/usr/bin/env python3
"""Results in which a last bit becomes a whole step, held exactly to NumPy's and Python's."""

from collections.abc import Iterator

import numpy as np
import onnx.parser
from onnx import helper, numpy_helper

from harness import Case, main

Arrays = dict[str, np.ndarray]
FLOATS = (np.float16, np.float32, np.float64)
RANDOM = np.random.default_rng(0)


def case(name: str, body: str, inputs: Arrays, constants: Arrays, **expected: np.ndarray) -> Case:
    """`body` is `;`-separated nodes. The last axis of the input `named` has a name."""
    header = '<ir_version: 9, opset_import: ["" : 19]>'
    model = onnx.parser.parse_model(f"{header} g () => () {{ {body.replace(';', ' ')} }}")
    for values, arrays in ((model.graph.input, inputs), (model.graph.output, expected)):
        for key, array in arrays.items():
            shape = [*array.shape[:-1], "length"] if key == "named" else array.shape
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            values.append(helper.make_tensor_value_info(key, kind, shape))
    model.graph.initializer.extend(numpy_helper.from_array(a, key) for key, a in constants.items())
    return Case(name, model, inputs, expected, rtol=0, atol=0)


def steps(name: str, body: str, inputs: Arrays, constants: Arrays, q: np.ndarray) -> Case:
    """`body` gives `q`, which then goes through each op that takes it to a step."""
    body += (
        "; f = Floor(q); c = Ceil(q); r = Round(q); m = Mod<fmod = 1>(q, one); whole = Equal(m, zero);"
        "down = Cast<to = 6>(f); up = Cast<to = 6>(c); near = Cast<to = 7>(r); cut = Cast<to = 6>(q)"
    )
    constants = {**constants, "zero": np.zeros((), q.dtype), "one": np.ones((), q.dtype)}
    expected = {
        "down": np.floor(q).astype("i4"),
        "up": np.ceil(q).astype("i4"),
        "near": np.rint(q).astype("i8"),
        "cut": q.astype("i4"),
        "whole": q % 1 == 0,
    }
    return case(f"{name}_{q.dtype}", body, inputs, constants, **expected)


def quotients(dtype: type) -> Iterator[Case]:
    """Whole numbers and ties, made in each place that a kernel has for a division."""
    d: np.ndarray = np.arange(1, 101).astype(dtype)[:, None]
    x = d * np.arange(-64, 65).astype(dtype) / 2
    row = x[46:47]
    by: np.ndarray = np.array(47, dtype)
    yield steps("by_a_constant", "q = Div(x, by)", {"x": row}, {"by": by}, row / by)
    yield steps("by_an_input", "q = Div(x, d)", {"x": x, "d": d}, {}, x / d)
    yield steps("by_weights", "q = Div(x, d)", {"x": x}, {"d": d}, x / d)
    yield steps("folded", "p = Div(n, d); q = Add(p, x)", {"x": d}, {"n": x, "d": d}, x / d + d)
    yield steps("root", "q = Sqrt(x)", {"x": x * 0 + d * d}, {}, np.sqrt(x * 0 + d * d))
    body = "p = Mul(x, by); q = Sub(p, one)"
    yield steps("product", body, {"x": row}, {"by": 1 / by}, row * (1 / by) - 1)

    body = "p = Div(x, d); a = Add(p, d); b = Clip(a, zero); t = Transpose(b); q = Max(t, one)"
    yield steps("through_other_ops", body, {"x": x, "d": d}, {}, np.maximum(x / d + d, 1).T)
    body = "p = Div(x, d); q = CumSum(p, zero_axis)"
    few, axis = {"x": x[40:48], "d": d[40:48]}, {"zero_axis": np.array(0)}
    yield steps("in_another_kernel", body, few, axis, np.cumsum(x[40:48] / d[40:48], 0))
    same = np.repeat(d, 47, 1)
    yield steps("mean", "q = ReduceMean(x, last)", {"x": same}, {"last": np.array([1])}, d)

    eye: Arrays = {"eye": np.eye(129, dtype=dtype)}
    body = "p = MatMul(x, eye); q = Div(p, d)"
    yield steps("after_a_product", body, {"x": x, "d": d}, eye, x / d)
    body = "p = Div(x, d); q = MatMul(p, eye)"
    yield steps("before_a_product", body, {"x": x, "d": d}, eye, x / d)

    body = "s = Shape<start = 1>(named); n = CastLike(s, by); q = Div(n, by)"
    blocks: Arrays = {"named": np.ones((1, 42), dtype)}
    yield steps("named_length", body, blocks, {"by": np.array(14, dtype)}, np.array([3], dtype))


def any_quotients_and_roots(dtype: type, bits: str) -> Case:
    """Each must equal NumPy's to the last bit, whatever the exponents."""
    info: np.finfo = np.finfo(dtype)
    low, high = (np.array(2.0**end, dtype).view(bits) for end in (info.minexp / 2, info.maxexp / 2))
    x, d = RANDOM.integers(low, high, (2, 1 << 16), bits).view(dtype)
    inputs = {"x": x, "d": d, "quotient": -x / d, "root": np.sqrt(x)}
    body = "n = Neg(x); q = Div(n, d); y = Equal(q, quotient); r = Sqrt(x); z = Equal(r, root)"
    same = np.ones(x.shape, bool)
    return case(f"any_quotients_and_roots_{x.dtype}", body, inputs, {}, y=same, z=same)


def quantized() -> Iterator[Case]:
    scale, zero = np.array(3.75, "f4"), np.array(3, "u1")
    x = np.arange(200, dtype="f4") * scale / 2
    body, y = "y = QuantizeLinear(x, scale, zero)", (np.rint(x / scale) + zero).astype("u1")
    yield case("quantized_ties", body, {"x": x}, {"scale": scale, "zero": zero}, y=y)
    yield case("quantized_ties_by_an_input", body, {"x": x, "scale": scale}, {"zero": zero}, y=y)


def maxima(dtype: type, rows: int, length: int) -> Iterator[Case]:
    """Scaled until a rounding is far more than `exp` can bear, so each softmax is one 1."""
    x: np.ndarray = RANDOM.uniform(-2, 2, (rows, length)).astype(dtype)
    places = RANDOM.integers(length, size=rows)
    x[np.arange(rows), places] = RANDOM.uniform(3, 4, rows)
    hot, name = x == x.max(1, keepdims=True), f"{rows}x{length}_{x.dtype}"
    big: np.ndarray = np.array(1e4 if dtype == np.float16 else 1e19, dtype)
    scales = {"times": ("Mul", big), "over": ("Div", 1 / big)}
    for key, (op, by) in scales.items():
        body = (
            f"s = {op}(x, by); p = Softmax(s); y = Cast<to = 1>(p); l = LogSoftmax(s);"
            "e = Exp(l); z = Cast<to = 1>(e)"
        )
        ones = hot.astype("f4")
        yield case(f"softmax_{key}_constant_{name}", body, {"x": x}, {"by": by}, y=ones, z=ones)
        yield case(f"softmax_{key}_input_{name}", body, {"x": x, "by": by}, {}, y=ones, z=ones)
    body = "s = Mul(x, by); m = ReduceMax(s, last); y = Equal(s, m); at = ArgMax<axis = 1>(s)"
    constants = {"by": np.array(0.1, dtype), "last": np.array([1])}
    yield case(f"argmax_{name}", body, {"x": x}, constants, y=hot, at=places[:, None])


def cold_attention(queries: int, keys: int) -> Case:
    """Each query takes the value of its best key alone."""
    q, k, v = (RANDOM.integers(-99, 99, (2, n, 64)).astype("f4") for n in (queries, keys, keys))
    scores = q @ k.swapaxes(1, 2)
    best = scores == scores.max(-1, keepdims=True)
    body = (
        "t = Transpose<perm = [0, 2, 1]>(k); p = MatMul(q, t); s = Mul(p, by); w = Softmax(s);"
        "y = MatMul(w, v)"
    )
    y = (best @ v / best.sum(-1, keepdims=True)).astype("f4")
    inputs, constants = {"q": q, "k": k, "v": v}, {"by": np.array(1.1e9, "f4")}
    made = case(f"cold_attention_{queries}x{keys}", body, inputs, constants, y=y)
    made.atol = 1e-3
    return made


def integer_means(dtype: type) -> Iterator[Case]:
    info: np.iinfo = np.iinfo(dtype)
    ends: np.ndarray = np.array([info.min, info.min + 1, info.max - 1, info.max], dtype)
    mixed = RANDOM.integers(info.min, info.max, (8, 1001), dtype, endpoint=True)
    x = np.concatenate([mixed, RANDOM.choice(ends, (8, 1001)), np.repeat(ends[:, None], 1001, 1)])
    totals = [sum(map(int, row)) for row in x]
    means = [abs(total) // 1001 * (1 if total > 0 else -1) for total in totals]
    y: np.ndarray = np.array(means, dtype)[:, None]
    for key in ("x", "named"):
        body, last = f"y = ReduceMean({key}, last)", {"last": np.array([1])}
        yield case(f"mean_of_{key}_{x.dtype}", body, {key: x}, last, y=y)


def half_sums() -> Iterator[Case]:
    """Past 2048, adding 1 to an `f16` changes nothing."""
    ones, zeros = np.ones(6000, "f2"), np.zeros(3, "f2")
    body = 's = ScatterElements<reduction = "add">(x, at, ones); y = Cast<to = 1>(s)'
    inputs: Arrays = {"x": zeros, "at": np.tile([1, -2], 3000), "ones": ones}
    yield case("scatter_of_ones", body, inputs, {}, y=np.array([0, 6000, 0], "f4"))
    body, counts = "s = CumSum(ones, axis); y = Cast<to = 1>(s)", np.arange(1, 6001).astype("f2")
    yield case("scan_of_ones", body, {"ones": ones}, {"axis": np.array(0)}, y=counts.astype("f4"))


def cases() -> Iterator[Case]:
    for dtype, bits in zip(FLOATS, ("i2", "i4", "i8"), strict=True):
        yield from quotients(dtype)
        yield any_quotients_and_roots(dtype, bits)
        yield from maxima(dtype, 1, 100_003)
    yield from maxima(np.float32, 300, 7)
    yield from quantized()
    yield from (cold_attention(*sizes) for sizes in [(1, 3000), (200, 300)])
    for integer in (
        np.uint8,
        np.int8,
        np.int16,
        np.uint16,
        np.int32,
        np.uint32,
        np.int64,
        np.uint64,
    ):
        yield from integer_means(integer)
    yield from half_sums()


if __name__ == "__main__":
    main(cases(), __doc__)
