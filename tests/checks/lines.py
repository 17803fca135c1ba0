#!/usr/bin/env python3
"""Sorts, scatters, Fourier transforms, transposed convolutions and random numbers, against NumPy."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from harness import Case, main
from numerics import case

RANDOM = np.random.default_rng(0)


def awkward(dtype: str, *shape: int) -> np.ndarray:
    """Few values, so many ties, with the extremes among them."""
    if np.dtype(dtype).kind == "f":
        largest = np.finfo(dtype).max
        values = [0.0, -0.0, 1, -1, 2.5, largest, -largest, np.inf, -np.inf, np.nan, -np.nan]
    else:
        values = [0, 1, 2, np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).max // 2 + 1]
    return RANDOM.choice(np.array(values, dtype), shape)


def top(name: str, x: np.ndarray, count: int, axis: int, largest: bool) -> Case:
    """A NaN is the greatest element, and ties keep their order in either direction."""
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    order = np.argsort(-ranks if largest else ranks, axis, kind="stable").take(range(count), axis)
    body = f"y, at = TopK<axis = {axis}, largest = {int(largest)}>(named, k)"
    values = np.take_along_axis(x, order, axis)
    return case(f"top_{name}", body, {"named": x}, {"k": np.array([count])}, y=values, at=order)


def tops() -> Iterator[Case]:
    for nth, dtype in enumerate(("f2", "f4", "f8", "i1", "u2", "i4", "u4", "i8", "u8")):
        yield top(dtype, awkward(dtype, 70, 3), 70, 0, largest=nth % 2 == 0)
    yield top("nans_first", awkward("f4", 2, 300), 90, 1, largest=True)
    logits = RANDOM.standard_normal((2, 50_257), "f4")
    yield top("few_of_many", logits, 100, 1, largest=True)
    yield top("rising", np.sort(logits), 3, 1, largest=True)
    yield top("all_of_many", logits.round(2).reshape(-1), logits.size, 0, largest=False)


def scatters() -> Iterator[Case]:
    """Whole numbers add up exactly in any order."""
    ufuncs: dict[str, np.ufunc] = {"add": np.add, "max": np.maximum}
    for dtype, reduction, targets in [("f4", "add", 7), ("i8", "add", 5000), ("u8", "max", 900)]:
        x, at = RANDOM.integers(0, 9, targets).astype(dtype), RANDOM.integers(-7, targets, 50_000)
        updates = RANDOM.integers(-99, 99, at.shape).astype(dtype)
        ufuncs[reduction].at(y := x.copy(), at, updates)
        body = f'y = ScatterElements<reduction = "{reduction}">(named, at, updates)'
        yield case(f"scatter_{dtype}", body, {"named": x, "at": at, "updates": updates}, {}, y=y)


def near(exact: Case, tolerance: float) -> Case:
    """With a tolerance that is relative to the root mean square of its result."""
    return replace(exact, atol=tolerance * float(np.sqrt(np.mean(exact.expected["y"] ** 2))))


def parts(numbers: np.ndarray, dtype: str) -> np.ndarray:
    return np.stack([numbers.real, numbers.imag], -1).astype(dtype)


def transforms() -> Iterator[Case]:
    for length, dtype in [(1, "f4"), (60, "f8"), (1009, "f4"), (37, "f8"), (1 << 16, "f4")]:
        x = RANDOM.standard_normal((2, length, 2)).astype(dtype)
        numbers, tolerance = x.astype("f8") @ [1, 1j], 64 * float(np.finfo(dtype).eps)
        for name, attributes, signal, y in [
            ("fft", "axis = 1", x, parts(np.fft.fft(numbers), dtype)),
            ("ifft", "inverse = 1", x, parts(np.fft.ifft(numbers), dtype)),
            ("rfft", "onesided = 1", x[..., :1], parts(np.fft.rfft(numbers.real), dtype)),
        ]:
            exact = case(f"{name}_{length}", f"y = DFT<{attributes}>(x)", {"x": signal}, {}, y=y)
            yield near(exact, tolerance)
    x = RANDOM.standard_normal((2, 9, 2), "f4")
    for length in (16, 17, 8, 30):
        y = np.fft.irfft(x @ [1, 1j], length)[..., None].astype("f4")
        body = "y = DFT<inverse = 1, onesided = 1>(x, n)"
        yield near(case(f"irfft_{length}", body, {"x": x}, {"n": np.array(length)}, y=y), 1e-5)

    sound, window = RANDOM.standard_normal((2, 3000), "f4"), np.hanning(400).astype("f4")
    frames = np.lib.stride_tricks.sliding_window_view(sound, 400, 1)[:, ::160] * window
    constants = {"last": np.array([2]), "hop": np.array(160), "window": window}
    body, y = "x = Unsqueeze(named, last); y = STFT(x, hop, window)", np.fft.rfft(frames)
    yield near(case("stft", body, {"named": sound}, constants, y=parts(y, "f4")), 1e-5)
    body = "x = Unsqueeze(named, last); y = DFT(x)"
    y = parts(np.fft.fft(sound), "f4")
    yield near(case("fft_named", body, {"named": sound}, {"last": np.array([2])}, y=y), 1e-5)


def phases() -> Iterator[Case]:
    """PyTorch's exported `angle` on the negative real axis and at 0. The bins themselves are exact."""
    body = """z = DFT<onesided = 1>(x); re = Gather<axis = 2>(z, first); im = Gather<axis = 2>(z, second);
        ratio = Div(im, re); slope = Atan(ratio); above = Greater(im, zero); left = Less(re, zero);
        up = Add(slope, pi); down = Sub(slope, pi); turned = Where(above, up, down);
        y = Where(left, turned, slope)"""
    x = np.array([[-1, -1, -1, -1], [-3, 1, 2, -2], [0, 0, 0, 0]], "f4")
    constants = {"first": np.array(0), "second": np.array(1)}
    constants |= {"zero": np.zeros((), "f4"), "pi": np.array(np.pi, "f4")}
    z = np.fft.rfft(x) + 0.0
    y, im = np.angle(z).astype("f4"), z.imag.astype("f4")
    yield replace(case("phase", body, {"x": x[..., None]}, constants, y=y, im=im), rtol=1e-5)


