#!/usr/bin/env python3
"""Single ONNX operators at the sizes that models use them, beside ONNX Runtime on the CPU.

One slow operator can be most of a model's time, so the figure that matters is the worst.

    cliffs.py --pleach target/release/pleach           # the usual cases
    cliffs.py --pleach target/release/pleach --wide    # other operators and sizes
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from numpy.typing import ArrayLike

from rounds import spread, summary, time_turn

RANDOM = np.random.default_rng(0)


@dataclass(frozen=True)
class Case:
    """`body` is nodes in ONNX's syntax that give `y`. The first axis of `named` inputs is free."""

    name: str
    body: str
    inputs: dict[str, np.ndarray]
    constants: dict[str, ArrayLike] = field(default_factory=dict)
    named: tuple[str, ...] = ()

    def model(self) -> onnx.ModelProto:
        text = f'<ir_version: 10, opset_import: ["" : 21]> g () => () {{ {self.body} }}'
        model = onnx.parser.parse_model(text)
        for key, array in self.inputs.items():
            shape = [f"{key}_0", *array.shape[1:]] if key in self.named else array.shape
            kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            model.graph.input.append(onnx.helper.make_tensor_value_info(key, kind, shape))
        for key, value in self.constants.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), key))
        model.graph.output.append(onnx.helper.make_empty_tensor_value_info("y"))
        return model


def noise(*shape: int, scale: float = 1) -> np.ndarray:
    return RANDOM.standard_normal(shape, np.float32) * np.float32(scale)


def indices(limit: int, *shape: int) -> np.ndarray:
    return RANDOM.integers(0, limit, shape)


def boxes(count: int) -> np.ndarray:
    corners = RANDOM.random((count, 2), np.float32) * 560
    return np.hstack([corners, corners + 20 + RANDOM.random((count, 2), np.float32) * 60])


def f32(value: ArrayLike) -> np.ndarray:
    return np.array(value, np.float32)


def cases() -> list[Case]:
    picture = {"x": noise(1, 64, 112, 112)}
    lstm = {"w": noise(2, 1024, 128, scale=0.05), "r": noise(2, 1024, 256, scale=0.05)}
    gru = {"w": noise(1, 192, 40, scale=0.1), "r": noise(1, 192, 64, scale=0.1)}
    loop = """y = Loop(trips, , x)<body = b (int64 i, bool go, float[64, 64] u)
        => (bool on, float[64, 64] v) { on = Identity(go) p = MatMul(u, w) v = Tanh(p) }>"""
    return [
        Case("top_300", "y, at = TopK(x, k)", {"x": noise(1, 24000)}, {"k": [300]}),
        Case("top_5_named", "y, at = TopK(x, k)", {"x": noise(128000)}, {"k": [5]}, ("x",)),
        Case("sort_rows", "y, at = TopK(x, k)", {"x": noise(64, 4096)}, {"k": [4096]}),
        Case(
            "lstm_named",
            'y = LSTM<hidden_size = 256, direction = "bidirectional">(x, w, r)',
            {"x": noise(1000, 1, 128)},
            {**lstm},
            ("x",),
        ),
        Case("gru_long", "y = GRU<hidden_size = 64>(x, w, r)", {"x": noise(20000, 1, 40)}, {**gru}),
        Case("loop", loop, {"x": noise(64, 64)}, {"trips": 500, "w": noise(64, 64, scale=0.125)}),
        Case("non_zero", "m = Greater(x, c) y = NonZero(m)", picture, {"c": f32(2)}),
        Case(
            "suppression",
            "y = NonMaxSuppression(b, s, most, overlap, least)",
            {"b": boxes(8400)[None], "s": noise(1, 80, 8400)},
            {"most": [100], "overlap": f32([0.5]), "least": f32([2.5])},
        ),
        Case(
            "stft",
            "y = STFT(x, hop, window)",
            {"x": noise(1, 160000, 1)},
            {"hop": 160, "window": f32(np.hanning(400))},
        ),
        Case(
            "overlap_add",
            "y = ConvTranspose<strides = [300]>(x, w)",
            {"x": noise(1, 513, 20)},
            {"w": noise(513, 1, 1024)},
        ),
        Case(
            "upsampling_convolution",
            "y = ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w)",
            picture,
            {"w": noise(64, 32, 3, 3)},
        ),
        Case(
            "depthwise",
            "y = Conv<group = 64, pads = [2, 2, 2, 2]>(x, w)",
            picture,
            {"w": noise(64, 1, 5, 5)},
        ),
        Case(
            "narrow_groups",
            "y = Conv<group = 16, pads = [1, 1, 1, 1]>(x, w)",
            picture,
            {"w": noise(64, 4, 3, 3)},
        ),
        Case("pool", "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2]>(x)", picture),
        Case("resize", 'y = Resize<mode = "linear">(x, , s)', picture, {"s": f32([1, 1, 2, 2])}),
        Case("warp", "y = GridSample(x, g)", picture | {"g": noise(1, 112, 112, 2, scale=0.4)}),
        Case(
            "scatter_add",
            'y = ScatterElements<reduction = "add">(x, i, u)',
            {"x": noise(4096), "i": indices(4096, 1 << 20), "u": noise(1 << 20)},
        ),
        Case(
            "take_along_rows",
            "y = GatherElements<axis = 1>(x, i)",
            {"x": noise(512, 2048), "i": indices(2048, 512, 2048)},
        ),
        Case("running_sum", "y = CumSum(x, axis)", {"x": abs(noise(8, 1 << 17))}, {"axis": 1}),
        Case("arg_max", "y = ArgMax<axis = 1>(x)", {"x": noise(16, 128000)}),
        Case(
            "double_product",
            "p = MatMul(x, w) y = Relu(p)",
            {"x": noise(512, 512).astype("f8")},
            {"w": noise(512, 512).astype("f8")},
        ),
    ]


