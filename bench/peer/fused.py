"""Elementwise and reduction programs, as Bench.Programs.Fused has them."""

import jax
import jax.numpy as jnp
from jax import jit

from . import blocks

gelu = jit(blocks.gelu)
softmax = jit(jax.nn.softmax)
column_sums = jit(lambda x: x.sum(0))
middle_max = jit(lambda x: x.max(1))
row_argmax = jit(lambda x: x.argmax(1))
variance = jit(jnp.var)
hash_integers = jit(lambda x: ((x ^ (x >> 7)) * 40503 + 12345) & 0xFFFFF)
normalize_image = jit(lambda image, mean, deviation: (image / 255 - mean) / deviation)
distances = jit(lambda points, centres: ((points[:, None] - centres[None]) ** 2).sum(-1))
cross_entropy = jit(lambda logits, targets: -(jax.nn.log_softmax(logits) * targets).sum(-1).mean())
softmax_gradient = jit(lambda x, g: jax.grad(lambda x: (jax.nn.softmax(x) * g).sum())(x))


@jit
def layer_norm(x, gain, bias):
    return blocks.layer_norm({".weight": gain, ".bias": bias}, "", x)


@jit
def layer_norm_gradient(x, gain, bias, g):
    return jax.grad(lambda *args: (layer_norm(*args) * g).sum(), (0, 1, 2))(x, gain, bias)


@jit
def adam(weight, gradient, first, second):
    first = 0.9 * first + 0.1 * gradient
    second = 0.999 * second + 0.001 * gradient * gradient
    return weight - 0.001 * first / (jnp.sqrt(second) + 1e-8), first, second


@jit
def black_scholes(spot, strike, years):
    def cdf(x):
        return 0.5 * (1 + jax.lax.erf(x * 0.5**0.5))

    spread = 0.25 * jnp.sqrt(years)
    d = (jnp.log(spot / strike) + 0.0625 * years) / spread
    return spot * cdf(d) - strike * jnp.exp(-0.03125 * years) * cdf(d - spread)
