"""Element types by their Nx names, seeded inputs, and how far apart two results are."""

import sys

import ml_dtypes
import numpy as np

DTYPES = {
    name: np.dtype(dtype)
    for name, dtype in {
        "bf16": ml_dtypes.bfloat16,
        "f8": ml_dtypes.float8_e5m2,
        "f8_e4m3fn": ml_dtypes.float8_e4m3fn,
        "c64": np.complex64,
        "c128": np.complex128,
        **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
        **{f"s{bits}": f"int{bits}" for bits in (2, 4, 8, 16, 32, 64)},
        **{f"u{bits}": f"uint{bits}" for bits in (2, 4, 8, 16, 32, 64)},
    }.items()
}


def generate(inputs):
    """Seeded values for each Bench.Input."""
    rng = np.random.default_rng(0)
    return [
        np.asarray(draw(rng, x["distribution"], x["shape"])).astype(DTYPES[x["type"]])
        for x in inputs
    ]


def draw(rng, distribution, shape):
    match distribution:
        case ["normal", deviation]:
            return rng.standard_normal(shape) * deviation
        case ["uniform", low, high]:
            return rng.uniform(low, high, shape)
        case ["integers", first, last]:
            return rng.integers(first, last + 1, shape)
        case ["positive_definite"]:
            a = rng.standard_normal(shape)
            return a @ a.swapaxes(-1, -2) / shape[-1] + np.eye(shape[-1])
        case ["given", values]:
            return np.reshape(values, shape)
    raise ValueError(f"unknown distribution {distribution}")


def difference(actual, expected):
    """The largest error, and the largest finite expected value. Infinities and NaNs must match."""
    if actual.shape != expected.shape:
        raise ValueError(f"got shape {actual.shape}, the peer has {expected.shape}")
    wide = np.complex128 if np.iscomplexobj(expected) else np.float64
    actual, expected = actual.astype(wide), expected.astype(wide)
    differs = (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
    error = float(np.max(np.abs(actual[differs] - expected[differs]), initial=0))
    return {
        "error": error if np.isfinite(error) else sys.float_info.max,
        "scale": float(np.max(np.abs(expected), where=np.isfinite(expected), initial=0)),
    }
