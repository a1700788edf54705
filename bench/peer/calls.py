"""Calls too small for anything but their overhead to count, as Bench.Programs.Calls has them."""

import jax.numpy as jnp
from jax import jit

eager_add = jnp.add
eager_exp = jnp.exp
eager_sum = jnp.sum
eager_dot = jnp.dot
add = jit(jnp.add)
affine = jit(lambda x, kernel, bias: jnp.tanh(x @ kernel + bias))
