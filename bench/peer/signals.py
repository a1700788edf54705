"""Work on sound, pictures, point clouds and tables, as Bench.Programs.Signals has it."""

import jax
import jax.numpy as jnp
from jax import jit, lax, random

from .fused import distances
from .loops import draws_repeatedly

unit_normals = jit(lambda x: x / jnp.linalg.norm(x, axis=1, keepdims=True))
saturation = jit(lambda image: (image.max(2) - image.min(2)) / image.max(2))
stereo_mix = jit(lambda samples: (samples.astype(jnp.float32) / 32768).mean(1))
zero_crossings = jit(lambda x: (x[:, 1:] * x[:, :-1] < 0).sum(1, dtype=jnp.uint32))
kernel_density = jit(lambda samples, grid: jnp.exp(-0.5 * (grid[:, None] - samples) ** 2).mean(1))
chamfer = jit(lambda a, b: distances(a, b).min(0).mean() + distances(a, b).min(1).mean())
bounding_boxes = jit(lambda x: x.max(1) - x.min(1))
rating_gradient = jit(jax.grad(lambda users, ids, items: (((users[ids] * items).sum(1) - 1) ** 2).sum()))
weighted_average = jit(lambda frames, shares: (frames * shares[:, None, None]).sum(0) / shares.sum())
outliers = jit(lambda x: (jnp.abs(x - x.mean(0)) > 3 * x.std(0)).any(1).astype(jnp.uint8))
checksums = jit(lambda data: (data * jnp.arange(1500, dtype=jnp.uint32)).sum(1, dtype=jnp.uint32) % 65521)
letterbox = jit(lambda image: jnp.pad(image, [(140, 140), (8, 8), (0, 0)], constant_values=114))
first_hits = jit(lambda x: lax.argmax(x > 2, 1, jnp.int32))
splat = jit(lambda cells, colours: jnp.zeros((128, 128, 3), jnp.float32).at[cells[:, 0], cells[:, 1]].add(colours))
neighbour_features = jit(lambda x, neighbours: x[neighbours].max(1))
reverse_cumulative = jit(lambda x: lax.cumsum(x, 1, reverse=True))
halve_image = jit(lambda image: lax.reduce_window(image, image.dtype.type(0), lax.max, (2, 2, 1), (2, 2, 1), "VALID"))
time_major = jit(lambda x: x.transpose(1, 0, 2))
add_column = jit(lambda x: jnp.concatenate([jnp.ones((len(x), 1), x.dtype), x], 1))
matrix_powers = jit(lambda a, b: lax.fori_loop(0, 500, lambda _, total: 0.5 * (a @ total) + b, b))
block_transform = jit(lambda blocks, basis: basis.T @ blocks @ basis)
outer_update = jit(lambda matrix, u, v: (matrix - jnp.outer(u, v)) @ v)
quadratic_forms = jit(lambda x, precision: ((x @ precision) * x).sum(1))


@jit
@jax.grad
def smoothed_loss_gradient(logits, labels):
    targets = 0.875 * jax.nn.one_hot(labels, 7, dtype=logits.dtype) + 1 / 64
    return -(targets * jax.nn.log_softmax(logits)).sum()


@jit
def filter_bank(xs, poles):
    def step(carried, x):
        state = poles * carried[1] + x
        return (carried[0] + state * state, state), None

    return lax.scan(step, (0 * poles, 0 * poles), xs)[0][0]


@jit
def bouncing(position, velocity):
    def step(_, state):
        position = state[0] + state[1] / 64
        return position, jnp.where((position < 0) | (position > 1), -state[1], state[1])

    return lax.fori_loop(0, 200, step, (position, velocity))


@jit
def softmax_descent(x, targets):
    def step(_, kernel):
        return kernel - x.T @ (jax.nn.softmax(x @ kernel) - targets) / 1024

    return lax.fori_loop(0, 100, step, jnp.zeros((12, 4), x.dtype))


@jit
def mean_shift(points):
    def step(_, modes):
        nearness = jnp.exp(-distances(modes, points))
        return nearness @ points / nearness.sum(1, keepdims=True)

    return lax.fori_loop(0, 10, step, points)


@draws_repeatedly
def jitter(key, images):
    key, first = random.split(key)
    second = random.split(key)[1]
    return images * random.uniform(first, (64, 3, 1, 1)) + random.uniform(second, images.shape)


@jit
def project_points(points, camera):
    projected = points @ camera
    return projected[:, :2] / (1 + jnp.abs(projected[:, 2:]))
