"""Pieces of neural networks, as Bench.Programs.Layers has them."""

import jax
import jax.numpy as jnp
from jax import jit, lax

from . import blocks
from .dense import attention, depthwise_conv
from .fused import cross_entropy, layer_norm
from .movement import average_pool

grouped_attention = attention
channel_softmax = jit(lambda x: jax.nn.softmax(x, 1))
merge_heads = jit(lambda x: x.transpose(0, 2, 1, 3))
rms_norm = jit(lambda x, gain: x * lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-6) * gain)
pick_per_row = jit(lambda x, indices: jnp.take_along_axis(x, indices, 1, mode="clip"))
quantized_dense = jit(lambda x, kernel: jnp.dot(x, kernel, preferred_element_type=jnp.int32))
channels_first_conv = jit(lambda x, kernel: lax.conv(x, kernel, (1, 1), "SAME"))
causal_softmax = jit(lambda x: jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool), x, -1e9)))
squeeze_excite = jit(lambda x: x * jax.nn.sigmoid(x.mean((1, 2), keepdims=True)))
reflect_pad = jit(lambda x: jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], "reflect"))
one_hot = jit(lambda labels: jax.nn.one_hot(labels, 300))
low_rank = jit(lambda x, down, up: x + x @ down @ up)
vocabulary_head = jit(lambda x, table: x @ table.T)
bias_gradient = jit(lambda y, g: jnp.where(y > 0, g, 0).sum((0, 1)))
average_pool_gradient = jit(lambda x, g: jax.grad(lambda x: (average_pool(x) * g).sum())(x))
cache_append = jit(lambda cache, step: jnp.concatenate([cache, step], 1))
window_attention = attention
mish = jit(lambda x: x * jnp.tanh(jnp.log1p(jnp.exp(x))))
log_softmax = jit(jax.nn.log_softmax)
repeat_heads = jit(lambda x: jnp.tile(x[:, :, None], (1, 1, 4, 1, 1)))
first_conv = jit(lambda x, kernel: jax.nn.relu(blocks.conv(x, kernel)))
feed_forward = jit(lambda x, up, down: x + jax.nn.relu(x @ up) @ down)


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


@jit
def group_norm(x):
    groups = x.reshape(len(x), -1, 32, 4)
    mean, variance = groups.mean((1, 3), keepdims=True), groups.var((1, 3), keepdims=True)
    return ((groups - mean) * lax.rsqrt(variance + 1e-5)).reshape(x.shape)


@jit
def batch_norm_gradient(x, gain, bias, g):
    def loss(x, gain, bias):
        return (((x - x.mean(0)) * lax.rsqrt(x.var(0) + 1e-5) * gain + bias) * g).sum()

    return jax.grad(loss, (0, 1, 2))(x, gain, bias)


@jit
def binary_loss(logits, targets):
    return (jax.nn.relu(logits) - logits * targets + jnp.log1p(jnp.exp(-abs(logits)))).mean()


@jit
def masked_mean(states, mask):
    return (states * mask[..., None]).sum(1) / mask[..., None].sum(1)


@jit
def max_pool_gradient(x, g):
    return jax.grad(lambda x: (blocks.max_pool(x, 2, 2) * g).sum())(x)


@jit
def gru(xs, input_kernel, hidden_kernel):
    def step(hidden, x):
        from_x, from_hidden = x @ input_kernel, hidden @ hidden_kernel
        reset, keep = jnp.split(jax.nn.sigmoid(from_x[:, :128] + from_hidden[:, :128]), 2, 1)
        fresh = jnp.tanh(from_x[:, 128:] + reset * from_hidden[:, 128:])
        return keep * hidden + (1 - keep) * fresh, None

    return lax.scan(step, jnp.zeros((xs.shape[1], 64)), xs)[0]


@jit
def dense_gradient(x, kernel, g):
    return jax.grad(lambda x, kernel: (jnp.tanh(x @ kernel) * g).sum(), (0, 1))(x, kernel)


@jit
def clip_by_norm(*gradients):
    scale = jnp.minimum(1, lax.rsqrt(sum((x**2).sum() for x in gradients)))
    return [x * scale for x in gradients]


@jit
def gelu_gradient(x, g):
    def loss(x):
        return (0.5 * x * (1 + jnp.tanh(0.796875 * (x + 0.046875 * x**3))) * g).sum()

    return jax.grad(loss)(x)


@jit
def quantize(x):
    return jnp.clip(jnp.floor(x * 32), -127, 127).astype(jnp.int8), abs(x).max(1, keepdims=True)


@jit
def upsampling_conv(x, kernel):
    return lax.conv_transpose(x, kernel, (2, 2), "SAME")


@jit
def instance_norm(x):
    return (x - x.mean((2, 3), keepdims=True)) / jnp.sqrt(x.var((2, 3), keepdims=True) + 1e-5)


@jit
def focal_loss(logits, targets):
    p = jax.nn.sigmoid(logits.astype(jnp.float32))
    right = jnp.where(targets > 0.9, p, 1 - p)
    return -((1 - right) ** 1.5 * jnp.log(right)).sum(1)


@jit
def pixel_shuffle(x):
    batch, height, width, _ = x.shape
    x = x.reshape(batch, height, width, 2, 2, 3).transpose(0, 1, 3, 2, 4, 5)
    return x.reshape(batch, 2 * height, 2 * width, 3)


@jit
def depthwise_gradient(x, kernel, g):
    return jax.grad(lambda *args: (depthwise_conv(*args) * g).sum(), (0, 1))(x, kernel)


@jit
def temporal_conv(x, kernel):
    layout = ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(x, kernel, (1,), "VALID", None, (2,), layout)


@jit
def embed_and_norm(table, ids, positions):
    return layer_norm(table[ids] + positions, 2, 1)


@jit
def rms_norm_gradient(x, gain, g):
    return jax.grad(lambda *args: (rms_norm(*args) * g).sum(), (0, 1))(x, gain)


@jit
def shift_windows(x):
    return jnp.roll(x, (-3, -3), (1, 2)).reshape(-1, 8, 7, 8, 7, 96).transpose(0, 1, 3, 2, 4, 5)
