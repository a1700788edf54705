"""Data movement programs, as Bench.Programs.Movement has them."""

import jax
import jax.numpy as jnp
from jax import jit

from . import blocks

transpose = jit(jnp.transpose)
channels_first = jit(lambda x: x.transpose(0, 3, 1, 2))
embedding = jit(lambda table, ids: table[ids])
embedding_gradient = jit(lambda table, ids, g: jax.grad(lambda t: (t[ids] * g).sum())(table))
histogram = jit(lambda values: jnp.zeros(256, jnp.int32).at[values].add(1))
cumulative_sum = jit(lambda x: jnp.cumsum(x, -1))
sort = jit(jnp.sort)
argsort = jit(jnp.argsort)
top_k = jit(lambda x: jax.lax.top_k(x, 10))
max_pool = jit(lambda x: blocks.max_pool(x, 3, 2))
pad_and_join = jit(lambda a, b: jnp.pad(jnp.concatenate([a, b[::-1]], 1), 1))


@jit
def average_pool(x):
    return jax.lax.reduce_window(x, 0.0, jax.lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID") / 4
