"""Prints src/math/coefficients.rs. Needs mpmath.

Each polynomial is the shortest whose weighted error, found by Remez exchange on a grid, is under its limit.
"""

import struct

import mpmath as mp

mp.mp.dps = 80
GRID = 400
ONE = mp.mpf(1)


def minimax(points, count):
    """The coefficients, lowest power first, and the error. Points are (argument, value, weight)."""
    chosen = [round(k * (len(points) - 1) / count) for k in range(count + 1)]
    best = None
    for _ in range(12):
        rows = [[points[i][0] ** p for p in range(count)] + [(-1) ** k / points[i][2]] for k, i in enumerate(chosen)]
        fit = list(mp.lu_solve(mp.matrix(rows), mp.matrix([points[i][1] for i in chosen])))[:count]
        errors = [(mp.polyval(fit[::-1], x) - y) * weight for x, y, weight in points]
        worst = max(map(abs, errors))
        if best is None or worst < best[1]:
            best = (fit, worst)
        peaks = []
        for i, error in enumerate(errors):
            if not peaks or (error > 0) != (errors[peaks[-1]] > 0):
                peaks.append(i)
            elif abs(error) > abs(errors[peaks[-1]]):
                peaks[-1] = i
        while len(peaks) > count + 1:
            peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
        if peaks == chosen or len(peaks) <= count:
            break
        chosen = peaks
    return best


def fit(low, high, point, limit):
    points = [point(low + (high - low) * (1 - mp.cospi((k + ONE / 2) / GRID)) / 2) for k in range(GRID)]
    count = 2
    while True:
        coefficients, error = minimax(points, count)
        if error < limit:
            return coefficients
        count += max(1, int(mp.log10(error / limit) / 2))


def odd(function):
    """For f(x) = x + x^3 P(x^2)."""
    return lambda x: (x * x, (function(x) - x) / x**3, x**3 / function(x))


def tables(double):
    """Name, meaning, range, point and the limit of the error in units of 2^-precision."""
    unit = mp.ldexp(1, -53 if double else -24)
    half_ln2, quadrant = mp.log(2) / 2 + 0.001, mp.pi / 4 + 0.01
    erf_end = 6 if double else 4
    pivot, erfc_end = (4, mp.mpf(27.5)) if double else (2, mp.mpf(10.5))

    def erf_tail(x):
        root = mp.root(mp.erfc(x), 4)
        slack = unit / 3 * min(1, erf_end - x + 0.3)
        return x - 1, root, unit / 3 / (mp.root(mp.erfc(x) + slack, 4) - root)

    def erfc(u):
        x = pivot * u / (1 - u)
        scaled = (1 + 2 * x) * mp.erfc(x) * mp.exp(x * x)
        return 2 * u - 1, (scaled - 1) / u, u / scaled

    def erf_inv(argument, w):
        x = mp.sqrt(-mp.expm1(-w))
        return argument, mp.erfinv(x) / x, x / mp.erfinv(x)

    return unit, [
        ("EXP", "`e^r = 1 + r + r² P(r)`, for `|r| <= ln(2) / 2`", -half_ln2, half_ln2,
         lambda r: (r, (mp.expm1(r) - r) / r**2, abs(r * r / mp.expm1(r))), 0.4),
        ("EXP2", "`2^r = 1 + r P(r)`, for `|r| <= 1 / 2`, to a few units only", -ONE / 2, ONE / 2,
         lambda r: (r, (2**r - 1) / r, abs(r) / 2**r), 2),
        ("LOG", "`log((1 + s) / (1 - s)) = 2 s + s³ P(s²)`, for `|s| <= 0.172`", 0, mp.mpf("0.172"),
         lambda s: (s * s, 2 * (mp.atanh(s) - s) / s**3, s * s / 2), 0.2),
        ("TANH", "`tanh(x) = x + x³ P(x²)`, for `|x| <= 1`", 0, ONE, odd(mp.tanh), 0.7),
        ("SIN", "`sin(r) = r + r³ P(r²)`, for `|r| <= π / 4`", 0, quadrant, odd(mp.sin), 0.3),
        ("COS", "`cos(r) = 1 + r² P(r²)`, for `|r| <= π / 4`", 0, quadrant,
         lambda r: (r * r, (mp.cos(r) - 1) / r**2, r * r / mp.cos(r)), 0.3),
        ("ATAN", "`atan(x) = x + x³ P(x²)`, for `|x| <= 1`", 0, ONE, odd(mp.atan), 0.4),
        ("ERF", "`erf(x) = x + x P(x²)`, for `|x| <= 1`", 0, ONE,
         lambda x: (x * x, mp.erf(x) / x - 1, x / mp.erf(x)), 0.6),
        ("ERF_TAIL", "`erf(x) = 1 - P(x - 1)⁴`, from 1 to where it rounds to 1", ONE, erf_end, erf_tail, 0.5),
        ("ERFC", "`(1 + 2 x) e^(x²) erfc(x) = 1 + u P(2 u - 1)`, for `u = x / (x + 2)`, or in f64 `x / (x + 4)`",
         0, erfc_end / (erfc_end + pivot), erfc, 0.4),
        ("ERF_INV", "`erf_inv(x) = x P(w - 1)`, for `w = -log(1 - x²) <= 5`", 0, 5 * ONE,
         lambda w: erf_inv(w - 1, w), 0.5),
        ("ERF_INV_TAIL", "`erf_inv(x) = x P(√w - 3.5)`, for `w >= 5`", mp.sqrt(5), mp.mpf(6.01 if double else 4),
         lambda root: erf_inv(root - 3.5, root * root), 0.5),
    ]


def literal(value, double):
    if double:
        return repr(float(value))
    single = lambda number: struct.unpack("f", struct.pack("f", number))[0]
    spellings = (f"{single(value):.{digits}e}" for digits in range(9))
    return next(text for text in spellings if single(float(text)) == single(value))


print("//! Minimax polynomials, lowest power first. Printed by `fit_coefficients.py`.\n")
print("#![allow(clippy::approx_constant, reason = \"a fitted coefficient may lie near a constant\")]\n")
print("pub trait Coefficients: Copy + 'static {")
for name, meaning, *_ in tables(False)[1]:
    print(f"    /// {meaning}.\n    const {name}: &[Self];")
print("}")
for double in (False, True):
    kind = "f64" if double else "f32"
    print(f"\n#[rustfmt::skip]\nimpl Coefficients for {kind} {{")
    unit, rows = tables(double)
    for name, _, low, high, point, limit in rows:
        texts = [literal(value, double) for value in fit(low, high, point, limit * unit)]
        width = 4 if double else 7
        lines = "".join(f"        {', '.join(texts[at:at + width])},\n" for at in range(0, len(texts), width))
        print(f"    const {name}: &[{kind}] = &[\n{lines}    ];", flush=True)
    print("}")
