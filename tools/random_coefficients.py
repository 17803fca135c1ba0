#!/usr/bin/env python3
"""Derives the polynomials in `graph/src/distribution.rs`. Needs mpmath."""

import mpmath as mp
from mpmath import mpf

from math_coefficients import Fit, Function, literals

SLOPE, OFFSET = mpf(1) / 8, mpf(5) / 8


def quantile_ratio(s: mpf) -> mpf:
    x = mp.sqrt(-mp.expm1((OFFSET - mp.exp(s)) / SLOPE))
    return mp.sqrt(2) * mp.erfinv(x) / x


def log_ratio(f: mpf) -> mpf:
    return mp.log1p(f) / f


def report(name: str, function: Function, interval: tuple[mpf, mpf], degree: int) -> None:
    fit = Fit(name, "", interval, (degree, degree), function, lambda t: 1 / function(t))
    coefficients, error = fit.solve(degree)
    print(f"{name}, to {float(error):.1e}: {literals(coefficients, 24)}")


if __name__ == "__main__":
    report("LOG", log_ratio, (mp.sqrt(0.5) - 1, mp.sqrt(2) - 1), 7)
    report("QUANTILE", quantile_ratio, (mp.log(OFFSET), mp.log(OFFSET + SLOPE * 31 * mp.ln2)), 11)
