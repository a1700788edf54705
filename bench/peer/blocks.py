"""Layers that the JAX models share. `w` maps names to weights."""

import jax
import jax.numpy as jnp


def dense(w, name, x):
    return x @ w[f"{name}.weight"] + w.get(f"{name}.bias", 0)


def layer_norm(w, name, x, epsilon=1e-5):
    mean, variance = x.mean(-1, keepdims=True), x.var(-1, keepdims=True)
    return (x - mean) * jax.lax.rsqrt(variance + epsilon) * w[f"{name}.weight"] + w[f"{name}.bias"]


def attend(q, k, v, heads, visible=True):
    q, k, v = (x.reshape(*x.shape[:2], heads, -1) for x in (q, k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    weights = jax.nn.softmax(jnp.where(visible, scores, jnp.finfo(scores.dtype).min))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(*q.shape[:2], -1)


def gelu(x):
    return jax.nn.gelu(x, approximate=False)


def conv(x, kernel, stride=1):
    # Nx's :same pads by half the kernel at any stride, unlike JAX's "SAME".
    padding = [(kernel.shape[0] // 2,) * 2] * 2
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=layout
    )


def max_pool(x, size, stride, padding="VALID"):
    return jax.lax.reduce_window(
        x, -jnp.inf, jax.lax.max, (1, size, size, 1), (1, stride, stride, 1), padding
    )
