"""Small simulations, as Bench.Programs.Simulation has them."""

import jax.numpy as jnp
from jax import jit, lax, random

from .loops import draws, draws_repeatedly

compose_poses = jit(jnp.matmul)
monte_carlo = draws(lambda key: ((random.uniform(key, (500_000, 2)) ** 2).sum(1) < 1).sum() / 125e3)
rotate_points = jit(lambda rotations, points: jnp.einsum("nij,nj->ni", rotations, points))
dice = draws(lambda key: jnp.floor(random.uniform(key, (300_000,), maxval=6)))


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


@draws_repeatedly
def random_walk(key):
    def step(_, state):
        positions, key = state
        key, own = random.split(key)
        return positions + random.normal(own, (512,)), key

    return lax.fori_loop(0, 200, step, (jnp.zeros(512), key))[0]


@jit
def conjugate_gradient(a, b):
    def step(_, state):
        x, residual, direction = state
        image, size = a @ direction, residual @ residual
        length = size / (direction @ image)
        residual = residual - length * image
        return x + length * direction, residual, residual + residual @ residual / size * direction

    return lax.fori_loop(0, 20, step, (0 * b, b, b))[0]


@jit
def series(x):
    return lax.fori_loop(1, 50_001, lambda k, total: total + x / (k * x + 1) ** 2, 0 * x)


@jit
def pendulums(angle, speed):
    def step(_, state):
        speed = state[1] - jnp.sin(state[0]) / 128
        return state[0] + speed / 128, speed

    return lax.fori_loop(0, 100, step, (angle, speed))


@jit
def page_rank(sources, targets):
    def step(_, ranks):
        return jnp.full_like(ranks, 0.25).at[targets].add(ranks[sources] / 16)

    return lax.fori_loop(0, 30, step, jnp.ones(2000))


@jit
def kalman(observations, model):
    def step(state, seen):
        mean, spread = model @ state[0], model @ state[1] @ model.T + jnp.eye(4)
        gain = spread[0] / (spread[0, 0] + 1)
        return (mean + gain * (seen[0] - mean[0]), spread - jnp.outer(gain, spread[0])), None

    return lax.scan(step, (observations[0], jnp.eye(4)), observations)[0]


@jit
def reaction(u):
    def step(_, u):
        padded = jnp.pad(u, 1)
        around = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]
        return u + (around - 4 * u + u * (1 - u)) / 8

    return lax.fori_loop(0, 100, step, u)


@jit
def sinkhorn(plan):
    def step(_, plan):
        plan = plan / plan.sum(1, keepdims=True)
        return plan / plan.sum(0)

    return lax.fori_loop(0, 30, step, plan)


@jit
def orbits(position, velocity):
    def step(_, state):
        position, velocity = state
        pull = lax.rsqrt((position**2).sum(1, keepdims=True) + 1) ** 3
        velocity = velocity - position * pull / 64
        return position + velocity / 64, velocity

    return lax.fori_loop(0, 100, step, (position, velocity))


@jit
def shortest_paths(lengths):
    return lax.fori_loop(0, 100, lambda via, d: jnp.minimum(d, d[:, via, None] + d[via]), lengths)
