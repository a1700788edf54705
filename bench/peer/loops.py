"""Loops and random numbers, as Bench.Programs.Loops has them."""

import jax
import jax.numpy as jnp
from jax import jit, lax, random


def draws_repeatedly(function):
    """Jits a function that splits its own key."""
    jitted = jit(function)
    jitted.draws_random_bits = True
    return jitted


def draws(function):
    """Jits a function of a key. Nx splits the key that it is given, and draws from the second."""
    return draws_repeatedly(lambda key, *args: function(random.split(key)[1], *args))


random_uniform = draws(lambda key: random.uniform(key, (1000, 1000)))
random_normal = draws(lambda key: random.normal(key, (1000, 1000)))
dropout = draws(lambda key, x: jnp.where(random.uniform(key, x.shape) < 0.75, x / 0.75, 0))
relax = jit(lambda x: lax.fori_loop(0, 100_000, lambda _, y: y * 0.5 + x, x))


@jit
def collatz(start):
    def step(state):
        n, steps = state
        return jnp.where(n == 1, 1, jnp.where(n % 2 == 0, n // 2, 3 * n + 1)), steps + (n != 1)

    return lax.while_loop(
        lambda state: (state[0] != 1).any(), step, (start, jnp.zeros_like(start))
    )[1]


@jit
def diffuse(grid):
    def step(_, u):
        return u.at[1:-1, 1:-1].set(
            0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
        )

    return lax.fori_loop(0, 100, step, grid)


@jit
def moving_average(xs):
    def step(mean, x):
        mean = 0.75 * mean + 0.25 * x
        return mean, mean

    return lax.scan(step, xs[0], xs)[1]


@jit
def lstm(xs, input_kernel, hidden_kernel):
    def step(state, x):
        hidden, cell = state
        i, f, g, o = jnp.split(x @ input_kernel + hidden @ hidden_kernel, 4, -1)
        cell = jax.nn.sigmoid(f) * cell + jax.nn.sigmoid(i) * jnp.tanh(g)
        return (jax.nn.sigmoid(o) * jnp.tanh(cell), cell), None

    zeros = jnp.zeros((xs.shape[1], hidden_kernel.shape[0]))
    return lax.scan(step, (zeros, zeros), xs)[0]
