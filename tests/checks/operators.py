#!/usr/bin/env python3
"""Operators with seeded attributes, opsets and named dimensions, against ONNX Runtime.

ONNX's own tests try each operator's newest version, at a few settings and fixed sizes.
"""

import random
from collections.abc import Callable
from typing import Any

import numpy as np

from calls import Call, between, choice, ints, normal, seeded, several
from harness import main

CASES_PER_KIND = 24


def window(rank: int, pads: int) -> dict[str, Any]:
    sizes = {"kernel_shape": several(rank, pads + 1, 4), "strides": several(rank, 1, 3)}
    return sizes | {"pads": several(2 * rank, 0, pads)}


def convolution() -> Call:
    rank, groups, shared, filters = between(1, 3), *several(3, 1, 3)
    attributes: dict[str, Any] = window(rank, between(0, 2)) | {"group": groups}
    if choice([True, False, False]):
        del attributes["pads"]
        attributes["auto_pad"] = choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
    else:
        attributes["dilations"] = several(rank, 1, 2)
    x, bias = normal(2, groups * shared, *several(rank, 7, 9)), normal(groups * filters)
    if choice([True, False]):
        weights = normal(groups * filters, shared, *attributes["kernel_shape"])
        return Call("Conv", choice([7, 11, 22]), [x, weights, bias], attributes)
    if "pads" in attributes:
        attributes["output_padding"] = [between(0, step - 1) for step in attributes["strides"]]
    else:
        attributes["strides"] = list(map(min, attributes["strides"], attributes["kernel_shape"]))
    weights = normal(groups * shared, filters, *attributes["kernel_shape"])
    return Call("ConvTranspose", choice([11, 22]), [x, weights, bias], attributes)


def pooling() -> Call:
    rank = between(1, 3)
    x = normal(2, 3, *several(rank, 7, 10))
    attributes = window(rank, between(0, 2)) | {"ceil_mode": between(0, 1)}
    if choice([True, False]):
        attributes["count_include_pad"] = between(0, 1)
        return Call("AveragePool", choice([19, 22]), [x], attributes)
    attributes |= {"dilations": several(rank, 1, 2), "storage_order": between(0, 1)}
    return Call("MaxPool", choice([12, 22]), [x], attributes, between(1, 2))


def pooling_by_a_wide_window() -> Call:
    """One axis at a time, in planes or not."""
    x, taps = normal(2, 3, between(9, 20), choice([7, 18, 41])), several(2, 5, 7)
    attributes: dict[str, Any] = {"kernel_shape": taps, "pads": several(4, 0, 3)}
    attributes |= {"strides": [1, between(1, 3)], "ceil_mode": between(0, 1)}
    if choice([True, False]):
        return Call("AveragePool", 22, [x], attributes | {"count_include_pad": between(0, 1)})
    return Call("MaxPool", 22, [x], attributes)


def pooling_by_a_huge_window() -> Call:
    """A global pool, as EfficientNet spells it."""
    x, taps = normal(2, 3, *several(2, 3, 9)), [between(12, 3000)] * 2
    attributes: dict[str, Any] = {"kernel_shape": taps, "strides": taps, "ceil_mode": 1}
    attributes["pads"] = several(2, 0, 1) * 2
    if choice([True, False]):
        return Call("AveragePool", 22, [x], attributes | {"count_include_pad": between(0, 1)})
    return Call("MaxPool", 22, [x], attributes, between(1, 2))


def resizing() -> Call:
    channels = choice([2, 9])
    x, mode = normal(2, channels, *several(2, 3, 7)), choice(["nearest", "linear", "cubic"])
    scales = np.array([1, 1] + [choice([0.5, 0.75, 1.5, 2, 4]) for _ in range(2)], np.float32)
    if mode != "cubic" and choice([True, False, False]):
        return Call("Resize", 10, [x, scales], {"mode": mode})
    frame = choice(["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"])
    rounding = choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
    attributes = {"mode": mode, "coordinate_transformation_mode": frame, "nearest_mode": rounding}
    if mode == "nearest" or choice([True, False]):
        return Call("Resize", choice([13, 19]), [x, None, scales], attributes)
    return Call("Resize", 19, [x, None, None, ints([2, channels, *several(2, 1, 11)])], attributes)


