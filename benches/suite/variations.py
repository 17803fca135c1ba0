"""Other graphs of the suite's kinds, at odd sizes: a guard against being fast on the suite alone.

They run only when asked for: `compare.py cpu --only odd_fusion,odd_matmul`.
"""

from typing import Any

from workloads import Array, gelu, workload


@workload(
    "odd_fusion",
    lambda n, g, c: [(n, g, c), (g, 1)],
    ("gain",),
    cpu=(7, 31, 12289),
    gpu=(61, 31, 32771),
)
def group_norm_silu(xp: Any, x: Array, gain: Array) -> list[Array]:
    centred = x - xp.mean(x, -1)
    h = centred / xp.sqrt(xp.mean(centred * centred, -1) + 1e-5) * gain
    return [h * xp.sigmoid(h)]


@workload("odd_fusion", lambda r: [(r, 7)], cpu=(300_007,), gpu=(8_000_009,))
def short_softmax(xp: Any, x: Array) -> list[Array]:
    return [xp.softmax(x * 3.0)]


@workload("odd_fusion", lambda r: [(r, 100_003)], cpu=(29,), gpu=(601,))
def long_softmax(xp: Any, x: Array) -> list[Array]:
    return [xp.softmax(x * 3.0)]


@workload("odd_fusion", lambda r, c: [(r, c), (c, r)], cpu=(1531, 2039), gpu=(7001, 8191))
def transposed_sum(xp: Any, a: Array, b: Array) -> list[Array]:
    return [xp.tanh(xp.permute(a, (1, 0)) + b)]


@workload("odd_fusion", lambda n: [(n, n + 2, n + 6)], cpu=(131,), gpu=(401,))
def laplace_3d(xp: Any, u: Array) -> list[Array]:
    mid = u[1:-1, 1:-1, 1:-1]
    around = u[:-2, 1:-1, 1:-1] + u[2:, 1:-1, 1:-1] + u[1:-1, :-2, 1:-1] + u[1:-1, 2:, 1:-1]
    return [mid + 0.1 * (around + u[1:-1, 1:-1, :-2] + u[1:-1, 1:-1, 2:] - 6.0 * mid)]


@workload("odd_fusion", lambda r: [(r, 769)] * 2, cpu=(4099,), gpu=(65_537,))
def cosine_similarity(xp: Any, a: Array, b: Array) -> list[Array]:
    return [xp.sum(a * b, -1) / xp.sqrt(xp.sum(a * a, -1) * xp.sum(b * b, -1))]


@workload("odd_fusion", lambda r, c: [(r, c)] * 2, cpu=(8191, 383), gpu=(65_521, 1021))
def logistic_loss(xp: Any, score: Array, label: Array) -> list[Array]:
    return [xp.mean(xp.log(1.0 + xp.exp(score)) - label * score, 0)]


@workload("odd_fusion", lambda n: [(n, 1, 5), (1, n + 10, 5)], cpu=(1021,), gpu=(8191,))
def pairwise_distance(xp: Any, a: Array, b: Array) -> list[Array]:
    return [xp.sum(xp.abs(a - b), -1)]


@workload("odd_fusion", lambda n: [(n, 3)], cpu=(900_001,), gpu=(20_000_003,))
def unit_vectors(xp: Any, x: Array) -> list[Array]:
    return [x / xp.sqrt(xp.sum(x * x, -1))]


@workload("odd_fusion", lambda n: [(n, 2)] * 2, cpu=(1_000_003,), gpu=(24_000_001,))
def complex_product(xp: Any, x: Array, y: Array) -> list[Array]:
    a, b, c, d = x[:, :1], x[:, 1:], y[:, :1], y[:, 1:]
    return [xp.concat([a * c - b * d, a * d + b * c], -1)]


@workload(
    "odd_matmul",
    lambda r, c, w: [(r, c), (c, w), (c, w), (w, c)],
    ("gate", "up", "down"),
    cpu=(197, 509, 1357),
    gpu=(6007, 1021, 2731),
)
def gated_mlp(xp: Any, x: Array, gate: Array, up: Array, down: Array) -> list[Array]:
    return [(gelu(xp, x @ gate) * (x @ up)) @ down]


@workload(
    "odd_matmul",
    lambda b, r, k, c: [(b, r, k), (b, k, c)],
    cpu=(13, 211, 177, 199),
    gpu=(97, 523, 377, 499),
)
def batched_product(xp: Any, a: Array, b: Array) -> list[Array]:
    return [xp.tanh(a @ b * 0.1)]


@workload("odd_matmul", lambda r, c: [(r, c), (r, c + 30)], cpu=(3001, 307), gpu=(30_011, 1531))
def weight_gradient(xp: Any, x: Array, error: Array) -> list[Array]:
    return [xp.permute(x, (1, 0)) @ error]


@workload(
    "odd_matmul",
    lambda b, q, k: [(b, 7, q, 72), (b, 7, k, 72), (b, 7, k, 72)],
    cpu=(3, 333, 401),
    gpu=(11, 1777, 2003),
)
def cross_attention(xp: Any, q: Array, k: Array, v: Array) -> list[Array]:
    return [xp.attention(q, k, v)]


@workload("odd_matmul", lambda c, w: [(3, c), (c, w)], ("w",), cpu=(2039, 9001), gpu=(4093, 32_003))
def three_rows(xp: Any, x: Array, w: Array) -> list[Array]:
    return [xp.sigmoid(x @ w)]


@workload("odd_matmul", lambda c, w: [(1, c), (c, w)], cpu=(3001, 4099), gpu=(9001, 14_009))
def vector_matrix(xp: Any, x: Array, matrix: Array) -> list[Array]:
    return [x @ matrix]


@workload("odd_matmul", lambda n, c: [(11, c), (n, c)], cpu=(4099, 2039), gpu=(60_013, 2039))
def query_scores(xp: Any, queries: Array, items: Array) -> list[Array]:
    return [queries @ xp.permute(items, (1, 0))]


@workload("odd_matmul", lambda n: [(n, 3), (3, 3)], ("turn",), cpu=(500_009,), gpu=(20_000_003,))
def turned_points(xp: Any, points: Array, turn: Array) -> list[Array]:
    return [points @ turn]


@workload("odd_matmul", lambda b, n: [(b, n, n)] * 2, cpu=(4001, 17), gpu=(150_001, 17))
def small_products(xp: Any, a: Array, b: Array) -> list[Array]:
    return [a @ b]
