"""Recurrences and work on series, as Bench.Programs.Sequences has them."""

import jax
import jax.numpy as jnp
from jax import jit, lax, random

from .loops import draws

permutation = draws(lambda key: random.uniform(key, (60_000,)).argsort().astype(jnp.int32))
sample_tokens = draws(lambda key, logits: random.categorical(key, logits / 0.75).astype(jnp.int32))
cross_products = jit(jnp.cross)
joined_activation = jit(lambda a, b: jax.nn.silu(jnp.concatenate([a, b], 3)))
finite_mean = jit(lambda x: jnp.nanmean(jnp.log(x), 0))
diagonals = jit(lambda x: jnp.diagonal(x, axis1=1, axis2=2))
lower_triangle = jit(jnp.tril)
sort_by_column = jit(lambda x: x[jnp.argsort(x[:, 0])])
segment_sums = jit(lambda x, ids: jax.ops.segment_sum(x, ids, 1000))
column_argmin = jit(lambda x: x.argmin(0).astype(jnp.int32))
tiles = jit(lambda x: jnp.tile(x, (12, 10)))
pad_edges = jit(lambda x: jnp.pad(x, [(0, 0), (0, 0), (3, 3), (3, 3)]))


def rnn(xs, input_kernel, hidden_kernel):
    def step(hidden, x):
        hidden = jnp.tanh(x @ input_kernel + hidden @ hidden_kernel)
        return hidden, hidden

    return lax.scan(step, jnp.zeros((xs.shape[1], len(hidden_kernel)), xs.dtype), xs)


rnn_outputs = jit(lambda *inputs: rnn(*inputs)[1])
rnn_gradient = jit(jax.grad(lambda *inputs: rnn(*inputs)[0].sum(), (1, 2)))


@jit
def discounted_returns(rewards):
    def step(total, reward):
        return (reward + 0.96875 * total,) * 2

    return lax.scan(step, 0 * rewards[0], rewards, reverse=True)[1]


@jit
def selective_scan(rates, xs, mixes):
    def step(state, inputs):
        rate, x, mix = inputs
        state = jnp.exp(-rate[:, None] * (1 + jnp.arange(16, dtype=x.dtype))) * state + jnp.outer(x, mix)
        return state, state @ mix

    return lax.scan(step, jnp.zeros((128, 16), xs.dtype), (rates, xs, mixes))[1]


@jit
def hidden_markov(emissions, transitions):
    def step(scores, emission):
        return jax.nn.logsumexp(scores[:, None] + transitions, 0) + emission, None

    return lax.scan(step, emissions[0], emissions)[0]


@jit
def knapsack(sizes, values):
    def step(best, item):
        left = jnp.arange(5000, dtype=jnp.int32) - item[0]
        return jnp.maximum(best, jnp.where(left >= 0, best[jnp.maximum(left, 0)] + item[1], 0)), None

    return lax.scan(step, jnp.zeros(5000, jnp.int32), (sizes, values))[0]


@jit
def periodic_heat(u):
    def step(_, u):
        around = jnp.roll(u, 1, 0) + jnp.roll(u, -1, 0) + jnp.roll(u, 1, 1) + jnp.roll(u, -1, 1)
        return u + (around - 4 * u) / 8

    return lax.fori_loop(0, 60, step, u)


@jit
def lorenz_ensemble(state):
    def step(_, state):
        x, y, z = state
        return state + jnp.stack([10 * (y - x), x * (28 - z) - y, x * y - 2.5 * z]) / 512

    return lax.fori_loop(0, 300, step, state)


@jit
def elimination(a):
    def step(pivot, a):
        return a - jnp.outer(jnp.where(jnp.arange(96) > pivot, a[:, pivot] / a[pivot, pivot], 0), a[pivot])

    return lax.fori_loop(0, 96, step, a)


@jit
def farthest_points(points):
    def step(_, nearest):
        return jnp.minimum(nearest, ((points - points[nearest.argmax()]) ** 2).sum(1))

    return lax.fori_loop(0, 128, step, jnp.full(4000, 1000, points.dtype))


@jit
def bisection(y):
    def step(_, bounds):
        low, high = bounds
        middle = (low + high) / 2
        is_above = middle * middle * middle + middle > y
        return jnp.where(is_above, low, middle), jnp.where(is_above, middle, high)

    return lax.fori_loop(0, 24, step, (0 * y, y))[0]


@jit
def fourier_sum(x):
    def step(k, total):
        k = k.astype(x.dtype)
        return total + jnp.sin(k * x) / k

    return lax.fori_loop(1, 201, step, 0 * x)


@draws
def price_paths(key):
    return jnp.maximum(jnp.exp((random.normal(key, (2000, 250), jnp.float32) / 64).cumsum(1)) - 1, 0).mean(0)


@jit
def huber_loss(truth, guess):
    error = jnp.abs(truth - guess)
    return jnp.where(error < 1, 0.5 * error**2, error - 0.5).mean(1)


@jit
def divergence(a, b):
    p, q = jax.nn.softmax(a), jax.nn.softmax(b)
    return (p * jnp.log(p / q)).sum(1)


@jit
def moments(x):
    centred = x - x.mean(1, keepdims=True)
    variance = (centred**2).mean(1)
    return (centred**3).mean(1) / variance**1.5, (centred**4).mean(1) / variance**2


@jit
def curl(u, v):
    return (jnp.roll(v, -1, 1) - jnp.roll(v, 1, 1) - (jnp.roll(u, -1, 0) - jnp.roll(u, 1, 0))) / 2


@jit
def residual_norm(x, update):
    total = x + update
    wide = total.astype(jnp.float32)
    return total, (wide * lax.rsqrt((wide**2).mean(1, keepdims=True) + 1e-6)).astype(x.dtype)


@jit
def position_encoding(positions, rates):
    angles = jnp.outer(positions, rates)
    return jnp.stack([jnp.sin(angles), jnp.cos(angles)], 2)


@jit
def interpolate(table, at):
    below = at.astype(jnp.int32)
    return table[below] + (at - below) * (table[below + 1] - table[below])
