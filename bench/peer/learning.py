"""Steps of classical learning, as Bench.Programs.Learning has them."""

import jax
import jax.numpy as jnp
from jax import jit, lax, random

from .dense import attention
from .fused import distances
from .loops import draws

responsibilities = jit(lambda x, means: jax.nn.softmax(-0.5 * distances(x, means)))
hamming = jit(lambda a, b: lax.population_count(a[:, None] ^ b).sum(2, dtype=a.dtype))
soft_threshold = jit(lambda x: jnp.sign(x) * jnp.maximum(jnp.abs(x) - 0.5, 0))
total_variation_gradient = jit(jax.grad(lambda x: (jnp.diff(x, axis=1) ** 2).sum() + (jnp.diff(x) ** 2).sum()))
dequantize = jit(lambda codes, scales: codes.astype(scales.dtype) * scales)
confusion_matrix = jit(lambda truth, guess: jnp.zeros((20, 20), jnp.int32).at[truth, guess].add(1))
nucleus = jit(lambda logits: jax.nn.softmax(jnp.sort(logits, descending=True)).cumsum(1))
reorder_beams = jit(lambda cache, order: cache[order])
split_heads = jit(lambda x: tuple(x.reshape(4, 200, 3, 6, 64).transpose(2, 0, 3, 1, 4)))
shift_tokens = jit(lambda ids: jnp.pad(ids[:, :-1], [(0, 0), (1, 0)], constant_values=2))
resize_rows = jit(lambda x, rows, columns: x[rows][:, columns])
min_filter = jit(lambda x: lax.reduce_window(x, jnp.inf, lax.min, (1, 9), (1, 1), "SAME"))
column_medians = jit(lambda x: jnp.median(x, 0))
coin_flips = draws(lambda key: (random.uniform(key, (300, 777)) < 0.5).sum(1, dtype=jnp.uint32))
gram_matrices = jit(lambda x: jnp.einsum("bnc,bnd->bcd", x, x) / x.shape[1])
pointwise_gradient = jit(jax.grad(lambda x, kernel, g: (jax.nn.relu6(x @ kernel) * g).sum(), (0, 1)))
attention_gradient = jit(jax.grad(lambda q, k, v: (attention(q, k, v) ** 2).sum(), (0, 1, 2)))
bilinear = jit(lambda a, kernel, b: jnp.einsum("ni,ijk,nj->nk", a, kernel, b))


@jit
def lamb_step(weight, gradient):
    step = gradient / (jnp.abs(gradient) + 1e-6) + weight / 64
    return weight - step * jnp.sqrt((weight**2).sum() / (step**2).sum()) / 128


@jit
@jax.grad
def dice_loss_gradient(logits, truth):
    p = jax.nn.sigmoid(logits)
    return -((p * truth).sum((1, 2)) / (p + truth).sum((1, 2))).sum()


@jit
def decode_boxes(offsets, anchors):
    centre = anchors[:, :2] + offsets[:, :2] * anchors[:, 2:]
    half = anchors[:, 2:] * jnp.exp(offsets[:, 2:]) / 2
    return jnp.concatenate([centre - half, centre + half], 1).clip(0, 1)


@jit
def triplet_loss(anchor, near, far):
    return jnp.maximum(((anchor - near) ** 2).sum(1) - ((anchor - far) ** 2).sum(1) + 1, 0).mean()


@jit
def local_response(x):
    return x / (2 + lax.reduce_window(x**2, 0.0, lax.add, (1, 1, 1, 5), (1, 1, 1, 1), "SAME") / 64) ** 0.75


@jit
def smoothing(xs):
    def step(state, x):
        level, trend = state
        following = 0.25 * x + 0.75 * (level + trend)
        return (following, 0.125 * (following - level) + 0.875 * trend), following

    return lax.scan(step, (xs[0], 0 * xs[0]), xs)[1]


@jit
def resonator(xs):
    def step(state, x):
        y = x + 1.25 * state[0] - 0.5 * state[1]
        return (y, state[0]), y

    return lax.scan(step, (jnp.float32(0), jnp.float32(0)), xs)[1]


@jit
def factorize(x, w, h):
    def step(_, state):
        w, h = state
        h = h * (w.T @ x) / (w.T @ w @ h)
        return w * (x @ h.T) / (w @ (h @ h.T)), h

    return lax.fori_loop(0, 40, step, (w, h))


@jit
def value_iteration(transitions, rewards):
    return lax.fori_loop(0, 100, lambda _, values: (rewards + 0.875 * (transitions @ values)).max(0), rewards[0])


@jit
def greatest_divisors(a, b):
    def step(state):
        a, b = state
        return jnp.where(b == 0, a, b), lax.rem(a, jnp.maximum(b, 1))

    return lax.while_loop(lambda state: (state[1] != 0).any(), step, (a, b))[0]