def wider_cases() -> list[Case]:
    maps, tokens = {"x": noise(1, 96, 56, 56)}, {"x": noise(8, 128, 768)}
    sound, table = {"x": noise(1, 128, 4000)}, {"x": noise(20000, 64)}

    def conv(name: str, operator: str, x: dict[str, np.ndarray], *weights: int) -> Case:
        return Case(name, f"y = {operator}(x, w)", x, {"w": noise(*weights)})

    def scatter(name: str, how: str, targets: int, count: int, width: int) -> Case:
        inputs = {"x": noise(targets, width), "i": indices(targets, count, 1)}
        body = f'y = ScatterND<reduction = "{how}">(x, i, u)'
        return Case(name, body, inputs | {"u": noise(count, width)})

    def top(name: str, x: np.ndarray, count: int, axis: int = -1) -> Case:
        return Case(name, f"y, at = TopK<axis = {axis}>(x, k)", {"x": x}, {"k": [count]})

    def resize(name: str, mode: str, scale: float) -> Case:
        scales = f32([1, 1, scale, scale])
        return Case(name, f'y = Resize<mode = "{mode}">(x, , s)', maps, {"s": scales})

    def pool(name: str, kind: str, x: np.ndarray, size: int, stride: int, pad: int = 0) -> Case:
        axes = x.ndim - 2
        window = f"kernel_shape = {[size] * axes}, strides = {[stride] * axes}"
        return Case(name, f"y = {kind}Pool<{window}, pads = {[pad] * 2 * axes}>(x)", {"x": x})

    def recurrent(name: str, kind: str, steps: int, batch: int, width: int, more: str = "") -> Case:
        gates = {"RNN": 1, "GRU": 3, "LSTM": 4}[kind] * width
        weights = {key: noise(1, gates, width, scale=width**-0.5 / 2) for key in "wr"}
        body = f"y = {kind}<hidden_size = {width}{more}>(x, w, r, b)"
        x = noise(steps, batch, width)
        return Case(name, body, {"x": x}, {**weights, "b": noise(1, 2 * gates, scale=0.1)})

    def reduce(name: str, kind: str, x: np.ndarray, *axes: int) -> Case:
        return Case(name, f"y = Reduce{kind}(x, axes)", {"x": x}, {"axes": axes})

    def suppress(name: str, count: int, classes: int, most: int) -> Case:
        inputs = {"b": boxes(count)[None], "s": noise(1, classes, count)}
        body = "y = NonMaxSuppression(b, s, most, overlap)"
        return Case(name, body, inputs, {"most": [most], "overlap": f32([0.5])})

    small, photo = noise(1, 512, 14, 14), noise(1, 3, 480, 640)
    return [
        pool("halving_pool", "Max", noise(1, 64, 112, 112), 2, 2),
        pool("halving_mean", "Average", noise(1, 64, 112, 112), 2, 2),
        pool("padded_pool", "Max", noise(1, 64, 112, 112), 3, 2, 1),
        pool("pyramid_pool", "Max", noise(1, 256, 20, 20), 5, 1, 2),
        pool("wide_mean", "Average", noise(1, 32, 64, 64), 9, 1, 4),
        pool("small_pool", "Max", small, 3, 1, 1),
        pool("sound_pool", "Max", sound["x"], 4, 4),
        pool("volume_pool", "Max", noise(1, 16, 16, 56, 56), 3, 2, 1),
        recurrent("rnn_narrow", "RNN", 2000, 1, 32),
        recurrent("gru_of_pytorch", "GRU", 500, 1, 128, ", linear_before_reset = 1"),
        recurrent("gru_batch", "GRU", 100, 16, 128),
        recurrent("lstm_narrow", "LSTM", 2000, 1, 64),
        recurrent("lstm_batch", "LSTM", 50, 32, 256),
        recurrent("lstm_wide", "LSTM", 50, 4, 512),
        reduce("mean_of_pairs", "Mean", noise(400000, 2), 1),
        reduce("sum_of_middle", "Sum", noise(512, 100, 12), 1),
        reduce("max_of_columns", "Max", table["x"], 0),
        reduce("sum_of_ends", "Sum", noise(64, 96, 49), 0, 2),
        reduce("norm_of_all", "L2", table["x"], 0, 1),
        reduce("log_sum_exp", "LogSumExp", noise(4000, 80), 1),
        suppress("proposals", 3000, 1, 1000),
        suppress("all_classes", 1000, 20, 100),
        conv(
            "depthwise_small", "Conv<group = 512, pads = [1, 1, 1, 1]>", {"x": small}, 512, 1, 3, 3
        ),
        conv(
            "depthwise_halving",
            "Conv<group = 96, strides = [2, 2], pads = [2, 2, 2, 2]>",
            maps,
            *(96, 1, 5, 5),
        ),
        conv("blur", "Conv<group = 3, pads = [5, 5, 5, 5]>", {"x": photo}, 3, 1, 11, 11),
        Case(
            "thumbnail",
            'y = Resize<mode = "linear">(x, , , s)',
            {"x": photo},
            {"s": [1, 3, 224, 224]},
        ),
        Case(
            "smooth_thumbnail",
            'y = Resize<mode = "linear", antialias = 1>(x, , , s)',
            {"x": photo},
            {"s": [1, 3, 224, 224]},
        ),
        Case(
            "small_doubled",
            'y = Resize<mode = "linear">(x, , s)',
            {"x": small},
            {"s": f32([1, 1, 2, 2])},
        ),
        resize("nearest_odd", "nearest", 1.7),
        Case("elements", "y = Gather(x, i)", {"x": noise(50000), "i": indices(50000, 400000)}),
        Case("channels", "y = Gather<axis = 1>(x, i)", maps | {"i": indices(96, 96)}),
        Case("take_down", "y = GatherElements(x, i)", table | {"i": indices(20000, 5000, 64)}),
        Case(
            "every_other",
            "y = Slice(x, a, b, c, d)",
            maps,
            {"a": [0, 0], "b": [56, 56], "c": [2, 3], "d": [2, 2]},
        ),
        Case(
            "compress",
            "m = Greater(k, c) y = Compress<axis = 0>(x, m)",
            table | {"k": noise(20000)},
            {"c": f32(0)},
        ),
        Case(
            "instance_norm",
            "y = InstanceNormalization(x, g, b)",
            maps,
            {"g": noise(96), "b": noise(96)},
        ),
        Case("response_norm", "y = LRN<size = 5>(x)", maps),
        Case("short_softmax", "y = Softmax(x)", {"x": noise(100000, 3)}),
        top("top_1", noise(64, 32000), 1),
        top("top_2_of_8", noise(32768, 8), 2),
        top("top_of_columns", noise(2000, 256), 10, axis=0),
        top("top_of_rising", np.sort(noise(4, 100000)), 50),
        top("sort_long", noise(1 << 20), 1 << 20),
        top("sort_integers", indices(1000, 256, 1000), 1000),
        scatter("embedding_gradient", "add", 8000, 4096, 256),
        scatter("segment_sum", "add", 5000, 200000, 16),
        scatter("segment_max", "max", 5000, 500000, 1),
        scatter("scatter_rows", "none", 50000, 20000, 32),
        Case("fft_rows", "y = DFT(x)", {"x": noise(256, 1024, 2)}),
        Case("fft_prime", "y = DFT(x)", {"x": noise(40, 1009, 2)}),
        Case("fft_columns", "y = DFT<onesided = 1>(x, , a)", {"x": noise(512, 64, 1)}, {"a": 0}),
        conv(
            "doubling", "ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>", maps, 96, 48, 4, 4
        ),
        conv("vocoder", "ConvTranspose<strides = [5], pads = [3, 3]>", sound, 128, 64, 11),
        conv("depthwise_up", "ConvTranspose<strides = [2], group = 128>", sound, 128, 1, 3),
        conv("depthwise_3", "Conv<group = 96, pads = [1, 1, 1, 1]>", maps, 96, 1, 3, 3),
        conv("depthwise_7", "Conv<group = 96, pads = [3, 3, 3, 3]>", maps, 96, 1, 7, 7),
        conv("depthwise_strided", "Conv<group = 96, strides = [2, 2]>", maps, 96, 1, 3, 3),
        conv("depthwise_long", "Conv<group = 128, pads = [15, 15]>", sound, 128, 1, 31),
        conv("groups_of_8", "Conv<group = 12, pads = [1, 1, 1, 1]>", maps, 96, 8, 3, 3),
        conv("pointwise", "Conv", maps, 24, 96, 1, 1),
        conv("one_filter", "Conv<pads = [3, 3]>", sound, 1, 128, 7),
        conv("dilated", "Conv<dilations = [5], pads = [15, 15]>", sound, 128, 128, 7),
        conv("first_layer", "Conv<strides = [2, 2]>", {"x": noise(1, 3, 224, 224)}, 32, 3, 3, 3),
        conv("volume", "Conv", {"x": noise(1, 8, 24, 32, 32)}, 16, 8, 3, 3, 3),
        Case("mean_pool", "y = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x)", maps),
        Case("wide_pool", "y = MaxPool<kernel_shape = [13, 13], pads = [6, 6, 6, 6]>(x)", maps),
        Case("global_pool", "y = GlobalAveragePool(x)", maps),
        resize("nearest", "nearest", 2),
        resize("shrink", "linear", 0.6),
        resize("cubic", "cubic", 2),
        Case("shuffle", 'y = DepthToSpace<blocksize = 2, mode = "CRD">(x)', maps),
        Case("reflect", 'y = Pad<mode = "reflect">(x, p)', maps, {"p": [0, 0, 2, 2] * 2}),
        Case("transpose", "y = Transpose<perm = [0, 2, 3, 1]>(x)", maps),
        Case("tile", "y = Tile(x, r)", {"x": noise(300, 7)}, {"r": [20, 30]}),
        Case("rows", "y = Gather(x, i)", table | {"i": indices(20000, 30000)}),
        Case("columns", "y = Gather<axis = 1>(x, i)", table | {"i": indices(64, 40)}),
        Case("pairs", "y = GatherND(x, i)", table | {"i": indices(64, 500000, 2)}),
        Case(
            "one_hot",
            "y = OneHot(i, n, v)",
            {"i": indices(999, 2000)},
            {"n": 999, "v": f32([0, 1])},
        ),
        Case("sum_down", "y = CumSum(x, axis)", table, {"axis": 0}),
        Case("arg_max_of_channels", "y = ArgMax<axis = 1>(x)", maps),
        Case("softmax_of_channels", "y = Softmax<axis = 1>(x)", maps),
        Case("gram", 'y = Einsum<equation = "bic,bjc->bij">(x, x)', tokens),
        Case("power", "a = Abs(x) y = Pow(a, p)", tokens, {"p": f32(0.3)}),
        Case("remainder", "y = Mod(i, n)", {"i": indices(1 << 40, 1 << 19)}, {"n": 1000}),
    ]