def overlap_adds() -> Iterator[Case]:
    """An infinity in the operand reaches only the results that its own taps do."""
    for size, stride, dilation in [(7, 3, 1), (2, 5, 1), (5, 4, 2), (4, 3, 2), (100, 30, 1)]:
        x = RANDOM.integers(-9, 9, (1, 3, 11)).astype("f4")
        x[0, 0, 4], w = np.inf, RANDOM.integers(1, 9, (3, 2, size)).astype("f4")
        y = np.zeros((1, 2, 10 * stride + (size - 1) * dilation + 1), "f4")
        for tap in range(size):
            y[..., tap * dilation :: stride][..., :11] += np.einsum("bcn,cf->bfn", x, w[..., tap])
        body = f"y = ConvTranspose<strides = [{stride}], dilations = [{dilation}]>(named, w)"
        yield case(f"overlap_add_{size}", body, {"named": x}, {"w": w}, y=y)


def threefry(key: int, count: int, counter: int = 0) -> np.ndarray:
    """Threefry-2x32 with 20 rounds, from the paper of Salmon and others, at `(counter, i)`."""
    words = np.array([0, key, key ^ 0x1BD11BDA], "u4")[:, None]
    a, b = np.full(count, counter, "u4"), np.arange(count, dtype="u4") + words[1]
    for turn, rotation in enumerate([13, 15, 26, 6, 17, 29, 16, 24] * 2 + [13, 15, 26, 6], 1):
        a += b
        b = (b << rotation | b >> 32 - rotation) ^ a
        if turn % 4 == 0:
            a += words[turn // 4 % 3]
            b += words[(turn // 4 + 1) % 3] + turn // 4
    return a ^ b


def draws() -> Iterator[Case]:
    bits, like = threefry(7, 200_000), {"named": np.zeros(200_000, "f4")}
    uniform = ((bits >> 9) / (1 << 23)).astype("f4")
    yield case("uniform", "y = RandomUniformLike<seed = 7.0>(named)", like, {}, y=uniform)
    normal = np.array([NormalDist(1, 2).inv_cdf((own + 0.5) / (1 << 32)) for own in bits], "f4")
    body = "y = RandomNormalLike<seed = 7.0, mean = 1.0, scale = 2.0>(named)"
    yield near(case("normal", body, like, {}, y=normal), 1e-5)
    chances = RANDOM.random(uniform.shape, "f4")
    y = (uniform < chances).astype("f4")
    yield case("bernoulli", "y = Bernoulli<seed = 7.0>(named)", {"named": chances}, {}, y=y)
    constants = {"ratio": np.array(0.75, "f4"), "trains": np.array(True)}
    body, kept = "y, kept = Dropout<seed = 7>(named, ratio, trains)", uniform >= 0.75
    yield case("dropout", body, {"named": chances}, constants, y=chances * 4 * kept, kept=kept)
    y = np.stack([(threefry(7, 4, trip) >> 9) / (1 << 23) for trip in range(3)]).astype("f4")
    draw, rows = "u = RandomUniform<seed = 7.0, shape = [4]>()", {"named": np.zeros(3, "f4")}
    body = f"y = Scan<num_scan_inputs = 1, body = b (float r) => (float[4] u) {{ {draw} }}>(named)"
    yield case("draws_in_a_scan", body, rows, {}, y=y)
    body = f"b (int64 i, bool go) => (bool on, float[4] u) {{ on = Identity(go) {draw} }}"
    yield case(
        "draws_in_a_loop",
        f"y = Loop<body = {body}>(n, go)",
        {"n": np.array(3)},
        {"go": np.array(True)},
        y=y,
    )
    logits = RANDOM.standard_normal((20, 100), "f4")
    noise = -np.log(-np.log(uniform[:10_000].astype("f8") + 2**-24)).reshape(20, 5, 100)
    body = "y = Multinomial<seed = 7.0, sample_size = 5, dtype = 7>(named)"
    yield case("multinomial", body, {"named": logits}, {}, y=(logits[:, None] + noise).argmax(-1))


if __name__ == "__main__":
    main([*tops(), *scatters(), *transforms(), *phases(), *overlap_adds(), *draws()], __doc__)
