"""Matrix products, attention and convolutions, as Bench.Programs.Dense has them."""

import jax
import jax.numpy as jnp
from jax import jit

from . import blocks

matmul = jit(jnp.matmul)
batched_matmul = matmul
dense_gelu = jit(lambda x, kernel, bias: blocks.gelu(x @ kernel + bias))
conv = jit(lambda x, kernel: blocks.conv(x, kernel))
strided_conv = jit(lambda x, kernel: blocks.conv(x, kernel, stride=2))
depthwise_conv = jit(lambda x, kernel: blocks.conv(x, kernel, groups=x.shape[-1]))
conv_gradient = jit(
    lambda x, kernel, g: jax.grad(lambda *args: (conv(*args) * g).sum(), (0, 1))(x, kernel)
)
attention = jit(lambda q, k, v: jax.nn.softmax(q @ k.mT * q.shape[-1] ** -0.5) @ v)
