#!/usr/bin/env python3
"""Seeded operators of `com.microsoft`, which ONNX Runtime's tools write, against ONNX Runtime."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from calls import Call, between, choice, ints, maybe, normal, seeded, several
from harness import main


def fused(operator: str, inputs: list[Any], outputs: int = 1, **attributes: Any) -> Call:
    """A call with every input given at run time."""
    return Call(
        f"com.microsoft.{operator}", 1, inputs, attributes, outputs, given=range(len(inputs))
    )


def words(values: ArrayLike) -> np.ndarray:
    return np.array(values, np.int32)


def angles(positions: int, pairs: int) -> list[np.ndarray]:
    turns = 3 * normal(positions, pairs)
    return [np.cos(turns), np.sin(turns)]


def key_mask(batch: int, queries: int, keys: int) -> np.ndarray | None:
    """A mask in one of its spellings. Every query keeps the first key."""
    flags = normal(batch, queries, keys) > 0
    flags[..., 0] = True
    return choice([None, words(several(batch, 1, keys)), words(flags[:, 0]), words(flags)])


def attention() -> Call:
    batch, length, earlier, heads = 2, between(1, 5), choice([0, 3]), between(1, 3)
    widths = [4 * heads, 4 * heads, (4 if earlier else choice([4, 6])) * heads]
    attributes: dict[str, Any] = {"num_heads": heads, "unidirectional": between(0, 1)}
    if widths[0] != widths[2]:
        attributes["qkv_hidden_sizes"] = widths
    attributes |= choice([{}, {"scale": 0.3}, {"mask_filter_value": -3.0}])
    mask = key_mask(batch, length, earlier + length)
    if not attributes["unidirectional"] and length > 2:
        mask = choice([mask, words([length, length - 1, 1, 0])])
    past = normal(2, batch, heads, earlier, 4) if earlier else None
    bias = None if earlier else maybe(normal(choice([1, batch]), heads, length, length))
    inputs = [normal(batch, length, 5), normal(5, sum(widths)) / 2, normal(sum(widths))]
    return fused("Attention", [*inputs, mask, past, bias], 2 if earlier else 1, **attributes)


def multi_head_attention() -> Call:
    batch, queries, heads = 2, between(1, 4), between(1, 3)
    query, kind = normal(batch, queries, 4 * heads), choice(["self", "cross", "cached cross"])
    keys, earlier = (queries, choice([0, 3])) if kind == "self" else (between(2, 6), 0)
    shape = (batch, heads, keys, 4) if kind == "cached cross" else (batch, keys, 4 * heads)
    bias = maybe(normal(12 * heads))
    masks = [
        key_mask(batch, queries, earlier + keys),
        maybe(normal(1, choice([1, heads]), queries, earlier + keys)),
    ]
    past = [normal(batch, heads, earlier, 4) for _ in range(2 if earlier else 0)]
    inputs = [query, normal(*shape), normal(*shape), bias, *masks, *past]
    causal = between(0, 1)
    return fused(
        "MultiHeadAttention", inputs, 3 if earlier else 1, num_heads=heads, unidirectional=causal
    )


def grouped_query_attention() -> Call:
    """A prompt, a later chunk, or one token for sequences of different lengths."""
    batch, length, earlier = choice([(2, between(2, 5), 0), (1, between(2, 4), 3), (3, 1, 5)])
    few, total = between(1, 2), earlier + length
    many = few * between(1, 3)
    last = [
        total - 1,
        *(several(batch - 1, 1, total - 1) if length == 1 else [total - 1] * (batch - 1)),
    ]
    parts: list[Any] = [normal(batch, length, 16 * count) for count in (many, few, few)]
    if choice([True, False]):
        parts = [np.concatenate(parts, axis=2), None, None]
    past = [normal(batch, few, earlier, 16) for _ in range(2)]
    attributes: dict[str, Any] = {"num_heads": many, "kv_num_heads": few}
    attributes |= choice([{}, {"softcap": 2.0}, {"scale": 0.1}, {"smooth_softmax": 1}])
    attributes |= choice([{}, {"local_window_size": between(1, 3)}])
    attributes |= {"do_rotary": between(0, 1), "rotary_interleaved": between(0, 1)}
    tables = angles(12, 8) if attributes["do_rotary"] else [None, None]
    places = (
        maybe(ints(several(batch, 0, 11))[:, None])
        if attributes["do_rotary"] and length == 1
        else None
    )
    extras = [places, maybe(normal(batch, choice([1, many]), length, total)), maybe(normal(many))]
    inputs = [*parts, *past, words(last), words(total), *tables, *extras]
    return fused("GroupQueryAttention", inputs, 3, **attributes)


def sliding_cache() -> Call:
    """The cache ends full, since ONNX Runtime leaves what is unused unspecified."""
    window, slack, length = between(2, 4), between(0, 2), choice([1, 1, 2, 7])
    total = window + slack + (slack + 1) * between(5, 7)
    batch, length = choice([(1, length), (2, 1), (1, total)])
    parts = [normal(batch, length, 16 * count) for count in (4, 2, 2)]
    past = [normal(batch, 2, window + slack, 16) for _ in range(2)]
    last = words([total - 1, window + slack - 1][:batch])
    attributes = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "local_window_size": window}
    inputs = [*parts, *past, last, words(total), *angles(total, 8)]
    return fused("GroupQueryAttention", inputs, 3, sliding_window_cache=1, **attributes)


def rotary() -> Call:
    batch, length, heads, width = 2, between(1, 4), between(1, 3), choice([12, 16])
    x = choice([normal(batch, length, heads * 16), normal(batch, heads, length, 16)])
    attributes: dict[str, Any] = {"interleaved": between(0, 1)}
    if width < 16 or choice([True, False]):
        attributes |= {"num_heads": heads, "rotary_embedding_dim": width}
    places = ints(several(3 * batch * length, 0, 8)).reshape(3, batch, length)
    tables = angles(9, width // 2)
    if choice([True, False]):
        return fused(
            "RotaryEmbedding", [x, choice([places[0], ints([3])]), *tables], 1, **attributes
        )
    attributes |= {"mrope_section": [width // 2 - 3, 2, 1], "mrope_layout": between(0, 1)}
    attributes["num_heads"] = heads
    return fused(
        "MRotaryEmbedding", [x, places, *tables], 1, scale=choice([1.0, 0.5]), **attributes
    )


def norms() -> Call:
    dtype = choice([np.float32, np.float32, np.float16])
    x, skip, gain, shift, bias = (
        normal(*shape).astype(dtype)
        for shape in [(2, 3, 8), choice([(2, 3, 8), (1, 3, 8), (3, 8)]), (8,), (8,), (8,)]
    )
    call = choice(
        [
            fused("SkipLayerNormalization", [x, skip, gain, maybe(shift), maybe(bias)], 4),
            fused("SkipSimplifiedLayerNormalization", [x, skip, gain, maybe(bias)], 4, epsilon=0.1),
            fused("GatedRMSNorm", [x, gain[:4], x[::-1]], activation=choice(["silu", "sigmoid"])),
            Call("SimplifiedLayerNormalization", 17, [x, gain], {"epsilon": 0.1}),
        ]
    )
    call.omitted = [1, 2]
    return call


def embeddings() -> Call:
    tokens, segments, places = (words(several(8, 0, most)).reshape(2, 4) for most in (9, 1, 5))
    mask, has_segments = words(np.arange(4) < [[4], [between(1, 3)]]), choice([True, False])
    tables = [normal(10, 6), normal(6, 6), normal(2, 6) if has_segments else None]
    inputs = [tokens, segments if has_segments else None, *tables, normal(6), normal(6)]
    rest = [maybe(mask), choice([None, places, places[:1]])]
    return fused("EmbedLayerNormalization", [*inputs, *rest], 3)


def activations() -> Call:
    x, bias = 3 * normal(2, 3, 8), normal(8)
    return choice(
        [
            fused("Gelu", [x]),
            fused("BiasGelu", [x, bias]),
            fused("FastGelu", [x, bias][: between(1, 2)]),
            fused("QuickGelu", [x], 1, **choice([{}, {"alpha": 1.0}, {"alpha": 0.6}])),
            fused("ScaledSiLU", [x, normal()][: between(1, 2)], alpha=0.7),
            fused("GatedAdd", [x, x[::-1], normal(2, 3, 1)]),
            fused("LinearAttentionGate", [x, bias, -abs(bias), x[::-1]], 2),
            fused("CDist", [x[0], x[1]], metric=choice(["euclidean", "sqeuclidean"])),
        ]
    )


def products() -> Call:
    flags = {f"trans{name}": between(0, 1) for name in ("A", "B", "BatchA", "BatchB")}

    def operand(name: str, rows: int, columns: int) -> np.ndarray:
        x = normal(2, 3, *((columns, rows) if flags[f"trans{name}"] else (rows, columns)))
        return x.transpose(2, 0, 1, 3).copy() if flags[f"transBatch{name}"] else x

    return fused(
        "FusedMatMul",
        [operand("A", 4, 5), operand("B", 5, 6)],
        1,
        alpha=choice([1.0, 0.4]),
        **flags,
    )


def products_with_activations() -> Call:
    if choice([True, False]):
        names = ["Relu", "LeakyRelu", "Elu", "HardSigmoid", "ScaledTanh", "Softplus", "Tanh"]
        attributes: dict[str, Any] = {
            "activation": choice(names),
            "activation_alpha": 0.3,
            "activation_beta": 0.6,
        }
        return fused(
            "FusedGemm", [normal(3, 4), normal(5, 4), normal(5)], 1, transB=1, **attributes
        )
    name, count = choice(
        [("Relu", 0), ("Sigmoid", 0), ("LeakyRelu", 1), ("Clip", 2), ("HardSigmoid", 2)]
    )
    attributes = {"activation_params": [0.2, 0.9][:count]} if count else {}
    inputs = [normal(2, 4, 5, 5), normal(6, 2, 3, 3), normal(6), maybe(normal(2, 6, 5, 5))]
    return fused("FusedConv", inputs, 1, group=2, pads=[1] * 4, activation=name, **attributes)


def causal_convolution() -> Call:
    taps, dilation, is_channels_last = between(2, 4), between(1, 2), between(0, 1)
    x, past = normal(2, 5, between(1, 6)), normal(2, 5, (taps - 1) * dilation)
    if is_channels_last:
        x, past = x.swapaxes(1, 2).copy(), past.swapaxes(1, 2).copy()
    attributes: dict[str, Any] = {"dilation": dilation, "channels_last": is_channels_last}
    inputs = [x, normal(5, 1, taps), maybe(normal(5)), maybe(past)]
    return fused(
        "CausalConvWithState", inputs, 2, activation=choice(["none", "silu"]), **attributes
    )


def linear_attention() -> Call:
    (many, few, keyed), length = choice([(2, 2, 2), (4, 2, 2), (2, 4, 2)]), between(1, 6)
    rule = choice(["linear", "gated", "delta", "gated_delta"])
    parts = [normal(2, length, width) / 2 for width in (4 * many, 4 * keyed, 3 * few)]
    decay = -abs(normal(2, length, few * choice([1, 4]))) if "gated" in rule else None
    rate = abs(normal(2, length, choice([1, few]))) / 2 if "delta" in rule else None
    inputs = [*parts, maybe(normal(2, few, 4, 3)), decay, rate]
    return fused("LinearAttention", inputs, 2, q_num_heads=many, kv_num_heads=few, update_rule=rule)


def gated_delta_net() -> Call:
    tokens, count = choice([(2, 3), (6,)]), choice([2, 4])
    parts: list[Any] = [normal(*tokens, *head) / 2 for head in [(2, 4), (2, 4), (count, 3)]]
    if choice([True, False]):
        parts = [np.concatenate([x.reshape(*tokens, -1) for x in parts], axis=-1), None, None]
    gate, each = choice(["none", "softplus", "sigmoid"]), choice([(count,), (count, 4)])
    gates = [-abs(normal(*tokens, *each)), abs(normal(*tokens, count)) / 2]
    weights = [] if gate == "none" else [normal(count), normal(*each)]
    attributes: dict[str, Any] = {"qk_l2_norm": between(0, 1), "gate_activation": gate}
    inputs = [*parts, None, *gates, normal(2, count, 3, 4), *weights]
    return fused(
        "GatedDeltaNet", inputs, 2, beta_activation=choice(["none", "sigmoid"]), **attributes
    )


def experts() -> Call:
    attributes: dict[str, Any] = {"k": between(1, 3), "normalize_routing_weights": between(0, 1)}
    gated = {
        "swiglu_fusion": 1,
        "swiglu_limit": 2.0,
        "activation_alpha": 1.7,
        "activation_beta": 1.0,
    }
    routed = [normal(2, 3, 32), normal(6, 4)]
    if choice([True, False]):
        attributes["activation_type"] = name = choice(["relu", "gelu", "silu", "swiglu"])
        rows = 16 if name == "swiglu" else 8
        layers = [
            normal(4, rows, 32) / 4,
            maybe(normal(4, rows)),
            normal(4, 32, 8),
            maybe(normal(4, 32)),
        ]
        return fused("MoE", routed + layers, 1, **attributes, **(gated if name == "swiglu" else {}))
    bits, blocks = choice([(4, ()), (8, ()), (4, (2,))])
    attributes["normalize_routing_weights"] = 1  # which its CPU kernel does unasked
    attributes |= {"expert_weight_bits": bits} | ({"block_size": 16} if blocks else {})
    for rows in (64, 32):
        codes = np.array(several(4 * rows * 4 * bits, 0, 255), np.uint8).reshape(4, rows, -1)
        routed += [codes, abs(normal(4, rows, *blocks)) / 2**bits, normal(4, rows)]
    return Call(
        "com.microsoft.QMoE",
        1,
        routed,
        attributes | gated | {"activation_type": "swiglu"},
        given=[0, 1],
    )


def quantized_layers() -> Call:
    if choice([True, False, False]):
        x = (
            np.array(several(2 * 7 * 6 * 3, 0, 255))
            .astype(choice(["u1", "i1"]))
            .reshape(2, 7, 6, 3)
        )
        return fused("NhwcMaxPool", [x], kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 1])
    direction, ways = choice([("forward", 1), ("reverse", 1), ("bidirectional", 2)])
    codes = [
        np.array(several(ways * rows * 16, 0, 127), "u1").reshape(ways, rows, 16) for rows in (3, 4)
    ]
    each = choice([(ways,), (ways, 16)])
    scaling = [abs(normal(*each)) / 128, np.full(each, 64, "u1")] * 2
    # ONNX Runtime gives each thread's part of a batch its own scale, so this has one sequence.
    inputs = [normal(5, 1, 3), *codes, normal(ways, 32), None, normal(ways, 1, 4), None, None]
    attributes = {"direction": direction, "hidden_size": 4}
    return Call("com.microsoft.DynamicQuantizeLSTM", 1, inputs + scaling, attributes, 3)


if __name__ == "__main__":
    main(
        seeded([attention, multi_head_attention, grouped_query_attention], 24)
        + seeded([rotary, norms, activations, products_with_activations], 16)
        + seeded([linear_attention, gated_delta_net, experts, quantized_layers], 10)
        + seeded([sliding_cache, embeddings, products, causal_convolution], 6),
        __doc__,
    )
