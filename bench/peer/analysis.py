"""Statistics, images and signals, as Bench.Programs.Analysis has them."""

import jax
import jax.numpy as jnp
from jax import jit, lax

from .fused import distances

grayscale = jit(lambda image: (image * jnp.array([0.299, 0.587, 0.114], jnp.float32)).sum(-1))
standardize = jit(lambda x: (x - x.mean(0)) / x.std(0))
cosine_rows = jit(lambda a, b: (a * b).sum(1) / jnp.sqrt((a * a).sum(1) * (b * b).sum(1)))
upsample = jit(lambda image: image.repeat(2, 0).repeat(2, 1))
rolling_mean = jit(lambda x: lax.reduce_window(x, 0.0, lax.add, (20,), (1,), "VALID") / 20)
running_totals = jit(lambda x: jnp.cumsum(x, 0))
covariance = jit(lambda x: jnp.cov(x, rowvar=False))
fir_filter = jit(lambda signal, taps: lax.conv(signal, taps, (1,), "VALID"))
min_max_scale = jit(lambda x: (x - x.min(0)) / (x.max(0) - x.min(0)))
accuracy = jit(lambda scores, labels: (scores.argmax(1) == labels).mean())
brighten = jit(lambda image: jnp.clip(image * 1.25 + 8, 0, 255).astype(jnp.uint8))
manhattan = jit(lambda a, b: abs(a[:, None] - b[None]).sum(2))
mirror = jit(lambda image: image[:, ::-1])
class_sums = jit(lambda x, labels: jax.ops.segment_sum(x, labels, 50))
shuffle_rows = jit(lambda x, order: x[order])
interleave = jit(lambda left, right: jnp.stack([left, right], 1))
gaussian_log_likelihood = jit(lambda x, means: jax.nn.logsumexp(-0.5 * distances(x, means), 1))
polynomial = jit(lambda x: (((0.25 * x - 1.5) * x + 2) * x - 0.5) * x + 3)
time_of_day = jit(lambda seconds: (seconds % 86400 // 3600, seconds // 60 % 60))
power_spectrum = jit(lambda re, im: 10 * jnp.log10(abs(lax.complex(re, im)) ** 2 + 1e-10))
frames = jit(lambda signal: signal[160 * jnp.arange(998)[:, None] + jnp.arange(400)])
swap_channels = jit(lambda image: image[..., ::-1])
lookup_table = jit(lambda table, image: table[image])
dilate = jit(lambda image: lax.reduce_window(image, jnp.uint8(0), lax.max, (3, 3), (1, 1), "VALID"))
subsample = jit(lambda x: x[::2, ::2])
colour_matrix = jit(jnp.matmul)
bucketize = jit(lambda x, edges: (x[:, None] >= edges).sum(1))
channel_means = jit(lambda images: images.mean((1, 2)))
integral_image = jit(lambda x: x.cumsum(0).cumsum(1))
median_rows = jit(lambda x: jnp.median(x, 1))
rotate_image = jit(lambda image: jnp.rot90(image, -1))
differences = jit(lambda x: jnp.diff(x, 2, 1))
nearest_five = jit(lambda distances: lax.top_k(-distances, 5)[1])
alpha_blend = jit(lambda top, bottom: top[..., 3:] * top[..., :3] + (1 - top[..., 3:]) * bottom)
chirp = jit(lambda t: jnp.exp(-t) * jnp.cos(t * (8 + 4 * t)))
crop_flip = jit(lambda images: images[:, 4:36, 2:34][:, :, ::-1])
running_peak = jit(lambda x: lax.cummax(abs(x), 1))
ranks = jit(lambda x: x.argsort(1).argsort(1))
mel_bands = jit(lambda power, filters: jnp.log(power @ filters.T))


@jit
def k_means(points, centres):
    def step(_, centres):
        nearest = distances(points, centres).argmin(1)
        members = jax.nn.one_hot(nearest, len(centres), dtype=points.dtype)
        return members.T @ points / jnp.maximum(members.sum(0), 1)[:, None]

    return lax.fori_loop(0, 20, step, centres)


@jit
def haversine(start, end):
    halves = jnp.sin((end - start) / 2) ** 2
    spread = jnp.cos(start[:, 0]) * jnp.cos(end[:, 0]) * halves[:, 1]
    return 12742 * jnp.arcsin(jnp.sqrt(halves[:, 0] + spread))


@jit
def logistic_descent(x, y):
    def step(_, weights):
        return weights - (jax.nn.sigmoid(x @ weights) - y) @ x / 512

    return lax.fori_loop(0, 300, step, jnp.zeros_like(x[0]))


@jit
def confusion_counts(truth, guess):
    return ((truth != 0) & (guess != 0)).sum(), (truth > guess).sum(), (truth < guess).sum()


@jit
def box_overlaps(a, b):
    low = jnp.maximum(a[:, None, :2], b[None, :, :2])
    return jax.nn.relu(jnp.minimum(a[:, None, 2:], b[None, :, 2:]) - low).prod(2)


@jit
def complex_product(re, im):
    z = lax.complex(re, im)
    return z * (z + 1).conj() * z


@jit
def rbf_kernel(a, b):
    return jnp.exp((2 * a @ b.T - ((a * a).sum(1, keepdims=True) + (b * b).sum(1))) / 32)


@jit
def r_squared(truth, guess):
    return 1 - ((truth - guess) ** 2).sum() / ((truth - truth.mean()) ** 2).sum()


@jit
def entropy(weights):
    p = weights / weights.sum(1, keepdims=True)
    return -(p * jnp.log(p)).sum(1)