def nearest_pixels() -> Call:
    """Each element is its own position, and many coordinates are all but ties."""
    shape = several(3, 2, 42)
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(1, *shape)
    ratios = [0.2, 1 / 3, 0.4, 0.6, 2 / 3, 0.7, 0.75, 1.02, 1.1, 1.2, 4 / 3, 1.5, 1.7, 2, 2.2, 3]
    scales = np.array([1] + [choice([r for r in ratios if r * n >= 1]) for n in shape], np.float32)
    if choice([True, False, False, False]):
        return choice([Call("Resize", 10, [x, scales]), Call("Upsample", 9, [x, scales.clip(1)])])
    frames = ["half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners"]
    rounding = choice(["round_prefer_floor", "round_prefer_ceil", "floor", "floor", "ceil"])
    frame = choice([*frames, "asymmetric", "asymmetric"])
    attributes = {"coordinate_transformation_mode": frame, "nearest_mode": rounding}
    if choice([True, False]):
        return Call("Resize", 19, [x, None, scales], attributes)
    return Call("Resize", 19, [x, None, None, ints([1, *several(3, 1, 60)])], attributes)


def slicing() -> Call:
    x, axes = normal(*several(3, 2, 6)), random.sample(range(3), 2)
    starts, ends = ([choice([-9, -3, -1, 0, 1, 2, 9]) for _ in axes] for _ in range(2))
    if choice([True, False, False]):
        return Call("Slice", 9, [x], {"starts": starts, "ends": ends, "axes": axes})
    steps = [choice([1, 2, -1, -2]) for _ in axes]
    return Call("Slice", choice([10, 13]), [x, *map(ints, (starts, ends, axes, steps))])


def padding() -> Call:
    x, mode = normal(*several(3, 4, 6)), choice(["constant", "edge", "reflect"])
    pads = several(6, -1 if mode == "constant" else 0, 3)
    if choice([True, False]):
        return Call("Pad", 10, [x], {"mode": mode, "pads": pads, "value": 1.5})
    return Call("Pad", choice([11, 19]), [x, ints(pads), normal()], {"mode": mode})


def reduction() -> Call:
    kind = choice(["Sum", "Mean", "Max", "Prod", "L1", "L2", "SumSquare", "LogSumExp"])
    x, axes = 50 * normal(*several(3, 1, 4)), random.sample(range(-3, 0), between(1, 2))
    keep = {"keepdims": between(0, 1)}
    if choice([True, False]):
        return Call(f"Reduce{kind}", 11, [x], keep | {"axes": axes})
    return Call(f"Reduce{kind}", 18, [x, ints(axes)], keep)


