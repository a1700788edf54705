"""Traces and compiles without running, as Bench.Programs.Compiling does."""

import jax
import jax.numpy as jnp

from . import bert, dense, fused


def compiles(function):
    return lambda *inputs: jax.jit(function).lower(*inputs).compile()


def chain(x):
    for step in range(1, 51):
        x = jnp.tanh(x * (1 + step / 1024) + x.max(-1, keepdims=True)) / 2
    return x


add = compiles(jnp.add)
gelu = compiles(fused.gelu)
layer_norm_gradient = compiles(fused.layer_norm_gradient)
attention = compiles(dense.attention)
chain_250_ops = compiles(chain)


def minilm(ids, mask):
    return bert.encode.lower(bert.minilm_weights(), ids, mask).compile()
