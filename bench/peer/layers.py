"""Pieces of neural networks, as Bench.Programs.Layers has them."""

import jax
import jax.numpy as jnp
from jax import jit, lax

from .fused import cross_entropy

rms_norm = jit(lambda x, gain: x * lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-6) * gain)
pick_per_row = jit(lambda x, indices: jnp.take_along_axis(x, indices, 1, mode="clip"))
quantized_dense = jit(lambda x, kernel: jnp.dot(x, kernel, preferred_element_type=jnp.int32))
channels_first_conv = jit(lambda x, kernel: lax.conv(x, kernel, (1, 1), "SAME"))


@jit
def swiglu(x):
    gate, value = jnp.split(x, 2, -1)
    return jax.nn.silu(gate) * value


@jit
def batch_norm(x, gain, bias):
    scale = gain * lax.rsqrt(x.var((0, 1, 2)) + 1e-5)
    return jax.nn.relu((x - x.mean((0, 1, 2))) * scale + bias)


@jit
def rotary(x, angles):
    (low, high), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1)


@jit
def class_loss_gradient(logits, labels):
    targets = jax.nn.one_hot(labels, logits.shape[1], dtype=logits.dtype)
    return jax.value_and_grad(cross_entropy)(logits, targets)


@jit
def patches(images):
    return images.reshape(-1, 14, 16, 14, 16, 3).transpose(0, 1, 3, 2, 4, 5).reshape(-1, 196, 768)