def large_integers() -> Call:
    """Results that fit their type, from sums that do not, or that `float32` would round."""
    dtype, most = choice([(np.int32, 1 << 29), (np.int64, 1 << 48)])
    x = np.array(several(12, most // 2, most), dtype).reshape(-1, choice([1, 3, 12]))
    kind = choice(["Mean", "L2", "LogSum", "LogSumExp"])
    return Call(f"Reduce{kind}", 18, [x if "Log" in kind else x * choice([1, -1]), ints([1])])


def powers() -> Call:
    huge = [between(1 << 24, 1 << 30) * choice([1, -1]) for _ in range(6)]
    if choice([True, False]):
        exponents = np.array([*huge, 3, -2], choice([np.int32, np.int64, np.float64]))
        return Call("Pow", 15, [np.array([[-1], [1], [-2], [0.5]], np.float32), exponents])
    bases = np.array(several(8, 2, 30), choice([np.int32, np.int64]))[:, None] ** 2
    return Call("Pow", 15, [bases, np.array([0.5, 1.5, 2, 3, 0], choice([np.float32, np.float64]))])


def ranking_beside_nan() -> Call:
    x = normal(3, 9).round()
    x.flat[several(6, 0, 26)] = [np.nan, np.nan, np.nan, np.nan, np.inf, -np.inf]
    return Call("TopK", 11, [x, ints([between(1, 9)])], {"largest": between(0, 1)}, 2)


def along_an_axis() -> Call:
    x, axis, opset = normal(*several(3, 4, 6)).round(), {"axis": between(-3, 2)}, choice([11, 13])
    order = {"largest": between(0, 1)}
    return choice(
        [
            Call(choice(["Softmax", "LogSoftmax", "Hardmax"]), opset, [60 * x], axis),
            Call(choice(["ArgMax", "ArgMin"]), 13, [x], axis | {"select_last_index": 1}),
            Call("TopK", 11, [x, ints([between(1, 4)])], axis | order, 2),
            Call("Split", 18, [x], axis | {"num_outputs": 2}, 2),
            Call("GatherElements", 13, [x, ints(several(12, -4, 3)).reshape(2, 3, 2)], axis),
        ]
    )


def repeated_indices() -> Call:
    x, axis = normal(*several(3, 5, 6)), between(0, 2)
    shape = [5 if at == axis else choice([size, size, size - 1]) for at, size in enumerate(x.shape)]
    varying = choice([axis, axis, between(0, 2)])
    indices = ints(several(shape[varying], -2, 1)).reshape([-1] + [1] * (2 - varying))
    if choice([True, False]):
        return Call("GatherElements", 13, [x, indices], {"axis": axis}, expanded=shape)
    attributes = {"axis": axis, "reduction": choice(["add", "max"])}
    return Call("ScatterElements", 18, [x, indices, normal(*shape)], attributes, expanded=shape)


def far_from_zero() -> Call:
    operator = choice(["Softplus", "Mish", "Sinh", "Cosh", "Asinh", "Acosh", "Elu", "Softsign"])
    x = np.array([-1e30, -89, -30, -1e-6, 0, 1e-6, 1, 1.001, 30, 89, 1e30], np.float32)
    return Call(operator, 18, [x * np.float32(random.uniform(0.5, 1))])


def summation() -> Call:
    sizes = dict(zip("abcde", several(5, 1, 4), strict=True))
    terms = ["".join(random.choices("abcde", k=between(1, 3))) for _ in range(between(1, 3))]
    labels = sorted(set("".join(terms)))
    output = "".join(random.sample(labels, between(0, len(labels))))
    inputs: list[np.ndarray | None] = [normal(*(sizes[a] for a in term)) for term in terms]
    return Call("Einsum", 12, inputs, {"equation": f"{','.join(terms)}->{output}"})


def recurrence() -> Call:
    operator, gates, outputs = choice([("RNN", 1, 2), ("GRU", 3, 2), ("LSTM", 4, 3)])
    direction, ways = choice([("forward", 1), ("reverse", 1), ("bidirectional", 2)])
    attributes = {"direction": direction, "hidden_size": 5}
    if operator == "GRU":
        attributes["linear_before_reset"] = between(0, 1)
    weights = [normal(ways, 5 * gates, 2), normal(ways, 5 * gates, 5), normal(ways, 10 * gates)]
    lengths = choice([None, np.array(several(3, 0, 4), np.int32)])
    inputs = [normal(4, 3, 2), *weights, lengths, normal(ways, 3, 5)]
    return Call(operator, 14, inputs, attributes, outputs)


def integer_product() -> Call:
    """Large elements and depths, so that the sums are beyond what `float32` holds exactly."""

    def large(*shape: int) -> np.ndarray:
        return (255 - 8 * abs(normal(*shape))).astype(np.uint8)

    zeros = [np.array(between(0, 3), np.uint8) for _ in range(2)]
    if choice([True, False]):
        depth = choice([5, 256, 257, 700])
        return Call("MatMulInteger", 10, [large(2, 3, depth), large(depth, 9), *zeros])
    groups, shared, size = choice([1, 1, 2]), choice([1, 28, 29, 70]), choice([1, 3])
    inputs = [large(1, groups * shared, 5, 4), large(2 * groups, shared, size, size), *zeros]
    return Call("ConvInteger", 10, list(inputs), {"group": groups, "pads": [size // 2] * 4})


KINDS: list[Callable[[], Call]] = [
    convolution,
    pooling,
    pooling_by_a_wide_window,
    pooling_by_a_huge_window,
    resizing,
    nearest_pixels,
    slicing,
    padding,
    reduction,
    large_integers,
    powers,
    ranking_beside_nan,
    along_an_axis,
    repeated_indices,
    far_from_zero,
    summation,
    recurrence,
    integer_product,
]


if __name__ == "__main__":
    main(seeded(KINDS, CASES_PER_KIND), __doc__)
