#!/usr/bin/env python3
"""Seeded quantised operators against ONNX Runtime, and GGUF's blocks against ONNX's own decoder."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.ops.op_dequantize_packed import GGUF_BLOCK_SIZES, GGUF_FORMATS

from calls import Call, between, choice, ints, maybe, normal, seeded, several
from harness import Case, main

BLOCK_FORMATS = "q1_0 q2_0 q4_0 q4_1 q5_0 q5_1 q8_0 q8_1 q2_k q3_k q4_k q5_k q6_k"
BLOCK_FORMATS += " iq4_nl iq4_xs tq2_0 mxfp4"


def codes(dtype: Any, *shape: int) -> np.ndarray:
    """Any values of `dtype`, its two ends more often than the others."""
    limits, random = np.iinfo(dtype), np.random.default_rng(between(0, 1 << 30))
    spread = random.integers(limits.min - 16, limits.max + 16, shape)
    return np.array(spread.clip(limits.min, limits.max), dtype)


def weights(dtype: Any, *shape: int) -> np.ndarray:
    """Without VNNI, ONNX Runtime's sums saturate if signed weights have more than 7 bits."""
    return np.array(codes(dtype, *shape) // (2 if dtype == np.int8 else 1), dtype)


def scales(size: float, *shape: int) -> np.ndarray:
    return np.array(size * (1 + np.abs(normal(*shape))), np.float32)


def quantized(dtype: Any, *shape: int) -> list[np.ndarray]:
    return [codes(dtype, *shape), scales(0.02), codes(dtype)]


def byte_types() -> list[Any]:
    return choice([[np.uint8, np.uint8], [np.uint8, np.int8], [np.int8, np.int8]])


def contrib(operator: str, inputs: list[Any], **attributes: Any) -> Call:
    return Call(f"com.microsoft.{operator}", 1, inputs, attributes)


def integer_products() -> Call:
    (left, right), (rows, depth, columns) = byte_types(), several(3, 1, 140)
    a, b = codes(left, 2, rows, depth), weights(right, depth, columns)
    each = choice([[], [columns]])
    a_zero, b_zero, b_scale = codes(left), weights(right, *each), scales(0.01, *each)
    linear = [a, scales(0.02), a_zero, b, b_scale, b_zero]
    result, bias = [scales(0.3), codes(left)], maybe(normal(columns))
    sums = maybe(ints(100 * normal(columns)).astype(np.int32))
    return choice(
        [
            Call("MatMulInteger", 18, [a, b, maybe(a_zero), maybe(b_zero)], given=range(2)),
            Call("MatMulInteger", 18, [a, b, a_zero, b_zero], given=[0, 2]),
            Call("QLinearMatMul", 18, linear + result),
            contrib("QGemm", [a[0], *linear[1:], sums, *choice([[], result])], alpha=0.5),
            contrib("MatMulIntegerToFloat", [a, b, scales(0.02), b_scale, a_zero, b_zero, bias]),
            contrib("DynamicQuantizeMatMul", [normal(rows, depth), b, b_scale, b_zero, bias]),
        ]
    )


def integer_convolutions() -> Call:
    (left, right), taps, channels = byte_types(), choice([1, 3, 5]), choice([3, 16, 40])
    groups, filters = choice([(1, between(1, 70)), (channels, channels), (channels, 2 * channels)])
    x, x_scale, x_zero = quantized(left, 1, channels, *several(2, 5, 12))
    w, w_zero = weights(right, filters, channels // groups, taps, taps), weights(right)
    window = {"group": groups, "pads": [between(0, taps // 2)] * 4, "strides": several(2, 1, 2)}
    bias = maybe(ints(100 * normal(filters)).astype(np.int32))
    linear = [x, x_scale, x_zero, w, scales(0.01, filters), w_zero, scales(0.2), codes(left), bias]
    integer = Call("ConvInteger", 18, [codes(np.uint8, *x.shape), w.view(np.uint8)], window)
    integer.inputs = [*integer.inputs, maybe(codes(np.uint8)), maybe(codes(np.uint8))]
    return choice([integer, Call("QLinearConv", 18, linear, window)])


def linear_operators() -> Call:
    dtype = choice([np.uint8, np.int8])
    x, other, result = quantized(dtype, 2, 3, 4, 5), quantized(dtype, 2, 3, 4, 5), quantized(dtype)
    result, last = result[1:], between(0, 1)
    where = [normal(2, 3, 4, 5) > 0, *x, *other, *result]
    concat = contrib("QLinearConcat", [*result, *x, *other], axis=between(-1, 2))
    return choice(
        [
            contrib(choice(["QLinearAdd", "QLinearMul"]), x + quantized(dtype, 5) + result),
            contrib("QLinearSigmoid", x + result),
            contrib("QLinearLeakyRelu", x + result, alpha=0.2),
            contrib("QLinearAveragePool", x + result, kernel_shape=[2, 3], channels_last=last),
            contrib("QLinearGlobalAveragePool", x + result, channels_last=last),
            contrib("QLinearWhere", where),
            concat,
        ]
    )


def block_weights() -> Call:
    bits, size, columns = choice([2, 4, 4, 8]), choice([16, 32, 128]), between(1, 90)
    blocks = between(1, 5)
    depth = blocks * size - choice([0, 0, 5])
    packed_zeros = codes(np.uint8, columns, -(-blocks * bits // 8))
    zeros = choice([None, packed_zeros, scales(3, columns, blocks) if bits == 4 else None])
    packed = codes(np.uint8, columns, blocks, size * bits // 8)
    x, level = normal(choice([1, 3, 20]), depth), choice([0, 4])
    if level:
        # Whole numbers whose greatest is 127 in each block lose nothing as 8-bit activations.
        x = codes(np.int8, *x.shape).clip(-127, 127).astype(np.float32)
        x[:, ::size] = 127
    steps = scales(0.1 / 2**bits / np.abs(x).max(), columns, blocks)
    inputs = [x, packed, steps, zeros, None, maybe(normal(columns))]
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": size}
    return contrib("MatMulNBits", inputs, accuracy_level=level, **sizes)


def table_weights() -> Call:
    columns, size = between(1, 90), choice([16, 64])
    depth = choice([between(1, 70), size * between(1, 4)])
    packed = codes(np.uint8, -(-depth * columns // 2))
    inputs = [normal(choice([1, 20]), depth), packed, scales(0.1, -(-depth * columns // size))]
    sizes = {"K": depth, "N": columns, "block_size": size}
    return contrib("MatMulBnb4", inputs, quant_type=between(0, 1), **sizes)


def embeddings() -> Call:
    bits, blocks = choice([2, 4, 8]), between(1, 3)
    table, zeros = codes(np.uint8, 9, blocks * 2 * bits), codes(np.uint8, 9, -(-blocks * bits // 8))
    inputs = [table, ints([[0, -9], [8, 3]]), scales(0.1, 9, blocks), maybe(zeros)]
    gather = contrib("GatherBlockQuantized", inputs, bits=bits, block_size=16)
    gather.given = [0, 1]
    tables = [quantized(np.uint8, *shape) for shape in ([9, 8], [6, 8], [2, 8], [8], [8])]
    tokens = [codes(np.uint8, 2, 5).astype(np.int32) % count for count in (9, 2)]
    values, steps, zero_points = zip(*tables, strict=True)
    norm = contrib("QEmbedLayerNormalization", [*tokens, *values, None, *steps, *zero_points])
    norm.outputs = 2
    return choice([gather, norm])


def attention() -> Call:
    each, right = choice([[], [24]]), choice([np.uint8, np.int8])
    x, x_scale, x_zero = quantized(np.uint8, 2, 5, 20)
    inputs = [x, weights(right, 20, 24), normal(24), x_scale / 4, scales(0.002, *each)]
    inputs += [maybe(np.array([5, 3], np.int32)), x_zero, weights(right, *each)]
    return contrib("QAttention", inputs, num_heads=2, unidirectional=between(0, 1))


def gguf_product(name: str, rows: int) -> Case:
    """Any bytes at all, but that the scales are small."""
    elements, size = GGUF_BLOCK_SIZES[GGUF_FORMATS[f"gguf:{name}"]]
    columns, depth = 70, 512
    blocks = codes(np.uint8, columns * depth // elements, size)
    ends = {"q2_k": [81, 83], "q3_k": [109], "q6_k": [209], "tq2_0": [65], "mxfp4": []}
    has_two = name in ("q4_1", "q5_1", "q4_k", "q5_k")
    for end in ends.get(name, [1, 3] if has_two else [1]):
        blocks[:, end] &= 0x9F
    if name == "mxfp4":
        blocks[:, 0] = 115 + blocks[:, 0] % 8
    layout: dict[str, Any] = {"format": f"gguf:{name}", "shape": [columns, depth]}
    nodes = [
        helper.make_node("DequantizePacked", ["bytes"], ["w"], **layout),
        helper.make_node("Gemm", ["x", "w"], ["y"], transB=1),
    ]
    graph = helper.make_graph(
        nodes,
        name,
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [rows, depth])],
        [helper.make_empty_tensor_value_info("y")],
        [helper.make_tensor("bytes", TensorProto.UINT8, [blocks.size], blocks.tobytes(), True)],
    )
    model, feed = helper.make_model(graph), {"x": normal(rows, depth)}
    expected = np.asarray(ReferenceEvaluator(model).run(None, feed))[0]
    error = 1e-5 * float(np.abs(expected).max())
    return Case(f"{name}_{rows}", model, feed, {"y": expected}, 0, error)


if __name__ == "__main__":
    main(
        seeded([integer_products, integer_convolutions, block_weights], 30)
        + seeded([linear_operators], 20)
        + seeded([table_weights, embeddings, attention], 8)
        + [gguf_product(name, rows) for name in BLOCK_FORMATS.split() for rows in (1, 20)],
        __doc__,
    )