def time_onnx_runtime(path: Path, options: onnxruntime.SessionOptions, case: Case) -> float:
    """The session ends here, so that its threads do not spin while Pleach is timed."""
    session = onnxruntime.InferenceSession(path, options)
    return time_turn(lambda: session.run(None, case.inputs), lambda _: None)


def ratio(case: Case, pleach: str, folder: Path) -> tuple[float, str]:
    onnx.save(case.model(), path := folder / "model.onnx")
    options = onnxruntime.SessionOptions()
    # On several threads, its scatters lose updates to the same place.
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    (want,) = onnxruntime.InferenceSession(path, options).run(None, case.inputs)
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    peer = time_onnx_runtime(path, options, case)

    command = [pleach, "bench", str(path), "--json", "--device", "cpu"]
    command += ["--cache-dir", str(folder / "cache"), "--output-dir", str(folder)]
    for key, array in case.inputs.items():
        np.save(folder / f"{key}.npy", array)
        command += ["--input", f"{key}={folder / key}.npy"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
    except subprocess.SubprocessError as failure:
        return 0, f"ort {peer:.3g} ms; {getattr(failure, 'stderr', None) or 'no result in 30 s'}"
    report, got = json.loads(done.stdout), np.load(folder / "y.npy")
    if got.shape != want.shape or not np.linalg.norm(got - want) <= 1e-3 * np.linalg.norm(want):
        return 0, "wrong"
    if not report["kernels"]:
        return 0, "computed at import, so not timed"
    first = f"first result {report['first_result_ms']:.0f} ms"
    return peer / report["median_ms"], f"ort {peer:.3g} ms, {report['median_ms']:.3g} ms, {first}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pleach", required=True, help="path of the pleach binary")
    parser.add_argument("--only", default="", help="a regular expression on case names")
    parser.add_argument("--wide", action="store_true", help="time the wider set of cases")
    parser.add_argument("--rounds", type=int, default=1, help="the turns that each engine takes")
    args = parser.parse_args()
    all_cases, ratios = wider_cases() if args.wide else cases(), []
    for case in (case for case in all_cases if re.search(args.only, case.name)):
        with tempfile.TemporaryDirectory() as folder:
            own, notes = zip(
                *(ratio(case, args.pleach, Path(folder)) for _ in range(args.rounds)), strict=True
            )
        print(f"{case.name:24}{spread(own)}  {' '.join(notes[0].split())[:110]}", flush=True)
        ratios.append(own)
    mean, worst = summary(ratios)
    print(f"operators: geomean {mean}, worst {worst:.2f}")


if __name__ == "__main__":
    main()
