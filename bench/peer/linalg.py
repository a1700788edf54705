"""Linear algebra and FFTs in NumPy, as Bench.Programs.Linalg has them.

Factors are unique only up to signs and order, so those are compared through their product.
"""

import numpy as np
import scipy.linalg


def compared_as(canonical):
    def decorate(function):
        function.canonical = canonical
        return function

    return decorate


cholesky = np.linalg.cholesky
solve = np.linalg.solve
invert = np.linalg.inv
determinant = np.linalg.det
fft = np.fft.fft
fft2 = np.fft.fft2


def triangular_solve(a, b):
    return scipy.linalg.solve_triangular(a, b, lower=True, check_finite=False)


@compared_as(lambda q, r: (q @ r, np.abs(r)))
def qr(a):
    return np.linalg.qr(a)


@compared_as(lambda values, vectors: (np.sort(values), (vectors * values) @ vectors.T))
def eigh(a):
    return np.linalg.eigh(a)


@compared_as(lambda u, s, vt: (s, (u * s) @ vt, u.T @ u))
def svd(a):
    return np.linalg.svd(a, full_matrices=False)
