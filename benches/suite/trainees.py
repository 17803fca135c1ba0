"""The models of the training benchmark, each written once for PyTorch and JAX."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]
BATCHES = 4


def for_torch() -> SimpleNamespace:
    import torch.nn.functional as f

    return SimpleNamespace(
        relu=f.relu,
        gelu=f.gelu,
        linear=f.linear,
        embedding=f.embedding,
        layer_norm=lambda x, gain, bias: f.layer_norm(x, (int(x.shape[-1]),), gain, bias),
        batch_norm=lambda x, gain, bias: f.batch_norm(x, None, None, gain, bias, training=True),
        conv=lambda x, w, stride: f.conv2d(x, w, None, stride, int(w.shape[-1]) // 2),
        attention=lambda *qkv: f.scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in qkv), is_causal=True
        ).transpose(1, 2),
        cross_entropy=f.cross_entropy,
    )


def for_jax() -> SimpleNamespace:
    import jax
    import jax.numpy as jnp

    def normed(x: Any, axes: tuple[int, ...]) -> Any:
        return jax.nn.standardize(x, axes, epsilon=1e-5, algorithm="stable")

    return SimpleNamespace(
        relu=jax.nn.relu,
        gelu=lambda x: jax.nn.gelu(x, approximate=False),
        linear=lambda x, w, bias: x @ w.T + bias,
        embedding=lambda ids, table: table[ids],
        layer_norm=lambda x, gain, bias: normed(x, (-1,)) * gain + bias,
        batch_norm=lambda x, gain, bias: (
            normed(x, (0, 2, 3)) * gain[:, None, None] + bias[:, None, None]
        ),
        conv=lambda x, w, stride: jax.lax.conv(
            jnp.pad(x, [(0, 0)] * 2 + [(w.shape[-1] // 2,) * 2] * 2), w, (stride,) * 2, "VALID"
        ),
        attention=lambda q, k, v: jax.nn.dot_product_attention(q, k, v, is_causal=True),
        cross_entropy=lambda logits, labels: (
            -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()
        ),
    )


class Weights:
    """Seeded weights, made by name."""

    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.arrays: Arrays = {}

    def add(self, name: str, *shape: int) -> None:
        deviation = 1 / math.sqrt(math.prod(shape[1:]))
        self.arrays[name] = self.random.standard_normal(shape, np.float32) * np.float32(deviation)

    def add_biased(self, name: str, size: int, *inputs: int) -> None:
        """A linear layer, or with no `inputs`, a norm."""
        self.add(f"{name}_w", size, *inputs)
        self.arrays[f"{name}_b"] = self.random.standard_normal(size, np.float32) / 50
        if not inputs:
            self.arrays[f"{name}_w"] = 1 + self.arrays[f"{name}_w"] / 50

    def floats(self, *shape: int) -> np.ndarray:
        return self.random.standard_normal((BATCHES, *shape), np.float32)

    def labels(self, count: int, *shape: int) -> np.ndarray:
        return self.random.integers(0, count, (BATCHES, *shape))


@dataclass
class Trainee:
    weights: Arrays
    x: np.ndarray
    labels: np.ndarray
    logits: Callable[[Any, Any, Any], Any]

    def loss(self, ops: Any, weights: Any, x: Any, labels: Any) -> Any:
        return ops.cross_entropy(self.logits(ops, weights, x), labels)


def pair(weights: Any, name: str) -> tuple[Any, Any]:
    return weights[f"{name}_w"], weights[f"{name}_b"]


def mlp(batch: int, width: int) -> Trainee:
    made, sizes = Weights(), (784, width, width, width, 10)
    for layer in range(4):
        made.add_biased(f"l{layer}", sizes[layer + 1], sizes[layer])

    def logits(ops: Any, w: Any, x: Any) -> Any:
        for layer in range(3):
            x = ops.relu(ops.linear(x, *pair(w, f"l{layer}")))
        return ops.linear(x, *pair(w, "l3"))

    return Trainee(made.arrays, made.floats(batch, 784), made.labels(10, batch), logits)


def transformer(batch: int, length: int, width: int, words: int) -> Trainee:
    made = Weights()
    made.add("words", words, width)
    made.add("places", length, width)
    for layer in range(4):
        for name in ("q", "k", "v", "out"):
            made.add_biased(f"{name}{layer}", width, width)
        made.add_biased(f"up{layer}", 4 * width, width)
        made.add_biased(f"down{layer}", width, 4 * width)
        made.add_biased(f"first{layer}", width)
        made.add_biased(f"second{layer}", width)
    made.add_biased("last", width)
    made.add_biased("head", words, width)

    def logits(ops: Any, w: Any, ids: Any) -> Any:
        x = ops.embedding(ids, w["words"]) + w["places"]
        for layer in range(4):
            normed = ops.layer_norm(x, *pair(w, f"first{layer}"))
            qkv = (ops.linear(normed, *pair(w, f"{name}{layer}")) for name in "qkv")
            attended = ops.attention(*(x.reshape(batch, length, -1, 64) for x in qkv))
            x = x + ops.linear(attended.reshape(batch, length, width), *pair(w, f"out{layer}"))
            normed = ops.layer_norm(x, *pair(w, f"second{layer}"))
            hidden = ops.gelu(ops.linear(normed, *pair(w, f"up{layer}")))
            x = x + ops.linear(hidden, *pair(w, f"down{layer}"))
        return ops.linear(ops.layer_norm(x, *pair(w, "last")), *pair(w, "head")).reshape(-1, words)

    ids = made.labels(words, batch, length)
    return Trainee(made.arrays, ids, made.labels(words, batch * length), logits)


def resnet(batch: int, width: int) -> Trainee:
    """Three stages of two basic blocks, on images of 32 by 32."""
    made = Weights()
    blocks = [(width << stage, 2 if stage and not n else 1) for stage in range(3) for n in range(2)]

    def add(name: str, filters: int, channels: int, size: int) -> None:
        made.add(name, filters, channels, size, size)
        made.add_biased(name, filters)

    add("stem", width, 3, 3)
    for block, (filters, stride) in enumerate(blocks):
        add(f"first{block}", filters, filters // stride, 3)
        add(f"second{block}", filters, filters, 3)
        if stride > 1:
            add(f"skip{block}", filters, filters // stride, 1)
    made.add_biased("head", 10, 4 * width)

    def logits(ops: Any, w: Any, x: Any) -> Any:
        def layer(name: str, x: Any, stride: int) -> Any:
            return ops.batch_norm(ops.conv(x, w[name], stride), *pair(w, name))

        x = ops.relu(layer("stem", x, 1))
        for block, (_, stride) in enumerate(blocks):
            inner = layer(f"second{block}", ops.relu(layer(f"first{block}", x, stride)), 1)
            x = ops.relu(inner + (layer(f"skip{block}", x, stride) if stride > 1 else x))
        return ops.linear(x.mean((2, 3)), *pair(w, "head"))

    return Trainee(made.arrays, made.floats(batch, 3, 32, 32), made.labels(10, batch), logits)


TRAINEES: dict[str, tuple[Callable[..., Trainee], dict[str, tuple[int, ...]]]] = {
    "mlp": (mlp, {"tiny": (8, 32), "cpu": (256, 1024), "gpu": (2048, 4096)}),
    "transformer": (
        transformer,
        {"tiny": (2, 16, 64, 50), "cpu": (8, 128, 256, 4096), "gpu": (16, 512, 512, 8192)},
    ),
    "resnet": (resnet, {"tiny": (4, 4), "cpu": (32, 32), "gpu": (256, 64)}),
}
