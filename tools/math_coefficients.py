#!/usr/bin/env python3
"""Derives the constants of the math functions. Needs mpmath and rustfmt.

    python3 tools/math_coefficients.py | rustfmt > kernel/src/math/coefficients.rs

Each polynomial is a minimax fit, found by Remez's exchange on a grid. Its error is weighted so that
it is the relative error of the whole function that the polynomial is part of.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

import mpmath as mp
from mpmath import mpf

GRID_POINTS = 500
MAX_EXCHANGES = 40
ERF_SATURATION = 4.0
# Near 0 this puts erf's `A` and `B` just below powers of two, where rounding them costs least.
ERF_SCALE = 1.75
mp.mp.prec = 200

Function = Callable[[mpf], mpf]


def grid(low: mpf, high: mpf) -> list[mpf]:
    """Chebyshev nodes, which crowd at the ends as the error's peaks do, but never touch them."""
    angles = (mp.pi * (k + 0.5) / GRID_POINTS for k in range(GRID_POINTS))
    return [low + (high - low) * (1 - mp.cos(angle)) / 2 for angle in angles]


def minimax(rows: Sequence[list[mpf]], targets: Sequence[mpf]) -> tuple[list[mpf], mpf]:
    """The `c` with the least greatest `|row . c - target|`, and that error."""
    unknowns = len(rows[0])
    peaks = [(2 * k + 1) * len(rows) // (2 * unknowns + 2) for k in range(unknowns + 1)]
    for _ in range(MAX_EXCHANGES):
        system = [[*rows[at], (-1) ** k] for k, at in enumerate(peaks)]
        *solution, level = mp.lu_solve(system, [targets[at] for at in peaks])
        errors = [mp.fdot(row, solution) - target for row, target in zip(rows, targets)]
        sizes = [abs(error) for error in errors]
        if max(sizes) < abs(level) * 1.001:
            return solution, max(sizes)
        runs = groupby(range(len(rows)), key=[error > 0 for error in errors].__getitem__)
        peaks = [max(run, key=sizes.__getitem__) for _, run in runs]
        while len(peaks) > unknowns + 1:
            peaks.pop(0 if sizes[peaks[0]] < sizes[peaks[-1]] else -1)
    raise ArithmeticError("the exchange did not converge")


@dataclass
class Fit:
    """`P(t)` close to `function(t)`, where an error in `P` counts `weight(t)` times."""

    name: str
    formula: str
    interval: tuple[mpf, mpf]
    degrees: tuple[int, int]
    function: Function
    weight: Function

    def solve(self, degree: int) -> tuple[list[mpf], mpf]:
        points = [(t, abs(self.weight(t))) for t in grid(*self.interval)]
        rows = [[weight * t**k for k in range(degree + 1)] for t, weight in points]
        return minimax(rows, [weight * self.function(t) for t, weight in points])


def from_one(
    name: str, formula: str, interval: tuple[mpf, mpf], degrees: tuple[int, int], whole: Function
) -> Fit:
    """`1 + t P(t)` close to `whole(t)`, so that the value at 0 is exact."""
    return Fit(
        name, formula, interval, degrees, lambda t: (whole(t) - 1) / t, lambda t: t / whole(t)
    )


def odd(name: str, function: Function, reach: mpf, degrees: tuple[int, int]) -> Fit:
    formula = f"{name.partition('_')[0].lower()} x = x + x³ P(x²) for |x| ≤ {mp.nstr(reach, 3)}"
    return from_one(
        name, formula, (0, reach**2), degrees, lambda z: function(mp.sqrt(z)) / mp.sqrt(z)
    )


def fits() -> list[Fit]:
    def erf_over_x(z: mpf) -> mpf:
        return mp.erf(mp.sqrt(z)) / mp.sqrt(z)

    half_octave = mp.ln2 / 2
    return [
        from_one("EXP", "exp r = 1 + r P(r) for 0 ≤ r ≤ ln 2", (0, +mp.ln2), (4, 10), mp.exp),
        from_one(
            "EXPM1",
            "expm1 r = r + r² P(r) for |r| ≤ ln 2 / 2",
            (-half_octave, half_octave * 1.001),
            (4, 9),
            lambda r: mp.expm1(r) / r,
        ),
        from_one(
            "LOG",
            "log1p f = f + f² P(f) for √½ ≤ 1 + f ≤ √2",
            (mp.sqrt(0.5) - 1, mp.sqrt(2) - 1),
            (7, 19),
            lambda f: mp.log1p(f) / f,
        ),
        odd("SIN", mp.sin, mpf(1), (2, 6)),
        from_one(
            "COS", "cos x = 1 + x² P(x²) for |x| ≤ 1", (0, 1), (3, 7), lambda z: mp.cos(mp.sqrt(z))
        ),
        odd("ATAN", mp.atan, mpf(1), (7, 19)),
        odd("TANH_REDUCED", mp.tanh, half_octave / 2, (1, 5)),
        odd("TANH_SMALL", mp.tanh, mpf(0.75), (4, 12)),
        Fit(
            "ERF_SMALL",
            "erf x = x P(x²) for |x| ≤ 1",
            (0, 1),
            (5, 11),
            erf_over_x,
            lambda z: 1 / erf_over_x(z),
        ),
        Fit(
            "ERF_LARGE",
            "erf (1 + t) = 1 - exp P(t) for 0 ≤ t ≤ 5",
            (0, 5),
            (5, 17),
            lambda t: mp.log(mp.erfc(1 + t)),
            lambda t: mp.erfc(1 + t) / mp.erf(1 + t),
        ),
    ]


def erf_ratio(above: int, below: int) -> tuple[list[mpf], list[mpf], mpf]:
    """`A` and `B` of these degrees for `erf x = 2v / (1 + v²)`, where `2v = x A(x²) / B(x²)`.

    The error is linear in the coefficients but for its divisor, which is taken from the last round.
    """
    points = []
    for x in grid(mpf(0), mpf(ERF_SATURATION)):
        v = mp.tanh(mp.atanh(mp.erf(x)) / 2)
        # Where v is near 1 the slope vanishes, and the error's square takes over.
        weight = (1 - v**2) / (1 + v**2) + 2e-4
        points.append((x**2, 2 * v / x, weight))
    divisors = [(1 + z / 4) ** 2 for z, _, _ in points]
    for _ in range(8):
        targets = [weight / divisor for (_, _, weight), divisor in zip(points, divisors)]
        rows = [
            [scale * z**k / ratio for k in range(above + 1)]
            + [-scale * z**k for k in range(1, below + 1)]
            for (z, ratio, _), scale in zip(points, targets)
        ]
        solution, error = minimax(rows, targets)
        a, b = solution[: above + 1], [mpf(1), *solution[above + 1 :]]
        divisors = [horner(b, z) for z, _, _ in points]
    return [ERF_SCALE * c for c in a], [ERF_SCALE * c for c in b], error


def horner(coefficients: Sequence[mpf], x: mpf) -> mpf:
    return mp.fdot(coefficients, [x**k for k in range(len(coefficients))])


def turn_words(width: int, fraction_bits: int, count: int) -> str:
    """The bits of 1/2π, after `fraction_bits` zeros."""
    with mp.workprec(width * count + 64):
        bits = int(mp.ldexp(1 / (2 * mp.pi), width * count - fraction_bits))
    words = (bits >> width * k & (1 << width) - 1 for k in reversed(range(count)))
    return "&[" + ", ".join(f"{word:#0{width // 4 + 2}x}" for word in words) + "]"


def literals(values: Sequence[mpf], precision: int) -> str:
    with mp.workprec(precision):
        return "&[" + ", ".join(repr(float(+value)) for value in values) + "]"


def main() -> None:
    print("//! Written by `tools/math_coefficients.py`. Polynomials start at their constant term.")
    print("//! Errors are relative, before any rounding.\n")
    print('#![allow(clippy::approx_constant, reason = "a fit can land on a known constant")]\n')
    print("use super::expr::PerFloat;\n")
    print("type Polynomial = PerFloat<&'static [f64]>;")
    for fit in fits():
        (single, single_error), (double, double_error) = map(fit.solve, fit.degrees)
        print(f"\n/// {fit.formula}, to {float(single_error):.1e} and {float(double_error):.1e}.")
        print(f"pub const {fit.name}: Polynomial = PerFloat {{")
        print(f"single: {literals(single, 24)}, double: {literals(double, 53)} }};")
    a, b, error = erf_ratio(3, 4)
    print(f"\n/// `A` in erf x = 2v / (1 + v²), 2v = x A(x²) / B(x²), to {float(error):.1e}.")
    print(f"pub const ERF_ABOVE: &[f64] = {literals(a, 24)};")
    print(f"\n/// `B` in the same.\npub const ERF_BELOW: &[f64] = {literals(b, 24)};")
    print("\n/// The end of that fit, from where erf rounds to 1 in `F32`.")
    print(f"pub const ERF_SATURATION: f64 = {ERF_SATURATION};")
    print(
        "\n/// The bits of 1/2π in words of the float's width, after a zero for each fraction bit."
    )
    print("pub const TURNS_PER_RADIAN: PerFloat<&[u64]> = PerFloat {")
    print(f"single: {turn_words(32, 23, 6)}, double: {turn_words(64, 52, 18)} }};")


if __name__ == "__main__":
    main()
