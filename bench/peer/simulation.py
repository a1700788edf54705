"""Small simulations, as Bench.Programs.Simulation has them."""

import jax.numpy as jnp
from jax import jit, lax, random

from .loops import draws

compose_poses = jit(jnp.matmul)
monte_carlo = draws(lambda key: ((random.uniform(key, (500_000, 2)) ** 2).sum(1) < 1).sum() / 125e3)
rotate_points = jit(lambda rotations, points: jnp.einsum("nij,nj->ni", rotations, points))


@jit
def gravity(positions):
    offsets = positions[None] - positions[:, None]
    inverse = lax.rsqrt((offsets**2).sum(2, keepdims=True) + 0.125)
    return (offsets * inverse**3).sum(1)


@jit
def mandelbrot(re, im):
    def step(_, state):
        counts, x, y = state
        inside = x * x + y * y < 4
        next_x = jnp.where(inside, x * x - y * y + re, x)
        return counts + inside, next_x, jnp.where(inside, 2 * x * y + im, y)

    return lax.fori_loop(0, 30, step, (jnp.zeros(re.shape, jnp.int32), re, im))[0]


@jit
def life(board):
    def step(_, board):
        around = lax.reduce_window(board, jnp.uint8(0), lax.add, (3, 3), (1, 1), "SAME") - board
        return ((around == 3) | ((board == 1) & (around == 2))).astype(jnp.uint8)

    return lax.fori_loop(0, 50, step, board)


@jit
def oscillator(start):
    def slope(state):
        x, v, drive = state
        return jnp.stack([v, (1 - x * x) * v - x + drive, -drive])

    def step(_, state):
        a = slope(state)
        b = slope(state + a / 512)
        c = slope(state + b / 512)
        return state + (a + 2 * b + 2 * c + slope(state + c / 256)) / 1536

    return lax.fori_loop(0, 2000, step, start)


@jit
def power_iteration(matrix):
    def step(_, vector):
        product = matrix @ vector
        return product * lax.rsqrt((product**2).sum())

    return lax.fori_loop(0, 500, step, matrix[0])


@jit
def viterbi(emissions, transitions):
    def step(scores, emission):
        return (scores[:, None] + transitions).max(0) + emission, None

    return lax.scan(step, emissions[0], emissions)[0]


@jit
def wave(start):
    def step(_, state):
        height, before = state
        return 1.5 * height - before + 0.25 * (jnp.roll(height, 1) + jnp.roll(height, -1)), height

    return lax.fori_loop(0, 500, step, (start, start))[0]


@jit
def newton(y):
    return lax.while_loop(
        lambda x: abs(x * jnp.exp(x) / y - 1).max() > 1e-5,
        lambda x: x - (x - y * jnp.exp(-x)) / (x + 1),
        jnp.log1p(y),
    )
